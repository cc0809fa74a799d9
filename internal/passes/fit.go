package passes

import (
	"cmp"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// fitter searches for the fastest plan whose arena fits the room.
type fitter struct {
	opts   Options
	shared stage      // the graph before any choice
	logits *ir.Node   // the largest product that might be chunked, or nil
	plain  *candidate // the plan that trades nothing
}

const mostChunks = 64

// To replace the best plan so far, another must take at most this share of its time. Other chunks round differently, so
// they must gain more.
const (
	worthAPlan      = 0.995
	worthRechunking = 0.98
)

func (f *fitter) fits(c *candidate) bool {
	return c != nil && (f.opts.Room == 0 || c.Plan.ArenaBytes <= f.opts.Room)
}

// search returns the best plan, or a *RoomError.
func (f *fitter) search() (*candidate, error) {
	if products := logitProducts(f.shared.graph); len(products) > 0 {
		f.logits = largestOf(products)
	}
	f.plain = f.build(choice{})
	if f.opts.Stress > 0 {
		return f.stressed(), nil
	}
	usual := f.usual()
	if f.opts.Offloads && len(usual.Plan.Steps) > 0 {
		return f.offloading(usual)
	}
	if f.fits(usual) { // an empty plan always does
		return f.leaner(usual), nil
	}
	best, variants := f.dropToFit(usual), f.variants(usual.choice)
	var frugal *candidate
	for _, ch := range variants {
		toBeat := math.Inf(1)
		if best != nil {
			toBeat = best.seconds * worthAPlan
			if ch.chunks != best.choice.chunks {
				toBeat = best.seconds * worthRechunking
			}
		}
		// A plan takes time to make, so first see what the most that the choice could free would be worth.
		frugal = nil
		if f.timeAtBest(usual, f.mostFreed(usual, ch)) >= toBeat {
			continue
		}
		frugal = f.build(ch)
		if frugal != nil && f.timeAtBest(frugal, 0) < toBeat {
			if c := f.dropToFit(frugal); c != nil && c.seconds < toBeat {
				best = c
			}
		}
	}
	if best != nil {
		return best, nil
	}
	if frugal == nil && len(variants) > 0 {
		frugal = f.build(variants[len(variants)-1])
	}
	return f.lastResort(usual, cmp.Or(frugal, usual))
}

// mostFreed bounds the bytes that a choice saves over the usual plan.
func (f *fitter) mostFreed(usual *candidate, ch choice) int64 {
	var logits, gather int64
	if product := f.logits; ch.chunks != usual.choice.chunks {
		of := &product.Out[0].Of
		for _, b := range f.plain.Buffers {
			if len(b.Values) > 0 && b.Values[0].Of.Elements() > of.Elements()/2 && b.Values[0].Of.Dim(-1) > of.Dim(-1)/2 &&
				b.Values[0].Of.Dim(-1) <= of.Dim(-1) {
				logits += b.Bytes / int64(max(usual.choice.chunksMade, 1))
			}
		}
	}
	for _, n := range f.shared.graph.Nodes {
		if ch.lateGathers && isParameterGather(n) {
			var bytes int64
			for _, v := range n.Out {
				bytes += v.Of.Bytes()
			}
			gather = max(gather, bytes)
		}
	}
	return logits + gather*int64(f.opts.Prefetch)
}

// timeAtBest estimates a plan's time with the drops that it would need in more room. It is infinite if none would do.
func (f *fitter) timeAtBest(base *candidate, more int64) float64 {
	seconds, peak := base.seconds, slices.Max(base.Live())
	for _, d := range f.dropsOf(base) {
		if peak-more <= f.opts.Room {
			break
		}
		seconds, peak = seconds+d.seconds, d.peak
	}
	if peak-more > f.opts.Room {
		return math.Inf(1)
	}
	return seconds
}

// dropsOf ranks what a candidate could compute again, once.
func (f *fitter) dropsOf(base *candidate) []drop {
	if base.drops == nil {
		base.drops = rankDrops(base.kept.graph, base.Result, &f.opts, math.Inf(1))
	}
	return base.drops
}

// variants lists the choices, apart from what to drop, that follow the usual one. The last is the most frugal.
func (f *fitter) variants(usual choice) (choices []choice) {
	choices = []choice{usual}
	if product := f.logits; product != nil {
		logits, chunks := &product.Out[0].Of, max(usual.chunks, 1)
		for chunks < min(logits.Dim(0), mostChunks) && logits.Bytes()/int64(chunks) > f.plain.Plan.ArenaBytes/128 {
			chunks = min(4*chunks, logits.Dim(0), mostChunks)
			choices = append(choices, choice{chunks: chunks, repeatLogits: true, lean: usual.lean})
		}
	}
	if slices.ContainsFunc(f.shared.graph.Nodes, isParameterGather) {
		for _, ch := range slices.Clone(choices) {
			ch.lateGathers = true
			choices = append(choices, ch)
		}
	}
	return choices[1:]
}

// dropToFit recomputes as little as it finds to fit, or returns nil. The ranking's peaks are estimates that know nothing
// of gaps in the arena, so each real plan corrects the aim for the next.
func (f *fitter) dropToFit(base *candidate) (best *candidate) {
	if f.fits(base) {
		return base
	}
	drops := f.dropsOf(base)
	// Of the numbers of drops, tooFew has failed and enough has fitted.
	tooFew, enough := 0, len(drops)+1
	bias := base.Plan.ArenaBytes - slices.Max(base.Live())
	const tries = 6
	for try := 0; try < tries && tooFew+1 < enough; try++ {
		count := 1 + slices.IndexFunc(drops, func(d drop) bool { return d.peak+bias <= f.opts.Room })
		if count == 0 && try == 0 && drops[len(drops)-1].peak <= f.opts.Room {
			count = len(drops)
		}
		if count == 0 || count >= enough {
			break
		}
		count = max(count, tooFew+1)
		c := f.dropping(base, drops[:count])
		if c == nil {
			break
		}
		bias = c.Plan.ArenaBytes - drops[count-1].peak
		if f.fits(c) {
			best, enough = c, count
		} else {
			tooFew, bias = count, bias+int64(try*try)*(c.Plan.ArenaBytes-f.opts.Room)/2
		}
	}
	return best
}

// lastResort tries a few plans that do not depend on the room. So the size that its error names is sure to fit.
func (f *fitter) lastResort(usual, frugal *candidate) (*candidate, error) {
	const largeGraph = 10_000 // nodes, past which each plan takes a noticeable time
	least, isLarge := usual, len(usual.Graph.Nodes) > largeGraph
	for _, base := range slices.Compact([]*candidate{usual, frugal}) {
		counts := []int{0}
		if all := len(f.dropsOf(base)); !isLarge {
			counts = slices.Compact([]int{0, all * 7 / 8, all})
		} else if base == frugal {
			counts = append(counts, all)
		}
		for _, count := range counts {
			c := f.dropping(base, f.dropsOf(base)[:count])
			if f.fits(c) {
				return c, nil
			} else if c != nil && c.Plan.ArenaBytes < least.Plan.ArenaBytes {
				least = c
			}
		}
	}
	if f.opts.Overdraws {
		return least, nil
	}
	return nil, &RoomError{least.Plan.ArenaBytes, *f.opts.effort}
}
