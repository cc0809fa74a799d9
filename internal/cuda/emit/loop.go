package emit

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// Loop returns the launches that run a fused kernel, in order. There is rarely more than one.
func Loop(k *loop.Kernel, arch Arch) (launches []Launch) {
	for _, part := range split(k) {
		n := analyze(simplify(part))
		launches = append(launches, generate(n, n.mapping(arch)))
	}
	return launches
}

func hasStore(k *loop.Kernel, kind loop.StoreKind) bool {
	return slices.ContainsFunc(k.Stores, func(s loop.Store) bool { return s.Kind == kind })
}

func hasReduce(k *loop.Kernel) bool {
	return slices.ContainsFunc(k.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Reduce })
}

// mayAlias reports whether some other argument is allowed to be the same memory as argument i.
func mayAlias(k *loop.Kernel, i int) bool {
	a := k.Args[i]
	return slices.ContainsFunc(k.Args, func(b loop.Arg) bool {
		return a.Written != b.Written && a.DType.Size() == b.DType.Size() && a.Col == b.Col && slices.Equal(a.Rows, b.Rows)
	})
}

// split moves row stores to a later launch if they could overwrite what other blocks of the same row still read.
func split(k *loop.Kernel) []*loop.Kernel {
	isRow := func(s loop.Store) bool { return s.Kind == loop.Row }
	if k.Cols == 1 || hasReduce(k) || !slices.ContainsFunc(k.Stores, func(s loop.Store) bool { return isRow(s) && mayAlias(k, s.Arg) }) {
		return []*loop.Kernel{k}
	}
	points, rows := *k, *k
	points.Stores = slices.DeleteFunc(slices.Clone(k.Stores), isRow)
	rows.Stores = slices.DeleteFunc(slices.Clone(k.Stores), func(s loop.Store) bool { return !isRow(s) })
	rows.Cols, rows.Group = 1, 0
	if len(points.Stores) == 0 {
		return []*loop.Kernel{&rows}
	}
	return []*loop.Kernel{&points, &rows}
}

// simplify returns a copy without dimensions of one, and with the longest rows that mean the same. A dimension that
// varies stays as it is.
func simplify(original *loop.Kernel) *loop.Kernel {
	k := *original
	k.Rows, k.Args, k.Instrs, k.Stores = slices.Clone(k.Rows), slices.Clone(k.Args), slices.Clone(k.Instrs), slices.Clone(k.Stores)
	roundOnce(&k, ir.IsFP8)
	var all []*loop.Strides
	for i := range k.Args {
		all = append(all, &k.Args[i].Strides)
	}
	for i := range k.Instrs {
		if k.Instrs[i].Kind == loop.Index {
			all = append(all, &k.Instrs[i].Strides)
		}
	}
	for _, s := range all {
		s.Rows = append(slices.Clone(s.Rows), make([]int, len(k.Rows)-len(s.Rows))...)
		if k.Cols == 1 {
			s.Col = 0
		}
	}
	drop := func(d int) {
		k.Rows = slices.Delete(k.Rows, d, d+1)
		for _, s := range all {
			s.Rows = slices.Delete(s.Rows, d, d+1)
		}
	}
	firstFixed := 0
	if k.RowsVary {
		firstFixed = 1
	}
	for d := len(k.Rows) - 1; d >= firstFixed; d-- {
		if k.Rows[d] == 1 {
			drop(d)
		}
	}
	if hasReduce(&k) || hasStore(&k, loop.Column) || k.Cols > 1 && hasStore(&k, loop.Row) {
		return &k
	}
	for i, s := range k.Stores {
		if s.Kind == loop.Row {
			k.Stores[i].Kind = loop.Element
		}
	}
	for d := len(k.Rows) - 1; d >= firstFixed; d-- {
		if k.Cols == 1 {
			for _, s := range all {
				s.Col = s.Rows[d]
			}
		} else if slices.ContainsFunc(all, func(s *loop.Strides) bool { return s.Rows[d] != s.Col*k.Cols }) {
			break
		}
		k.Cols *= k.Rows[d]
		drop(d)
	}
	return &k
}

// nest is a kernel with what the emitter knows about it.
type nest struct {
	*loop.Kernel
	facts       []loop.Fact
	lastPass    int
	live        []bool // whether a store depends on the instruction
	approximate []bool // whether the instruction may be off by a few millionths
}

func analyze(k *loop.Kernel) *nest {
	n := &nest{Kernel: k, live: make([]bool, len(k.Instrs))}
	n.facts, n.lastPass = k.Analyze()
	for _, s := range k.Stores {
		n.live[s.Value] = true
		n.live[s.Index] = n.live[s.Index] || s.Kind == loop.Scatter
	}
	for i, in := range slices.Backward(k.Instrs) {
		for _, operand := range in.In {
			n.live[operand] = n.live[operand] || n.live[i]
		}
	}
	n.approximate = n.findApproximate()
	return n
}

// isCoarse reports whether a dtype has so few digits that an error of a few millionths seldom changes one.
func isCoarse(d ir.DType) bool { return d.IsFloat() && ir.InfoOf(d).Digits <= 8 }

