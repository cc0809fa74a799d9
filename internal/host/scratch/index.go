package scratch

import (
	"math/bits"
	"unsafe"
)

// Index maps pointers to small numbers. Recording looks up every variable several times, and this takes a fraction of
// a Go map's time. It hashes addresses, which is sound because its keys are on the heap, where nothing moves. The zero value is ready.
type Index[T any] struct {
	entries []indexEntry[T] // a power of two, at most a quarter full, so that few look-ups take a second try
	shift   int             // leaves the bits of a hash that number an entry
	count   int
}

type indexEntry[T any] struct {
	key   *T
	value int32
}

func (x *Index[T]) makeRoom(keys int) {
	x.shift = bits.LeadingZeros64(uint64(max(4*keys, 16) - 1))
	x.entries = make([]indexEntry[T], 1<<(64-x.shift))
}

// place returns the key's entry, or the empty one where it belongs.
func (x *Index[T]) place(key *T) *indexEntry[T] {
	const golden = 0x9e3779b97f4a7c15
	mask := uint64(len(x.entries) - 1)
	for i := uint64(uintptr(unsafe.Pointer(key))) * golden >> (x.shift & 63); ; i++ {
		if e := &x.entries[i&mask]; e.key == key || e.key == nil {
			return e
		}
	}
}

// Get finds a key.
func (x *Index[T]) Get(key *T) (value int32, found bool) {
	if x.count == 0 {
		return 0, false
	}
	e := x.place(key)
	return e.value, e.key != nil
}

// Add takes a key that is not yet there.
func (x *Index[T]) Add(key *T, value int32) {
	x.count++
	if 4*x.count > len(x.entries) {
		old := x.entries
		x.makeRoom(x.count)
		for _, e := range old {
			if e.key != nil {
				*x.place(e.key) = e
			}
		}
	}
	*x.place(key) = indexEntry[T]{key, value}
}

// Clear removes all keys.
func (x *Index[T]) Clear() {
	clear(x.entries)
	x.count = 0
}
