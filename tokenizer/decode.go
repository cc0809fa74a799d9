package tokenizer

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// decoding is the decoder of tokenizer.json, applied to each token in advance.
type decoding struct {
	pieces []string // the bytes of each id
	// opening returns the bytes of an id that starts a text, without the space that encoding puts there.
	opening func(id int32) string
}

func newDecoding(steps []*component, tokens []string) (decoding, error) {
	d := decoding{pieces: make([]string, len(tokens))}
	var chain []func(token string, first bool) string
	fused := false
	for _, step := range steps {
		if step.Type == "Fuse" {
			fused = true
			continue
		}
		apply, err := decoderStep(step, fused)
		if err != nil {
			return d, err
		}
		chain = append(chain, apply)
	}
	decode := func(token string, first bool) string {
		if len(steps) == 0 && !first {
			return " " + token
		}
		for _, apply := range chain {
			token = apply(token, first)
		}
		return token
	}
	for id, token := range tokens {
		if token != "" {
			d.pieces[id] = decode(token, false)
		}
	}
	d.opening = func(id int32) string { return decode(tokens[id], true) }
	return d, nil
}

// decoderStep returns one step for one token. fused says that the step is meant for the whole text.
func decoderStep(step *component, fused bool) (func(token string, first bool) string, error) {
	switch {
	case step.Type == "Strip" && step.Start <= 1 && step.Stop == 0:
		return func(token string, first bool) string {
			if step.Start == 1 && (first || !fused) {
				return strings.TrimPrefix(token, step.Content)
			}
			return token
		}, nil
	case fused:
		return nil, unsupported("decoder", step.Type+" after Fuse")
	case step.Type == "ByteLevel":
		return func(token string, _ bool) string { return unspellBytes(token) }, nil
	case step.Type == "WordPiece":
		return wordPieceDecoder(step), nil
	case step.Type == "ByteFallback":
		return func(token string, _ bool) string { return fallbackByte(token) }, nil
	case step.Type == "Replace":
		find, err := newFinder(step)
		replace := replacing(find, step.Content)
		return func(token string, _ bool) string { return replace(token) }, err
	case step.Type == "Metaspace":
		return func(token string, first bool) string {
			if first && step.prependScheme() != "never" {
				return strings.ReplaceAll(token, step.Replacement, "")
			}
			return strings.ReplaceAll(token, step.Replacement, " ")
		}, nil
	}
	return nil, unsupported("decoder", step.Type)
}

func fallbackByte(token string) string {
	if len(token) == len("<0x00>") && strings.HasPrefix(token, "<0x") && token[5] == '>' {
		if b, err := strconv.ParseUint(token[3:5], 16, 8); err == nil {
			return string([]byte{byte(b)})
		}
	}
	return token
}

// Decode returns the text of ids, special tokens included. Bytes that are not UTF-8 become U+FFFD.
// An id without a token, such as a padding row of a model's embedding, gives no text.
func (t *Tokenizer) Decode(ids []int32) string {
	var text strings.Builder
	decoder := t.NewDecoder(nil)
	for _, id := range ids {
		text.WriteString(decoder.Next(id))
	}
	text.WriteString(decoder.Flush())
	return text.String()
}

// A Decoder turns ids into text one at a time, as a model generates them. It serves one goroutine.
type Decoder struct {
	decoding *decoding
	started  bool
	held     string // the first bytes of a character
}

// NewDecoder returns a Decoder for the ids that follow prompt, which may be empty. It never returns the prompt's text.
func (t *Tokenizer) NewDecoder(prompt []int32) *Decoder {
	d := &Decoder{decoding: &t.decoding}
	for _, id := range prompt {
		d.Next(id)
	}
	return d
}

// Next returns the text that id completes. It holds back a partial UTF-8 character, so the result may be empty.
func (d *Decoder) Next(id int32) string {
	if id < 0 || int(id) >= len(d.decoding.pieces) || d.decoding.pieces[id] == "" {
		return ""
	}
	pending := d.held + d.decoding.pieces[id]
	if !d.started {
		pending, d.started = d.decoding.opening(id), true
	}
	d.held = ""
	if utf8.ValidString(pending) {
		return pending
	}
	var text strings.Builder
	for utf8.FullRuneInString(pending) {
		r, size := utf8.DecodeRuneInString(pending)
		// A character that is cut short becomes one U+FFFD, however many of its bytes arrived.
		for r == utf8.RuneError && size < len(pending) && !utf8.FullRuneInString(pending[:size+1]) {
			size++
		}
		text.WriteRune(r)
		pending = pending[size:]
	}
	d.held = pending
	return text.String()
}

// Flush ends the text. It returns U+FFFD if a partial character was held back.
func (d *Decoder) Flush() string {
	if d.held == "" {
		return ""
	}
	d.held = ""
	return string(utf8.RuneError)
}
