package devicetest

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Scatter checks scatters bit for bit, since their order is fixed.
func Scatter(t *testing.T, d device.Device) {
	rng := rand.New(rand.NewPCG(7, 8))
	for range 80 {
		k := &plan.Scatter{
			Outer: oneOf(rng, 1, 1, 3), Size: 1 + rng.IntN(oneOf(rng, 3, 200)), Count: 1 + rng.IntN(oneOf(rng, 5, 300)),
			Inner: oneOf(rng, 1, 1, 7, 32, 100, 257), Add: rng.IntN(3) > 0, DType: oneOf(rng, ir.Float32, ir.Float32, ir.Int32, ir.Int64),
		}
		if !k.Add {
			k.DType = oneOf(rng, k.DType, oneOf(rng, narrowTypes...), ir.Bool)
		}
		k.Greatest = !k.Add && k.DType == ir.Float32 && k.Count%2 == 0
		dense, turned := [3]int{k.Count * k.Inner, k.Inner, 1}, [3]int{k.Count * k.Inner, 1, k.Count}
		k.Index = oneOf(rng, dense, turned, [3]int{k.Count, 1, 0}, [3]int{0, 1, 0})
		k.Source = oneOf(rng, dense, dense, dense, turned, [3]int{0, 0, 1}, [3]int{})
		t.Run(fmt.Sprintf("%+v", *k), func(t *testing.T) { checkScatter(t, d, rng, k) })
	}
}

func checkScatter(t *testing.T, d device.Device, rng *rand.Rand, k *plan.Scatter) {
	sizes := []int{k.Outer, k.Count, k.Inner}
	target := newArray(rng, k.DType, []int{k.Outer * k.Size * k.Inner}, []int{1}).fillRandomly(rng)
	index := newArray(rng, ir.Int32, sizes, k.Index[:]).fill(func() estimate { return estimate{n: int64(rng.IntN(k.Size))} })
	source := newArray(rng, k.DType, sizes, k.Source[:]).fillRandomly(rng)
	target.written = true
	after := runOnArrays(t, d, k, target, index, source)
	for point := range k.Outer * k.Count * k.Inner {
		o, i, n := point/k.Inner/k.Count, point/k.Inner%k.Count, point%k.Inner
		at := (o*k.Size+int(index.get(o*k.Index[0]+i*k.Index[1]+n*k.Index[2]).n))*k.Inner + n
		v := source.get(o*k.Source[0] + i*k.Source[1] + n*k.Source[2])
		if old := target.get(at); k.Add {
			v = estimate{x: old.x + v.x, n: old.n + v.n}
		} else if k.Greatest {
			v.x = max(old.x, v.x)
		}
		target.set(at, v)
	}
	expectSameMemory(t, after, target, index, source)
}

func expectSameMemory(t *testing.T, got []*array, want ...*array) {
	t.Helper()
	for i, a := range want {
		if bytes.Equal(got[i].memory, a.memory) {
			continue
		}
		for at := range a.memory {
			if got[i].memory[at] != a.memory[at] {
				t.Fatalf("argument %d is wrong from element %d on", i, (at-a.origin)/a.dtype.Size())
			}
		}
	}
}

// Scan checks running sums. Its floats are small whole numbers, so that any order of addition is exact.
func Scan(t *testing.T, d device.Device) {
	rng := rand.New(rand.NewPCG(9, 10))
	for _, shape := range [][3]int{{1, 1, 1}, {1, 20_011, 1}, {300, 33, 1}, {3, 50, 7}, {1, 90, 333}, {5, 1, 70}, {2, 1025, 2}} {
		for _, dtype := range []ir.DType{ir.Float32, ir.Int32, ir.Int64} {
			k := &plan.Scan{Outer: shape[0], Size: shape[1], Inner: shape[2], DType: dtype}
			t.Run(fmt.Sprintf("%v_%v", shape, dtype), func(t *testing.T) {
				count := k.Outer * k.Size * k.Inner
				source, result := newArray(rng, dtype, []int{count}, []int{1}), newArray(rng, dtype, []int{count}, []int{1})
				source.fill(func() estimate { return estimate{x: float64(rng.IntN(99) - 40), n: rng.Int64()} })
				result.written = true
				after := runOnArrays(t, d, k, source, result)
				for at := range count {
					v := source.get(at)
					if at/k.Inner%k.Size > 0 {
						before := result.get(at - k.Inner)
						v = estimate{x: before.x + v.x, n: before.n + v.n}
					}
					result.set(at, v)
				}
				expectSameMemory(t, after, source, result)
			})
		}
	}
}
