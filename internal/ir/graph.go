package ir

import (
	"cmp"
	"fmt"
	"slices"
)

// Graph is a list of nodes, each after its operands.
type Graph struct {
	Nodes   []*Node
	Outputs []Output
	// Inputs is the number of tensors that Input nodes may name.
	Inputs int
	// Layouts has the inputs that are not dense from the start of their memory.
	Layouts map[int]Layout
	// Spare, if not nil, has memory for AddLike. The graphs of one compile share it.
	Spare *Spare
}

// Spare is nodes with one result, of graphs that nothing reads any more. Each pass copies its graph, and new memory would be
// most of the cost of that.
type Spare []*Node

// Discard gives the graph's nodes to its Spare. Nothing may use them, or their values, afterwards.
func (g *Graph) Discard() {
	for _, n := range slices.Backward(g.Nodes) {
		if len(n.Out) == 1 && g.Spare != nil {
			*g.Spare = append(*g.Spare, n)
		}
	}
	g.Nodes, g.Outputs = nil, nil
}

// Output is a value that outlives a run.
type Output struct {
	Value *Value
	// Over is the number of the input whose memory the value must end in, or Fresh.
	Over int
}

// Fresh is the Over of an output that gets memory of its own.
const Fresh = -1

// Node is one use of an op.
type Node struct {
	ID    int // the place in Graph.Nodes
	Op    Op
	Attrs Attrs
	In    []*Value
	Out   []*Value
	Site  *Site
	// Origin is the ID that the node, or the op that it is a part of, had when the graph was captured.
	Origin int
}

// Value is one result of a node.
type Value struct {
	Node  *Node
	Index int
	Of    Type
}

// Type implements Val.
func (v *Value) Type() *Type { return &v.Of }

// Is reports whether the op produces v.
func (v *Value) Is(op Op) bool { return v.Node.Op == op }

// TypesOf lists the types of values.
func TypesOf(values []*Value) []*Type {
	types := make([]*Type, len(values))
	for i, v := range values {
		types[i] = &v.Of
	}
	return types
}

// Add appends a node, after checking its operands.
func (g *Graph) Add(op Op, a *Attrs, site *Site, in ...*Value) (*Node, error) {
	types := TypesOf(in)
	out, err := Infer(op, a, types)
	if err != nil {
		return nil, fmt.Errorf("%s of %v: %w", op, types, err)
	}
	node := &Node{ID: len(g.Nodes), Op: op, Attrs: *a, In: slices.Clone(in), Out: make([]*Value, len(out)), Site: site}
	node.Origin = node.ID
	for i, t := range out {
		node.Out[i] = &Value{node, i, t}
	}
	g.Nodes = append(g.Nodes, node)
	return node, nil
}

// AddLike appends a copy of a node, on operands of the same types, and keeps their slice. Passes carry most nodes over
// unchanged, so it infers nothing, and allocates at most once for a node with one result.
func (g *Graph) AddLike(old *Node, in []*Value) *Node {
	if spare := g.Spare; spare != nil && len(*spare) > 0 && len(old.Out) == 1 {
		node := (*spare)[len(*spare)-1]
		out := node.Out
		*spare, *node = (*spare)[:len(*spare)-1], *old
		node.ID, node.In, node.Out, *out[0] = len(g.Nodes), in, out, Value{node, 0, old.Out[0].Of}
		g.Nodes = append(g.Nodes, node)
		return node
	}
	copied := &struct {
		Node
		first Value
		out   [1]*Value
	}{Node: *old}
	node := &copied.Node
	node.ID, node.In, node.Out = len(g.Nodes), in, copied.out[:0]
	for i, v := range old.Out {
		result := &copied.first
		if i > 0 {
			result = new(Value)
		}
		*result, node.Out = Value{node, i, v.Of}, append(node.Out, result)
	}
	g.Nodes = append(g.Nodes, node)
	return node
}

// HasEffect reports whether the node must run even if nothing uses its results.
// Another rank may need a collective's result, unless it gathers parameters, which all ranks read alike.
func (n *Node) HasEffect() bool {
	return n.Op == HostCall && len(n.Out) == 0 || n.Op.IsCollective() && !n.Serves(GatherParams)
}

// Serves reports whether the node is a collective with that purpose.
func (n *Node) Serves(p Purpose) bool { return n.Op.IsCollective() && n.Attrs.Ranks.Purpose == p }

// Prune removes the nodes that no output or effect needs.
func (g *Graph) Prune() {
	live := make([]bool, len(g.Nodes))
	for _, out := range g.Outputs {
		live[out.Value.Node.ID] = true
	}
	for _, n := range slices.Backward(g.Nodes) {
		live[n.ID] = live[n.ID] || n.HasEffect()
		if live[n.ID] {
			for _, v := range n.In {
				live[v.Node.ID] = true
			}
		}
	}
	g.Nodes = slices.DeleteFunc(g.Nodes, func(n *Node) bool { return !live[n.ID] })
	for id, n := range g.Nodes {
		n.ID = id
	}
}

// Verify checks the order of the nodes, their attributes and types, and the outputs.
func (g *Graph) Verify() error {
	defined := func(v *Value, before int) bool {
		return v.Node.ID < before && g.Nodes[v.Node.ID] == v.Node && v.Node.Out[v.Index] == v
	}
	for id, n := range g.Nodes {
		for i, v := range n.In {
			if n.ID != id || !defined(v, id) {
				return fmt.Errorf("node %d (%s): operand %d is not defined before it", id, n.Op, i)
			}
		}
		out, err := Infer(n.Op, &n.Attrs, TypesOf(n.In))
		if err = cmp.Or(err, n.Attrs.check(n.Op.Def())); err != nil {
			return fmt.Errorf("%s: %w", n, err)
		}
		if !slices.EqualFunc(out, n.Out, func(t Type, v *Value) bool { return t == v.Of }) {
			return fmt.Errorf("%s: the type rule gives %v", n, out)
		}
	}
	overwritten := map[int]bool{}
	for i, out := range g.Outputs {
		if !defined(out.Value, len(g.Nodes)) {
			return fmt.Errorf("output %d is not defined", i)
		}
		if out.Over != Fresh && (out.Over >= g.Inputs || overwritten[out.Over]) {
			return fmt.Errorf("output %d overwrites input %d, which is absent or taken", i, out.Over)
		}
		overwritten[out.Over] = true
	}
	return nil
}
