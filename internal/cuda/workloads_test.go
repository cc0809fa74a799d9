package cuda

import (
	"fmt"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

// sketch builds a graph for the compiler.
type sketch struct {
	*ir.Builder
	graph  ir.Graph
	inputs []ir.Val
}

func (s *sketch) Emit(op ir.Op, a *ir.Attrs, in, out []ir.Val) []ir.Val {
	operands := make([]*ir.Value, len(in))
	for i, v := range in {
		operands[i] = v.(*ir.Value)
	}
	node, err := s.graph.Add(op, a, nil, operands...)
	if err != nil {
		panic(err)
	}
	for _, v := range node.Out {
		out = append(out, v)
	}
	return out
}

func (s *sketch) input(dtype ir.DType, dims ...int) ir.Val { return s.shaped(dtype, ir.Dims(dims...)) }

func (s *sketch) shaped(dtype ir.DType, shape ir.Shape) ir.Val {
	s.inputs = append(s.inputs, s.With(ir.Input, ir.Attrs{DType: dtype, Shape: shape, Input: len(s.inputs)}))
	s.graph.Inputs++
	return s.inputs[len(s.inputs)-1]
}

// rows is an input whose number of rows may be the bound of the graph's one count.
func (s *sketch) rows(dtype ir.DType, rows, cols int, varies bool) ir.Val {
	if !varies {
		return s.input(dtype, rows, cols)
	}
	shape := ir.Count{N: rows, Bound: rows}.Vector()
	shape.Append(cols)
	return s.shaped(dtype, new(ir.Counts).InGraph(&shape))
}

func (s *sketch) output(values ...ir.Val) {
	for _, v := range values {
		s.graph.Outputs = append(s.graph.Outputs, ir.Output{Value: v.(*ir.Value), Over: ir.Fresh})
	}
}

func (s *sketch) update(input, value ir.Val) {
	s.graph.Outputs = append(s.graph.Outputs, ir.Output{Value: value.(*ir.Value), Over: input.(*ir.Value).Node.Attrs.Input})
}

func (s *sketch) multi(op ir.Op, flags ir.Flags, in ...ir.Val) []ir.Val {
	return append([]ir.Val(nil), s.Multi(op, ir.Attrs{Flags: flags}, in...)...)
}

func (s *sketch) biased(rows, cols int) ir.Val {
	x := s.input(ir.BFloat16, rows, cols)
	return s.Add(x, s.Spread(s.input(ir.BFloat16, cols), x))
}

type workload struct {
	name  string
	build func(s *sketch)
}

func (w workload) compile(t testing.TB) (*sketch, *passes.Result) {
	t.Helper()
	s := new(sketch)
	s.Builder = &ir.Builder{Emitter: s}
	w.build(s)
	result, err := passes.Compile(&s.graph, passes.Options{Target: Target()})
	must(t, err)
	return s, result
}

const tokens = 16 * 1024

// workloads are the parts of a step between its products, at GPT-2's sizes unless they name others.
var workloads = []workload{
	{"add_norm", func(s *sketch) {
		x := s.Add(s.input(ir.Float32, tokens, 768), s.Float(s.biased(tokens, 768)))
		out := s.multi(ir.Norm, ir.Centred, x, s.input(ir.Float32), s.input(ir.Float32, 768), s.input(ir.Float32, 768))
		s.output(x, s.Cast(out[0], ir.BFloat16), out[1], out[2])
	}},
	{"norm_grad", normGrad(tokens, 768, true)},
	{"rms_norm_grad_576", normGrad(tokens, 576, false)},
	{"rms_norm_grad_2048", normGrad(8192, 2048, false)},
	{"gelu", func(s *sketch) { s.output(s.Do(ir.GELU, s.biased(tokens, 3072))) }},
	{"gelu_grad", func(s *sketch) {
		dx := s.Do(ir.GELUGrad, s.biased(tokens, 3072), s.input(ir.BFloat16, tokens, 3072))
		s.output(dx, s.SumTo(dx, ir.Dims(3072)))
	}},
	{"bias_grad", func(s *sketch) { s.output(s.SumTo(s.input(ir.BFloat16, tokens, 2304), ir.Dims(2304))) }},
	{"causal_conv_grad", func(s *sketch) {
		x, dy := s.input(ir.BFloat16, 1, tokens, 6144), s.input(ir.BFloat16, 1, tokens, 6144)
		s.output(s.multi(ir.CausalConvGrad, ir.WithStarts, x, s.input(ir.BFloat16, 6144, 4), s.input(ir.Bool, 1, tokens), dy)...)
	}},
	{"swiglu_1536", func(s *sketch) {
		s.output(s.Mul(s.Do(ir.SiLU, s.input(ir.BFloat16, tokens, 1536)), s.input(ir.BFloat16, tokens, 1536)))
	}},
	{"rotary", func(s *sketch) {
		s.output(s.Do(ir.Rotary, s.input(ir.BFloat16, 4, 2048, 32, 64), s.input(ir.Float32, 1, 2048, 32), s.input(ir.Float32, 1, 2048, 32)))
	}},
	{"loss", loss(tokens, 50304)},
	{"loss_50257", loss(tokens, 50257)},
	{"loss_128256", loss(8192, 128256)},
	{"loss_4096", loss(8192, 4096)},
	{"embedding_grad", func(s *sketch) {
		table, dy := s.input(ir.Float32, 50304, 768), s.input(ir.Float32, tokens, 768)
		s.update(table, s.Do(ir.ScatterAdd, table, s.SpreadLeading(s.input(ir.Int32, tokens), dy.Type().Shape), dy))
	}},
	{"clip_and_adamw", clipAndAdamW},
}

func normGrad(rows, cols int, centred bool) func(*sketch) {
	return func(s *sketch) {
		in := []ir.Val{
			s.Float(s.input(ir.BFloat16, rows, cols)), s.input(ir.Float32, rows, cols), s.input(ir.Float32, cols), s.input(ir.Float32, rows, 1),
		}
		if centred {
			in = append(in, s.input(ir.Float32, rows, 1))
		}
		grads := s.multi(ir.NormGrad, ir.Centred.If(centred), in...)
		dx := s.Add(grads[0], s.input(ir.Float32, rows, cols))
		rounded := s.Cast(dx, ir.BFloat16)
		s.output(dx, rounded, grads[1])
		if centred {
			s.output(grads[2], s.SumTo(rounded, ir.Dims(cols)))
		}
	}
}

func loss(rows, classes int) func(*sketch) {
	return func(s *sketch) {
		logits, targets := s.input(ir.BFloat16, rows, classes), s.input(ir.Int32, rows)
		out := s.multi(ir.CrossEntropy, 0, logits, targets)
		s.output(out[0])
		s.update(logits, s.Do(ir.CrossEntropyGrad, logits, targets, out[1], s.input(ir.Float32, rows)))
	}
}

func clipAndAdamW(s *sketch) {
	sizes := []int{50304 * 768, 1024 * 768, 768, 768}
	for range 12 {
		sizes = append(sizes, 768, 768, 768*2304, 2304, 768*768, 768, 768, 768, 768*3072, 3072, 3072*768, 768)
	}
	var grads []ir.Val
	for _, n := range sizes {
		grads = append(grads, s.input(ir.Float32, n))
	}
	factor, settings := s.Do(ir.Tanh, s.Do(ir.SumSquares, grads...)), s.input(ir.Float32, ir.AdamSettings)
	for i, n := range sizes {
		state := []ir.Val{s.input(ir.Float32, n), s.input(ir.Float32, n), s.input(ir.Float32, n)}
		for j, v := range s.multi(ir.AdamW, 0, state[0], s.Mul(grads[i], s.Spread(factor, grads[i])), state[1], state[2], settings) {
			s.update(state[j], v)
		}
	}
}

// withWorkloads appends every workload's steps, to make a plan that can be loaded but not run.
func withWorkloads(t testing.TB, p *plan.Plan) *plan.Plan {
	for _, w := range workloads {
		_, result := w.compile(t)
		p.Steps, p.Bases = append(p.Steps, result.Plan.Steps...), max(p.Bases, result.Plan.Bases)
	}
	return p
}

func (s *sketch) newRun(t testing.TB, d device.Device, result *passes.Result) *device.Run {
	run := &device.Run{Bases: make([]device.Ptr, result.Plan.Bases)}
	for i, input := range s.inputs {
		high := 1.0
		if input.Type().DType == ir.Int32 {
			high = 4096
		}
		run.Bases[plan.FirstInputBase+i] = noise(t, d, input.Type().DType, input.Type().Elements(), 0.01, high)
	}
	for _, e := range extentsOf(result.Plan) {
		if run.Bases[e.Base] == 0 {
			run.Bases[e.Base] = allocate(t, d, e.High)
		}
	}
	return run
}

// mlpChain is the forward pass of some gated layers, in which products and our kernels alternate.
func mlpChain(rows, width, hidden int) workload {
	return workload{fmt.Sprintf("%dx%d", rows, width), func(s *sketch) {
		linear := func(x ir.Val, out int) ir.Val {
			return s.MatMul(x, s.input(ir.BFloat16, out, x.Type().Dim(1)), true, ir.BFloat16)
		}
		x := s.input(ir.Float32, rows, width)
		for range 12 {
			y := s.Cast(s.multi(ir.Norm, 0, x, s.input(ir.Float32), s.input(ir.Float32, width))[0], ir.BFloat16)
			x = s.Add(x, s.Float(linear(s.Mul(s.Do(ir.SiLU, linear(y, hidden)), linear(y, hidden)), width)))
		}
		s.output(x)
	}}
}
