package cuda

import (
	"fmt"
	"slices"
	"sync"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/scratch"
)

const (
	pinnedBytes = 4 << 20
	// uploadBytes is enough to repay waking several cores to fill it.
	uploadBytes = 16 << 20
	// mostUploads bounds the buffers that wait for the card. Past it, Write waits too.
	mostUploads = 16
)

// uploads stages writes in pinned buffers, oldest first. The last one is being filled.
type uploads struct {
	buffers []upload
	room    []byte
}

type upload struct {
	pinned []byte
	done   nv.Event
}

func (d *gpu) Write(dst device.Ptr, src []byte) error {
	return d.issue(func() error {
		u := &d.uploads
		for len(src) > 0 {
			if len(u.room) == 0 {
				if err := u.turn(d.driver, d.live.compute); err != nil {
					return fmt.Errorf("cannot stage a copy to the GPU: %w", err)
				}
			}
			n := scratch.Copy(u.room, src)
			if err := d.driver.Upload(uintptr(dst), u.room[:n], d.live.compute); err != nil {
				return err
			}
			dst, src, u.room = dst+device.Ptr(n), src[n:], u.room[roundUp(n, 64):]
		}
		return nil
	})
}

// turn retires the buffer that is full, and takes the oldest if the card is done with it, or else a new one.
func (u *uploads) turn(driver *nv.Driver, s nv.Stream) (err error) {
	count := len(u.buffers)
	if count > 0 {
		if err := driver.Record(u.buffers[count-1].done, s); err != nil {
			return err
		}
	}
	var next upload
	if count == mostUploads || count > 0 && !driver.Pending(u.buffers[0].done) {
		next = u.buffers[0]
		if err := driver.SyncEvent(next.done); err != nil {
			return err
		}
		u.buffers = slices.Delete(u.buffers, 0, 1)
	} else {
		if next.done, err = driver.NewEvent(false); err != nil {
			return err
		}
		if next.pinned, err = driver.AllocPinned(uploadBytes); err != nil {
			driver.DestroyEvent(next.done)
			return err
		}
	}
	u.buffers, u.room = append(u.buffers, next), next.pinned
	return nil
}

func (u *uploads) close(driver *nv.Driver) {
	for _, buffer := range u.buffers {
		driver.DestroyEvent(buffer.done)
		driver.FreePinned(buffer.pinned)
	}
}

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
