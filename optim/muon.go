package optim

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/optstate"
	"github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/internal/shard"
)

// Muon steps along each matrix's momentum, made nearly orthogonal by a few Newton-Schulz iterations in 16 bits, as in PyTorch.
// It takes matrices, and stacks of them [count, rows, columns] such as experts. Give embeddings, heads and vectors to AdamW.
//
// However the parameters are distributed, each matrix is iterated on by one rank, and equal matrices go through one product.
type Muon struct {
	LR, WeightDecay, Momentum float64
	Nesterov                  bool
	// MatchAdamW scales a step by 0.2 sqrt(max(rows, columns)), so that AdamW's rate and decay suit it. That is PyTorch's
	// "match_rms_adamw". Otherwise the scale is sqrt(max(1, rows/columns)).
	MatchAdamW bool

	members members
	rows    map[*engine.Param][]int // from Divide

	emulatesFloat16 bool // so that tests on a CPU reach the iteration of a GPU
}

var muonKind = optstate.OptimizerKind{Name: "muon", States: []string{"momentum"}}

// mostBatched bounds the elements that a rank iterates on at once, unless one parameter has more. Such products fill any GPU.
const mostBatched = 1 << 27

// NewMuon starts with PyTorch's settings: LR 1e-3, WeightDecay 0.1, and Nesterov's Momentum of 0.95.
func NewMuon(params []*sherd.Param) *Muon {
	o := &Muon{LR: 1e-3, WeightDecay: 0.1, Momentum: 0.95, Nesterov: true, rows: map[*engine.Param][]int{}}
	o.members.add(muonKind, params, nil)
	for _, p := range params {
		shape := p.Shape()
		if len(shape) != 2 && len(shape) != 3 {
			fault.Fail("muon", "%s has the shape %v, and is no matrix or stack of matrices; give it to AdamW", bridge.Param(p).Name(), shape)
		}
		o.Divide(p, shape[len(shape)-2])
	}
	return o
}

// Divide says that a parameter is several matrices, one below another, with so many rows each. A fused weight of queries, keys
// and values is then updated as three would be.
func (o *Muon) Divide(param *sherd.Param, rows ...int) {
	p, total := bridge.Param(param), 0
	if o.members.byParam[p] == nil {
		fault.Fail("muon", "it can divide only its own parameters")
	}
	for _, n := range rows {
		total += n
	}
	if shape := param.Shape(); total != shape[len(shape)-2] || slices.Min(rows) < 1 {
		fault.Fail("muon", "%s has %d rows, which cannot be divided into %v", p.Name(), shape[len(shape)-2], rows)
	}
	o.rows[p] = slices.Clone(rows)
}

// ZeroGrad makes the gradients absent, without an update.
func (o *Muon) ZeroGrad() { o.members.zeroGrad() }

// Step updates each parameter that has a gradient, and consumes the gradient. Others are left untouched. Every rank calls it.
func (o *Muon) Step() { o.StepIf(nil) }

// StepIf is Step, except that where a Bool scalar is false it only consumes the gradients. Ranks decide together: all
// skip the update if the condition is false on any.
func (o *Muon) StepIf(condition *sherd.Tensor) {
	if !(o.Momentum >= 0 && o.Momentum < 1) {
		fault.Fail("muon", "the momentum %v must be in [0, 1)", o.Momentum)
	}
	o.members.checkSettings(o.LR, o.WeightDecay)
	settings := []float64{o.LR, o.WeightDecay, o.Momentum, 0}
	if o.Nesterov {
		settings[3]++
	}
	if o.MatchAdamW {
		settings[3] += 2
	}
	o.members.step(condition, settings, func(c *engine.Context, due []*member, condition ir.Val) {
		for _, batch := range o.batches(c, due) {
			tidily(c, func() { o.update(c, batch, condition) })
		}
	})
}

// batches groups the members that are alike, in the same way on all ranks. It consumes the gradients of other stages' parameters.
func (o *Muon) batches(c *engine.Context, due []*member) (batches [][]*member) {
	var kinds [][]*member
	for _, m := range due {
		if m.Param.IsElsewhere {
			o.members.states(m) // a checkpoint needs the same ones on all ranks
			c.SetGrad(m.Param, nil)
			continue
		}
		i := slices.IndexFunc(kinds, func(kind []*member) bool {
			return place.LieAlike(kind[0].Param, m.Param) && slices.Equal(o.rows[kind[0].Param], o.rows[m.Param])
		})
		if i < 0 {
			i, kinds = len(kinds), append(kinds, nil)
		}
		kinds[i] = append(kinds[i], m)
	}
	for _, kind := range kinds {
		whole := kind[0].Param.Var().Extent().Full()
		batches = slices.AppendSeq(batches, slices.Chunk(kind, place.Dealt(kind[0].Param)*max(mostBatched/whole.Elements(), 1)))
	}
	return batches
}

func (o *Muon) update(c *engine.Context, batch []*member, condition ir.Val) {
	times := func(x ir.Val, factor float64) ir.Val { return c.Mul(x, c.Spread(c.Scalar(ir.Float32, factor), x)) }
	unlessSkipped := func(updated, old ir.Val) *engine.Value {
		if condition != nil {
			updated = c.Do(ir.Select, c.Spread(condition, old), updated, old)
		}
		return updated.(*engine.Value)
	}
	params, directions := make([]*engine.Param, len(batch)), make([]ir.Val, len(batch))
	for i, m := range batch {
		state, grad := o.members.states(m)[0], c.Grad(m.Param)
		old := c.Get(state)
		direction := c.Add(old, times(c.Sub(grad, old), 1-o.Momentum))
		c.Set(state, unlessSkipped(direction, old))
		if o.Nesterov {
			direction = c.Sub(direction, times(c.Sub(direction, grad), 1-o.Momentum))
		}
		params[i], directions[i] = m.Param, c.Cast(direction, ir.BFloat16)
		c.SetGrad(m.Param, nil)
	}
	first := params[0]
	rows, whole, unit := o.rows[first], first.Var().Extent().Full(), shard.UnitOf(first)
	it := iteration{c, unit != nil && ir.IsNarrow(unit.Compute) && (o.emulatesFloat16 || multipliesFloat16(c))}
	// All of a parameter's step has the scale of its first matrix, against which the others are scaled while they are whole.
	scale := o.scale(rows[0], whole.Dim(-1))
	steps := place.OnWholeMatrices(c, params, directions, func(x ir.Val) ir.Val {
		return it.byMatrix(x, rows, func(rows int) float64 { return o.scale(rows, whole.Dim(-1)) / scale })
	})
	for i, m := range batch {
		stored := c.Get(m.Param.Var())
		weight := c.Sub(times(c.Float(stored), 1-o.LR*o.WeightDecay), times(c.Float(steps[i]), o.LR*scale))
		c.SetParam(m.Param, unlessSkipped(c.Cast(weight, stored.Type().DType), stored))
	}
}

func (o *Muon) scale(rows, columns int) float64 {
	if o.MatchAdamW {
		return 0.2 * math.Sqrt(float64(max(rows, columns)))
	}
	return math.Sqrt(max(1, float64(rows)/float64(columns)))
}
