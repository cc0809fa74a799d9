package records

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// ErrColumns matches the errors that naming the columns may mend.
var ErrColumns = errors.New("name the columns to use")

// ErrUnusedColumn matches the errors for a column that bears on training and cannot take effect.
var ErrUnusedColumn = errors.New("or ignore the column by name")

// ErrPairs matches the error for rows of pairs where others are wanted.
var ErrPairs = errors.New("which are pairs of answers, for another objective")

// A role is what a column means.
type role int

const (
	colText role = iota
	colPrompt
	colCompletion
	colMessages
	colInputIDs
	colLabels
	colChosen
	colRejected
	colPromptIDs
	colChosenIDs
	colRejectedIDs
	colClass
	numNamed // The roles above can be given other names.

	colAttention  // 0 for padding; in a packed row, each example's number.
	colMask       // 0 where no loss falls.
	colPositions  // In a packed row, these start again with each example.
	colLengths    // Of the examples in a packed row.
	colBounds     // Where each of them starts, and where the last ends.
	colTargets    // Labels under another name.
	colPromptSize // How many tokens are the prompt's, by one count or another.
	colWeight     // Of the row, or of each token.
	colSplit      // The split to which the row belongs.
	colOtherText  // One of the two texts that a label is about.
	colSystem     // The system message.
	colVerdict    // False for a completion that is not wanted.
	colAnswer     // What may follow messages that end in a question.
	colTools      // Those that the assistant may call.
	colDocuments  // Those that it may draw on.
	colArguments  // For the chat template.
	colInput      // The second half of an instruction.
	colHistory    // The questions and answers before an instruction.
	colCompanions // More of what the model should see, for which an example has no place.
)

// companions lists the columns that change the meaning of a row when they stand beside certain others.
var companions = [...]struct {
	role   role
	beside []role
	names  string
}{
	{colAttention, []role{colInputIDs}, "attention_mask"},
	{colMask, []role{colInputIDs}, "assistant_masks assistant_mask assistant_tokens_mask completion_mask loss_mask labels_mask label_mask response_mask"},
	{colPositions, []role{colInputIDs}, "position_ids"},
	{colLengths, []role{colInputIDs}, "seq_lengths"},
	{colBounds, []role{colInputIDs}, "cu_seqlens cu_seq_lens"},
	{colTargets, []role{colInputIDs}, "label label_ids targets target_ids output_ids completion_ids response_ids"},
	{colPromptSize, []role{colInputIDs}, "prompt_len prompt_lens prompt_length prompt_lengths"},
	{colWeight, []role{colText, colCompletion, colMessages, colInputIDs}, "weight weights sample_weight loss_weight loss_weights"},
	{colSplit, []role{colText, colCompletion, colMessages, colInputIDs}, "split"},
	{colSystem, []role{colCompletion, colMessages}, "system system_prompt system_message"},
	{colVerdict, []role{colCompletion}, "label"},
	{colAnswer, []role{colMessages}, "response answer output"},
	{colTools, []role{colCompletion, colMessages}, "tools functions"},
	{colDocuments, []role{colCompletion, colMessages}, "documents"},
	{colArguments, []role{colCompletion, colMessages}, "chat_template_kwargs"},
	{colInput, []role{colCompletion}, "input context"}, // Alpaca and Dolly keep half of the prompt in these.
	{colHistory, []role{colCompletion, colMessages}, "history"},
	{colCompanions, []role{colCompletion}, "instruction"},
	{colCompanions, []role{colCompletion, colMessages},
		"reasoning reasoning_content thinking chain_of_thought cot complex_cot image images audio audios video videos"},
}

// rule gives a role to a column's name.
type rule struct {
	role   role
	beside []role // If not nil, the rule holds only beside one of these.
}

// schema says which columns are wanted.
type schema struct {
	kinds       [][]role         // The columns that each kind of record needs.
	required    []role           // Those that all need besides.
	form        string           // For messages, unless the Form is Texts.
	names       [numNamed]string // "" for a kind that is not read.
	rules       map[string][]rule
	labelsNamed bool
	keeps       func(split) bool
	ignored     map[string]bool
	instructs   bool      // The prompt and the completion are a user's and the assistant's turns, as in Alpaca.
	others      []*schema // For rows that have none of the columns.
}

