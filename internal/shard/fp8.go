package shard

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// codedRow is the length of a weight's rows, if a rank can round its own as the weight's products would, and otherwise zero.
// Invariant products take the maxima of whole rows, in the dtype in which they multiply.
func (p *member) codedRow() int {
	if p.FP8 == 0 || p.FP8&ir.Invariant != 0 && (p.Mark() != nil || p.unit.Compute != ir.BFloat16) {
		return 0
	}
	whole := p.extent().Whole
	return whole.Dim(-1)
}

func (u *Unit) travelsInFP8() bool {
	return slices.ContainsFunc(u.params, func(p *member) bool { return p.codedRow() > 0 })
}

// codesOf names, among a call's loans, that of a unit's codes. It serves only the module's training passes.
type codesOf struct{ *Unit }

// lastingCodes is lastingLoan for a training pass of a unit that never reshards. It is nil if there is nothing to gain.
func (c context) lastingCodes(u *Unit) *engine.Loan {
	loans, key := c.CallLoans(), codesOf{u}
	if loans == nil || !c.Taping() || !u.travelsInFP8() {
		return nil
	}
	if loans[key] == nil && loans[u] == nil && !c.keepsBetweenCalls(u) {
		loans[key] = c.lend(&unitUse{unit: u, inFP8: true}, false, true)
	}
	return loans[key]
}

// gatherInFP8 is the end of gatherBundles for a unit that has such weights. Their codes travel in their places, and their scales
// after all the others. The compiler has products read those, and drops the widening.
func (c context) gatherInFP8(u *Unit, shares []ir.Val, purpose ir.Purpose, flags ir.Flags) []*engine.Value {
	labels, dtypes := slices.Clone(u.gathers.Labels), make([]ir.DType, len(u.bundles))
	for i, b := range u.bundles {
		if row := b.params[0].codedRow(); row > 0 {
			codes, scales := c.ToFP8(c.Reshape(shares[i], ir.Dims(b.share/row, row)), ir.Float8E4M3)
			shares[i], dtypes[i] = c.flatten(codes), shares[i].Type().DType
			shares, labels = append(shares, c.flatten(scales)), append(labels, labels[i]+".scales")
			labels[i] += ".codes"
		}
	}
	all := slices.Clone(c.Multi(ir.AllGather, ir.Attrs{Ranks: u.Shard.Ranks(purpose, labels...), Flags: flags}, shares...))
	whole, scales := make([]*engine.Value, len(u.params)), all[len(u.bundles):]
	for i, b := range u.bundles {
		row := b.params[0].codedRow()
		for j, p := range b.params {
			shape := p.extent().Whole
			v := c.cutOut(all[i], b.offsets[j], shape)
			if row > 0 {
				v = c.With(ir.FromFP8, ir.Attrs{DType: dtypes[i]}, v, c.cutOut(scales[0], b.offsets[j]/row, shape.With(-1, 1))).(*engine.Value)
			}
			whole[p.part] = v
		}
		if row > 0 {
			scales = scales[1:]
		}
	}
	return whole
}
