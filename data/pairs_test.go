package data

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/dataset"
)

// spellPairs shows each pair's sequences, with their targets in capitals and $ for the end token.
func spellPairs(t *testing.T, d *Dataset) (pairs []string) {
	err := internals{}.Items(t.Context(), d, 100, func(item dataset.Item) error {
		var texts []string
		for _, part := range item.Parts {
			text := ""
			for i, id := range part.IDs {
				c := map[bool]string{true: "$", false: string(id)}[id == end]
				text += map[bool]string{true: strings.ToUpper(c), false: c}[part.Labels[i] != NoTarget]
			}
			texts = append(texts, text)
		}
		if texts != nil {
			pairs = append(pairs, strings.Join(texts, " "))
		}
		return nil
	})
	return must(pairs, err)
}

func TestPairsAreReadInTheFormsThatPeopleHave(t *testing.T) {
	const user, one, two = `{"role": "user", "content": "q"}`, `{"role": "assistant", "content": "x"}`, `{"role": "assistant", "content": "y"}`
	opts := bytesOptions(t, 20)
	opts.Kind, opts.Tokenizer = Answers, editedBytes(t, func(map[string]any) {})
	const chat = "u:q$a:X$ u:q$a:Y$"
	for row, want := range map[string]string{
		`"prompt": "q", "chosen": "ab", "rejected": ""`:                               "qAB$ q$",
		`"chosen": "the x", "rejected": "the yz"`:                                     "the X$ the YZ$",
		`"prompt_ids": [113], "chosen_ids": [97, 98], "rejected_ids": [97]`:           "qAB qA",
		`"prompt": "q", "chosen": "a", "rejected": "b", "weight": 1, "id": 7`:         "qA$ qB$",
		`"prompt": "qqqqqqqqqqqqqqqqqq", "chosen": "abc", "rejected": "d"`:            "qqqqqqqqqqqqqqqqqqAB qqqqqqqqqqqqqqqqqqD$",
		`"prompt": [U], "chosen": [1], "rejected": [2]`:                               chat,
		`"prompt": [U], "chosen": "x", "rejected": "y"`:                               chat,
		`"prompt": "q", "chosen": 1, "rejected": 2`:                                   chat,
		`"prompt": "q", "chosen": [U, 1], "rejected": [U, 2], "messages": [U, 1]`:     chat,
		`"chosen": [U, 1], "rejected": [U, 2]`:                                        chat,
		`"chosen": [U, 2, U, 1], "rejected": [U, 2, U, 2]`:                            "u:q$a:y$u:q$a:X$ u:q$a:y$u:q$a:Y$",
		`"chosen": [U, 1], "rejected": [U, 1], "system": "z"`:                         "s:z$u:q$a:X$ s:z$u:q$a:X$",
		`"question": "why", "chosen": "a", "rejected": "b"`:                           `!field "question": the model would not see this`,
		`"prompt": "q", "chosen": "a", "rejected": null`:                              `!field "rejected": want text`,
		`"prompt": "q", "chosen": "a"`:                                                `!want rows such as {"prompt"`,
		`"chosen": "a", "chosen_ids": [], "rejected_ids": []`:                         `!field "rejected": it is missing`,
		`"chosen": [U], "rejected": [U, 2]`:                                           "!no turn of the assistant",
		`"prompt_ids": [113], "chosen_ids": [999], "rejected_ids": [97]`:              "!token id 999",
		`"prompt": "qqqqqqqqqqqqqqqqqqqq", "chosen": "longer", "rejected": "shorter"`: "!raise the sequence length",
	} {
		row = strings.NewReplacer("[U", "["+user, " U,", " "+user+",", "[1]", "["+one+"]", "[2]", "["+two+"]", " 1]", " "+one+"]", " 2]", " "+two+"]",
			" 2,", " "+two+",", `1, "rejected": 2`, one+`, "rejected": `+two).Replace(row)
		dir := folder(t, "a.jsonl", "{"+row+"}")
		if message, refused := strings.CutPrefix(want, "!"); refused {
			_, err := Open(t.Context(), []string{dir + "/a.jsonl"}, opts)
			expectError(t, err, message)
		} else if got := spellPairs(t, open(t, opts, dir)); !slices.Equal(got, []string{want}) {
			t.Errorf("%s gave %q, want %q", row, got, want)
		}
	}
	opts.Columns = Columns{Prompt: "Question", Chosen: "good", Rejected: "bad"}
	if got := spellPairs(t, open(t, opts, folder(t, "a.csv", "bad,Question,good\nb,q,a\n"))); fmt.Sprint(got) != "[qA$ qB$]" {
		t.Errorf("a table gave %q", got)
	}
}

