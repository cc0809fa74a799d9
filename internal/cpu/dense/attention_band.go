package dense

import (
	"math"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// group is some queries of one head. Each has a row of weights, which holds its scores and then its probabilities.
// Going backward a second row holds their gradients.
type group struct {
	head, query, rows int
	weights           uintptr  // the first query's row
	keys              keyRange // the band's, from the start of a row
	strips            [bandRows / tileRows]keyRange
	// Going backward, a band's queries form stairs. Each stair has weights up to its end, and the ends never fall.
	bandQuery int
	stairEnds [bandRows / stairRows]int
}

const stairRows = 2 * tileRows

func (r keyRange) within(first, count int) keyRange {
	return keyRange{max(r.first, first), min(r.end, first+count)}
}

func (t *attentionTask) runBand(head, query, end int) {
	weights := at(t.memory, t.weightsAt)
	g := group{head: head, weights: weights, keys: t.cover(query, end), bandQuery: query}
	// The sums go by whole tiles of keys, so each query needs a weight for all of those.
	g.keys.end = g.keys.first + alignUp(g.keys.count(), tileRows)
	if t.Backward {
		t.findStairs(&g, end)
	}
	for g.query = query; g.query < end; g.query += t.groupRows {
		g.rows = min(t.groupRows, end-g.query)
		t.runGroup(&g)
		if t.Backward {
			g.weights = at(g.weights, g.rows*t.softmax.Out.Row)
		}
	}
	if t.Backward && g.keys.count() > 0 {
		t.addGradients(&t.dK, &g, t.sums, at(weights, t.softmax.GradientsAt), t.address(plan.AttnQ, query, head), end-query)
		t.addGradients(&t.dV, &g, t.valueSums, weights, t.address(plan.AttnDOut, query, head), end-query)
	}
}

// findStairs lets the keys' gradients skip the early queries of a band, which a causal mask hides its last keys from.
func (t *attentionTask) findStairs(g *group, end int) {
	keys := g.keys.first
	for i, query := 0, g.bandQuery; query < end; i, query = i+1, query+stairRows {
		keys = max(keys, t.cover(query, min(query+stairRows, end)).end)
		g.stairEnds[i] = g.keys.first + alignUp(keys-g.keys.first, tileRows)
	}
}

// coverStrips finds the keys that each strip of a group sees.
func (t *attentionTask) coverStrips(g *group) {
	for i, row := 0, 0; row < g.rows; i, row = i+1, row+tileRows {
		g.strips[i] = t.cover(g.query+row, g.query+min(row+tileRows, g.rows))
		if g.strips[i].count() == 0 {
			g.strips[i] = keyRange{g.keys.first, g.keys.first}
		}
	}
}

func (t *attentionTask) normaliseStrips(g *group) {
	for i, row := 0, 0; row < g.rows; i, row = i+1, row+tileRows {
		t.normalise(g, row, min(tileRows, g.rows-row), g.strips[i])
	}
}

func (t *attentionTask) runGroup(g *group) {
	t.coverStrips(g)
	t.score(g, &t.scores, plan.AttnQ, 0)
	if t.Backward {
		t.score(g, &t.dScores, plan.AttnDOut, t.softmax.GradientsAt)
	}
	t.normaliseStrips(g)
	if t.Backward {
		t.mixKeys(g, plan.AttnDQ, t.softmax.GradientsAt)
	} else {
		t.mixKeys(g, plan.AttnOut, 0)
	}
}

func (t *attentionTask) scoresOf(g *group, row, key int) uintptr {
	return at(g.weights, row*t.softmax.Out.Row+(key-g.keys.first)*wordBytes)
}

func (t *attentionTask) weightsOf(g *group, row, key int) uintptr {
	return at(g.weights, t.softmax.Out.Offset(row, key-g.keys.first))
}

// score multiplies the group's rows of an argument by the keys, into its rows of weights at an offset.
func (t *attentionTask) score(g *group, s *scorer, arg, offset int) {
	source := t.address(arg, g.query, g.head)
	if s.widen != nil {
		wide := at(t.memory, s.widenAt)
		s.widen.pack(wide, source, s.size, g.rows)
		source = wide
	}
	for block := g.keys.first; block < g.keys.end; block += t.blockKeys {
		for i, row := 0, 0; row < g.rows; i, row = i+1, row+tileRows {
			keys := g.strips[i].within(block, t.blockKeys)
			cols := keys.count()
			if cols <= 0 {
				continue
			}
			if s.keys != nil {
				cols = (cols + t.lanes - 1) & -t.lanes
			}
			var f routine.Frame
			f.A, f.B = at(source, i*s.A.Tile), t.scoredKeys(s, keys.first)
			f.C, f.Depth = at(t.scoresOf(g, row, keys.first), offset), s.size
			t.fetchNext(&f.Fetch)
			s.multiply(min(tileRows, g.rows-row), cols, &f)
		}
	}
}

// mixKeys writes the group's rows of an argument: the sums of the keys' rows, under its weights at an offset.
func (t *attentionTask) mixKeys(g *group, arg, offset int) {
	for block := g.keys.first; block == g.keys.first || block < g.keys.end; block += t.blockKeys {
		for i, row := 0, 0; row < g.rows; i, row = i+1, row+tileRows {
			all := g.strips[i]
			keys := all.within(block, t.blockKeys)
			// A strip that sees no key still writes its zeros, once.
			if keys.count() <= 0 && (all.count() > 0 || block != all.first) {
				continue
			}
			var f routine.Frame
			f.A, f.B, f.Depth = at(t.weightsOf(g, row, keys.first), offset), t.mixedKeys(keys.first), keys.count()
			f.C = t.address(arg, g.query+row, g.head)
			tiles := t.mix.tiler
			if keys != all {
				tiles, f.Addend = t.mix.last, at(t.memory, t.mix.sumsAt+row*t.mix.next.Out.Row)
			}
			if keys.end < all.end {
				tiles, f.C = t.mix.next, f.Addend
				if keys.first == all.first {
					tiles = t.mix.first
				}
			}
			t.fetchNext(&f.Fetch)
			tiles.multiply(min(tileRows, g.rows-row), t.mix.size, &f)
		}
	}
}

// normalise runs the softmax on the strip that starts at one of a group's rows.
func (t *attentionTask) normalise(g *group, first, rows int, keys keyRange) {
	query, stripAt := g.query+first, at(t.memory, t.stripAt)
	st := &view[routine.Strip](stripAt, 1)[0]
	st.Boost = 1
	if t.HasDropout {
		rate := routine.Read(t.args[plan.AttnRate], ir.Float32)
		st.LastDropped, st.Boost = int32(math.Ceil(float64(rate)*(1<<24)))-1, 1/(1-rate)
	}
	if t.HasSinks {
		st.Sink = routine.Read(at(t.args[plan.AttnSinks], g.head*wordBytes), ir.Float32)
	}
	common := keys
	for i := range rows {
		row, seen := &st.Rows[i], t.visible(query+i)
		row.Position, row.Count = int32(keys.first-seen.first), int32(seen.count())
		common = common.within(seen.first, seen.count())
		if t.HasDropout {
			seeds := view[uint32](at(t.args[plan.AttnSeeds], ((t.batch*t.Queries+t.start+query+i)*t.Heads+g.head)*8), 2)
			row.Seed0, row.Seed1 = seeds[0], seeds[1]
		}
		if t.HasBias && seen.count() > 0 {
			bias := at(stripAt, routine.StripBytes+i*t.softmax.Out.Row+(seen.first-keys.first)*wordBytes)
			t.loadBias(view[float32](bias, seen.count()), g.head, t.start+query+i, t.start+seen.first)
		}
	}
	st.ClearFrom, st.ClearEnd = common.first-keys.first, common.end-keys.first-t.lanes+1
	var f routine.Frame
	f.A, f.B, f.C = t.scoresOf(g, first, keys.first), stripAt, t.weightsOf(g, first, keys.first)
	f.Depth = (keys.count() + t.lanes - 1) & -t.lanes
	t.softmaxes[rows].call(&f)
	if t.BiasGrad {
		t.writeBiasGrad(g, first, rows)
	}
	if t.Backward || t.amx != nil {
		t.clearWeights(g, first, rows, keyRange{g.keys.first, keys.first})
		end := g.keys.end
		if t.amx == nil {
			end = g.stairEnds[(query-g.bandQuery)/stairRows]
		}
		t.clearWeights(g, first, rows, keyRange{keys.first + f.Depth, end})
	}
	if t.Backward {
		return
	}
	stats := view[float32](t.args[plan.AttnStats], t.Batch*t.Heads*t.Queries)
	for i := range rows {
		stats[t.StatsAt(t.batch, g.head, t.start+query+i)] = st.Rows[i].Peak + logSum(st.Rows[i].Sum)
	}
}

// clearWeights zeroes a strip's probabilities and gradients at keys that only other strips of its band see.
func (t *attentionTask) clearWeights(g *group, first, rows int, keys keyRange) {
	if keys.count() <= 0 {
		return
	}
	bytes := t.softmax.Out.Offset(0, keys.count())
	for i := range rows {
		row := t.weightsOf(g, first+i, keys.first)
		clear(view[byte](row, bytes))
		if t.Backward {
			clear(view[byte](at(row, t.softmax.GradientsAt), bytes))
		}
	}
}

func (t *attentionTask) loadBias(dst []float32, head, query, key int) {
	src := at(t.args[plan.AttnBias], (t.batch*t.Bias[0]+head*t.Bias[1]+query*t.Bias[2]+key*t.Bias[3])*wordBytes)
	if t.Bias[3] == 1 {
		copy(dst, view[float32](src, len(dst)))
		return
	}
	for i := range dst {
		dst[i] = routine.Read(at(src, i*t.Bias[3]*wordBytes), ir.Float32)
	}
}

// addGradients adds the transposed weights of a band, times its rows, to the sums.
func (t *attentionTask) addGradients(s *summer, g *group, sums, weights, source uintptr, rows int) {
	packed := at(t.memory, s.rowsAt)
	s.rows.pack(packed, source, s.size, rows)
	if s.pairs != nil {
		pairs := at(t.memory, t.pairsAt)
		s.pairs.pack(pairs, weights, alignUp(g.keys.count(), s.pairs.Width), rows)
		weights = pairs
	}
	for key, row := g.keys.first, 0; row < rows; row += stairRows {
		end, words := g.stairEnds[row/stairRows], s.rows.Words(row)
		if end == key {
			continue
		}
		var f routine.Frame
		f.A, f.B = at(weights, words*s.A.Step+(key-g.keys.first)*wordBytes), at(packed, words*s.B.Step)
		f.C, f.Depth = at(sums, s.Out.Offset(key, 0)), rows-row
		f.Addend = f.C
		if key == g.keys.first {
			t.fetchGradients(&f.Fetch, s == &t.dV)
		}
		s.multiply(end-key, s.size, &f)
		key = end
	}
}

// logSum is the logarithm of a row's sum. math.Log would take a twentieth of the time of short attention.
func logSum(sum float32) float32 {
	if !(sum >= 1) {
		return float32(math.Log(float64(sum)))
	}
	const rootHalf = 0x3f3504f3
	exponent := (math.Float32bits(sum) - rootHalf) >> 23
	m := math.Float32frombits(math.Float32bits(sum) - exponent<<23)
	s := (m - 1) / (m + 1)
	z := s * s
	return float32(exponent)*math.Ln2 + s*(2+z*(2.0/3+z*(2.0/5+z*(2.0/7))))
}
