// Package turns lets goroutines share writers that are not safe for that.
package turns

import (
	"io"
	"sync"
)

// Writer returns a writer that holds mu during each write to w. Writers that may be one and the same share a mutex.
func Writer(mu *sync.Mutex, w io.Writer) io.Writer { return writer{mu, w} }

type writer struct {
	mu *sync.Mutex
	to io.Writer
}

func (w writer) Write(text []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.to.Write(text)
}
