package nv

import "unsafe"

// TensorMap describes an array of three dimensions, the dense one first, to the bulk copy engine of sm_90 and later. A box of it
// lies in shared memory in swizzled rows of 128 bytes. What lies outside the array reads as zeros, and is not written.
type TensorMap struct {
	ElementBytes int // 2 or 4; where the engine adds, they are bfloat16 or float32
	Sizes, Box   [3]int
	Strides      [2]int // in bytes, and multiples of 16
}

// MapWords is the size of an encoded TensorMap, which a kernel must find at a multiple of 64 bytes.
const MapWords = 16

// EncodeMap writes the form in which a kernel takes an array that starts at an address.
func (d *Driver) EncodeMap(to []uint64, m TensorMap, address uintptr) error {
	const typeBFloat16, typeFloat32, noInterleave, swizzle128, promote256, fillZeros = 9, 7, 0, 3, 3, 0
	dtype := typeBFloat16
	if m.ElementBytes == 4 {
		dtype = typeFloat32
	}
	// No type of Go's has the alignment that the driver asks for.
	room := make([]uint64, MapWords+8)
	encoded := room[-uintptr(unsafe.Pointer(&room[0]))%64/8:][:MapWords]
	box := [3]uint32{uint32(m.Box[0]), uint32(m.Box[1]), uint32(m.Box[2])}
	err := d.call("cuTensorMapEncodeTiled", encoded, dtype, len(m.Sizes), address, &m.Sizes, &m.Strides, &box, &[3]uint32{1, 1, 1},
		noInterleave, swizzle128, promote256, fillZeros)
	copy(to, encoded)
	return err
}
