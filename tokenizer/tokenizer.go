// Package tokenizer turns text and conversations into token ids and back.
//
// It reads the byte-pair, WordPiece and Unigram tokenizers of Hugging Face models and gives the same ids as the tokenizers library.
// A feature that it does not implement is refused by name when the tokenizer is loaded.
package tokenizer

import (
	"slices"
	"sync"
)

// A Tokenizer is immutable, and safe for use by many goroutines at once.
type Tokenizer struct {
	model       *bpe // nil in a tokenizer of another kind
	vocab       vocabulary
	normalizers []normalizerStep
	added       []addedToken
	// Added tokens are cut out of the text before it is normalized, or after, as each of them asks.
	rawTokens, normalizedTokens *addedTokens
	// normalizedSpellings finds the latter in a text that has not been normalized.
	normalizedSpellings *addedTokens
	encodeText          sink
	// What the post-processor puts around a prompt.
	before, after []int32
	single, pair  frame
	trimsOffsets  bool // a token's offsets leave out its spaces

	decoding decoding
	special  map[int32]bool
	end      int32 // negative if there is none
	chat     func() (*chatTemplate, error)
	variants variants

	source      source
	fingerprint func() string
	workspaces  sync.Pool
}

// A workspace is what one call needs for itself. Each has its own word cache, so goroutines share no lock.
type workspace struct {
	ids     []int32
	cache   map[string][]int32
	symbols []symbol
	queue   mergeQueue
	locator *locator // nil unless offsets are wanted
}

// maxKeptLength bounds the buffers that a workspace keeps between calls.
const maxKeptLength = 1 << 18

// Encode returns the ids of text and adds no special token. A special token spelled out in text becomes its id.
func (t *Tokenizer) Encode(text string) []int32 {
	w := t.workspace()
	defer t.release(w)
	t.rawTokens.split(text, func(start, end int, id int32) { t.encodeSegment(w, text[start:end], start == 0, id) })
	return append([]int32{}, w.ids...)
}

// EncodePrompt is Encode with the tokens that the model expects around a text, such as a start token. It adds none that
// the text spells out there itself, and never the end token.
func (t *Tokenizer) EncodePrompt(text string) []int32 {
	ids := t.Encode(text)
	if len(ids) >= len(t.before) && slices.Equal(ids[:len(t.before)], t.before) {
		ids = ids[len(t.before):]
	}
	return slices.Concat(t.before, ids, t.after)
}

// VocabSize returns one more than the largest id, added tokens included. A model's embedding may have more rows.
func (t *Tokenizer) VocabSize() int { return len(t.decoding.pieces) }

// EndToken returns the id that ends a document, and whether the tokenizer has one.
func (t *Tokenizer) EndToken() (int32, bool) { return max(t.end, 0), t.end >= 0 }

// Fingerprint returns a hash, in hexadecimal, of everything in the files that decides the ids. It suits cache keys.
func (t *Tokenizer) Fingerprint() string { return t.fingerprint() }

// encodeSegment appends the ids of an added token, or of the text between two of them.
func (t *Tokenizer) encodeSegment(w *workspace, text string, first bool, id int32) {
	if id != noToken {
		w.ids = append(w.ids, id)
		return
	}
	text = t.normalize(text)
	t.normalizedTokens.split(text, func(start, end int, id int32) {
		if id != noToken {
			w.ids = append(w.ids, id)
			return
		}
		t.encodeText(w, text[start:end], first && start == 0)
	})
}

func (t *Tokenizer) workspace() *workspace {
	if w, ok := t.workspaces.Get().(*workspace); ok {
		return w
	}
	return &workspace{cache: map[string][]int32{}}
}

func (t *Tokenizer) release(w *workspace) {
	w.ids, w.locator = w.ids[:0], nil
	if cap(w.ids) > maxKeptLength || cap(w.symbols) > maxKeptLength {
		w.ids, w.symbols, w.queue = nil, nil, nil
	}
	t.workspaces.Put(w)
}
