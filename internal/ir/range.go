package ir

import "math"

// Ignore is the target that masks its row in a loss. Ranges keep it apart, so that it does not hide a bad index.
const Ignore = -100

// Range bounds the elements of a tensor of integers or bools. Most indices are proved safe by it, with no work on the device.
type Range struct {
	Low, High int64 // of the elements other than Ignore; Low is the greater if there is none
	Ignores   bool  // Ignore may be among the elements
	Exact     bool  // the bounds are elements, and so is Ignore if it may be
	Counted   bool  // the elements come from counts or positions, which PyTorch holds in int64
}

// Bounded is an operand as a range rule sees it.
type Bounded struct {
	*Type
	Range
}

// AnyOf is the range of a tensor of which only the dtype is known.
func AnyOf(dtype DType) Range {
	switch dtype {
	case Bool:
		return Range{High: 1}
	case Int32:
		return Range{Low: math.MinInt32, High: math.MaxInt32}
	}
	return unbounded
}

var unbounded = Range{Low: math.MinInt64, High: math.MaxInt64}

// RangeOf is the exact range of some numbers.
func RangeOf[T int32 | int64](numbers ...T) Range {
	r := Range{Low: math.MaxInt64, High: math.MinInt64, Exact: true}
	for i := 0; i < len(numbers); i++ {
		x := int64(numbers[i])
		if x == Ignore {
			r.Ignores = true
			continue
		}
		r.Low, r.High = min(r.Low, x), max(r.High, x)
		// Few of a batch's ids widen the range, and the others take one comparison.
		if r.Low > Ignore || r.High < Ignore {
			i += countWithin(numbers[i+1:], r.Low, uint64(r.High-r.Low))
		}
	}
	return r
}

// countWithin is how many numbers at the start of a list are at most so far above the lowest.
func countWithin[T int32 | int64](numbers []T, low int64, span uint64) int {
	for i, x := range numbers {
		if uint64(int64(x)-low) > span {
			return i
		}
	}
	return len(numbers)
}

// Within reports whether every element is sure to lie from low to high, both included.
func (r Range) Within(low, high int64) bool {
	r = r.plain()
	return low <= r.Low && r.High <= high
}

// InferRange bounds the first result of an op, which has an integer dtype. A result that may wrap around may be anything.
func InferRange(op Op, a *Attrs, in []Bounded, dtype DType) Range {
	all := AnyOf(dtype)
	if rule := op.Def().Range; rule != nil {
		if r := rule(a, in); r.Within(all.Low, all.High) {
			r.Counted = op == Iota || isCounted(op, in)
			return r
		}
	}
	return all
}

// isCounted reports whether an op's result comes from counts, and from no integers of which nothing is known.
func isCounted(op Op, in []Bounded) bool {
	if op != Add && op != Sub && op != Mul && op != Div && op != Min && op != Max {
		return len(in) > 0 && in[0].Counted
	}
	return (in[0].Counted || in[1].Counted) && in[0].Range != AnyOf(in[0].DType) && in[1].Range != AnyOf(in[1].DType)
}

// plain counts Ignore as any other number.
func (r Range) plain() Range {
	if r.Ignores {
		return Range{Low: min(r.Low, Ignore), High: max(r.High, Ignore), Exact: r.Exact}
	}
	return r
}

// union is the rule of an op that picks among the elements of some operands.
func union(in ...Bounded) Range {
	all := Range{Low: math.MaxInt64, High: math.MinInt64}
	for _, x := range in {
		all.Low, all.High, all.Ignores = min(all.Low, x.Low), max(all.High, x.High), all.Ignores || x.Ignores
	}
	return all
}

// sameRange is the rule of an op that keeps every element of its operand.
func sameRange(_ *Attrs, in []Bounded) Range { return in[0].Range }

// partOfRange is the rule of an op that keeps some elements of its first operand.
func partOfRange(_ *Attrs, in []Bounded) Range { return union(in[0]) }

// corners bounds a function that rises or falls with each operand while the other is fixed. The function reports overflow.
func corners(x, y Range, f func(x, y int64) (int64, bool)) Range {
	x, y = x.plain(), y.plain()
	r := Range{Low: math.MaxInt64, High: math.MinInt64, Exact: x.Exact && y.Exact && (x.Low == x.High || y.Low == y.High)}
	for _, pair := range [...][2]int64{{x.Low, y.Low}, {x.Low, y.High}, {x.High, y.Low}, {x.High, y.High}} {
		corner, ok := f(pair[0], pair[1])
		if !ok {
			return unbounded
		}
		r.Low, r.High = min(r.Low, corner), max(r.High, corner)
	}
	return r
}

func monotonic(f func(x, y int64) (int64, bool)) func(*Attrs, []Bounded) Range {
	return func(_ *Attrs, in []Bounded) Range { return corners(in[0].Range, in[1].Range, f) }
}

// fits takes an estimate of a result, and leaves room for its error.
func fits(estimate float64) bool { return math.Abs(estimate) < 1<<62 }

func plus(x, y int64) (int64, bool)  { return x + y, fits(float64(x) + float64(y)) }
func minus(x, y int64) (int64, bool) { return x - y, fits(float64(x) - float64(y)) }
func times(x, y int64) (int64, bool) { return x * y, fits(float64(x) * float64(y)) }

func negRange(_ *Attrs, in []Bounded) Range { return corners(RangeOf[int64](0), in[0].Range, minus) }

func absRange(a *Attrs, in []Bounded) Range {
	x, negated := in[0].plain(), negRange(a, in)
	if negated == unbounded {
		return unbounded
	}
	return Range{Low: max(x.Low, negated.Low, 0), High: max(x.High, negated.High)}
}

func divRange(a *Attrs, in []Bounded) Range {
	if y := in[1].plain(); y.Low > 0 || y.High < 0 {
		return corners(in[0].Range, y, func(x, y int64) (int64, bool) { return x / y, y != -1 || fits(float64(x)) })
	}
	size := absRange(a, in)
	if size == unbounded {
		return unbounded
	}
	return Range{Low: -size.High, High: size.High}
}

func andRange(_ *Attrs, in []Bounded) Range {
	r := unbounded
	for _, x := range in {
		if mask := x.plain(); mask.Low >= 0 {
			r = Range{High: min(r.High, mask.High)}
		}
	}
	return r
}

// sumRange bounds the sums of any number of elements, from fewest to most.
func sumRange(x Range, fewest, most int) Range {
	return corners(x, Range{Low: int64(fewest), High: int64(most)}, times)
}
