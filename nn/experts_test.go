package nn_test

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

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

const mixtureWidth, mixtureExperts = 6, 8

// newMixture has every option, or none. With them, the correction leaves the last expert no token.
func newMixture(s *sherd.Session, options bool) *nn.Mixture {
	m := nn.NewMixture(s, mixtureWidth, 5, mixtureExperts, 3)
	if options {
		r := m.Router
		r.Sigmoid, r.Scale, r.Groups, r.ActiveGroups, r.Bias = true, 2.5, 4, 3, sherd.NewParam(s, sherd.Normal(0.2), mixtureExperts)
		r.AddCorrection()
		r.Correction.Reset(sherd.Values([]float32{0, 0.1, 0, 0, -0.1, 0, 9, -9}))
		m.Experts.UpBias = sherd.NewParam(s, sherd.Normal(1), mixtureExperts, 10)
		m.Experts.DownBias = sherd.NewParam(s, sherd.Normal(1), mixtureExperts, mixtureWidth)
		m.Shared, m.SharedGate = nn.NewLinear(s, mixtureWidth, mixtureWidth), nn.NewLinear(s, mixtureWidth, 1)
	}
	return m
}

// everyExpert is the mixture with each token passing through all experts, most of which it gives no weight.
func everyExpert(m *nn.Mixture, x *sherd.Tensor) *sherd.Tensor {
	layer := func(x *sherd.Tensor, weight, bias *sherd.Param) *sherd.Tensor {
		y := x.MatMul(weight.Tensor().Transpose(1, 2))
		if bias != nil {
			y = y.Add(bias.Tensor().Unsqueeze(1))
		}
		return y
	}
	routing, h := m.Router.Route(x), layer(x, m.Experts.Up, m.Experts.UpBias).Split(2, 5, 5)
	weights := routing.Experts.OneHot(mixtureExperts).Mul(routing.Weights.Unsqueeze(2)).Sum(1).Transpose(0, 1).Unsqueeze(2)
	y := layer(h[0].SiLU().Mul(h[1]), m.Experts.Down, m.Experts.DownBias).Mul(weights).Sum(0)
	if m.Shared != nil {
		y = y.Add(m.Shared.Forward(x).Mul(m.SharedGate.Forward(x).Sigmoid()))
	}
	return y
}

func someTokens(first, count int) (data []float32) {
	for i := range count * mixtureWidth {
		n := float64(first*mixtureWidth + i)
		data = append(data, float32(2*math.Sin(n*n)))
	}
	return data
}

// takeGradients returns the whole gradient of each trained parameter, and clears it.
func takeGradients(model any) (grads []*sherd.Tensor) {
	for _, p := range nn.Params(model) {
		if !p.Frozen() {
			grads = append(grads, dist.Whole(p, p.Grad()))
			p.SetGrad(nil)
		}
	}
	return grads
}

func TestMixturesEqualEveryExpertAndCompileOnce(t *testing.T) {
	for _, options := range []bool{false, true} {
		s := testkit.OpenWithNaN(t, sherd.Options{})
		if options {
			testkit.WithoutKernels(s, ir.ArgSort, ir.GroupedMatMul, ir.GroupedOuter)
		}
		m, step := newMixture(s, options), s.Compile(sherd.FullGraph())
		results := func(x *sherd.Tensor, forward func(*sherd.Tensor) *sherd.Tensor) []*sherd.Tensor {
			input := sherd.Ones(s, sherd.Float32, mixtureWidth).RequireGrad()
			y := forward(x.Mul(input))
			y.Sin().Sum().Backward()
			return append(takeGradients(m), y, input.Grad())
		}
		for i, count := range []int{23, 2, 40} {
			data, graphs := someTokens(100*i, count), s.Stats().Graphs
			got, err := step.RunAll(func() []*sherd.Tensor {
				return results(sherd.FromRows(s.Rows(count, 40), data, mixtureWidth), func(x *sherd.Tensor) *sherd.Tensor {
					return nn.Recompute(s, func() *sherd.Tensor { return m.Forward(x) })
				})
			})
			testkit.Must(t, err)
			callsHost := slices.ContainsFunc(bridge.Compiled(step).LastCall()[0].Plan.Plan.Steps, func(s plan.Step) bool { return s.Kernel.Name() == "host" })
			if callsHost || i > 0 && s.Stats().Graphs > graphs {
				t.Errorf("%d tokens compile again, or call the host (%t)", count, callsHost)
			}
			x := sherd.From(s, data, count, mixtureWidth)
			eager := results(x, m.Forward)
			for j, want := range results(x, func(x *sherd.Tensor) *sherd.Tensor { return everyExpert(m, x) }) {
				testkit.Close(t, fmt.Sprint(options, count, " compiled result ", j), got[j].Floats(), want.Floats(), 2e-5)
				testkit.Close(t, fmt.Sprint(options, count, " eager result ", j), eager[j].Floats(), want.Floats(), 2e-5)
			}
		}
	}
}

