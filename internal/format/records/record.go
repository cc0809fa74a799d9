package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Kind is what a record holds.
type Kind int

// The kinds of record.
const (
	Empty      Kind = iota // Nothing to learn from.
	Document               // Text.
	Completion             // Prompt, and the completion in Text.
	Chat                   // Messages.
	Tokens                 // IDs, and perhaps Labels.
	OtherSplit             // A row that says it belongs to a split that is not read.
	Pair                   // Answers.
)

// Record is a decoded row.
type Record struct {
	Kind  Kind
	Field string // The name of its main field, for errors.

	Answers []Record // The chosen and the rejected, each a Completion, a Chat or Tokens.
	Label   string   // The class, in the form Labelled.

	Text    string
	Prompt  string
	Shadows bool // Without its text, the row would be a conversation.
	// A long text file comes in pieces, all but the last with Continues set, and all but the first with Continued.
	// The first Overlap bytes of a piece repeat the end of the one before, so that a tokenizer does not take it for the
	// start of a text.
	Continues, Continued bool
	Overlap              int

	System         string // A system message to put before Messages.
	Messages       []Message
	Arguments      []Argument
	ReasoningField string // The name under which the first message with reasoning has it.

	IDs, Labels []int32 // Labels is nil, or as long as IDs.
	LabelsField string
	PromptIDs   int    // In an answer, how many of IDs are its prompt.
	Masked      []bool // Nil, or true for each of IDs on which no loss may fall.
	Starts      []int  // In a packed row, where each example but the first starts.
}

// decoder makes a Record of a row's values, and keeps the first error among them.
type decoder struct {
	*binding
	values     []any // In the types that JSON has.
	place      Place
	err        error
	afterCalls bool // The latest message made tool calls, or answered them.
}

func (b *binding) record(values []any, place Place) (Record, error) {
	d := decoder{binding: b, values: values, place: place}
	if name, ok := d.value(colSplit).(string); ok {
		label, _, _ := splitOfWords(name, true)
		if !b.keeps(label) {
			return Record{Kind: OtherSplit}, nil
		}
	}
	if padsTools(d.value(colTools)) {
		for i, value := range values {
			values[i] = withoutNulls(value)
		}
	}
	rec := d.main()
	for i := range rec.Answers {
		d.complete(&rec.Answers[i])
	}
	switch {
	case rec.Kind != Pair:
		d.complete(&rec)
	case rec.Answers[0].Kind == Empty: // By its weight.
		rec = Record{Kind: Empty}
	}
	if rec.Kind != Empty && b.find(colClass) >= 0 {
		rec.Label = convert(&d, colClass, asLabel)
	}
	return rec, d.err
}

// complete lets the companion columns take effect on a record of one sequence, and checks it.
func (d *decoder) complete(rec *Record) {
	for i, f := range d.fields {
		if d.err == nil && rec.Kind != Empty && f.role > numNamed && !isBlank(d.values[i]) {
			d.fail(f.name, rec.take(f, d.values[i]))
		}
	}
	if d.err == nil && rec.Kind == Tokens {
		d.checkTargets(rec)
		d.unpad(rec)
	}
	d.fail(rec.Field, checkAnswers(rec.Messages))
}

func (d *decoder) value(r role) any {
	if i := d.find(r); i >= 0 {
		return d.values[i]
	}
	return nil
}

func (d *decoder) name(r role) string { return d.fields[d.find(r)].name }

func (d *decoder) fail(field string, err error) {
	if err != nil && d.err == nil {
		d.err = d.place.Errorf(field, "%w", err)
	}
}

func convert[T any](d *decoder, r role, as func(any) (T, error)) T {
	result, err := as(d.value(r))
	d.fail(d.name(r), err)
	return result
}

// main picks the kind by the fields that are filled, as a table of mixed kinds leaves the others blank.
func (d *decoder) main() Record {
	if d.form == PairForm {
		return d.pair()
	}
	if !isBlank(d.value(colInputIDs)) { // Ids are made from the other fields, which often remain beside them.
		return d.tokens()
	}
	present := slices.DeleteFunc([]role{colText, colCompletion, colMessages}, func(r role) bool { return isBlank(d.value(r)) })
	if len(present) > 1 {
		d.fail("", fmt.Errorf("both %q and %q could be trained on; %w", d.name(present[0]), d.name(present[1]), ErrColumns))
	}
	if len(present) != 1 {
		return Record{Kind: Empty}
	}
	rec := Record{Field: d.name(present[0])}
	_, promptIsList := d.value(colPrompt).([]any)
	_, isList := d.value(colCompletion).([]any)
	switch {
	case present[0] == colText:
		rec.Kind, rec.Text, rec.Shadows = Document, convert(d, colText, asText), d.shadows
	case present[0] == colMessages:
		rec.Kind = Chat
		d.addMessages(&rec, colMessages)
	case d.instructs:
		rec.Kind, rec.Messages = Chat, d.instruction()
	case isList || promptIsList || spellsMessages(d.value(colCompletion)) && spellsMessages(d.value(colPrompt)):
		rec.Kind = Chat
		d.addTurns(&rec, colPrompt, "user")
		for i := range rec.Messages {
			rec.Messages[i].Untrained = true
		}
		d.addTurns(&rec, colCompletion, "assistant")
	default:
		rec.Kind, rec.Prompt, rec.Text = Completion, convert(d, colPrompt, asText), convert(d, colCompletion, asText)
	}
	return rec
}

