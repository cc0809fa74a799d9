package tokenizer

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

const (
	maxVocabSize        = 1 << 24
	maxCachedWords      = 1 << 16
	maxCachedWordLength = 128
)

// vocabulary has the id of each of a model's tokens.
type vocabulary map[string]int32

func readVocabulary(raw json.RawMessage) (v vocabulary, err error) {
	if err := json.Unmarshal(raw, &v); err != nil {
		return nil, fmt.Errorf("model.vocab: %w", err)
	}
	for token, id := range v {
		if id < 0 || id >= maxVocabSize {
			return nil, fmt.Errorf("model.vocab: the id %d of %q is outside 0 to %d", id, token, maxVocabSize-1)
		}
	}
	return v, nil
}

func (v vocabulary) id(token string) int32 {
	if id, ok := v[token]; ok {
		return id
	}
	return noToken
}

// longest returns the bytes of the longest token, which bounds the work at each place of a word.
func (v vocabulary) longest() (length int, err error) {
	for token := range v {
		if len(token) > maxAddedTokenLength {
			return 0, fmt.Errorf("model.vocab: the token %.40q is longer than %d bytes", token, maxAddedTokenLength)
		}
		length = max(length, len(token))
	}
	return length, nil
}

// A wordModel appends the ids of one word to a workspace's.
type wordModel interface {
	encodeUncached(w *workspace, word string)
}

// encodeWord asks the model only for a word that is new or long.
func (w *workspace) encodeWord(m wordModel, word string) {
	if len(word) > maxCachedWordLength {
		m.encodeUncached(w, word)
		return
	}
	if ids, ok := w.cache[word]; ok {
		w.ids = append(w.ids, ids...)
		return
	}
	start := len(w.ids)
	m.encodeUncached(w, word)
	if len(w.cache) >= maxCachedWords {
		clear(w.cache)
	}
	// The copy keeps the cache from holding on to the whole text.
	w.cache[strings.Clone(word)] = slices.Clone(w.ids[start:])
}

// kind is the model's type, which older files leave to be told from its fields.
func (m *modelSpec) kind() string {
	switch {
	case m.Type != "" || m.Merges != nil:
		return cmp.Or(m.Type, "BPE")
	case bytes.HasPrefix(m.Vocab, []byte("[")):
		return "Unigram"
	case m.LongestWord != nil:
		return "WordPiece"
	}
	return "WordLevel"
}

// readModel returns the sink at the end of the pre-tokenizers, and how many ids the model has. It completes the spelling, with
// whose rawBytes words arrive not yet spelled in the byte-level alphabet.
func (t *Tokenizer) readModel(spec *modelSpec, spelled *spelling) (encode sink, size int, err error) {
	if spec == nil {
		return nil, 0, errors.New("it has no model")
	}
	var model wordModel
	rawBytes := spelled.rawBytes
	spelled.prefix, spelled.suffix = spec.SubwordPrefix, spec.WordSuffix
	spelled.fusesUnknown = spec.FuseUnknown || spec.kind() != "BPE"
	switch spec.kind() {
	case "BPE":
		if t.model, err = newBPE(spec, rawBytes); err != nil {
			return nil, 0, err
		}
		t.vocab, spelled.unknown = t.model.vocab, t.model.unknown
		return t.model.encode, len(t.vocab), nil
	case "WordPiece":
		m, err := newWordPiece(spec)
		if err != nil {
			return nil, 0, err
		}
		model, t.vocab, size, spelled.unknown = m, m.vocab, len(m.vocab), m.unknown
	case "Unigram":
		m, err := newUnigram(spec)
		if err != nil {
			return nil, 0, err
		}
		model, t.vocab, size, spelled.unknown = m, m.vocab, len(m.scores), m.unknown
	default:
		return nil, 0, unsupported("model", spec.kind())
	}
	return func(w *workspace, word string, _ bool) {
		if rawBytes {
			word = spellBytes(word)
		}
		w.encodeWord(model, word)
	}, size, nil
}
