package jit

import (
	"fmt"
	"math/bits"
	"sync"
)

// region cuts chunks from one mapping, for a system that allows no more. Their capacities are powers of two.
type region struct {
	mu    sync.Mutex
	rest  []byte
	spare [bits.UintSize][][]byte
}

func sizeClass(size int) int { return bits.Len(uint(size - 1)) }

// take returns whole pages, given their size.
func (r *region) take(size int) ([]byte, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	class := sizeClass(size)
	if spare := r.spare[class]; len(spare) > 0 {
		r.spare[class] = spare[:len(spare)-1]
		return spare[len(spare)-1][:size], nil
	}
	room := 1 << class
	if room > len(r.rest) {
		return nil, fmt.Errorf("the region for generated code has %d bytes left, and %d are needed", len(r.rest), room)
	}
	chunk := r.rest[:size:room]
	r.rest = r.rest[room:]
	return chunk, nil
}

func (r *region) giveBack(chunk []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	class := sizeClass(cap(chunk))
	r.spare[class] = append(r.spare[class], chunk)
}
