package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

// packLanes is the width of the vectors that pack on every ISA: packing waits for memory, not for arithmetic.
const packLanes = 8

// packSpec is a routine that copies across panels from a to c. A panel holds, for each word of depth, width words
// side by side, then zeros up to a multiple of packLanes; the next word of depth may start on those zeros.
type packSpec struct {
	source operand // its tile is implied by the width
	paired bool    // keep bfloat16 in pairs, with a zero after an odd depth; otherwise widen it
	width  int
	step   int // bytes between words of depth in a panel
	panel  int // bytes between panels
	// transposed marks a source that is dense in depth. A call then packs a multiple of 16, or all that is left
	// of this depth.
	transposed bool
	depth      int
}

// packer packs full panels, and a narrower last one.
type packer struct {
	packSpec
	full, last *routine
}

// packer prepares for a matrix of this total width, or for parts of it that start at a panel.
func (b *builder) packer(s packSpec, total int) *packer {
	p := &packer{packSpec: s}
	if total >= s.width {
		p.full = b.add(&p.packSpec)
	}
	if s.width = total % s.width; s.width != 0 {
		p.last = b.add(&s)
	}
	return p
}

// panels returns a packer into panels of a tile's width, for blocks up to this depth.
func (b *builder) panels(source operand, paired bool, width, total, maxDepth, wholeDepth int) *packer {
	words := maxDepth
	if paired {
		words = ceilDiv(maxDepth, 2)
	}
	return b.packer(packSpec{
		source: source, paired: paired, width: width, step: width * wordBytes,
		panel:      oddLines((words*width + packLanes) * wordBytes),
		transposed: source.side != source.dtype.Size(), depth: wholeDepth,
	}, total)
}

// rowCopier returns a packer that keeps rows as rows, this many bytes apart. Its depth counts rows.
func (b *builder) rowCopier(source layout, paired bool, cols, row int) *packer {
	const width = 4 * packLanes
	return b.packer(packSpec{
		source: operand{dtype: source.dtype, side: source.dtype.Size(), step: source.row},
		paired: paired, width: width, step: row, panel: width * wordBytes,
	}, cols)
}

// packed says how a tile reads the panels.
func (s *packSpec) packed() operand {
	dtype := ir.Float32
	if s.paired {
		dtype = ir.BFloat16
	}
	return operand{dtype: dtype, side: wordBytes, step: s.step, tile: s.panel}
}

func (p *packer) bytes(width int) int { return ceilDiv(width, p.width) * p.panel }

func (p *packer) pack(dst, src uintptr, width, depth int) {
	panels := width / p.width
	if panels > 0 {
		p.full.call(frame{a: src, c: dst, depth: depth, across: panels})
	}
	if done := panels * p.width; done < width {
		p.last.call(frame{a: at(src, done*p.source.side), c: at(dst, panels*p.panel), depth: depth, across: 1})
	}
}

func (s *packSpec) run(f frame) {
	for panel := range f.across {
		for k := range f.depth {
			dst := view[float32](at(f.c, panel*s.panel+k*s.step), alignUp(s.width, packLanes))
			src := at(f.a, panel*s.width*s.source.side+k*s.source.step)
			for i := range s.width {
				dst[i] = read(at(src, i*s.source.side), s.source.dtype)
			}
			clear(dst[s.width:])
		}
	}
}

// The general registers of a pack routine.
const (
	regFrom, regTo, regLeft = x86.RAX, x86.RBX, x86.RCX
	regSource, regTarget    = x86.R8, x86.R9
	regPanels               = x86.R10
)

