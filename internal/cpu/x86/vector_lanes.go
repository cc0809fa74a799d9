package x86

// Lane by lane, scattered elements move about as fast as by the gather instructions, with any size and no limit on
// their distance.

// LoadLanes reads an unsigned integer of 1, 2 or 4 bytes into each of the first n lanes, and clears the others.
// It calls at for each lane in order, just before the read.
func (v Vector) LoadLanes(dst Vec, at func(lane int) Mem, size, n int, tmp Vec) {
	insert := [...]Op{1: VPINSRB, 2: VPINSRW, 4: VPINSRD}[size]
	for first := 0; first < n; first += 4 {
		part := tmp.X()
		if first == 0 {
			part = dst.X()
		}
		v.Clear(part)
		for lane := first; lane < min(first+4, n); lane++ {
			v.Emit(insert, part, part, at(lane), Imm(lane%4*4/size))
		}
		if first > 0 {
			v.Emit(VINSERTF128, dst, dst, part, Imm(first/4))
		}
	}
}

// StoreLanes writes the low 1, 2 or 4 bytes of each of the first n lanes.
func (v Vector) StoreLanes(at func(lane int) Mem, src Vec, size, n int, tmp Vec) {
	extract := [...]Op{1: VPEXTRB, 2: VPEXTRW, 4: VPEXTRD}[size]
	part := src.X()
	for lane := range n {
		if lane > 0 && lane%4 == 0 {
			part = tmp.X()
			v.Emit(VEXTRACTF128, part, src, Imm(lane/4))
		}
		v.Emit(extract, at(lane), part, Imm(lane%4*4/size))
	}
}

// StoreBits writes the first n lanes as unsigned integers of 1, 2 or 4 bytes, in which their values must fit.
func (v Vector) StoreBits(dst Mem, src Vec, size, n int, tmp Vec) {
	op := [...]Op{1: VPMOVDB, 2: VPMOVDW, 4: VMOVUPS}[size]
	switch {
	case n == v.Lanes() && (v.Wide() || size == 4):
		v.Emit(op, dst, src)
	case v.Wide():
		v.First(Cond{K: K7}, n)
		v.Emit(op, dst.Merge(K7), src)
	case size == 4:
		v.storeBytes(dst, src.X(), 4*min(n, 4))
		if n > 4 {
			v.Emit(VEXTRACTF128, tmp.X(), src, Imm(1))
			v.storeBytes(dst.Plus(16), tmp.X(), 4*(n-4))
		}
	default:
		v.Emit(VEXTRACTF128, tmp.X(), src, Imm(1))
		v.Emit(VPACKUSDW, tmp.X(), src.X(), tmp.X())
		if size == 1 {
			v.Emit(VPACKUSWB, tmp.X(), tmp.X(), tmp.X())
		}
		v.storeBytes(dst, tmp.X(), n*size)
	}
}
