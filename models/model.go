package models

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/nn"
)

// Model is a language model. Its dropout is on, except under NoGrad, until [nn.SetTraining] turns it on or off for good.
//
// Its residual stream is float32. Products run in bfloat16 under a policy's Compute or the session's Autocast.
type Model struct {
	tokens      *nn.Embedding `sherd:"tokens"`
	positions   *nn.Embedding `sherd:"positions"`    // nil unless they are learnt
	layerInputs *layerInputs  `sherd:"layer_inputs"` // nil in most families
	// Blocks are the modules to shard, before the model itself, and to checkpoint.
	Blocks  []*Block   `sherd:"blocks"`
	norm    nn.Module  `sherd:"norm"`
	head    *nn.Linear `sherd:"head"`  // nil if tied
	score   *nn.Linear `sherd:"score"` // a classifier has this in its place
	dropout nn.Dropout
	mode    mode

	tokensAdapter *adapter `sherd:"tokens_adapter"` // either may be nil
	headAdapter   *adapter `sherd:"head_adapter"`

	embeddingScale, logitScale float64 // 0 for 1
	logitCap                   float64 // if not 0, logits approach plus or minus this, as tanh does 1
	// rotaryLimits are the lengths past which a text's angles all change.
	rotaryLimits []int

	config      Config `sherd:"-"`
	session     *sherd.Session
	names       fileNames   `sherd:"-"`
	lora        *adapterSet `sherd:"-"`
	origin      string      // the folder or hub id that the weights came from
	revision    string      // of that hub id, if one was asked for
	baggage     baggage     `sherd:"-"`
	freshScore  bool        // the files lack the classifier
	storedVocab int         // the rows that the files have of the embedding
	decoder     *sherd.Compiled
}

// mode hears from nn.SetTraining, as the dropout layers do.
type mode struct{ chosen bool }

func (m *mode) SetTraining(bool) { m.chosen = true }

// New builds a model with fresh weights. They take no memory until they are first used, so shard the model before that.
func New(s *sherd.Session, config Config) (*Model, error) {
	if err := config.check(); err != nil {
		return nil, fmt.Errorf("model config: %w", err)
	}
	m := &Model{config: config.clone(), session: s}
	if err := sherd.Try(m.build); err != nil {
		return nil, err
	}
	return m, nil
}

// Config returns a copy of the model's config.
func (m *Model) Config() Config { return m.config.clone() }

// Input is a batch of tokens. Each tensor but Scored is integers [row, position], like the fields of a data.MicroBatch.
type Input struct {
	IDs *sherd.Tensor
	// Positions, if not nil, replaces 0, 1, 2 and so on in each row. Keep them under the config's MaxLength, if it has one.
	Positions *sherd.Tensor
	// Starts, if not nil, keeps packed examples apart: a token attends to the span from this index in its row up to itself.
	Starts *sherd.Tensor
	// Lengths, if not nil, does that faster for examples that lie end to end in one row, as in [nn.NewPacking]. It needs
	// Positions. With both tensors from one [sherd.Rows], other lengths compile nothing.
	Lengths []int
	// Totals, if not nil, has the length of each token's whole example, with a last token that is only a target. The rotary
	// kind longrope then chooses its factors by that, and not by the tokens that are given.
	Totals *sherd.Tensor
	// Prefixes, if not nil, says which tokens of those examples are left out as repeats. It allows no dropout in attention.
	Prefixes *Prefixes
	// Scored, if not nil, is a vector of the tokens that get logits, counted row after row. The last block may return
	// those alone, as [scored, width].
	Scored *sherd.Tensor
	// Load, if not nil, is filled in with the load on the experts.
	Load *Load
	// States, if not nil, is filled in as transformers' hidden_states are: with the input of each block, [row, position, width],
	// and then with what [Model.Hidden] returns.
	States *[]*sherd.Tensor
}

// Forward returns the logits [row, position, Vocab], or [scored, Vocab], in the dtype of the products. A classifier's last axis
// has its classes. It enters the model's own boundary, so call it directly, not through [nn.CallFunc].
func (m *Model) Forward(in Input) *sherd.Tensor {
	return m.run(in, func(hidden *sherd.Tensor, p *pass) *sherd.Tensor { return m.logits(hidden, p.headMask) })
}

// Hidden is Forward without the head. It returns the last hidden states, after the final norm: [row, position, width], or
// [scored, width].
func (m *Model) Hidden(in Input) *sherd.Tensor {
	return m.run(in, func(hidden *sherd.Tensor, _ *pass) *sherd.Tensor { return hidden })
}

// run applies a head to the last hidden states, within the model's boundary.
func (m *Model) run(in Input, head func(hidden *sherd.Tensor, p *pass) *sherd.Tensor) *sherd.Tensor {
	m.checkInput(in)
	return nn.CallFunc(m, in.IDs, func(ids *sherd.Tensor) *sherd.Tensor {
		scoring := !m.mode.chosen && !engine.For("model", bridge.Value(ids)).Taping()
		p := &pass{ids: ids, positions: in.Positions, starts: in.Starts, totals: in.Totals, scored: in.Scored, noDropout: scoring}
		p.load.Load, p.keepsStates = in.Load, in.States != nil
		if in.Lengths != nil {
			p.packing, p.folding = nn.NewPacking(m.session, in.Lengths), in.Prefixes.folding(in.Lengths)
		}
		hidden := nn.Call(m.norm, m.stream(p))
		if in.States != nil {
			*in.States = append(p.states, hidden)
		}
		return head(hidden, p)
	})
}

