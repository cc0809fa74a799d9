package tokenizer

import (
	"strings"
	"unicode"
)

// A normalizerStep is a component with its function. A Replace also has its pattern's finder.
type normalizerStep struct {
	*component
	apply func(string) string
	find  finder
}

func newNormalizers(components []*component) (steps []normalizerStep, err error) {
	for _, c := range components {
		step := normalizerStep{component: c}
		if c.Type != "Replace" {
			step.apply, err = normalizerFunc(c)
		} else {
			step.find, err = newFinder(c)
			step.apply = replacing(step.find, c.Content)
		}
		if err != nil {
			return nil, err
		}
		steps = append(steps, step)
	}
	return steps, nil
}

func (t *Tokenizer) normalize(text string) string {
	for _, step := range t.normalizers {
		text = step.apply(text)
	}
	return text
}

func normalizerFunc(step *component) (func(string) string, error) {
	switch step.Type {
	case "NFC":
		return nfc, nil
	case "NFD":
		return canonical.decomposed, nil
	case "NFKD":
		return compatible.decomposed, nil
	case "NFKC":
		return func(text string) string { return nfc(compatible.decomposed(text)) }, nil
	case "Lowercase":
		return lowercase, nil
	case "StripAccents":
		return without(namedSet("combining")), nil
	case "BertNormalizer":
		return bertNormalizer(step), nil
	case "Precompiled":
		m, err := newCharsMap(step.CharsMap)
		if err != nil {
			return nil, err
		}
		return m.normalize, nil
	case "Strip":
		return func(text string) string {
			if step.StripLeft {
				text = strings.TrimLeftFunc(text, unicode.IsSpace)
			}
			if step.StripRight {
				text = strings.TrimRightFunc(text, unicode.IsSpace)
			}
			return text
		}, nil
	case "Prepend":
		return func(text string) string {
			if text == "" {
				return ""
			}
			return step.Prepend + text
		}, nil
	}
	return nil, unsupported("normalizer", step.Type)
}

func replacing(find finder, content string) func(string) string {
	return func(text string) string {
		var replaced strings.Builder
		replaced.Grow(len(text))
		done := 0
		find(text, func(start, end int) {
			replaced.WriteString(text[done:start])
			replaced.WriteString(content)
			done = end
		})
		replaced.WriteString(text[done:])
		return replaced.String()
	}
}
