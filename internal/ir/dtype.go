// Package ir defines element types, shapes, the op table and graphs of ops.
package ir

import (
	endian "encoding/binary"
	"fmt"
	"math"
)

// DType is the type of a tensor's elements.
type DType uint8

// The element types. Users may have stored their numbers, so a new one goes last. The order means nothing.
const (
	Invalid DType = iota
	Float32
	BFloat16
	Int32
	Int64
	Bool
	Float16
	Float8E4M3
	Float8E5M2
)

// DTypeKind sorts dtypes for promotion, in which the greater kind wins.
type DTypeKind uint8

// The kinds. An unknown dtype has none.
const (
	BoolKind DTypeKind = iota + 1
	IntKind
	FloatKind
)

// DTypeInfo is a row of the dtype table.
type DTypeInfo struct {
	Name  string
	Bytes int
	Kind  DTypeKind
	// Compute is what registers hold, and what sums are taken in.
	Compute DType
	// Gradient is the dtype of a float's gradient. It is a wider one if small gradients would vanish in the dtype itself.
	Gradient DType
	// Digits is the number of significant bits in a float.
	Digits int
	// Encode gives the bits of the element nearest to x, which for an integer must be in range. Decode reverses it.
	Encode func(x float64) uint64
	Decode func(bits uint64) float64
}

var dtypeTable = [1 << 8]DTypeInfo{
	Invalid: {Name: "invalid"},
	Float32: {
		Name: "float32", Bytes: 4, Kind: FloatKind, Compute: Float32, Gradient: Float32, Digits: 24,
		Encode: func(x float64) uint64 { return uint64(math.Float32bits(float32(x))) },
		Decode: func(bits uint64) float64 { return float64(math.Float32frombits(uint32(bits))) },
	},
	BFloat16: {
		Name: "bfloat16", Bytes: 2, Kind: FloatKind, Compute: Float32, Gradient: BFloat16, Digits: 8,
		Encode: func(x float64) uint64 { return uint64(ToBFloat16(float32(x))) },
		Decode: func(bits uint64) float64 { return float64(FromBFloat16(uint16(bits))) },
	},
	Float16: {
		Name: "float16", Bytes: 2, Kind: FloatKind, Compute: Float32, Gradient: Float32, Digits: 11,
		Encode: func(x float64) uint64 { return uint64(ToFloat16(float32(x))) },
		Decode: func(bits uint64) float64 { return float64(FromFloat16(uint16(bits))) },
	},
	Float8E4M3: fp8Info("float8_e4m3", E4M3Form),
	Float8E5M2: fp8Info("float8_e5m2", E5M2Form),
	Int32: {
		Name: "int32", Bytes: 4, Kind: IntKind, Compute: Int32,
		Encode: func(x float64) uint64 { return uint64(uint32(int32(x))) },
		Decode: func(bits uint64) float64 { return float64(int32(bits)) },
	},
	Int64: {
		Name: "int64", Bytes: 8, Kind: IntKind, Compute: Int64,
		Encode: func(x float64) uint64 { return uint64(int64(x)) },
		Decode: func(bits uint64) float64 { return float64(int64(bits)) },
	},
	Bool: {
		Name: "bool", Bytes: 1, Kind: BoolKind, Compute: Bool,
		Encode: func(x float64) uint64 { return uint64(truth(x != 0)) },
		Decode: func(bits uint64) float64 { return float64(bits) },
	},
}

// InfoOf returns a dtype's row of the table, which is empty for an unknown one. It and its like are no methods, since
// DType's methods are public.
func InfoOf(d DType) *DTypeInfo { return &dtypeTable[d] }

// DTypes lists the dtypes that have a property, apart from FP8, which few ops take.
func DTypes(has func(DType) bool) (list []DType) {
	for i := range dtypeTable {
		if IsKnown(DType(i)) && !IsFP8(DType(i)) && has(DType(i)) {
			list = append(list, DType(i))
		}
	}
	return list
}

func (d DType) String() string {
	if InfoOf(d).Name == "" {
		return fmt.Sprintf("dtype(%d)", uint8(d))
	}
	return InfoOf(d).Name
}

// Size is the number of bytes in one element.
func (d DType) Size() int { return InfoOf(d).Bytes }

// IsFloat reports whether d is a floating-point type.
func (d DType) IsFloat() bool { return InfoOf(d).Kind == FloatKind }

