package sherd

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/operand"
	"github.com/sherd-ml/sherd/internal/quantize"
	"github.com/sherd-ml/sherd/internal/rng"
	"github.com/sherd-ml/sherd/internal/shard"
)

// Param is a tensor that training changes. It takes no memory until it is first used, so a rank that shards it only
// ever fills its own part.
type Param struct{ inner engine.Param }

// Init gives a parameter its first values. The zero value gives zeros. Random values depend only on the session's seed
// and the order in which parameters are made, so they are the same on any number of ranks and on any device.
type Init struct {
	source func(p *engine.Param) memory.Source
}

// pure is the Init of a fill that runs no code of the user's, and cannot fail.
func pure(fill func(p *engine.Param) memory.Fill) Init {
	return Init{func(p *engine.Param) memory.Source { return memory.Source{Fill: fill(p), IsPure: true} }}
}

// Normal draws from a normal distribution around zero.
func Normal(deviation float64) Init {
	return pure(func(p *engine.Param) memory.Fill { return p.RandomFill(rng.Normal(deviation)) })
}

// Uniform draws uniformly between two bounds.
func Uniform(low, high float64) Init {
	d := rng.ByQuantile(func(u float64) float64 { return low + float64(u*(high-low)) })
	return pure(func(p *engine.Param) memory.Fill { return p.RandomFill(d) })
}

// Constant gives every element one value.
func Constant(value float64) Init {
	return pure(func(*engine.Param) memory.Fill {
		return func(dst []float32, _ int) error {
			for i := range dst {
				dst[i] = float32(value)
			}
			return nil
		}
	})
}

// Values gives a copy of all the elements, in row-major order.
func Values(values []float32) Init {
	values = slices.Clone(values)
	return pure(func(p *engine.Param) memory.Fill {
		if whole := p.Var().Extent().Full(); whole.Elements() != len(values) {
			fault.Fail("initialise", "the shape %s has %d elements, but there are %d values", whole, whole.Elements(), len(values))
		}
		return func(dst []float32, offset int) error {
			copy(dst, values[offset:])
			return nil
		}
	})
}

// InitFunc has fill write the elements from a row-major offset on. It is asked only for this rank's part, in pieces,
// from several goroutines at once.
func InitFunc(fill func(dst []float32, offset int) error) Init {
	fault.NeedFunc("initialise", fill != nil)
	return Init{func(*engine.Param) memory.Source { return memory.Source{Fill: fill} }}
}

// NewParam makes a Float32 parameter.
func NewParam(s *Session, init Init, dims ...int) *Param {
	p := param(s.context().Session().NewParam(ir.Type{DType: Float32, Shape: operand.Shape("new parameter", dims)}))
	p.Reset(init)
	return p
}

func (p *Param) context() *engine.Context { return p.Session().context() }

// Session is the parameter's session.
func (p *Param) Session() *Session { return session(p.core().Session()) }

// Shape is that of the whole parameter, however it is sharded.
func (p *Param) Shape() []int {
	whole := p.core().Var().Extent().Full()
	return append([]int{}, whole.Slice()...)
}

// DType is the type in which the parameter is stored.
func (p *Param) DType() DType { return p.core().Var().Type().DType }

// SetDType changes that to another float type. Call it before the parameter is distributed.
func (p *Param) SetDType(dtype DType) { p.core().SetDType(dtype) }

// Reset drops the parameter's values for those of an Init.
func (p *Param) Reset(init Init) {
	var source memory.Source
	if init.source != nil {
		source = init.source(p.core())
	}
	if p.core().IsQuantized() {
		quantize.Defer(p.core().Quantized(), source.Fill)
		return
	}
	p.core().Var().DeferTo(source)
}

// Tensor reads the whole parameter, for a forward pass. Its gradient flows to the parameter.
// Reading a sharded parameter gathers it, so all its ranks must read it. The tensor keeps the values of now, so
// read it in each step: a backward pass is an error if its forward pass used a tensor from before the last update.
func (p *Param) Tensor() *Tensor { return tensor(p.context().ReadParam(p.core())) }

