package device

import (
	"sync/atomic"
	"testing"
	"time"
)

func TestWorkThatIsLeftForLaterComesBeforeTheNextUse(t *testing.T) {
	gate := &Gate{Device: Fake(nil)}
	var done atomic.Int64
	release := make(chan struct{})
	for range 100 {
		gate.Later(func() { <-release; done.Add(1) })
	}
	if _, err := gate.Alloc(1); err != nil { // which must not wait
		t.Fatal(err)
	}
	close(release)
	if err := gate.Write(0, nil); err != nil || done.Load() != 100 {
		t.Errorf("a write came after %d of 100 pieces of work: %v", done.Load(), err)
	}
	if _, err := gate.Shut(); err != nil {
		t.Fatal(err)
	}
	gate.Later(func() { t.Error("work ran on a device that is shut") })
	gate.CatchUp()
}

// filling has as much free memory as nothing has written yet.
type filling struct {
	Device
	free atomic.Int64
}

func (d *filling) Available() (int64, error) { return d.free.Load(), nil }

func TestMemoryThatIsYetToBeWrittenIsNotFree(t *testing.T) {
	d := &filling{Device: Fake(nil)}
	d.free.Store(10 << 20)
	gate := &Gate{Device: d}
	for range 4 {
		gate.Later(func() { time.Sleep(time.Millisecond); d.free.Add(-2 << 20) })
	}
	if free, err := gate.Available(); err != nil || free != 2<<20 {
		t.Errorf("%d bytes are free: %v", free, err)
	}
}
