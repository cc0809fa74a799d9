package emit

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A thread keeps a filter and a tile of results in registers, which bounds both.
const mostDepthwiseTaps, mostTileResults, mostTileTerms = 81, 56, 1400

// IsDepthwise reports whether each channel has one small filter of its own. Tensor cores are then of no use.
func IsDepthwise(k *plan.Conv) bool {
	return k.Groups > 1 && k.Inputs == k.Groups && k.Outputs == k.Groups && k.Taps() <= mostDepthwiseTaps &&
		k.Slides[0].Stride*k.Slides[1].Stride <= 16 && max(k.Slides[0].In*k.Slides[1].In, k.Slides[0].Out*k.Slides[1].Out)*k.Groups < 1<<30
}

// sweep is a tile along one axis. The tile is of outputs or, in a transposed convolution, of inputs. It meets a window of the
// other image, which moves by step from tile to tile.
type sweep struct {
	size, count   int // of a tile, and of the tiles
	length, other int // of the two images
	step          int
	meetings      map[int][][2]int // by place in the window: the places in the tile, and the taps
}

func newSweep(s ir.Slide, transposed bool, most int) sweep {
	w, unit := sweep{length: s.Out, other: s.In, meetings: map[int][][2]int{}}, 1
	if transposed {
		w.length, w.other, unit = s.In, s.Out, s.Stride
	}
	w.count = ceilDiv(w.length, max(most/unit, 1)*unit)
	w.size = ceilDiv(ceilDiv(w.length, w.count), unit) * unit
	w.step = w.size * s.Stride / (unit * unit)
	for own := range w.size {
		for tap := range s.Taps {
			place := own*s.Stride - s.Before + tap*s.Dilation
			if transposed {
				place = own + s.Before - tap*s.Dilation
				if place%s.Stride != 0 {
					continue
				}
				place /= s.Stride
			}
			w.meetings[place] = append(w.meetings[place], [2]int{own, tap})
		}
	}
	return w
}

// inside is C for whether a place after the start of any tile, or of its window, is within an image.
func (w sweep) inside(start string, place, step, length int) string {
	switch last := place + (w.count-1)*step; {
	case place >= 0 && last < length:
		return "true"
	case place >= length || last < 0:
		return "false"
	}
	return fmt.Sprintf("(unsigned)(%s * %d + %d) < %d", start, step, place, length)
}

// depthwise writes a kernel in which neighbouring threads take neighbouring channels. Each reads a pixel of its window
// once, and uses it for all the terms that it is in.
type depthwise struct {
	*plan.Conv
	rows, cols sweep
}

func newDepthwise(k *plan.Conv) depthwise {
	d, transposed := depthwise{Conv: k}, k.Op == ir.ConvTransposed
	results, least := min(mostTileResults, mostTileTerms/k.Taps()), math.MaxInt
	for wide := 1; wide <= results; wide++ {
		rows, cols := newSweep(k.Slides[0], transposed, results/wide), newSweep(k.Slides[1], transposed, wide)
		// A load takes about as long as three terms.
		each := (rows.size*cols.size+3)*k.Taps() + 3*len(rows.meetings)*len(cols.meetings)
		if cost := each * rows.count * cols.count; cost < least {
			d.rows, d.cols, least = rows, cols, cost
		}
	}
	return d
}

// workers is how many threads share the tiles of a channel, for its weight's gradient.
func (d depthwise) workers() int {
	const threads = 48 << 10 // fewer than a large card holds at once
	tiles := d.Batch * d.rows.count * d.cols.count
	return ceilDiv(tiles, ceilDiv(tiles, max(threads/d.Groups, 1)))
}

// guardedLoads take no branch, of which a tile would have hundreds for the compiler to undo.
const guardedLoads = `INLINE float get_if(bool present, const float* p) {
  float x = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }" : "+f"(x) : "l"(p), "r"((int)present));
  return x;
}
INLINE float get_if(bool present, const bf16* p) {
  unsigned x = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }" : "+r"(x) : "l"(p), "r"((int)present));
  return __uint_as_float(x << 16);
}
`

