package tokenizer

import (
	"encoding/json"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"unicode/utf8"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// expected is what testdata/make_fixtures.py recorded from tokenizers and transformers.
type expected struct {
	Size   int
	End    int32
	Prompt []int32
	Cases  []struct {
		Text, Decoded string
		IDs           []int32
	}
	Chats []struct {
		Messages    []Message
		IDs, Prompt []int32
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func fixture(name string) *Tokenizer { return must(Load(filepath.Join("testdata", "models", name))) }

func eachFixture(t *testing.T, check func(t *testing.T, tok *Tokenizer, want expected)) {
	for _, entry := range must(os.ReadDir(filepath.Join("testdata", "models"))) {
		t.Run(entry.Name(), func(t *testing.T) {
			var want expected
			if err := json.Unmarshal(must(os.ReadFile(filepath.Join("testdata", "models", entry.Name(), "expected.json"))), &want); err != nil {
				t.Fatal(err)
			}
			check(t, fixture(entry.Name()), want)
		})
	}
}

func folder(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func checkAgainstLibrary(t *testing.T, tok *Tokenizer, want expected) {
	for _, c := range want.Cases {
		if got := tok.Encode(c.Text); !slices.Equal(got, c.IDs) {
			t.Errorf("Encode(%+q)\n got %v\nwant %v", c.Text, got, c.IDs)
		}
		if got := tok.Decode(c.IDs); got != c.Decoded {
			t.Errorf("Decode gave %+q, want %+q", got, c.Decoded)
		}
	}
	if got := tok.EncodePrompt("the prompt"); !slices.Equal(got, want.Prompt) {
		t.Errorf("EncodePrompt gave %v, want %v", got, want.Prompt)
	}
	if end, ok := tok.EndToken(); !ok || end != want.End || tok.VocabSize() != want.Size {
		t.Errorf("end token %d and size %d, want %d and %d", end, tok.VocabSize(), want.End, want.Size)
	}
	for _, c := range want.Chats {
		if got, _, err := tok.EncodeChat(c.Messages); err != nil || !slices.Equal(got, c.IDs) {
			t.Errorf("EncodeChat gave %q, %v; want %q", tok.Decode(got), err, tok.Decode(c.IDs))
		}
		if got, err := tok.EncodeChatPrompt(c.Messages); err != nil || !slices.Equal(got, c.Prompt) {
			t.Errorf("EncodeChatPrompt gave %q, %v; want %q", tok.Decode(got), err, tok.Decode(c.Prompt))
		}
	}
}

func TestMatchesLibraryFromManyGoroutines(t *testing.T) {
	eachFixture(t, func(t *testing.T, tok *Tokenizer, want expected) {
		var group sync.WaitGroup
		for range 3 {
			group.Go(func() { checkAgainstLibrary(t, tok, want) })
		}
		group.Wait()
	})
}

func TestSaveKeepsIDsAndFingerprint(t *testing.T) {
	dir := t.TempDir() // shared, so that each save must replace all of the last
	fingerprints := map[string]bool{}
	eachFixture(t, func(t *testing.T, tok *Tokenizer, want expected) {
		if err := tok.Save(dir); err != nil {
			t.Fatal(err)
		}
		saved := must(Load(dir))
		checkAgainstLibrary(t, saved, want)
		if saved.Fingerprint() != tok.Fingerprint() || fingerprints[tok.Fingerprint()] {
			t.Error("the fingerprint changed, or is another tokenizer's")
		}
		fingerprints[tok.Fingerprint()] = true
	})
}

func TestSaveLosesNothingAndSuitsTransformers4(t *testing.T) {
	tok := must(Load(folder(t, map[string]string{
		tokenizerName: string(Bytes().source.tokenizer),
		configName:    `{"extra_special_tokens": ["<a>", "<b>"], "chat_template": [{"name": "tool_use", "template": "tools"}]}`,
	})))
	dir := folder(t, map[string]string{templateName: "mine", templateName + ".old": "older"})
	if err := tok.Save(dir); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		templateName + ".old": "older", templateName + ".old.old": "mine", otherTemplatesName + "/tool_use.jinja": "tools",
	} {
		if got, err := os.ReadFile(filepath.Join(dir, name)); string(got) != want {
			t.Errorf("%s has %q, %v", name, got, err)
		}
	}
	saved := must(Load(dir))
	if saved.source.config[extraTokensName] != nil || saved.source.template != "" || !slices.Equal(saved.Encode("<b><a>"), []int32{258, 257}) {
		t.Errorf("the config is %s", saved.source.savedConfig())
	}
}

// Stored runs hold fingerprints. This one is from the first release.
func TestFingerprintsNeverChange(t *testing.T) {
	if got := fixture("llama2").Fingerprint(); got != "0c6a09faa2f659729229436896934316f313792944602bdc5da0f755e83440cd" {
		t.Errorf("got %s", got)
	}
}

func TestBytes(t *testing.T) {
	dir := t.TempDir()
	if err := Bytes().Save(dir); err != nil {
		t.Fatal(err)
	}
	for _, tok := range []*Tokenizer{Bytes(), must(Load(dir))} {
		var text []byte
		var want []int32
		for b := range 256 {
			text, want = append(text, byte(b)), append(want, int32(b))
		}
		if got := tok.EncodePrompt(string(text) + endOfText); !slices.Equal(got, append(want, 256)) {
			t.Errorf("got %v", got)
		}
		if end, ok := tok.EndToken(); end != 256 || !ok || tok.VocabSize() != 257 || tok.Fingerprint() != Bytes().Fingerprint() {
			t.Errorf("end token %d, size %d, fingerprint %s", end, tok.VocabSize(), tok.Fingerprint())
		}
	}
}

func TestDecoderHoldsBackPartialCharacters(t *testing.T) {
	decoder := Bytes().NewDecoder(nil)
	var got []string
	for _, id := range []int32{'a', 0xE6, 0x97, 0xA5, 0xF0, 0x9F, 'b', 0xFF, 9999, -1, 0xC3} {
		got = append(got, decoder.Next(id))
	}
	want := []string{"a", "", "", "日", "", "", "\uFFFDb", "\uFFFD", "", "", "", "\uFFFD"}
	got = append(got, decoder.Flush())
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestDecoderKeepsTheSpaceAfterAPrompt(t *testing.T) {
	tok := fixture("llama2")
	the := tok.Encode("the")[0]
	if alone, after := tok.NewDecoder(nil).Next(the), tok.NewDecoder([]int32{the}).Next(the); alone != "the" || after != " the" {
		t.Errorf("got %q and %q", alone, after)
	}
}

func randomText(rng *rand.Rand, atoms []string) string {
	var text strings.Builder
	for range rng.IntN(20) {
		text.WriteString(atoms[rng.IntN(len(atoms))])
	}
	return text.String()
}

func TestScannersMatchTheirPatterns(t *testing.T) {
	atoms := append(strings.Split("  \n\r\t''sStTdmA12٣.-/$é日かǅʰ\x01\u00a0\u0301", ""), "re", "LL", "ve")
	rng := rand.New(rand.NewPCG(1, 2))
	for _, pattern := range []string{
		gpt2Pattern, llama3Pattern, qwenPattern, qwen35Pattern, o200kPattern, tekkenPattern, numberPattern, kanjiPattern, deepSeekPattern,
	} {
		split := func(pattern string, into *[]string) sink {
			step := &component{Type: "Split", Behavior: "Isolated"}
			step.Pattern.Regex = &pattern
			return must(patternStep(step, func(_ *workspace, word string, _ bool) { *into = append(*into, word) }))
		}
		var got, want []string
		known, general := split(pattern, &got), split("(?:"+pattern+")", &want)
		for range testenv.Effort(1000, 20_000) {
			text := randomText(rng, atoms)
			got, want = nil, nil
			known(nil, text, true)
			general(nil, text, true)
			if !slices.Equal(got, want) {
				t.Fatalf("%s\nsplits %q as %q, want %q", pattern, text, got, want)
			}
		}
	}
}

func TestInvalidUTF8LosesNoByte(t *testing.T) {
	atoms := []string{"\xff", "\xe6\x97", "\x80", "\xf0", "a", " ", "1", "日", "\u0316"}
	rng := rand.New(rand.NewPCG(3, 4))
	for _, name := range []string{"gpt2", "smollm2", "llama3", "qwen"} {
		tok := fixture(name)
		for range 500 {
			text, joined := randomText(rng, atoms), ""
			ids := tok.Encode(text)
			for _, id := range ids {
				joined += tok.decoding.pieces[id]
			}
			if joined != text || !utf8.ValidString(tok.Decode(ids)) {
				t.Fatalf("%s turned %q into %q", name, text, joined)
			}
		}
	}
}

// With quadratic time anywhere, this would not end.
func TestMegabyteWords(t *testing.T) {
	for _, name := range []string{"llama2_metaspace", "qwen"} {
		tok := fixture(name)
		for _, unit := range []string{"the", " ", "\u0316"} {
			text := "x" + strings.Repeat(unit, 1<<20/len(unit))
			if tok.Decode(tok.Encode(text)) != text {
				t.Errorf("%s: a run of %q does not come back", name, unit)
			}
		}
	}
}

func TestEndTokenLeftToTheClass(t *testing.T) {
	for name, want := range map[string]string{"gpt2": endOfText, "llama2": "</s>"} {
		tok := must(Load(folder(t, map[string]string{tokenizerName: string(fixture(name).source.tokenizer)})))
		if end, ok := tok.EndToken(); !ok || tok.Decode([]int32{end}) != want {
			t.Errorf("%s ends with %d", name, end)
		}
	}
}

func TestConfigAddsTokens(t *testing.T) {
	tok := must(Load(folder(t, map[string]string{
		tokenizerName: string(Bytes().source.tokenizer),
		configName:    `{"added_tokens_decoder": {"257": {"content": "<a>"}}, "eos_token": "<b>", "extra_special_tokens": ["<c>"]}`,
	})))
	end, _ := tok.EndToken()
	if got := tok.Encode("<a><b><c>"); !slices.Equal(got, []int32{257, 258, 259}) || end != 258 {
		t.Errorf("got %v and the end token %d", got, end)
	}
}

func TestLoadRefusesByName(t *testing.T) {
	const model = `"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}`
	for content, want := range map[string]string{
		`{"model": {"type": "Unigram", "vocab": [["a", 0]]}}`:                                         "Unigram",
		`{"model": {"vocab": {}, "merges": [], "dropout": 0.1}}`:                                      "dropout",
		`{"model": {"vocab": {}, "merges": [], "end_of_word_suffix": "</w>", "ignore_merges": true}}`: "end_of_word_suffix",
		`{"model": {"vocab": {"a": 0}, "merges": ["a b"]}}`:                                           "merges[0]",
		`{"model": {"vocab": {"a": 2000000000}, "merges": []}}`:                                       "2000000000",
		`{"model": {"vocab": {"a": 0, "b": 0}, "merges": []}}`:                                        "two tokens",
		`{"normalizer": {"type": "Precompiled"}, ` + model + `}`:                                      "Precompiled",
		`{"pre_tokenizer": {"type": "UnicodeScripts"}, ` + model + `}`:                                "UnicodeScripts",
		`{"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}}, ` + model + `}`:              "Split pattern",
		`{"post_processor": {"type": "BertProcessing"}, ` + model + `}`:                               "BertProcessing",
		`{"decoder": {"type": "CTC"}, ` + model + `}`:                                                 "CTC",
		"{\n\n\"model\": oops":                       "line 3",
		"version https://git-lfs.github.com/spec/v1": "git lfs pull",
		"null": "no model",
	} {
		_, err := Load(folder(t, map[string]string{tokenizerName: content}))
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), tokenizerName) {
			t.Errorf("%s: got %v, want an error with %q", content, err, want)
		}
	}
}

func BenchmarkEncode(b *testing.B) {
	text := string(must(os.ReadFile("bpe.go")))
	for _, name := range []string{"gpt2", "smollm2", "llama2", "qwen", "other_regex"} {
		tok := fixture(name)
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(text)))
			b.RunParallel(func(pb *testing.PB) {
				for pb.Next() {
					tok.Encode(text)
				}
			})
		})
	}
}
