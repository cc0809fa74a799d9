// Package scratch has containers for what is filled and emptied on every call, and must allocate little.
package scratch

// Slab allocates in chunks.
type Slab[T any] struct {
	chunks [][]T
	used   int
	rest   []T
}

const chunkSize = 63 // with its header, one of 64 would take the next size that Go has

// Take returns zeroed elements.
func (s *Slab[T]) Take(n int) []T {
	if len(s.rest) < n {
		if s.used == len(s.chunks) {
			s.chunks = append(s.chunks, nil)
		}
		if len(s.chunks[s.used]) < n {
			s.chunks[s.used] = make([]T, max(n, chunkSize))
		}
		s.rest = s.chunks[s.used]
		s.used++
	}
	taken := s.rest[:n:n]
	s.rest = s.rest[n:]
	return taken
}

// Reset leaves the chunks to whoever still points into them. Unless it is nil, leave sees each that was taken from.
// It makes the first chunks for a call like this one now, while the device is likely to be busy, and not when that waits for the call.
func (s *Slab[T]) Reset(leave func(chunk []T)) {
	const mostAhead = 8
	taken := -len(s.rest)
	for _, chunk := range s.chunks[:s.used] {
		taken += len(chunk)
		if leave != nil {
			leave(chunk)
		}
	}
	s.chunks, s.used, s.rest = Emptied(s.chunks), 0, nil
	for ; taken > 0 && len(s.chunks) < mostAhead; taken -= chunkSize {
		s.chunks = append(s.chunks, make([]T, min(taken, chunkSize)))
	}
}

// Recycle keeps the chunks for later use. Nothing may point into them.
func (s *Slab[T]) Recycle() {
	for i, chunk := range s.chunks[:s.used] {
		if i == s.used-1 {
			chunk = chunk[:len(chunk)-len(s.rest)]
		}
		clear(chunk)
	}
	s.used, s.rest = 0, nil
}

// Emptied keeps a list's memory, and lets go of what it points to.
func Emptied[T any](list []T) []T {
	clear(list)
	return list[:0]
}
