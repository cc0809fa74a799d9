package devicetest

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// noisySums are sums, each with the sum of the squares of its terms, which sets the scale of its rounding error.
type noisySums struct{ sums, squares []float64 }

func newNoisySums(n int) noisySums { return noisySums{make([]float64, n), make([]float64, n)} }

// add adds a multiple of a row. The weight is as uncertain as a rounded number of the given magnitude.
func (s noisySums) add(at int, weight, magnitude float64, row []float64) {
	sums, squares := s.sums[at:][:len(row)], s.squares[at:][:len(row)]
	for i, x := range row {
		sums[i] += weight * x
		squares[i] += magnitude * magnitude * x * x
	}
}

// attentionReference is plan.Attention in float64, on dense tensors.
type attentionReference struct {
	*plan.Attention
	q, k, v, dOut, sinks, spans, bias, seeds []float64
	rate                                     float64

	stats                  []float64
	out, dQ, dK, dV, dBias noisySums
}

func (r *attentionReference) compute() {
	r.stats = make([]float64, r.Batch*r.Heads*r.Queries)
	r.out, r.dQ = newNoisySums(len(r.dOut)), newNoisySums(len(r.q))
	r.dK, r.dV = newNoisySums(len(r.k)), newNoisySums(len(r.v))
	if r.BiasGrad {
		r.dBias = newNoisySums(len(r.bias))
	}
	for row := range r.stats {
		r.computeRow(row, row/r.Queries/r.Heads, row/r.Queries%r.Heads, row%r.Queries)
	}
}

func (r *attentionReference) computeRow(row, batch, head, query int) {
	first, end := 0, r.Keys
	if r.HasSpans {
		span := r.spans[(batch*r.Queries+query)*2:]
		first, end = max(int(span[0]), 0), min(int(span[1]), r.Keys)
	}
	for i := range r.Examples {
		if int(r.spans[i]) <= query {
			first, end = int(r.spans[i]), int(r.spans[i+1])
		}
	}
	if r.Causal {
		end = min(end, query+1+r.Keys-r.Queries)
	}
	if r.Window > 0 {
		first = max(first, query+1+r.Keys-r.Queries-r.Window)
	}
	position, scale := (batch*r.Queries+query)*r.Heads+head, float64(r.Scale)
	values := r.SizeOf(plan.AttnV)
	queryAt, outAt := position*r.Size, position*values
	keyAt := func(j int) int { return ((batch*r.Keys+first+j)*r.KVHeads + head/(r.Heads/r.KVHeads)) * r.Size }
	valueAt := func(j int) int { return keyAt(j) / r.Size * values }
	q, dOut := r.q[queryAt:][:r.Size], r.dOut[outAt:][:values]

	probs := make([]float64, max(end-first, 0))
	slopes := slices.Repeat([]float64{scale}, len(probs))
	for j := range probs {
		score, _ := dotAndNoise(q, r.k[keyAt(j):])
		probs[j] = score * scale
		if limit := float64(r.Cap); limit != 0 {
			t := math.Tanh(probs[j] / limit)
			probs[j], slopes[j] = limit*t, scale*(1-t*t)
		}
		if r.HasBias {
			probs[j] += r.bias[row*r.Keys+first+j]
		}
	}
	sink := math.Inf(-1)
	if r.HasSinks {
		sink = r.sinks[head]
	}
	r.stats[r.StatsAt(batch, head, query)] = sink
	if len(probs) == 0 || math.IsInf(slices.Max(probs), -1) {
		return
	}
	peak := max(slices.Max(probs), sink)
	sum := math.Exp(sink - peak)
	for _, score := range probs {
		sum += math.Exp(score - peak)
	}
	r.stats[r.StatsAt(batch, head, query)] = peak + math.Log(sum)

	factors := make([]float64, len(probs))
	for j := range probs {
		probs[j], factors[j] = math.Exp(probs[j]-peak)/sum, 1/(1-r.rate)
		if r.HasDropout {
			seeds := r.seeds[2*position:]
			if float64(ir.UniformAt(uint32(j), uint32(int32(seeds[0])), uint32(int32(seeds[1])))) < r.rate {
				factors[j] = 0
			}
		}
		kept := probs[j] * factors[j]
		r.out.add(outAt, kept, kept, r.v[valueAt(j):][:values])
		r.dV.add(valueAt(j), kept, kept, dOut)
	}
	mean, meanNoise := dotAndNoise(dOut, r.out.sums[outAt:])
	for j, p := range probs {
		dProb, noise := dotAndNoise(dOut, r.v[valueAt(j):])
		dProb *= factors[j]
		dScore, magnitude := p*slopes[j]*(dProb-mean), p*scale*(math.Abs(dProb-mean)+meanNoise)
		r.dQ.add(queryAt, dScore, magnitude, r.k[keyAt(j):][:r.Size])
		if r.BiasGrad { // a lone term, in which the error of its own product shows
			r.dBias.add(row*r.Keys+first+j, dScore, math.Abs(magnitude)+math.Abs(p*scale*factors[j]*noise), []float64{1 / scale})
		}
		r.dK.add(keyAt(j), dScore, magnitude, q)
	}
}

// dotAndNoise returns a dot product, and the root of the sum of the squares of its terms.
func dotAndNoise(x, y []float64) (dot, noise float64) {
	for i := range x {
		term := x[i] * y[i]
		dot, noise = dot+term, noise+term*term
	}
	return dot, math.Sqrt(noise)
}
