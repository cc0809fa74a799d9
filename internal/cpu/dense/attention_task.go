package dense

import (
	"math"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

const (
	stripBytes = int(unsafe.Sizeof(strip{}))
	// finishKeys is the number of keys whose gradients one task adds up.
	finishKeys = 128
)

// attentionJob is one run of attention. Jobs are reused, so that a run allocates nothing.
type attentionJob struct {
	*attention
	team             *pool.Team
	args             [plan.AttnDV + 1]uintptr
	workspace        uintptr
	parts            int // tasks for each key head
	body, finishBody func(worker, task int)
}

// keyRange is the keys from first up to end.
type keyRange struct{ first, end int }

func (r keyRange) count() int { return r.end - r.first }

func (r keyRange) union(other keyRange) keyRange {
	switch {
	case other.count() == 0:
		return r
	case r.count() == 0:
		return other
	}
	return keyRange{min(r.first, other.first), max(r.end, other.end)}
}

// attentionTask is a worker's view of one key head.
type attentionTask struct {
	*attentionJob
	batch, keyHead int
	memory         uintptr // scratch
	sums           uintptr // the gradients of the keys, then those of the values
}

func (t *attentionTask) address(arg int, h plan.Heads, position, head int) uintptr {
	return at(t.args[arg], (t.batch*h.Batch+position*h.Position+head*h.Head)*t.DType.Size())
}

// visible returns the keys that a query sees.
func (t *attentionTask) visible(query int) keyRange {
	r := keyRange{0, t.Keys}
	if t.HasSpans {
		span := view[int32](at(t.args[plan.AttnSpans], (t.batch*t.Queries+query)*8), 2)
		r = keyRange{min(max(int(span[0]), 0), t.Keys), min(int(span[1]), t.Keys)}
	}
	if t.Causal {
		r.end = min(r.end, query+1+t.Keys-t.Queries)
	}
	r.end = max(r.end, r.first)
	return r
}

// cover returns the keys that any of these queries sees, from the start of a panel.
func (t *attentionTask) cover(query, end int) keyRange {
	if !t.HasSpans {
		return t.visible(end - 1)
	}
	var r keyRange
	for ; query < end; query++ {
		r = r.union(t.visible(query))
	}
	r.first -= r.first % t.panelKeys
	return r
}

func (j *attentionJob) newTask(worker, head int) attentionTask {
	return attentionTask{j, head / j.KVHeads, head % j.KVHeads, j.team.Scratch(worker, int(j.scratch)), 0}
}

func (j *attentionJob) runTask(worker, task int) {
	t := j.newTask(worker, task/j.parts)
	t.packKeys()
	if j.Backward {
		size := 2 * sumBytes(&j.Attention)
		if t.sums = at(t.memory, j.sumsAt); j.parts > 1 {
			t.sums = at(j.workspace, task*size)
		}
		clear(view[byte](t.sums, size))
	}
	// Later causal queries cost more, so the parts take bands to and fro.
	group, part := j.Heads/j.KVHeads, task%j.parts
	for round, total := 0, bands(&j.Attention); round*j.parts < total; round++ {
		if band := round*j.parts + part; band < total {
			query := band / group * bandRows
			t.runBand(t.keyHead*group+band%group, query, min(query+bandRows, j.Queries))
		}
		part = j.parts - 1 - part
	}
	if j.Backward && j.parts == 1 {
		for key := 0; key < j.Keys; key += finishKeys {
			t.finishGradients(key)
		}
	}
}

func (j *attentionJob) finishTask(worker, task int) {
	chunks := ceilDiv(j.Keys, finishKeys)
	t := j.newTask(worker, task/chunks)
	t.sums = at(j.workspace, task/chunks*j.parts*2*sumBytes(&j.Attention))
	t.finishGradients(task % chunks * finishKeys)
}

func (t *attentionTask) packKeys() {
	if t.scores.keys == nil {
		return
	}
	keys := t.cover(0, t.Queries)
	keys.end = min(alignUp(keys.end, t.panelKeys), t.Keys)
	k, v := t.address(plan.AttnK, t.K, keys.first, t.keyHead), t.address(plan.AttnV, t.V, keys.first, t.keyHead)
	t.scores.keys.pack(t.scoredKeys(&t.scores, keys.first), k, keys.count(), t.Size)
	mixed := v
	if t.Backward {
		t.dScores.keys.pack(t.scoredKeys(&t.dScores, keys.first), v, keys.count(), t.Size)
		mixed = k
	}
	t.mix.keys.pack(t.mixedKeys(keys.first), mixed, t.Size, keys.count())
}

// scoredKeys returns the panel that holds a key.
func (t *attentionTask) scoredKeys(s *scorer, key int) uintptr {
	if s.keys == nil {
		return t.address(plan.AttnK, t.K, key, t.keyHead)
	}
	return at(t.memory, s.keysAt+key/t.panelKeys*s.keys.panel)
}

func (t *attentionTask) mixedKeys(first int) uintptr {
	if t.mix.keys == nil {
		return t.address(plan.AttnV, t.V, first, t.keyHead)
	}
	if t.paired {
		first /= 2
	}
	return at(t.memory, t.mix.keysAt+first*t.mix.keys.step)
}

func (t *attentionTask) runBand(head, query, end int) {
	if !t.Backward {
		for ; query < end; query += tileRows {
			t.forwardStrip(head, query, min(tileRows, end-query))
		}
		return
	}
	// The sums go by whole tiles of keys, so each query needs a weight for all of those.
	keys := t.cover(query, end)
	keys.end = keys.first + alignUp(keys.count(), tileRows)
	for q := query; q < end; q += tileRows {
		t.backwardStrip(head, q, min(tileRows, end-q), q-query, keys)
	}
	if keys.count() > 0 {
		t.addGradients(&t.dK, t.sums, t.gradsAt, t.address(plan.AttnQ, t.Q, query, head), end-query, keys)
		t.addGradients(&t.dV, at(t.sums, sumBytes(&t.Attention)), t.probsAt,
			t.address(plan.AttnDOut, t.DOut, query, head), end-query, keys)
	}
}

func (t *attentionTask) forwardStrip(head, query, rows int) {
	keys := t.cover(query, query+rows)
	t.score(&t.scores, scorePlane, t.address(plan.AttnQ, t.Q, query, head), rows, keys)
	probs := at(t.memory, t.probsAt)
	st := t.normalise(head, query, rows, keys, probs, 0)
	t.mix.multiply(rows, t.Size, &frame{
		a: probs, b: t.mixedKeys(keys.first), c: t.address(plan.AttnOut, t.Out, query, head), depth: keys.count(),
	})
	stats := view[float32](at(t.args[plan.AttnStats], ((t.batch*t.Heads+head)*t.Queries+query)*wordBytes), rows)
	for i := range stats {
		stats[i] = st.rows[i].peak + float32(math.Log(float64(st.rows[i].sum)))
	}
}

// backwardStrip writes the queries' gradients, and leaves the band's weights for these rows.
func (t *attentionTask) backwardStrip(head, query, rows, bandRow int, band keyRange) {
	keys, weights := t.cover(query, query+rows), t.softmax.out
	if keys.count() == 0 {
		keys = keyRange{band.first, band.first}
	}
	t.score(&t.scores, scorePlane, t.address(plan.AttnQ, t.Q, query, head), rows, keys)
	t.score(&t.dScores, gradientPlane, t.address(plan.AttnDOut, t.DOut, query, head), rows, keys)
	before, written := keys.first-band.first, alignUp(keys.count(), t.lanes)
	start := weights.offset(bandRow, before)
	probs, grads := at(t.memory, t.probsAt+start), at(t.memory, t.gradsAt+start)
	t.normalise(head, query, rows, keys, probs, grads)
	t.mix.multiply(rows, t.Size, &frame{
		a: grads, b: t.mixedKeys(keys.first), c: t.address(plan.AttnDQ, t.DQ, query, head), depth: keys.count(),
	})
	after := band.count() - before - written
	for i := range rows {
		for _, row := range [...]uintptr{at(probs, i*weights.row), at(grads, i*weights.row)} {
			if before > 0 {
				clear(view[byte](at(row, -weights.offset(0, before)), weights.offset(0, before)))
			}
			if after > 0 {
				clear(view[byte](at(row, weights.offset(0, written)), weights.offset(0, after)))
			}
		}
	}
}

// score fills a plane with the products of some rows and the keys.
func (t *attentionTask) score(s *scorer, plane int, source uintptr, rows int, keys keyRange) {
	if s.widen != nil {
		wide := at(t.memory, s.widenAt)
		s.widen.pack(wide, source, t.Size, rows)
		source = wide
	}
	cols := keys.count()
	if s.keys != nil {
		cols = alignUp(cols, t.lanes)
	}
	s.multiply(rows, cols, &frame{a: source, b: t.scoredKeys(s, keys.first), c: t.plane(plane, 0), depth: t.Size})
}

func (t *attentionTask) plane(plane, row int) uintptr {
	return at(t.memory, t.planesAt+t.softmax.offset(plane, row))
}

// normalise runs the softmax on a strip.
func (t *attentionTask) normalise(head, query, rows int, keys keyRange, probs, grads uintptr) *strip {
	st := &view[strip](at(t.memory, t.stripAt), 1)[0]
	st.boost = 1
	if t.HasDropout {
		rate := read(t.args[plan.AttnRate], ir.Float32)
		st.lastDropped, st.boost = int32(math.Ceil(float64(rate)*(1<<24)))-1, 1/(1-rate)
	}
	for i := range rows {
		row, seen := &st.rows[i], t.visible(query+i)
		row.position, row.count = int32(keys.first-seen.first), int32(seen.count())
		if t.HasDropout {
			seeds := view[uint32](at(t.args[plan.AttnSeeds], ((t.batch*t.Queries+query+i)*t.Heads+head)*8), 2)
			row.seed0, row.seed1 = seeds[0], seeds[1]
		}
		if t.HasBias && seen.count() > 0 {
			t.loadBias(view[float32](t.plane(biasPlane, i), seen.end-keys.first)[seen.first-keys.first:], head, query+i, seen.first)
		}
	}
	t.softmaxes[rows].call(&frame{
		a: t.plane(scorePlane, 0), b: at(t.memory, t.stripAt), c: probs, addend: grads, depth: alignUp(keys.count(), t.lanes),
	})
	return st
}

func (t *attentionTask) loadBias(dst []float32, head, query, key int) {
	src := at(t.args[plan.AttnBias], (t.batch*t.Bias[0]+head*t.Bias[1]+query*t.Bias[2]+key*t.Bias[3])*wordBytes)
	if t.Bias[3] == 1 {
		copy(dst, view[float32](src, len(dst)))
		return
	}
	for i := range dst {
		dst[i] = read(at(src, i*t.Bias[3]*wordBytes), ir.Float32)
	}
}

// addGradients adds the transposed weights of a band, times its rows, to the sums.
func (t *attentionTask) addGradients(s *summer, sums uintptr, weightsAt int, source uintptr, rows int, keys keyRange) {
	f := frame{a: at(t.memory, weightsAt), b: at(t.memory, s.rowsAt), c: at(sums, s.out.offset(keys.first, 0)), depth: rows}
	s.rows.pack(f.b, source, t.Size, rows)
	if s.pairs != nil {
		pairs := at(t.memory, t.pairsAt)
		s.pairs.pack(pairs, f.a, alignUp(keys.count(), s.pairs.width), rows)
		f.a = pairs
	}
	f.addend = f.c
	s.multiply(keys.count(), t.Size, &f)
}

// finishGradients adds up the parts' sums for some keys, in order.
func (t *attentionTask) finishGradients(key int) {
	ones := at(t.memory, t.onesAt)
	for i := range t.parts {
		write(at(ones, i*wordBytes), ir.Float32, 1)
	}
	keys, sums := min(finishKeys, t.Keys-key), at(t.sums, key*t.Size*wordBytes)
	t.dK.finish.multiply(keys, t.Size, &frame{a: ones, b: sums, c: t.address(plan.AttnDK, t.DK, key, t.keyHead), depth: t.parts})
	t.dV.finish.multiply(keys, t.Size, &frame{
		a: ones, b: at(sums, sumBytes(&t.Attention)), c: t.address(plan.AttnDV, t.DV, key, t.keyHead), depth: t.parts,
	})
}
