package engine

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// unitUse is one gathering of a unit for a forward pass.
type unitUse struct {
	unit     *Unit
	regather bool
	recipe   *recipe
	params   []*Value
	// handles are the ready views of the parameters, which end with the use. An implicit use leaves them to their scopes.
	handles  []*Value
	implicit bool
}

func (c *Context) newUse(u *Unit, regather bool) *unitUse {
	use := &unitUse{unit: u, regather: regather}
	use.recipe = &recipe{use: use, holder: c.newNode(0, 0)}
	use.params = c.gather(u)
	return use
}

func (use *unitUse) adopt(v *Value) {
	if v.storage != nil && !use.implicit {
		use.handles = append(use.handles, v)
	}
}

// end frees the gathered parameters, unless the module's result is a view of one.
func (use *unitUse) end(result *Value) {
	for _, v := range slices.Concat(use.params, use.handles) {
		if v != result && !v.kept {
			v.drop()
		}
	}
	use.params, use.handles, use.implicit = nil, nil, true
}

func (u *Unit) dropImplicitUse() {
	if u.implicit != nil {
		u.implicit.end(nil)
		u.implicit = nil
	}
}

// useOf finds a unit's gathered parameters. Outside its module's boundary they stay until they change, or until the
// backward pass ends.
func (c *Context) useOf(u *Unit) *unitUse {
	for e := c.entered; e != nil; e = e.outer {
		if e.use != nil && e.use.unit == u {
			return e.use
		}
	}
	use := u.implicit
	if c.trace != nil {
		use = c.trace.uses[u]
	}
	if use == nil {
		use = c.newUse(u, u.Reshard == Always)
		if use.implicit = true; c.trace != nil {
			c.trace.uses[u] = use
		} else {
			u.implicit = use
		}
	}
	return use
}

func (c *Context) gathered(p *Param) *Value {
	use := c.useOf(p.unit)
	v := c.own(use.params[p.part].hold())
	v.recipe, v.portion = use.recipe, int32(p.part)
	use.adopt(v)
	return v
}

// gather returns a unit's whole parameters in the dtype of compute, for the caller to drop.
func (c *Context) gather(u *Unit) []*Value {
	held := make([]*Value, len(u.params))
	c.Scope(func() {
		c.noGrad, c.region = true, nil
		for i, v := range c.gatherBundles(u) {
			held[i] = v.hold()
		}
	})
	return held
}

func (c *Context) gatherBundles(u *Unit) []*Value {
	bundles := u.bundles
	shares, labels := make([]ir.Val, len(bundles)), make([]string, len(bundles))
	for i := range bundles {
		b := &bundles[i]
		if labels[i] = b.label(); !u.Flat {
			shares[i] = c.flatten(c.stored(b.params[0]))
			continue
		}
		share := laidOut{Context: c}
		for j, p := range b.params {
			v := c.stored(p)
			if share.dtype = v.of.DType; p.extent.Count > 0 {
				share.put(v, u.offsetInShare(b, j))
			}
		}
		shares[i] = share.join(b.share)
	}
	whole := make([]*Value, len(u.params))
	for i, all := range slices.Clone(c.Multi(ir.AllGather, ir.Attrs{Ranks: u.Shard.Ranks(labels)}, shares...)) {
		for j, p := range bundles[i].params {
			start := bundles[i].offsets[j]
			whole[p.part] = c.Reshape(c.Slice(all, 0, start, start+p.extent.Whole.Elements()), p.extent.Whole).(*Value)
		}
	}
	return whole
}

// Whole gathers a tensor that is sharded like a parameter, such as its stored part or its gradient. Every rank of the
// parameter's group must call it.
func (c *Context) Whole(p *Param, local *Value) (whole *Value) {
	u := p.unit
	if local.of.Shape != p.of.Shape {
		c.FailOn("gather", []*Value{local}, "this rank's part of %s is %s", p.Name(), p.of.Shape)
	}
	if u == nil || u.Shard == nil {
		return local
	}
	c.NoGrad(func() {
		// The parts differ in length in the flat layout, so each rank lays its own into zeros, and they are summed.
		n := p.extent.Whole.Elements()
		all := laidOut{Context: c, dtype: local.of.DType}
		if p.extent.Count > 0 {
			all.put(c.Slice(c.flatten(local), 0, 0, p.extent.Count), p.extent.Start)
		}
		whole = c.Reshape(c.With(ir.AllReduce, ir.Attrs{Ranks: u.Shard.Ranks(nil)}, all.join(n)), p.extent.Whole).(*Value)
	})
	return whole
}
