package tokenizer

// A symbol is a token in a linked list. One that was merged into its left neighbour has the id noToken.
type symbol struct{ id, prev, next int32 }

// applyMerges merges ids in place, lowest rank first and then from the left, and returns how many remain.
// It takes O(n log n) time.
func (m *bpe) applyMerges(w *workspace, ids []int32) int {
	count := int32(len(ids))
	symbols := w.symbols[:0]
	for i, id := range ids {
		symbols = append(symbols, symbol{id, int32(i) - 1, int32(i) + 1})
	}
	w.symbols = symbols
	mergeAt := func(left int32) (merge, bool) {
		if left < 0 || symbols[left].next == count {
			return merge{}, false
		}
		found, ok := m.merges[[2]int32{symbols[left].id, symbols[symbols[left].next].id}]
		return found, ok
	}
	offer := func(left int32) {
		if found, ok := mergeAt(left); ok {
			w.queue.push(found.rank, left)
		}
	}
	for left := range count {
		offer(left)
	}
	for len(w.queue) > 0 {
		rank, at := w.queue.pop()
		found, ok := mergeAt(at)
		if !ok || found.rank != rank {
			continue // an earlier merge took one of the two
		}
		left := &symbols[at]
		right := &symbols[left.next]
		left.id, left.next, right.id = found.id, right.next, noToken
		if left.next < count {
			symbols[left.next].prev = at
		}
		offer(left.prev)
		offer(at)
	}
	kept := 0
	for at := int32(0); at < count; at = symbols[at].next {
		ids[kept] = symbols[at].id
		kept++
	}
	return kept
}

// mergeQueue is a binary min-heap of rank<<32 | position. container/heap would allocate for each entry.
type mergeQueue []uint64

func (q *mergeQueue) push(rank, position int32) {
	entry := uint64(rank)<<32 | uint64(position)
	heap := append(*q, entry)
	i := len(heap) - 1
	for ; i > 0 && heap[(i-1)/2] > entry; i = (i - 1) / 2 {
		heap[i] = heap[(i-1)/2]
	}
	heap[i] = entry
	*q = heap
}

func (q *mergeQueue) pop() (rank, position int32) {
	heap := *q
	size := len(heap) - 1
	top, last := heap[0], heap[size]
	i := 0
	for child := 1; child < size; child = 2*i + 1 {
		if child+1 < size && heap[child+1] < heap[child] {
			child++
		}
		if last <= heap[child] {
			break
		}
		heap[i], i = heap[child], child
	}
	heap[i] = last
	*q = heap[:size]
	return int32(top >> 32), int32(uint32(top))
}
