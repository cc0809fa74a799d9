package behaviour

import (
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

func TestWrongShapesNameTheOpTheLayerAndTheLine(t *testing.T) {
	r := newRig(t, nil)
	m := &struct {
		Stem   *nn.Conv
		Norm   *nn.ImageBatchNorm
		Groups *nn.GroupNorm
		Memory *nn.GRU
		Heads  *nn.MultiheadAttention
		Tail   nn.Sequential
	}{
		nn.NewConv(r.s, 3, 4, []int{3, 3}, sherd.ConvOptions{}), nn.NewImageBatchNorm(r.s, 4), nn.NewGroupNorm(r.s, 2, 4),
		nn.NewGRU(r.s, 4, 2, nn.RecurrentOptions{}), nn.NewMultiheadAttention(r.s, 4, 2),
		nn.Sequential{&nn.Dropout{}, nn.Sequential{nn.Func(func(x *sherd.Tensor) *sherd.Tensor { return x.Reshape(7) })}},
	}
	nn.Params(m)
	image, text, weight := r.wave(0, 2, 3, 2, 5), r.wave(0, 2, 3, 5), r.wave(0, 3, 3, 2, 2)
	line := nextLine()
	r.refuses(func() { m.Stem.Forward(image) }, "conv of float32[2,3,2,5]", "stem", "spans 3", line)
	r.refuses(func() { m.Stem.Forward(image.Permute(0, 2, 3, 1)) }, "stem", "has 2 channels", "takes 3")
	r.refuses(func() { m.Norm.Forward(image) }, "batch norm", "norm", "for each channel")
	r.refuses(func() { m.Tail.Forward(image) }, "reshape", "in tail.1.0,")
	r.refuses(func() { nn.NewGRU(r.s, 4, 2, nn.RecurrentOptions{Projection: 1}) }, "gru", "only an LSTM")
	r.refuses(func() { nn.NewLSTM(r.s, 4, 2, nn.RecurrentOptions{ReLU: true}) }, "lstm", "only an RNN")
	r.refuses(func() { m.Groups.Forward(image) }, "group norm", "groups")
	r.refuses(func() { m.Memory.Forward(text) }, "gru", "memory", "[batch, position, 4]")
	r.refuses(func() { m.Memory.Run(r.wave(0, 2, 3, 4), sherd.From(r.s, []int{1, 4}), nn.RecurrentState{}) }, "gru: a length", "4 is outside", "memory")
	r.refuses(func() { m.Heads.Forward(text) }, "multi-head attention", "heads", "widths of 4")
	for _, dims := range [][]int{{2, 2}, {2, 2, 2}, {2, 1, 1, 3}} { // the first two would broadcast, along the wrong axes
		x, opts := r.wave(0, 2, 2, 4), nn.AttentionOptions{Mask: sherd.Ones(r.s, sherd.Bool, dims...)}
		r.refuses(func() { m.Heads.Attend(x, x, x, opts) }, "multi-head attention", "heads", "[batch, head, query, key]")
	}
	r.refuses(func() { nn.Attention(image, image, image, nn.AttentionOptions{Mask: text}) }, "attention", "the mask float32[2,3,5]")
	r.refuses(func() { nn.NewTransformerLayer(r.s, 5, 1, 2, nn.TransformerOptions{Decoder: true}).Forward(text) }, "needs a memory")
	r.refuses(func() { nn.CTC(text, sherd.From(r.s, []int{1, 5}, 2, 1), nil, 0) }, "ctc", "5 is outside")
	r.refuses(func() { text.PadWith(sherd.PadReflect, 1, 3, 0) }, "pad", "too few")
	r.refuses(func() { sherd.Categorical(r.vector(0, 0).Log()) }, "categorical", "nothing but -Inf")
	r.refuses(func() { sherd.Categorical(r.vector(1, -1).Log()) }, "categorical", "NaN")
	r.refuses(func() { image.Conv(weight, nil, sherd.ConvOptions{Stride: []int{1, 0}}) }, "stride [1 0]")
	r.refuses(func() { image.Conv(weight, nil, sherd.ConvOptions{Padding: []int{1, 1, 1}}) }, "padding [1 1 1]")
	r.refuses(func() { image.Conv(weight, nil, sherd.ConvOptions{Groups: 2}) }, "2 groups")
	r.refuses(func() { image.Conv(weight, r.vector(1), sherd.ConvOptions{}) }, "the bias")
	r.refuses(func() { image.ConvTranspose(weight, nil, sherd.ConvOptions{OutputPadding: []int{1}}) }, "conv transpose", "output padding")
	r.refuses(func() { image.MaxPool(sherd.PoolOptions{Size: []int{3}}) }, "max pool", "axis 2")
	r.refuses(func() { image.AvgPool(sherd.PoolOptions{}) }, "avg pool", "Size")
	r.refuses(func() { image.Interpolate(sherd.Linear, 0) }, "interpolate", "size [0]")
	r.refuses(func() { sherd.Einsum("abc,acd", text, text) }, "einsum", "3 elements", "has 5")
	r.refuses(func() { sherd.Einsum("abc->ad", text) }, "einsum", "'d'")
	r.refuses(func() { text.Norm(0) }, "norm", "positive")
	r.refuses(func() { sherd.RandInt(r.s, 3, 3, 1) }, "rand int", "empty")
	r.refuses(func() { nn.CrossEntropyWith(text, text, nn.CrossEntropyOptions{Weights: r.vector(1)}) }, "cross entropy", "5 classes")
}

func TestLayersCompileOnceForABatchThatVaries(t *testing.T) {
	type tensor = *sherd.Tensor
	r := newRig(t, nil)
	lstm := nn.NewLSTM(r.s, 4, 2, nn.RecurrentOptions{Bidirectional: true})
	decoder, slopes := nn.NewTransformerLayer(r.s, 4, 2, 3, nn.TransformerOptions{Decoder: true}), nn.NewPReLU(r.s, 3)
	filters, drop := r.wave(1, 3, 3, 2, 1, 1), &nn.Dropout{Rate: 0.5, Axes: 2}
	for name, layer := range map[string]func(x, ids tensor) tensor{
		"lstm": func(x, ids tensor) tensor {
			_, state := lstm.Run(x, ids, nn.RecurrentState{})
			y, last := lstm.Run(x, nil, state)
			return y.Sum(1).Add(sherd.Concat(1, last.Cell.At(0, 0), last.Hidden.At(0, 1)))
		},
		"decoder": func(x, _ tensor) tensor {
			return decoder.Decode(x, x, nn.AttentionOptions{Causal: true}, nn.AttentionOptions{})
		},
		"ctc": func(x, ids tensor) tensor { return nn.CTC(x, ids.Unsqueeze(1), ids.AddScalar(1), 3) },
		"volumes": func(x, _ tensor) tensor {
			y := slopes.Forward(x).Reshape(-1, 3, 2, 2, 1).Conv(filters, nil, sherd.ConvOptions{Same: true, PadMode: sherd.PadReplicate})
			return y.ConvTranspose(filters, nil, sherd.ConvOptions{})
		},
		"einsum": func(x, _ tensor) tensor {
			return sherd.Einsum("bij,kj->bki", x, filters.Reshape(-1).Slice(0, 0, 8).Reshape(2, 4)).Sum(1).Add(sherd.Einsum("bij,bkj->bi", x, x))
		},
		"scatter": func(x, ids tensor) tensor { return r.wave(2, 3, 4).ScatterMax(0, ids.Unsqueeze(1), x.At(1, 0)) },
		"dropout": func(x, _ tensor) (y tensor) {
			r.s.WithSeed(1, func() { y = drop.Forward(x) })
			return y
		},
	} {
		f := r.s.Compile(sherd.FullGraph())
		r.s.ResetStats()
		for _, n := range []int{5, 2} {
			data, ids := r.wave(0, n, 3, 4).Floats(), []int{2, 0, 1, 2, 1}[:n]
			step := func(x, ids tensor) []tensor {
				x = x.RequireGrad()
				y := layer(x, ids)
				y.Sin().Sum().Backward()
				return []tensor{y, x.Grad()}
			}
			want := step(sherd.From(r.s, data, n, 3, 4), sherd.From(r.s, ids))
			got, err := f.RunAll(func() []tensor {
				rows := r.s.Rows(n, 7)
				return step(sherd.FromRows(rows, data, 3, 4), sherd.FromRows(rows, ids))
			})
			testkit.Must(t, err)
			for i := range want {
				testkit.Close(t, name, got[i].Floats(), want[i].Floats(), 1e-5)
			}
		}
		if graphs := r.s.Stats().Graphs; graphs != 1 {
			t.Errorf("%s has compiled %d times", name, graphs)
		}
	}
}

func TestDropoutOfWholeChannels(t *testing.T) {
	r := newRig(t, nil)
	y := (&nn.Dropout{Rate: 0.75, Axes: 2}).Forward(sherd.Ones(r.s, sherd.BFloat16, 50, 80, 3))
	r.holds(sherd.Stack(0, y.Var(2).Max(), y.Max(), y.Min()), 0, 4, 0)
	testkit.Close(t, "the mean", y.Cast(sherd.Float32).Mean().Floats(), []float32{1}, 0.1)
}

func TestTheRowOfPaddingStartsAsZeros(t *testing.T) {
	r := newRig(t, nil)
	r.holds(nn.NewPaddedEmbedding(r.s, 4, 3, 2).Weight.Local().Any(1).Cast(sherd.Float32), 1, 1, 0, 1)
}

func TestAPoolingsGradientOutlivesItsCompiledCall(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	x := sherd.From(s, []float32{1, 3, 2, 0, 5}, 1, 1, 5).RequireGrad()
	y, err := s.Compile().Run(func() *sherd.Tensor { return x.MaxPool(sherd.PoolOptions{Size: []int{2}, Stride: []int{1}}).Sum() })
	testkit.Must(t, err)
	y.Backward()
	testkit.Close(t, "the gradient", x.Grad().Floats(), []float32{0, 2, 1, 0, 1}, 0)
}

func TestGradientsRefuseWhatTheyCannotDifferentiate(t *testing.T) {
	r := newRig(t, nil)
	x, gates := r.wave(0, 1, 2, 1, 2).RequireGrad(), r.wave(1, 1, 2, 1)
	line := nextLine()
	y, _ := nn.DeltaRule(x, x, x, gates, gates, nn.DeltaOptions{})
	r.refuses(func() { y.Gradients(x) }, "delta_rule", "no second derivative", line)
	var first *sherd.Tensor
	r.s.NoGrad(func() { first = y.Gradients(x)[0] })
	y.Sum().Backward()
	r.holds(first, x.Grad().Floats()...)
	r.refuses(func() { y.Gradients(x) }, "freed")
	r.refuses(func() { x.Exp().Gradients(gates) }, "RequireGrad")
	r.refuses(func() { x.Exp().Gradients(gates.RequireGrad()) }, "does not depend")
	cube := func(saves func(x, square *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
		return sherd.Function{
			Forward: func(in []*sherd.Tensor) (out, saved []*sherd.Tensor) {
				return []*sherd.Tensor{in[0].PowScalar(3)}, []*sherd.Tensor{saves(in[0], in[0].Square())}
			},
			Backward: func(saved, grads []*sherd.Tensor) []*sherd.Tensor {
				return []*sherd.Tensor{saved[0].Square().MulScalar(3).Mul(grads[0])}
			},
		}.Apply(x)[0]
	}
	r.refuses(func() { cube(func(_, square *sherd.Tensor) *sherd.Tensor { return square }).Gradients(x) }, "custom function", "saves floats")
	third := cube(func(x, _ *sherd.Tensor) *sherd.Tensor { return x }).Gradients(x)[0].Gradients(x)[0].Gradients(x)[0]
	r.holds(third, 6, 6, 6, 6)
}

func TestASeededRegionRepeatsAndLeavesOtherDrawsAlone(t *testing.T) {
	onEachBackend(t, func(r *rig) {
		draw := r.function()
		seeded := func(seed uint64) []float32 {
			return draw(func() (x *sherd.Tensor) {
				r.s.WithSeed(seed, func() { x = sherd.Concat(0, sherd.Rand(r.s, 4), sherd.Rand(r.s, 4)) })
				return x
			}).Floats()
		}
		first, before := seeded(1), bridge.Session(r.s).Random().State()
		if other := seeded(2); slices.Equal(first, other) || slices.Equal(first[:4], first[4:]) || bridge.Session(r.s).Random().State() != before {
			r.Errorf("two seeds give %v and %v, or have changed the session's state", first, other)
		}
		sherd.Rand(r.s, 1)
		testkit.Close(r, "the same seed", seeded(1), first, 0)
		r.compiled(1, 0)
	})
}

func TestDrawnIntegersHaveTheirProbabilities(t *testing.T) {
	const n = 20000
	r := newRig(t, nil)
	shares := func(drawn *sherd.Tensor, classes int) []float32 { return drawn.OneHot(classes).Mean(0).Floats() }
	testkit.Close(t, "integers", shares(sherd.RandInt(r.s, -1, 4, n).AddScalar(1), 5), []float32{0.2, 0.2, 0.2, 0.2, 0.2}, 0.01)
	testkit.Close(t, "wide integers", []float32{float32(sherd.RandInt(r.s, 0, 3<<29, n).Cast(sherd.Float32).Mean().Item()) / (3 << 29)}, []float32{0.5}, 0.01)
	got := shares(sherd.Categorical(r.vector(0, 0.1, 0.6, 0.3).Log().AddScalar(100).Broadcast(n, 4)), 4)
	testkit.Close(t, "classes", got, []float32{0, 0.1, 0.6, 0.3}, 0.01)
	testkit.Close(t, "an impossible class", got[:1], []float32{0}, 0)
}

func TestInitialisersHaveTheirMoments(t *testing.T) {
	r := newRig(t, nil)
	for deviation, init := range map[float64]sherd.Init{
		2 / math.Sqrt(20*9): sherd.ScaledNormal(2, sherd.FanIn), 1 / math.Sqrt(80*9): sherd.ScaledUniform(1, sherd.FanOut),
		1 / math.Sqrt(50*9): sherd.ScaledUniform(1, sherd.FanMean), 3 * 0.8796: sherd.TruncatedNormal(3, -6, 6),
	} {
		x := sherd.NewParam(r.s, init, 80, 20, 3, 3).Local().DivScalar(deviation)
		testkit.Close(t, "the mean and the variance", sherd.Stack(0, x.Mean(), x.Var()).Floats(), []float32{0, 1}, 0.025)
	}
	identity := sherd.Arange(r.s, 5).OneHot(5).MulScalar(4).Floats()
	wide, tall := sherd.NewParam(r.s, sherd.Orthogonal(2), 5, 9).Local(), sherd.NewParam(r.s, sherd.Orthogonal(2), 9, 5).Local()
	testkit.Close(t, "rows", nn.Project(wide, wide).Floats(), identity, 1e-5)
	testkit.Close(t, "columns", tall.Transpose(0, 1).MatMul(tall).Floats(), identity, 1e-5)
}

func stepsOf(f *sherd.Compiled) *plan.Plan { return bridge.Compiled(f).LastCall()[0].Plan.Plan }

func TestImagesKeepTheirChannelsLastBetweenLayers(t *testing.T) {
	s := testkit.Open(t, sherd.Options{Device: "cpu", Fake: true})
	same, relu := sherd.ConvOptions{Same: true}, nn.Func((*sherd.Tensor).ReLU)
	stem := nn.NewConv(s, 16, 16, []int{3, 3}, same)
	block := nn.Sequential{nn.NewImageBatchNorm(s, 16), relu, nn.NewConv(s, 16, 16, []int{3, 3}, same), nn.NewGroupNorm(s, 4, 16)}
	f := s.Compile(sherd.FullGraph())
	testkit.Must(t, errorOf(f.Run(func() *sherd.Tensor {
		x := stem.Forward(sherd.Rand(s, 2, 24, 24, 16).Permute(0, 3, 1, 2))
		x = x.Permute(0, 2, 3, 1).Softmax(3).Permute(0, 3, 1, 2).Tanh()
		x = sherd.Concat(1, block.Forward(x).Add(x).SiLU(), x).MaxPool(sherd.PoolOptions{Size: []int{2}})
		x.Interpolate(sherd.Nearest, 24).Square().Mean().Backward()
		return nil
	})))
	for i, step := range stepsOf(f).Steps {
		if k, ok := step.Kernel.(*plan.Loop); ok && k.NumRows()*k.Cols >= 2*24*24*16 {
			for _, arg := range k.Args {
				if arg.Col > 1 {
					t.Errorf("step %d transposes an image:\n%v", i, &k.Kernel)
				}
			}
		}
	}
}

func TestGatheredRowsThatFeedAScatterAreNotStoredWhole(t *testing.T) {
	const nodes, edges, width = 50, 33001, 32
	r := newRig(t, nil)
	from, to, weights := sherd.RandInt(r.s, 0, nodes, edges), sherd.RandInt(r.s, 0, nodes, edges, 1), sherd.Rand(r.s, edges, 1)
	step := func() []*sherd.Tensor {
		x := r.wave(0, nodes, width).RequireGrad()
		y := x.ScatterAdd(0, to, x.Take(0, from).Mul(weights))
		y.BackwardWith(sherd.BackwardOptions{Grad: r.wave(1, nodes, width)})
		return []*sherd.Tensor{y, x.Grad()}
	}
	f := r.s.Compile(sherd.FullGraph())
	got, err := f.RunAll(step)
	testkit.Must(t, err)
	for i, want := range step() {
		testkit.Close(t, "a result", got[i].Floats(), want.Floats(), 1e-4)
	}
	if bytes := stepsOf(f).ArenaBytes; testkit.Device() != "cuda" && bytes > edges*width*4/4 {
		t.Errorf("the step takes %d bytes", bytes)
	}
}
