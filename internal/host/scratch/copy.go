package scratch

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// LeastShared is the fewest bytes that repay waking a core.
const LeastShared = 1 << 20

// Share calls f on pieces of so many bytes. Several cores share many, since one alone would take longer over a batch of images
// than the link to a GPU does. A core that wakes late takes fewer.
func Share(bytes int, f func(from, to int)) {
	const piece, mostCores = 256 << 10, 16
	pieces := (bytes + piece - 1) / piece
	var taken atomic.Int64
	var done sync.WaitGroup
	done.Add(pieces)
	work := func() {
		for i := int(taken.Add(1)) - 1; i < pieces; i = int(taken.Add(1)) - 1 {
			f(i*piece, min((i+1)*piece, bytes))
			done.Done()
		}
	}
	for range min(pieces/2, mostCores, runtime.GOMAXPROCS(0)) - 1 {
		go work()
	}
	work()
	done.Wait()
}

// Copy is the built-in copy by way of Share, for slices that do not overlap.
func Copy(dst, src []byte) int {
	bytes := min(len(dst), len(src))
	if bytes < LeastShared {
		return copy(dst, src)
	}
	Share(bytes, func(from, to int) { copy(dst[from:to], src[from:to]) })
	return bytes
}

// Append is the built-in append by way of Copy.
func Append(list, more []byte) []byte {
	longer := slices.Grow(list, len(more))[:len(list)+len(more)]
	Copy(longer[len(list):], more)
	return longer
}
