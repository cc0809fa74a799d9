package ir

import "math"

// The ops here round at random, so that small changes add up over many steps. They take runs of elements as rows, with the
// int32 position [rows, 1] that each run has in its whole tensor, and a key. A draw depends on the position and the key alone.

// The greatest codes of the moments. A first moment is its block's greatest size times the signed square of code/127, and a
// second is that times the fourth power of code/255.
const (
	firstCodes  = 127
	secondCodes = 255
)

func checkRuns(x, positions, key *Type) error {
	return require(x.rank == 2 && *positions == Type{Int32, x.With(1, 1)} && *key == Type{DType: Int32},
		"needs a matrix, an int32 position for each row, and an int32 key")
}

// runDims is the rule of an op whose first operands, and all of whose results, have the same rows.
func runDims(operands int, in, out []*Type) DimRule {
	columns := Factor{Cut: Coupled, In: AxisOf{}, Out: AxisOf{}}
	for _, side := range []struct {
		types []*Type
		axes  AxisOf
	}{{in[:operands], columns.In}, {out, columns.Out}} {
		for i, t := range side.types {
			if i == 0 || t.dims[1] > 1 {
				side.axes[i] = 1
			}
		}
	}
	return DimRule{{Cut: Parallel, In: each(operands, 0), Out: each(len(out), 0)}, columns}
}

func init() {
	const inOptimizer = "it appears only in an optimizer, which is not differentiated"
	// RoundRandomly takes float32 to one of the two nearest bfloat16 numbers, whose mean is then the operand.
	table[RoundRandomly] = Def{
		Name: "round_randomly", Class: Composite,
		Dims: func(_ *Attrs, in, out []*Type) DimRule { return runDims(2, in, out) },
		Infer: func(_ *Attrs, in []*Type) ([]Type, error) {
			return result(BFloat16, in[0].Shape, checkDType(in[0], []DType{Float32}), checkRuns(in[0], in[1], in[2]))
		},
		NoGrad: inOptimizer, Decompose: roundRandomly,
		Samples: samples(sample(Attrs{}, floats(3, 19), ints(999, 3, 1), ints(1<<30))),
	}
	// AdamW8 is AdamW with a byte for each moment. It takes a weight and its gradient [blocks, n], int32 codes [blocks, n/2],
	// the greatest size of each moment [blocks, 1], positions, a key and the settings. It gives the next weight, codes and sizes.
	// The low half of word i has element i, and the high half element i+n/2: the second moment's byte, and then the first's.
	table[AdamW8] = Def{
		Name: "adamw8", Class: Composite,
		Dims: func(_ *Attrs, in, out []*Type) DimRule { return runDims(6, in, out) },
		Infer: func(_ *Attrs, in []*Type) ([]Type, error) {
			if err := checkRuns(in[0], in[5], in[6]); err != nil {
				return nil, err
			}
			codes, scales := Type{Int32, in[0].With(1, in[0].dims[1]/2)}, Type{Float32, in[0].With(1, 1)}
			return results([]Type{*in[0], codes, scales, scales}, checkDType(in[0], floatTypes),
				require(in[0].dims[1]%2 == 0 && in[1].Shape == in[0].Shape && *in[2] == codes && *in[3] == scales && *in[4] == scales, "the shapes differ"))
		},
		NoGrad: inOptimizer, Decompose: adamW8,
		Samples: samples(sample(Attrs{}, floats(3, 8), floats(3, 8), ints(0, 3, 4).in(math.MinInt32, math.MaxInt32), positives(3, 1), positives(3, 1),
			ints(999, 3, 1), ints(1<<30), floats(AdamSettings).in(0.1, 0.9))),
	}
}

// runBits draws for each element of some runs, or of the parts of them from a column on.
func runBits(b *Builder, shape Shape, from int, positions, key Val) Val {
	position := b.Add(b.Indices(shape, 1), b.Shift(b.Broadcast(positions, shape), float64(from)))
	return b.Do(Hash, position, b.Spread(key, position))
}

func roundRandomly(b *Builder, _ *Attrs, in []Val) []Val {
	x := in[0]
	nearest := b.Float(b.Cast(x, BFloat16))
	rest := b.Sub(x, nearest)
	// This is between 5/8 and 5/4 of the gap to the neighbour on either side, so the sum rounds to that neighbour.
	step := b.Scale(b.Do(Abs, nearest), 1.25/256)
	other := b.Float(b.Cast(b.Add(nearest, b.Do(Select, b.Do(Less, rest, b.Like(x, 0)), b.Do(Neg, step), step)), BFloat16))
	draw := unitFraction(b, runBits(b, x.Type().Shape, 0, in[1], in[2]))
	isOther := b.Do(Less, b.Mul(draw, b.Do(Abs, b.Sub(other, nearest))), b.Do(Abs, rest))
	return []Val{b.Cast(b.Do(Select, isOther, other, nearest), BFloat16)}
}

