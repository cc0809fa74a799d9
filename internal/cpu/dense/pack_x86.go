package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

// The general registers of a pack routine.
const (
	regFrom, regTo, regLeft = x86.RAX, x86.RBX, x86.RCX
	regSource, regTarget    = x86.R8, x86.R9
	regPanels, regGroups    = x86.R10, x86.R11
)

func (s *packSpec) generate(v x86.Vector) {
	if s.squares != noSquares {
		s.generateSquares(v)
		return
	}
	if s.lanes < v.Lanes() {
		v.Level = x86.AVX2
	}
	v.Emit(x86.MOV, regSource, frameA)
	v.Emit(x86.MOV, regTarget, frameC)
	if s.transposed {
		v.Emit(x86.MOV, regPanels, frameAcross)
		loop(v, regPanels, func() {
			groups := s.width / s.lanes
			if groups > 0 {
				v.Emit(x86.MOV, regGroups, x86.Imm(groups))
				loop(v, regGroups, func() {
					s.transposeRows(v, s.lanes)
					v.AddInt(regSource, s.lanes*s.source.side)
					v.AddInt(regTarget, s.lanes*wordBytes)
				})
			}
			if rest := s.width % s.lanes; rest > 0 {
				s.transposeRows(v, rest)
				v.AddInt(regSource, rest*s.source.side)
			}
			v.AddInt(regTarget, s.panel-groups*s.lanes*wordBytes)
		})
		v.Emit(x86.RET)
		return
	}
	perWord := 1
	if s.paired {
		perWord = 2
	}
	v.Emit(x86.MOV, regLeft, frameDepth)
	if words := v.Registers() / 2 / ceilDiv(s.width, s.lanes); words > 1 {
		words = min(words, 8)
		loopBy(v, regLeft, words*perWord, func() { s.spreadRows(v, words*perWord) })
	}
	loopBy(v, regLeft, perWord, func() { s.spreadRows(v, perWord) })
	if s.paired {
		ifAny(v, regLeft, func() { s.spreadRows(v, 1) })
	}
	v.Emit(x86.RET)
}

// spreadRows deals some rows of the source to every panel, so that each panel receives whole lines.
func (s *packSpec) spreadRows(v x86.Vector, rows int) {
	const rowsAhead = 8
	size, vectors, odd := s.source.side, ceilDiv(s.width, s.lanes), v.Reg(v.Registers()-1)
	v.Emit(x86.MOV, regFrom, regSource)
	v.Emit(x86.MOV, regTo, regTarget)
	v.Emit(x86.MOV, regPanels, frameAcross)
	loop(v, regPanels, func() {
		for row := range rows {
			for j := range vectors {
				from, n := x86.At(regFrom, row*s.source.step+j*s.lanes*size), min(s.lanes, s.width-j*s.lanes)
				if j*s.lanes*size%lineBytes == 0 && s.lanes <= s.width {
					v.Emit(x86.PREFETCHT0, from.Plus(rowsAhead*s.source.step))
				}
				switch x := v.Reg((s.words(row+1)-1)*vectors + j); {
				case !s.paired:
					v.Load(x, from, s.source.dtype, n)
				case row%2 == 0:
					v.LoadBits(x, from, size, n)
				default:
					v.Load(odd, from, ir.BFloat16, n)
					v.Emit(x86.VPOR, x, x, odd)
				}
			}
		}
		for i := range s.words(rows) * vectors {
			v.Emit(x86.VMOVUPS, x86.At(regTo, i/vectors*s.step+i%vectors*s.lanes*wordBytes), v.Reg(i))
		}
		v.AddInt(regFrom, s.width*size)
		v.AddInt(regTo, s.panel)
	})
	v.AddInt(regSource, rows*s.source.step)
	v.AddInt(regTarget, s.words(rows)*s.step)
}

// transposeRows fills one vector of a panel, at every depth, from as many rows of the source.
// It moves whole words, so bfloat16 goes in pairs, which are then split if they are to be widened.
func (s *packSpec) transposeRows(v x86.Vector, rows int) {
	size := s.source.dtype.Size()
	perWord, splits := wordBytes/size, s.source.dtype == ir.BFloat16 && !s.paired
	from := func(row int) x86.Mem { return x86.At(regFrom, row*s.source.side) }
	to := func(step int) x86.Mem { return x86.At(regTo, step*s.step) }
	transpose := func(depth int) {
		for row := range s.lanes {
			if row >= rows {
				v.Clear(v.Reg(row))
				continue
			}
			v.LoadBytes(v.Reg(row), from(row), depth*size, v.Reg(s.lanes))
			v.Emit(x86.PREFETCHT1, from(row+s.lanes))
		}
		columns, spare := v.Transpose()
		for word, x := range columns[:ceilDiv(depth, perWord)] {
			if !splits {
				v.Emit(x86.VMOVUPS, to(word), x)
				continue
			}
			v.Emit(x86.VPSLLD, spare, x, x86.Imm(16))
			v.Emit(x86.VMOVUPS, to(2*word), spare)
			if 2*word+1 < depth {
				v.Emit(x86.VPAND, x, x, v.Bits(0xffff0000))
				v.Emit(x86.VMOVUPS, to(2*word+1), x)
			}
		}
	}
	v.Emit(x86.MOV, regFrom, regSource)
	v.Emit(x86.MOV, regTo, regTarget)
	v.Emit(x86.MOV, regLeft, frameDepth)
	whole := s.lanes * perWord
	if s.depth >= whole {
		loopBy(v, regLeft, whole, func() {
			transpose(whole)
			v.AddInt(regFrom, whole*size)
			if splits {
				v.AddInt(regTo, whole*s.step)
			} else {
				v.AddInt(regTo, s.lanes*s.step)
			}
		})
	}
	if rest := s.depth % whole; rest != 0 {
		ifAny(v, regLeft, func() { transpose(rest) })
	}
}
