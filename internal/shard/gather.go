package shard

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/rng"
)

// unitUse is one gathering of a unit for a forward pass, and the lender of its parameters.
type unitUse struct {
	unit     *Unit
	loan     *engine.Loan
	versions []uint64 // of the parameters, when they were gathered
	reads    int      // a digest of the parameters that were read, or zero if none was
	fixed    bool     // see gather
	inFP8    bool     // the weights that allow it travel in FP8
}

func useOfLoan(loan *engine.Loan) *unitUse { return loan.Lender.(*unitUse) }

// Fetch implements engine.Lender.
func (use *unitUse) Fetch(c *engine.Context) []*engine.Value {
	return context{c}.gather(use)
}

func (c context) borrow(u *Unit, regather, implicit bool) *engine.Loan {
	return c.lend(&unitUse{unit: u, inFP8: !implicit && c.Taping()}, regather, implicit)
}

func (c context) lend(use *unitUse, regather, openEnded bool) *engine.Loan {
	use.loan = c.Borrow(use, regather, openEnded)
	use.versions = make([]uint64, len(use.unit.params))
	for i, p := range use.unit.params {
		use.versions[i] = c.Version(p.Param)
	}
	return use.loan
}

// NeedsBoundary implements engine.Unit.
func (u *Unit) NeedsBoundary() bool { return u.nested && u.Sharded }

// Enter implements engine.Unit.
func (u *Unit) Enter(c *engine.Context) *engine.Loan {
	if u.Shard == nil || len(u.params) == 0 || u.held != nil {
		return nil
	}
	if u.Reshard == Never {
		if loan := (context{c}).lastingCodes(u); loan != nil {
			return loan
		}
		return context{c}.lastingLoan(u)
	}
	return context{c}.borrow(u, u.Reshard == Always || u.Reshard == UnlessOutermost && u.nested, false)
}

// Leave implements engine.Unit. If the module has read no parameter on this rank, a graph still gathers them for its result,
// since other ranks may need this one's parts.
func (u *Unit) Leave(in *engine.Context, loan *engine.Loan, result *engine.Value) *engine.Value {
	c := context{in}
	if useOfLoan(loan).reads != 0 || result == nil || loan.Values == nil || !c.Recording() {
		return result
	}
	return c.dependingOn(result, c.Cast(c.Slice(c.flatten(loan.Values[0]), 0, 0, 1), result.Type().DType).(*engine.Value)).(*engine.Value)
}

// endLoans frees what has been gathered of the unit outside its module's boundary: in eager mode, and in c's compiled
// call if c is not nil.
func (u *Unit) endLoans(c *engine.Context) {
	if u.implicit != nil {
		u.implicit.End(nil)
		u.implicit = nil
	}
	if c != nil {
		for _, key := range []engine.Unit{u, codesOf{u}} {
			c.CallLoans()[key].End(nil)
			delete(c.CallLoans(), key)
		}
	}
}

// loanOf finds where a parameter has been gathered.
func (c context) loanOf(p *member) *engine.Loan {
	u := p.unit
	isCurrent := func(lender engine.Lender) bool {
		use := lender.(*unitUse)
		return use.unit == u && use.loan.Values != nil && use.versions[p.part] == c.Version(p.Param)
	}
	if loan := boundary.EnteredLoan(c.Context, isCurrent); loan != nil {
		return loan
	}
	return c.lastingLoan(u)
}

// lastingLoan serves reads outside the module's boundary, and all reads of a unit that never reshards. It ends when the
// unit changes, with the compiled call that has gathered it in its graph, and with a backward pass unless the unit never reshards.
func (c context) lastingLoan(u *Unit) *engine.Loan {
	if loans := c.CallLoans(); loans != nil {
		if loans[u] == nil && u.Reshard == Never && c.keepsBetweenCalls(u) {
			return u.implicit
		}
		if loans[u] == nil {
			loans[u] = c.borrow(u, u.Reshard == Always, true)
		}
		return loans[u]
	}
	if u.implicit == nil {
		u.implicit = c.borrow(u, u.Reshard == Always, true)
	}
	return u.implicit
}

// keepsBetweenCalls reports whether a compiled call can read the unit from outside itself, and gathers it there for a pass with
// no gradient, which is likely to be repeated. A pass that trains gathers in its graph, where that overlaps other work.
func (c context) keepsBetweenCalls(u *Unit) bool {
	if c.IsBudgeted() { // the plan decides how long weights stay
		u.endLoans(nil)
		return false
	}
	isBusy := func(p *member) bool { return c.HasWritten(p.Param) || HoldingOf(p.Param) != nil }
	if u.implicit == nil && !c.Taping() && !slices.ContainsFunc(u.params, isBusy) {
		c.Beforehand(func() { u.implicit = c.borrow(u, false, true) })
	}
	return u.implicit != nil
}

// gathered is the whole of a sharded parameter.
func (c context) gathered(p *member) *engine.Value {
	if p.unit.held != nil {
		return c.fromHeld(p)
	}
	loan := c.loanOf(p)
	use := useOfLoan(loan)
	use.reads = int(rng.Key(uint64(use.reads), uint64(p.part)) | 1)
	return c.Borrowed(loan, p.part)
}

// gather returns a unit's whole parameters in the dtype of compute, for the caller to drop. If it is fixed, the compiler
// neither moves it past another collective nor drops what this rank does not read.
func (c context) gather(use *unitUse) []*engine.Value {
	held := make([]*engine.Value, len(use.unit.params))
	c.untaped(func() {
		for i, v := range c.gatherBundles(use) {
			held[i] = v.Hold()
		}
	})
	return held
}

