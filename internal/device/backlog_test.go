package device

import (
	"sync/atomic"
	"testing"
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
