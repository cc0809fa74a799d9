package devicetest

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// Attention checks a device's attention and its gradient against float64, without dropout.
func Attention(t *testing.T, d device.Device) { attentionCases(t, d, false, 70) }

// AttentionVariants checks soft caps, sinks, values of their own size and heads of 512, each where the device has a kernel.
func AttentionVariants(t *testing.T, d device.Device) {
	rng := rand.New(rand.NewPCG(4, 5))
	cases := []plan.Attention{
		{Batch: 1, Queries: 150, Keys: 150, Heads: 2, KVHeads: 1, Size: 24, ValueSize: 16, Causal: true, Examples: 3, Window: 70, Cap: 50},
		{Batch: 2, Queries: 1, Keys: 90, Heads: 4, KVHeads: 2, Size: 16, ValueSize: 40, HasSpans: true, HasSinks: true, Cap: 2},
		{Batch: 1, Queries: 20, Keys: 20, Heads: 2, KVHeads: 1, Size: 512, Causal: true, DType: ir.BFloat16},
		{Batch: 1, Queries: 60, Keys: 400, Heads: 1, KVHeads: 1, Size: 48, ValueSize: 33, Causal: true, HasSinks: true},
	}
	for range testenv.Effort(8, 60) {
		k := plan.Attention{
			Batch: oneOf(rng, 1, 2), Queries: 1 + rng.IntN(60), Keys: 1 + rng.IntN(60), Heads: 2, KVHeads: oneOf(rng, 1, 2),
			Size: 1 + rng.IntN(40), ValueSize: rng.IntN(40), Cap: oneOf[float32](rng, 0, 0.5, 3, 1e4), HasSinks: rng.IntN(2) == 0,
			Causal: rng.IntN(2) == 0, HasSpans: rng.IntN(2) == 0, HasBias: rng.IntN(3) == 0, HasDropout: rng.IntN(3) == 0,
		}
		cases = append(cases, k)
	}
	for _, k := range cases {
		k.DType = cmp.Or(k.DType, oneOf(rng, ir.Float32, ir.Float32, ir.BFloat16))
		heads := func(size int) *ir.Type { return &ir.Type{DType: k.DType, Shape: ir.Dims(1, 1, 1, size)} }
		if !d.Target().HasKernel(ir.Attention, &ir.Attrs{Flags: ir.WithSinks}, []*ir.Type{heads(1), heads(1), heads(2)}) {
			k.HasSinks, k.ValueSize = false, 0
		}
		AttentionCase(t, d, rng, k)
	}
}

// LargeAttention checks bfloat16 with heads as models have them, over several tiles.
func LargeAttention(t *testing.T, d device.Device) {
	rng := rand.New(rand.NewPCG(6, 7))
	for _, k := range []plan.Attention{
		{Batch: 1, Queries: 530, Keys: 530, Heads: 2, KVHeads: 1, Size: 256, Causal: true, Examples: 3},
		{Batch: 1, Queries: 400, Keys: 400, Heads: 2, KVHeads: 1, Size: 256, Causal: true, Window: 170, Cap: 3},
		{Batch: 2, Queries: 390, Keys: 390, Heads: 2, KVHeads: 2, Size: 128, Causal: true},
		{Batch: 2, Queries: 300, Keys: 330, Heads: 2, KVHeads: 1, Size: 64, HasBias: true, HasDropout: true},
		{Batch: 1, Queries: 300, Keys: 300, Heads: 1, KVHeads: 1, Size: 192, HasSpans: true, HasDropout: true},
		{Batch: 1, Queries: 300, Keys: 300, Heads: 1, KVHeads: 1, Size: 512, Causal: true, Examples: 2},
	} {
		k.DType = ir.BFloat16
		AttentionCase(t, d, rng, k)
	}
}

