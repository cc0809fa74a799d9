package torchsave

import (
	"errors"
	"io"
	"slices"
	"sync"
	"weak"
)

// A view is a tensor's elements within a storage.
type view struct {
	stored         *io.SectionReader // from the first element to the last
	shape, strides []int
	width, bytes   int64 // of an element, and of all

	mu   sync.Mutex
	held weak.Pointer[[]byte]
}

// newView checks that every element lies within the storage. The first is at the sum of the offsets.
func newView(file io.ReaderAt, storage extent, width int64, offsets, shape, strides []any) (*view, error) {
	if len(shape) > maxDimensions || len(strides) != len(shape) {
		return nil, errDamaged
	}
	const most = 1 << 56
	var numbers []int
	for _, each := range slices.Concat(offsets, shape, strides) {
		n, ok := each.(int64)
		if !ok || n < 0 || n > most {
			return nil, errDamaged
		}
		numbers = append(numbers, int(n))
	}
	v := &view{shape: slices.Clip(numbers[2 : 2+len(shape)]), strides: numbers[2+len(shape):], width: width, bytes: width}
	if slices.Contains(v.shape, 0) {
		v.stored, v.bytes = io.NewSectionReader(file, 0, 0), 0
		return v, nil
	}
	first, span := int64(numbers[0]+numbers[1]), int64(1)
	for i, size := range v.shape {
		if int64(size) > most/v.bytes || v.strides[i] > most/size {
			return nil, errDamaged
		}
		v.bytes, span = v.bytes*int64(size), span+int64((size-1)*v.strides[i])
	}
	if first+span > storage.size/width {
		return nil, errors.New("it reaches past the end of its storage")
	}
	v.stored = io.NewSectionReader(file, storage.offset+first*width, span*width)
	return v, nil
}

// reader is the file itself, if the elements lie there in row-major order.
func (v *view) reader() io.ReaderAt {
	stride := 1
	for i, size := range slices.Backward(v.shape) {
		if size > 1 && v.strides[i] != stride && v.bytes > 0 {
			return v
		}
		stride *= size
	}
	return v.stored
}

// ReadAt gathers whole elements of the view.
func (v *view) ReadAt(dst []byte, offset int64) (int, error) {
	stored, err := v.load()
	if err != nil {
		return 0, err
	}
	width, last := int(v.width), len(v.shape)-1
	for done := 0; done < len(dst); {
		element, from := (int(offset)+done)/width, 0
		inRow := v.shape[last] - element%v.shape[last]
		for i, size := range slices.Backward(v.shape) {
			element, from = element/size, from+element%size*v.strides[i]*width
		}
		for ; inRow > 0 && done < len(dst); inRow-- {
			done += copy(dst[done:], (*stored)[from:from+width])
			from += v.strides[last] * width
		}
	}
	return len(dst), nil
}

// load reads all that the view spans, since any part of a transposed matrix needs nearly that. The bytes serve the next reads too,
// until the collector takes them.
func (v *view) load() (*[]byte, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if stored := v.held.Value(); stored != nil {
		return stored, nil
	}
	stored := make([]byte, v.stored.Size())
	if n, err := v.stored.ReadAt(stored, 0); n < len(stored) {
		return nil, err
	}
	v.held = weak.Make(&stored)
	return &stored, nil
}
