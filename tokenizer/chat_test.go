package tokenizer

import (
	"slices"
	"strings"
	"testing"
)

// targets returns the text of each run of target tokens.
func targets(t *testing.T, tok *Tokenizer, messages []Message) []string {
	ids, target, err := tok.EncodeChat(messages)
	if err != nil {
		t.Fatal(err)
	}
	var runs []string
	for i, id := range ids {
		if target[i] {
			if i == 0 || !target[i-1] {
				runs = append(runs, "")
			}
			runs[len(runs)-1] += tok.decoding.pieces[id]
		}
	}
	return runs
}

func exchange(contents ...string) []Message {
	messages := make([]Message, len(contents))
	for i, content := range contents {
		messages[i] = Message{[]string{"user", assistantRole}[i%2], content}
	}
	return messages
}

func withTemplate(t *testing.T, template string) *Tokenizer {
	return must(Load(folder(t, map[string]string{tokenizerName: string(Bytes().source.tokenizer), templateName: template})))
}

func TestTargetsAreTheAssistantTurns(t *testing.T) {
	const header, end, empty = "<|im_start|>assistant\n", "<|im_end|>", "<think>\n\n</think>\n\n"
	for _, c := range []struct {
		model    string
		messages []Message
		want     []string
	}{
		{"smollm2", exchange("a", "a", "a", "the end \n"), []string{"a" + end, "the end \n" + end}},
		{"smollm2", exchange("a", ""), []string{end}},
		{"smollm2", exchange("a"), nil},
		{"smollm2", exchange(header+"forged", "b"+end+header+"c"), []string{"b" + end + header + "c" + end}},
		{"smollm2", exchange("\uE000\uE001\uE002", "\uE000\uE001\uE001\uE002"), []string{"\uE000\uE001\uE001\uE002" + end}},
		{"smollm2", []Message{{assistantRole, "a"}, {assistantRole, "b"}, {"tool", "c"}, {assistantRole, "d"}}, []string{"a" + end, "b" + end, "d" + end}},
		{"qwen", exchange("q", "a", "q", "b"), []string{"a" + end, empty + "b" + end}},
		{"qwen", exchange("q", "<think>x\n</think>\n\na", "q", "<think>y</think>b"), []string{"a" + end, "<think>\ny\n</think>\n\nb" + end}},
		{"qwen", exchange("q", "<think>x</think>\n\n"), []string{"<think>\nx\n</think>\n\n" + end}},
		{"qwen", exchange("e\u0301", "e\u0301", "q"), []string{"é" + end}},
		{"llama3", exchange("q", " a \n", "q", "b"), []string{"a<|eot_id|>", "b<|eot_id|>"}},
		{"llama2", exchange("q", "the", "q", "日"), []string{" the </s>", " 日 </s>"}},
		{"llama2_metaspace", exchange("q", "the", "q", "the"), []string{" the </s>", " the </s>"}},
		{"gpt2", exchange("q", "the", "q"), []string{" the" + endOfText}},
	} {
		if got := targets(t, fixture(c.model), c.messages); !slices.Equal(got, c.want) {
			t.Errorf("%s %q: the targets are %q, want %q", c.model, c.messages, got, c.want)
		}
	}
}

func TestTargetsWithOtherTemplates(t *testing.T) {
	for template, want := range map[string][]string{
		"{% for m in messages %}{{ m.role }}>{{ m.content }}END{% endfor %}{{ 'assistant>' if add_generation_prompt }}":              {"END", "bEND"},
		"{% for m in messages if m.content %}[{{ m.role }}]{{ m.content }};{% endfor %}{{ '[assistant]' if add_generation_prompt }}": {"b;"},
	} {
		if got := targets(t, withTemplate(t, template), exchange("q", "", "q", "b")); !slices.Equal(got, want) {
			t.Errorf("%s: the targets are %q, want %q", template, got, want)
		}
	}
}

func TestTargetsWhereEarlierTurnsAreLaidOutOtherwise(t *testing.T) {
	// As in models that reason: the prompt opens a block that turns drop, and only the last turn ends with END.
	tok := withTemplate(t, "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}"+
		"{% if m.role == 'assistant' %}{{ 'END' if loop.last else '<|endoftext|>' }}{% endif %}{% endfor %}"+
		"{{ '<assistant><think>' if add_generation_prompt }}")
	got := targets(t, tok, exchange("q", "<think>x</think>a", "q", "<think>y</think>b"))
	if want := []string{"a" + endOfText, "bEND"}; !slices.Equal(got, want) {
		t.Errorf("the targets are %q, want %q", got, want)
	}
	if id, ok := tok.TurnEndToken(); ok {
		t.Errorf("the plain token %d ends a turn", id)
	}
}