// PaddedAttention checks a bias that is one row for each example, as a padding mask is.
func PaddedAttention(t *testing.T, d device.Device) {
	rng := rand.New(rand.NewPCG(8, 9))
	for _, k := range []plan.Attention{
		{Queries: 150, Keys: 330, Size: 64, DType: ir.BFloat16, HasDropout: true},
		{Queries: 200, Keys: 200, Size: 24, DType: ir.Float32, Causal: true, HasSpans: true, HasDropout: true},
		{Queries: 70, Keys: 200, Size: 192, DType: ir.BFloat16},
	} {
		k.Batch, k.Heads, k.KVHeads, k.HasBias, k.Bias = paddings, 2, 1, true, [4]int{k.Keys, 0, 0, 1}
		AttentionCase(t, d, rng, k)
	}
}

// LearnedBias checks the gradient of a bias, and attention of one tile, in the dtypes for which the device has the former.
func LearnedBias(t *testing.T, d device.Device) {
	rng := rand.New(rand.NewPCG(10, 11))
	for _, k := range []plan.Attention{
		{Batch: 2, Queries: 49, Keys: 49, Heads: 3, KVHeads: 3, Size: 32},
		{Batch: 1, Queries: 300, Keys: 328, Heads: 2, KVHeads: 1, Size: 64, Causal: true, HasDropout: true, Bias: [4]int{0, 300 * 328, 328, 1}},
		{Batch: paddings, Queries: 64, Keys: 40, Heads: 1, KVHeads: 1, Size: 64, Causal: true, HasDropout: true, Bias: [4]int{40, 0, 0, 1}},
		{Batch: 1, Queries: 150, Keys: 150, Heads: 2, KVHeads: 2, Size: 24, Causal: true, Examples: 3, Window: 70},
		{Batch: paddings, Queries: 70, Keys: 200, Heads: 1, KVHeads: 1, Size: 16, Bias: [4]int{200, 0, 0, 1}},
		{Batch: 2, Queries: 90, Keys: 131, Heads: 1, KVHeads: 1, Size: 160, HasSpans: true},
		{Batch: 2, Queries: 7, Keys: 64, Heads: 2, KVHeads: 2, Size: 100},
	} {
		k.HasBias, k.BiasGrad, k.DType = true, true, ir.BFloat16
		heads := &ir.Type{DType: k.DType, Shape: ir.Dims(1, 1, 1, k.Size)}
		if k.Size == 24 || !d.Target().HasKernel(ir.AttentionGrad, &ir.Attrs{Flags: ir.BiasGrad}, []*ir.Type{heads, heads, heads}) {
			k.DType = ir.Float32
		}
		AttentionCase(t, d, rng, k)
	}
}

const paddings = 6

// paddingAt is the bias of a key in each kind of padded example.
func paddingAt(kind, key, keys int) float64 {
	hidden := math.Inf(-1)
	isPadding := [paddings]bool{false, key > keys/2, key < keys/3, true, key > 0, key == keys/2 || key > keys-9}
	if kind == paddings-1 && key <= keys-9 {
		hidden = -1e30
	}
	if isPadding[kind] {
		return hidden
	}
	return 0
}

// AttentionDropout is Attention with dropout, for a device that draws it as plan.AttnSeeds says.
func AttentionDropout(t *testing.T, d device.Device) { attentionCases(t, d, true, 20) }

