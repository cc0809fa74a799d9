package fused

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/cpu/vec"
)

// body is a list of operations, and what stays in place while a loop repeats it.
type body struct {
	values []int
	totals map[int][]vec.Place // for each reduction, registers or memory, which the copies take in turn
	long   []longSum
	pinned map[int]vec.Reg // values of the whole row
	taken  int             // totals and pinned values have the registers below this
	ahead  []prefetch
}

// longSum is a sum of floats whose totals are moved, after each stretch of the row, into a vector of float64.
type longSum struct {
	value int
	total vec.Place
}

// A sum of floats has several totals, which take the row's vectors in turn, however many copies its loop has. So its bits depend
// on its terms alone, and not on what else its kernel does. Vectors of 4 lanes add just as those of 8 do, two for each,
// since training in bfloat16 magnifies a last bit.
func (g *generator) floatTotals() int { return 2 * g.sumLanes() / g.Lanes }

func (g *generator) sumLanes() int { return max(g.Lanes, 8) }

// stretchCols is how many terms are added in float32.
func (g *generator) stretchCols() int { return 64 * g.sumLanes() }

// order lists a pass's work depth first, which needs few registers. Stores come last, since they may overwrite what the
// loads read.
func (g *generator) order(p *pass, stores []int) []int {
	depths := make([]int, len(g.Ops)) // zero outside the pass, and once listed
	for _, v := range p.body {
		depths[v] = 1
		for _, operand := range g.Nodes[v].In {
			depths[v] = max(depths[v], depths[operand]+1)
		}
	}
	list := make([]int, 0, len(p.body)+len(p.reduces)+len(stores))
	var visit func(v int)
	visit = func(v int) {
		if depths[v] == 0 {
			return
		}
		op := g.Ops[v]
		slices.SortStableFunc(op.Operands(), func(a, b int) int { return cmp.Compare(depths[b], depths[a]) })
		for _, operand := range op.Operands() {
			visit(operand)
		}
		depths[v], list = 0, append(list, v)
	}
	for _, v := range p.reduces {
		visit(g.Ops[v].In[0])
		list = append(list, v)
	}
	for _, v := range stores {
		visit(g.Ops[v].In[0])
	}
	for _, v := range slices.Backward(p.body) {
		visit(v)
	}
	return append(list, stores...)
}

// mostLive is the number of registers that one copy of a list needs for values that vary along the row.
func (g *generator) mostLive(list []int) int {
	live := make([]bool, len(g.Ops))
	count, most := 0, 1
	for _, v := range slices.Backward(list) {
		if live[v] {
			live[v] = false
			count--
		}
		for _, operand := range g.Nodes[v].In {
			if !live[operand] && g.Nodes[operand].ByCol {
				live[operand] = true
				count++
			}
		}
		most = max(most, count)
	}
	return most
}

// isChain reports whether most of a list's operations wait for one another, as those of a polynomial do.
func (g *generator) isChain(list []int) bool {
	const shortest = 12
	depths := make([]int, len(g.Ops))
	for _, v := range list {
		for _, operand := range g.Nodes[v].In {
			depths[v] = max(depths[v], depths[operand]+1)
		}
	}
	return slices.Max(depths) >= max(shortest, len(list)/2)
}

// pin gives spare registers to the values of the whole row that the body uses most.
func (g *generator) pin(b *body, spare int) {
	uses := map[int]int{}
	var candidates []int
	for _, v := range b.values {
		for _, operand := range g.Nodes[v].In {
			if g.Nodes[operand].ByCol {
				continue
			}
			uses[operand]++
			if uses[operand] == 1 {
				candidates = append(candidates, operand)
			}
		}
	}
	slices.SortStableFunc(candidates, func(a, b int) int { return cmp.Compare(uses[b], uses[a]) })
	b.pinned = map[int]vec.Reg{}
	for _, v := range candidates[:max(min(spare, len(candidates)), 0)] {
		b.pinned[v] = vec.Reg(b.taken)
		b.taken++
		g.out.Move(b.pinned[v].Place(), g.home(v))
	}
}

