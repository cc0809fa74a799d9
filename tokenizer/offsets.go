package tokenizer

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
	"unsafe"

	"github.com/rivo/uniseg"
)

// An Offset is the part of a text that a token stands for.
type Offset struct {
	// Text is 1 for the first text of a pair or the only one, and 2 for the second. It is 0 for a token that was added around them.
	Text int
	// Start and End count bytes, and cover whole characters. So the tokens that share a character overlap.
	Start, End int
}

// Offsets places each token in the text that it came from, as tagging words or finding an answer needs. It encodes the texts again,
// several times more slowly. An Encoding that a Tokenizer did not make has none.
func (e Encoding) Offsets() (offsets []Offset) {
	for _, item := range e.frame {
		offsets = append(offsets, make([]Offset, len(item.ids))...)
		if item.text != 0 {
			kept := e.kept[item.text-1]
			for _, s := range e.by.locate(e.texts[item.text-1])[kept.start:kept.end] {
				offsets = append(offsets, Offset{item.text, s.start, s.end})
			}
		}
	}
	return offsets
}

// A span is some bytes of a text, or some of its tokens.
type span struct{ start, end int }

// traced is a text that was made from the user's, with the source of each of its bytes.
type traced struct {
	text    string
	sources []span
}

func trace(text string) traced {
	t := traced{text, make([]span, 0, len(text))}
	for at := 0; at < len(text); at = len(t.sources) {
		_, size := utf8.DecodeRuneInString(text[at:])
		t.grow(size, span{at, at + size})
	}
	return t
}

func (t *traced) grow(bytes int, source span) {
	for range bytes {
		t.sources = append(t.sources, source)
	}
}

func (t traced) slice(start, end int) traced { return traced{t.text[start:end], t.sources[start:end]} }

// source is that of some bytes. Where there are none, it is that of the nearest one.
func (t traced) source(start, end int) span {
	last := len(t.sources) - 1
	if last < 0 {
		return span{}
	}
	return span{t.sources[min(start, last)].start, t.sources[min(max(end-1, start), last)].end}
}

// part finds a piece that was sliced from the text, by its address.
func (t traced) part(piece string) traced {
	at := int(uintptr(unsafe.Pointer(unsafe.StringData(piece))) - uintptr(unsafe.Pointer(unsafe.StringData(t.text))))
	return t.slice(at, at+len(piece))
}

// A locator is the part of a workspace that follows where the tokens come from.
type locator struct {
	current traced // what the running pre-tokenizer's pieces are sliced from
	spans   []span // for each id so far
}

// locate is Encode, but gives the source of each token.
func (t *Tokenizer) locate(text string) []span {
	w, l, whole := t.workspace(), &locator{}, trace(text)
	defer t.release(w)
	w.locator = l
	t.rawTokens.split(text, func(start, end int, id int32) {
		if id != noToken {
			l.spans = append(l.spans, span{start, end})
			return
		}
		segment := whole.slice(start, end)
		for _, step := range t.normalizers {
			segment = step.follow(segment)
		}
		t.normalizedTokens.split(segment.text, func(from, to int, id int32) {
			if id != noToken {
				l.spans = append(l.spans, segment.source(from, to))
				return
			}
			l.current = segment
			t.encodeText(w, segment.text[from:to], start == 0 && from == 0)
		})
	})
	for i := 0; t.trimsOffsets && i < len(l.spans); i++ {
		s := &l.spans[i]
		s.start = s.end - len(strings.TrimLeft(text[s.start:s.end], " "))
		s.end = s.start + len(strings.TrimRight(text[s.start:s.end], " "))
	}
	return l.spans
}

// follow applies a normalizer's step, and traces its result.
func (n normalizerStep) follow(in traced) traced {
	out := traced{text: n.apply(in.text)}
	switch {
	case out.text == in.text:
		return in
	case n.Type == "Strip":
		cut := 0
		if n.StripLeft {
			cut = len(in.text) - len(strings.TrimLeftFunc(in.text, unicode.IsSpace))
		}
		return in.slice(cut, cut+len(out.text))
	case n.Type == "Prepend":
		out.grow(len(n.Prepend), in.source(0, 0))
		out.sources = append(out.sources, in.sources...)
	case n.Type == "Replace":
		done := 0
		n.find(in.text, func(start, end int) {
			out.sources, done = append(out.sources, in.sources[done:start]...), end
			out.grow(len(n.Content), in.source(max(start, end-1), end))
		})
		out.sources = append(out.sources, in.sources[done:]...)
	default:
		n.followCharacters(in, &out)
	}
	return out
}

