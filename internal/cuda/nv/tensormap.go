package nv

import "unsafe"

// TensorMap describes an array of three dimensions, the dense one first, to the bulk copy engine of sm_90 and later. A box of it
// lies in shared memory in swizzled rows of 128 bytes. What lies outside the array reads as zeros, and is not written.
// The engine then reads the array's first address instead, so that must be a real one.
type TensorMap struct {
	ElementBytes int // 1, 2 or 4; where the engine adds, they are bfloat16 or float32
	Sizes, Box   [3]int
	Strides      [2]int // in bytes, and multiples of 16
	// Outer, if not zero, is the size of a fourth dimension, of which a box takes one element.
	Outer, OuterStride int
}

// MapWords is the size of an encoded TensorMap, which a kernel must find at a multiple of 64 bytes.
const MapWords = 16

// EncodeMap writes the form in which a kernel takes an array that starts at an address.
func (d *Driver) EncodeMap(to []uint64, m TensorMap, address uintptr) error {
	const typeByte, typeBFloat16, typeFloat32, noInterleave, swizzle128, promote256, fillZeros = 0, 9, 7, 0, 3, 3, 0
	dtype := typeBFloat16
	switch m.ElementBytes {
	case 1:
		dtype = typeByte
	case 4:
		dtype = typeFloat32
	}
	// No type of Go's has the alignment that the driver asks for.
	room := make([]uint64, MapWords+8)
	encoded := room[-uintptr(unsafe.Pointer(&room[0]))%64/8:][:MapWords]
	sizes, strides := [4]int{m.Sizes[0], m.Sizes[1], m.Sizes[2], m.Outer}, [3]int{m.Strides[0], m.Strides[1], m.OuterStride}
	box := [4]uint32{uint32(m.Box[0]), uint32(m.Box[1]), uint32(m.Box[2]), 1}
	err := d.call("cuTensorMapEncodeTiled", encoded, dtype, 3+min(m.Outer, 1), address, &sizes, &strides, &box, &[4]uint32{1, 1, 1, 1},
		noInterleave, swizzle128, promote256, fillZeros)
	copy(to, encoded)
	return err
}
