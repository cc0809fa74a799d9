package place

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// method is how an op runs on a mesh, for operands of some types and layouts.
type method struct {
	in, out []*Layout // of the local op's operands and results
	final   *Layout   // that its first result is then brought to
	// The gradients of operands and results lie as these say. They are nil if the op's rule takes whole tensors instead.
	inGrads, outGrads []*Layout
	// across says that some dimension cuts an axis which the op's Dims couple, and so that it needs its case in special.go.
	across bool
}

// option is a way for an op to run along one dimension of a mesh.
type option struct {
	in, out []cut
	divides bool // each rank does a part of the work
	across  bool
	bias    float64 // against it, as a part of the result's bytes
}

// chooser finds an op's method, one dimension after another.
type chooser struct {
	*Mesh
	op      ir.Op
	attrs   *ir.Attrs
	in, out []*ir.Type
	now     []*Layout // of the operands
	rule    ir.DimRule
	chosen  []*option // by dimension; nil until chosen
}

// mostMethods bounds the cache of a program whose shapes keep changing.
const mostMethods = 1 << 14

// methodFor takes operands that suit the op.
func (m *Mesh) methodFor(op ir.Op, a *ir.Attrs, in []*ir.Type, now []*Layout, out []ir.Type) *method {
	var room [512]byte
	bounded := *a
	bounded.Shape = a.Shape.AtBound()
	key := bounded.AppendKey(append(room[:0], byte(op)))
	for i, t := range in {
		key = append(m.appendType(key, t), now[i].key...)
	}
	key = m.appendType(key, &out[0])
	m.mu.Lock()
	defer m.mu.Unlock()
	if known := m.methods[string(key)]; known != nil {
		return known
	}
	if len(m.methods) == mostMethods {
		clear(m.methods)
	}
	h := &chooser{Mesh: m, op: op, attrs: a, in: in, now: now, chosen: make([]*option, len(m.groups))}
	for i := range out {
		h.out = append(h.out, &out[i])
	}
	if !op.IsCollective() {
		h.rule = ir.Dimensions(op, a, in, h.out)
	} else if op == ir.AllToAllRows && a.Has(ir.Moves) { // the other ranks must choose alike, whatever rows they have
		columns := &ir.Factor{Cut: ir.Parallel, Size: in[0].Dim(1), In: ir.AxisOf{0: 1}, Out: ir.AxisOf{0: 1}}
		for dim := range h.chosen {
			h.chosen[dim] = h.fresh(dim, columns)
		}
	}
	m.methods[string(key)] = h.choose()
	return m.methods[string(key)]
}

// appendType appends all of a type that a choice may depend on.
func (m *Mesh) appendType(key []byte, t *ir.Type) []byte {
	shape := t.AtBound()
	key = append(key, byte(t.DType), byte(shape.Rank()), byte(t.VaryingAxis()))
	if t.Varies() && m.canCutRows(&t.Shape) {
		key[len(key)-1] |= ir.MaxRank
	}
	for _, n := range shape.Slice() {
		key = binary.AppendUvarint(key, uint64(n))
	}
	return key
}

// choose first settles the dimension that costs least, so that the others make their cuts within those that stay.
func (h *chooser) choose() *method {
	for slices.Contains(h.chosen, nil) {
		var best *option
		bestDim, least := 0, math.Inf(1)
		for dim, done := range slices.Backward(h.chosen) {
			if done != nil {
				continue
			}
			for _, o := range h.options(dim) {
				if cost := h.cost(dim, o); cost < least {
					best, bestDim, least = o, dim, cost
				}
			}
		}
		h.chosen[bestDim] = best
	}
	return h.method()
}

func (h *chooser) blank() *option {
	return &option{in: make([]cut, len(h.in)), out: make([]cut, len(h.out))}
}

