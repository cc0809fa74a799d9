package emit

import (
	_ "embed"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

var (
	//go:embed kernels/conv.cu
	convSource string
	//go:embed kernels/filters.cu
	filtersSource string
	//go:embed kernels/turn_filters.cu
	turnFiltersSource string
)

const convTile, convDepth = 64, 32

// Convolves reports whether Conv has kernels for a dtype.
func Convolves(dtype ir.DType) bool { return dtype == ir.Float32 || dtype == ir.BFloat16 }

// FilterShape says how the kernels take a weight, and give its gradient: as [filters, tap, channels].
func FilterShape(k *plan.Conv) (filters, channels int) {
	if IsDepthwise(k) {
		return 1, k.Groups
	}
	return k.Outputs, k.Inputs / k.Groups
}

// ConvParts is the number of float32 terms in which Conv leaves a weight's gradient, for SumFilters.
func ConvParts(k *plan.Conv) int {
	const busyBlocks, fewestSteps = 512, 8
	switch {
	case k.Op != ir.ConvWeightGrad:
		return 1
	case IsDepthwise(k):
		return newDepthwise(k).workers()
	}
	return min(ceilDiv(busyBlocks, convTiles(k, k.Batch)), ceilDiv(k.Batch*k.Slides[0].Out*k.Slides[1].Out, fewestSteps*convDepth))
}

func convTiles(k *plan.Conv, batch int) int {
	h, w := k.Slides[0], k.Slides[1]
	rows, cols := batch*h.Out*w.Out, k.Outputs/k.Groups
	switch k.Op {
	case ir.ConvTransposed:
		rows, cols = batch*h.In*w.In, k.Inputs/k.Groups
	case ir.ConvWeightGrad:
		rows, cols = cols, k.Taps()*k.Inputs/k.Groups
	}
	return k.Groups * ceilDiv(rows, convTile) * ceilDiv(cols, convTile)
}

// Conv returns a launch that takes a convolution's operands and its result. See FilterShape and ConvParts for the weight.
func Conv(k *plan.Conv) Launch {
	var t text
	result := k.Out
	if k.Op == ir.ConvWeightGrad {
		result = ir.Float32
	}
	t.line("typedef %s T;", storedType(k.In))
	t.line("typedef %s R;", storedType(result))
	if IsDepthwise(k) {
		return newDepthwise(k).launch(&t)
	}
	t.line("enum { FORWARD, TRANSPOSED, WEIGHT };")
	t.line("struct Slide { int in, out, taps, stride, dilation, before; };")
	for axis, s := range k.Slides {
		t.line("constexpr Slide %c = {%d, %d, %d, %d, %d, %d};", "HW"[axis], s.In, s.Out, s.Taps, s.Stride, s.Dilation, s.Before)
	}
	op := map[ir.Op]string{ir.Conv: "FORWARD", ir.ConvTransposed: "TRANSPOSED", ir.ConvWeightGrad: "WEIGHT"}[k.Op]
	t.line("constexpr int OP = %s, GROUPS = %d, INPUTS = %d, OUTPUTS = %d, PARTS = %d;", op, k.Groups, k.Inputs/k.Groups, k.Outputs/k.Groups, ConvParts(k))
	t.WriteString(convSource)
	t.line("KERNEL(128, 2) %s(const T* first, const T* second, R* result, i64 batch) { convolve(first, second, result, batch); }", entry)
	parts := ConvParts(k)
	launch := Launch{Function: newFunction("conv", t.String(), 0, 4), Threads: 128}
	return followCount(launch, k.Batch, k.Varies != plan.Fixed, func(batch int) int { return convTiles(k, batch) * parts })
}

// TurnsWidely reports whether a weight is large and even enough for TurnFilters, and for SumFilters to be wide.
func TurnsWidely(k *plan.Conv) bool {
	filters, channels := FilterShape(k)
	return channels%4 == 0 && k.Taps() <= 16 && filters*k.Taps()*channels >= 1<<15
}

// TurnFilters returns a launch that takes a weight, and a place for it with its channels last. Both start at multiples of 16 bytes.
func TurnFilters(k *plan.Conv) Launch {
	t, elements := filterSizes(k, k.In, k.In, 1, 0, false)
	t.WriteString(turnFiltersSource)
	t.line("KERNEL(256, 1) %s(const T* weight, R* result) { take_turn(); turn_filters(weight, result); }", entry)
	return Launch{Function: newFunction("turn_filters", t.String(), 0, 1), Blocks: ceilDiv(elements/k.Taps()/4, 256), Threads: 256, TakesTurn: true}
}

func filterSizes(k *plan.Conv, from, to ir.DType, parts, apart int, byBits bool) (t *text, elements int) {
	filters, channels := FilterShape(k)
	t, elements = new(text), filters*k.Taps()*channels
	t.line("typedef %s T;", storedType(from))
	t.line("typedef %s R;", storedType(to))
	t.line("constexpr i64 ELEMENTS = %d, TAPS = %d, CHANNELS = %d, APART = %d;", elements, k.Taps(), channels, apart)
	t.line("constexpr int PARTS = %d;", parts)
	t.line("constexpr bool BY_BITS = %t;", byBits)
	return t, elements
}

// SumFilters returns a launch that takes the terms of a weight's gradient, which lie so many elements apart, and the result.
// With byBits, term i counts only if the batch has that bit. If aligned, the result starts at a multiple of 16 bytes.
func SumFilters(k *plan.Conv, dtype ir.DType, parts, apart int, byBits, aligned bool) Launch {
	t, threads := filterSizes(k, dtype, k.Out, parts, apart, byBits)
	if aligned && parts <= 8 && TurnsWidely(k) {
		threads /= 4 * k.Taps()
		t.WriteString(turnFiltersSource)
	} else {
		lanes := 1
		if parts > 16 {
			lanes = 16
		}
		threads *= lanes
		t.line("constexpr int LANES = %d;", lanes)
		t.WriteString(filtersSource)
	}
	t.line("KERNEL(256, 1) %s(const T* terms, R* result, u64 batch) { take_turn(); sum_filters(terms, result, batch); }", entry)
	launch := Launch{Function: newFunction("sum_filters", t.String(), 0, 1), Threads: 256, TakesTurn: true}
	return followCount(launch, k.Batch, k.Varies != plan.Fixed, func(int) int { return ceilDiv(threads, 256) })
}
