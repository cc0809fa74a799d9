package tokenizer

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/sherd-ml/sherd/internal/hub"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

func encodingSum(e Encoding, err error) uint32 {
	if err != nil {
		return 0
	}
	return crc32.ChecksumIEEE(must(json.Marshal([][]int32{append([]int32{}, e.IDs...), append([]int32{}, e.TypeIDs...)})))
}

func TestEncodersMatchLibrary(t *testing.T) {
	var fixtures struct { // see testdata/make_encoders.py
		Texts []string
		Pairs []struct {
			A, B, Length   int
			Strategy, Side string
		}
		Models map[string]struct {
			File                    json.RawMessage
			Singles, Decoded, Pairs []uint32
			Offsets                 []uint32 // of the texts and then the pairs, or 0
			Pad                     int32
		}
	}
	if err := json.Unmarshal(must(os.ReadFile("testdata/encoders.json")), &fixtures); err != nil {
		t.Fatal(err)
	}
	words := func(letters string) string { return strings.Join(strings.Split(letters, ""), " ") }
	for name, want := range fixtures.Models {
		if want.File == nil && testenv.Effort(name != "google-t5/t5-small", false) {
			continue
		}
		t.Run(name, func(t *testing.T) {
			dir := folder(t, map[string]string{tokenizerName: string(want.File)})
			if want.File == nil {
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				client := must(hub.FromEnv())
				client.RetryDelay = time.Millisecond
				var err error
				if dir, err = client.Snapshot(ctx, name, hub.Options{}); err != nil {
					testenv.Missing(t, "needs the hub: %v", err)
				}
			}
			tok := must(Load(dir))
			checkOffsets := func(e Encoding, i int) {
				triples := [][3]int{}
				for _, o := range e.Offsets() {
					triples = append(triples, [3]int{o.Text, o.Start, o.End})
				}
				if want.Offsets[i] != 0 && crc32.ChecksumIEEE(must(json.Marshal(triples))) != want.Offsets[i] {
					t.Errorf("%+q has the offsets %v", e.texts, triples)
				}
			}
			for i, text := range fixtures.Texts {
				e, err := tok.EncodeText(text, Truncation{})
				checkOffsets(e, i)
				if decoded := tok.Decode(e.IDs); encodingSum(e, err) != want.Singles[i] || crc32.ChecksumIEEE([]byte(decoded)) != want.Decoded[i] {
					t.Errorf("%+q gave %v and %+q", text, e, decoded)
				}
			}
			for i, c := range fixtures.Pairs {
				limit := Truncation{c.Length, c.Strategy == "only_second", c.Strategy == "only_first", c.Side == "left"}
				e, err := tok.EncodePair(words("theandrst"[:c.A]), words("rsteandth"[:c.B]), limit)
				checkOffsets(e, len(fixtures.Texts)+i)
				if encodingSum(e, err) != want.Pairs[i] {
					t.Errorf("%+v gave %v, %v", c, e, err)
				}
			}
			if pad, ok := tok.PadToken(); !ok || pad != want.Pad {
				t.Errorf("the pad token is %d, %t", pad, ok)
			}
			if want.File == nil {
				return
			}
			checkOffsetsRise(t, tok, "a\xff\x80b \xe2\x96 \xf0")
			if _, err := tok.EncodeText("a", Truncation{MaxLength: -1}); err == nil {
				t.Error("a negative length was taken")
			}
			if err := tok.Save(dir); err != nil || must(Load(dir)).Fingerprint() != tok.Fingerprint() {
				t.Errorf("a saved copy differs: %v", err)
			}
		})
	}
}

func checkOffsetsRise(t *testing.T, tok *Tokenizer, text string) {
	e := must(tok.EncodeText(text, Truncation{}))
	offsets, last := e.Offsets(), 0
	for _, o := range offsets {
		if len(offsets) != len(e.IDs) || o.Text != 0 && (o.End < max(last, o.Start) || o.End > len(text)) {
			t.Fatalf("%+q has the offsets %v", text, offsets)
		}
		last = max(last, o.End)
	}
}

func TestOffsetsOfLanguageModels(t *testing.T) {
	eachFixture(t, func(t *testing.T, tok *Tokenizer, want expected) {
		for _, c := range want.Cases {
			checkOffsetsRise(t, tok, c.Text+"\xe2\x96 \xff")
		}
		// The tokens that touch a word cover just that, with any space before it.
		const before, word = "Hello, 東京  ", "cafe\u0301s"
		text, from, to := before+word+" 12", 99, 0
		for _, o := range must(tok.EncodeText(text, Truncation{})).Offsets() {
			if o.End > len(before) && o.Start < len(before+word) {
				from, to = min(from, o.Start), max(to, o.End)
			}
		}
		if got := strings.TrimSpace(text[from:to]); got != word {
			t.Errorf("the word's tokens cover %+q", got)
		}
	})
}

func TestAListOfWordsIsABERTsTokenizer(t *testing.T) {
	files := map[string]string{
		wordListName: "[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n[MASK]\r\ncafe\r\n##s\r\nCafé\r\n!\r\n", "added_tokens.json": `{"<b>": 10, "<c>": 9}`,
	}
	for config, want := range map[string]string{
		`{}`:                       "[2 5 6 8 4 10 3 1 3]",
		`{"do_lower_case": false}`: "[2 7 6 8 4 10 3 1 3]",
		`{"tokenizer_class": "BertJapaneseTokenizer"}`: `of "bertjapanese"`,
		`{"unk_token": "<unk>"}`:                       `lacks the token "<unk>"`,
	} {
		files[configName] = config
		dir := folder(t, files)
		tok, err := Load(dir)
		got := fmt.Sprint(err)
		if err == nil {
			err = tok.Save(dir)
			got = fmt.Sprint(must(must(Load(dir)).EncodePair("Cafés! [MASK]<b>", "x", Truncation{})).IDs, err)
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s gave %s", config, got)
		}
	}
}

func TestDamagedCharsMapsNeverPanic(t *testing.T) {
	for seed := range uint32(300) {
		data := binary.LittleEndian.AppendUint32(nil, seed*4%600)
		for i := range uint32(128) {
			data = binary.LittleEndian.AppendUint32(data, (i*seed%5)<<10|seed&1<<8|i|seed&2<<30)
		}
		if m, err := newCharsMap(data); err == nil && m.normalize("\x00") != "\x00" {
			t.Fatal("NUL was replaced")
		} else if err == nil {
			m.normalize("abc é\r\n\xff")
		}
	}
}
