package tokenizer

import (
	"errors"
	"fmt"
	"slices"
)

// An Encoding is one or two texts as an encoder takes them, with its special tokens.
type Encoding struct {
	IDs []int32
	// TypeIDs has the segment of each token. For BERT it is 1 in the second text of a pair, and otherwise 0.
	TypeIDs []int32

	by    *Tokenizer
	frame frame
	texts [2]string
	kept  [2]span // of each text's tokens
}

// Truncation says how texts are shortened to fit a model. The zero value cuts nothing.
type Truncation struct {
	// MaxLength bounds the tokens, the special ones included, unless it is 0.
	MaxLength int
	// KeepFirst or KeepSecond leaves that text of a pair whole, as for a question. By default the longer one is cut first.
	KeepFirst, KeepSecond bool
	// Left cuts the start of a text instead of its end.
	Left bool
}

// EncodeText returns a text's ids within all the special tokens that the model expects, such as [CLS] and [SEP].
func (t *Tokenizer) EncodeText(text string, limit Truncation) (Encoding, error) {
	return t.fill(t.single, limit, text, "")
}

// EncodePair is EncodeText for two texts in one sequence, such as a query and a passage.
func (t *Tokenizer) EncodePair(first, second string, limit Truncation) (Encoding, error) {
	if t.pair == nil {
		return Encoding{}, errors.New("the tokenizer's post_processor has no usable template for a pair of texts")
	}
	return t.fill(t.pair, limit, first, second)
}

// PadToken returns the id that fills short rows of a batch, and whether the tokenizer has one.
func (t *Tokenizer) PadToken() (int32, bool) {
	name := t.source.namedToken("pad_token")
	if i := slices.IndexFunc(t.added, func(token addedToken) bool { return token.Content == name }); i >= 0 {
		return t.added[i].ID, true
	}
	return 0, false
}

// A frame is what the post-processor makes of one text, or of two.
type frame []frameItem

// A frameItem is a text, or else some special tokens.
type frameItem struct {
	text   int // 1 or 2, or else 0
	ids    []int32
	typeID int32
}

func (t *Tokenizer) fill(f frame, limit Truncation, firstText, secondText string) (Encoding, error) {
	first, second := t.Encode(firstText), t.Encode(secondText)
	e := Encoding{by: t, frame: f, texts: [2]string{firstText, secondText}, kept: [2]span{{0, len(first)}, {0, len(second)}}}
	room := limit.MaxLength
	for _, item := range f {
		room -= len(item.ids)
	}
	if limit.MaxLength != 0 && len(first)+len(second) > room {
		a, b := limit.lengths(len(first), len(second), room)
		if room < 0 || min(a, b) < 0 {
			return Encoding{}, fmt.Errorf("texts of %d and %d tokens and %d special ones cannot be cut to fit %+v", len(first), len(second), limit.MaxLength-room, limit)
		}
		e.kept = [2]span{{0, a}, {0, b}}
		if limit.Left {
			e.kept = [2]span{{len(first) - a, len(first)}, {len(second) - b, len(second)}}
		}
		first, second = first[e.kept[0].start:][:a], second[e.kept[1].start:][:b]
	}
	for _, item := range f {
		ids := [...][]int32{item.ids, first, second}[item.text]
		e.IDs = append(e.IDs, ids...)
		for range ids {
			e.TypeIDs = append(e.TypeIDs, item.typeID)
		}
	}
	return e, nil
}

// lengths shares out room that two texts exceed. One is negative if they cannot fit, or if nothing would stay of the only
// text that may be cut.
func (limit Truncation) lengths(a, b, room int) (_, _ int) {
	switch {
	case limit.KeepFirst && (limit.KeepSecond || a >= room), limit.KeepSecond && b >= room:
		return -1, -1
	case limit.KeepFirst:
		return a, room - a
	case limit.KeepSecond:
		return room - b, b
	case a > b:
		return room - min(b, room/2), min(b, room/2)
	}
	return min(a, room/2), room - min(a, room/2)
}

