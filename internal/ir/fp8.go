package ir

import "math"

// Minifloat is the form of a float of one or two bytes.
type Minifloat struct {
	Fraction, Bias int     // the bits after the point, and what is added to the exponent
	Greatest       float32 // finite size
}

// The forms of FP8. A store saturates, as a GPU's does, so it never gives an infinity.
var (
	E4M3Form = Minifloat{Fraction: 3, Bias: 7, Greatest: 448}
	E5M2Form = Minifloat{Fraction: 2, Bias: 15, Greatest: 57344}
)

const fp8NaN = 0x7f

// IsFP8 reports whether d is a float of one byte. Only casts, views, joins, gathers between ranks and the ops of ops_fp8*.go take
// one, and no user's tensor has it.
func IsFP8(d DType) bool { return d.IsFloat() && d.Size() == 1 }

// fp8Info is the row of the dtype table for a form.
func fp8Info(name string, f Minifloat) DTypeInfo {
	return DTypeInfo{
		Name: name, Bytes: 1, Kind: FloatKind, Compute: Float32, Gradient: Float32, Digits: f.Fraction + 1,
		Encode: func(x float64) uint64 { return uint64(f.ToFP8(float32(x))) },
		Decode: func(bits uint64) float64 { return float64(f.FromFP8(uint8(bits))) },
	}
}

// ToFP8 rounds to the nearest finite value, ties to even. NaN stays NaN.
func (f Minifloat) ToFP8(x float32) uint8 {
	if math.IsNaN(float64(x)) {
		return fp8NaN
	}
	size := min(math.Abs(float64(x)), float64(f.Greatest))
	exponent := max(math.Ilogb(size), 1-f.Bias)
	// The count of last places includes the leading one, which adds to the exponent, as does a carry.
	places := int(math.RoundToEven(math.Ldexp(size, f.Fraction-exponent)))
	return uint8(math.Float32bits(x)>>24)&0x80 | uint8((exponent+f.Bias-1)<<f.Fraction+places)
}

// FromFP8 widens exactly.
func (f Minifloat) FromFP8(bits uint8) float32 {
	magnitude := int(bits & 0x7f)
	exponent := max(magnitude>>f.Fraction, 1)
	size := math.Ldexp(float64(magnitude-(exponent-1)<<f.Fraction), exponent-f.Bias-f.Fraction)
	word := math.Float32bits(float32(size))
	if size > float64(f.Greatest) { // infinite if it has no fraction, and otherwise NaN
		word |= 0x7f800000
	}
	return math.Float32frombits(uint32(bits&0x80)<<24 | word)
}
