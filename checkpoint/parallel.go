package checkpoint

import (
	"cmp"
	"runtime"
	"sync"
	"sync/atomic"
)

// workers is how many goroutines move blocks while training waits. More than a few gain nothing on a disk.
func workers() int { return min(runtime.GOMAXPROCS(0), 8) }

// scratch is a worker's buffer. It is allocated only if needed, which for whole blocks on the CPU it is not.
type scratch []byte

func (s *scratch) take(bytes int64) []byte {
	if int64(len(*s)) < bytes {
		*s = make([]byte, bytes)
	}
	return (*s)[:bytes]
}

// inParallel does tasks on several goroutines, and stops early when one fails.
func inParallel[T any](workers int, tasks []T, do func(T, *scratch) error) error {
	var next atomic.Int64
	var group sync.WaitGroup
	failures := make([]error, min(workers, len(tasks)))
	for worker := range failures {
		group.Go(func() {
			var buffer scratch
			for i := next.Add(1) - 1; i < int64(len(tasks)); i = next.Add(1) - 1 {
				if failures[worker] = do(tasks[i], &buffer); failures[worker] != nil {
					next.Store(int64(len(tasks)))
				}
			}
		})
	}
	group.Wait()
	return cmp.Or(failures...)
}
