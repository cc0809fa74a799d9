package ir

import (
	"fmt"
	"slices"
)

// Pattern says where a collective's data goes. What one rank gets from another is a share of the tensor. Shapes, costs
// and the transports in host memory all follow from the pattern.
type Pattern struct {
	// Splits cuts the operand's first axis into a share for each rank. Otherwise every rank gets the whole operand.
	Splits bool
	// Keeps is what a rank makes of the shares that it gets.
	Keeps Keeping
	// Counted has shares of any number of rows, which a last operand gives when the collective runs; see AllToAllRows.
	Counted bool
}

// Keeping is how the shares that reach a rank become its result.
type Keeping uint8

// The ways to keep shares.
const (
	Joined  Keeping = iota + 1 // along the first axis, in the order of the ranks
	Reduced                    // combined, as the Reduction says
	OfRoot                     // the root's alone, which is the only one that is sent
)

// InPlace reports whether the result may be written over the operand.
func (p Pattern) InPlace() bool { return !p.Splits && p.Keeps != Joined }

// Pattern is that of a collective. Any other op, or number, has the zero value.
func (o Op) Pattern() Pattern { return table[o].Pattern }

// dims holds if every rank cuts alike.
func (p Pattern) dims(_ *Attrs, in, _ []*Type) (rule DimRule) {
	for i, t := range in {
		for axis := range t.rank {
			if axis > 0 || p.InPlace() {
				rule = append(rule, Factor{Cut: Parallel, In: AxisOf{i: axis}, Out: AxisOf{i: axis}})
			}
		}
	}
	return rule
}

func (p Pattern) infer(a *Attrs, in []*Type) (out []Type, err error) {
	for _, t := range in {
		shape, ranks := t.Shape, a.Ranks.Size
		switch {
		case a.Reduction == RankMean && !t.DType.IsFloat():
			return nil, fmt.Errorf("a mean over ranks needs floats")
		case !p.InPlace() && t.rank == 0, p.Splits && t.dims[0]%ranks != 0:
			return nil, fmt.Errorf("needs a first dimension that can be cut among %d ranks", ranks)
		}
		if p.Splits {
			shape.dims[0] /= ranks
		}
		if p.Keeps == Joined {
			shape.dims[0] *= ranks
		}
		out = append(out, Type{t.DType, shape})
	}
	return out, nil
}

// collective defines an op with one result for each operand. Its gradient is the adjoint collective, so that the
// gradient of the sum of all ranks' losses comes out.
func collective(name string, p Pattern, adjoint func(g *Backward, dy Val) Val) Def {
	attrs := AttrRanks
	switch p.Keeps {
	case Reduced:
		attrs |= AttrReduction
	case OfRoot:
		attrs |= AttrRoot
	}
	return Def{
		Name: name, Class: Collective, Pattern: p, Attrs: attrs, Flags: Moves | Feeds | Again | IsRoot.If(p.Keeps == OfRoot), Infer: p.infer, Dims: p.dims,
		Grad: func(g *Backward) {
			for i, dy := range g.Grads {
				if dy != nil {
					g.give(i, func() Val { return adjoint(g, dy) })
				}
			}
		},
	}
}

// allToAllRows takes a tensor and int32 counts [2, ranks]: how many of its rows, in order, go to each rank, and how many come
// from each. The result has the rows that came, and then zeros up to its Shape. The first axis of either may vary.
// With Moves, its ranks have the same place on any mesh, whose ranks may so each send some of the columns.
var allToAllRows = Def{
	Name: "all_to_all_rows", Class: Collective, Pattern: Pattern{Splits: true, Keeps: Joined, Counted: true}, Attrs: AttrRanks | AttrShape,
	Flags: Moves,
	Infer: func(a *Attrs, in []*Type) ([]Type, error) {
		x := in[0]
		return result(x.DType, a.Shape,
			require(x.rank > 0 && a.Shape.rank > 0 && slices.Equal(x.Slice()[1:], a.Shape.Slice()[1:]), "needs a first dimension of rows"),
			require(len(in) == 2 && *in[1] == Type{Int32, Dims(2, a.Ranks.Size)}, "needs int32 counts for each rank"))
	},
	Uses: []Use{Operand(1)},
	Grad: func(g *Backward) {
		back := g.With(Flip, Attrs{Axis: 0}, g.In[1])
		g.Results[0] = g.With(AllToAllRows, Attrs{Ranks: g.Attrs.Ranks, Shape: g.Types[0].Shape, Flags: g.Attrs.Flags}, g.Grads[0], back)
	},
}

func init() {
	table[AllGather] = collective("all_gather", Pattern{Keeps: Joined}, func(g *Backward, dy Val) Val {
		return g.With(ReduceScatter, Attrs{Ranks: g.Attrs.Ranks}, dy)
	})
	table[AllGather].Flags |= Pinned
	table[ReduceScatter] = collective("reduce_scatter", Pattern{Splits: true, Keeps: Reduced}, func(g *Backward, dy Val) Val {
		if g.Attrs.Reduction == RankMean {
			dy = g.Scale(dy, 1/float64(g.Attrs.Ranks.Size))
		}
		return g.With(AllGather, Attrs{Ranks: g.Attrs.Ranks}, dy)
	})
	table[AllReduce] = collective("all_reduce", Pattern{Keeps: Reduced}, func(g *Backward, dy Val) Val {
		return g.With(AllReduce, *g.Attrs, dy)
	})
	table[AllToAll] = collective("all_to_all", Pattern{Splits: true, Keeps: Joined}, func(g *Backward, dy Val) Val {
		return g.With(AllToAll, *g.Attrs, dy)
	})
	table[AllToAllRows] = allToAllRows
	table[BroadcastFrom] = collective("broadcast_from", Pattern{Keeps: OfRoot}, func(g *Backward, dy Val) Val {
		// Ranks other than the root get zeros, through a product so that none of them drops the collective as unused.
		return g.Scale(g.With(AllReduce, Attrs{Ranks: g.Attrs.Ranks}, dy), truth(g.Attrs.Has(IsRoot)))
	})
}
