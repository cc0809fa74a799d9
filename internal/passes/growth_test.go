package passes_test

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

type body = func() []*sherd.Tensor

func backward(loss *sherd.Tensor) []*sherd.Tensor {
	loss.Backward()
	return []*sherd.Tensor{loss}
}

func weight(s *sherd.Session, dims ...int) *sherd.Param {
	return sherd.NewParam(s, sherd.Init{}, dims...)
}

// spread returns a function that replicates or shards a model over four ranks.
func spread(apply func(any, *dist.Group, dist.Policy) error) func(*sherd.Session, any, []any) {
	return func(s *sherd.Session, model any, units []any) {
		world, err := dist.Fake(s, 0, 4)
		for _, unit := range append(units, model) {
			err = errors.Join(err, apply(unit, world, dist.Policy{}))
		}
		if err != nil {
			panic(err)
		}
	}
}

func alone(*sherd.Session, any, []any) {}

func transformer(distribute func(*sherd.Session, any, []any)) func(*sherd.Session, int) body {
	return func(s *sherd.Session, n int) body {
		m := testkit.NewDeepTransformer(s, n/32)
		distribute(s, m, m.Units())
		params := nn.Params(m)
		opt := optim.NewAdamW(params)
		return func() []*sherd.Tensor {
			results := backward(m.Loss(s, 0, 0, 8))
			optim.ClipNorm(params, 1)
			opt.Step()
			return results
		}
	}
}

func manyParameters(distribute func(*sherd.Session, any, []any)) func(*sherd.Session, int) body {
	return func(s *sherd.Session, n int) body {
		m := &struct{ Params []*sherd.Param }{}
		for i := range n / 4 {
			m.Params = append(m.Params, weight(s, 8+i%7))
		}
		distribute(s, m, nil)
		opt := optim.NewAdamW(m.Params)
		return func() []*sherd.Tensor {
			loss := variable(s)
			for _, p := range m.Params {
				loss = loss.Add(p.Tensor().Square().Sum())
			}
			loss.Backward()
			optim.ClipNorm(m.Params, 1)
			opt.Step()
			return nil
		}
	}
}

func recurrence(s *sherd.Session, n int) body {
	w := weight(s, 4, 16)
	return func() []*sherd.Tensor {
		h := w.Tensor()
		for range n {
			h = h.Add(h.Sin().MulScalar(0.01))
		}
		return backward(h.Sum())
	}
}

func lossAtEachStep(s *sherd.Session, n int) body {
	w, head := weight(s, 16, 16), weight(s, 16, 256)
	return func() []*sherd.Tensor {
		h, loss, targets := variable(s, 64, 16), variable(s), sherd.From(s, make([]int32, 64))
		for range n / 8 {
			h = h.MatMul(w.Tensor()).Tanh()
			loss = loss.Add(nn.CrossEntropy(h.MatMul(head.Tensor()), targets))
		}
		return backward(loss)
	}
}

