package passes

import (
	"slices"
	"sort"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// longestWait is how many steps of their own a thin product may wait through for its operand.
const longestWait = 24

// shedOperands stops saving an activation that only thin products read in the backward pass, such as the input of a
// frozen layer with an adapter. The backward pass reads what that was computed from anyway, a little later. So the
// products wait for that kernel, which writes the activation again for the price of the store. A lean plan does so for all
// products. Every result keeps its bits.
func shedOperands(g *ir.Graph, opts *Options) *ir.Graph {
	if opts.Mode != Fused {
		return g
	}
	ratio := thinness
	if opts.Stress > 0 || opts.choice.lean {
		ratio = 0
	}
	after, shed, repeated := findShed(g, ratio)
	if len(shed) == 0 {
		return g
	}
	r := newRewriter(g)
	moved := r.rewrite(postponed(g, after), r.keep)
	isShed, isRepeated := map[*ir.Value]bool{}, map[*ir.Value]bool{}
	for _, v := range repeated {
		isShed[r.value(v)], isRepeated[r.value(v)] = shed[v], true
	}
	return computeAgain(moved, func(v *ir.Value) bool { return isShed[v] }, func(v *ir.Value) bool { return isRepeated[v] })
}

// findShed returns the ID of the node that each product waits for, the values that are no longer saved, and all that is computed
// again for those. The ratio is that of wideOperand.
func findShed(g *ir.Graph, ratio int) (after map[*ir.Node]int, shed map[*ir.Value]bool, repeated []*ir.Value) {
	var candidates []*ir.Value
	for _, n := range g.Nodes {
		if v := wideOperand(n, ratio); v != nil {
			candidates = append(candidates, v)
		}
	}
	if candidates == nil {
		return nil, nil, nil
	}
	s := newShedder(g)
	after, shed = map[*ir.Node]int{}, map[*ir.Value]bool{}
	for _, v := range candidates {
		products, tried := s.readers[v], s.tried[v]
		s.tried[v] = true
		if tried || slices.ContainsFunc(products, func(n *ir.Node) bool { return wideOperand(n, ratio) != v }) {
			continue
		}
		cone, anchor := s.coneOf(v)
		if end := s.endOfNextRead(anchor, products); end > 0 {
			for _, n := range products {
				after[n] = end
			}
			shed[v], repeated = true, append(repeated, cone...)
		}
	}
	return after, shed, repeated
}

// wideOperand is the elementwise result of the forward pass that a thin product of the backward pass reads whole, or nil.
// It has ratio times as many elements as the other operand, and as the result.
func wideOperand(n *ir.Node, ratio int) *ir.Value {
	if n.Op != ir.MatMul || !isLate(n) {
		return nil
	}
	for i, operand := range n.In[:2] {
		v, others := storedValue(operand), max(n.In[1-i].Of.Elements(), n.Out[0].Of.Elements())
		if isRepeatable(v) && v.Of.Elements() == operand.Of.Elements() && others*ratio <= v.Of.Elements() {
			return v
		}
	}
	return nil
}

func isRepeatable(v *ir.Value) bool { return v.Node.Op.IsElementwise() && canRepeat(v.Node) }

type shedder struct {
	regathers
	epochs  []int
	readers map[*ir.Value][]*ir.Node // in the backward pass, in order
	tried   map[*ir.Value]bool       // outputs count, since they stay in any case
}

func newShedder(g *ir.Graph) *shedder {
	s := &shedder{regathers: findRegathers(g), readers: map[*ir.Value][]*ir.Node{}, tried: map[*ir.Value]bool{}}
	s.epochs, _ = epochsOf(g)
	for _, n := range g.Nodes {
		if isLate(n) && !isTransparent(n) {
			for _, v := range n.In {
				s.readers[storedValue(v)] = append(s.readers[storedValue(v)], n)
			}
		}
	}
	for _, out := range g.Outputs {
		s.tried[storedValue(out.Value)] = true
	}
	return s
}

// coneOf lists the values to compute again for root, and names the largest saved activation that they read. That is nil
// if they would keep anything else of some size in memory.
func (s *shedder) coneOf(root *ir.Value) (cone []*ir.Value, anchor *ir.Value) {
	cone = []*ir.Value{root}
	for i := 0; i < len(cone); i++ {
		for _, operand := range cone[i].Node.In {
			v := storedValue(operand)
			gathers := s.regathers[v]
			switch {
			case v.Node.Op.IsSource() || slices.Contains(cone, v):
			case gathers != nil && (len(*gathers) > 1 || s.readers[v] != nil):
			case s.readers[v] != nil:
				if v.Of.Elements() >= root.Of.Elements() && (anchor == nil || v.Of.Bytes() > anchor.Of.Bytes()) {
					anchor = v
				}
			case v.Of.Bytes() <= root.Of.Bytes()/32: // a bias, or a row's statistics
			case isRepeatable(v) && len(cone) < largestCone:
				cone = append(cone, v)
			default:
				return nil, nil
			}
		}
	}
	return cone, anchor
}

// endOfNextRead is the ID of the last fusible node in the first kernels that read anchor after the products. It is zero if
// there are none soon.
func (s *shedder) endOfNextRead(anchor *ir.Value, products []*ir.Node) int {
	readers, first, last := s.readers[anchor], products[0], products[len(products)-1]
	next := sort.Search(len(readers), func(i int) bool { return readers[i].ID > last.ID })
	if next == len(readers) || !lower.IsFusible(readers[next]) {
		return 0
	}
	epoch := s.epochs[readers[next].ID]
	if epoch > s.epochs[first.ID]+2*longestWait {
		return 0
	}
	return sort.SearchInts(s.epochs, epoch+1) - 1
}
