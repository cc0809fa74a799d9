package dense

import (
	"cmp"
	"math"
	"sync"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
)

const (
	// sampledDepth is how much of a row or a column tells what its operand is like.
	sampledDepth = 64
	// Past these spreads, most panels or rows are not even under a narrow leeway, or a wide one.
	narrowSpread, wideSpread = 2.7, 5.5
	// searchedRows is the number of rows that one task searches for zeros.
	searchedRows = 128
)

// uncrossed is the plain form of a crossed product, for operands that balancing would be wasted on, such as those after a ReLU.
// It adds in the order of a crossed product's plain tiles, so a row that takes those has the same bits in both.
type uncrossed struct {
	once     sync.Once
	machine  machine
	product  *product // nil until a run needs it
	searches sync.Pool
}

// forOperands is the form of a product that suits a run, and its leeways. Samples of B or of a transposed A decide that, but the rows of
// any other A are examples, and none may change another's bits. So each of those must be sure to take plain tiles.
func (p *product) forOperands(team *pool.Team, args []device.Ptr, size productSize) (_ *product, wideB bool) {
	if p.crossing == nil {
		return p, false
	}
	a, u := uintptr(args[0]), &p.crossing.uncrossed
	spreadA, spreadB := float32(0), usualSpread(uintptr(args[1]), p.b, p.N, size.depth)
	if p.packA != nil {
		spreadA = usualSpread(a, p.a, size.rows, size.depth)
	}
	switch {
	case p.packA != nil && spreadA <= narrowSpread && spreadB > narrowSpread && spreadB <= wideSpread:
		return p, true
	case spreadB > narrowSpread || spreadA > wideSpread:
	case p.packA == nil && hasZero(a, p.a, min(size.depth, sampledDepth)) && p.allRowsHaveZeros(team, a, size):
	default:
		return p, false
	}
	u.once.Do(func() {
		if plain, err := newProductOfDepth(&p.MatMul, u.machine, p.sliceDepth); err == nil { // or the crossed one will do
			u.product = plain
		}
	})
	return cmp.Or(u.product, p), false
}

// usualSpread is the median spread of three rows of A, or of three columns of B. A zero in any overrules that, since few come alone.
func usualSpread(base uintptr, o routine.Operand, count, depth int) float32 {
	if o.Step > o.Side { // each element is a line of its own anyway, and neighbouring tokens are alike
		o.Step *= max(depth/sampledDepth, 1)
	}
	of := func(i int) float32 { return spread(at(base, i*o.Side), o, min(depth, sampledDepth)) }
	x, y, z := of(count/6), of(count/2), of(count-1-count/6)
	if most := max(x, y, z); most == math.MaxFloat32 {
		return most
	}
	return max(min(x, y), min(max(x, y), z))
}

// spread divides the root of the mean square of some elements by their geometric mean, which the mean of their bits gives.
// That is about 1.9 for normal numbers, and twice as much for their products.
func spread(address uintptr, o routine.Operand, depth int) float32 {
	var squares float64
	var bits uint64
	for k := range depth {
		x := routine.Read(at(address, k*o.Step), o.DType)
		if x == 0 || math.IsNaN(float64(x)) {
			return math.MaxFloat32
		}
		squares, bits = squares+float64(x)*float64(x), bits+uint64(math.Float32bits(x)<<1>>1)
	}
	return float32(math.Sqrt(squares/float64(depth))) / math.Float32frombits(uint32(bits/uint64(depth)))
}

// hasZero searches a dense row.
func hasZero(row uintptr, o routine.Operand, depth int) bool {
	// A word has a zero if taking one from each of its elements' sizes borrows.
	ones := uint64(0x0000000100000001)
	if o.Step < wordBytes {
		ones = 0x0001000100010001
	}
	signs, lines := ones<<(8*o.Step-1), depth*o.Step/lineBytes
	for _, line := range view[[lineBytes / 8]uint64](row, lines) {
		var borrowed uint64
		for _, word := range line {
			borrowed |= word&^signs - ones
		}
		if borrowed&signs != 0 {
			return true
		}
	}
	for k := lines * lineBytes / o.Step; k < depth; k++ {
		if routine.Read(at(row, k*o.Step), o.DType) == 0 {
			return true
		}
	}
	return false
}

// zeroSearch looks for a slice of a row of A that has no zero. Searches are reused, so that a run allocates nothing.
type zeroSearch struct {
	*product
	base  uintptr
	size  productSize
	found atomic.Bool
	body  func(worker, task int)
}

func (p *product) allRowsHaveZeros(team *pool.Team, a uintptr, size productSize) bool {
	searches := &p.crossing.uncrossed.searches
	s, ok := searches.Get().(*zeroSearch)
	if !ok {
		s = &zeroSearch{product: p}
		s.body = s.runTask
	}
	defer searches.Put(s)
	s.base, s.size = a, size
	s.found.Store(false)
	team.For(ceilDiv(size.rows, searchedRows), s.body)
	return !s.found.Load()
}

func (s *zeroSearch) runTask(_, task int) {
	for row := task * searchedRows; row < min((task+1)*searchedRows, s.size.rows) && !s.found.Load(); row++ {
		for k := 0; k+routine.CrossRound <= s.size.depth; k += s.sliceDepth {
			if !hasZero(at(s.base, row*s.a.Side+k*s.a.Step), s.a, min(s.sliceDepth, s.size.depth-k)) {
				s.found.Store(true)
			}
		}
	}
}
