package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

// A sink takes one non-empty piece of text. first says that the piece starts the whole input.
// Pre-tokenizers are sinks that feed the next one, so no list of pieces is ever built.
type sink func(w *workspace, text string, first bool)

// A finder reports the matches of a pattern, in order.
type finder func(text string, found func(start, end int))

func endsInByteLevel(steps []*component) bool {
	return len(steps) > 0 && steps[len(steps)-1].Type == "ByteLevel"
}

func newPreTokenizer(steps []*component, next sink) (sink, error) {
	for i, step := range slices.Backward(steps) {
		var err error
		switch step.Type {
		case "ByteLevel":
			next = byteLevelStep(step, i == len(steps)-1, next)
		case "Metaspace":
			next, err = metaspaceStep(step, next)
		case "Split":
			next, err = patternStep(step, next)
		case "BertPreTokenizer", "Whitespace", "WhitespaceSplit":
			next, err = wordStep(step, next)
		case "Punctuation":
			next, err = splitStep(findEach(namedSet("punctuation").has), cmp.Or(step.Behavior, "Isolated"), false, next)
		case "Digits":
			behavior := "Contiguous"
			if step.IndividualDigits {
				behavior = "Isolated"
			}
			next, err = splitStep(findDigits, behavior, false, next)
		default:
			err = unsupported("pre-tokenizer", step.Type)
		}
		if err != nil {
			return nil, err
		}
	}
	return next, nil
}

// byteLevelStep leaves the spelling of bytes to the model when it is the last step, which saves a copy of each word.
func byteLevelStep(step *component, last bool, next sink) sink {
	words := next
	if !last {
		words = func(w *workspace, text string, first bool) { w.rewritten(next, text, spellBytes(text), first, true) }
	}
	if trueByDefault(step.UseRegex) {
		words = scanStep(scanGPT2, words)
	}
	if !trueByDefault(step.AddPrefixSpace) {
		return words
	}
	return func(w *workspace, text string, first bool) {
		if text[0] != ' ' {
			w.rewritten(words, text, " "+text, first, false)
		} else {
			words(w, text, first)
		}
	}
}

func metaspaceStep(step *component, next sink) (sink, error) {
	scheme, mark := step.prependScheme(), step.Replacement
	if !slices.Contains([]string{"always", "first", "never"}, scheme) {
		return nil, unsupported("Metaspace prepend_scheme", scheme)
	}
	if utf8.RuneCountInString(mark) != 1 {
		return nil, fmt.Errorf("the Metaspace replacement %q is not one character", mark)
	}
	if trueByDefault(step.Split) {
		var err error
		if next, err = splitStep(findString(mark), "MergedWithNext", false, next); err != nil {
			return nil, err
		}
	}
	return func(w *workspace, old string, first bool) {
		text := strings.ReplaceAll(old, " ", mark)
		if (scheme == "always" || scheme == "first" && first) && !strings.HasPrefix(text, mark) {
			text = mark + text
		}
		w.rewritten(next, old, text, first, false)
	}, nil
}

func scanStep(scan scanner, next sink) sink {
	return func(w *workspace, text string, first bool) {
		for text != "" {
			n := scan(text)
			next(w, text[:n], first)
			text, first = text[n:], false
		}
	}
}

func patternStep(step *component, next sink) (sink, error) {
	if regex := step.Pattern.Regex; regex != nil && (step.Behavior == "Isolated" || step.Behavior == "Removed" && step.Invert) {
		if scan := knownScanner(*regex); scan != nil {
			return scanStep(scan, next), nil
		}
	}
	find, err := newFinder(step)
	if err != nil {
		return nil, err
	}
	return splitStep(find, step.Behavior, step.Invert, next)
}

// splitStep cuts text into matches and the gaps between them. behavior says which neighbours join again.
func splitStep(find finder, behavior string, invert bool, next sink) (sink, error) {
	var joins func(previous, current bool) bool
	switch behavior {
	case "Isolated", "Removed":
		joins = func(_, _ bool) bool { return false }
	case "Contiguous":
		joins = func(previous, current bool) bool { return previous == current }
	case "MergedWithPrevious":
		joins = func(previous, current bool) bool { return !previous && current }
	case "MergedWithNext":
		joins = func(previous, current bool) bool { return previous && !current }
	default:
		return nil, unsupported("Split behavior", behavior)
	}
	remove := behavior == "Removed"
	return func(w *workspace, text string, first bool) {
		start, end, matched := 0, 0, false
		flush := func() {
			if end > start && (!remove || !matched) {
				next(w, text[start:end], first && start == 0)
			}
			start = end
		}
		extend := func(to int, match bool) {
			if !joins(matched, match) {
				flush()
			}
			end, matched = to, match
		}
		find(text, func(from, to int) {
			if from > end {
				extend(from, invert)
			}
			extend(to, !invert)
		})
		if end < len(text) {
			extend(len(text), invert)
		}
		flush()
	}, nil
}

func newFinder(step *component) (finder, error) {
	if literal := step.Pattern.String; literal != nil {
		return findString(*literal), nil
	}
	if step.Pattern.Regex == nil {
		return nil, errors.New(step.Type + " has no pattern")
	}
	if find := knownFinder(*step.Pattern.Regex); find != nil {
		return find, nil
	}
	re, err := compilePattern(*step.Pattern.Regex)
	if err != nil {
		return nil, fmt.Errorf("the %s pattern is not supported: %w", step.Type, err)
	}
	return func(text string, found func(start, end int)) {
		// Matching fails only at a limit of time or of stack, and neither is set.
		matches, _ := re.FindAllStringIndex(text, -1)
		for _, match := range matches {
			found(match[0], match[1])
		}
	}, nil
}

func findString(literal string) finder {
	return func(text string, found func(start, end int)) {
		for at := 0; literal != ""; at += len(literal) {
			gap := strings.Index(text[at:], literal)
			if gap < 0 {
				return
			}
			at += gap
			found(at, at+len(literal))
		}
	}
}

func findDigits(text string, found func(start, end int)) {
	for at, r := range text {
		if '0' <= r && r <= '9' || r >= utf8.RuneSelf && digits.has(r) {
			found(at, at+utf8.RuneLen(r))
		}
	}
}
