package train

import (
	"fmt"
	"maps"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/tokenizer"
)

// A second model, such as a teacher, is one that a setting names. It reads the same tokens as the first, and is never trained.

// loadFrozen builds one, and distributes it as the first is. Its matrices are stored in the dtype in which they are read.
func (t *Trainer) loadFrozen(setting string) (*models.Model, error) {
	source := *t.recipe.opened[setting].Source
	if source.Dir == "" { // a preset takes any vocabulary and length
		own := t.recipe.Source.Config
		source.Config.Vocab, source.Config.MaxPositions = own.Vocab, max(source.Config.MaxPositions, own.MaxPositions)
	}
	if source.Config.Classifier != nil {
		return nil, fmt.Errorf("--%s is a classifier or a reward model, which has no logits for tokens", setting)
	}
	m, err := source.Load(t.session)
	if err != nil {
		return nil, fmt.Errorf("--%s: %w", setting, err)
	}
	nn.SetTraining(m, false)
	nn.NamedParams(map[string]any{setting: m}) // so that errors tell the two models apart
	for _, p := range nn.Params(m) {
		p.SetFrozen(true)
		if compute := t.recipe.compute(); compute != sherd.Float32 && len(p.Shape()) >= 2 && bridge.Param(p).Reading != engine.ReadExactly {
			p.SetDType(compute)
		}
	}
	if err := t.recipe.useFP8(m); err != nil { // which a teacher, under NoGrad, does not take
		return nil, err
	}
	return m, t.distribute(m)
}

// checkSecondModels refuses those that would take the first one's tokens for others, or could not read sequences of some length.
func (m Method) checkSecondModels(first *model, length int, monitor Monitor) error {
	for _, name := range slices.Sorted(maps.Keys(m.opened)) {
		second := m.opened[name]
		if !second.Pretrained {
			monitor.warnf("--%s %s has fresh weights", name, m.Settings[name])
		}
		if second.isPreset() {
			continue
		}
		if why := first.otherTokens(second); why != "" {
			return fmt.Errorf("--%s has another tokenizer than the model: %s", name, why)
		}
		if most := second.Config.MaxLength(); most > 0 && length > most {
			return fmt.Errorf("--%s takes at most %d tokens, but a sequence has %d; see --seq", name, most, length)
		}
	}
	return nil
}

// otherTokens says how another model's vocabulary differs, or is empty. Rows that no token has may differ in number.
func (m *model) otherTokens(other *model) string {
	own, theirs := m.Tokenizer, other.Tokenizer
	switch {
	case own == nil || theirs == nil:
		if m.Config.Vocab != other.Config.Vocab {
			return fmt.Sprintf("its vocabulary is %d, not %d", other.Config.Vocab, m.Config.Vocab)
		}
		return ""
	case own.VocabSize() != theirs.VocabSize():
		return fmt.Sprintf("it has %d tokens, not %d", theirs.VocabSize(), own.VocabSize())
	case other.Config.Vocab < min(m.Config.Vocab, own.VocabSize()):
		return fmt.Sprintf("its vocabulary is only %d", other.Config.Vocab)
	}
	for id := range int32(own.VocabSize()) {
		if was, is := own.Decode([]int32{id}), theirs.Decode([]int32{id}); was != is {
			return fmt.Sprintf("its token %d is %.40q, not %.40q", id, is, was)
		}
	}
	return ""
}

// tokenizerBeside is nil if a model's folder has none that can be used.
func tokenizerBeside(source *models.Source) *tokenizer.Tokenizer {
	if source.Dir == "" {
		return nil
	}
	t, _ := tokenizer.Load(source.Dir)
	return t
}
