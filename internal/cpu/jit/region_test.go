package jit

import "testing"

func TestARegionUsesItsChunksAgain(t *testing.T) {
	r := region{rest: make([]byte, 6<<10)}
	for range 3 {
		a, errA := r.take(3 << 10)
		b, errB := r.take(2 << 10)
		if errA != nil || errB != nil || len(a) != 3<<10 || &a[:cap(a)][cap(a)-1] == &b[len(b)-1] || &a[0] == &b[0] {
			t.Fatalf("chunks of %d and %d bytes: %v, %v", len(a), len(b), errA, errB)
		}
		if _, err := r.take(1 << 10); err == nil {
			t.Error("a full region gave a chunk")
		}
		r.giveBack(a)
		r.giveBack(b)
	}
}
