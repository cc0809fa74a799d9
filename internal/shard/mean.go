package shard

import (
	"cmp"
	"errors"
	"slices"

	"github.com/sherd-ml/sherd/internal/draw"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// The average of the ranks' means is not the mean of all their elements, unless each has equally many. So a backward
// pass weighs each rank's mean by its share of them.

// batchMean is a mean over the first axis, as a loss is.
type batchMean struct {
	count   int // of its elements, or countedOnDevice
	results int // how many numbers it gives
	// examples is how many it is known to span, or zero.
	examples int

	over      *team // in a backward pass that weighs it
	isUnclear bool  // and then, whether it is an error if that changes its gradient
}

// NoteExamples tells how many examples a mean spans.
func NoteExamples(mean *engine.Value, examples int) {
	if n := mean.Node(); n != nil && meanOf(n) != nil {
		meanOf(n).examples = max(meanOf(n).examples, examples)
	}
}

const countedOnDevice = -1

// meanOf is nil unless a node's result is a mean.
func meanOf(n *engine.Node) *batchMean {
	m, _ := n.Note.(*batchMean)
	return m
}

// AsMean returns a tensor that is the mean of so many elements, as one whose gradient allows for the other ranks' counts.
func AsMean(c *engine.Context, mean *engine.Value, count int) *engine.Value {
	return context{c}.asMean(mean, count)
}

// AsMeanOf is AsMean for a count that is a tensor.
func AsMeanOf(c *engine.Context, mean, count *engine.Value) *engine.Value {
	return context{c}.asMean(mean, countedOnDevice, count)
}

// summed is the note on a sum that is a scalar.
type summed struct{}

// NoteSum tells of a tensor that is a sum, for AsQuotient.
func NoteSum(sum *engine.Value) {
	if n := sum.Node(); n != nil && n.Note == nil && sum.Type().Rank() == 0 {
		n.Note = summed{}
	}
}

// AsQuotient is AsMeanOf for a quotient of scalars, if it is a sum over what takes no gradient, as in a mean under a mask.
func AsQuotient(c *engine.Context, quotient, dividend, divisor *engine.Value) *engine.Value {
	if n := dividend.Node(); n == nil || n.Note != (summed{}) || divisor.NeedsGrad() {
		return quotient
	}
	return AsMeanOf(c, quotient, divisor)
}

// asMean returns the mean with a gradient that weighs each rank by its count. It returns the mean itself on one rank, or
// if that has no gradient, or still has rows.
func (c context) asMean(mean *engine.Value, count int, counted ...*engine.Value) *engine.Value {
	if !distributorOf(c.Session()).isSpread() || !c.Taping() || !mean.NeedsGrad() || mean.Type().Varies() {
		return mean
	}
	m, s := &batchMean{count: count, results: mean.Type().Elements(), examples: draw.RowIDs(c.Context)}, c.Session()
	forward := func() (out, saved []*engine.Value) { return []*engine.Value{mean}, counted }
	backward := func(saved, grads []*engine.Value) []*engine.Value {
		return []*engine.Value{m.weigh(context{s.Context()}, grads[0], saved)}
	}
	result := c.Custom([]*engine.Value{mean}, forward, backward)[0]
	result.Node().Note = m
	return result
}

// weigh leaves the gradient alone where the ranks' differ: the caller has then weighed the ranks by hand, or uses the
// mean as a statistic of this rank.
func (m *batchMean) weigh(c context, grad *engine.Value, counted []*engine.Value) *engine.Value {
	if m.over == nil {
		return grad
	}
	n := m.results
	var count ir.Val
	if m.count == countedOnDevice {
		count = c.Float(counted[0])
	} else {
		count = c.Scalar(ir.Float32, float64(m.count))
	}
	count, own := c.Reshape(count, ir.Dims(1, 1)), c.Reshape(c.Float(grad), ir.Dims(1, n))
	all := c.With(ir.Concat, ir.Attrs{Axis: 1}, own, count)
	for _, g := range m.over.groups {
		all = c.With(ir.AllGather, ir.Attrs{Ranks: g.Ranks(ir.Activations, "the count of a mean")}, all)
	}
	grads, total := c.Slice(all, 1, 0, n), c.Reduce(ir.Sum, c.Slice(all, 1, n, n+1), 0, 1)
	spread := c.unevenness(grads, own)
	share := c.Div(c.Scale(count, float64(m.over.size())), total)
	applies := c.Do(ir.And, c.Do(ir.Equal, spread, c.Like(spread, 0)), c.Do(ir.Less, c.Like(total, 0), total))
	if m.isUnclear {
		c.refuseLoop(c.Do(ir.And, applies, c.Do(ir.Less, c.Like(total, 0), c.unevenness(c.Slice(all, 1, n, n+1), count))))
		return grad
	}
	weighed := c.Do(ir.Select, c.Spread(applies, own), c.Mul(own, c.Spread(share, own)), own)
	return c.Reshape(weighed, grad.Type().Shape).(*engine.Value)
}

// unevenness is zero if each row of a matrix equals the rank's own.
func (c context) unevenness(all, own ir.Val) ir.Val {
	return c.Reduce(ir.Sum, c.Do(ir.Abs, c.Sub(all, c.Spread(own, all))), 0, 2)
}

var errUnclearLoop = errors.New("a loop makes several means here for one backward pass, and the ranks have unequally many elements " +
	"in them; if each is of one example, join them with Stack(0, means...).Mean(); if each is the rank's share of a batch, call " +
	"Backward on each, or give the rows ids with WithRowIDs")

// refuseLoop fails the pass if a bool is true, before it changes any variable. Only the device may know the counts.
func (c context) refuseLoop(matters ir.Val) {
	c.CallHost(&engine.HostFunc{Name: "mean", IsCheck: true, Run: func(in []*engine.Value) (*engine.Value, error) {
		if in[0].HostRange().High > 0 {
			return nil, errUnclearLoop
		}
		return nil, nil
	}}, c.Cast(matters, ir.Int32).(*engine.Value))
}

// averagingTeam is the largest team of the pass, or nil if a unit adds its gradients up: its user does the dividing.
func (b *backwardPass) averagingTeam() (largest *agreement) {
	for _, a := range b.agreements {
		if slices.ContainsFunc(a.units, func(u *Unit) bool { return u.Reduction != ir.RankMean }) {
			return nil
		}
		if largest == nil || cmp.Or(a.team.size()-largest.team.size(), cmp.Compare(largest.team.born, a.team.born)) > 0 {
			largest = a
		}
	}
	return largest
}
