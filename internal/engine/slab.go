package engine

// slab allocates in chunks.
type slab[T any] struct {
	chunks [][]T
	used   int
	rest   []T
}

// take returns zeroed elements.
func (s *slab[T]) take(n int) []T {
	const chunk = 64
	if len(s.rest) < n {
		if s.used == len(s.chunks) {
			s.chunks = append(s.chunks, nil)
		}
		if len(s.chunks[s.used]) < n {
			s.chunks[s.used] = make([]T, max(n, chunk))
		}
		s.rest = s.chunks[s.used]
		s.used++
	}
	taken := s.rest[:n:n]
	s.rest = s.rest[n:]
	return taken
}

// reset leaves the chunks to whoever still points into them.
func (s *slab[T]) reset() { s.chunks, s.used, s.rest = emptied(s.chunks), 0, nil }

// recycle keeps the chunks for later use. Nothing may point into them.
func (s *slab[T]) recycle() {
	for _, chunk := range s.chunks[:s.used] {
		clear(chunk)
	}
	s.used, s.rest = 0, nil
}

func emptied[T any](list []T) []T {
	clear(list)
	return list[:0]
}
