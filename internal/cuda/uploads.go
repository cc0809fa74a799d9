package cuda

import (
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/scratch"
)

const (
	// uploadBytes is enough to repay waking several cores to fill it.
	uploadBytes = 16 << 20
	// mostUploads bounds the buffers that wait for the card. Past it, Write waits too.
	mostUploads = 16
	// leastOvertaking is the size from which a write takes longer to cross than to change streams.
	leastOvertaking = 1 << 20
	// spareBytes must stay free on a card that has landings.
	spareBytes = 2 << 30
)

// uploads stages writes in pinned buffers, oldest first. The last one is being filled.
//
// A large write to a busy card, as the next batch is, crosses at once on a stream of its own. Earlier work may still use its
// place, so it waits for its turn in a landing. Landings take only memory that nothing else wants.
type uploads struct {
	buffers      []upload
	room         []byte
	stream       nv.Stream
	landed       nv.Event
	landingBytes atomic.Int64
}

type upload struct {
	pinned  []byte
	landing uintptr // as much memory on the card, or zero
	done    nv.Event
}

func (u *uploads) open(driver *nv.Driver) (err error) {
	if u.stream, err = driver.NewStream(false); err == nil {
		u.landed, err = driver.NewEvent(false)
	}
	return err
}

func (d *gpu) Write(dst device.Ptr, src []byte) error {
	return d.issue(func() error { return d.write(dst, src, false) })
}

// write lets the card fetch a pinned source itself, as far as there are landings, and then waits until it has.
func (d *gpu) write(dst device.Ptr, src []byte, isPinned bool) (err error) {
	u, compute := &d.uploads, d.live.compute
	overtakes := len(src) >= leastOvertaking && !d.card.Integrated && (isPinned || d.driver.Busy(compute))
	if isPinned {
		defer func() { err = cmp.Or(err, d.driver.SyncEvent(u.landed)) }()
	}
	for len(src) > 0 {
		if len(u.room) == 0 {
			if err := u.turn(d.driver, compute); err != nil {
				return fmt.Errorf("cannot stage a copy to the GPU: %w", err)
			}
		}
		n, send := min(len(src), len(u.room)), d.driver.Upload
		overtakes = overtakes && u.findLanding(d.driver)
		if overtakes {
			send = d.overtake
		}
		piece := src[:n]
		if !isPinned || !overtakes {
			piece = u.room[:scratch.Copy(u.room, piece)]
		}
		if err := send(uintptr(dst), piece, compute); err != nil {
			return err
		}
		dst, src, u.room = dst+device.Ptr(n), src[n:], u.room[roundUp(n, 64):]
	}
	return nil
}

// findLanding reports whether the buffer that is being filled has a landing, and gives it one if the card has memory to spare.
func (u *uploads) findLanding(driver *nv.Driver) bool {
	last := &u.buffers[len(u.buffers)-1]
	if last.landing != 0 {
		return true
	}
	if free, err := driver.Available(); err != nil || free < 2*spareBytes {
		return false
	}
	landing, err := driver.Alloc(uploadBytes)
	if err == nil {
		last.landing = landing
		u.landingBytes.Add(uploadBytes)
	}
	return err == nil
}

// overtake is Upload by way of the landing, at the place that the room has in its buffer.
func (d *gpu) overtake(dst uintptr, pinned []byte, s nv.Stream) error {
	u := &d.uploads
	landing := u.buffers[len(u.buffers)-1].landing + uintptr(uploadBytes-len(u.room))
	if err := d.driver.Upload(landing, pinned, u.stream); err != nil {
		return err
	}
	if err := d.driver.Record(u.landed, u.stream); err != nil {
		return err
	}
	if err := d.driver.Await(s, u.landed); err != nil {
		return err
	}
	return d.driver.Copy(dst, landing, int64(len(pinned)), s)
}

// makeRoom gives up the landings if an allocation would leave too little to spare. The caller holds the lock on issuing.
func (d *gpu) makeRoom(bytes int64) error {
	if d.uploads.landingBytes.Load() == 0 {
		return nil
	}
	if free, err := d.available(); err != nil || free-bytes >= spareBytes {
		return err
	}
	if err := d.driver.SyncStream(d.live.compute); err != nil {
		return err
	}
	d.uploads.freeLandings(d.driver)
	return nil
}

func (u *uploads) freeLandings(driver *nv.Driver) {
	for i := range u.buffers {
		if b := &u.buffers[i]; b.landing != 0 {
			driver.Free(b.landing)
			b.landing = 0
		}
	}
	u.landingBytes.Store(0)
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
	u.freeLandings(driver)
	for _, buffer := range u.buffers {
		driver.DestroyEvent(buffer.done)
		driver.FreePinned(buffer.pinned)
	}
	driver.DestroyEvent(u.landed)
	driver.DestroyStream(u.stream)
}