func (t *Tokenizer) readPostProcessor(steps []*component) error {
	t.single, t.pair = frame{{text: 1}}, frame{{text: 1}, {text: 2, typeID: 1}}
	framed := false
	for _, step := range steps {
		if step.Type == "ByteLevel" || step.Type == "RobertaProcessing" {
			t.trimsOffsets = t.trimsOffsets || trueByDefault(step.TrimOffsets)
		}
		if step.Type == "ByteLevel" {
			continue
		}
		single, pair, err := t.framesOf(step)
		if err != nil {
			return err
		}
		at := slices.IndexFunc(single, func(item frameItem) bool { return item.text != 0 })
		if framed {
			single, pair = slices.Replace(single, at, at+1, t.single...), nil
		}
		t.single, t.pair, framed = single, pair, true
	}
	side := &t.before
	for _, item := range t.single {
		*side = append(*side, item.ids...)
		if item.text != 0 {
			side = &t.after
		}
	}
	if n := len(t.after); n > 0 && t.after[n-1] == t.end { // it would tell the model that nothing follows the prompt
		t.after = t.after[:n-1]
	}
	return nil
}

// framesOf returns a nil pair if that is unusable, as it may be in a language model's files.
func (t *Tokenizer) framesOf(step *component) (single, pair frame, err error) {
	if step.Type == "TemplateProcessing" {
		single, err = t.readFrame(step, step.Single, 1)
		pair, _ = t.readFrame(step, step.Pair, 2)
		return single, pair, err
	}
	if step.Type != "BertProcessing" && step.Type != "RobertaProcessing" {
		return nil, nil, unsupported("post-processor", step.Type)
	}
	var marks [2]frameItem
	for i, token := range [][2]any{step.Class, step.Separator} {
		id, ok := token[1].(float64)
		if !ok || id < 0 || id >= float64(t.VocabSize()) {
			return nil, nil, fmt.Errorf("post_processor: the cls or sep of %s is not in the vocabulary", step.Type)
		}
		marks[i].ids = []int32{int32(id)}
	}
	single, separator := frame{marks[0], {text: 1}, marks[1]}, marks[1]
	if step.Type == "RobertaProcessing" {
		return single, slices.Concat(single, frame{separator, {text: 2}, separator}), nil
	}
	return single, slices.Concat(single, frame{{text: 2, typeID: 1}, {ids: separator.ids, typeID: 1}}), nil
}

func (t *Tokenizer) readFrame(step *component, template []templateItem, texts int) (f frame, err error) {
	var counts [3]int
	for _, item := range template {
		if item.SpecialToken == nil {
			text := frameItem{text: 1}
			if item.Sequence != nil {
				text.typeID = item.Sequence.TypeID
			}
			if texts == 2 && item.Sequence != nil && item.Sequence.ID == "B" {
				text.text = 2
			}
			f = append(f, text)
			counts[text.text]++
			continue
		}
		token, ok := step.SpecialTokens[item.SpecialToken.ID]
		if !ok || slices.ContainsFunc(token.IDs, func(id int32) bool { return id < 0 || int(id) >= t.VocabSize() }) {
			return nil, fmt.Errorf("post_processor: %q is not in the vocabulary", item.SpecialToken.ID)
		}
		f = append(f, frameItem{ids: token.IDs, typeID: item.SpecialToken.TypeID})
	}
	if counts[1] != 1 || counts[2] != texts-1 {
		return nil, errors.New("post_processor: the template must hold the text exactly once")
	}
	return f, nil
}

// nameEncoderTokens fills in what the config of an encoder leaves to the defaults of a Python class, which a saved copy lacks.
func (t *Tokenizer) nameEncoderTokens() {
	config := t.source.config
	for name, spellings := range map[string][]string{
		"unk_token": {"[UNK]", "<unk>"}, "pad_token": {"[PAD]", "<pad>"}, "mask_token": {"[MASK]", "<mask>"},
		"cls_token": {"[CLS]", "<s>"}, "sep_token": {"[SEP]", "</s>"},
	} {
		i := slices.IndexFunc(t.added, func(token addedToken) bool { return slices.Contains(spellings, token.Content) })
		if _, named := config[name]; !named && i >= 0 {
			config[name] = encodeJSON(t.added[i].Content)
		}
	}
	if config["model_input_names"] == nil && slices.ContainsFunc(t.pair, func(item frameItem) bool { return item.typeID != 0 }) {
		config["model_input_names"] = encodeJSON([]string{"input_ids", "token_type_ids", "attention_mask"})
	}
}
