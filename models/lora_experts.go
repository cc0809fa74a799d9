package models

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/nn"
)

// An adapter on experts is one for each of them, side by side: its a is [expert, rank, in], and its b [expert, 1, out*rank].
// peft calls that a target parameter, and stores b as the transpose of [expert, out*rank].

// expertLayer is one matrix of each of a block's experts.
type expertLayer struct {
	name       string
	parts      []string // what published files call it, or its two halves
	of         *expertMLPs
	weight     *sherd.Param
	transposed bool // transformers has it as [expert, in, out]
}

func (l expertLayer) adapter() **adapter {
	if l.weight == l.of.Up {
		return &l.of.upAdapter
	}
	return &l.of.downAdapter
}

// adaptedExperts may have a rank and an alpha of their own.
type adaptedExperts struct {
	expertLayer
	lora LoRA
}

// partsAmong counts the layer's parts that are among the targets. Its own name stands for them all.
func (l expertLayer) partsAmong(targets []string) (found, all int) {
	if endsInAny(l.name, targets) {
		return 1, 1
	}
	for _, part := range l.parts {
		if endsInAny(moduleOf(l.name)+"."+part, targets) {
			found++
		}
	}
	return found, len(l.parts)
}

func (m *Model) targetedExperts(targets ...string) []expertLayer {
	return slices.DeleteFunc(slices.Clone(m.names.experts), func(l expertLayer) bool {
		found, _ := l.partsAmong(targets)
		return found == 0
	})
}

// targetExperts completes a new set. In a model with experts its config lists whole names, since peft takes a short one
// for the experts too, at another rank.
func (m *Model) targetExperts(set *adapterSet) error {
	if len(m.names.experts) == 0 {
		return nil
	}
	modules, parameters := []string{}, []string(nil)
	for _, l := range set.layers {
		modules = append(modules, set.place.of(l.name))
	}
	for _, t := range set.tables {
		if name := set.place.of(t.name); t.isBare {
			parameters = append(parameters, name)
		} else {
			modules = append(modules, moduleOf(name))
		}
	}
	for _, l := range m.targetedExperts(set.Targets...) {
		if found, all := l.partsAmong(set.Targets); found < all {
			return fmt.Errorf("the experts' %s are one matrix with one adapter, so name both or neither", strings.Join(l.parts, " and "))
		}
		set.experts, parameters = append(set.experts, adaptedExperts{l, set.LoRA}), append(parameters, set.place.of(l.name))
	}
	set.config["target_modules"], set.config["target_parameters"] = modules, parameters
	return nil
}

// findExperts completes a set that is being loaded.
func (c *adapterConfig) findExperts(m *Model, set *adapterSet) error {
	for _, l := range m.names.experts {
		if name := set.place.of(l.name); endsInAny(name, c.parameters) {
			set.experts = append(set.experts, adaptedExperts{l, c.of(name)})
		}
	}
	for _, target := range c.parameters {
		isNamed := func(name string) bool { return endsInAny(set.place.of(name), []string{target}) }
		if !slices.ContainsFunc(set.experts, func(l adaptedExperts) bool { return isNamed(l.name) }) &&
			!slices.ContainsFunc(set.tables, func(t adaptedTable) bool { return t.isBare && isNamed(t.name) }) {
			return fmt.Errorf("target_parameters has %q, but adapters are implemented only on the matrices of experts and routers", target)
		}
	}
	// Where those are square, no shape would tell.
	if len(set.experts) > 0 && !set.experts[0].transposed && strings.HasPrefix(string(c.all["peft_version"]), `"0.18.`) {
		return errors.New("peft_version is 0.18, whose adapters on these experts have another layout than later versions read")
	}
	return nil
}

func (l adaptedExperts) add(s *sherd.Session, dropout nn.Dropout) {
	shape := l.weight.Shape()
	count, out, in := shape[0], shape[1], shape[2]
	bound := 1 / math.Sqrt(float64(in))
	*l.adapter() = &adapter{
		a:     sherd.NewParam(s, sherd.Uniform(-bound, bound), count, l.lora.Rank, in),
		b:     sherd.NewParam(s, sherd.Init{}, count, 1, out*l.lora.Rank),
		scale: l.lora.scale(), dropout: dropout,
	}
}

// ofExperts returns the adapter's term for the rows that come from the tokens x. It is nil if the adapter is.
func (a *adapter) ofExperts(x *sherd.Tensor, routing nn.Routing, p *pass) func(*nn.Dispatch, *sherd.Tensor) *sherd.Tensor {
	if a == nil {
		return nil
	}
	return func(d *nn.Dispatch, rows *sherd.Tensor) *sherd.Tensor {
		if p.rate(&a.dropout) > 0 { // drawn for the tokens, since only they have ids
			width := routing.Experts.Dim(1) * rows.Dim(1)
			ones := engine.For("dropout", bridge.Value(x)).Full(rows.DType(), bridge.Value(x).Type().With(-1, width), 1)
			rows = rows.Mul(d.Sorted(a.dropout.Forward(bridge.Tensor(ones)).Reshape(-1, width)))
		}
		lower := a.a.Tensor()
		return d.Project(d.Project(rows, lower).MulScalar(a.scale), a.b.Tensor().Reshape(lower.Dim(0), -1, lower.Dim(1)))
	}
}

// factors returns what an adapter needs to change a tensor of a file: rows of a, and rows of b, from an element of which on
// lie those for the tensor's rows.
func (a *adapter) factors(t fileTensor) (lower, raise rowRange, at int) {
	shape := a.a.Shape()
	if len(shape) == 2 {
		return allRows(a.a), allRows(a.b), 0
	}
	rank, out := shape[1], t.param.Shape()[1]
	expert := t.first / out
	return rowRange{a.a, expert * rank, rank}, rowRange{a.b, expert, 1}, t.first % out * rank
}

// fileTensors lists the adapter as peft stores it. That wraps the experts' module once for each adapter, the first innermost.
func (l adaptedExperts) fileTensors() []fileTensor {
	a, name := *l.adapter(), moduleOf(l.name)
	if a == l.of.upAdapter && l.of.downAdapter != nil {
		name += ".base_layer"
	}
	return []fileTensor{
		{name: name + ".lora_A.weight", rowRange: allRows(a.a)},
		{name: name + ".lora_B.weight", rowRange: allRows(a.b), transposed: true, dims: []int{l.weight.Shape()[1], allRows(a.a).rows}},
	}
}
