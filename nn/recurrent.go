package nn

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// RecurrentOptions shape an LSTM, a GRU or an RNN. The zero value gives one layer, which runs forwards and has biases.
type RecurrentOptions struct {
	Layers        int
	Bidirectional bool
	NoBias        bool
	Dropout       float64 // between layers, while training
	Projection    int     // an LSTM's proj_size: if not zero, the width to which its hidden states are projected
	ReLU          bool    // gives an RNN that activation in place of tanh
}

// RecurrentState is what a recurrent layer carries from one position to the next. Both tensors are Float32
// [layer*direction, batch, width], and nil stands for zeros. Only an LSTM has a Cell. With a Projection, that is the width of Hidden.
type RecurrentState struct{ Hidden, Cell *sherd.Tensor }

// LSTM is PyTorch's, with batch_first. Each position adds its ops to the graph, so each length of the input compiles.
type LSTM struct{ recurrent }

// NewLSTM draws all parameters uniformly within 1/sqrt(width) of zero.
func NewLSTM(s *sherd.Session, in, width int, opts RecurrentOptions) *LSTM {
	return &LSTM{newRecurrent(s, "lstm", ir.LSTMGates, in, width, opts)}
}

// GRU is PyTorch's, with batch_first, and is otherwise like LSTM.
type GRU struct{ recurrent }

// NewGRU draws all parameters uniformly within 1/sqrt(width) of zero.
func NewGRU(s *sherd.Session, in, width int, opts RecurrentOptions) *GRU {
	return &GRU{newRecurrent(s, "gru", ir.GRUGates, in, width, opts)}
}

// RNN is PyTorch's plain recurrent layer, with batch_first, and is otherwise like LSTM.
type RNN struct{ recurrent }

// NewRNN draws all parameters uniformly within 1/sqrt(width) of zero.
func NewRNN(s *sherd.Session, in, width int, opts RecurrentOptions) *RNN {
	return &RNN{newRecurrent(s, "rnn", 1, in, width, opts)}
}

type recurrent struct {
	// Weights has the parameters by PyTorch's names, such as weight_ih_l0 and bias_hh_l1_reverse.
	Weights map[string]*sherd.Param `sherd:""`
	Dropout Dropout

	op                               string
	gates, width, layers, directions int
	hidden                           int // the width of a hidden state
	hasReLU                          bool
}

func newRecurrent(s *sherd.Session, op string, gates, in, width int, opts RecurrentOptions) recurrent {
	if in < 1 || width < 1 || opts.Layers < 0 || !(opts.Dropout >= 0 && opts.Dropout < 1) {
		fault.Fail(op, "the widths %d and %d must be positive, the %d layers not negative, and the dropout %v in [0, 1)", in, width, opts.Layers, opts.Dropout)
	}
	if opts.Projection != 0 && (gates != ir.LSTMGates || opts.Projection < 0 || opts.Projection >= width) {
		fault.Fail(op, "only an LSTM takes a Projection, which must be positive and less than its width %d, not %d", width, opts.Projection)
	}
	if opts.ReLU && gates != 1 {
		fault.Fail(op, "only an RNN takes the option ReLU")
	}
	r := recurrent{
		Weights: map[string]*sherd.Param{}, Dropout: Dropout{Rate: opts.Dropout}, op: op, gates: gates, width: width,
		layers: max(opts.Layers, 1), directions: 1, hidden: cmp.Or(opts.Projection, width), hasReLU: opts.ReLU,
	}
	if opts.Bidirectional {
		r.directions = 2
	}
	init := sherd.Uniform(-1/math.Sqrt(float64(width)), 1/math.Sqrt(float64(width)))
	for layer := range r.layers {
		for direction := range r.directions {
			suffix := recurrentSuffix(layer, direction)
			r.Weights["weight_ih"+suffix] = sherd.NewParam(s, init, gates*width, in)
			r.Weights["weight_hh"+suffix] = sherd.NewParam(s, init, gates*width, r.hidden)
			if !opts.NoBias {
				r.Weights["bias_ih"+suffix], r.Weights["bias_hh"+suffix] = sherd.NewParam(s, init, gates*width), sherd.NewParam(s, init, gates*width)
			}
			if opts.Projection != 0 {
				r.Weights["weight_hr"+suffix] = sherd.NewParam(s, init, r.hidden, width)
			}
		}
		in = r.directions * r.hidden
	}
	return r
}

func recurrentSuffix(layer, direction int) string {
	return fmt.Sprint("_l", layer) + []string{"", "_reverse"}[direction]
}

// Forward takes [batch, position, in], and gives the last layer's hidden states as [batch, position, direction*width].
func (r *recurrent) Forward(x *sherd.Tensor) *sherd.Tensor {
	y, _, _ := r.run(x, nil, RecurrentState{})
	return y
}

// Run is Forward from a first state, and also returns the last. lengths, integers [batch] or nil, says how many positions of each
// row are real, as a packed sequence does in PyTorch: the others give zeros and leave the state as it is, whatever they hold.
// Other lengths compile nothing.
func (r *recurrent) Run(x, lengths *sherd.Tensor, first RecurrentState) (*sherd.Tensor, RecurrentState) {
	y, hiddens, cells := r.run(x, lengths, first)
	last := RecurrentState{Hidden: sherd.Stack(0, hiddens...)}
	if r.gates == ir.LSTMGates {
		last.Cell = sherd.Stack(0, cells...)
	}
	return y, last
}

