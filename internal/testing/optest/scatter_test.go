package optest

import (
	"math/rand/v2"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// A large source is added into place from the kernel that computes it, in vectors if whole rows move.
func TestLargeScattersOfComputedSources(t *testing.T) {
	onEachDevice(t, func(t *testing.T, s *sherd.Session) {
		for _, c := range []struct {
			outer, size, count, inner, live int
			byRow                           bool
		}{
			{1, 37, 600, 128, 0, true}, {3, 37, 700, 33, 0, true}, {2, 37, 1100, 32, 0, false}, {1, 37, 70_000, 1, 0, true},
			{1, 37, 2000, 64, 1501, true}, {1, 37, 17_000, 4, 0, true}, {1, 999, 9000, 20, 8111, true}, {1, 40_000, 90_000, 128, 0, true},
		} {
			size, count, width := c.size, c.count, c.inner
			if size > 999 && testkit.Device() != "cuda" { // only a GPU cuts a large array into columns
				continue
			}
			if c.live > 0 {
				count = c.live
			}
			if c.byRow {
				width = 1
			}
			random := rand.New(rand.NewPCG(uint64(count), 0))
			places, terms, want := make([]int32, c.outer*count*width), make([]float32, c.outer*count*c.inner), make([]float32, c.outer*size*c.inner)
			for i := range places {
				places[i] = random.Int32N(int32(size))
			}
			for i := range terms {
				terms[i] = float32(random.IntN(9))
				want[(i/c.inner/count*size+int(places[i*width/c.inner]))*c.inner+i%c.inner] += 2 * terms[i]
			}
			if c.outer == 1 { // eagerly the source is stored, and has a kernel of its own
				alone := sherd.Zeros(s, sherd.Float32, size, c.inner).ScatterAdd(0, sherd.From(s, places, count, width), sherd.From(s, terms, count, c.inner))
				testkit.Close(t, "the eager sums", alone.MulScalar(2).Floats(), want, 0)
			}
			got, err := s.Compile().Run(func() *tensor {
				if c.live > 0 {
					rows := s.Rows(c.live, c.count)
					return sherd.Zeros(s, sherd.Float32, size, c.inner).ScatterAdd(0, sherd.FromRows(rows, places, 1), sherd.FromRows(rows, terms, c.inner).MulScalar(2))
				}
				source := sherd.From(s, terms, c.outer, count, c.inner).MulScalar(2)
				return sherd.Zeros(s, sherd.Float32, c.outer, size, c.inner).ScatterAdd(1, sherd.From(s, places, c.outer, count, width), source)
			})
			testkit.Must(t, err)
			testkit.Close(t, "the sums", got.Floats(), want, 0)
		}
	})
}

// Each head of a message has a weight of its own, so a loop's row is one head.
func TestScattersOfWeightedHeads(t *testing.T) {
	const nodes, edges, heads, size = 300, 1100, 6, 12
	onEachDevice(t, func(t *testing.T, s *sherd.Session) {
		whole := func(dims ...int) *tensor { return sherd.RandInt(s, 0, 9, dims...).Cast(sherd.Float32) }
		x, weights, from, to := whole(nodes, heads, size), whole(edges, heads, 1), sherd.RandInt(s, 0, nodes, edges), sherd.RandInt(s, 0, nodes, edges, 1, 1)
		got, err := s.Compile().Run(func() *tensor { return x.ScatterAdd(0, to, x.Take(0, from).Mul(weights)) })
		testkit.Must(t, err)
		values, want, factors, sources := x.Floats(), x.Floats(), weights.Floats(), from.Ints()
		for edge, target := range to.Ints() {
			for i := range heads * size {
				want[int(target)*heads*size+i] += values[int(sources[edge])*heads*size+i] * factors[edge*heads+i/size]
			}
		}
		testkit.Close(t, "the sums", got.Floats(), want, 0)
	})
}
