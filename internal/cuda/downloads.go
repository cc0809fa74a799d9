package cuda

import (
	"fmt"
	"sync"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
)

const pinnedBytes = 4 << 20

// downloads has a stream of its own, so that a read can overtake work that was issued after its mark.
type downloads struct {
	sync.Mutex
	stream nv.Stream
	pinned []byte
}

func (d *gpu) Read(dst []byte, src device.Ptr, after device.Mark) error {
	return d.use(func() error {
		d.issuing.Lock()
		event, err := d.marks.event(d.driver, d.live.compute, after)
		d.issuing.Unlock()
		if err == nil {
			err = d.driver.SyncEvent(event)
		}
		if err := d.unlessJobFailed(err); err != nil {
			return err
		}
		return d.downloads.read(d.driver, dst, uintptr(src))
	})
}

// read empties one half of its buffer while the card fills the other.
func (r *downloads) read(driver *nv.Driver, dst []byte, src uintptr) (err error) {
	r.Lock()
	defer r.Unlock()
	if r.pinned == nil {
		if r.pinned, err = driver.AllocPinned(pinnedBytes); err != nil {
			return fmt.Errorf("cannot stage a copy from the GPU: %w", err)
		}
	}
	const half = pinnedBytes / 2
	var arrived []byte
	filled := 0
	for at := 0; at < len(dst); at += half {
		next := r.pinned[at%pinnedBytes:][:min(half, len(dst)-at)]
		if err := driver.Download(next, src+uintptr(at), r.stream); err != nil {
			return err
		}
		filled += copy(dst[filled:], arrived)
		if err := driver.SyncStream(r.stream); err != nil {
			return err
		}
		arrived = next
	}
	copy(dst[filled:], arrived)
	return nil
}

func (r *downloads) close(driver *nv.Driver) {
	driver.DestroyStream(r.stream)
	if r.pinned != nil {
		driver.FreePinned(r.pinned)
	}
}