// addTurns reads a list of messages, or the text of one.
func (d *decoder) addTurns(rec *Record, r role, speaker string) {
	if text, ok := d.value(r).(string); ok && !spellsMessages(text) {
		rec.Messages = append(rec.Messages, Message{Role: speaker, Content: convert(d, r, asText)})
	} else {
		d.addMessages(rec, r)
	}
}

// instruction reads a row of Alpaca's form, and takes its input and history out of the values.
func (d *decoder) instruction() (messages []Message) {
	var question []string
	if !isBlank(d.value(colPrompt)) {
		question = append(question, convert(d, colPrompt, asText))
	}
	for i, f := range d.fields {
		if f.role == colInput && !isBlank(d.values[i]) {
			text, err := asText(d.values[i])
			d.fail(f.name, err)
			question, d.values[i] = append(question, text), nil
		} else if f.role == colHistory && !spellsNothing(d.values[i]) {
			messages, d.values[i] = convert(d, colHistory, asHistory), nil
		}
	}
	if question == nil {
		d.fail(d.name(colPrompt), errors.New("it is blank, so the answer has no question"))
	}
	return append(messages, Message{Role: "user", Content: strings.Join(question, "\n\n")},
		Message{Role: "assistant", Content: convert(d, colCompletion, asText)})
}

func asHistory(value any) (messages []Message, err error) {
	pairs, err := asList(value, "questions and answers")
	for i, item := range pairs {
		pair, _ := item.([]any)
		if len(pair) != 2 {
			return nil, fmt.Errorf("item %d: want a list of a question and its answer, but found %s", i+1, describe(item))
		}
		for side, speaker := range [...]string{"user", "assistant"} {
			text, err := asText(pair[side])
			if err != nil {
				return nil, fmt.Errorf("item %d: %w", i+1, err)
			}
			messages = append(messages, Message{Role: speaker, Content: text})
		}
	}
	return messages, err
}

// take lets a companion column have its effect on the record, or says why it cannot.
func (rec *Record) take(f field, value any) error {
	r, isExample := f.role, rec.Kind == Chat || rec.Kind == Completion
	switch {
	case r == colWeight:
		return rec.weigh(value)
	case r == colMask && rec.Kind == Tokens:
		return rec.mask(value)
	case r == colVerdict && isExample && isFalse(value):
		return fmt.Errorf("false marks an answer that is not wanted, and training would teach it; remove such rows, %w", ErrUnusedColumn)
	case r == colAnswer && (len(rec.Messages) == 0 || rec.Messages[len(rec.Messages)-1].Role == "assistant"):
		return nil
	case r == colOtherText && rec.Kind == Document && !spellsNothing(value):
	case r < colSystem || r == colVerdict || !isExample || spellsNothing(value):
		return nil
	}
	text, isText := value.(string)
	if isText && rec.contains(strings.TrimSpace(text)) { // The example was made from this column.
		return nil
	}
	switch {
	case rec.Kind != Chat:
	case r == colTools:
		return mendable(rec.setArgument(f.name, "tools", value))
	case r == colDocuments:
		return mendable(rec.setArgument(f.name, "documents", value))
	case r == colArguments:
		return mendable(rec.setArguments(f.name, value))
	case r == colSystem && isText && rec.System == "" && !slices.ContainsFunc(rec.Messages, func(m Message) bool { return m.Role == "system" }):
		rec.System = text
		return nil
	}
	return fmt.Errorf("the model would not see this; write it into the example's text, %w", ErrUnusedColumn)
}

func mendable(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w; mend it, %w", err, ErrUnusedColumn)
}

func (rec *Record) contains(text string) bool {
	return strings.Contains(rec.Prompt, text) || strings.Contains(rec.Text, text) || strings.Contains(rec.System, text) ||
		slices.ContainsFunc(rec.Messages, func(m Message) bool {
			return strings.Contains(m.Content, text) || strings.Contains(m.Reasoning, text)
		})
}

// weigh takes the weights that only say whether to train.
func (rec *Record) weigh(value any) error {
	text, isText := value.(string)
	if isText && !spellsList(text) {
		value = json.Number(strings.TrimSpace(text))
	}
	var err error
	if number, ok := value.(json.Number); ok {
		weight, notNumber := number.Float64()
		if notNumber != nil || weight == 1 {
			return nil
		}
		if weight == 0 {
			*rec = Record{Kind: Empty}
			return nil
		}
		err = fmt.Errorf("found %s", describe(value))
	} else if _, isList := value.([]any); isList || isText {
		err = rec.mask(value)
	}
	if err != nil {
		return fmt.Errorf("%w, but only weights of 0 and 1 can take effect; repeat rows to weigh them, %w", err, ErrUnusedColumn)
	}
	return nil
}
