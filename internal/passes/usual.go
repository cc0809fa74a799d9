package passes

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Without a budget, memory is traded for only past these sizes, where it matters.
const (
	largestWholeLogits = 64 << 20
	leastLeanBytes     = 16 << 30 // of what the forward pass leaves at the peak
)

// usual is the plan when memory is not short. It makes only trades that cost next to no time.
func (f *fitter) usual() *candidate {
	past := cmp.Or(f.opts.LeanPast, leastLeanBytes)
	if slices.ContainsFunc(f.plain.Plan.Steps, isBetweenStages) { // the first stages hold most, and set the memory of all
		past /= 8
	}
	ch := choice{lean: savedAtPeak(f.plain.Result, func(*ir.Value) bool { return true }) > past}
	if chunks := f.usualChunks(ch.lean); chunks > 1 {
		// A loss whose gradient needs all rows' losses first, as one over pairs of sequences does, has them made twice.
		ch.chunks, ch.repeatLogits = chunks, findLogits(f.shared.graph, f.logits) == nil
		if ch.repeatLogits && !f.chunksOnceRepeated() {
			ch.chunks, ch.repeatLogits = 0, false
		}
	}
	if !ch.lean && ch.chunks <= 1 {
		return f.plain
	}
	opts, arena := f.opts, f.plain.Plan.ArenaBytes
	opts.choice = ch
	begun := f.shared.through(firstChosen, "shed", &opts)
	if ch.chunks <= 1 && !f.shedsAtPeak(begun.graph) { // as where blocks are recomputed anyway
		return f.plain
	}
	if c := f.finish(begun.through("shed", firstDropping, &opts), &opts); c != nil && c.Plan.ArenaBytes < arena-arena/50 {
		return c
	}
	return f.plain
}

// chunksOnceRepeated reports whether logits that are made twice can be cut at all. Those that are reduced down their columns cannot.
func (f *fitter) chunksOnceRepeated() bool {
	g := repeatLogits(splitSlicedLogits(f.shared.graph))
	return slices.ContainsFunc(logitProducts(g), func(n *ir.Node) bool { return n.Origin == f.logits.Origin && findLogits(g, n) != nil })
}

// shedsAtPeak reports whether a lean plan of a graph would compute again anything that the plain one holds at its peak.
func (f *fitter) shedsAtPeak(g *ir.Graph) bool {
	_, _, repeated := findShed(g, 0)
	origins := map[int]bool{}
	for _, v := range repeated {
		origins[v.Node.Origin] = true
	}
	return savedAtPeak(f.plain.Result, func(v *ir.Value) bool { return origins[v.Node.Origin] }) > 0
}

func isBetweenStages(s plan.Step) bool {
	c, is := s.Kernel.(*plan.Collective)
	return is && c.Lane == plan.StagesLane
}

// savedAtPeak is the bytes of the forward pass's buffers that are live at the peak, and hold a value that counts.
func savedAtPeak(r *Result, counts func(*ir.Value) bool) (bytes int64) {
	live := r.Live()
	if len(live) == 0 {
		return 0
	}
	peak := slices.Index(live, slices.Max(live))
	for _, b := range r.Buffers {
		if b.First <= peak && peak <= b.Last && slices.ContainsFunc(b.Values, counts) && !isLate(b.Values[0].Node) {
			bytes += b.Bytes
		}
	}
	return bytes
}

// usualChunks is into how many the logits are cut, if they are large.
func (f *fitter) usualChunks(lean bool) int {
	product := f.logits
	if product == nil || product.Out[0].Of.Bytes() <= largestWholeLogits {
		return 1
	}
	const (
		// Each chunk reads and writes the weight's whole gradient. That may take this share of its products' time.
		trafficShare = 1.0 / 16
		arenaShare   = 16 // a chunk that is this small a part of the arena is small enough
		leastShare   = 25 // halving logits that are a smaller part of it frees too little
	)
	logits, t, arena := &product.Out[0].Of, f.opts.Target, f.plain.Plan.ArenaBytes
	perRow := Work{FLOPs: 6, Narrow: ir.IsNarrow(product.In[0].Of.DType)}.seconds(t)
	fewestRows := Work{Bytes: 8}.seconds(t) / perRow / trafficShare
	chunks := min(int(float64(logits.Dim(0))/fewestRows), int(arenaShare*logits.Bytes()/max(arena, 1))+1)
	if lean && chunks > 1 && t.WaveRows > 0 {
		return min((logits.Dim(0)+t.WaveRows-1)/t.WaveRows, mostChunks)
	}
	if logits.Bytes() > arena/leastShare { // however few the rows, one more pass over that gradient is little beside a step
		return max(chunks, 2)
	}
	return chunks
}

// leaner has a lean plan compute again what takes one pass over a value that is saved anyway, such as queries that were normed and
// turned. That must free a fair share of the arena.
func (f *fitter) leaner(usual *candidate) *candidate {
	const mostTraffic, leastShare = 3, 10 // for each byte that is freed; of the arena
	if !usual.choice.lean {
		return usual
	}
	drops := rankDrops(usual.kept.graph, usual.Result, &f.opts, Work{Bytes: mostTraffic}.seconds(f.opts.Target))
	enough := usual.Plan.ArenaBytes - usual.Plan.ArenaBytes/leastShare
	if len(drops) == 0 || drops[len(drops)-1].peak > enough {
		return usual
	}
	base := *usual
	base.choice.apart = map[*ir.Site]bool{} // so that no sum changes its order
	if c := f.dropping(&base, drops); c != nil && c.Plan.ArenaBytes <= enough {
		c.Savings = usual.Savings // which tell what a budget costs
		return c
	}
	return usual
}
