package emit

import (
	_ "embed"
	"math"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

var (
	//go:embed kernels/halo.cu
	haloSource string
	//go:embed kernels/halo_images.cu
	haloImagesSource string
	//go:embed kernels/halo_weights.cu
	haloWeightsSource string
)

const (
	haloRoom       = 225 << 10 // of shared memory, once it is aligned
	haloPixel      = 128       // the bytes of 64 channels
	haloProcessors = 132
)

// Halo is a convolution by 3x3 filters on sm_90, in tiles that are fetched once for all nine taps. cuDNN fetches them for each tap, which
// slows it where a pixel is in few terms: in the gradient of a weight, and in an image of few channels.
type Halo struct {
	*plan.Conv
	own, other haloImage // the one that is cut into tiles, and the one that is read with their borders
	top, left  int
	rows, cols int // of a tile
	// Parts is the number of float32 terms in which it leaves a weight's gradient, for SumFilters.
	Parts int
	// These are the shares of the tensor cores' time that go to real pixels, and to real channels.
	PixelShare, ChannelShare float64
}

type haloImage struct{ height, width, channels int }

// HaloOf returns nil if the kernels cannot run a convolution. Its three tensors must start at multiples of 16 bytes.
func HaloOf(k *plan.Conv) *Halo {
	h, w := k.Slides[0], k.Slides[1]
	suits := func(s ir.Slide) bool { return s.Taps == 3 && s.Stride == 1 && s.Dilation == 1 }
	if !suits(h) || !suits(w) || k.Groups > 1 || k.In != ir.BFloat16 || (k.Inputs|k.Outputs)%8 != 0 ||
		k.Batch*max(h.In, h.Out)*max(w.In, w.Out) >= 1<<30 || max(w.In, w.Out) >= 1<<16 {
		return nil
	}
	c := &Halo{Conv: k, own: haloImage{h.Out, w.Out, k.Outputs}, other: haloImage{h.In, w.In, k.Inputs}, top: h.Before, left: w.Before}
	if k.Op == ir.ConvTransposed {
		c.own, c.other, c.top, c.left = c.other, c.own, 2-c.top, 2-c.left
	}
	switch {
	case k.Op == ir.ConvWeightGrad:
		c.tileWeights()
	case k.Out == ir.BFloat16 && c.own.channels <= 256 && c.other.channels <= 128:
		c.tileImages()
	default:
		return nil
	}
	return c
}

// tiles counts those of one image.
func (c *Halo) tiles() int { return ceilDiv(c.own.height, c.rows) * ceilDiv(c.own.width, c.cols) }

// run is the pixels from a tile's first to its last, which are the columns of a product.
func (c *Halo) run() int { return ceilDiv(c.rows*(c.cols+2)-2, 8) * 8 }

func (c *Halo) filterBytes() int {
	if c.Op == ir.ConvWeightGrad {
		return 0
	}
	return ceilDiv(c.other.channels, 64) * 9 * 64 * haloPixel
}

func (c *Halo) stageBytes() int {
	pixels := c.run() + 2*(c.cols+2) + 2
	if c.Op == ir.ConvWeightGrad {
		pixels = c.rows*c.cols + (c.rows+2)*(c.cols+2)
	}
	return ceilDiv(pixels, 8) * 8 * haloPixel
}

func (c *Halo) stages() int { return min((haloRoom-c.filterBytes())/c.stageBytes(), 8) }

func (c *Halo) tileImages() {
	best, least := *c, math.MaxInt
	for c.cols = 6; c.cols <= 254; c.cols++ {
		for c.rows = 1; c.run() <= 256 && c.stages() >= 2; c.rows++ {
			// Short products wait for shared memory, and the borders cost a little too.
			if cost := c.tiles() * (16*max(c.run(), 160) + 128 + c.stageBytes()/haloPixel); cost < least {
				best, least = *c, cost
			}
		}
	}
	*c = best
	c.PixelShare = share(c.own.height*c.own.width, c.tiles()*max(c.run(), 160))
	c.ChannelShare = share(c.Inputs*c.Outputs, ceilDiv(c.own.channels, 64)*64*ceilDiv(c.other.channels, 16)*16)
}

func (c *Halo) pairs() int { return ceilDiv(c.Inputs, 64) * ceilDiv(c.Outputs, 64) }

func (c *Halo) tileWeights() {
	c.Parts = max(haloProcessors/c.pairs(), 1)
	best, least := *c, math.MaxInt
	for _, c.cols = range []int{16, 8} {
		for products := 4; products <= 16; products++ {
			c.rows = products * 16 / c.cols
			if cost := c.tiles() * (48*products + c.stageBytes()/haloPixel/4 + 16); cost < least && c.stages() >= 3 {
				best, least = *c, cost
			}
		}
	}
	*c = best
	jobs := c.pairs() * c.Parts
	c.PixelShare = share(c.own.height*c.own.width, c.tiles()*c.rows*c.cols) * share(jobs, ceilDiv(jobs, haloProcessors)*haloProcessors) *
		share(c.Batch*c.tiles(), ceilDiv(c.Batch*c.tiles(), c.Parts)*c.Parts)
	c.ChannelShare = share(c.Inputs*c.Outputs, c.pairs()*64*64)
}

func share(part, whole int) float64 { return float64(part) / float64(whole) }

// Launch takes the convolution's operands, with the weight as it lies, and its result or the parts of that.
func (c *Halo) Launch() Launch {
	box := func(arg int, of haloImage, rows, cols int) Map {
		return Map{Arg: arg, Array: Array{
			ElementBytes: 2, Sizes: [3]int{of.channels, of.width, of.height}, Box: [3]int{64, cols, rows}, Outer: c.Batch,
			Strides: [2]int{2 * of.channels, 2 * of.channels * of.width}, OuterStride: 2 * of.channels * of.width * of.height,
		}}
	}
	var t text
	maps, warps, width, source := []Map{box(0, c.other, c.rows+2, c.cols+2)}, 8, c.run(), haloImagesSource
	if c.Op == ir.ConvWeightGrad {
		maps, warps, width, source = append(maps, box(1, c.own, c.rows, c.cols)), 12, 192, haloWeightsSource
		t.line("constexpr int INPUTS = %d, OUTPUTS = %d, PARTS = %d;", c.Inputs, c.Outputs, c.Parts)
	} else {
		t.line("constexpr int HEIGHT = %d, WIDTH = %d, CHANNELS = %d, DEPTH = %d, N = %d;", c.own.height, c.own.width, c.own.channels, c.other.channels, width)
		t.line("constexpr bool TRANSPOSED = %t;", c.Op == ir.ConvTransposed)
	}
	t.line("constexpr int ROWS = %d, COLS = %d, DOWN = %d, ACROSS = %d;", c.rows, c.cols, ceilDiv(c.own.height, c.rows), ceilDiv(c.own.width, c.cols))
	t.line("constexpr int TOP = %d, LEFT = %d, STAGES = %d, STAGE = %d, WARPS = %d;", c.top, c.left, c.stages(), c.stageBytes(), warps)
	t.WriteString(hopperWith(ir.BFloat16, width) + haloSource + source)
	threads := 32 * (warps + 1)
	t.line("KERNEL(%d, 1) %s(const __grid_constant__ Problem p) { convolve(p); }", threads, entry)
	function := newFunction("halo", t.String(), 1024+c.filterBytes()+c.stages()*c.stageBytes(), 4)
	launch := Launch{Function: function, Threads: threads, Maps: maps, Persistent: 1, TakesTurn: true}
	return followCount(launch, c.Batch, c.Varies != plan.Fixed, func(batch int) int {
		if c.Op == ir.ConvWeightGrad {
			return c.pairs() * c.Parts
		}
		return batch * c.tiles() * ceilDiv(c.own.channels, 64)
	})
}
