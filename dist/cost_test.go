package dist_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// tower is equal blocks, and no parameter besides.
type tower struct {
	Blocks []*storey
	width  int
}

type storey struct {
	Up, Down *nn.Linear
	idle     time.Duration // how long the forward pass sleeps; the backward pass sleeps twice that
}

func (b *storey) Forward(x *sherd.Tensor) *sherd.Tensor {
	h := b.Up.Forward(x).Tanh()
	if b.idle > 0 {
		h.Peek(func(*sherd.Tensor) { time.Sleep(b.idle) }).OnGrad(func(grad *sherd.Tensor) *sherd.Tensor {
			return grad.Peek(func(*sherd.Tensor) { time.Sleep(2 * b.idle) })
		})
	}
	return x.Add(b.Down.Forward(h))
}

func newTower(s *sherd.Session, blocks, width int) *tower {
	m := &tower{width: width}
	for range blocks {
		m.Blocks = append(m.Blocks, &storey{Up: nn.NewLinear(s, width, width), Down: nn.NewLinear(s, width, width)})
	}
	return m
}

func (m *tower) units() (units []any) {
	for _, b := range m.Blocks {
		units = append(units, b)
	}
	return append(units, m)
}

func (m *tower) blockBytes() int64 { return int64(2 * 4 * m.width * (m.width + 1)) }

func (m *tower) loss(s *sherd.Session, rows int) *sherd.Tensor {
	x := sherd.Rand(s, rows, m.width)
	for _, b := range m.Blocks {
		x = nn.Call(b, x)
	}
	return x.Square().Mean()
}

// stepper returns a function that takes one clipped AdamW step of some micro-batches.
func (m *tower) stepper(s *sherd.Session, mode string, rows, microBatches int, opts ...sherd.CompileOption) (func(), *sherd.Compiled) {
	params, f := nn.Params(m), s.Compile(opts...)
	opt := optim.NewAdamW(params)
	body := func() *sherd.Tensor {
		for range microBatches {
			m.loss(s, rows).Backward()
		}
		optim.ClipNorm(params, 1)
		opt.Step()
		return nil
	}
	if mode == eager {
		return func() { check(s.Scope(func() { body() })) }, nil
	}
	return func() { must(f.Run(body)) }, f
}

func TestPeakMemoryIsAShareOfTheStateAndTheUnitsInFlight(t *testing.T) {
	const ranks, blocks = 4, 32
	// The state is weights, gradients and two moments. In flight are two gathered units and the whole gradients of three:
	// one being computed and two being reduced. Activations and padding take less than one more.
	const state, inFlight = 4 * blocks / ranks, 6
	for _, st := range testenv.Sample(2, []strategy{full, flat}) {
		for _, mode := range []string{eager, compiled} {
			for microBatches := testenv.Effort(2, 1); microBatches <= 2; microBatches++ {
				onRanks(t, ranks, func(s *sherd.Session, world *dist.Group) {
					m := newTower(s, blocks, 256)
					st.spread(world, m.units()...)
					if s.Stats().PeakBytes != 0 {
						t.Errorf("sharding took %d bytes", s.Stats().PeakBytes)
					}
					step, _ := m.stepper(s, mode, 2, microBatches)
					step()
					between := s.Stats().Bytes
					step()
					peak := float64(s.Stats().PeakBytes) / float64(m.blockBytes())
					if world.Rank() == 0 {
						t.Logf("%s, %s, %d micro-batches: the peak is %.2f blocks, of which the state is %d", st.name, mode, microBatches, peak, state)
					}
					if peak > state+inFlight || s.Stats().Bytes != between {
						t.Errorf("%s, %s, %d micro-batches: the peak is %.2f blocks; %d bytes stay after one step and %d after two",
							st.name, mode, microBatches, peak, between, s.Stats().Bytes)
					}
				})
			}
		}
	}
}

// fakeRank plans as one of many ranks.
func fakeRank(t *testing.T, opts sherd.Options, ranks int) (*sherd.Session, *dist.Group) {
	opts.Fake = true
	s := testkit.Open(t, opts)
	return s, must(dist.Fake(s, 1, ranks))
}

func TestReshardingAndPrefetchSetTheMemory(t *testing.T) {
	const ranks, blocks = 64, 16
	peak := func(mode string, reshard dist.Reshard, prefetch int, recompute bool) float64 {
		s, world := fakeRank(t, sherd.Options{}, ranks)
		m, st := newTower(s, blocks, 1024), full
		st.policy.Reshard = reshard
		st.spread(world, m.units()...)
		for _, b := range m.Blocks {
			if recompute {
				check(nn.Checkpoint(s, b))
			}
		}
		step, _ := m.stepper(s, mode, 2, 1, sherd.Prefetch(prefetch))
		step()
		return float64(s.Stats().PeakBytes) / float64(m.blockBytes())
	}
	for _, mode := range []string{eager, compiled} {
		freed, recomputed, kept := peak(mode, dist.ReshardInner, 1, false), peak(mode, dist.ReshardInner, 1, true), peak(mode, dist.ReshardNever, 1, false)
		if freed > 7 || recomputed > 7 || kept < blocks-1 {
			t.Errorf("%s: the peak is %.2f blocks with resharding, %.2f with recomputation too, and %.2f without", mode, freed, recomputed, kept)
		}
	}
	if one, four := peak(compiled, dist.ReshardInner, 1, false), peak(compiled, dist.ReshardInner, 4, false); four < one+2 || four > one+4 {
		t.Errorf("the peak is %.2f blocks with one gather ahead, and %.2f with four", one, four)
	}
}

