package scratch

import (
	"runtime"
	"slices"
	"sync"
)

// Copy is the built-in copy, for slices that do not overlap. Several cores share a large one, since one alone would take
// longer over a batch of images than the link to a GPU does.
func Copy(dst, src []byte) int {
	const leastPiece, mostPieces = 512 << 10, 8
	bytes := min(len(dst), len(src))
	if bytes < 2*leastPiece {
		return copy(dst, src)
	}
	pieces := min(bytes/leastPiece, mostPieces, runtime.GOMAXPROCS(0))
	piece := func(i int) {
		from, to := bytes*i/pieces, bytes*(i+1)/pieces
		copy(dst[from:to], src[from:to])
	}
	var copied sync.WaitGroup
	for i := 1; i < pieces; i++ {
		copied.Go(func() { piece(i) })
	}
	piece(0)
	copied.Wait()
	return bytes
}

// Append is the built-in append by way of Copy.
func Append(list, more []byte) []byte {
	longer := slices.Grow(list, len(more))[:len(list)+len(more)]
	Copy(longer[len(list):], more)
	return longer
}