func attentionCases(t *testing.T, d device.Device, dropout bool, randomCases int) {
	rng := rand.New(rand.NewPCG(3, uint64(randomCases)))
	for _, k := range []plan.Attention{
		{Batch: 2, Queries: 16, Keys: 16, Heads: 1, KVHeads: 1, Size: 16, Causal: true},
		{Batch: 1, Queries: 128, Keys: 128, Heads: 2, KVHeads: 2, Size: 64, Causal: true},
		{Batch: 1, Queries: 203, Keys: 203, Heads: 3, KVHeads: 1, Size: 24, Causal: true, HasSpans: true},
		{Batch: 2, Queries: 1, Keys: 300, Heads: 4, KVHeads: 2, Size: 64, HasSpans: true},
		{Batch: 1, Queries: 20, Keys: 700, Heads: 1, KVHeads: 1, Size: 128, Causal: true},
		{Batch: 1, Queries: 150, Keys: 37, Heads: 2, KVHeads: 1, Size: 80, Causal: true, HasBias: true},
		{Batch: 1, Queries: 333, Keys: 333, Heads: 4, KVHeads: 2, Size: 32, Causal: true, Examples: 6},
		{Batch: 1, Queries: 260, Keys: 260, Heads: 2, KVHeads: 1, Size: 16, Causal: true, Examples: 3, Window: 70},
		{Batch: 1, Queries: 70, Keys: 70, Heads: 2, KVHeads: 1, Size: 256, Examples: 2},
	} {
		for _, k.DType = range []ir.DType{ir.Float32, ir.BFloat16} {
			k.HasDropout = dropout
			AttentionCase(t, d, rng, k)
		}
	}
	length := func() int { return 1 + rng.IntN(oneOf(rng, 4, 20, 70, 150)) }
	for range randomCases {
		k := plan.Attention{
			Batch: oneOf(rng, 1, 1, 2), Queries: length(), KVHeads: oneOf(rng, 1, 2),
			Size: oneOf(rng, 8, 16, 32, 64, 1+rng.IntN(20), 1+rng.IntN(90)), DType: oneOf(rng, ir.Float32, ir.BFloat16),
			Causal: rng.IntN(2) == 0, HasSpans: rng.IntN(2) == 0, HasBias: rng.IntN(3) == 0, HasDropout: dropout,
		}
		k.Keys, k.Heads = oneOf(rng, k.Queries, length(), length()), k.KVHeads*oneOf(rng, 1, 1, 2, 3)
		if k.Causal && rng.IntN(3) == 0 {
			k.Window = length()
		}
		if rng.IntN(5) == 0 {
			k.Batch, k.Keys, k.HasSpans, k.Examples = 1, k.Queries, false, 1+rng.IntN(9)
		}
		AttentionCase(t, d, rng, k)
	}
}

// AttentionCase checks one attention in both directions, as a subtest. It draws the scale, the strides, the examples and the values.
func AttentionCase(t *testing.T, d device.Device, parent *rand.Rand, k plan.Attention) {
	attentionWithin(t, d, parent, k, k)
}

// attentionWithin is AttentionCase with strides that would suit a larger kernel.
func attentionWithin(t *testing.T, d device.Device, parent *rand.Rand, k, larger plan.Attention) {
	rng := rand.New(rand.NewPCG(parent.Uint64(), 0))
	t.Run(fmt.Sprintf("%dx%dx%dx%d_%v", k.Heads, k.Queries, k.Keys, k.Size, k.DType), func(t *testing.T) {
		defer logKernelOnFailure(t, &k)
		k.Scale = float32(oneOf(rng, 1.0, 1, 4, -1) / math.Sqrt(float64(k.Size)))
		args, ref := attentionInputs(rng, &k, larger.Queries-k.Queries)
		ref.compute()
		precision := 0x1p-17
		if k.DType == ir.BFloat16 {
			precision = 0x1p-8
		}
		expect := func(arg int, want noisySums) {
			t.Helper()
			args[arg].expect(t, want.sums, func(i int) float64 {
				return precision*(math.Abs(want.sums[i])+3*math.Sqrt(want.squares[i])) + 1e-30
			})
		}
		forward := k
		forward.BiasGrad = false
		forward.DOut, forward.DQ, forward.DK, forward.DV = plan.Heads{}, plan.Heads{}, plan.Heads{}, plan.Heads{}
		args[plan.AttnOut].written, args[plan.AttnStats].written = true, true
		given := args[:plan.AttnDOut]
		if k.HasSinks {
			given = slices.Concat(given, make([]*stridedOperand, plan.AttnSinks-plan.AttnDOut), args[plan.AttnSinks:])
		}
		runOnOperands(t, d, &forward, given...)
		expect(plan.AttnOut, ref.out)
		args[plan.AttnStats].expect(t, ref.stats, func(i int) float64 { return 1e-5 * (1 + math.Abs(ref.stats[i])) })

		k.Backward, args[plan.AttnOut].written, args[plan.AttnStats].written = true, false, false
		args[plan.AttnDQ].written, args[plan.AttnDK].written, args[plan.AttnDV].written = true, true, true
		if k.BiasGrad {
			dBias := newStridedOperand(rng, "DBias", k.DType, []int{len(ref.bias)}, []int{1})
			dBias.written = true
			args = append(append(args, make([]*stridedOperand, plan.AttnDBias-len(args))...), dBias)
		}
		runOnOperands(t, d, &k, args...)
		if k.BiasGrad {
			expect(plan.AttnDBias, ref.dBias)
		}
		expect(plan.AttnDQ, ref.dQ)
		expect(plan.AttnDK, ref.dK)
		expect(plan.AttnDV, ref.dV)
	})
}

