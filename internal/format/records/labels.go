package records

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// LabelForm is the rows of labelled examples, for messages.
const LabelForm = `{"text": …, "label": …}, or with "messages", "input_ids", or "prompt" and "completion" in place of "text"`

// pairedTexts are the columns of data sets whose label is about two texts, such as whether one follows from the other.
const pairedTexts = "text_pair text1 text2 text_a text_b sentence1 sentence2 question1 question2 premise hypothesis"

// maxLabel bounds the bytes of a class's name.
const maxLabel = 256

// labelSchema reads any kind of record beside its class, whose column Columns.Labels names.
func labelSchema(o Options) *schema {
	named := o.Columns.Labels
	o.Columns.Labels = ""
	s := textSchema(o)
	for _, each := range append(slices.Clip(s.others), s) {
		each.form, each.required = LabelForm, []role{colClass}
		each.names[colLabels], each.names[colClass] = "", cmp.Or(named, "label")
		delete(each.rules, "labels")
		each.rules[plainName(each.names[colClass])] = []rule{{role: colClass}}
		if named == "" && !each.ignored["labels"] {
			each.rules["labels"] = []rule{{role: colClass}}
		}
		for name := range strings.FieldsSeq(pairedTexts) {
			if each.rules[name] == nil && !each.ignored[name] {
				each.addRules(name, rule{colOtherText, []role{colText}})
			}
		}
	}
	return s
}

// asLabel spells a class in one way, whatever the file's format has made of it.
func asLabel(value any) (string, error) {
	text, err := asText(value)
	text = strings.TrimSpace(text)
	if err != nil || text == "" || len(text) > maxLabel {
		return "", fmt.Errorf("want one class, as a whole number or a name of up to %d bytes, but found %s", maxLabel, describe(value))
	}
	if strings.EqualFold(text, "true") || strings.EqualFold(text, "false") {
		return strings.ToLower(text), nil
	}
	number, err := json.Number(text).Float64()
	switch {
	case err != nil || !json.Valid([]byte(text)) || math.Abs(number) > 1<<53:
		return text, nil
	case number != math.Trunc(number):
		return "", fmt.Errorf("want a class, but found the score %s; regression is not implemented", text)
	}
	return strconv.FormatInt(int64(number), 10), nil
}