func (d depthwise) launch(t *text) Launch {
	const threads = 128
	isGrad, each := d.Op == ir.ConvWeightGrad, d.rows.count*d.cols.count
	t.WriteString(guardedLoads)
	t.line("KERNEL(%d, 3) %s(const T* first, const T* second, R* result, i64 batch) {", threads, entry)
	t.line("constexpr int C = %d, TAPS = %d;", d.Groups, d.Taps())
	t.line("take_turn();")
	t.line("const u64 id = (u64)blockIdx.x * %d + threadIdx.x, worker = id / C;", threads)
	t.line("const int channel = id %% C;")
	t.line("float filter[TAPS] = {};")
	if isGrad {
		t.line("if (worker >= %d) return;", d.workers())
		t.line(`_Pragma("unroll 1") for (u64 tile = worker; tile < batch * %d; tile += %d) {`, each, d.workers())
	} else {
		t.line("if (const u64 tile = worker; tile < batch * %d) {", each)
		t.line("UNROLL(tap, TAPS) filter[tap] = get(second + tap * C + channel);")
	}
	d.tile(t, isGrad)
	t.line("}")
	if isGrad {
		t.line("UNROLL(tap, TAPS) result[(worker * TAPS + tap) * C + channel] = filter[tap];")
	}
	t.line("}")
	launch := Launch{Function: newFunction("depthwise", t.String(), 0, 2+d.rows.size*d.cols.size*d.Taps()/200), Threads: threads, TakesTurn: true}
	return followCount(launch, d.Batch, d.Varies != plan.Fixed, func(batch int) int {
		if isGrad {
			return ceilDiv(d.workers()*d.Groups, threads)
		}
		return ceilDiv(batch*each*d.Groups, threads)
	})
}

func (d depthwise) tile(t *text, isGrad bool) {
	h, w := d.rows, d.cols
	t.line("const i64 image = tile / %d;", h.count*w.count)
	t.line("const int row = tile / %d %% %d, col = tile %% %[1]d;", w.count, h.count)
	t.line("const T* window = first + ((image * %d + row * %d) * %d + col * %d) * C + channel;", h.other, h.step, w.other, w.step)
	own := "result"
	if isGrad {
		own = "second"
	}
	t.line("auto* own = %s + ((image * %d + row * %d) * %d + col * %d) * C + channel;", own, h.length, h.size, w.length, w.size)
	t.line("float x, y[%d][%d] = {};", h.size, w.size)
	exists := func(i, j int) string {
		return h.inside("row", i, h.size, h.length) + " & " + w.inside("col", j, w.size, w.length)
	}
	eachResult := func(format string) {
		for n := range h.size * w.size {
			i, j := n/w.size, n%w.size
			t.line(format, exists(i, j), i, j, (i*w.length+j)*d.Groups)
		}
	}
	if isGrad {
		eachResult("y[%[2]d][%[3]d] = get_if(%[1]s, own + %[4]d);")
	}
	for _, i := range slices.Sorted(maps.Keys(h.meetings)) {
		for _, j := range slices.Sorted(maps.Keys(w.meetings)) {
			t.line("x = get_if(%s & %s, window + %dll);", h.inside("row", i, h.step, h.other), w.inside("col", j, w.step, w.other), (i*w.other+j)*d.Groups)
			for _, down := range h.meetings[i] {
				for _, along := range w.meetings[j] {
					tap, y := down[1]*d.Slides[1].Taps+along[1], fmt.Sprintf("y[%d][%d]", down[0], along[0])
					if isGrad { // a result past the end must not meet an input that is not finite
						t.line("filter[%d] += (%s ? x : 0) * %s;", tap, exists(down[0], along[0]), y)
					} else {
						t.line("%s += x * filter[%d];", y, tap)
					}
				}
			}
		}
	}
	if !isGrad {
		eachResult("if (%[1]s) put(own + %[4]d, y[%[2]d][%[3]d]);")
	}
}