func TestRoutersChooseAndWeigh(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	odds := []float32{4, 1, 3, 3, 1, 1} // the logits are their logarithms
	for name, c := range map[string]struct {
		router  nn.Router
		experts []int64
		weights []float32
	}{
		"softmax":    {nn.Router{Active: 2}, []int64{0, 2}, []float32{4.0 / 13, 3.0 / 13}},
		"normalised": {nn.Router{Active: 2, Normalize: true, Scale: 7}, []int64{0, 2}, []float32{4, 3}},
		"groups":     {nn.Router{Active: 2, Sigmoid: true, Groups: 3, ActiveGroups: 1}, []int64{2, 3}, []float32{0.75, 0.75}},
		"corrected": {
			nn.Router{Active: 2, Sigmoid: true, Normalize: true, Correction: sherd.NewParam(s, sherd.Values([]float32{0, 0, 0, 0, 0, 1}), 6)},
			[]int64{5, 0},
			[]float32{5.0 / 13, 8.0 / 13},
		},
	} {
		c.router.Weight = sherd.NewParam(s, sherd.Init{}, 6, 1)
		c.router.Weight.Set(sherd.From(s, odds, 6, 1).Log())
		routing := c.router.Route(sherd.Ones(s, sherd.Float32, 1))
		if got := routing.Experts.Ints(); !slices.Equal(got, c.experts) {
			t.Errorf("%s chooses %v, want %v", name, got, c.experts)
		}
		testkit.Close(t, name, routing.Weights.Floats(), c.weights, 1e-6)
	}
}

func TestDispatchTakesRepeatedChoices(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	d := nn.NewDispatch(sherd.From(s, []int{3, 3, 0, 3, 1, 0}, 3, 2), 4)
	rows := d.Spread(sherd.From(s, []float32{10, 20, 30}, 3, 1))
	testkit.Close(t, "the sizes", d.Sizes().Floats(), []float32{2, 1, 0, 3}, 0)
	testkit.Close(t, "the rows", rows.Floats(), []float32{20, 30, 30, 10, 10, 20}, 0)
	testkit.Close(t, "their sums", d.Collect(rows).Floats(), []float32{20, 40, 60}, 0)
}