// options lists the ways to run along a dimension. The last, which every op has, is on whole operands.
func (h *chooser) options(dim int) (list []*option) {
	if !slices.ContainsFunc(h.now, func(l *Layout) bool { return l.cuts[dim].kind != whole }) {
		return []*option{h.blank()}
	}
	list = append(list, h.onTerms(dim))
	for i, l := range h.now {
		if k := l.cuts[dim]; k.kind == pieces {
			list = append(list, h.following(dim, i, k))
		}
	}
	for i := range h.rule {
		if f := &h.rule[i]; f.Cut != ir.Coupled && len(f.In) > 0 && h.op != ir.Broadcast {
			list = append(list, h.fresh(dim, f))
		}
	}
	return append(slices.DeleteFunc(list, func(o *option) bool { return o == nil || !h.allows(dim, o) }), h.blank())
}

// onTerms leaves sums for later, if the op is linear and makes them no larger.
func (h *chooser) onTerms(dim int) *option {
	from, to := h.in[0].DType, h.out[0].DType
	switch h.op {
	case ir.Reshape, ir.Permute, ir.Slice, ir.Flip, ir.Barrier, ir.Neg, ir.Add, ir.Sub, ir.Sum, ir.Concat:
	case ir.Cast:
		if !from.IsFloat() || !to.IsFloat() || to.Size() > from.Size() || !ir.Trains(to) {
			return nil
		}
	default:
		return nil
	}
	sum := summed
	for _, l := range h.now {
		if l.cuts[dim].kind != terms {
			return nil
		}
		sum.rounded = sum.rounded || l.cuts[dim].rounded
	}
	o := h.blank()
	o.in, o.out[0] = slices.Repeat([]cut{sum}, len(h.in)), sum
	return o
}

// following keeps an operand's cut, and cuts the others to match.
func (h *chooser) following(dim, operand int, k cut) *option {
	if k.pattern != nil {
		switch {
		case h.op == ir.Reshape:
			return h.reshaped(k)
		case h.op == ir.Slice && k.axis == h.attrs.Axis:
			return &option{in: []cut{k}, out: []cut{piecesOf(k.axis, k.pattern.over(h.attrs.Start, h.attrs.End).shortest())}, divides: true}
		case h.op == ir.Concat && k.axis == h.attrs.Axis:
			return h.joined(dim)
		}
	}
	f := h.rule.OfOperand(operand, k.axis)
	if f == nil {
		return nil
	}
	if f.Cut != ir.Coupled {
		o := h.along(f, k.pattern, h.in[operand].Dim(k.axis))
		if o != nil && k.axis == h.in[operand].Rank()-1 {
			o.bias = 1e-3 // see fresh
		}
		return o
	}
	loose := *f
	loose.Cut = cutAcross(h.op, h.in)
	if loose.Cut == ir.Coupled {
		return nil
	}
	o := h.along(&loose, k.pattern, h.in[operand].Dim(k.axis))
	if o != nil {
		o.across = true
	}
	return o
}

func piecesOf(axis int, p pattern) cut { return cut{kind: pieces, axis: axis, pattern: p} }

// along cuts a factor as a pattern cuts an axis of some length. It is nil if that would split a block.
func (h *chooser) along(f *ir.Factor, p pattern, length int) *option {
	if p != nil {
		p = p.rescaled(f.Size, length)
		if p == nil {
			return nil
		}
	}
	o := h.blank()
	o.divides = true
	assign := func(cuts []cut, types []*ir.Type, axes ir.AxisOf, others cut) bool {
		for i, t := range types {
			axis, has := axes[i]
			switch {
			case !has:
				cuts[i] = others
			case (axis == t.VaryingAxis()) != (p == nil):
				return false
			default:
				cuts[i] = piecesOf(axis, p.rescaled(t.Dim(axis), f.Size))
			}
		}
		return true
	}
	var operands cut
	if f.Addends {
		operands = summed
	}
	results := map[ir.Cut]cut{ir.Summed: summed, ir.Maxed: {kind: terms, by: ir.RankMax}}[f.Cut]
	if !assign(o.in, h.in, f.In, operands) || !assign(o.out, h.out, f.Out, results) {
		return nil
	}
	return o
}