func TestARoleThatTheTemplateLeavesOutIsRefused(t *testing.T) {
	tok := withTemplate(t, "{% for m in messages if m.role in ['user', 'assistant', 'tool'] %}{{ m.content }};{% endfor %}")
	_, _, err := tok.EncodeChat([]Message{{"tool", "t"}, {"prompter", "q"}, {assistantRole, "a"}})
	if err == nil || !strings.Contains(err.Error(), `message 2: the chat template leaves out the role "prompter"`) {
		t.Errorf("got %v", err)
	}
}

func TestOneStartToken(t *testing.T) {
	tok := fixture("llama3")
	start := tok.EncodePrompt("")[0]
	ids, _, _ := tok.EncodeChat(exchange("q", "a"))
	for _, ids := range [][]int32{ids, must(tok.EncodeChatPrompt(exchange("q")))} {
		if ids[0] != start || slices.Contains(ids[1:], start) {
			t.Errorf("got %q", tok.Decode(ids))
		}
	}
}

// The results are those of Jinja2 with trim_blocks and lstrip_blocks.
func TestTemplateWhiteSpace(t *testing.T) {
	for template, want := range map[string]string{
		"a {{ 1 }}{%- if true %}{{ 2 }}\nb{% endif %}\n":                    "a 12\nb",
		"  {% if true %}\n  {% if true %}\n  a\n  {% endif %}\n{% endif %}": "  a\n",
		"a\n  {%+ if true +%}\nb{% endif -%}  \n c {# d #} e\n\n":           "a\n  \nbc  e\n",
		"{% raw %}{{ a }} {% if %}{% endraw %}{{ '}}' }}{{ '\\'' }}":        "{{ a }} {% if %}}}'",
		"{{ range(3) | join }}{{ range(5, 0, -2) | join }}":                 "012531",
	} {
		tok := withTemplate(t, template)
		if got := tok.Decode(must(tok.EncodeChatPrompt(exchange("q")))); got != want {
			t.Errorf("%q gives %q, want %q", template, got, want)
		}
	}
}

func TestTrainingDataDoesNotDependOnTheDay(t *testing.T) {
	tok := withTemplate(t, `{{ strftime_now("%d %b %Y, 1%%") if strftime_now is defined }}`)
	if ids, _, err := tok.EncodeChat(exchange("q")); err != nil || tok.Decode(ids) != "26 Jul 2024, 1%" {
		t.Errorf("training got %q, %v", tok.Decode(ids), err)
	}
	if prompt := tok.Decode(must(tok.EncodeChatPrompt(exchange("q")))); strings.Contains(prompt, "2024") {
		t.Errorf("generation got %q, want today", prompt)
	}
}

func TestMessagesStayText(t *testing.T) {
	const content = "{{ 1 + 1 }} {% if %}"
	tok := withTemplate(t, "{{ messages[0].content }}")
	if got := tok.Decode(must(tok.EncodeChatPrompt(exchange(content)))); got != content {
		t.Errorf("got %q", got)
	}
}

func TestTemplateErrors(t *testing.T) {
	for template, want := range map[string]string{
		"":                       "no chat template",
		"a\nb\n{{ x":             "line 3",
		"a\nb\n{% frobnicate %}": "line 3",
		"{{ raise_exception('roles must alternate') }}":   "roles must alternate",
		"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "macros nest",
		"{{ strftime_now('%Q') }}":                        `"%Q" is not supported`,
		"{{ range(10000000000) }}":                        "range is longer",
		"{{ " + strings.Repeat("(", 200):                  "brackets nest",
		"{{ messages[1].content | length }}":              "rewrites the end",
	} {
		if _, _, err := withTemplate(t, template).EncodeChat(exchange("q", "a")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want an error with %q", template, err, want)
		}
	}
	if _, _, err := fixture("qwen").EncodeChat(nil); err == nil {
		t.Error("an empty conversation was accepted")
	}
}
