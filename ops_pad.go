package sherd

// PadMode says what lies beyond the ends of an axis.
type PadMode uint8

// The modes, as PyTorch names them. They pad 1 2 3 by two at its end with 0 0, 2 1, 3 3 and 1 2.
const (
	PadZeros PadMode = iota
	PadReflect
	PadReplicate
	PadCircular
)

// PadWith is Pad with a mode. A reflection adds fewer elements to a side than the axis has, and a circle at most as many.
func (t *Tensor) PadWith(mode PadMode, axis, before, after int) *Tensor {
	c := contextOf("pad", t)
	if mode == PadZeros || min(before, after) < 0 || before+after == 0 {
		return t.Pad(axis, before, after)
	}
	axis = t.axis("pad", axis, t.Rank())
	length, most := t.Dim(axis), max(before, after)
	switch {
	case mode > PadCircular:
		t.fail("pad", nil, "there is no mode %d", mode)
	case mode == PadReflect && most >= length, mode == PadCircular && most > length:
		t.fail("pad", nil, "the %d elements of axis %d are too few to pad it by %d of them", length, axis, most)
	}
	// margin has n elements for the start of the axis if end is 0, and for its end if that is 1.
	margin := func(end, n int) *Tensor {
		switch mode {
		case PadReflect:
			start := 1 + end*(length-n-2)
			return t.Slice(axis, start, start+n).Flip(axis)
		case PadCircular:
			start := (1 - end) * (length - n)
			return t.Slice(axis, start, start+n)
		}
		edge := t.Slice(axis, end*(length-1), end*(length-1)+1)
		return tensor(c.Broadcast(edge.value(), edge.of().With(axis, n)))
	}
	parts := []*Tensor{t}
	if before > 0 {
		parts = []*Tensor{margin(0, before), t}
	}
	if after > 0 {
		parts = append(parts, margin(1, after))
	}
	return Concat(axis, parts...)
}