func (s *packSpec) generate(v x86.Vector) {
	v.Level = x86.AVX2
	v.Emit(x86.MOV, regSource, frameA)
	v.Emit(x86.MOV, regTarget, frameC)
	if s.transposed {
		v.Emit(x86.MOV, regPanels, frameAcross)
		loop(v, regPanels, func() {
			for first := 0; first < s.width; first += packLanes {
				s.transposeRows(v, first)
			}
			v.AddInt(regSource, s.width*s.source.side)
			v.AddInt(regTarget, s.panel)
		})
		v.Emit(x86.RET)
		return
	}
	rows := 1
	if s.paired {
		rows = 2
	}
	v.Emit(x86.MOV, regLeft, frameDepth)
	loopBy(v, regLeft, rows, func() { s.spreadRows(v, rows) })
	if s.paired {
		ifAny(v, regLeft, func() { s.spreadRows(v, 1) })
	}
	v.Emit(x86.RET)
}

// spreadRows deals one word of depth, from one or two rows of the source, to every panel.
func (s *packSpec) spreadRows(v x86.Vector, rows int) {
	const rowsAhead = 8
	size, x, y := s.source.side, v.Reg(0), v.Reg(1)
	v.Emit(x86.MOV, regFrom, regSource)
	v.Emit(x86.MOV, regTo, regTarget)
	v.Emit(x86.MOV, regPanels, frameAcross)
	loop(v, regPanels, func() {
		for first := 0; first < s.width; first += packLanes {
			from, n := x86.At(regFrom, first*size), min(packLanes, s.width-first)
			for row := 0; row < rows && first*size%lineBytes == 0; row++ {
				v.Emit(x86.PREFETCHT0, from.Plus((rowsAhead+row)*s.source.step))
			}
			if s.paired {
				v.LoadBits(x, from, size, n)
			} else {
				v.Load(x, from, s.source.dtype, n)
			}
			if rows == 2 {
				v.Load(y, from.Plus(s.source.step), ir.BFloat16, n)
				v.Emit(x86.VPOR, x, x, y)
			}
			v.Emit(x86.VMOVUPS, x86.At(regTo, first*wordBytes), x)
		}
		v.AddInt(regFrom, s.width*size)
		v.AddInt(regTo, s.panel)
	})
	v.AddInt(regSource, rows*s.source.step)
	v.AddInt(regTarget, s.step)
}

// transposeRows fills eight lanes of a panel, at every depth, from eight rows of the source.
func (s *packSpec) transposeRows(v x86.Vector, first int) {
	rows, dtype, perWord := min(packLanes, s.width-first), s.source.dtype, 1
	if s.paired {
		dtype, perWord = ir.Float32, 2
	}
	from := func(row int) x86.Mem { return x86.At(regFrom, (first+row)*s.source.side) }
	to := func(word int) x86.Mem { return x86.At(regTo, first*wordBytes+word*s.step) }
	var in, out [packLanes]x86.Vec
	for i := range in {
		in[i], out[i] = v.Reg(i), v.Reg(packLanes+i)
	}
	transpose := func(words int) {
		for row, x := range in {
			if row >= rows {
				v.Clear(x)
				continue
			}
			v.Load(x, from(row), dtype, words)
			v.Emit(x86.PREFETCHT1, from(row+packLanes))
		}
		v.Transpose8(out, in)
		for word := range words {
			v.Emit(x86.VMOVUPS, to(word), out[word])
		}
	}
	v.Emit(x86.MOV, regFrom, regSource)
	v.Emit(x86.MOV, regTo, regTarget)
	v.Emit(x86.MOV, regLeft, frameDepth)
	loopBy(v, regLeft, packLanes*perWord, func() {
		transpose(packLanes)
		v.AddInt(regFrom, packLanes*dtype.Size())
		v.AddInt(regTo, packLanes*s.step)
	})
	rest := s.depth % (packLanes * perWord)
	if rest == 0 {
		return
	}
	ifAny(v, regLeft, func() {
		words := rest / perWord
		if words > 0 {
			transpose(words)
		}
		if rest%perWord == 0 {
			return
		}
		v.Clear(in[0])
		v.Emit(x86.VMOVUPS, to(words), in[0])
		for row := range rows {
			v.Emit(x86.MOVZXW, x86.RDX.D(), from(row).Plus(words*wordBytes))
			v.Emit(x86.MOV, to(words).Plus(row*wordBytes), x86.RDX.D())
		}
	})
}