// fresh cuts a factor evenly. Models mostly couple their last axis, so it would rather cut another, and the first of those.
func (h *chooser) fresh(dim int, f *ir.Factor) *option {
	operand := 0
	for ; ; operand++ {
		if _, has := f.In[operand]; has {
			break
		}
	}
	t, axis := h.in[operand], f.In[operand]
	var p pattern
	if axis != t.VaryingAxis() {
		within := h.sieves(h.column(operand, dim, cut{}), axis, dim)
		for i := range within {
			within[i].pattern = within[i].rescaled(f.Size, t.Dim(axis))
			if within[i].pattern == nil {
				return nil
			}
		}
		p = evenly(f.Size, h.ranks(dim), within)
	}
	o := h.along(f, p, f.Size)
	if o == nil {
		return nil
	}
	o.bias = 1e-6 * float64(1+axis)
	if result, has := f.Out[0]; has && result > 0 && result == h.out[0].Rank()-1 {
		o.bias = 0.25
	}
	return o
}

// reshaped finds the axis of the result that has the same elements of each rank. That may be an inner one of those that the
// reshape joins or makes, where the op's Dims have only the outer.
func (h *chooser) reshaped(k cut) *option {
	x, y := h.in[0], h.out[0]
	if k.axis < x.VaryingAxis() {
		return nil
	}
	for axis := y.Rank() - 1; axis > y.VaryingAxis(); axis-- {
		p := k.pattern.rescaled(x.Span(k.axis+1, x.Rank()), y.Span(axis+1, y.Rank()))
		if p != nil && y.Dim(axis)%p.period() == 0 {
			return &option{in: []cut{k}, out: []cut{piecesOf(axis, p)}, divides: true}
		}
	}
	return nil
}

// joined concatenates along an axis that is cut: each rank joins its parts.
func (h *chooser) joined(dim int) *option {
	o, axis := h.blank(), h.attrs.Axis
	var all pattern
	for i, t := range h.in {
		o.in[i] = h.now[i].cuts[dim]
		if !o.in[i].isAlong(axis) {
			o.in[i] = piecesOf(axis, evenly(t.Dim(axis), h.ranks(dim), h.sieves(h.column(i, dim, cut{}), axis, dim)))
		}
		for _, r := range o.in[i].pattern.over(0, t.Dim(axis)) {
			all = all.add(r.length, r.owner)
		}
	}
	o.out[0], o.divides = piecesOf(axis, all.shortest()), true
	return o
}

// column is the cuts of an operand, or past those of a result, as chosen so far, with one more.
func (h *chooser) column(tensor, dim int, k cut) []cut {
	cuts := make([]cut, len(h.chosen))
	for i, o := range h.chosen {
		if o != nil {
			cuts[i] = slices.Concat(o.in, o.out)[tensor]
		}
	}
	if dim >= 0 {
		cuts[dim] = k
	}
	return cuts
}

// allows reports whether an option leaves every rank a part of each tensor.
func (h *chooser) allows(dim int, o *option) bool {
	types := slices.Concat(h.in, h.out)
	for i, k := range slices.Concat(o.in, o.out) {
		if k.kind == terms && types[i].DType == ir.Bool || !h.fits(h.column(i, dim, k), &types[i].Shape) {
			return false
		}
	}
	return true
}

func bytesOf(t *ir.Type) float64 { return float64(t.Room()) }

