// Package scratch has containers for what is filled and emptied on every call, and must allocate little.
package scratch

// Slab allocates in chunks.
type Slab[T any] struct {
	chunks [][]T
	used   int
	rest   []T
	// expected is how many more elements would be taken by a call like the one before the last Reset.
	expected int
}

// Take returns zeroed elements.
func (s *Slab[T]) Take(n int) []T {
	const chunk = 63 // with its header, one of 64 would take the next size that Go has
	if len(s.rest) < n {
		if s.used == len(s.chunks) {
			s.chunks = append(s.chunks, nil)
		}
		if len(s.chunks[s.used]) < n {
			size := chunk
			if s.expected > 0 {
				size = min(size, s.expected)
			}
			s.chunks[s.used] = make([]T, max(n, size))
			s.expected -= len(s.chunks[s.used])
		}
		s.rest = s.chunks[s.used]
		s.used++
	}
	taken := s.rest[:n:n]
	s.rest = s.rest[n:]
	return taken
}

// Reset leaves the chunks to whoever still points into them. Unless it is nil, leave sees each that was taken from.
func (s *Slab[T]) Reset(leave func(chunk []T)) {
	s.expected = -len(s.rest)
	for _, chunk := range s.chunks[:s.used] {
		s.expected += len(chunk)
		if leave != nil {
			leave(chunk)
		}
	}
	s.chunks, s.used, s.rest = Emptied(s.chunks), 0, nil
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