// run leaves the last states apart, for a caller that does not need them.
func (r *recurrent) run(x, lengths *sherd.Tensor, first RecurrentState) (_ *sherd.Tensor, hiddens, cells []*sherd.Tensor) {
	isReal := r.check(x, lengths, first)
	if isReal != nil {
		x = sherd.Where(isReal, x, sherd.Zeros(x.Session(), x.DType()))
	}
	rows := value(x).Type().Axes(0, 1)
	for layer := range r.layers {
		if layer > 0 {
			x = r.Dropout.Forward(x)
		}
		outputs := make([]*sherd.Tensor, r.directions)
		for direction := range outputs {
			start := func(all *sherd.Tensor, width int) *sherd.Tensor {
				if all == nil {
					shape := rows
					shape.Append(width)
					return tensor(engine.For(r.op, value(x)).Full(ir.Float32, shape, 0))
				}
				return all.At(0, len(hiddens)).Cast(sherd.Float32)
			}
			state := RecurrentState{start(first.Hidden, r.hidden), start(first.Cell, r.width)}
			outputs[direction] = r.sweep(x, isReal, &state, recurrentSuffix(layer, direction), direction == 1)
			hiddens, cells = append(hiddens, state.Hidden), append(cells, state.Cell)
		}
		x = outputs[0]
		if len(outputs) > 1 {
			x = sherd.Concat(2, outputs...)
		}
	}
	return x, hiddens, cells
}

// check returns bools [batch, position, 1] that mark the real positions, or nil if there are no lengths.
func (r *recurrent) check(x, lengths *sherd.Tensor, first RecurrentState) *sherd.Tensor {
	c, weight := engine.For(r.op, value(x)), r.Weights["weight_ih_l0"]
	fail := func(bad *sherd.Tensor, format string, args ...any) {
		c.FailOn(r.op, []*engine.Value{value(bad), value(weight.Tensor())}, format, args...)
	}
	if in := weight.Shape()[1]; x.Rank() != 3 || x.Dim(2) != in || !x.DType().IsFloat() {
		fail(x, "the input must be floats [batch, position, %d]", in)
	}
	for i, state := range []*sherd.Tensor{first.Hidden, first.Cell} {
		if want := []int{r.layers * r.directions, x.Dim(0), []int{r.hidden, r.width}[i]}; state != nil && !slices.Equal(state.Shape(), want) {
			fail(state, "a state must have the shape %v", want)
		}
	}
	switch {
	case first.Cell != nil && r.gates != ir.LSTMGates:
		fail(first.Cell, "its state has no cell")
	case lengths == nil:
		return nil
	case lengths.Rank() != 1 || lengths.Len() != x.Dim(0) || !lengths.DType().IsInt():
		fail(lengths, "the lengths must be %d integers", x.Dim(0))
	}
	var isReal *sherd.Tensor
	c.Within(func() {
		if path, ok := strings.CutSuffix(bridge.Param(weight).Name(), ".weight_ih_l0"); ok {
			c.Path = path
		}
		isReal = realPositions(c, r.op, x, lengths)
	})
	return isReal
}

// realPositions checks the lengths of the rows of x, and returns bools [batch, position, 1] that mark what lies within them.
func realPositions(c *engine.Context, op string, x, lengths *sherd.Tensor) *sherd.Tensor {
	checked := tensor(operand.Index(c, op+": a length", value(x), value(lengths), x.Dim(1)+1, false))
	return sherd.Arange(x.Session(), x.Dim(1)).Less(checked.Unsqueeze(1)).Unsqueeze(2)
}

// sweep runs one direction of one layer. The state stays in float32, whatever the dtype of the products.
func (r *recurrent) sweep(x, isReal *sherd.Tensor, state *RecurrentState, suffix string, backwards bool) *sherd.Tensor {
	read := func(name string) *sherd.Tensor { return optional(r.Weights[name+suffix]) }
	fromInput, weight, bias := affine(x, read("weight_ih"), read("bias_ih")), read("weight_hh"), read("bias_hh")
	projection := read("weight_hr")
	if r.gates != ir.GRUGates && bias != nil { // once for all positions
		fromInput, bias = fromInput.Add(bias.Cast(fromInput.DType())), nil
	}
	// Positions lie side by side, which spares each a reshape.
	c, batch, terms := engine.For(r.op, value(x)), x.Dim(0), r.gates*r.width
	dtype, outputs, inputs := fromInput.DType(), make([]*sherd.Tensor, x.Dim(1)), fromInput.Reshape(batch, -1)
	for position := range outputs {
		if backwards {
			position = len(outputs) - 1 - position
		}
		input, own := value(inputs.Slice(1, position*terms, (position+1)*terms)), value(affine(state.Hidden, weight, bias))
		next := *state
		switch r.gates {
		case ir.LSTMGates:
			results := c.Multi(ir.LSTMCell, ir.Attrs{}, input, own, value(state.Cell))
			next = RecurrentState{tensor(results[0]), tensor(results[1])}
		case ir.GRUGates:
			next.Hidden = tensor(c.Do(ir.GRUCell, input, own, value(state.Hidden)))
		default:
			next.Hidden = r.activate(tensor(input).Cast(sherd.Float32).Add(tensor(own).Cast(sherd.Float32)))
		}
		if projection != nil {
			next.Hidden = Project(next.Hidden, projection).Cast(sherd.Float32)
		}
		outputs[position] = next.Hidden.Cast(dtype)
		if isReal != nil {
			moves := isReal.At(1, position)
			next = RecurrentState{sherd.Where(moves, next.Hidden, state.Hidden), sherd.Where(moves, next.Cell, state.Cell)}
			outputs[position] = sherd.Where(moves, outputs[position], sherd.Zeros(x.Session(), dtype))
		}
		*state = next
	}
	return sherd.Concat(1, outputs...).Reshape(batch, len(outputs), r.hidden)
}

func (r *recurrent) activate(x *sherd.Tensor) *sherd.Tensor {
	if r.hasReLU {
		return x.ReLU()
	}
	return x.Tanh()
}
