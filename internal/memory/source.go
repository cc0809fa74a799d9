package memory

import (
	"hash/crc32"
	"slices"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/box"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Fill writes the elements of a whole tensor from a row-major offset on. It may be called from several goroutines.
type Fill func(dst []float32, offset int) error

// Stored gives the same elements as a Fill, but as bytes of the dtype in which a file has them.
type Stored struct {
	DType ir.DType
	Read  func(dst []byte, offset int) error
}

// Source is where a variable's first value comes from.
type Source struct {
	Fill   Fill // nil for zeros
	Stored Stored
	// IsPure says that Fill cannot fail and keeps no reference to what it writes, and that nobody can tell when it runs.
	IsPure bool
}

// Within returns the first value of a box of the tensor.
func (f Source) Within(b *box.Box) Source {
	piece := f
	if b != nil && f.Fill != nil {
		piece.Fill = func(dst []float32, offset int) error { return box.Read(b, dst, 1, offset, f.Fill) }
	}
	if b != nil && f.Stored.Read != nil {
		piece.Stored.Read = func(dst []byte, offset int) error {
			return box.Read(b, dst, f.Stored.DType.Size(), offset, f.Stored.Read)
		}
	}
	return piece
}

// Extent says which part of a whole tensor a rank stores: Count elements from Start in row-major order, and then zeros.
type Extent struct {
	Whole        ir.Shape
	Start, Count int
	// Box, if not nil, says that Whole is itself only this rank's piece of a tensor that is cut over a mesh.
	Box *box.Box
}

// Full is the shape of the tensor that all ranks together hold.
func (e Extent) Full() ir.Shape {
	if e.Box != nil {
		return e.Box.Whole
	}
	return e.Whole
}

// PerRun returns the extent, and the shape that a rank stores, of a tensor with one element for each run of so many along the
// last axis. It is false if this rank has only a part of some run.
func (e Extent) PerRun(local ir.Shape, run int) (_ Extent, _ ir.Shape, whole bool) {
	whole = true
	divide := func(n int) int {
		whole = whole && n%run == 0
		return n / run
	}
	shorten := func(s ir.Shape) ir.Shape { return s.With(-1, divide(s.Dim(-1))) }
	e.Whole, e.Start, e.Count = shorten(e.Whole), divide(e.Start), divide(e.Count)
	if local.Elements() > 1 { // one is what a rank with no part of a flat buffer stores
		local = shorten(local)
	}
	if e.Box != nil {
		own, last := *e.Box, len(e.Box.Axes)-1
		own.Whole, own.Axes = shorten(own.Whole), append(slices.Clone(own.Axes[:last]), nil)
		for _, r := range e.Box.Axes[last] {
			own.Axes[last] = own.Axes[last].Append(divide(r[0]), divide(r[1]))
		}
		e.Box = &own
	}
	return e, local, whole
}

func viewAs[To, From any](data []From) []To {
	var to To
	var from From
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(data))), len(data)*int(unsafe.Sizeof(from))/int(unsafe.Sizeof(to)))
}

// Words is the source of a tensor of int32. Its Fill gives their bits, for Checksum.
func Words(fill func(dst []uint32, offset int) error) Source {
	return Source{
		Fill:   func(dst []float32, offset int) error { return fill(viewAs[uint32](dst), offset) },
		Stored: Stored{ir.Int32, func(dst []byte, offset int) error { return fill(viewAs[uint32](dst), offset) }},
	}
}

// Floats is the Fill that gives the elements of a dtype in the window.
func (w Window) Floats(dtype ir.DType) Fill {
	return func(dst []float32, offset int) error {
		size := dtype.Size()
		data := make([]byte, len(dst)*size)
		err := w.Read(data, int64(offset*size))
		for i := range dst {
			dst[i] = float32(ir.Element(dtype, data[i*size:]))
		}
		return err
	}
}

// Peek gives whole elements, from a byte of what Write would store on, to memory that is aligned for them. It is false if it cannot.
func (f Source) Peek(dst []byte, offset int64, dtype ir.DType, e Extent) (bool, error) {
	first, count := int(offset)/dtype.Size(), len(dst)/dtype.Size()
	switch {
	case f.Fill == nil || first < 0 || first+count > e.Count:
	case f.Stored.DType == dtype:
		return true, f.Stored.Read(dst, e.Start+first)
	case dtype == ir.Float32:
		return true, f.Fill(viewAs[float32](dst), e.Start+first)
	}
	return false, nil
}

// Checksum covers the Fill's values of an extent.
func (f Source) Checksum(e Extent) (uint32, error) {
	if f.Fill == nil {
		return 0, nil
	}
	return checksum(4*int64(e.Count), 4*FillChunk, func(dst []byte, at int64) error { return f.Fill(viewAs[float32](dst), e.Start+int(at/4)) })
}

// Checksum covers the first bytes of the window.
func (w Window) Checksum(bytes int64) (uint32, error) { return checksum(bytes, 4<<20, w.Read) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(bytes, chunkBytes int64, read func(dst []byte, at int64) error) (sum uint32, err error) {
	chunk := viewAs[byte](make([]uint64, (min(bytes, chunkBytes)+7)/8)) // aligned for any element
	for at := int64(0); at < bytes && err == nil; at += chunkBytes {
		data := chunk[:min(chunkBytes, bytes-at)]
		err = read(data, at)
		sum = crc32.Update(sum, castagnoli, data)
	}
	return sum, err
}