// momentCodes gives the codes of one half of each word over the greatest. The low half holds the first moment's plus 128.
func momentCodes(b *Builder, words Val, half int) (first, second Val) {
	field := func(mask float64) Val { return b.Float(b.Do(And, words, b.Like(words, mask))) }
	if half == 0 {
		return b.Scale(b.Shift(field(0xff00), -128<<8), 1.0/(firstCodes<<8)), b.Scale(field(0xff), 1.0/secondCodes)
	}
	return b.Scale(field(-1<<24), 1.0/(firstCodes<<24)), b.Scale(field(0xff0000), 1.0/(secondCodes<<16))
}

// adamW8 takes two kernels, so that each writes in place: one for the weights, and one for the moments, in which a word's two
// halves lie side by side. The weights follow the moments as they are before their rounding.
func adamW8(b *Builder, _ *Attrs, in []Val) []Val {
	words, scales, settings := in[2], in[3:5], in[7]
	blocks, n := words.Type().dims[0], words.Type().dims[1]
	square := func(x Val) Val { return b.Mul(x, x) }
	decode := func(first, second Val) (_, _ Val) {
		scale := func(i int) Val { return b.SpreadLeading(scales[i], first.Type().Shape) }
		return b.Mul(b.Mul(first, b.Do(Abs, first)), scale(0)), b.Mul(square(square(second)), scale(1))
	}
	both := b.Broadcast(b.Reshape(words, Dims(blocks, 1, n)), Dims(blocks, 2, n))
	halves := both.Type().Shape
	isHigh := b.Cast(b.Indices(halves, 1), Bool)
	lowFirst, lowSecond := momentCodes(b, both, 0)
	highFirst, highSecond := momentCodes(b, both, 1)
	first, second := decode(b.Do(Select, isHigh, highFirst, lowFirst), b.Do(Select, isHigh, highSecond, lowSecond))
	weight := b.Reshape(adamW(b, nil, []Val{b.Reshape(in[0], halves), b.Reshape(in[1], halves), first, second, settings})[0], in[0].Type().Shape)

	var firsts, seconds [2]Val
	for half := range 2 {
		first, second := decode(momentCodes(b, words, half))
		first, second = nextMoments(b, b.Float(b.Slice(in[1], 1, half*n, (half+1)*n)), first, second, settings)
		// An element whose square has overflowed starts afresh, and does not take its block with it.
		isFinite := b.Do(Less, second, b.Like(second, math.Inf(1)))
		firsts[half], seconds[half] = b.Mask(isFinite, first), b.Mask(isFinite, second)
	}
	firstScale := b.ReduceLast(ReduceMax, b.Do(Max, b.Do(Abs, firsts[0]), b.Do(Abs, firsts[1])))
	secondScale := b.ReduceLast(ReduceMax, b.Do(Max, seconds[0], seconds[1]))
	// encode picks between the codes around a size, in proportion to its distance from their values.
	encode := func(size, scale, draw Val, squarings int, most float64) Val {
		repeated := func(f func(Val) Val, x Val) Val {
			for range squarings {
				x = f(x)
			}
			return x
		}
		inverse := b.Div(b.Like(scale, 1), b.Do(Max, scale, b.Like(scale, 0x1p-126)))
		y := b.Scale(b.Mul(size, b.Spread(inverse, size)), math.Pow(most, float64(int(1)<<squarings)))
		// The bounds keep the roots among the codes, and away from the numbers whose roots are slow.
		bounded := b.Do(Min, b.Do(Max, y, b.Like(y, 0.5)), b.Like(y, math.Pow(most-0.5, float64(int(1)<<squarings))))
		below := b.Do(Floor, repeated(func(x Val) Val { return b.Do(Sqrt, x) }, bounded))
		low, high := repeated(square, below), repeated(square, b.Shift(below, 1))
		return b.Add(below, b.Float(b.Do(Less, b.Mul(draw, b.Sub(high, low)), b.Sub(y, low))))
	}
	var packed [2]Val
	for half := range 2 {
		bits := runBits(b, words.Type().Shape, half*n, in[5], in[6])
		draw := func(mask, unit float64) Val { return b.Scale(b.Float(b.Do(And, bits, b.Like(bits, mask))), 1/unit) }
		first, zero := encode(b.Do(Abs, firsts[half]), firstScale, draw(0xffff, 1<<16), 1, firstCodes), b.Like(firsts[half], 0)
		first = b.Do(Select, b.Do(Less, firsts[half], zero), b.Do(Neg, first), first)
		// A second moment that vanished beside a first would make a huge step.
		second := b.Do(Max, encode(seconds[half], secondScale, draw(0x7fff0000, 1<<31), 2, secondCodes), b.Float(b.Do(Less, zero, seconds[half])))
		packed[half] = b.Cast(b.Add(b.Scale(first, 256), second), Int32)
	}
	next := []Val{b.Add(b.Shift(packed[0], 128<<8), b.Scale(packed[1], 1<<16)), firstScale, secondScale}
	for i, x := range next {
		next[i] = b.Do(Select, b.Cast(adamSetting(b, settings, AdamApply, x), Bool), x, in[2+i])
	}
	return append([]Val{weight}, next...)
}