// followCharacters traces a step that changes each character alone, or else each grapheme cluster, as composing an accent does.
func (n normalizerStep) followCharacters(in traced, out *traced) {
	take := func(start, end int) bool {
		made := n.apply(in.text[start:end])
		fits := strings.HasPrefix(out.text[len(out.sources):], made)
		if fits {
			out.grow(len(made), in.source(start, end))
		}
		return fits
	}
	for start, at := 0, 0; at < len(in.text); {
		cluster, _, _, _ := uniseg.FirstGraphemeClusterInString(in.text[at:], -1)
		before, end, fits := len(out.sources), at+len(cluster), start == at
		for at < end && fits {
			_, size := utf8.DecodeRuneInString(in.text[at:])
			fits, at = take(at, at+size), at+size
		}
		if !fits || utf8.RuneCountInString(cluster) > 1 && len(out.sources)-before != len(n.apply(cluster)) {
			out.sources = out.sources[:before]
			fits = take(start, end)
		}
		const longest = 256 // of clusters that change together
		at = end
		if fits {
			start = end
		} else if end-start > longest {
			out.grow(min(len(n.apply(in.text[start:end])), len(out.text)-before), in.source(start, end))
			start = end
		}
	}
	out.grow(len(out.text)-len(out.sources), in.source(len(in.text), 0))
}

// rewritten passes on a piece that a pre-tokenizer has respelled, a character for each character or each byte, and may have given a prefix.
func (w *workspace) rewritten(next sink, old, text string, first, byByte bool) {
	l := w.locator
	if l == nil {
		next(w, text, first)
		return
	}
	outer, in := l.current, l.current.part(old)
	l.current = traced{text: text}
	for rest := text; rest != ""; {
		_, made := utf8.DecodeLastRuneInString(rest)
		_, size := utf8.DecodeLastRuneInString(old)
		if byByte {
			size = min(size, 1)
		}
		l.current.grow(made, in.source(len(old)-size, len(old)))
		old, rest = old[:len(old)-size], rest[:len(rest)-made]
	}
	slices.Reverse(l.current.sources)
	next(w, text, first)
	l.current = outer
}

// spelling is how a model's tokens are written, beyond the text that they stand for.
type spelling struct {
	tokens         []string // by id
	prefix, suffix string   // within a word, and at its end
	rawBytes       bool
	unknown        int32
	fusesUnknown   bool // an unknown token may stand for several characters
}

// locating has the model's sink place the tokens of each word.
func (s *spelling) locating(model sink) sink {
	return func(w *workspace, word string, first bool) {
		before := len(w.ids)
		model(w, word, first)
		if w.locator != nil {
			s.place(w.locator, w.locator.current.part(word), w.ids[before:])
		}
	}
}

// place finds the tokens in their word, in order. A fused unknown one reaches to the next that is known.
func (s *spelling) place(l *locator, word traced, ids []int32) {
	at := 0
	for i, id := range ids {
		start := at
		_, size := utf8.DecodeRuneInString(word.text[at:])
		if s.rawBytes {
			size = min(size, 1)
		}
		switch {
		case id != s.unknown:
			start, at = s.find(word.text, at, ids, i)
		case s.fusesUnknown && i == len(ids)-1:
			at = len(word.text)
		case s.fusesUnknown && ids[i+1] != s.unknown:
			at, _ = s.find(word.text, at+size, ids, i+1)
		default:
			at += size
		}
		l.spans = append(l.spans, word.source(start, at))
	}
}

func (s *spelling) find(word string, from int, ids []int32, i int) (start, end int) {
	text := s.tokens[ids[i]]
	if i > 0 {
		text = strings.TrimPrefix(text, s.prefix)
	}
	if i == len(ids)-1 {
		text = strings.TrimSuffix(text, s.suffix)
	}
	if s.rawBytes {
		text = unspellBytes(text)
	}
	// A character that has no token may have been dropped. Only so much is searched, since a word may be a whole document.
	const farthest = 1 << 12
	isByte := len(text) == len("<0x00>") && strings.HasPrefix(text, "<0x") && !strings.HasPrefix(word[from:], text)
	if gap := strings.Index(word[from:min(len(word), from+len(text)+farthest)], text); gap >= 0 && !isByte {
		return from + gap, from + gap + len(text)
	} else if isByte {
		return from, min(from+1, len(word))
	}
	return from, min(from+len(text), len(word))
}