// IsInt reports whether d is an integer type.
func (d DType) IsInt() bool { return InfoOf(d).Kind == IntKind }

// IsKnown reports whether a tensor can have the dtype.
func IsKnown(d DType) bool { return InfoOf(d).Kind != 0 }

// IsNarrow reports whether d is a float type that is only stored: arithmetic widens it to float32, and rounds the result.
func IsNarrow(d DType) bool { return d.IsFloat() && Widened(d) != d }

// Widened is the dtype that registers hold for d.
func Widened(d DType) DType { return InfoOf(d).Compute }

// Trains reports whether d is a float type that holds its own gradients, as one that a model computes in must.
func Trains(d DType) bool { return d.IsFloat() && InfoOf(d).Gradient == d }

// CheckTrains explains why a model cannot compute, or send gradients, in a dtype.
func CheckTrains(d DType) error {
	switch {
	case !d.IsFloat():
		return fmt.Errorf("%s is not a float type", d)
	case !Trains(d):
		return fmt.Errorf("computing in %s needs loss scaling, which is not implemented; use one of %v", d, DTypes(Trains))
	}
	return nil
}

// Nearest is the value that a tensor of the dtype holds for x.
func Nearest(d DType, x float64) float64 { return InfoOf(d).Decode(InfoOf(d).Encode(x)) }

// AppendElement appends x as a tensor of the dtype stores it.
func AppendElement(data []byte, d DType, x float64) []byte {
	switch bits := InfoOf(d).Encode(x); d.Size() {
	case 1:
		return append(data, byte(bits))
	case 2:
		return endian.LittleEndian.AppendUint16(data, uint16(bits))
	case 4:
		return endian.LittleEndian.AppendUint32(data, uint32(bits))
	default:
		return endian.LittleEndian.AppendUint64(data, bits)
	}
}

// Element reads the first element of data.
func Element(d DType, data []byte) float64 {
	switch decode := InfoOf(d).Decode; d.Size() {
	case 1:
		return decode(uint64(data[0]))
	case 2:
		return decode(uint64(endian.LittleEndian.Uint16(data)))
	case 4:
		return decode(uint64(endian.LittleEndian.Uint32(data)))
	default:
		return decode(endian.LittleEndian.Uint64(data))
	}
}

// ToInteger rounds towards zero, to the nearest number that an integer type holds. NaN becomes zero.
func ToInteger(x float64, dtype DType) int64 {
	greatest := int64(1)<<(8*dtype.Size()-1) - 1
	switch {
	case math.IsNaN(x):
		return 0
	case x >= float64(greatest):
		return greatest
	case x <= float64(-greatest-1):
		return -greatest - 1
	}
	return int64(x)
}

// ToBFloat16 rounds to the nearest bfloat16, ties to even. NaN stays NaN.
func ToBFloat16(f float32) uint16 {
	bits := math.Float32bits(f)
	if bits&0x7fffffff > 0x7f800000 {
		return uint16(bits>>16) | 0x40
	}
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

// FromBFloat16 widens a bfloat16 exactly.
func FromBFloat16(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) }

// FromFloat16 widens a float16 exactly.
func FromFloat16(half uint16) float32 {
	sign, magnitude := uint32(half&0x8000)<<16, uint32(half&0x7FFF)
	switch {
	case magnitude < 0x0400: // subnormal
		return math.Float32frombits(sign | math.Float32bits(float32(magnitude)*0x1p-24))
	case magnitude >= 0x7C00: // infinite or NaN
		return math.Float32frombits(sign | 0x7F800000 | magnitude<<13)
	}
	return math.Float32frombits(sign | (magnitude<<13 + (127-15)<<23))
}

// ToFloat16 rounds to the nearest float16, ties to even. From 65520 on that is infinity. NaN stays NaN.
func ToFloat16(x float32) uint16 {
	bits := math.Float32bits(x)
	sign, magnitude := uint16(bits>>16)&0x8000, bits&0x7FFFFFFF
	switch size := math.Float32frombits(magnitude); {
	case magnitude > 0x7F800000:
		return sign | 0x7E00
	case size >= 0x1p16:
		return sign | 0x7C00
	case size < 0x1p-14:
		return sign | uint16(math.RoundToEven(float64(size)*0x1p24))
	}
	return sign | uint16((magnitude-(127-15)<<23+0xFFF+magnitude>>13&1)>>13)
}
