package models

import (
	"errors"
	"math"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// A table is a matrix that has an adapter only if it is named: the embedding, the output layer, a router, or another outside the blocks.
// Where the first two are one matrix, each use of it has its own adapter, as in peft, so that a merged model has two matrices.
type table struct {
	name    string // of its weight
	weight  *sherd.Param
	adapter **adapter
	isBare  bool // transformers has no linear layer there, so peft takes it for a target parameter
}

type adaptedTable struct {
	table
	lora LoRA
}

func (m *Model) tableKinds() (kinds []string) {
	for _, t := range m.names.tables {
		if kind := lastPart(moduleOf(t.name)); !slices.Contains(kinds, kind) {
			kinds = append(kinds, kind)
		}
	}
	return kinds
}

func (m *Model) targetedTables(targets ...string) []table {
	return slices.DeleteFunc(slices.Clone(m.names.tables), func(t table) bool { return !endsInAny(moduleOf(t.name), targets) })
}

// targetTables adds the tables among the targets to a new set. One that is trained whole needs no adapter.
func (m *Model) targetTables(set *adapterSet) error {
	isSaved := func(t table) bool { return set.saves(t.name) }
	set.Targets = slices.DeleteFunc(set.Targets, func(target string) bool { return slices.ContainsFunc(m.targetedTables(target), isSaved) })
	if len(set.Targets) == 0 {
		return errors.New("every target is trained whole, so none is left for an adapter")
	}
	set.config["target_modules"] = set.Targets
	for _, t := range m.targetedTables(set.Targets...) {
		set.tables = append(set.tables, adaptedTable{t, set.LoRA})
	}
	return nil
}

// findTables completes a set that is being loaded.
func (c *adapterConfig) findTables(m *Model, set *adapterSet) {
	for _, t := range m.names.tables {
		if name := set.place.of(t.name); t.isBare && endsInAny(name, c.parameters) {
			set.tables = append(set.tables, adaptedTable{t, c.of(name)})
		} else if c.adapts(moduleOf(name), false) {
			set.tables = append(set.tables, adaptedTable{t, c.of(moduleOf(name))})
		}
	}
}

// hasParameters reports whether peft has any of the adapters as target parameters.
func (set *adapterSet) hasParameters() bool {
	return len(set.experts) > 0 || slices.ContainsFunc(set.tables, func(t adaptedTable) bool { return t.isBare })
}

// add starts the adapter as peft does, which gives an embedding's no dropout.
func (t adaptedTable) add(m *Model, dropout nn.Dropout) {
	shape := t.weight.Shape()
	bound := 1 / math.Sqrt(float64(shape[1]))
	first := sherd.Uniform(-bound, bound)
	if t.adapter == &m.tokensAdapter {
		first = sherd.Normal(1)
	}
	*t.adapter = &adapter{
		a:     sherd.NewParam(m.session, first, t.lora.Rank, shape[1]),
		b:     sherd.NewParam(m.session, sherd.Init{}, shape[0], t.lora.Rank),
		scale: t.lora.scale(), dropout: dropout,
	}
}

// fileTensors lists the adapter as peft stores it.
func (t adaptedTable) fileTensors(m *Model) []fileTensor {
	a, module := *t.adapter, moduleOf(t.name)
	if a != m.tokensAdapter {
		return []fileTensor{{name: module + ".lora_A.weight", rowRange: allRows(a.a)}, {name: module + ".lora_B.weight", rowRange: allRows(a.b)}}
	}
	return []fileTensor{
		{name: module + ".lora_embedding_A", rowRange: allRows(a.b), transposed: true},
		{name: module + ".lora_embedding_B", rowRange: allRows(a.a), transposed: true},
	}
}

// underAdapter is peft's name for the weight of a module that has an adapter.
func underAdapter(name string) string { return moduleOf(name) + ".base_layer.weight" }

// mergedConfig is that of the model with its adapters merged.
func (m *Model) mergedConfig() Config {
	c := m.config
	if m.isTied() && (m.tokensAdapter != nil || m.headAdapter != nil) {
		c.Tied = false
	}
	return c
}

// embed returns the tokens' vectors, not yet scaled.
func (m *Model) embed(ids *sherd.Tensor) *sherd.Tensor {
	x := m.lookUp(m.tokens, ids)
	if a := m.tokensAdapter; a != nil {
		low := m.lookUp(&nn.Embedding{Weight: a.b}, ids).MulScalar(a.scale)
		x = x.Add(nn.Project(low, a.a.Tensor().Transpose(0, 1)).Cast(sherd.Float32))
	}
	return x
}

// headMask returns the factors of the dropout before the output layer's adapter, or nil. They are drawn for the whole stream
// and then picked, since a token's draws depend on its place among all.
func (m *Model) headMask(x *sherd.Tensor, p *pass) *sherd.Tensor {
	if m.headAdapter == nil || p.rate(&m.headAdapter.dropout) == 0 {
		return nil
	}
	return p.keepScored(p.drop(&m.headAdapter.dropout, x.Detach().MulScalar(0).AddScalar(1)))
}

// project gives the stream a score for each token. The mask may be nil.
func (m *Model) project(x, mask *sherd.Tensor) (y *sherd.Tensor) {
	if m.head != nil {
		y = nn.Call(m.head, x)
	} else {
		y = nn.Project(x, m.tokens.Weight.Tensor())
	}
	if a := m.headAdapter; a != nil {
		if mask != nil {
			x = x.Mul(mask)
		}
		low := nn.Project(x, a.a.Tensor()).MulScalar(a.scale)
		y = y.Add(nn.Project(low, a.b.Tensor())).Cast(y.DType())
	}
	return y
}