func TestAPairStaysTogetherUnderAnyBudget(t *testing.T) {
	var rows strings.Builder
	for i := range 9 {
		fmt.Fprintf(&rows, `{"prompt": %q, "chosen": "x%d", "rejected": %q}`+"\n", strings.Repeat("q", 1+i*i%7), i, strings.Repeat("y", i))
	}
	opts := bytesOptions(t, 32)
	opts.Kind = Answers
	d := open(t, opts, folder(t, "a.jsonl", rows.String()))
	for _, budget := range []Budget{{}, {Tokens: 1}, {Tokens: 60, Distinct: 30}} {
		var seen, shared int64
		for rank := range 2 {
			for _, m := range must(d.Update(0, Batching{Batch: 9, Rank: rank, Ranks: 2, Budget: budget})).MicroBatches {
				start, distinct := 0, m.Length
				for i, n := range m.Shared {
					second := start + m.Lengths[2*i]
					if !slices.Equal(m.Inputs[start:][:n], m.Inputs[second:][:n]) || m.Inputs[start+n] != 'x' || m.Positions[second] != 0 {
						t.Errorf("pair %d of %+v", i, m)
					}
					start, distinct, seen, shared = second+m.Lengths[2*i+1], distinct-n, seen+1, shared+int64(n)
				}
				if budget.Distinct > 0 && distinct > budget.Distinct {
					t.Errorf("%d distinct tokens under %+v", distinct, budget)
				}
			}
		}
		if seen != 9 || shared != d.Stats().Shared {
			t.Errorf("under %+v there are %d pairs, which share %d tokens of %+v", budget, seen, shared, d.Stats())
		}
	}
}

func TestLabelsBecomeClasses(t *testing.T) {
	opts := bytesOptions(t, 8)
	opts.Kind = Labelled
	for labels, want := range map[string]string{
		`"pos" "neg" " pos"`: "[neg pos] [1 0 1]",
		`3 1.0 "1"`:          "[0 1 2 3] [3 1 1]",
		`10 -1 9`:            "[-1 9 10] [2 0 1]",
		`true "False" false`: "[false true] [1 0 0]",
		`0.5`:                "!regression is not implemented",
		`[1,2]`:              "!want one class",
		`1 null`:             `!line 2, field "label"`,
	} {
		rows := ""
		for _, label := range strings.Fields(strings.ReplaceAll(labels, `" pos`, `"\u0020pos`)) {
			rows += fmt.Sprintf(`{"text": "ab", "label": %s}`+"\n", label)
		}
		d, err := Open(t.Context(), []string{folder(t, "a.jsonl", rows)}, opts)
		if message, refused := strings.CutPrefix(want, "!"); refused {
			expectError(t, err, message)
			continue
		}
		var classes []int32
		for u, err := range must(d, err).InOrder(Batching{Batch: 1}) {
			classes = append(classes, must(u, err).MicroBatches[0].Targets[1])
		}
		if got := fmt.Sprint(d.Classes(), classes); got != want || d.Close() != nil {
			t.Errorf("%s gave %s, want %s", labels, got, want)
		}
	}
	rows := func(a, b string) *Dataset { return open(t, opts, folder(t, "a.csv", "text,label\nx,"+a+"\ny,"+b+"\n")) }
	if rows("a", "b").Fingerprint().Content == rows("b", "a").Fingerprint().Content {
		t.Error("other labels have the same fingerprint")
	}
	for want, d := range map[string]*Dataset{
		"[]": rows("-1", "1"), "line 3: the label -1 is a class": rows("0", "-1"), `"Yes" is another class than "yes"`: rows("yes", "Yes"),
		"only 2 have examples; the first with none is 0": rows("1", "2"),
	} {
		if got := fmt.Sprint(internals{}.DoubtsOfClasses(d)); !strings.Contains(got, want) {
			t.Errorf("the doubts are %s, want %s", got, want)
		}
	}
	for _, row := range []string{`"text": "a", "text_pair": "b"`, `"text": "a", "Hypothesis": "b"`} {
		_, err := Open(t.Context(), []string{folder(t, "a.jsonl", `{"label": 1, `+row+"}")}, opts)
		expectError(t, err, "the model would not see this")
	}
	open(t, opts, folder(t, "a.jsonl", `{"label": 1, "text": "a, so b", "premise": "a", "hypothesis": "b"}`))
	expectError(t, internals{}.SetClasses(rows("1", "2"), []string{"no", "yes"}), `line 3: the label "2" is none`)
}