// otherForms are the columns of ShareGPT, Alpaca and Dolly.
var otherForms = [...]Columns{
	{Messages: "conversations"}, {Messages: "conversation"},
	{Output: "output"}, {Output: "response"},
}

func newSchema(o Options) *schema {
	switch o.Form {
	case Pairs:
		return pairSchema(o)
	case Labelled:
		return labelSchema(o)
	}
	return textSchema(o)
}

func textSchema(o Options) *schema {
	c := o.Columns
	instructs := c.Instruction+c.Output != ""
	if instructs {
		c.Prompt, c.Completion = cmp.Or(c.Instruction, "instruction"), cmp.Or(c.Output, "output")
	}
	given := [numNamed]string{c.Text, c.Prompt, c.Completion, c.Messages, c.InputIDs, c.Labels}
	s := &schema{
		kinds: [][]role{{colText}, {colPrompt, colCompletion}, {colMessages}, {colInputIDs}},
		names: [numNamed]string{"text", "prompt", "completion", "messages", "input_ids", "labels"},
		rules: map[string][]rule{}, labelsNamed: c.Labels != "", keeps: o.keepsRow, ignored: map[string]bool{}, instructs: instructs,
	}
	for _, group := range [...][]role{{colText}, {colPrompt, colCompletion}, {colMessages}, {colInputIDs, colLabels}} {
		named := slices.ContainsFunc(group, func(r role) bool { return given[r] != "" })
		for _, r := range group {
			if c != (Columns{}) && !named || given[r] != "" {
				s.names[r] = given[r]
			}
		}
	}
	for _, each := range companions {
		s.addRules(each.names, rule{each.role, each.beside})
	}
	for _, name := range s.names {
		delete(s.rules, plainName(name))
	}
	needs := map[role][]role{colPrompt: {colCompletion}, colCompletion: {colPrompt}, colLabels: {colInputIDs}}
	for r, name := range s.names {
		if name != "" {
			s.rules[plainName(name)] = append(s.rules[plainName(name)], rule{role(r), needs[role(r)]})
		}
	}
	if c == (Columns{}) { // An answer to the messages, if there is no prompt for it to follow.
		s.rules["completion"] = append(s.rules["completion"], rule{colCompanions, []role{colMessages}})
		for _, o.Columns = range otherForms {
			s.others = append(s.others, textSchema(o))
		}
	}
	s.ignore(o.IgnoreColumns)
	return s
}

// addRules takes names between spaces.
func (s *schema) addRules(names string, r rule) {
	for name := range strings.FieldsSeq(names) {
		s.rules[name] = append(s.rules[name], r)
	}
}

func (s *schema) ignore(names []string) {
	for _, name := range names {
		delete(s.rules, plainName(name))
		s.ignored[plainName(name)] = true
	}
}

// plainName ignores case, and the spaces around a name or in place of its underscores.
func plainName(name string) string {
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(name)), " ", "_")
}

// present tells which of the columns that can be named are among names.
func (s *schema) present(names []string) (has [numNamed]bool) {
	for _, name := range names {
		for _, r := range s.rules[plainName(name)] {
			if r.role < numNamed {
				has[r.role] = true
			}
		}
	}
	for _, kind := range s.kinds { // Each column of a kind counts only beside the others.
		whole := !slices.ContainsFunc(kind, func(r role) bool { return !has[r] })
		for _, r := range kind {
			has[r] = whole
		}
	}
	return has
}

// fits reports whether names hold all the columns of some kind of record.
func (s *schema) fits(names []string) bool { return s.fitting(names) != nil }

// fitting returns the schema, or else the first of its others, for which names hold all the columns of a kind of record.
func (s *schema) fitting(names []string) *schema {
	has := s.present(names)
	lacks := slices.ContainsFunc(s.required, func(r role) bool { return !has[r] })
	if !lacks && slices.ContainsFunc(s.kinds, func(kind []role) bool { return has[kind[0]] }) {
		return s
	}
	for _, other := range s.others {
		if other.fits(names) {
			same := *other
			same.keeps = s.keeps
			return &same
		}
	}
	return nil
}

