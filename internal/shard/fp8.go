package shard

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// travelsInFP8 reports whether a rank can round its rows of a weight as the weight's products would. Invariant ones take the
// maxima of whole rows, in the dtype in which they multiply.
func (p *member) travelsInFP8() bool {
	if p.FP8&ir.Invariant != 0 && (p.Mark() != nil || p.unit.Compute != ir.BFloat16) {
		return false
	}
	return p.FP8 != 0 && !p.unit.Flat
}

// gatherInFP8 is the end of gatherBundles for a unit that has such weights. Their codes travel in their places, and their scales
// after all the others. The compiler has products read those, and drops the widening.
func (c context) gatherInFP8(u *Unit, shares []ir.Val) []*engine.Value {
	labels, dtypes := slices.Clone(u.gathers.Labels), make([]ir.DType, len(u.params))
	for i, p := range u.params {
		if p.travelsInFP8() {
			rows := c.stored(p)
			codes, scales := c.ToFP8(rows, ir.Float8E4M3)
			shares[i], dtypes[i] = c.flatten(codes), rows.Type().DType
			shares, labels = append(shares, c.flatten(scales)), append(labels, labels[i]+".scales")
			labels[i] += ".codes"
		}
	}
	all := slices.Clone(c.Multi(ir.AllGather, ir.Attrs{Ranks: u.Shard.Ranks(ir.GatherParams, labels...)}, shares...))
	unpadded := func(v ir.Val, shape ir.Shape) ir.Val { return c.Reshape(c.Slice(v, 0, 0, shape.Elements()), shape) }
	whole, scales := make([]*engine.Value, len(u.params)), all[len(u.params):]
	for i, p := range u.params {
		shape := p.extent().Whole
		v := unpadded(all[i], shape)
		if p.travelsInFP8() {
			v, scales = c.With(ir.FromFP8, ir.Attrs{DType: dtypes[i]}, v, unpadded(scales[0], shape.With(1, 1))), scales[1:]
		}
		whole[i] = v.(*engine.Value)
	}
	return whole
}