// findApproximate marks what comes from a coarse float and ends in one or in a sum, unless it also feeds a comparison, a
// maximum over a row, or a rounding to an integer. So finer elements do not depend on what shares their kernel.
func (n *nest) findApproximate() []bool {
	coarse, decides, shown := make([]bool, len(n.Instrs)), make([]bool, len(n.Instrs)), make([]bool, len(n.Instrs))
	for i, in := range n.Instrs {
		fetches := in.Kind == loop.Load || in.Kind == loop.Gather
		coarse[i] = fetches && isCoarse(n.Args[in.Arg].DType) && n.isBulk(n.Args[in.Arg]) ||
			slices.ContainsFunc(in.In, func(operand int) bool { return coarse[operand] })
	}
	for _, s := range n.Stores {
		summed := s.Kind == loop.Column && s.Op == ir.Add
		shown[s.Value] = shown[s.Value] || !summed && !isCoarse(n.Args[s.Arg].DType)
	}
	for i, in := range slices.Backward(n.Instrs) {
		deciding := decides[i] || in.DType != ir.Float32 || in.Kind == loop.Compute && in.Op == ir.Floor ||
			in.Kind == loop.Reduce && in.Op == ir.Max && !n.onlyScalesFP8(i)
		showing := shown[i] && in.Kind != loop.Reduce
		if in.Kind == loop.Round {
			showing = !isCoarse(in.Precision)
		}
		for _, operand := range in.In {
			decides[operand] = decides[operand] || deciding
			shown[operand] = shown[operand] || showing
		}
		coarse[i] = coarse[i] && !decides[i] && !shown[i] && n.facts[i].ByCol
	}
	return coarse
}

// isBulk reports whether an argument differs at every point, so that its traffic counts.
func (n *nest) isBulk(a loop.Arg) bool {
	return a.Col != 0 && (len(n.Rows) == 0 || slices.ContainsFunc(a.Rows, func(s int) bool { return s != 0 }))
}

// isFetch reports whether an instruction reads a run of columns whose place is known for the whole row.
func (n *nest) isFetch(i int) bool {
	in := n.Instrs[i]
	return n.facts[i].ByCol && (in.Kind == loop.Load || in.Kind == loop.Gather && !n.facts[in.In[0]].ByCol)
}

// isEarly reports whether a fetch goes out ahead of all arithmetic: it is slow, or a store may overwrite it.
func (n *nest) isEarly(i int) bool {
	in := n.Instrs[i]
	return n.live[i] && n.isFetch(i) && (in.Kind == loop.Gather || n.isBulk(n.Args[in.Arg]) || mayAlias(n.Kernel, in.Arg))
}

// earlyBytes is what the early fetches read at each point.
func (n *nest) earlyBytes() (bytes int) {
	for i, in := range n.Instrs {
		if n.isEarly(i) {
			bytes += n.Args[in.Arg].DType.Size()
		}
	}
	return bytes
}

// reductions lists the Reduce instructions that accumulate during a pass.
func (n *nest) reductions(pass int) (list []int) {
	for i, in := range n.Instrs {
		if in.Kind == loop.Reduce && n.live[i] && n.facts[i].Pass == pass+1 {
			list = append(list, i)
		}
	}
	return list
}

// results lists the values that a pass must deliver at each point.
func (n *nest) results(pass int) (values []int) {
	for _, i := range n.reductions(pass) {
		values = append(values, n.Instrs[i].In[0])
	}
	for _, s := range n.Stores {
		if pass == n.lastPass && s.Kind != loop.Row {
			values = append(values, s.Value)
		}
		if s.Kind == loop.Scatter {
			values = append(values, s.Index)
		}
	}
	return values
}

// needed lists, in order, the instructions that vary along the row, that a pass needs, and that are not yet known.
func (n *nest) needed(pass int, known []bool) (list []int) {
	wanted := make([]bool, len(n.Instrs))
	for _, i := range n.results(pass) {
		wanted[i] = true
	}
	for i, in := range slices.Backward(n.Instrs) {
		if wanted[i] && n.facts[i].ByCol && !known[i] {
			list = append(list, i)
			for _, operand := range in.In {
				wanted[operand] = true
			}
		}
	}
	slices.Reverse(list)
	return list
}

// heldValues is the most registers for each point that a thread fills if it keeps its row from pass to pass.
func (n *nest) heldValues() int {
	born, dies, known := make([]int, len(n.Instrs)), make([]int, len(n.Instrs)), make([]bool, len(n.Instrs))
	for pass := range n.lastPass + 1 {
		for _, i := range n.needed(pass, known) {
			born[i], known[i] = pass+1, true
			if n.isEarly(i) {
				born[i] = n.facts[i].Pass
			}
			for _, operand := range n.Instrs[i].In {
				dies[operand] = pass + 1
			}
		}
		for _, i := range n.results(pass) {
			dies[i] = pass + 1
		}
	}
	most := 1
	for moment := range n.lastPass + 1 {
		held := 0
		for i, in := range n.Instrs {
			if known[i] && born[i] <= moment && moment < dies[i] {
				held += ceilDiv(in.DType.Size(), 4)
			}
		}
		most = max(most, held)
	}
	return most
}