// hasPair reports whether names hold both columns of a prompt and its completion, or of two answers.
func (s *schema) hasPair(names []string) bool {
	has := s.present(names)
	return slices.ContainsFunc(s.kinds, func(kind []role) bool { return len(kind) > 1 && has[kind[0]] }) ||
		slices.ContainsFunc(s.others, func(other *schema) bool { return other.hasPair(names) })
}

func (s *schema) noColumns(names []string) error {
	if s.form != "" {
		return fmt.Errorf("want rows such as %s, but found the fields [%s]; %w", s.form, quoted(names), ErrColumns)
	}
	var want []string
	for _, kind := range s.kinds {
		if first := s.names[kind[0]]; first != "" && len(kind) == 1 {
			want = append(want, fmt.Sprintf("%q", first))
		} else if first != "" {
			want = append(want, fmt.Sprintf("%q with %q", first, s.names[kind[1]]))
		}
	}
	if pairSchema(Options{}).fits(names) {
		return fmt.Errorf("want the fields %s, but found [%s], %w; or %w", strings.Join(want, ", or "), quoted(names), ErrPairs, ErrColumns)
	}
	return fmt.Errorf("want the fields %s, but found [%s]; %w, or set the format to text",
		strings.Join(want, ", or "), quoted(names), ErrColumns)
}

// quoted lists the first few of users' names for a message.
func quoted(names []string) string {
	var list []string
	for _, name := range names[:min(len(names), 12)] {
		list = append(list, fmt.Sprintf("%q", brief(name)))
	}
	if len(list) < len(names) {
		list = append(list, "…")
	}
	return strings.Join(list, ", ")
}

// field is a wanted column, and its index among a header's or an object's names.
type field struct {
	role role
	name string
	at   int
}

// binding lists the wanted columns of a table or an object. A row's values come in the same order.
type binding struct {
	*schema
	fields []field
	// shadows is set if the names would fit one of the schema's others too.
	shadows bool
}

func (s *schema) bind(names []string) (*binding, error) {
	fitting := s.fitting(names)
	if fitting == nil {
		return nil, s.noColumns(names)
	}
	s = fitting
	b, has := &binding{schema: s}, s.present(names)
	b.shadows = has[colText] && len(names) > 1 && slices.ContainsFunc(s.others, func(other *schema) bool { return other.fits(names) })
	for at, name := range names {
		for _, r := range s.rules[plainName(name)] {
			if r.beside != nil && !slices.ContainsFunc(r.beside, func(other role) bool { return has[other] }) {
				continue
			}
			if r.role < numNamed && name != s.names[r.role] && slices.Contains(names, s.names[r.role]) {
				continue // The exact name wins.
			}
			if first := b.find(r.role); first >= 0 && (r.role < numNamed || plainName(b.fields[first].name) == plainName(name)) {
				return nil, fmt.Errorf("two fields could be %q: %q and %q; rename one", plainName(name), b.fields[first].name, name)
			}
			if r.role < numNamed || !slices.ContainsFunc(b.fields, func(f field) bool { return f.at == at }) {
				b.fields = append(b.fields, field{r.role, name, at})
			}
		}
	}
	if s.labelsNamed && has[colInputIDs] && !has[colLabels] {
		return nil, fmt.Errorf("there is no field %q for the labels", s.names[colLabels])
	}
	return b, nil
}

// find returns the index of the first field with a role, or -1.
func (b *binding) find(r role) int {
	return slices.IndexFunc(b.fields, func(f field) bool { return f.role == r })
}

// row makes a Row of the values that get gives for the wanted columns' indices.
func (b *binding) row(place Place, size int, get func(at int) any) Row {
	values := make([]any, len(b.fields))
	for i, f := range b.fields {
		values[i] = get(f.at)
		if number, ok := values[i].(json.Number); ok { // Data frames turn the answer 42 into 42.0.
			values[i] = json.Number(strings.TrimSuffix(string(number), ".0"))
		}
	}
	return Row{place, size, func() (Record, error) { return b.record(values, place) }}
}
