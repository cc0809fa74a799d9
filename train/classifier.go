package train

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/models"
)

// suit gives a classifier or a reward model its own objective by default, and refuses one that needs logits for tokens.
func (m *Method) suit(c models.Config) error {
	if c.Classifier == nil {
		return nil
	}
	own, what := "classify", "classifier"
	if len(c.Classifier.Classes) == 1 {
		own, what = "reward", "reward model"
	}
	m.Objective = cmp.Or(m.Objective, own)
	if m.objectiveKind().classes == 0 {
		return fmt.Errorf("--objective %s needs a language model, but this is a %s, for --objective %s", m.Objective, what, own)
	}
	return nil
}

// fits reports whether a model has the kind of head that the objective needs.
func (k objectiveKind) fits(c models.Config) bool {
	return k.classes == 0 || c.Classifier != nil && (len(c.Classifier.Classes) == 1) == (k.classes == 1)
}

// freshClasses is those of a head that no data names.
func (k objectiveKind) freshClasses() (names []string) {
	for i := range k.classes {
		names = append(names, fmt.Sprint("LABEL_", i))
	}
	return names
}

var errHeadBesideAdapter = errors.New("the model needs a new head, which --adapter has no place for; merge it with sherd export, and start new ones")

// withHead gives the recipe's model a fresh head, if the objective needs one and nothing has seen to it.
func (r *Recipe) withHead() error {
	if err := r.suit(r.Source.Config); err != nil || r.objectiveKind().fits(r.Source.Config) {
		return err
	}
	if r.Source.Adapter != nil {
		return errHeadBesideAdapter
	}
	r.Source = new(*r.Source)
	r.Source.Config.Classifier = &models.Classifier{Classes: r.objectiveKind().freshClasses(), Padding: -1}
	return nil
}

// settleHead keeps a model's head if it suits the objective and the first data set. Otherwise the model gets a fresh one, if it is
// to be trained. Then it numbers the labels of all the sets, of which the others may be nil.
func (m *model) settleHead(method Method, trains bool, monitor Monitor, first *data.Dataset, others ...*data.Dataset) error {
	kind, c := method.objectiveKind(), &m.Config
	if kind.classes == 0 {
		return nil
	}
	unfit := fmt.Errorf("the model has no head for --objective %s; train one first", method.Objective)
	if kind.fits(*c) {
		unfit = dataInternals.SetClasses(first, c.Classifier.Classes)
	}
	if unfit != nil {
		classes := first.Classes()
		switch {
		case !trains && m.Pretrained:
			return unfit
		case m.Adapter != nil:
			return errHeadBesideAdapter
		case classes == nil:
			classes = kind.freshClasses()
		case len(classes) == 1:
			return fmt.Errorf("every example has the label %q, but a classifier needs two classes or more", classes[0])
		}
		if c.Classifier != nil && m.Pretrained {
			monitor.warnf("the model's own head is replaced by a fresh one, since %v", unfit)
		}
		for _, doubt := range dataInternals.DoubtsOfClasses(first) {
			monitor.warnf("%s", doubt)
		}
		c.Classifier = &models.Classifier{Classes: classes, Padding: m.padToken()}
	}
	if kind.classes > 1 {
		classes := c.Classifier.Classes
		monitor.notef("classes: %d, starting with %q", len(classes), classes[:min(len(classes), 8)])
	}
	for _, set := range append(others, first) {
		if set == nil {
			continue
		}
		if err := dataInternals.SetClasses(set, c.Classifier.Classes); err != nil {
			return err
		}
	}
	return nil
}

// padToken is that with which users of transformers will pad a batch: the tokenizer's own, or else its end token. It is -1 for none.
func (m *model) padToken() int32 {
	if m.Tokenizer != nil {
		if pad, ok := m.Tokenizer.PadToken(); ok && int(pad) < m.Config.Vocab {
			return pad
		}
	}
	if end := m.endTokens(); end != nil && int(end[0]) < m.Config.Vocab {
		return end[0]
	}
	return -1
}
