package optim_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// fixture is what testdata/make_fixtures.py wrote, from PyTorch in float64.
type fixture struct {
	Shapes    map[string][]int
	Start     map[string][]float32
	Targets   []map[string][]float32 // of the parameters that each step uses
	Cases     map[string]torchCase
	Schedules map[string][]float64
}

type torchCase struct {
	Kind     string
	Settings map[string][]float64 // for each step
	Nesterov bool
	Group    *struct {
		Names       []string
		LRScale     float64 `json:"lr_scale"`
		WeightDecay float64 `json:"weight_decay"`
	}
	Clip  float64
	Skip  []int
	Steps []struct {
		Norm    float32
		Weights map[string][]float32
	}
}

func readFixture(t *testing.T) (f fixture) {
	text, err := os.ReadFile("testdata/torch.json")
	testkit.Must(t, err)
	testkit.Must(t, json.Unmarshal(text, &f))
	return f
}

type optimizer interface {
	AddGroup([]*sherd.Param) *optim.Group
	Step()
	StepIf(*sherd.Tensor)
	ZeroGrad()
}

// newOptimizer returns the case's optimizer, and its settings under the fixture's names.
func (c torchCase) newOptimizer(params map[string]*sherd.Param) (o optimizer, settings map[string]*float64) {
	switch c.Kind {
	case "sgd":
		sgd := optim.NewSGD(nn.Params(params))
		sgd.Nesterov = c.Nesterov
		o, settings = sgd, map[string]*float64{"lr": &sgd.LR, "weight_decay": &sgd.WeightDecay, "momentum": &sgd.Momentum}
	case "rmsprop":
		rms := optim.NewRMSprop(nn.Params(params))
		o, settings = rms, map[string]*float64{
			"lr": &rms.LR, "weight_decay": &rms.WeightDecay, "momentum": &rms.Momentum, "alpha": &rms.Alpha, "eps": &rms.Epsilon,
		}
	default:
		adam := optim.NewAdamW(nn.Params(params))
		adam.Coupled = c.Kind == "adam"
		o, settings = adam, map[string]*float64{
			"lr": &adam.LR, "weight_decay": &adam.WeightDecay, "beta1": &adam.Beta1, "beta2": &adam.Beta2, "eps": &adam.Epsilon,
		}
	}
	if c.Group != nil {
		var apart []*sherd.Param
		for _, name := range c.Group.Names {
			apart = append(apart, params[name])
		}
		*o.AddGroup(apart) = optim.Group{LRScale: c.Group.LRScale, WeightDecay: c.Group.WeightDecay}
	}
	return o, settings
}

// step is one update. A step to be skipped has gradients of NaN, of which nothing may remain.
func (f fixture) step(s *sherd.Session, c torchCase, step int, params map[string]*sherd.Param, o optimizer) (norm *sherd.Tensor) {
	loss := sherd.Zeros(s, sherd.Float32)
	for _, name := range slices.Sorted(maps.Keys(f.Targets[step])) {
		loss = loss.Add(params[name].Tensor().Reshape(-1).Sub(sherd.From(s, f.Targets[step][name])).Square().Sum())
	}
	divisor := float64(1 + step%3*2)
	if slices.Contains(c.Skip, step) {
		divisor = math.NaN()
	}
	loss.DivScalar(divisor).Backward()
	if c.Clip == 0 {
		norm = optim.GradNorm(nn.Params(params))
	} else {
		norm = optim.ClipNorm(nn.Params(params), c.Clip)
	}
	if c.Skip == nil {
		o.Step()
	} else {
		o.StepIf(norm.IsFinite())
	}
	return norm
}

func TestOptimizersMatchPyTorch(t *testing.T) {
	f := readFixture(t)
	modes := map[string]struct {
		stance  sherd.Stance
		backend sherd.Builtin
		ranks   int
		flat    bool
	}{
		"eager":         {sherd.ForceEager, sherd.Fused, 1, false},
		"unfused":       {sherd.DefaultStance, sherd.AOTEager, 1, false},
		"fused":         {sherd.DefaultStance, sherd.Fused, 1, false},
		"fused sharded": {sherd.DefaultStance, sherd.Fused, 3, false},
		"eager flat":    {sherd.ForceEager, sherd.Fused, 2, true},
	}
	for name, c := range f.Cases {
		for modeName, mode := range modes {
			t.Run(name+"/"+modeName, func(t *testing.T) {
				opts := sherd.Options{}
				if mode.ranks == 1 {
					opts.Device = testkit.Device()
				}
				testkit.Must(t, dist.Local(mode.ranks, opts, func(s *sherd.Session, world *dist.Group) error {
					s.SetStance(mode.stance)
					params := map[string]*sherd.Param{}
					for _, name := range slices.Sorted(maps.Keys(f.Shapes)) {
						params[name] = sherd.NewParam(s, sherd.Values(f.Start[name]), f.Shapes[name]...)
					}
					o, settings := c.newOptimizer(params) // before sharding, which must not matter
					if mode.ranks > 1 {
						if err := dist.Shard(&params, world, dist.Policy{Flat: mode.flat}); err != nil {
							return err
						}
					}
					return f.follow(t, c, s.Compile(sherd.FullGraph(), sherd.WithBackend(mode.backend)), params, o, settings)
				}))
			})
		}
	}
}

func (f fixture) follow(t *testing.T, c torchCase, compiled *sherd.Compiled, params map[string]*sherd.Param, o optimizer, settings map[string]*float64) error {
	for step, want := range c.Steps {
		for name, values := range c.Settings {
			*settings[name] = values[step]
		}
		norm, err := compiled.Run(func() *sherd.Tensor { return f.step(params["matrix"].Session(), c, step, params, o) })
		if err != nil {
			return err
		}
		if !slices.Contains(c.Skip, step) {
			testkit.Close(t, fmt.Sprint("the norm of step ", step), norm.Floats(), []float32{want.Norm}, 2e-6)
		}
		for _, p := range nn.NamedParams(params) {
			testkit.Close(t, fmt.Sprint(p.Name, " after step ", step), dist.Whole(p.Value, p.Value.Local()).Floats(), want.Weights[p.Name], 2e-6)
			if p.Value.Grad() != nil {
				t.Errorf("step %d left the gradient of %s", step, p.Name)
			}
		}
	}
	return nil
}

func TestSchedulesMatchPyTorch(t *testing.T) {
	f := readFixture(t)
	for name, schedule := range map[string]optim.Schedule{
		"linear":     optim.Linear(0.5, 0.1, 6),
		"cosine":     optim.Cosine(0.5, 0.01, 8),
		"step decay": optim.StepDecay(0.5, 0.1, 3),
		"warm-up":    optim.Warmup(4, optim.Cosine(0.5, 0.01, 8)),
	} {
		if len(f.Schedules[name]) == 0 {
			t.Errorf("the fixture lacks %s", name)
		}
		for step, want := range f.Schedules[name] {
			if got := schedule(step); math.Abs(got-want) > 1e-12 {
				t.Errorf("%s at step %d is %v, want %v", name, step, got, want)
			}
		}
	}
}