func TestCountsOfCollectives(t *testing.T) {
	const blocks = 5
	type counts struct{ gathers, scatters, allReduces int }
	// For a micro-batch that communicates. A bucket of 100 bytes ends after each weight.
	expected := map[string]counts{
		"ddp": {0, 0, 1}, "ddp-small": {0, 0, 2 * blocks}, "full": {2 * blocks, blocks, 0}, "always": {2 * blocks, blocks, 0},
		"zero2": {blocks, blocks, 0}, "hybrid-full": {2 * blocks, blocks, blocks}, "hybrid-zero2": {blocks, blocks, blocks},
	}
	onRanks(t, 4, func(s *sherd.Session, world *dist.Group) {
		for _, st := range strategies(4) {
			for _, mode := range []string{eager, compiled} {
				m, r := newTower(s, blocks, 8), &runner{s: s}
				st.spread(world, m.units()...)
				count := func(what string, want counts, f func()) {
					s.ResetStats()
					check(s.Scope(func() { r.run(mode == compiled, what, f) }))
					if stats := s.Stats(); (counts{stats.AllGathers, stats.ReduceScatters, stats.AllReduces}) != want || stats.Broadcasts != 0 {
						t.Errorf("%s, %s, %s: %+v, want %+v", st.name, mode, what, stats, want)
					}
				}
				want := expected[strings.TrimSuffix(st.name, "-flat")]
				sharded := min(want.gathers, 1)
				count("evaluation", counts{sharded * blocks, 0, 0}, func() { s.NoGrad(func() { m.loss(s, 2).Keep() }) })
				if st.policy.Reshard == dist.ReshardNever { // the weights are still there
					want.gathers = 0
				}
				count("NoSync", counts{want.gathers, 0, 0}, func() { dist.NoSync(s, m.loss(s, 2).Backward) })
				count("backward", want, func() { m.loss(s, 2).Backward() })
				count("clipping", counts{0, 0, sharded + min(want.allReduces, 1)}, func() { optim.ClipNorm(nn.Params(m), 1) })
				count("update", counts{}, optim.NewAdamW(nn.Params(m)).Step)
			}
		}
	})
}

// hiddenBehind counts, for each collective of a plan, the products that run between its start and the wait for it.
func hiddenBehind(f *sherd.Compiled) map[ir.Op][]int {
	p, products := bridge.Compiled(f).LastCall()[0].Plan.Plan, map[ir.Op][]int{}
	steps, ends := p.Steps, p.Ends()
	for i, step := range steps {
		c, ok := step.Kernel.(*plan.Collective)
		if !ok || strings.Contains(c.Parts[0].Label, " from ") || c.Op == ir.BroadcastFrom { // a move between layouts is needed at once
			continue
		}
		n := 0
		for _, later := range steps[i:ends[i]] {
			if _, ok := later.Kernel.(*plan.MatMul); ok {
				n++
			}
		}
		products[c.Op] = append(products[c.Op], n)
	}
	return products
}

func TestOnlyTheFirstGatherAndTheLastReductionHaveNothingToHideBehind(t *testing.T) {
	const blocks = 6
	for _, st := range strategies(4) {
		for _, recompute := range []bool{false, true} {
			var log bytes.Buffer
			s, world := fakeRank(t, sherd.Options{Log: &log}, 4)
			m := newTower(s, blocks, 32)
			if st.name == "ddp" {
				st.policy.BucketBytes = m.blockBytes()
			}
			st.spread(world, m.units()...)
			for _, b := range m.Blocks {
				if recompute {
					check(nn.Checkpoint(s, b))
				}
			}
			step, f := m.stepper(s, compiled, 4, 1)
			step()
			for op, products := range hiddenBehind(f) {
				inner := products[:len(products)-1]
				switch op {
				case ir.AllGather:
					inner = products[1:]
				case ir.AllReduce:
					inner = inner[:max(len(inner)-1-min(st.replicas, 1), 0)] // the last are for the norm
				}
				if slices.Contains(inner, 0) || len(inner) < blocks-1 && (op != ir.AllReduce || st.policy.BucketBytes > 0) {
					t.Errorf("%s, recompute %t: each %s runs beside %v products", st.name, recompute, op, products)
				}
			}
			_, table, _ := strings.Cut(log.String(), "gradient buckets:")
			if last := strings.Index(table, fmt.Sprint("blocks.", blocks-1)); last < 0 || last > strings.Index(table, "blocks.0") {
				t.Errorf("%s logged no table of buckets in backward order:\n%s", st.name, &log)
			}
		}
	}
}

func TestGathersAndBucketsStillHideBesideMarks(t *testing.T) {
	const blocks = 6
	for _, st := range []strategy{full, ddp} {
		s, world := fakeRank(t, sherd.Options{}, 4)
		all := must(dist.NewMesh(world, dist.Dim{Name: "data", Size: 2}, dist.Dim{Name: "tensor", Size: 2}))
		m, marks := newTower(s, blocks, 32), dist.Marks{}
		for _, b := range m.Blocks {
			marks[b.Up.Weight], marks[b.Up.Bias], marks[b.Down.Weight] = []dist.Placement{dist.Sharded(0)}, []dist.Placement{dist.Sharded(0)}, []dist.Placement{dist.Sharded(1)}
		}
		check(all.Sub("tensor").Place(m, marks))
		op := ir.ReduceScatter
		if st.name == "ddp" {
			op, st.policy.BucketBytes = ir.AllReduce, m.blockBytes()/2
		}
		st.spread(all.Group("data"), m.units()...)
		step, f := m.stepper(s, compiled, 4, 1)
		step()
		hidden := hiddenBehind(f)
		if slices.Contains(hidden[op][:blocks-2], 0) || op == ir.ReduceScatter && slices.Contains(hidden[ir.AllGather][1:], 0) {
			t.Errorf("under %s the collectives run beside %v products", st.name, hidden)
		}
	}
}