func (m *Model) checkInput(in Input) {
	if in.IDs == nil {
		fault.Fail("model", "the input has no IDs")
	}
	for _, t := range []*sherd.Tensor{in.IDs, in.Positions, in.Starts, in.Totals} {
		if t != nil && (t.Rank() != 2 || !t.DType().IsInt() || t.Dim(0) != in.IDs.Dim(0) || t.Dim(1) != in.IDs.Dim(1)) {
			fault.Fail("model", "IDs, Positions, Starts and Totals must be integers [row, position] of one shape, not %s", t.Type())
		}
	}
	if t := in.Scored; t != nil && (t.Rank() != 1 || !t.DType().IsInt()) {
		fault.Fail("model", "Scored must be a vector of integers, not %s", t.Type())
	}
	if in.Prefixes != nil && in.Lengths == nil {
		fault.Fail("model", "Prefixes needs Lengths")
	}
	longest := in.IDs.Dim(1)
	if in.Lengths != nil {
		if len(in.Lengths) == 0 || in.IDs.Dim(0) != 1 || in.Positions == nil || in.Starts != nil {
			fault.Fail("model", "Lengths needs an example, one row of IDs, Positions, and no Starts")
		}
		longest = slices.Max(in.Lengths)
	}
	if in.Prefixes != nil && len(m.rotaryLimits) > 0 && longest > slices.Min(m.rotaryLimits) {
		fault.Fail("model", "under longrope, an example of more than %d tokens has angles of its own, and can share no prefix", slices.Min(m.rotaryLimits))
	}
	// Packed positions that are learnt are checked as they are looked up.
	if most := m.config.MaxLength(); most > 0 && longest > most && (in.Positions == nil || m.positions == nil) {
		fault.Fail("model", "a sequence has %d tokens, but the model takes at most %d", longest, most)
	}
}

// stream returns the residual stream after the last block, of the scored tokens alone if there are such.
func (m *Model) stream(p *pass) *sherd.Tensor {
	ids := m.withoutPlaceholders(p.ids)
	x := scaled(m.embed(ids), m.embeddingScale)
	switch {
	case m.positions == nil:
	case p.positions == nil:
		x = x.Add(m.positions.Weight.Tensor().Slice(0, 0, ids.Dim(1)))
	default:
		x = x.Add(m.positions.Forward(p.positions))
	}
	x = p.drop(&m.dropout, x)
	if m.layerInputs != nil {
		p.layerInputs = m.layerInputs.forward(m, ids, x, p)
	}
	for _, b := range m.Blocks {
		b.mixer.prepare(p)
	}
	for i, b := range m.Blocks {
		if p.keepsStates {
			p.states = append(p.states, x)
		}
		x = nn.CallFunc(b, x, func(x *sherd.Tensor) *sherd.Tensor {
			x = b.addMixed(x, p, p.cache.of(i))
			if i == len(m.Blocks)-1 && !m.dropsAfterMixing(b, p) { // from here on, no token draws on another
				x = b.keepScored(x, p)
			}
			return b.addFedForward(x, p)
		})
	}
	p.finishLoad()
	p.headMask = m.headMask(x, p)
	return p.keepScored(x)
}

// lookUp returns float32 vectors, of which the padding token's take no gradient.
func (m *Model) lookUp(table *nn.Embedding, ids *sherd.Tensor) *sherd.Tensor {
	x := table.Forward(ids).Cast(sherd.Float32)
	if padding := m.config.padding; padding != nil && x.NeedsGrad() {
		x = sherd.Where(ids.Equal(sherd.Scalar(m.session, *padding)).Unsqueeze(-1), x.Detach(), x)
	}
	return x
}

// dropsAfterMixing reports whether the rest of a block may draw by the ids of all tokens, and so needs them all.
func (m *Model) dropsAfterMixing(b *Block, p *pass) bool {
	return p.rate(&b.residualDropout) > 0 || !p.noDropout && (m.lora != nil && m.lora.Dropout > 0 || m.config.Experts().Jitter > 0)
}

// logits takes hidden states that have been through the final norm.
func (m *Model) logits(x, headMask *sherd.Tensor) *sherd.Tensor {
	if m.score != nil {
		return nn.Call(m.score, x)
	}
	// What scales the logits is applied to the stream, which is far smaller.
	x = scaled(x, cmp.Or(m.logitScale, 1)/cmp.Or(m.logitCap, 1))
	x = m.project(x, headMask)
	if m.logitCap == 0 {
		return x
	}
	return x.Cast(sherd.Float32).Tanh().MulScalar(m.logitCap).Cast(x.DType())
}
