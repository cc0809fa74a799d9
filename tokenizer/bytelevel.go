package tokenizer

import (
	"encoding/json"
	"strings"
)

const endOfText = "<|endoftext|>"

// Bytes returns the tokenizer whose ids 0 to 255 are the bytes and whose id 256 is the end token, <|endoftext|>.
func Bytes() *Tokenizer {
	vocab := map[string]int{}
	for b := range 256 {
		vocab[string(byteLetter(byte(b)))] = b
	}
	byteLevel := map[string]any{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}
	t, err := build(source{
		tokenizer: encodeJSON(map[string]any{
			"version":       "1.0",
			"added_tokens":  []addedToken{{ID: 256, Content: endOfText, Special: true}},
			"pre_tokenizer": byteLevel,
			"decoder":       byteLevel,
			"model":         map[string]any{"type": "BPE", "vocab": vocab, "merges": []string{}},
		}),
		config: map[string]json.RawMessage{"eos_token": encodeJSON(endOfText)},
	})
	if err != nil {
		panic(err) // the definition above is constant
	}
	return t
}

// byteLetter maps a byte into the byte-level alphabet: visible Latin-1 characters stand for themselves, and the
// other bytes take the code points from 256 on, in order.
func byteLetter(b byte) rune {
	switch r := rune(b); {
	case b <= ' ':
		return 256 + r
	case b >= 0x7F && b <= 0xA0:
		return 289 + r - 0x7F
	case b == 0xAD:
		return 323
	default:
		return r
	}
}

// letterByte is the inverse of byteLetter.
func letterByte(r rune) (b byte, ok bool) {
	switch {
	case r < 289:
		b = byte(r)
	case r < 323:
		b = byte(r - 289 + 0x7F)
	default:
		b = 0xAD
	}
	return b, byteLetter(b) == r
}

func spellBytes(text string) string {
	var spelled strings.Builder
	spelled.Grow(2 * len(text))
	for i := range len(text) {
		spelled.WriteRune(byteLetter(text[i]))
	}
	return spelled.String()
}

// unspellBytes is the inverse of spellBytes. A token with a character outside the alphabet stands for itself.
func unspellBytes(token string) string {
	raw := make([]byte, 0, len(token))
	for _, r := range token {
		b, ok := letterByte(r)
		if !ok {
			return token
		}
		raw = append(raw, b)
	}
	return string(raw)
}
