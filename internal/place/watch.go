package place

import (
	"hash/crc32"
	"math"
	"slices"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/shard"
)

// After the start, ranks compare only what the host has seen of their data, which waits for no device. Each tensor that a program
// makes of its own numbers gets a short look, and results keep that of their newest source.

// sources counts a session's. It takes no look before the session has a Watch.
type sources struct {
	isWatched atomic.Bool
	count     atomic.Uint64
}

// NoteSource takes a look at the data of a new value.
func NoteSource(v *engine.Value, data []byte) *engine.Value {
	const mostFloats = 1 << 12
	all, of := engine.Attached[sources](v.Session()), v.Type()
	if !all.isWatched.Load() || of.Elements() < 2 {
		return v
	}
	source := &engine.Source{Serial: all.count.Add(1)}
	if of.DType.IsFloat() { // hosts may round them differently
		f := fingerprintOf(of, data, of.Elements()/mostFloats|1)
		source.Sum, source.Norm = f.Sums[0]+f.Sums[1]/2, f.Norm
	} else {
		source.Hash = crc32.ChecksumIEEE(data)
	}
	return v.FromSource(source)
}

// Watch collects the sources of what a group's ranks must have alike.
type Watch struct {
	exchange func(c *engine.Context, label string, own []int) [][]int
	seen     []*engine.Source
}

// NewWatch is called before the data is made.
func NewWatch(s *engine.Session, g *shard.Group) *Watch {
	engine.Attached[sources](s).isWatched.Store(!s.IsFake())
	return &Watch{exchange: shard.Exchanger(g)}
}

// See notes a value's source, if it has one.
func (w *Watch) See(c *engine.Context, v *engine.Value) {
	const mostSeen = 256
	if source := v.Source(); source != nil && len(w.seen) < mostSeen && !slices.Contains(w.seen, source) {
		w.seen = append(w.seen, source)
		c.OnFailure(func() { w.seen = nil })
	}
}

// Unlike returns a member that has seen other data than the first since the last call, or else zero. All members call it, and get
// the same answer. Ranks that have made their tensors in different ways are not compared.
func (w *Watch) Unlike(c *engine.Context, label string) (member int) {
	const fields, rounding = 3, 1e-4
	if c.Session().IsFake() {
		return 0
	}
	var own []int
	for _, s := range w.seen {
		own = append(own, int(s.Hash), int(math.Float64bits(s.Sum)), int(math.Float64bits(s.Norm)))
	}
	w.seen = nil
	all, float := w.exchange(c, label, own), func(bits int) float64 { return math.Float64frombits(uint64(bits)) }
	return max(slices.IndexFunc(all, func(other []int) bool {
		for i := 0; i < len(other) && len(other) == len(all[0]); i += fields {
			a, b := all[0][i:], other[i:]
			if a[0] != b[0] || math.Abs(float(a[1])-float(b[1])) > rounding*float(a[2]) {
				return true
			}
		}
		return false
	}), 0)
}

// see notes an operand of a forward pass.
func (c context) see(v *engine.Value) {
	if c.InBackward() {
		return
	}
	c.isDue = true
	for _, w := range c.watches {
		if v.Layout() == nil {
			w.See(c.Context, v)
		}
	}
}

// compareSeen fails on all ranks of a group whose data has differed. They call it once for a pass: at the start of its backward pass
// or, if it has none, where they put a result together.
func (c context) compareSeen() {
	if !c.isDue {
		return
	}
	c.isDue = false
	for _, w := range c.watches {
		if member := w.Unlike(c.Context, "the data of a mesh"); member > 0 {
			c.FailOn("place", nil, unlikeRows, member)
		}
	}
}

// endsPass reports whether an op makes a loss, or another number, of parts.
func (o *localOp) endsPass() bool {
	return o.op == ir.CrossEntropy || o.results[0].Elements() == 1
}