// Each shape of program has a number of ops in proportion to n. With a share, the budget leaves only that much of the
// arena; a negative one also lets the plan offload.
var shapes = []struct {
	name  string
	share float64
	build func(s *sherd.Session, n int) body
}{
	{"recurrence", 0, recurrence},
	{"recurrence under a budget", 0.5, recurrence},
	{"layers", 0, transformer(alone)},
	{"layers under a budget", 0.6, transformer(alone)},
	{"sharded layers that cannot fit", 0.01, transformer(spread(dist.Shard))},
	{"parameters", 0, manyParameters(alone)},
	{"replicated parameters", 0, manyParameters(spread(dist.Replicate))},
	{"sharded parameters", 0, manyParameters(spread(dist.Shard))},
	{"losses under a budget", 0.3, lossAtEachStep},
	{"adapters", 0, adapters},
	{"convolutions under a budget", 0.6, convolutions},
	{"mixtures", 0, mixtures},
	{"messages", 0, messages},
	{"layers with marks", 0, transformer(marked)},
	{"layers in a pipeline", 0, pipelined(true)},
	{"micro-batches in a pipeline", 0, pipelined(false)},
	{"offloaded layers", -0.4, transformer(alone)},
	{"fan", 0, func(s *sherd.Session, n int) body {
		w := weight(s, 4, 16)
		return func() []*sherd.Tensor {
			x := w.Tensor().Tanh()
			total, branches := x.Sum(), make([]*sherd.Tensor, n/2)
			for i := range branches {
				branches[i] = x.MulScalar(float64(i)).Div(total)
			}
			for _, branch := range branches {
				x = x.Add(branch)
			}
			return backward(x.Sum())
		}
	}},
	{"outputs", 0, func(s *sherd.Session, n int) body {
		return func() (results []*sherd.Tensor) {
			x := variable(s, 4, 16)
			for range n {
				x = x.Sin()
				results = append(results, x)
			}
			return results
		}
	}},
	{"slices and their concatenation", 0, func(s *sherd.Session, n int) body {
		inputs, w := weight(s, n/2, 16), weight(s, 16, 16)
		return func() []*sherd.Tensor {
			x, h, steps := inputs.Tensor(), variable(s, 1, 16), make([]*sherd.Tensor, n/2)
			for i := range steps {
				h = h.MatMul(w.Tensor()).Add(x.Slice(0, i, i+1)).Tanh()
				steps[i] = h
			}
			return backward(sherd.Concat(0, steps...).Square().Sum())
		}
	}},
	{"views of views", 0, func(s *sherd.Session, n int) body {
		return func() []*sherd.Tensor {
			rest, total := variable(s, n+1, 16), variable(s, 1, 16)
			for range n {
				total, rest = total.Add(rest.Slice(0, 0, 1)), rest.Slice(0, 1, rest.Dim(0))
			}
			return []*sherd.Tensor{total, rest}
		}
	}},
	{"lives of all lengths and sizes", 0, func(s *sherd.Session, n int) body {
		return func() []*sherd.Tensor {
			w, total, made := variable(s, 16, 16), variable(s, 16), make([]*sherd.Tensor, n/2)
			for i := range made {
				made[i] = total.Add(variable(s, 1+i*i%61, 16)).MatMul(w)
				total = total.Add(made[i*7919%10007%(i+1)].Max(0))
			}
			return []*sherd.Tensor{total}
		}
	}},
	{"one sharded layer many times", 0.5, func(s *sherd.Session, n int) body {
		m := &struct{ Layer *nn.Linear }{nn.NewLinear(s, 16, 16)}
		spread(dist.Shard)(s, m, []any{m.Layer})
		return func() []*sherd.Tensor {
			h := variable(s, 256, 16)
			for range n / 4 {
				h = nn.Call(m.Layer, h).GELU()
			}
			return backward(h.Sum())
		}
	}},
}

// costOf compiles a program, and returns the steps of the compiler's searches and the bytes that Go allocated.
func costOf(t testing.TB, device string, share float64, build func(*sherd.Session, int) body, n int) (effort, bytes float64) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	s := testkit.Open(t, sherd.Options{Device: device, Fake: true})
	f := s.Compile(sherd.FullGraph())
	_, err := f.RunAll(build(s, n))
	testkit.Must(t, err)
	graph := bridge.Compiled(f).LastCall()[0]
	result := graph.Plan
	if share != 0 {
		room, target := int64(math.Abs(share)*float64(result.Plan.ArenaBytes)), bridge.Session(s).Executor().Device.Target()
		result, err = passes.Compile(graph.Captured, passes.Options{Target: target, Prefetch: 1, Room: room, Offloads: share < 0})
		if short, is := errors.AsType[*passes.RoomError](err); is {
			result, err = &passes.Result{Effort: short.Effort}, nil
		}
		testkit.Must(t, err)
	}
	runtime.ReadMemStats(&after)
	return float64(result.Effort + graph.Ops), float64(after.TotalAlloc - before.TotalAlloc)
}

// Work that is quadratic would take 36 times as much. A short search gets longer before it meets its bound.
func TestCostGrowsWithTheProgram(t *testing.T) {
	const factor = 6
	small := testenv.Effort(32, 96)
	for _, shape := range shapes {
		effort, bytes := costOf(t, "cpu", shape.share, shape.build, small)
		moreEffort, moreBytes := costOf(t, "cpu", shape.share, shape.build, factor*small)
		if moreEffort > 3*factor*effort || moreBytes > 2*factor*bytes {
			t.Errorf("%s: %d times the ops take %.1f times the searching and %.1f times the allocation",
				shape.name, factor, moreEffort/effort, moreBytes/bytes)
		}
	}
}

func BenchmarkGrowth(b *testing.B) {
	for _, device := range []string{"cpu", "cuda"} {
		for _, shape := range shapes {
			for _, n := range []int{500, 5000} {
				b.Run(fmt.Sprint(device, "/", shape.name, "/", n), func(b *testing.B) {
					for b.Loop() {
						effort, bytes := costOf(b, device, shape.share, shape.build, n)
						b.ReportMetric(effort, "effort")
						b.ReportMetric(bytes/1e6, "MB")
					}
				})
			}
		}
	}
}