// cost is the bytes that travel, now or when terms are added up, and a part of those that the busiest rank writes.
func (h *chooser) cost(dim int, o *option) (cost float64) {
	const work, firmness = 0.25, 1 << 20
	busiest := 1.0
	for i, to := range o.in {
		from, bytes := h.now[i].cuts[dim], bytesOf(h.in[i])
		if h.now[i].firm {
			bytes *= firmness
		}
		switch {
		case from.kind == whole || from.equal(to):
		case from.kind == terms && to.kind == whole:
			cost += 2 * bytes
		case from.kind == pieces && to.kind == pieces && from.axis != to.axis:
			cost += bytes / float64(h.ranks(dim))
		default:
			cost += bytes
		}
		if to.kind == pieces {
			busiest = h.largestShare(dim, h.column(i, dim, to), h.in[i])
		}
	}
	if !o.divides && o.out[0].kind == terms {
		return 0
	}
	for i, k := range o.out {
		if k.kind == terms {
			cost += bytesOf(h.out[i])
		}
	}
	return cost + bytesOf(h.out[0])*(work*busiest+o.bias)
}

// largestShare is what the busiest rank keeps of the work that the other dimensions leave it.
func (h *chooser) largestShare(dim int, cuts []cut, t *ir.Type) float64 {
	axis := cuts[dim].axis
	if axis == t.VaryingAxis() {
		return 1 / float64(h.ranks(dim))
	}
	_, after := extremes(t.Dim(axis), h.sieves(cuts, axis, -1))
	_, before := extremes(t.Dim(axis), h.sieves(cuts, axis, dim))
	return float64(after) / float64(before)
}

// method puts the chosen options together.
func (h *chooser) method() *method {
	m, firm := new(method), true
	for _, l := range h.now {
		firm = firm && (l.firm || l.isWhole() && h.op.IsElementwise())
	}
	// Views and casts leave a gradient as it lies, so that terms from several readers are added before they travel.
	mirrors := h.op == ir.Slice || !h.op.IsView() && h.op != ir.Cast
	for _, o := range h.chosen {
		m.across = m.across || o.across
		// A result that all ranks compute, or a maximum, would give each of them the whole gradient.
		for i, k := range o.out {
			mirrors = mirrors && (i > 0 && !h.op.Def().AllDifferentiable || k.by == ir.RankSum && o.divides == (k.kind != whole))
		}
	}
	rounds := isFP8Product(h.op) && !h.attrs.Has(ir.Invariant)
	for i := range len(h.in) + len(h.out) {
		cuts := h.column(i, -1, cut{})
		grads := slices.Clone(cuts)
		for dim, k := range cuts {
			switch {
			case k.kind == terms:
				grads[dim], cuts[dim].rounded = cut{}, k.rounded || rounds
			case k.kind == whole && h.chosen[dim].divides && i < len(h.in):
				grads[dim] = cut{kind: terms, rounded: rounds}
			}
		}
		if i < len(h.in) {
			m.in, m.inGrads = append(m.in, h.layout(cuts, false)), append(m.inGrads, h.layout(grads, false))
		} else {
			m.out, m.outGrads = append(m.out, h.layout(cuts, firm)), append(m.outGrads, h.layout(grads, false))
		}
	}
	if !mirrors {
		m.inGrads, m.outGrads = nil, nil
	}
	m.final = h.restored(m.out[0])
	return m
}

// restored cuts the first result as the first operand was, where the op could not keep that cut, unless that was along
// the last axis. So attention gives positions back to the ranks that had them.
func (h *chooser) restored(l *Layout) *Layout {
	for dim, k := range h.now[0].cuts {
		f := h.rule.OfOperand(0, k.axis)
		if k.kind != pieces || f == nil || f.Cut != ir.Coupled || h.chosen[dim].across || k.axis == h.in[0].Rank()-1 {
			continue
		}
		axis, has := f.Out[0]
		if !has || h.out[0].Dim(axis) != h.in[0].Dim(k.axis) || (axis == h.out[0].VaryingAxis()) != (k.pattern == nil) {
			continue
		}
		if k := piecesOf(axis, k.pattern); h.fitsWith(l.cuts, dim, k, &h.out[0].Shape) {
			l = l.with(dim, k)
		}
	}
	return l
}
