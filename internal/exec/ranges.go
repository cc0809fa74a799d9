package exec

import (
	"sync"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/host/scratch"
	"github.com/sherd-ml/sherd/internal/ir"
)

// RangeOf is the exact range of integers on the host. Several cores share many, such as a label for each pixel of a batch.
func RangeOf(dtype ir.DType, data []byte) ir.Range {
	if len(data) < scratch.LeastShared {
		return rangeOfPiece(dtype, data)
	}
	var mu sync.Mutex
	all := ir.RangeOf[int32]()
	scratch.Share(len(data), func(from, to int) {
		r := rangeOfPiece(dtype, data[from:to])
		mu.Lock()
		defer mu.Unlock()
		all.Low, all.High, all.Ignores = min(all.Low, r.Low), max(all.High, r.High), all.Ignores || r.Ignores
	})
	return all
}

func rangeOfPiece(dtype ir.DType, data []byte) ir.Range {
	if dtype == ir.Int64 {
		return ir.RangeOf(unsafe.Slice((*int64)(unsafe.Pointer(&data[0])), len(data)/8)...)
	}
	return ir.RangeOf(unsafe.Slice((*int32)(unsafe.Pointer(&data[0])), len(data)/4)...)
}
