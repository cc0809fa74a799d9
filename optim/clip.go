package optim

import (
	"slices"
	"sync"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/host/scratch"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/internal/sparse"
)

// GradNorm is the Euclidean norm of all the parameters' gradients together, the same on every rank.
func GradNorm(params []*sherd.Param) *sherd.Tensor {
	c, due := withGrads("gradient norm", params)
	return bridge.Tensor(c.UpdateScope(func() ir.Val { return gradNorm(c, due) }))
}

// ClipNorm scales the gradients so that their GradNorm is at most limit, and returns the norm from before. Every rank
// calls it.
func ClipNorm(params []*sherd.Param, limit float64) *sherd.Tensor {
	if !(limit > 0) {
		fault.Fail("clip", "the limit %v must be positive", limit)
	}
	c, due := withGrads("clip", params)
	return bridge.Tensor(c.UpdateScope(func() ir.Val {
		norm := place.OverMeshes(c, due, shard.AlikeOnReplicas(c, due, gradNorm(c, due)), ir.RankMax)
		factor := c.Do(ir.Min, c.Div(c.Scalar(ir.Float32, limit), c.Shift(norm, 1e-6)), c.Like(norm, 1))
		spreads := make([]ir.Val, 0, 32) // a model has few shapes, and each op takes time to record
		for _, p := range due {
			shard.NoteUpdate(c, p, limit)
			if p.IsSparse() && sparse.HasOnlyRows(c, p) {
				g, _ := sparse.Listed(c, p)
				sparse.Set(c, p, sparse.RowGrad{IDs: g.IDs, Rows: c.Mul(g.Rows, c.Spread(factor, g.Rows))})
				continue
			}
			shape := &p.Var().Type().Shape
			i := slices.IndexFunc(spreads, func(v ir.Val) bool { return v.Type().SameSize(shape) })
			if i < 0 {
				i = len(spreads) % cap(spreads) // a full list starts again
				spreads = append(spreads[:i], c.Broadcast(factor, *shape))
			}
			spread := spreads[i]
			tidily(c, func() { c.SetGrad(p, c.Mul(c.Grad(p), spread).(*engine.Value)) })
		}
		return norm
	}))
}

var indices = sync.Pool{New: func() any { return new(scratch.Index[sherd.Param]) }}

// withGrads lists each parameter that has a gradient once.
func withGrads(op string, params []*sherd.Param) (c *engine.Context, due []*engine.Param) {
	if len(params) == 0 || slices.Contains(params, nil) {
		fault.Fail(op, "there are no parameters, or one is nil")
	}
	c, due = bridge.Param(params[0]).Session().Context(), make([]*engine.Param, 0, len(params))
	seen := indices.Get().(*scratch.Index[sherd.Param])
	defer func() { seen.Clear(); indices.Put(seen) }()
	for _, p := range params {
		c.Settle(bridge.Param(p)) // first, since a hook may change any gradient
	}
	for _, p := range params {
		if _, found := seen.Get(p); !found && c.HasGrad(bridge.Param(p)) {
			seen.Add(p, 0)
			due = append(due, bridge.Param(p))
		}
	}
	return c, due
}

// gradNorm adds the squares of shards over the ranks that share them. Replicated gradients are already alike on all.
func gradNorm(c *engine.Context, params []*engine.Param) ir.Val {
	return c.Do(ir.Sqrt, shard.SumOverStages(c, params, func(some []*engine.Param) ir.Val { return sumOfSquares(c, some) }))
}

func sumOfSquares(c *engine.Context, params []*engine.Param) ir.Val {
	var groups [][]*shard.Group
	var grads [][]ir.Val // by those groups
	for _, p := range params {
		group := place.Cutting(p)
		if u := shard.UnitOf(p); u != nil && u.Shard != nil {
			group = append(group, u.Shard)
		}
		i := slices.IndexFunc(groups, func(other []*shard.Group) bool { return slices.Equal(other, group) })
		if i < 0 {
			i, groups, grads = len(groups), append(groups, group), append(grads, make([]ir.Val, 0, len(params)))
		}
		if p.IsSparse() && sparse.HasOnlyRows(c, p) {
			grads[i] = append(grads[i], coalesced(c, p).Rows)
		} else {
			grads[i] = append(grads[i], c.Grad(p))
		}
	}
	total := c.Full(ir.Float32, ir.Shape{}, 0)
	for i, group := range groups {
		squares := c.Do(ir.SumSquares, grads[i]...)
		for _, g := range group {
			squares = c.With(ir.AllReduce, ir.Attrs{Ranks: g.Ranks(ir.Activations)}, squares)
		}
		for _, grad := range grads[i] {
			grad.(*engine.Value).Free() // or eager mode would hold the old gradients beside the clipped ones
		}
		total = c.Add(total, squares)
	}
	return total
}
