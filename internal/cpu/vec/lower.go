package vec

import (
	"math"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// Lower turns a kernel into a graph. It neither joins a product to a sum nor replaces a division, so each instruction
// gives the same bits whatever it is fused with. A dtype or an op that it does not know is an error.
func Lower(k *loop.Kernel, target *Target) (*Graph, error) {
	for _, dtype := range k.DTypes() {
		if _, err := StoredAs(dtype); err != nil {
			return nil, err
		}
	}
	g := NewGraph(k, target)
	values := make([]halves, len(k.Instrs))
	for v := range k.Instrs {
		in := &k.Instrs[v]
		var operands [3]halves
		for i, operand := range in.In {
			operands[i] = values[operand]
		}
		if in.DType == ir.Int64 || len(in.In) > 0 && k.Instrs[in.In[0]].DType == ir.Int64 {
			values[v] = g.lowerInt64(k, in, operands)
		} else {
			values[v].low = g.lowerInstr(k, in, [3]int{operands[0].low, operands[1].low, operands[2].low})
		}
	}
	for _, store := range k.Stores {
		switch {
		case store.Kind == loop.Scatter:
			g.store(k, store, g.scatter(k, store, values[store.Index].low, values[store.Value].low))
		case k.Args[store.Arg].DType == ir.Int64:
			g.store64(store, values[store.Value])
		default:
			g.store(k, store, values[store.Value].low)
		}
	}
	return g, g.err
}

func (g *Graph) unknown(op ir.Op, dtype ir.DType) int {
	return g.fail("the CPU's loops have no %v of %v", op, dtype)
}

// ConstantBits is the value of a constant that is not an int64. A bool is 0 or 1.
func ConstantBits(in *loop.Instr) uint32 {
	switch {
	case in.DType == ir.Float32:
		return math.Float32bits(float32(in.Value))
	case in.DType == ir.Bool && in.Value != 0:
		return 1
	default:
		return uint32(ir.ToInteger(in.Value, ir.Int64))
	}
}

func (g *Graph) lowerInstr(k *loop.Kernel, in *loop.Instr, operands [3]int) int {
	switch in.Kind {
	case loop.Const:
		if in.DType == ir.Bool {
			return g.Word(-ConstantBits(in))
		}
		return g.Word(ConstantBits(in))
	case loop.Load, loop.Gather:
		return g.load(k, in.Arg, in.Step, []int{operands[0]}[:len(in.In)]...)
	case loop.Index:
		return g.index(in)
	case loop.Round:
		stored, _ := StoredAs(in.Precision) // Lower has checked
		return stored.round(g, operands[0])
	case loop.Reduce:
		return g.reduce(in.Op, in.DType, operands[0])
	case loop.Compute:
		return g.compute(in.Op, in.DType, k.Instrs[in.In[0]].DType, operands)
	default:
		return g.fail("the CPU's loops have no instruction of kind %d", in.Kind)
	}
}

func (g *Graph) reduce(op ir.Op, dtype ir.DType, x int) int {
	from := func(start uint32, by Op) int { return g.Add(Operation{Op: Reduce, Of: by, Bits: uint64(start)}, x) }
	switch {
	case op == ir.Max && dtype == ir.Bool:
		return from(0, Or)
	case op == ir.Max && dtype == ir.Int32:
		return from(signBit, MaxI32)
	case op == ir.Max && dtype == ir.Float32:
		return from(math.Float32bits(-infinity), MaxF32)
	case op == ir.Add && dtype == ir.Int32:
		return from(0, AddI32)
	case op == ir.Add && dtype == ir.Float32:
		return from(0, AddF32)
	default:
		return g.fail("the CPU's loops cannot reduce %v by %v", dtype, op)
	}
}

func (g *Graph) load(k *loop.Kernel, arg, step int, index ...int) int {
	stored, _ := StoredAs(k.Args[arg].DType) // Lower has checked
	return stored.load(g, Operation{Op: Load, Cursor: arg, Imm: step}, index...)
}

func (g *Graph) store(k *loop.Kernel, store loop.Store, v int) {
	dtype := k.Args[store.Arg].DType
	if store.Kind == loop.Column {
		g.useAsTotals(store.Arg)
		v = g.compute(store.Op, dtype, dtype, [3]int{g.load(k, store.Arg, 0), v})
	}
	stored, _ := StoredAs(dtype) // Lower has checked
	g.keepStore(store, stored.store(g, Operation{Op: Store, Cursor: store.Arg}, v))
}

// useAsTotals makes an argument the row of a column store or a scatter, whose contents change with every row.
func (g *Graph) useAsTotals(arg int) {
	g.Cursors[arg].Col, g.Cursors[arg].fact = 1, loop.Fact{ByRow: true, ByCol: true}
}

func (g *Graph) keepStore(store loop.Store, v int) {
	if store.Kind == loop.Row {
		g.RowStores = append(g.RowStores, v)
	} else {
		g.PointStores = append(g.PointStores, v)
	}
}

func (g *Graph) index(in *loop.Instr) int {
	v := g.Word(uint32(int64(in.Value)))
	if factOf(in.Strides).ByRow {
		strides := loop.Strides{Rows: in.Strides.Rows}
		g.Cursors = append(g.Cursors, Cursor{Strides: strides, Size: 1, Start: int(in.Value), fact: factOf(strides)})
		v = g.Add(Operation{Op: RowIndex, Cursor: len(g.Cursors) - 1})
	}
	if in.Strides.Col == 0 {
		return v
	}
	along := g.Add(Operation{Op: Column})
	if in.Strides.Col != 1 {
		along = g.Do(MulI32, along, g.Word(uint32(in.Strides.Col)))
	}
	if v == g.Word(0) {
		return along
	}
	return g.Do(AddI32, along, v)
}

// compute lowers an elementwise primitive whose first operand has the source type.
func (g *Graph) compute(op ir.Op, result, source ir.DType, in [3]int) int {
	switch {
	case op == ir.Select:
		return g.Choose(in[0], in[1], in[2])
	case op == ir.Cast:
		return g.cast(in[0], source, result)
	case source == ir.Float32:
		return g.computeFloats(op, in[0], in[1])
	case source == ir.Bool:
		return g.computeBools(op, in[0], in[1])
	case source == ir.Int32:
		return g.computeIntegers(op, in[0], in[1])
	default:
		return g.unknown(op, source)
	}
}

func (g *Graph) cast(x int, from, to ir.DType) int {
	switch {
	case from == to:
		return x
	case from == ir.Bool && to == ir.Float32:
		return g.Choose(x, g.Float(1), g.Word(0))
	case from == ir.Bool:
		return g.Choose(x, g.Word(1), g.Word(0))
	case to == ir.Bool && from == ir.Float32:
		return g.Do(NotEqualF32, x, g.Word(0))
	case to == ir.Bool:
		return g.not(g.Do(EqualI32, x, g.Word(0)))
	case to == ir.Float32:
		return g.Do(I32ToF32, x)
	default:
		return g.Do(F32ToI32, x)
	}
}

var (
	floatOps = map[ir.Op]Op{
		ir.Add: AddF32, ir.Sub: SubF32, ir.Mul: MulF32, ir.Div: DivF32, ir.Max: MaxF32, ir.Min: MinF32,
	}
	integerOps = map[ir.Op]Op{
		ir.Add: AddI32, ir.Sub: SubI32, ir.Mul: MulI32, ir.Max: MaxI32, ir.Min: MinI32,
		ir.And: And, ir.Or: Or,
	}
)

func (g *Graph) computeFloats(op ir.Op, x, y int) int {
	switch op {
	case ir.Neg:
		return g.Do(Xor, x, g.Word(signBit))
	case ir.Abs:
		return g.abs(x)
	case ir.Sqrt:
		return g.Do(SqrtF32, x)
	case ir.Floor:
		return g.Do(FloorF32, x)
	case ir.Pow:
		return g.pow(x, y)
	case ir.Exp:
		return g.exp(x)
	case ir.Log:
		return g.log(x)
	case ir.Tanh:
		return g.tanh(x)
	case ir.Erf:
		return g.erf(x)
	case ir.Sin:
		return g.Choose(g.Do(EqualF32, x, g.Word(0)), x, g.sine(x, 0))
	case ir.Cos:
		return g.sine(x, 0.25)
	case ir.Equal:
		return g.Do(EqualF32, x, y)
	case ir.Less:
		return g.Do(LessF32, x, y)
	case ir.LessEqual:
		return g.Do(LessEqualF32, x, y)
	}
	if code, ok := floatOps[op]; ok {
		return g.Do(code, x, y)
	}
	return g.unknown(op, ir.Float32)
}

func (g *Graph) computeBools(op ir.Op, x, y int) int {
	switch op {
	case ir.Not:
		return g.not(x)
	case ir.And, ir.Min:
		return g.Do(And, x, y)
	case ir.Or, ir.Max:
		return g.Do(Or, x, y)
	case ir.Equal, ir.Less, ir.LessEqual:
		return g.computeIntegers(op, y, x) // true is -1, so the order is reversed
	default:
		return g.unknown(op, ir.Bool)
	}
}

func (g *Graph) computeIntegers(op ir.Op, x, y int) int {
	switch op {
	case ir.Neg:
		return g.Do(SubI32, g.Word(0), x)
	case ir.Abs:
		return g.Do(AbsI32, x)
	case ir.Floor:
		return x
	case ir.Div:
		quotient := g.inDoubles(I32ToF64, F64ToI32, func(in []int) int { return g.Do(DivF64, in...) }, x, y)
		return g.Choose(g.Do(EqualI32, y, g.Word(0)), g.Word(0), quotient)
	case ir.Pow:
		return g.power(g.cast64(halves{low: x}, ir.Int32, ir.Int64), g.cast64(halves{low: y}, ir.Int32, ir.Int64), 32).low
	case ir.Equal:
		return g.Do(EqualI32, x, y)
	case ir.Less:
		return g.Do(GreaterI32, y, x)
	case ir.LessEqual:
		return g.not(g.Do(GreaterI32, x, y))
	case ir.Hash:
		fold := func(x int, shift int) int { return g.Do(Xor, x, g.shift(ShiftRight, x, shift)) }
		x = g.Do(MulI32, fold(g.Do(Xor, x, y), 16), g.Word(ir.HashFactor1))
		return fold(g.Do(MulI32, fold(x, 15), g.Word(ir.HashFactor2)), 15)
	}
	if code, ok := integerOps[op]; ok {
		return g.Do(code, x, y)
	}
	return g.unknown(op, ir.Int32)
}