func (g *generator) startTotals(b *body, reduces []int, copies int) {
	const fewestFree = 8 // enough for any one operation
	b.totals = map[int][]vec.Place{}
	for _, v := range reduces {
		start := g.repeated(uint32(g.Ops[v].Bits))
		totals, addsFloats := copies, g.Ops[v].Of == vec.AddF32
		if addsFloats {
			totals = g.floatTotals()
			for totals > 1 && totals/2*g.Lanes >= g.kernel.Cols {
				totals /= 2
			}
		}
		if addsFloats && g.kernel.Cols > 2*g.stretchCols() {
			sum := longSum{v, g.reserve(4 * g.Lanes)}
			g.out.Move(vec.Reg(b.taken).Place(), start)
			g.out.Move(sum.total, vec.Reg(b.taken).Place())
			b.long = append(b.long, sum)
		}
		for range totals {
			r := vec.Reg(b.taken).Place()
			g.out.Move(r, start)
			if b.taken < g.Registers-fewestFree {
				b.totals[v] = append(b.totals[v], r)
				b.taken++
				continue
			}
			slot := g.reserve(4 * g.Lanes)
			g.out.Move(slot, r)
			b.totals[v] = append(b.totals[v], slot)
		}
	}
}

// endStretch follows each step of a loop.
func (g *generator) endStretch(b *body) {
	if len(b.long) == 0 {
		return
	}
	g.out.IfMultiple(g.stretchCols(), func() {
		for _, long := range b.long {
			g.addWidened(b, long)
			zero, _, _ := g.spareRegs()
			g.out.Clear(zero)
			for _, total := range b.totals[long.value] {
				g.out.Move(total, zero.Place())
			}
		}
	})
}

// spareRegs hold nothing between blocks.
func (g *generator) spareRegs() (_, _, _ vec.Reg) {
	return vec.Reg(g.Registers - 1), vec.Reg(g.Registers - 2), vec.Reg(g.Registers - 3)
}

// join combines every nth of some totals, from the first on.
func (g *generator) join(op vec.Op, totals []vec.Place, n int, sum, tmp vec.Reg) {
	g.out.Move(sum.Place(), totals[0])
	for i := n; i < len(totals); i += n {
		g.out.Combine(op, sum, totals[i], tmp)
	}
}

// addWidened adds a long sum's totals to its vector of float64.
func (g *generator) addWidened(b *body, long longSum) {
	sum, doubles, _ := g.spareRegs()
	n := g.sumLanes() / g.Lanes
	for i := range n {
		g.join(vec.AddF32, b.totals[long.value][i:], n, sum, doubles)
		g.out.AddWidened(doubles, sum, long.total)
		g.out.Move(long.total, doubles.Place())
	}
}

// finishTotals combines each reduction's copies and lanes, and leaves the result in every lane of its home.
func (g *generator) finishTotals(b *body, reduces []int) {
	sum, other, tmp := g.spareRegs()
	for _, v := range reduces {
		if i := slices.IndexFunc(b.long, func(long longSum) bool { return long.value == v }); i >= 0 {
			g.addWidened(b, b.long[i])
			g.out.Move(other.Place(), b.long[i].total)
			g.out.AddDoubles(sum, other)
		} else {
			op, totals, n := g.Ops[v].Of, b.totals[v], g.sumLanes()/g.Lanes
			g.join(op, totals, n, sum, tmp)
			for i := 1; i < min(n, len(totals)); i++ {
				g.join(op, totals[i:], n, other, tmp)
				g.out.Combine(op, sum, other.Place(), tmp)
			}
			g.out.CombineLanes(op, sum, other, tmp)
		}
		g.out.Move(g.home(v), sum.Place())
	}
}
