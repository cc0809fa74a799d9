package ir

import "math"

func init() {
	declared := func(a *Attrs, _ []*Type) ([]Type, error) {
		return result(a.DType, a.Ints, require(a.DType > Invalid && a.DType <= Bool, "unknown dtype"))
	}
	const source = "it has no operand"
	// Input and Slot: DType and Ints are the type. Axis is the input's number, or the slot's offset in bytes.
	table[Input] = Def{Infer: declared, NoGrad: source}
	table[Slot] = Def{Infer: declared, NoGrad: source}
	// Const: DType and Ints are the type, and Float the value.
	table[Const] = Def{
		Infer: declared, NoGrad: source,
		Reference: func(a *Attrs, _, out []*Array) {
			for i := range out[0].Data {
				out[0].Data[i] = a.Float
			}
		},
		Samples: samples(
			sample(Attrs{DType: Float32, Ints: Dims(3, 7), Float: -1.5}),
			sample(Attrs{DType: BFloat16, Ints: Dims(19), Float: 3}),
			sample(Attrs{DType: Int64, Ints: Dims(2), Float: 1 << 40}),
			sample(Attrs{DType: Bool, Float: 1})),
	}
	// Iota: the row-major index of each element of the shape Ints.
	table[Iota] = Def{
		Infer: func(a *Attrs, _ []*Type) ([]Type, error) {
			return result(Int32, a.Ints, require(a.Ints.Elements() <= math.MaxInt32, "more indices than int32 holds"))
		},
		NoGrad: source,
		Reference: func(_ *Attrs, _, out []*Array) {
			for i := range out[0].Data {
				out[0].Data[i] = float64(i)
			}
		},
		Samples: samples(sample(Attrs{Ints: Dims(37)}), sample(Attrs{Ints: Dims(3, 5)})),
	}
	// HostCall: Axis numbers the Go function. DType and Ints are the result's type; with no DType there is no result.
	// Flag marks a check, which runs before any input is overwritten.
	table[HostCall] = Def{
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			if a.DType == Invalid {
				return nil, nil
			}
			return declared(a, in)
		},
		NoGrad: "Go code is opaque",
	}
}
