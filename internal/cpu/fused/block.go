package fused

import (
	"math"

	"github.com/sherd-ml/sherd/internal/cpu/vec"
)

// block writes straight-line code for copies of a body, and allocates its vector registers. When they run out, the
// value that is next needed furthest ahead goes to memory. It implements vec.Block.
type block struct {
	*generator
	*body
	copies int
	lanes  int // that hold columns
	slots  []slot
	first  []int   // for each value, one more than the index of its first slot
	uses   [][]int // for each value, the places in the body that still need it
	owners [32]*slot
	locked uint32 // registers that the current operation uses
	place  int    // in the body
	copy   int
}

// slot is one copy of a value. Copies share the slot of a value that does not vary along the row.
type slot struct {
	value, copy   int
	shared        bool
	inReg, inHome bool
	reg           vec.Reg
	home          vec.Place
}

// emit writes copies of the body for consecutive vectors, of which only the first lanes are in the row.
func (b *block) emit(source *body, copies, lanes int) {
	if len(source.values) == 0 {
		return
	}
	b.start(source, copies, lanes)
	lines := b.linesAhead(source.ahead, copies*lanes)
	for place, v := range b.values {
		b.place = place
		// A burst of requests would fill the queue for misses, and stop the arithmetic until some had returned.
		for _, p := range lines[ceilDiv(len(lines)*place, len(b.values)):ceilDiv(len(lines)*(place+1), len(b.values))] {
			b.out.Prefetch(p.cursor, p.bytes, p.far)
		}
		for b.copy = range copies {
			b.emitOperation(v)
			b.locked = 0
			for _, operand := range b.Nodes[v].In {
				if s := b.slotOf(operand); b.dies(s) {
					b.release(s)
				}
			}
			if s := b.slotOf(v); s.inReg && b.Ops[v].Op != vec.Reduce {
				b.keep(s)
			}
		}
		for _, operand := range b.Nodes[v].In {
			b.uses[operand] = b.uses[operand][1:]
		}
	}
}

func (b *block) emitOperation(v int) {
	b.lockOperands(v)
	op := &b.Ops[v]
	if op.Op != vec.Reduce {
		b.out.Compute(v, b)
		return
	}
	x, tmp := b.Operand(op.In[0]), b.Temporary()
	if b.lanes < b.Lanes {
		padded := b.Temporary()
		b.out.Pad(padded, x, b.lanes, uint32(op.Bits), tmp)
		x = padded.Place()
	}
	totals := b.totals[v]
	total := totals[b.copy%len(totals)]
	// In a loop of fewer vectors than a sum has totals, the first takes each vector, and then goes to the back.
	rotates := op.Of == vec.AddF32 && b.copies < len(totals) && b.lanes == b.Lanes
	if rotates {
		total = totals[0]
	} else if total.Area == vec.Register {
		b.out.Combine(op.Of, vec.Reg(total.At), x, tmp)
		return
	}
	r := b.Temporary()
	b.out.Move(r.Place(), total)
	b.out.Combine(op.Of, r, x, tmp)
	for i := 1; rotates && i < len(totals); i++ {
		next := totals[i]
		if next.Area != vec.Register {
			b.out.Move(tmp.Place(), next)
			next = tmp.Place()
		}
		b.out.Move(total, next)
		total = totals[i]
	}
	b.out.Move(total, r.Place())
}

func (b *block) start(source *body, copies, lanes int) {
	b.body, b.copies, b.lanes, b.owners, b.slots = source, copies, lanes, [32]*slot{}, b.slots[:0]
	if b.first == nil {
		b.first, b.uses = make([]int, len(b.Ops)), make([][]int, len(b.Ops))
	}
	clear(b.first)
	add := func(v int, outside bool) {
		b.first[v] = len(b.slots) + 1
		for i := range copies {
			s := slot{value: v, copy: i, shared: !b.Nodes[v].ByCol, inHome: outside}
			if outside {
				s.home = b.homeOf(&s)
				s.reg, s.inReg = b.pinned[v]
			}
			b.slots = append(b.slots, s)
			if s.shared {
				return
			}
		}
	}
	for place, v := range b.values {
		for _, operand := range b.Nodes[v].In {
			if b.first[operand] == 0 {
				add(operand, true)
			}
			b.uses[operand] = append(b.uses[operand], place)
		}
		add(v, false)
	}
}