// attentionInputs sets the kernel's strides, and returns its arguments and their values. The strides leave room for
// some spare positions.
func attentionInputs(rng *rand.Rand, k *plan.Attention, spare int) ([]*stridedOperand, *attentionReference) {
	args, ref := make([]*stridedOperand, plan.AttnDV+1), &attentionReference{Attention: k}
	heads := func(arg int, name string, h *plan.Heads, positions, heads int) *stridedOperand {
		size, room := k.SizeOf(arg)+oneOf(rng, 0, 0, 0, 8, 3), positions+spare
		if k.Queries >= 300 && k.Size%64 == 0 {
			size -= size % 8 // as a model has them
		}
		if rng.IntN(3) == 0 {
			*h = plan.Heads{Batch: heads * room * size, Position: size, Head: room * size}
		} else {
			row := heads * size * oneOf(rng, 1, 3) // alone, or in one projection with the others
			*h = plan.Heads{Batch: room * row, Position: row, Head: size}
		}
		args[arg] = newStridedOperand(rng, name, k.DType, []int{k.Batch, positions, heads, k.SizeOf(arg)}, []int{h.Batch, h.Position, h.Head, 1})
		return args[arg]
	}
	flat := func(arg int, name string, dtype ir.DType, count int) *stridedOperand {
		args[arg] = newStridedOperand(rng, name, dtype, []int{count}, []int{1})
		return args[arg]
	}
	ref.q = heads(plan.AttnQ, "Q", &k.Q, k.Queries, k.Heads).fill(rng.NormFloat64)
	ref.k = heads(plan.AttnK, "K", &k.K, k.Keys, k.KVHeads).fill(rng.NormFloat64)
	ref.v = heads(plan.AttnV, "V", &k.V, k.Keys, k.KVHeads).fill(rng.NormFloat64)
	ref.dOut = heads(plan.AttnDOut, "DOut", &k.DOut, k.Queries, k.Heads).fill(rng.NormFloat64)
	heads(plan.AttnOut, "Out", &k.Out, k.Queries, k.Heads)
	heads(plan.AttnDQ, "DQ", &k.DQ, k.Queries, k.Heads)
	heads(plan.AttnDK, "DK", &k.DK, k.Keys, k.KVHeads)
	heads(plan.AttnDV, "DV", &k.DV, k.Keys, k.KVHeads)
	flat(plan.AttnStats, "Stats", ir.Float32, k.Batch*k.Heads*k.Queries)
	if k.HasSinks {
		args = append(args, nil)
		ref.sinks = flat(plan.AttnSinks, "Sinks", ir.Float32, k.Heads).fill(func() float64 { return oneOf(rng, 1.0, 1, 5) * rng.NormFloat64() })
	}
	if k.HasSpans {
		ref.spans = flat(plan.AttnSpans, "Spans", ir.Int32, k.Batch*k.Queries*2).fill(drawSpans(rng, k))
	}
	if k.Examples > 0 {
		ref.spans = flat(plan.AttnSpans, "Offsets", ir.Int32, k.Examples+1).fill(drawOffsets(rng, k))
	}
	if k.Bias == [4]int{k.Keys, 0, 0, 1} {
		args[plan.AttnBias] = newStridedOperand(rng, "Bias", ir.Float32, []int{k.Batch, k.Heads, k.Queries, k.Keys}, k.Bias[:])
		at := -1
		ref.bias = args[plan.AttnBias].fill(func() float64 {
			at++
			return paddingAt(at/(k.Heads*k.Queries*k.Keys)%paddings, at%k.Keys, k.Keys)
		})
	} else if k.HasBias {
		sizes, stride, isGiven := []int{k.Batch, k.Heads, k.Queries, k.Keys}, 1, k.Bias != [4]int{}
		for _, axis := range oneOf(rng, []int{3, 2, 1, 0}, []int{3, 2, 1, 0}, []int{2, 3, 0, 1}) {
			if rng.IntN(3) > 0 && !isGiven {
				k.Bias[axis], stride = stride, stride*sizes[axis]
			}
		}
		args[plan.AttnBias] = newStridedOperand(rng, "Bias", ir.Float32, sizes, k.Bias[:])
		// A finite mask that hides all of a query's keys makes it see them evenly.
		hidden, mask := oneOf(rng, 0, 0.2, 0.9, 0.99), oneOf(rng, math.Inf(-1), -1e30, -math.MaxFloat32)
		ref.bias = args[plan.AttnBias].fill(func() float64 {
			if rng.Float64() < hidden {
				return mask
			}
			return 2 * rng.NormFloat64()
		})
	}
	if k.HasDropout {
		ref.seeds = flat(plan.AttnSeeds, "Seeds", ir.Int32, k.Batch*k.Queries*k.Heads*2).
			fill(func() float64 { return float64(int32(rng.Uint32())) })
		ref.rate = flat(plan.AttnRate, "Rate", ir.Float32, 1).fill(func() float64 { return oneOf(rng, 0, 0.1, 0.1, 0.5, 0.9) })[0]
	}
	return args, ref
}

