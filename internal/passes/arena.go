package passes

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/plan"
)

func (b *buffer) end() int64 {
	return b.offset + (b.bytes+plan.Alignment-1)/plan.Alignment*plan.Alignment
}

// packArena gives offsets to buffers so that no two are in the same place at once, and returns the arena's size.
// No one order of placing is best for every graph, so it keeps the better of two.
func packArena(buffers []*buffer) int64 {
	largestFirst := func(a, b *buffer) int { return cmp.Compare(b.bytes, a.bytes) }
	longestFirst := func(a, b *buffer) int { return cmp.Or(cmp.Compare(b.busy-b.first, a.busy-a.first), largestFirst(a, b)) }
	if other := packInOrder(buffers, largestFirst); other < packInOrder(buffers, longestFirst) {
		packInOrder(buffers, largestFirst)
	}
	var size int64
	for _, b := range buffers {
		size = max(size, b.end())
	}
	return size
}

// packInOrder puts each buffer in the lowest gap that is free for its whole life.
func packInOrder(buffers []*buffer, order func(a, b *buffer) int) (size int64) {
	type placed struct {
		offset, end int64
		first, last int
	}
	byOffset := make([]placed, 0, len(buffers))
	for _, b := range slices.SortedStableFunc(slices.Values(buffers), order) {
		b.offset = 0
		for _, other := range byOffset {
			if other.offset >= b.offset+b.bytes {
				break
			}
			if other.first <= b.busy && b.first <= other.last {
				b.offset = max(b.offset, other.end)
			}
		}
		at, _ := slices.BinarySearchFunc(byOffset, b.offset, func(p placed, offset int64) int { return cmp.Compare(p.offset, offset) })
		byOffset, size = slices.Insert(byOffset, at, placed{b.offset, b.end(), b.first, b.busy}), max(size, b.end())
	}
	return size
}
