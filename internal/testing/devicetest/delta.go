package devicetest

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/ref"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// DeltaRule checks a device's delta rule and its gradient against the recurrence in float64.
func DeltaRule(t *testing.T, d device.Device) {
	rng := rand.New(rand.NewPCG(19, 20))
	cases := []plan.DeltaRule{
		{Batch: 1, Positions: 600, Heads: 3, KeyHeads: 1, KeySize: 6, ValueSize: 5, HasStarts: true, HasState: true},
		{Batch: 1, Positions: 300, Heads: 3, KeyHeads: 3, KeySize: 8, ValueSize: 4, Varies: plan.Positions},
		{Batch: 2, Positions: 1, Heads: 2, KeyHeads: 1, KeySize: 16, ValueSize: 33, HasState: true},
		{Batch: 1, Positions: 26, Heads: 1, KeyHeads: 1, KeySize: 130, ValueSize: 35},
	}
	for range testenv.Effort(4, 40) {
		k := plan.DeltaRule{
			Batch: oneOf(rng, 1, 3), Positions: 1 + rng.IntN(80), KeyHeads: oneOf(rng, 1, 2), KeySize: 1 + rng.IntN(20), ValueSize: 1 + rng.IntN(40),
			HasStarts: rng.IntN(2) == 0, HasState: rng.IntN(2) == 0, Varies: oneOf(rng, plan.Fixed, plan.Batch),
		}
		k.Heads = k.KeyHeads * oneOf(rng, 1, 2)
		cases = append(cases, k)
	}
	for i := range cases {
		cases[i].DType = []ir.DType{ir.Float32, ir.Float32, ir.BFloat16}[i%3]
	}
	deltaCases(t, d, rng, cases)
}

// LargeDeltaRule is DeltaRule in bfloat16, with heads as models have them and examples of several chunks.
func LargeDeltaRule(t *testing.T, d device.Device) {
	cases := []plan.DeltaRule{
		{Batch: 1, Positions: 500, Heads: 3, KeyHeads: 1, KeySize: 128, ValueSize: 128, HasStarts: true, Varies: plan.Positions},
		{Batch: 2, Positions: 129, Heads: 3, KeyHeads: 3, KeySize: 256, ValueSize: 136, HasState: true},
		{Batch: 3, Positions: 192, Heads: 2, KeyHeads: 1, KeySize: 96, ValueSize: 192, HasStarts: true, HasState: true, Varies: plan.Batch},
		{Batch: 1, Positions: 40_000, Heads: 1, KeyHeads: 1, KeySize: 8, ValueSize: 8, HasStarts: true},
		{Batch: 2, Positions: 150, Heads: 3, KeyHeads: 3, KeySize: 141, ValueSize: 67, HasStarts: true, HasState: true},
		{Batch: 1, Positions: 20, Heads: 1, KeyHeads: 1, KeySize: 264, ValueSize: 8},
	}
	for i := range cases {
		cases[i].DType = ir.BFloat16
	}
	deltaCases(t, d, rand.New(rand.NewPCG(21, 22)), cases)
}

func deltaCases(t *testing.T, d device.Device, rng *rand.Rand, cases []plan.DeltaRule) {
	for _, k := range cases {
		rng := rand.New(rand.NewPCG(rng.Uint64(), 0))
		t.Run(fmt.Sprintf("%dx%dx%d_%v", k.Positions, k.KeySize, k.ValueSize, k.DType), func(t *testing.T) {
			deltaCase(t, d, rng, k)
		})
	}
}

// deltaCase checks a kernel of these live sizes. If one varies, its bound is larger.
func deltaCase(t *testing.T, d device.Device, rng *rand.Rand, k plan.DeltaRule) {
	if extent, live := plan.Varying(&k); extent != plan.Fixed {
		d, k.Varies = &bounded{d, live, func(fixed plan.Kernel) plan.Kernel {
			wide := *fixed.(*plan.DeltaRule)
			wide.Varies = extent
			*map[plan.Extent]*int{plan.Batch: &wide.Batch, plan.Positions: &wide.Positions}[extent] += 30
			return &wide
		}}, plan.Fixed
	}
	defer logKernelOnFailure(t, &k)
	args := deltaOperands(rng, &k)
	var in []*ir.Array
	fill := func(arg int, next func() float64) {
		if o := args[arg]; o != nil {
			o.written = false
			in = append(in, &ir.Array{Of: ir.Type{DType: o.dtype, Shape: ir.Dims(o.sizes...)}, Data: o.fill(next)})
		}
	}
	// Keys that are much alike, strong writes and no decay strain a chunk's inverse. The last head decays very strongly.
	head, common := 0, []float64{0.9, 0}[k.Positions%2]
	fill(plan.DeltaQ, rng.NormFloat64)
	fill(plan.DeltaK, func() float64 { return (common + (1-common)*(3*rng.Float64()-1.5)) / math.Sqrt(float64(k.KeySize)) })
	fill(plan.DeltaV, rng.NormFloat64)
	fill(plan.DeltaDecay, func() float64 {
		head++
		return -rng.Float64() * []float64{0, 0.3, oneOf(rng, 0.01, 5, 200, math.Inf(1))}[(3+(head-1)%k.Heads-k.Heads%3)%3]
	})
	fill(plan.DeltaBeta, rng.Float64)
	// A long row also has a stretch of examples that are far shorter than a chunk.
	position := 0
	fill(plan.DeltaStarts, func() float64 {
		position++
		if k.Positions > 400 && position%k.Positions < k.Positions/20 {
			return float64(rng.IntN(2))
		}
		return math.Floor(rng.Float64() + 3/float64(k.Positions+3))
	})
	fill(plan.DeltaState, rng.NormFloat64)
	attrs := ir.Attrs{Flags: ir.WithStarts.If(k.HasStarts) | ir.WithState.If(k.HasState)}
	check := func(op ir.Op, first int) {
		t.Helper()
		want, given := ref.Apply(op, attrs, in...), slices.Clone(args)
		if !k.Backward {
			clear(given[plan.DeltaDQ:])
		}
		for i := range want {
			args[first+i].written = true
		}
		runOnOperands(t, d, &k, given...)
		for i, w := range want {
			o := args[first+i]
			if k.DType == ir.BFloat16 && d.Target().Name != "cpu" {
				expectRoundedProducts(t, o, w.Data, k.Heads)
				continue
			}
			typical := 0.0
			for _, x := range w.Data {
				typical += x * x / float64(len(w.Data))
			}
			rounding := map[ir.DType]float64{ir.BFloat16: 0x1p-8}[o.dtype]
			o.expect(t, w.Data, func(i int) float64 { return (rounding+1e-5)*math.Abs(w.Data[i]) + 2e-5*math.Sqrt(typical) + 1e-6 })
		}
	}
	check(ir.DeltaRule, plan.DeltaOut)
	k.Backward = true
	fill(plan.DeltaOut, rng.NormFloat64)
	fill(plan.DeltaFinal, rng.NormFloat64)
	check(ir.DeltaRuleGrad, plan.DeltaDQ)
}

