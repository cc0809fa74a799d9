package cuda

import (
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// normedGradients is like the backward pass of convolutions with batch norms. Its filters have in turn three taps and one.
func normedGradients(batch, side, channels int) workload {
	return workload{"normed_gradients", func(s *sketch) {
		dy := s.input(ir.BFloat16, batch, side, side, channels)
		for layer := range 4 {
			taps := 3 - layer%2*2
			slide := ir.Slide{In: side, Out: side, Taps: taps, Stride: 1, Dilation: 1, Before: taps / 2}
			stencil := ir.Stencil{Slides: [2]ir.Slide{slide, slide}, Groups: 1}
			x := s.Cast(s.Do(ir.Tanh, s.Float(dy)), ir.BFloat16)
			dx := s.With(ir.ConvTransposed, stencil.Attrs(ir.BFloat16), dy, s.input(ir.BFloat16, channels, channels, taps, taps))
			s.output(s.With(ir.ConvWeightGrad, stencil.Attrs(ir.Float32), x, dy))
			rows := s.Float(s.Reshape(dx, ir.Dims(batch*side*side, channels)))
			mean := s.Scale(s.Reduce(ir.Sum, rows, 0, 1), 1/float64(batch*side*side))
			scale := s.Do(ir.Sqrt, s.Reduce(ir.Sum, s.Mul(rows, rows), 0, 1))
			dy = s.Reshape(s.Cast(s.Div(s.Sub(rows, s.Spread(mean, rows)), s.Spread(scale, rows)), ir.BFloat16), dy.Type().Shape)
		}
		s.output(dy)
	}}
}

func TestBranchesNeverRace(t *testing.T) {
	_, result := normedGradients(32, 56, 320).compile(t)
	for _, crowded := range []bool{false, true} {
		p := *result.Plan
		p.Steps = slices.Clone(p.Steps)
		for i := range p.Steps { // the marks are only wishes
			p.Steps[i].Aside = p.Steps[i].Aside || crowded && i%3 != 0
		}
		steps, err := lowerPlan(&p, 90, false, nil)
		must(t, err)
		b, plain := brancher{plan: &p}, batchSteps(&p, steps, 0, len(steps), nil, isBatched)
		order := branched(&p, plain, nil)
		place := func(a action) int {
			return slices.IndexFunc(plain, func(b action) bool { return b.steps[0] == a.steps[0] && b.kernel == a.kernel })
		}
		var follows [2][]int // by branch, the earlier actions that its latest follows, and that one
		asides, totals := 0, 0
		for i, a := range order {
			own := 0
			if a.aside {
				own, asides = 1, asides+1
			}
			if a.linked != nil {
				totals++
			}
			if a.forks || a.joins {
				follows[own] = append(follows[own], follows[1-own]...)
			}
			for j, earlier := range order[:i] {
				conflicts := anyPair(b.touches(earlier), b.touches(a), plan.Arg.ConflictsWith)
				if conflicts && place(earlier) > place(a) ||
					(conflicts || !b.isLoop(a) && !b.isLoop(earlier)) && !slices.Contains(follows[own], j) {
					t.Fatalf("steps %d and %d race", earlier.steps[0], a.steps[0])
				}
			}
			follows[own] = append(follows[own], i)
		}
		if len(order) != len(plain) || asides < 4 || totals < 4 {
			t.Errorf("%d actions became %d, with %d aside and %d that finish sums", len(plain), len(order), asides, totals)
		}
	}
}

func TestBranchesAndTotalsEqualTheirSteps(t *testing.T) {
	d := openGPU(t, true)
	for _, w := range []workload{normedGradients(32, 56, 64), normedGradients(3, 19, 37), normedGradients(16, 24, 320)} {
		s, result := w.compile(t)
		p, run := result.Plan, s.newRun(t, d, result)
		run.Bases[plan.ArenaBase] = allocate(t, d, p.ArenaBytes)
		results := func(programs ...*program) (all [][]byte) {
			must(t, d.Copy(run.Bases[plan.ArenaBase], noise(t, d, ir.BFloat16, int(p.ArenaBytes/2)+2, math.NaN(), math.NaN()), p.ArenaBytes))
			for _, each := range programs {
				each.runAll(t, run)
			}
			for i, out := range s.graph.Outputs {
				all = append(all, read[byte](t, d, run.Bases[result.Outputs[i]], int(out.Value.Of.Bytes())))
			}
			return all
		}
		var alone []*program
		for i := range p.Steps {
			step := *p
			step.Steps = p.Steps[i : i+1]
			alone = append(alone, d.load(t, &step))
		}
		want, whole := results(alone...), d.load(t, p)
		for n := range 5 { // all but the first replay a graph
			if !slices.EqualFunc(results(whole), want, slices.Equal) {
				t.Errorf("run %d differs from the steps, one by one", n)
			}
		}
	}
	d.expectSilence(t)
}