// drawOffsets yields the offsets of examples of which some are empty.
func drawOffsets(rng *rand.Rand, k *plan.Attention) func() float64 {
	offsets := []int{0, k.Queries}
	for range k.Examples - 1 {
		offsets = append(offsets, oneOf(rng, rng.IntN(k.Queries), rng.IntN(k.Queries), rng.IntN(k.Queries), oneOf(rng, offsets...)))
	}
	slices.Sort(offsets)
	return func() float64 {
		next := offsets[0]
		offsets = offsets[1:]
		return float64(next)
	}
}

// drawSpans yields each query's first key and then its end: packed documents, a sliding window, or anything at all.
func drawSpans(rng *rand.Rand, k *plan.Attention) func() float64 {
	style, window := rng.IntN(3), 1+rng.IntN(k.Keys)
	var calls, first, end int
	return func() float64 {
		calls++
		if calls%2 == 0 {
			return float64(end)
		}
		switch query := calls / 2 % k.Queries; style {
		case 0:
			if key := query + k.Keys - k.Queries; query == 0 || key >= end {
				first, end = key, key+1+rng.IntN(window)
			}
		case 1:
			end = query + k.Keys - k.Queries + 1
			first = end - window
		default:
			first = oneOf(rng, rng.IntN(k.Keys), rng.IntN(k.Keys), -3, math.MinInt32, k.Keys+2)
			end = oneOf(rng, rng.IntN(k.Keys+1), k.Keys, -1, math.MaxInt32)
		}
		return float64(first)
	}
}