func (b *block) homeOf(s *slot) vec.Place {
	if s.shared {
		return b.home(s.value)
	}
	return vec.Place{Area: vec.ScratchRow, At: b.home(s.value).At + 4*s.copy*b.Lanes}
}

// keep saves a new value if a later block may need it, and frees its register if this one does not.
func (b *block) keep(s *slot) {
	if s.shared && b.escapes[s.value] || b.cached[s.value] {
		s.home, s.inHome = b.homeOf(s), true
		b.out.Move(s.home, s.reg.Place())
	}
	if len(b.uses[s.value]) == 0 {
		b.release(s)
	}
}

func (b *block) slotOf(v int) *slot {
	i := b.first[v] - 1
	if !b.slots[i].shared {
		i += b.copy
	}
	return &b.slots[i]
}

// nextUse is when a slot is next needed after the current operation.
func (b *block) nextUse(s *slot) int {
	for _, place := range b.uses[s.value] {
		switch {
		case place > b.place, !s.shared && s.copy > b.copy:
			return place*b.copies + s.copy
		case s.shared && b.copy < b.copies-1:
			return place*b.copies + b.copy + 1
		}
	}
	return math.MaxInt
}

// dies reports whether the current operation is the last to need the slot's register.
func (b *block) dies(s *slot) bool {
	return s.inReg && b.owners[s.reg] == s && b.nextUse(s) == math.MaxInt
}

func (b *block) release(s *slot) {
	b.owners[s.reg], s.inReg = nil, false
	b.locked &^= 1 << s.reg
}

func (b *block) Temporary() vec.Reg {
	best, furthest := 0, -1
	for n := b.taken; n < b.Registers; n++ {
		if b.locked>>n&1 == 0 && b.owners[n] == nil {
			b.locked |= 1 << n
			return vec.Reg(n)
		}
	}
	for n := b.taken; n < b.Registers; n++ {
		if b.locked>>n&1 == 0 {
			if next := b.nextUse(b.owners[n]); next > furthest {
				best, furthest = n, next
			}
		}
	}
	b.inMemory(b.owners[best])
	b.release(b.owners[best])
	b.locked |= 1 << best
	return vec.Reg(best)
}

func (b *block) inMemory(s *slot) vec.Place {
	if !s.inHome {
		s.home, s.inHome = b.reserve(4*b.Lanes), true
		b.out.Move(s.home, s.reg.Place())
	}
	return s.home
}

func (b *block) assign(s *slot, r vec.Reg) vec.Reg {
	s.reg, s.inReg, b.owners[r] = r, true, s
	b.locked |= 1 << r
	return r
}

// lockOperands keeps the operands that are in registers there until the operation ends.
func (b *block) lockOperands(v int) {
	for _, operand := range b.Nodes[v].In {
		if s := b.slotOf(operand); s.inReg {
			b.locked |= 1 << s.reg
		}
	}
}

func (b *block) Fetch(v int) vec.Reg {
	s := b.slotOf(v)
	if !s.inReg {
		b.out.Move(b.assign(s, b.Temporary()).Place(), s.home)
	}
	return s.reg
}

func (b *block) Operand(v int) vec.Place {
	s := b.slotOf(v)
	if s.inReg {
		return s.reg.Place()
	}
	return s.home
}

func (b *block) Copy() int             { return b.copy }
func (b *block) Columns() int          { return b.lanes }
func (b *block) InReg(v int) bool      { return b.slotOf(v).inReg }
func (b *block) Dies(v int) bool       { return b.dies(b.slotOf(v)) }
func (b *block) Spill(v int) vec.Place { return b.inMemory(b.slotOf(v)) }

func (b *block) Result() vec.Reg { return b.assign(b.slotOf(b.values[b.place]), b.Temporary()) }

func (b *block) ResultOver(operand int) vec.Reg {
	s := b.slotOf(operand)
	b.release(s)
	return b.assign(b.slotOf(b.values[b.place]), s.reg)
}

func (b *block) FirstResult() (vec.Reg, bool) {
	first := &b.slots[b.first[b.values[b.place]]-1]
	if b.copy == 0 || !first.inReg {
		return 0, false
	}
	b.locked |= 1 << first.reg
	return first.reg, true
}
