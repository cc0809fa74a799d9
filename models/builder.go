package models

import (
	"fmt"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/nn"
)

// A builder makes a model's layers, and notes for each what transformers calls it. Loading, export and LoRA all work
// from those notes, so a family names each tensor once.
type builder struct {
	session *sherd.Session
	config  Config // while a block is built, as that block sees it
	names   *fileNames
	layer   int    // the block being built
	prefix  string // of the names being given
	rotary  map[rotaryShape]*frequencies
}

func (m *Model) build() {
	c, family := m.config, m.config.family()
	files := family.files
	b := &builder{session: m.session, config: c, names: &m.names, rotary: map[rotaryShape]*frequencies{}}
	m.tokens = &nn.Embedding{Weight: b.table(files.base+files.tokens+".weight", c.Vocab)}
	m.names.tables = []table{{name: files.tokensName(), weight: m.tokens.Weight, adapter: &m.tokensAdapter}}
	if files.positions != "" {
		m.positions = &nn.Embedding{Weight: b.table(files.base+files.positions+".weight", c.MaxPositions)}
	}
	for b.layer = range c.Layers {
		b.prefix = fmt.Sprintf("%s%s.%d.", files.base, files.blocks, b.layer)
		b.config = c.ofLayer(b.layer)
		block := family.block(b)
		block.residualDropout.Rate = c.ResidualDropout
		m.Blocks = append(m.Blocks, block)
	}
	b.prefix, b.config = "", c
	m.norm = b.norm(files.base+files.norm, c.Width)
	if c.Classifier != nil {
		m.score = &nn.Linear{Weight: b.table(scoreName, len(c.Classifier.Classes))}
	} else {
		weight := m.tokens.Weight
		if !c.Tied {
			weight = b.table(headName, c.Vocab)
			m.head = &nn.Linear{Weight: weight}
		}
		m.names.tables = append(m.names.tables, table{name: headName, weight: weight, adapter: &m.headAdapter})
	}
	if family.finish != nil {
		family.finish(b, m)
	}
	for _, f := range b.rotary {
		if f.long != nil {
			m.rotaryLimits = append(m.rotaryLimits, f.limit)
		}
	}
	m.dropout.Rate, m.decoder = c.EmbeddingDropout, m.session.Compile(sherd.FullGraph())
	nn.NamedParams(m) // so that errors name the layers
}

// named notes a parameter that transformers stores whole.
func (b *builder) named(name string, p *sherd.Param) *sherd.Param {
	b.storedAs(form{{name: b.prefix + name, rowRange: allRows(p), dims: p.Shape()}})
	return p
}

// constant makes a parameter that is never trained, as a buffer of transformers is not. An export keeps it in float32.
func (b *builder) constant(name string, init sherd.Init, dims ...int) *sherd.Param {
	p := sherd.NewParam(b.session, init, dims...)
	p.SetFrozen(true)
	bridge.Param(p).Reading = engine.ReadExactly
	b.storedAs(form{{name: b.prefix + name, rowRange: allRows(p), dims: dims, exact: true}})
	return p
}

// storedAs notes the forms in which files may hold one parameter. An export has the one that was loaded, or else the first.
func (b *builder) storedAs(forms ...form) { b.names.params = append(b.names.params, forms) }

// reshaped is the form of a parameter that is stored whole, in another shape.
func (b *builder) reshaped(name string, p *sherd.Param, dims ...int) form {
	return form{{name: b.prefix + name, rowRange: allRows(p), dims: dims}}
}

// stacked is the form of matrices [count, rows, width] that are stored as one tensor, each perhaps transposed.
func (b *builder) stacked(name string, p *sherd.Param, transposed bool) (all form) {
	dims := p.Shape()
	count, rows, width := dims[0], dims[1], dims[2]
	if transposed {
		dims[1], dims[2] = width, rows
	}
	name = b.prefix + name
	for i := range count {
		all = append(all, fileTensor{name: name, rowRange: rowRange{p, i * rows, rows}, transposed: transposed, dims: dims, at: i * rows * width})
	}
	return all
}

// apart is the form of matrices [count, rows, width] that are stored one by one, under a name with a %d. Several names share
// each matrix's rows equally.
func (b *builder) apart(p *sherd.Param, names ...string) (all form) {
	count, rows := p.Shape()[0], p.Shape()[1]/len(names)
	for i := range count {
		for _, name := range names {
			all = append(all, fileTensor{name: b.prefix + fmt.Sprintf(name, i), rowRange: rowRange{p, len(all) * rows, rows}})
		}
	}
	return all
}

// table makes a vector of the model's width for each of some entries.
func (b *builder) table(name string, entries int) *sherd.Param {
	return b.named(name, sherd.NewParam(b.session, sherd.Normal(b.config.InitDeviation), entries, b.config.Width))
}

// weights describes a fresh projection.
type weights struct {
	deviation float64
	bias      bool
}

// A segment is some rows of a projection, which transformers has as a linear layer of its own.
type segment struct {
	name string
	rows int
}

// projection makes one product for all the segments.
func (b *builder) projection(in int, w weights, segments ...segment) *projection {
	l, rows := &projection{}, 0
	for _, each := range segments {
		b.names.layers = append(b.names.layers, fileLayer{b.prefix + each.name, l, rows, each.rows})
		rows += each.rows
	}
	l.Weight = sherd.NewParam(b.session, sherd.Normal(w.deviation), rows, in)
	if w.bias {
		l.Bias = sherd.NewParam(b.session, sherd.Init{}, rows)
	}
	return l
}

type rotaryShape struct {
	Rotary
	headSize int
}

// frequencies are the same for all layers that ask alike, so that a pass computes their angles once. They are nil for
// the zero Rotary.
func (b *builder) frequencies(r Rotary, headSize int) *frequencies {
	shape := rotaryShape{r, headSize}
	if b.rotary[shape] == nil && r != (Rotary{}) {
		b.rotary[shape] = r.frequencies(headSize)
	}
	return b.rotary[shape]
}