// expectRoundedProducts allows for tensor cores, which round the operands of a chain of about six products to bfloat16, each by
// 2^-9 or so. Each head is measured by its own size, so one whose decay leaves it tiny gradients cannot hide among the others.
func expectRoundedProducts(t *testing.T, o *stridedOperand, want []float64, heads int) {
	t.Helper()
	inner, headAxis := 1, 2
	if o.name == "Final" || o.name == "DState" {
		headAxis = 1
	}
	for _, n := range o.sizes[headAxis+1:] {
		inner *= n
	}
	squares, errors, largest := make([]float64, heads), make([]float64, heads), make([]float64, heads)
	for i, got := range o.values() {
		h := i / inner % heads
		squares[h], errors[h], largest[h] = squares[h]+want[i]*want[i], errors[h]+(got-want[i])*(got-want[i]), max(largest[h], math.Abs(want[i]))
	}
	o.expect(t, want, func(i int) float64 { return 0x1p-4*largest[i/inner%heads] + 1e-30 })
	for h := range heads {
		if errors[h] > 0x1p-12*squares[h]+1e-60 {
			t.Errorf("head %d of %s is off by %.2g of its norm", h, o.name, math.Sqrt(errors[h]/squares[h]))
		}
	}
}

// deltaOperands sets the kernel's strides, and returns its arguments in both directions.
func deltaOperands(rng *rand.Rand, k *plan.DeltaRule) []*stridedOperand {
	args := make([]*stridedOperand, plan.DeltaArgs)
	heads := func(arg int, name string, h *plan.Heads, heads, size int) {
		pitch := size + oneOf(rng, 0, 3)
		if (k.KeySize|k.ValueSize)%8 == 0 && k.DType == ir.BFloat16 {
			pitch = size + oneOf(rng, 0, 8) // as a model has them
		}
		row := heads * pitch * oneOf(rng, 1, 3)
		*h = plan.Heads{Batch: k.Positions * row, Position: row, Head: pitch}
		args[arg] = newStridedOperand(rng, name, k.DType, []int{k.Batch, k.Positions, heads, size}, []int{h.Batch, h.Position, h.Head, 1})
	}
	dense := func(arg int, name string, dtype ir.DType, sizes ...int) {
		shape, strides := ir.Dims(sizes...), make([]int, len(sizes))
		for axis := range strides {
			strides[axis] = shape.Span(axis+1, len(sizes))
		}
		args[arg] = newStridedOperand(rng, name, dtype, sizes, strides)
	}
	heads(plan.DeltaQ, "Q", &k.Q, k.KeyHeads, k.KeySize)
	heads(plan.DeltaK, "K", &k.K, k.KeyHeads, k.KeySize)
	heads(plan.DeltaV, "V", &k.V, k.Heads, k.ValueSize)
	heads(plan.DeltaOut, "Out", &k.Out, k.Heads, k.ValueSize)
	dense(plan.DeltaDQ, "DQ", k.DType, k.Batch, k.Positions, k.Heads, k.KeySize)
	dense(plan.DeltaDK, "DK", k.DType, k.Batch, k.Positions, k.Heads, k.KeySize)
	dense(plan.DeltaDV, "DV", k.DType, k.Batch, k.Positions, k.Heads, k.ValueSize)
	for i, arg := range []int{plan.DeltaDecay, plan.DeltaBeta, plan.DeltaDDecay, plan.DeltaDBeta} {
		dense(arg, []string{"Decay", "Beta", "DDecay", "DBeta"}[i], ir.Float32, k.Batch, k.Positions, k.Heads)
	}
	if k.HasStarts {
		dense(plan.DeltaStarts, "Starts", ir.Bool, k.Batch, k.Positions)
	}
	if k.HasState {
		for i, arg := range []int{plan.DeltaState, plan.DeltaFinal, plan.DeltaDState} {
			dense(arg, []string{"State", "Final", "DState"}[i], ir.Float32, k.Batch, k.Heads, k.KeySize, k.ValueSize)
		}
	}
	return args
}