func (c context) untaped(f func()) { c.Untaped(func() *engine.Value { f(); return nil }) }

// gatherBundles is gather, with no hold on the results. It applies one collective for the whole unit.
func (c context) gatherBundles(use *unitUse) []*engine.Value {
	u, bundles := use.unit, use.unit.bundles
	if u.gathers == nil {
		labels := make([]string, len(bundles))
		for i := range bundles {
			labels[i] = u.bundleLabel(&bundles[i], nil)
		}
		u.gathers = u.Shard.Ranks(ir.GatherParams, labels...)
	}
	shares := make([]ir.Val, len(bundles))
	for i := range bundles {
		if u.Flat {
			shares[i] = c.flatShare(u, &bundles[i])
		} else {
			shares[i] = c.flatten(c.stored(bundles[i].params[0]))
		}
	}
	// An update waits for its reduction only on the ranks that store a part of it, so only those would hold a gather back.
	pinned := u.Flat && slices.ContainsFunc(u.params, func(p *member) bool { return c.HasWritten(p.Param) })
	a, whole := ir.Attrs{Ranks: u.gathers, Flags: ir.Pinned.If(pinned)}, make([]*engine.Value, len(u.params))
	if use.fixed {
		a = ir.Attrs{Ranks: u.Shard.Ranks(ir.Activations, u.gathers.Labels...)}
	}
	if use.inFP8 && u.travelsInFP8() {
		return c.gatherInFP8(u, shares, a.Ranks.Purpose, a.Flags)
	}
	for i, all := range slices.Clone(c.Multi(ir.AllGather, a, shares...)) {
		for j, p := range bundles[i].params {
			whole[p.part] = c.cutOut(all, bundles[i].offsets[j], p.extent().Whole)
		}
	}
	return whole
}

// cutOut is the tensor that starts at an element of a gathered bundle.
func (c context) cutOut(all ir.Val, start int, shape ir.Shape) *engine.Value {
	return c.Reshape(c.Slice(all, 0, start, start+shape.Elements()), shape).(*engine.Value)
}

// flatShare lays out this rank's share of a flat buffer.
func (c context) flatShare(u *Unit, b *bundle) ir.Val {
	var written []*engine.Value
	for _, p := range b.params {
		if c.HasWritten(p.Param) {
			written = append(written, c.stored(p))
		}
	}
	c.AwaitIfEager(written...)
	share := laidOut{context: c}
	for j, p := range b.params {
		v := c.stored(p)
		share.dtype = v.Type().DType
		if p.extent().Count > 0 {
			// Without the barrier the compiler would keep one copy of every share for all of its gathers.
			share.put(c.Do(ir.Barrier, v), u.offsetInShare(b, j))
		}
	}
	joined := share.join(b.share)
	if len(share.parts) == 1 && c.Recording() {
		// What a graph break keeps depends on the ops before it, so every rank records one here. It compiles to nothing.
		joined = c.With(ir.Cast, ir.Attrs{DType: share.dtype}, joined)
	}
	return c.dependingOn(joined, written...)
}

// Whole gathers a tensor that is sharded like a parameter, such as its stored part or its gradient. Every rank of the
// parameter's group must call it.
func Whole(in *engine.Context, param *engine.Param, local *engine.Value) *engine.Value {
	c := context{in}
	c.Use("gather", local)
	if want := param.Var().Type().Shape; local.Session() != param.Session() || !local.Type().SameSize(&want) {
		c.FailOn("gather", []*engine.Value{local}, "this rank's part of %s is %s, in the parameter's session", param.Name(), want)
	}
	if HoldingOf(param) != nil {
		return c.wholeFromHolder(param, local.Type().DType, func() *engine.Value { return c.wholeInUnit(param, local) })
	}
	return c.wholeInUnit(param, local)
}

func (c context) wholeInUnit(param *engine.Param, local *engine.Value) *engine.Value {
	p, u := memberOf(param), UnitOf(param)
	if u == nil || u.Shard == nil {
		return local
	}
	return c.Untaped(func() *engine.Value {
		var all ir.Val
		if u.Flat {
			all = c.joinUneven(u, p, local)
		} else {
			all = c.With(ir.AllGather, ir.Attrs{Ranks: u.Shard.Ranks(ir.Activations, u.label(p))}, c.flatten(local))
		}
		return c.cutOut(all, 0, p.extent().Whole)
	})
}

// joinUneven joins the parts of a parameter in a flat buffer. They differ in length, and most ranks may have none, so
// each owner sends its own.
func (c context) joinUneven(u *Unit, p *member, local *engine.Value) ir.Val {
	b, index, all := &u.bundles[u.places[p.part].bundle], u.places[p.part].index, laidOut{context: c}
	c.AwaitIfEager(local)
	for rank := range u.Shard.Comm.Size() {
		start, count := b.rangeOf(index, rank)
		if count == 0 {
			continue
		}
		a, part := ir.Attrs{Ranks: u.Shard.Ranks(ir.Activations, u.label(p)), Root: rank, Flags: ir.IsRoot.If(rank == u.Shard.Comm.Rank())}, ir.Val(local)
		if !a.Has(ir.IsRoot) {
			part = c.Full(local.Type().DType, ir.Dims(count), 0)
		}
		all.put(c.With(ir.BroadcastFrom, a, c.dependingOn(part, local)), start)
	}
	return all.join(p.elements())
}
