package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

// metaspace stands for a space in vocabularies that come from SentencePiece.
const metaspace = "▁"

// bpe is a byte-pair encoding model.
type bpe struct {
	vocab  vocabulary
	merges map[[2]int32]merge
	// rawBytes says that words arrive as bytes, not yet spelled in the byte-level alphabet.
	rawBytes bool
	// byteIDs holds each byte's token: its letter in that alphabet with rawBytes, else its fallback such as <0x0A>.
	byteIDs      [256]int32
	unknown      int32
	fuseUnknown  bool
	ignoreMerges bool
	suffix       string // on the last token of each word, as CLIP has it
	// cutAtMetaspace says that no merge joins a word to the metaspace after it. A whole document, which is a single
	// word to Llama 2, can then be encoded and cached in short parts.
	cutAtMetaspace bool
}

type merge struct{ rank, id int32 }

func newBPE(spec *modelSpec, rawBytes bool) (*bpe, error) {
	switch {
	case spec.Merges == nil:
		return nil, errors.New("model: a BPE needs merges")
	case spec.Dropout != 0:
		return nil, unsupported("BPE option", "dropout")
	case spec.SubwordPrefix != "":
		return nil, unsupported("BPE option", "continuing_subword_prefix")
	case spec.WordSuffix != "" && (spec.ByteFallback || spec.IgnoreMerges):
		return nil, unsupported("BPE option", "end_of_word_suffix with byte_fallback or ignore_merges")
	}
	m := &bpe{rawBytes: rawBytes, unknown: noToken, fuseUnknown: spec.FuseUnknown, ignoreMerges: spec.IgnoreMerges, suffix: spec.WordSuffix}
	var err error
	if m.vocab, err = readVocabulary(spec.Vocab); err != nil {
		return nil, err
	}
	if spec.UnknownToken != nil {
		m.unknown = m.id(*spec.UnknownToken)
	}
	for b := range m.byteIDs {
		switch {
		case rawBytes:
			m.byteIDs[b] = m.id(string(byteLetter(byte(b))))
		case spec.ByteFallback:
			m.byteIDs[b] = m.id(fmt.Sprintf("<0x%02X>", b))
		default:
			m.byteIDs[b] = noToken
		}
	}
	if rawBytes && spec.ByteFallback && slices.Contains(m.byteIDs[:], noToken) {
		return nil, unsupported("BPE option", "byte_fallback after ByteLevel")
	}
	return m, m.readMerges(spec)
}

func (m *bpe) readMerges(spec *modelSpec) error {
	pairs, err := spec.mergePairs()
	if err != nil {
		return err
	}
	m.merges = make(map[[2]int32]merge, len(pairs))
	// A character without any token is dropped, which could bring two metaspaces together.
	dropsCharacters := m.unknown == noToken && slices.Contains(m.byteIDs[:], noToken)
	m.cutAtMetaspace = !m.rawBytes && !m.ignoreMerges && m.suffix == "" && !dropsCharacters && m.id(metaspace) != noToken
	for rank, pair := range pairs {
		if len(pair) != 2 {
			return fmt.Errorf("model.merges[%d]: %q is not a pair", rank, pair)
		}
		left, right, joined := m.id(pair[0]), m.id(pair[1]), m.id(pair[0]+pair[1])
		if min(left, right, joined) == noToken {
			return fmt.Errorf("model.merges[%d]: %q needs a token that is not in the vocabulary", rank, pair)
		}
		m.merges[[2]int32{left, right}] = merge{int32(rank), joined}
		if strings.HasPrefix(pair[1], metaspace) && !strings.HasSuffix(pair[0], metaspace) {
			m.cutAtMetaspace = false
		}
	}
	return nil
}

func (m *bpe) id(token string) int32 { return m.vocab.id(token) }

// encode is the sink at the end of the pre-tokenizers.
func (m *bpe) encode(w *workspace, text string, _ bool) {
	for m.cutAtMetaspace {
		rest := strings.TrimLeft(text, metaspace)
		next := strings.Index(rest, metaspace)
		if next < 0 {
			break
		}
		cut := len(text) - len(rest) + next
		m.encodeWord(w, text[:cut])
		text = text[cut:]
	}
	m.encodeWord(w, text)
}

func (m *bpe) encodeWord(w *workspace, word string) {
	if m.rawBytes && len(word) == 1 && m.suffix == "" && m.byteIDs[word[0]] != noToken {
		w.ids = append(w.ids, m.byteIDs[word[0]])
		return
	}
	w.encodeWord(m, word)
}

func (m *bpe) encodeUncached(w *workspace, word string) {
	if m.ignoreMerges {
		spelled := word
		if m.rawBytes {
			spelled = spellBytes(word)
		}
		if id, ok := m.vocab[spelled]; ok {
			w.ids = append(w.ids, id)
			return
		}
	}
	start := len(w.ids)
	w.ids = m.appendCharacters(w.ids, word)
	if len(m.merges) > 0 && len(w.ids)-start > 1 {
		w.ids = w.ids[:start+m.applyMerges(w, w.ids[start:])]
	}
}

// appendCharacters appends the tokens that merging starts from.
func (m *bpe) appendCharacters(ids []int32, word string) []int32 {
	// As in the tokenizers library, an unknown token waits for the next known character, not for fallback bytes.
	pendingUnknown := false
	for len(word) > 0 {
		id, size := m.byteIDs[word[0]], 1
		if !m.rawBytes {
			_, size = utf8.DecodeRuneInString(word)
			id = m.id(word[:size])
		}
		if m.suffix != "" && size == len(word) {
			last := word
			if m.rawBytes {
				last = spellBytes(word)
			}
			id = m.id(last + m.suffix)
		}
		switch {
		case id != noToken:
			if pendingUnknown {
				ids, pendingUnknown = append(ids, m.unknown), false
			}
			ids = append(ids, id)
		case m.suffix == "" && m.hasBytes(word[:size]):
			for i := range size {
				ids = append(ids, m.byteIDs[word[i]])
			}
		case m.unknown != noToken:
			if pendingUnknown && !m.fuseUnknown {
				ids = append(ids, m.unknown)
			}
			pendingUnknown = true
		}
		word = word[size:]
	}
	if pendingUnknown {
		ids = append(ids, m.unknown)
	}
	return ids
}

func (m *bpe) hasBytes(character string) bool {
	for i := range len(character) {
		if m.byteIDs[character[i]] == noToken {
			return false
		}
	}
	return true
}
