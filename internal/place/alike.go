package place

import (
	"encoding/json"
	"fmt"
	"math"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/shard"
)

// Ranks that give a mesh or a pipeline different rows, as under data parallelism, would get nonsense. Comparing every tensor
// would cost as much as the step. But such a program does it from its start, so the first few whole operands are compared.
// watch.go covers the rest of the run.

const (
	comparedOperands = 4
	largestCompared  = 1 << 22 // elements
)

// fingerprint tells tensors apart that differ by more than rounding.
type fingerprint struct {
	// Sums add the elements with random signs. Norm is about as large as they are, and zero for what is exact.
	Sums [4]float64
	Norm float64
}

func fingerprintOf(of *ir.Type, data []byte, stride int) (f fingerprint) {
	size := of.DType.Size()
	for i := 0; i < len(data)/size; i += stride {
		x, signs := ir.Element(of.DType, data[i*size:][:size]), ir.HashBits(uint32(i), 1)
		if math.IsNaN(x) || math.IsInf(x, 0) {
			continue
		}
		for k := range f.Sums {
			f.Sums[k] += x * float64(int(signs>>k&1)*2-1)
		}
		if of.DType.IsFloat() {
			f.Norm = math.Hypot(f.Norm, x)
		}
	}
	return f
}

func (f fingerprint) differs(other fingerprint) bool {
	for k, sum := range f.Sums {
		if math.Abs(sum-other.Sums[k]) > 0.05*max(f.Norm, other.Norm) {
			return true
		}
	}
	return false
}

// look is what ranks tell each other of a tensor. Values are those of its core, if that could be glimpsed.
type look struct {
	Type, Core string
	Values     fingerprint
}

func (l look) differs(other look) bool {
	return l.Type != other.Type || l.Core != "" && l.Core == other.Core && l.Values.differs(other.Values)
}

// IsComparable reports whether a value is one that [FirstUnlike] takes.
func IsComparable(v *engine.Value) bool { return v.Layout() == nil && v.Type().Elements() > 1 }

// FirstUnlike finds a value that some member of a group has otherwise than the first member, or returns nil. All members call
// it, and get the same answer.
func FirstUnlike(c *engine.Context, g *shard.Group, label string, values ...*engine.Value) (v *engine.Value, member int) {
	own := make([]look, len(values))
	for i, v := range values {
		own[i].Type = fmt.Sprint(v.Type().DType, v.Type().Slice())
		if of, data := (context{Context: c}).glimpse(v, largestCompared); data != nil {
			own[i].Core, own[i].Values = fmt.Sprint(of.Slice()), fingerprintOf(of, data, 1)
		}
	}
	message, err := json.Marshal(own)
	fault.Check(label, err)
	messages, err := g.Owner.Exchange(label, message)
	fault.Check(label, err)
	all, common := make([][]look, len(messages)), len(own)
	for member, message := range messages {
		fault.Check(label, json.Unmarshal(message, &all[member]))
		common = min(common, len(all[member]))
	}
	for i, v := range values[:common] {
		for member, looks := range all {
			if looks[i].differs(all[0][i]) {
				return v, member
			}
		}
	}
	return nil, 0
}

const unlikeRows = "members 0 and %d of a group of the mesh have been given different tensors, but the ranks " +
	"of a mesh compute one result together; give them the same rows, and divide the batch along another dimension"

// compare fails on all ranks of a group if a whole value is among the mesh's first, and two of them have different ones.
func (c context) compare(v *engine.Value) {
	c.see(v)
	if c.compared.Load() >= comparedOperands || !IsComparable(v) || c.Session().IsFake() {
		return
	}
	c.compared.Add(1)
	for _, g := range c.groups {
		if unlike, member := FirstUnlike(c.Context, g, "an operand on a mesh", v); unlike != nil {
			c.FailOn("place", []*engine.Value{v}, unlikeRows, member)
		}
	}
}