// Set gives the parameter the values of a whole tensor, of which a rank keeps its part. As with SetLocal and
// SetGrad, replicas must all give the same values, except that of random ones they all take the first replica's.
func (p *Param) Set(whole *Tensor) {
	c := contextOf("set", whole)
	c.NoGrad(func() { p.SetLocal(tensor(shard.PartOf(c, p.core(), whole.value()))) })
}

// Local is the part that this rank stores, with no gradient. Without sharding it is the whole parameter.
// An optimizer computes a new one from it and Grad, element by element.
func (p *Param) Local() *Tensor { return tensor(p.context().Get(p.core().Var())) }

// SetLocal replaces the part that this rank stores. The padding of a shard stays zero, as it does in SetGrad.
func (p *Param) SetLocal(local *Tensor) {
	contextOf("set", local)
	if local.DType().IsFloat() && local.DType() != p.DType() {
		local = local.Detach().Cast(p.DType())
	}
	c := p.context()
	shard.Assign(c, p.core(), shard.ClearPadding(c, p.core(), local.value()))
	c.NoteOwnUpdate()
}

// Grad is the Float32 gradient of Local, or nil if there is none. Gradients accumulate over backward passes until an
// optimizer's Step consumes them, or SetGrad(nil).
func (p *Param) Grad() *Tensor { return tensor(p.context().Grad(p.core())) }

// SetGrad replaces the gradient. nil makes it absent.
func (p *Param) SetGrad(grad *Tensor) {
	c := p.context()
	shard.AssignGrad(c, p.core(), shard.ClearPadding(c, p.core(), grad.value()))
}

// Frozen reports whether the parameter takes no gradient.
func (p *Param) Frozen() bool { return p.core().Frozen() }

// SetFrozen changes that, from the next read on.
func (p *Param) SetFrozen(frozen bool) { p.core().SetFrozen(frozen) }

// OnGrad registers a hook that runs as soon as a backward pass has finished the parameter's gradient, reduction across
// ranks included. So dist.NoSync puts it off until the gradient is reduced. In a compiled call its ops join the graph.
func (p *Param) OnGrad(hook func(*Param)) (remove func()) {
	if hook == nil {
		fault.Fail("register a hook", "the hook is nil")
	}
	return p.core().OnGrad(func() { hook(p) })
}

// State is a tensor that changes but takes no gradient, such as a running mean or a cache. It starts as zeros.
type State struct{ inner engine.Variable }

// NewState makes a state variable.
func NewState(s *Session, dtype DType, dims ...int) *State {
	if !ir.IsKnown(dtype) {
		fault.Fail("new state", "unknown dtype")
	}
	return state(s.context().Session().NewVariable(ir.Type{DType: dtype, Shape: operand.Shape("new state", dims)}))
}

// NewState makes a Float32 state variable of the shape of Local, such as an optimizer's moment. Make it after the
// parameter is distributed.
func (p *Param) NewState() *State { return state(p.core().Var().NewLike(Float32)) }

// Type is that of the values that the state holds on this rank.
func (v *State) Type() Type { return typeOf(v.core().Type()) }

// Tensor reads the latest value.
func (v *State) Tensor() *Tensor {
	return tensor(shard.GetState(v.core().Session().Context(), v.core()))
}

// Set gives the state a new value of its type. In a compiled call it is updated in place where possible.
//
// In a distributed module, a value that follows from a Mean or a Var over the first axis is a running statistic. All
// ranks must set it, and get its average over all their rows. Any other value, such as a cache, is the rank's own. If it
// follows from a Sum, Max or Min over the first axis, it is an error to apply it to data: reduce that over the ranks first.
func (v *State) Set(to *Tensor) {
	contextOf("set", to)
	shard.SetState(v.core().Session().Context(), v.core(), to.value())
}

// Free gives up the state's memory now. If it is used again, it holds zeros.
func (v *State) Free() { v.core().Defer(nil) }
