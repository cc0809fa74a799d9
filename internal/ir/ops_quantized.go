package ir

import "math"

// NF4Levels are the values of the 4-bit codes, as shares of their block's greatest size.
var NF4Levels = [16]float32{
	-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0,
	0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1,
}

// Int8Step is the value of the 8-bit code 1, as a share of its row's greatest size.
const Int8Step = float32(1.0 / 127)

// How many codes an int32 holds.
const (
	NF4PerWord  = 8
	Int8PerWord = 4
)

// Dequantize takes int32 words [..., rows/n, columns] and float32 scales [..., rows, groups], and gives [..., rows, columns].
// A word has the codes of n rows in one column, the first lowest, so a loop reads words as it writes results. With n = 8
// the codes are NF4, and with n = 4 signed bytes. Each scale serves a run of a row's columns. The compiler may give NF4 a third
// operand, NF4Table, to look the levels up in.
func init() {
	words := func(dims ...int) Draw { return ints(0, dims...).in(math.MinInt32, math.MaxInt32) }
	table[Dequantize] = Def{
		Name: "dequantize", Class: Composite, Attrs: AttrDType,
		Dims: func(a *Attrs, in, out []*Type) DimRule {
			rule := pointwiseDims(a, in, out)
			if in[1].Dim(-1) == 1 {
				delete(rule[len(rule)-1].In, 1)
			}
			return rule
		},
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			codes, scales := in[0], in[1]
			if err := require(codes.rank >= 2 && codes.rank == scales.rank && codes.DType == Int32 && scales.DType == Float32 && a.DType.IsFloat(),
				"needs matrices of int32 codes and of float32 scales, and gives floats"); err != nil {
				return nil, err
			}
			shape, rows := scales.With(-1, codes.Dim(-1)), codes.Dim(-2)
			return result(a.DType, shape, require(codes.Dim(-1)%scales.Dim(-1) == 0 &&
				(shape == codes.With(-2, rows*NF4PerWord) || shape == codes.With(-2, rows*Int8PerWord)), "the scales do not fit the codes"))
		},
		NoGrad: "quantised weights are frozen", Decompose: dequantize,
		Samples: samples(
			sample(Attrs{DType: Float32}, words(2, 32), positives(16, 2)),
			sample(Attrs{DType: BFloat16}, words(2, 1, 6), positives(2, 8, 3)),
			sample(Attrs{DType: Float32}, words(3, 19), positives(12, 1))),
	}
}

func dequantize(b *Builder, a *Attrs, in []Val) []Val {
	codes, scales := in[0].Type(), in[1].Type()
	perWord, groups := scales.Dim(-2)/codes.Dim(-2), scales.Dim(-1)
	rows, run := codes.Elements()/codes.Dim(-1), codes.Dim(-1)/groups
	word := b.Broadcast(b.Reshape(in[0], Dims(rows, 1, groups, run)), Dims(rows, perWord, groups, run))
	place := b.Indices(word.Type().Shape, 1)
	var level Val
	if perWord == NF4PerWord && len(in) > 2 {
		highest := b.Mul(word, powerOf(b, Int32, 16, b.Sub(b.Like(place, NF4PerWord-1), place), perWord))
		code := b.Div(b.Do(And, highest, b.Like(word, -1<<28)), b.Like(word, 1<<28))
		code = b.Reshape(b.Do(And, code, b.Like(code, 15)), Dims(word.Type().Elements()))
		level = b.Reshape(b.Do(Gather, in[2], code), word.Type().Shape)
	} else if perWord == NF4PerWord {
		level = chooseLevel(b, word, powerOf(b, Int32, 16, place, perWord))
	} else {
		lowest := powerOf(b, Int32, 256, place, perWord)
		size := b.Mul(b.Float(b.Do(And, word, b.Scale(lowest, 127))), powerOf(b, Float32, 1.0/256, place, perWord))
		level = b.Scale(b.Do(Select, hasBits(b, word, b.Scale(lowest, 128)), b.Shift(size, -128), size), float64(Int8Step))
	}
	weight := b.Mul(level, b.Spread(b.Reshape(in[1], Dims(rows, perWord, groups, 1)), level))
	return []Val{b.Reshape(b.Cast(weight, a.DType), scales.With(-1, codes.Dim(-1)))}
}

func hasBits(b *Builder, x, mask Val) Val { return b.Cast(b.Do(And, x, mask), Bool) }

// powerOf raises a base to a code's place in its word, which is below end. It stands in for shifts, and is the same along a row.
func powerOf(b *Builder, dtype DType, base float64, place Val, end int) Val {
	p := b.Full(dtype, place.Type().Shape, 1)
	for bit := 1; bit < end; bit, base = 2*bit, base*base {
		p = b.Do(Select, hasBits(b, place, b.Like(place, float64(bit))), b.Scale(p, base), p)
	}
	return p
}

// chooseLevel finds the level of the four bits of a word from one up, by a tree of choices.
func chooseLevel(b *Builder, word, bit Val) Val {
	var levels []Val
	for _, each := range NF4Levels {
		levels = append(levels, b.Full(Float32, word.Type().Shape, float64(each)))
	}
	for ; len(levels) > 1; bit, levels = b.Add(bit, bit), levels[:len(levels)/2] {
		isSet := hasBits(b, word, bit)
		for i := range len(levels) / 2 {
			levels[i] = b.Do(Select, isSet, levels[2*i+1], levels[2*i])
		}
	}
	return levels[0]
}

// NF4Table computes NF4Levels.
func (b *Builder) NF4Table() Val {
	codes := b.Indices(Dims(len(NF4Levels)), 0)
	return chooseLevel(b, codes, b.Like(codes, 1))
}