func TestMixturesRefuseBadSettings(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	x := sherd.Ones(s, sherd.Float32, 2, 4)
	for want, f := range map[string]func(m *nn.Mixture){
		"Active is 7":                  func(m *nn.Mixture) { m.Router.Active = 7 },
		"from 1 to 1 experts":          func(m *nn.Mixture) { m.Router.Groups, m.Router.ActiveGroups = 6, 1 },
		"4 equal groups of 6":          func(m *nn.Mixture) { m.Router.Groups, m.Router.ActiveGroups = 4, 1 },
		"index 6 is outside":           func(*nn.Mixture) { nn.NewDispatch(sherd.From(s, []int{6}, 1, 1), 6) },
		"the input's last dimension":   func(m *nn.Mixture) { m.Router = nn.NewRouter(s, 3, 6, 2) },
		"routed among 6 experts, but ": func(m *nn.Mixture) { m.Experts = nn.NewExperts(s, 4, 3, 7) },
	} {
		m := nn.NewMixture(s, 4, 3, 6, 2)
		if err := sherd.Try(func() { f(m); m.Forward(x) }); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// Ranks have 1, 2 and 9 tokens, so most experts get none on some rank.
func TestBalancedMixturesGiveOneResultOnAnyRanks(t *testing.T) {
	run := func(policy dist.Policy, firsts ...int) (results [][]float32) {
		policy.Sum = true
		testkit.Must(t, dist.Local(len(firsts)-1, sherd.Options{}, func(s *sherd.Session, world *dist.Group) error {
			m, first, count := newMixture(s, true), firsts[world.Rank()], firsts[world.Rank()+1]-firsts[world.Rank()]
			if err := dist.Shard(m, world, policy); err != nil {
				return err
			}
			got, err := s.Compile(sherd.FullGraph()).RunAll(func() []*sherd.Tensor {
				y, routing := m.Routed(sherd.From(s, someTokens(first, count), count, mixtureWidth))
				tokens, shares := routing.Load(nil)
				tokens = world.AllReduce(tokens, dist.Sum)
				balance := nn.BalanceLoss(tokens, shares, m.Router.Active)
				y.Sin().Sum().Add(balance).Backward()
				return append(takeGradients(m), tokens, world.AllReduce(balance.Detach(), dist.Sum))
			})
			for i := 0; i < len(got) && world.Rank() == 0; i++ {
				results = append(results, got[i].Floats())
			}
			return err
		}))
		return results
	}
	want := run(dist.Policy{}, 0, 12)
	if tokens := want[len(want)-2]; tokens[6] == 0 || tokens[7] != 0 {
		t.Errorf("the load is %v", tokens)
	}
	for i, got := range run(dist.Policy{Flat: true}, 0, 1, 3, 12) {
		testkit.Close(t, fmt.Sprint("result ", i), got, want[i], 1e-5)
	}
}

// Ranks have unequal counts that vary, and with three of them unequal runs of the 8 experts.
func TestSplitExpertsTrainAsOneRankDoes(t *testing.T) {
	type layout struct {
		experts int
		eager   bool
		firsts  []int
	}
	run := func(l layout) (results [][]float32) {
		ranks := len(l.firsts) - 1
		testkit.Must(t, dist.Local(ranks, sherd.Options{Device: testkit.Device()}, func(s *sherd.Session, world *dist.Group) error {
			m := newMixture(s, true)
			mesh, err := dist.NewMesh(world, dist.Dim{Name: "shard", Size: ranks / l.experts}, dist.Dim{Name: "expert", Size: l.experts})
			if err == nil {
				err = dist.SplitExperts(m.Experts, mesh.Group("expert"))
			}
			if err != nil {
				return err
			}
			if err := dist.Shard(m, world, dist.Policy{}); l.experts > 1 && (err == nil || !strings.Contains(err.Error(), "first give their module a unit")) {
				t.Errorf("a unit over other experts gives %v", err)
			} else if l.experts > 1 {
				testkit.Must(t, cmp.Or(dist.Shard(m.Experts, mesh.Group("shard"), dist.Policy{}), dist.Shard(m, world, dist.Policy{})))
			}
			if l.eager {
				s.SetStance(sherd.ForceEager)
			}
			opt, step, norms := optim.NewSGD(nn.Params(m)), s.Compile(sherd.FullGraph()), []float32{}
			opt.LR = 0.5
			for i := range 3 {
				first, end := l.firsts[world.Rank()], l.firsts[world.Rank()+1]
				if world.Rank() == ranks-1 {
					end += i
				}
				norm, err := step.Run(func() *sherd.Tensor {
					nn.Call(m, sherd.FromRows(s.Rows(end-first, 20), someTokens(first, end-first), mixtureWidth)).Sin().Mean().Backward()
					defer opt.Step()
					return optim.ClipNorm(nn.Params(m), 0.3)
				})
				if err != nil {
					return err
				}
				norms = append(norms, norm.Floats()...)
			}
			if graphs := s.Stats().Graphs; graphs > 1 {
				t.Errorf("%+v compiles %d graphs", l, graphs)
			}
			all := [][]float32{norms}
			for _, p := range nn.Params(m) {
				all = append(all, dist.Whole(p, p.Local()).Floats())
			}
			if world.Rank() == 0 {
				results = all
			}
			return nil
		}))
		return results
	}
	want := run(layout{1, false, []int{0, 14}})
	for _, l := range testenv.Sample(3, []layout{{3, false, []int{0, 2, 9, 14}}, {2, false, []int{0, 2, 4, 9, 14}}, {4, true, []int{0, 1, 4, 9, 14}}}) {
		for i, got := range run(l) {
			testkit.Close(t, fmt.Sprintf("%+v: result %d", l, i), got, want[i], 1e-5)
		}
	}
}

func TestTheCorrectionIsNeverRounded(t *testing.T) {
	testkit.Must(t, dist.Local(2, sherd.Options{Device: testkit.Device()}, func(s *sherd.Session, world *dist.Group) error {
		r := &nn.Router{Weight: sherd.NewParam(s, sherd.Init{}, 3, 2), Active: 1, Sigmoid: true}
		r.AddCorrection()
		r.Correction.Reset(sherd.Values([]float32{5, 5.001, 5}))
		r.Weight.SetFrozen(true)
		if err := dist.Shard(r, world, dist.Policy{Compute: sherd.BFloat16, Flat: true}); err != nil {
			return err
		}
		if got := r.Route(sherd.Ones(s, sherd.Float32, 2)).Experts.Ints(); got[0] != 1 {
			t.Errorf("the router chooses %v", got)
		}
		return nil
	}))
}

// The families of package models compare its numbers with transformers'.
func TestLatentAttentionKeepsPackedExamplesApart(t *testing.T) {
	s := testkit.OpenWithNaN(t, sherd.Options{})
	a := nn.NewLatentAttention(s, nn.LatentSizes{Width: mixtureWidth, Heads: 2, Latent: 3, QueryLatent: 4, Plain: 3, Rotary: 4, Value: 5})
	a.Interleaved = true
	frequencies := nn.RotaryFrequencies(4, 100)
	packed, err := s.Compile(sherd.FullGraph()).Run(func() *sherd.Tensor {
		rows := s.Rows(5, 9)
		x, positions := sherd.FromRows(rows, someTokens(0, 5), mixtureWidth), sherd.FromRows(rows, []int32{0, 1, 0, 1, 2})
		return a.Forward(x.Unsqueeze(0), nn.NewRotary(positions, frequencies), nn.AttentionOptions{Causal: true, Packing: nn.NewPacking(s, []int{2, 3})})
	})
	testkit.Must(t, err)
	alone := a.Forward(sherd.From(s, someTokens(2, 3), 1, 3, mixtureWidth), nn.NewRotary(sherd.Arange(s, 3), frequencies), nn.AttentionOptions{Causal: true})
	testkit.Close(t, "the second example", packed.Floats()[2*mixtureWidth:], alone.Floats(), 1e-5)
}
