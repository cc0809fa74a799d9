package ir

import "fmt"

// Op names an operation. Its definition is its row of the op table, and its number means nothing.
type Op uint8

// Sources.
const (
	NoOp  Op = iota
	Input    // a tensor that exists before the graph runs
	Slot     // a scalar that the host supplies on each run
	Const
	Iota

	// Elementwise primitives. Operands have one shape, and one dtype apart from Select's condition.
	Neg
	Abs
	Exp
	Log
	Pow // as C's pow on floats, and exact where the result is a float32; on integers, see IntegerPower
	Sqrt
	Tanh
	Sin
	Cos
	Erf
	Floor
	Not // bool only
	Add
	Sub
	Mul
	Div // on integers, rounds towards zero; a zero divisor gives 0
	Max // NaN wins, and +0 is greater than -0
	Min // likewise
	Equal
	Less
	LessEqual
	And  // bool or bitwise
	Or   // bool or bitwise
	Hash // int32 only; see HashBits
	Select
	Cast // float to integer is as ToInteger; anything to bool is "not zero"

	// Views: they move no data.
	Reshape
	Broadcast
	Permute
	Slice
	Flip
	Barrier // identity that no pass looks through

	// Other primitives.
	Concat
	Sum
	ReduceMax
	CumSum
	Gather
	ScatterAdd
	ScatterSet
	ScatterMax
	MatMul
	DeltaRule
	DeltaRuleGrad
	AllGather
	ReduceScatter
	AllReduce
	BroadcastFrom
	AllToAll
	AllToAllRows
	HostCall

	// Composites: each has a decomposition into other ops.
	Sigmoid
	GELU
	GELUGrad
	SiLU
	SiLUGrad
	Softmax
	SoftmaxGrad
	Norm
	NormGrad
	CrossEntropy
	CrossEntropyGrad
	Rotary
	ArgSort
	GroupedMatMul
	GroupedOuter
	Uniform
	Dropout
	Attention
	AttentionGrad
	CausalConv
	CausalConvGrad
	LSTMCell
	LSTMCellGrad
	GRUCell
	GRUCellGrad
	Conv
	ConvTransposed
	ConvWeightGrad
	SumSquares
	AdamW
	AdamW8
	RoundRandomly
	Dequantize
	ToFP8
	FromFP8
	FP8MatMul
	ScaledMatMul
	FP8Grouped
	ScaledGrouped
)

// Ops yields every op.
func Ops(yield func(Op) bool) {
	for i := range table {
		if table[i].Name != "" && !yield(Op(i)) {
			return
		}
	}
}

func (o Op) String() string {
	if name := o.Def().Name; name != "" {
		return name
	}
	if o == NoOp {
		return "none"
	}
	return fmt.Sprintf("op(%d)", uint8(o))
}

// Class says what the compiler does with an op.
type Class uint8

// The classes.
const (
	Unknown     Class = iota
	Source            // it has no operand, and takes no kernel
	Elementwise       // a primitive that works on each element alone, in a loop kernel
	Reducing          // a primitive that combines elements along axes, in a loop kernel
	Lookup            // a primitive that reads at computed places, in a loop kernel
	View              // it only re-indexes its operand
	Join              // its operands are written into its result's memory
	Library           // a primitive with a kernel of its own on every back end
	Collective        // it communicates between ranks
	Host              // it calls Go code
	Composite         // it decomposes into other ops, unless the target has a kernel for it
)

// Class is the op's class.
func (o Op) Class() Class { return table[o].Class }

// IsSource reports whether o has no operand.
func (o Op) IsSource() bool { return o.Class() == Source }

// IsElementwise reports whether o is an elementwise primitive.
func (o Op) IsElementwise() bool { return o.Class() == Elementwise }

// IsView reports whether o only re-indexes its operand.
func (o Op) IsView() bool { return o.Class() == View }

// IsCollective reports whether o communicates between ranks.
func (o Op) IsCollective() bool { return o.Class() == Collective }

// IsComposite reports whether o has a decomposition.
func (o Op) IsComposite() bool { return o.Class() == Composite }

// IntegerPower is the Pow op on integers. It wraps around as products do, and rounds a negative power towards zero.
func IntegerPower[T int32 | int64](base, exponent T) T {
	if exponent < 0 {
		if base != 1 && base != -1 {
			return 0
		}
		exponent &= 1
	}
	power := T(1)
	for ; exponent > 0; exponent >>= 1 {
		if exponent&1 == 1 {
			power *= base
		}
		base *= base
	}
	return power
}

// HashBits is the Hash op: for each key, a bijection of x with full avalanche.
func HashBits(x, key uint32) uint32 {
	x ^= key
	x = (x ^ x>>16) * HashFactor1
	x = (x ^ x>>15) * HashFactor2
	return x ^ x>>15
}

// The multipliers of HashBits.
const (
	HashFactor1 = 0x21f0aaad
	HashFactor2 = 0x735a2d97
)

// UniformAt is the random number in [0, 1) at a position of the stream that two keys name.
func UniformAt(position, key0, key1 uint32) float32 {
	return float32(HashBits(HashBits(position, key0), key1)&0xffffff) / (1 << 24)
}
