package optest

import (
	"bytes"
	"maps"
	"reflect"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// functions has what fixtures call, apart from the methods of Tensor.
var functions = map[string]any{
	"Where": sherd.Where, "Concat": sherd.Concat, "Stack": sherd.Stack, "Project": nn.Project,
	"CrossEntropies": nn.CrossEntropies, "CrossEntropy": nn.CrossEntropy, "BinaryCrossEntropy": nn.BinaryCrossEntropy,
	"MSE": nn.MSE, "MAE": nn.MAE, "Huber": nn.Huber,
	"Linear": func(x *sherd.Tensor, weight, bias *sherd.Param) *sherd.Tensor {
		return (&nn.Linear{Weight: weight, Bias: bias}).Forward(x)
	},
	"LayerNorm": func(x *sherd.Tensor, weight, bias *sherd.Param) *sherd.Tensor {
		n := nn.NewLayerNorm(x.Session(), x.Dim(-1))
		n.Weight, n.Bias = weight, bias
		return n.Forward(x)
	},
	"RMSNorm": func(x *sherd.Tensor, weight *sherd.Param) *sherd.Tensor {
		n := nn.NewRMSNorm(x.Session(), x.Dim(-1))
		n.Weight = weight
		return n.Forward(x)
	},
	"BatchNorm": func(x *sherd.Tensor, weight, bias *sherd.Param) []*sherd.Tensor {
		n := nn.NewBatchNorm(x.Session(), x.Dim(-1))
		n.Weight, n.Bias = weight, bias
		trained := n.Forward(x)
		nn.SetTraining(n, false)
		return []*sherd.Tensor{trained, n.Forward(x), n.RunningMean.Tensor(), n.RunningVar.Tensor()}
	},
	"Embedding": func(table *sherd.Param, ids *sherd.Tensor) *sherd.Tensor {
		return (&nn.Embedding{Weight: table}).Forward(ids)
	},
	"Pool": func(table *sherd.Param, ids, mask *sherd.Tensor, pooling nn.Pooling) *sherd.Tensor {
		return (&nn.Embedding{Weight: table}).Pool(ids, mask, pooling)
	},
	"Attention": func(q, k, v *sherd.Tensor, causal bool, scale float64, mask, spans *sherd.Tensor) *sherd.Tensor {
		return nn.Attention(q, k, v, nn.AttentionOptions{Causal: causal, Scale: scale, Mask: mask, Spans: spans})
	},
	"CappedAttention": func(q, k, v *sherd.Tensor, limit float64, sinks *sherd.Tensor) *sherd.Tensor {
		return nn.Attention(q, k, v, nn.AttentionOptions{Causal: true, Cap: limit, Sinks: sinks})
	},
	"CausalConv": func(x *sherd.Tensor, weight, bias *sherd.Param, starts *sherd.Tensor) *sherd.Tensor {
		return (&nn.CausalConv{Weight: weight, Bias: bias}).ForwardWithin(x, nn.Boundaries{Starts: starts})
	},
	"DeltaRule": func(q, k, v, decay, beta, starts, state *sherd.Tensor, normalize bool) *sherd.Tensor {
		out, last := nn.DeltaRule(q, k, v, decay, beta, nn.DeltaOptions{Boundaries: nn.Boundaries{Starts: starts}, State: state, Normalize: normalize})
		if last == nil {
			return out.Reshape(-1)
		}
		return sherd.Concat(0, out.Reshape(-1), last.Reshape(-1))
	},
	"Rotary": func(x, positions *sherd.Tensor, base float64) *sherd.Tensor {
		return nn.NewRotary(positions, nn.RotaryFrequencies(x.Dim(-1), base)).Forward(x)
	},
	"AdamW": func(p *sherd.Param, factor *sherd.Tensor) []*sherd.Tensor {
		params := []*sherd.Param{p}
		opt := optim.NewAdamW(params)
		opt.LR = 0.1
		var norm *sherd.Tensor
		for range 2 {
			p.SetGrad(factor.Mul(p.Local()))
			norm = optim.ClipNorm(params, 1)
			opt.Step()
		}
		return []*sherd.Tensor{p.Local(), norm}
	},
	"AdamWSteps": func(p *sherd.Param, grads *sherd.Tensor, beta1, beta2, epsilon float64) *sherd.Tensor {
		opt := optim.NewAdamW([]*sherd.Param{p})
		opt.LR, opt.Beta1, opt.Beta2, opt.Epsilon = 0.1, beta1, beta2, epsilon
		for step := range grads.Dim(0) {
			p.SetGrad(grads.At(0, step))
			opt.Step()
		}
		return p.Local()
	},
}

func applyFixtures(s *sherd.Session, list []*fixture) (got []*sherd.Tensor) {
	for _, k := range list {
		got = append(got, k.apply(s)...)
	}
	return got
}

// tolerance is that of result or gradient number i.
func (k *fixture) tolerance(i int, of ir.DType) tolerance {
	switch {
	case k.SummedGrads && i >= len(k.Results):
		return tolerance{own: 1e-5, mean: 1e-5, floor: 1e-5}
	case k.Ulps != nil:
		narrowest := coarser(ir.Float32, of)
		if i >= len(k.Results) { // a gradient passes through the result's dtype
			narrowest = coarser(narrowest, k.Results[0].Of.DType)
		}
		unit, floor := unitOf(narrowest), max(k.Floor, *k.Ulps*leastOf(narrowest))
		if of == ir.BFloat16 && testkit.Device() == "cuda" && k.Call == "Exp" { // the card's quick one has no subnormal results
			floor = 0x1p-126
		}
		return tolerance{own: *k.Ulps * unit, floor: floor, signedZeros: k.Floor == 0 && i < len(k.Results)}
	case k.Exact:
		return tolerance{own: 1e-5, floor: denormal}
	}
	return toleranceFor(k.arrays()...)
}

// check compares the fixture's share of got, and returns the rest.
func (k *fixture) check(t *testing.T, mode string, got []*sherd.Tensor) []*sherd.Tensor {
	for i, want := range slices.Concat(k.Results, k.Grads) {
		if want == nil {
			continue
		}
		if err := difference(got[0], &want.Array, k.tolerance(i, want.Of.DType)); err != nil {
			t.Errorf("%s, %s: result or gradient %d: %v", k, mode, i, err)
		} else if i < len(k.Results) && got[0].DType() != want.Of.DType {
			t.Errorf("%s, %s: result %d is %s, want %s", k, mode, i, got[0].Type(), want.Of)
		} else if want.Of.DType == ir.Int64 && !bytes.Equal(engine.Bytes(got[0].Ints()), want.bytes) {
			t.Errorf("%s, %s: result %d is %v, which is wrong in some last digits", k, mode, i, got[0].Ints())
		}
		got = got[1:]
	}
	return got
}

func matchPyTorch(t *testing.T, fixtures map[string][]*fixture, backends ...sherd.Builtin) {
	onEachDevice(t, func(t *testing.T, s *sherd.Session) {
		for _, call := range slices.Sorted(maps.Keys(fixtures)) {
			t.Run(call, func(t *testing.T) {
				inModes(t, s, backends, func() []*sherd.Tensor { return applyFixtures(s, fixtures[call]) }, func(mode string, got []*sherd.Tensor) {
					for _, k := range fixtures[call] {
						got = k.check(t, mode, got)
					}
				})
			})
		}
	})
}

func TestFunctionsMatchPyTorch(t *testing.T) {
	matchPyTorch(t, readFixtures(t, "torch"), allBackends...)
}

func TestSequencesMatchTransformers(t *testing.T) {
	matchPyTorch(t, readFixtures(t, "sequences"), quickBackends()...)
}

func TestEdgesMatchPyTorch(t *testing.T) {
	matchPyTorch(t, readFixtures(t, "edges"), quickBackends()...)
}

func TestFloat16MatchesPyTorch(t *testing.T) {
	matchPyTorch(t, readFixtures(t, "float16"), quickBackends()...)
}

func TestFunctionsCompileForCUDA(t *testing.T) {
	if !*long {
		t.Skip("needs -long")
	}
	for _, file := range []string{"torch", "edges", "float16", "layers"} {
		for _, list := range readFixtures(t, file) {
			compileForCUDA(t, sherd.Fused, func(s *sherd.Session) []*sherd.Tensor { return applyFixtures(s, list) })
		}
	}
}

func TestFixturesCoverEveryFunction(t *testing.T) {
	fixtures, tensor := readFixtures(t, "torch"), reflect.TypeFor[*sherd.Tensor]()
	notArithmetic := []string{"Dropout", "Grad", "Gradients", "Keep", "OnGrad", "Peek", "RequireGrad"}
	maps.Copy(fixtures, readFixtures(t, "edges"))
	maps.Copy(fixtures, readFixtures(t, "programs"))
	maps.Copy(fixtures, readFixtures(t, "sequences"))
	maps.Copy(fixtures, readFixtures(t, "layers"))
	names := slices.Collect(maps.Keys(functions))
	for method := range tensor.Methods() {
		if f := method.Type; f.NumOut() > 0 && (f.Out(0) == tensor || f.Out(0) == reflect.SliceOf(tensor)) {
			names = append(names, method.Name)
		}
	}
	for _, name := range names {
		if fixtures[name] == nil && !slices.Contains(notArithmetic, name) {
			t.Errorf("%s has no fixture", name)
		}
	}
}

func TestFixturesCoverEveryOp(t *testing.T) {
	s := testkit.Open(t, sherd.Options{Fake: true})
	// PyTorch has other random numbers, and no barrier.
	covered := map[ir.Op]bool{ir.Hash: true, ir.Uniform: true, ir.Dropout: true, ir.Barrier: true}
	// Packages nn and optim compare these with bitsandbytes, and with AdamW.
	covered[ir.Dequantize], covered[ir.AdamW8], covered[ir.RoundRandomly] = true, true, true
	// And fp8_test.go these with PyTorch's casts.
	for _, op := range fp8Ops {
		covered[op] = true
	}
	fixtures := readFixtures(t, "torch")
	maps.Copy(fixtures, readFixtures(t, "sequences"))
	layers := readFixtures(t, "layers")
	for _, name := range []string{"Conv", "LSTM", "GRU", "ScatterMax"} {
		fixtures[name] = layers[name]
	}
	for _, list := range fixtures {
		f := s.Compile(sherd.WithBackend(sherd.Eager))
		_, err := f.RunAll(func() []*sherd.Tensor { return applyFixtures(s, list) })
		testkit.Must(t, err)
		for _, n := range bridge.Compiled(f).LastCall()[0].Captured.Nodes {
			covered[n.Op] = true
		}
	}
	for op := range ir.Ops {
		if !covered[op] && op != ir.HostCall && !op.IsCollective() {
			t.Errorf("no fixture reaches %s", op)
		}
	}
}
