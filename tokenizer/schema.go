package tokenizer

import (
	"encoding/json"
	"fmt"
	"strings"
)

// tokenizerFile is tokenizer.json. Its padding and truncation are settings of a call, so they are not read.
type tokenizerFile struct {
	AddedTokens   []addedToken `json:"added_tokens"`
	Normalizer    *component   `json:"normalizer"`
	PreTokenizer  *component   `json:"pre_tokenizer"`
	PostProcessor *component   `json:"post_processor"`
	Decoder       *component   `json:"decoder"`
	Model         *modelSpec   `json:"model"`
}

type modelSpec struct {
	Type          string          `json:"type"`
	Dropout       float64         `json:"dropout"`
	UnknownToken  *string         `json:"unk_token"`
	SubwordPrefix string          `json:"continuing_subword_prefix"`
	WordSuffix    string          `json:"end_of_word_suffix"`
	FuseUnknown   bool            `json:"fuse_unk"`
	ByteFallback  bool            `json:"byte_fallback"`
	IgnoreMerges  bool            `json:"ignore_merges"`
	LongestWord   *int            `json:"max_input_chars_per_word"`
	UnknownID     *int32          `json:"unk_id"`
	Vocab         json.RawMessage `json:"vocab"` // its shape depends on Type
	Merges        json.RawMessage `json:"merges"`
}

// mergePairs reads both spellings of the merges: "a b" and ["a", "b"].
func (m *modelSpec) mergePairs() ([][]string, error) {
	var pairs [][]string
	if strings.HasPrefix(strings.TrimLeft(string(m.Merges[:min(len(m.Merges), 256)]), "[ \t\r\n"), `"`) {
		var lines []string
		if json.Unmarshal(m.Merges, &lines) == nil {
			for _, line := range lines {
				if !strings.HasPrefix(line, "#version") {
					pairs = append(pairs, strings.Split(line, " "))
				}
			}
			return pairs, nil
		}
	}
	if err := json.Unmarshal(m.Merges, &pairs); err != nil {
		return nil, fmt.Errorf("model.merges: %w", err)
	}
	return pairs, nil
}

// A component is a normalizer, pre-tokenizer, post-processor or decoder. Type says which fields apply.
type component struct {
	Type string `json:"type"`

	Normalizers   []*component `json:"normalizers"`
	PreTokenizers []*component `json:"pretokenizers"`
	Processors    []*component `json:"processors"`
	Decoders      []*component `json:"decoders"`

	Pattern          struct{ String, Regex *string } `json:"pattern"`
	Content          string                          `json:"content"`
	Prepend          string                          `json:"prepend"`
	Behavior         string                          `json:"behavior"`
	Invert           bool                            `json:"invert"`
	AddPrefixSpace   *bool                           `json:"add_prefix_space"`
	UseRegex         *bool                           `json:"use_regex"`
	IndividualDigits bool                            `json:"individual_digits"`
	Replacement      string                          `json:"replacement"`
	PrependScheme    string                          `json:"prepend_scheme"`
	TrimOffsets      *bool                           `json:"trim_offsets"`
	Split            *bool                           `json:"split"`
	Start            int                             `json:"start"`
	Stop             int                             `json:"stop"`

	CleanText       *bool  `json:"clean_text"`
	SpaceIdeographs *bool  `json:"handle_chinese_chars"`
	StripAccents    *bool  `json:"strip_accents"`
	Lowercase       *bool  `json:"lowercase"`
	StripLeft       bool   `json:"strip_left"`
	StripRight      bool   `json:"strip_right"`
	CharsMap        []byte `json:"precompiled_charsmap"`
	Prefix          string `json:"prefix"`
	Cleanup         *bool  `json:"cleanup"`

	Class         [2]any                           `json:"cls"` // a token and its id
	Separator     [2]any                           `json:"sep"`
	Single        []templateItem                   `json:"single"`
	Pair          []templateItem                   `json:"pair"`
	SpecialTokens map[string]struct{ IDs []int32 } `json:"special_tokens"`
}

type templateItem struct {
	SpecialToken, Sequence *struct {
		ID     string `json:"id"`
		TypeID int32  `json:"type_id"`
	}
}

// steps flattens nested sequences. A nil component has no steps.
func (c *component) steps() []*component {
	if c == nil {
		return nil
	}
	if c.Type != "Sequence" {
		return []*component{c}
	}
	var steps []*component
	for _, list := range [][]*component{c.Normalizers, c.PreTokenizers, c.Processors, c.Decoders} {
		for _, child := range list {
			steps = append(steps, child.steps()...)
		}
	}
	return steps
}

// prependScheme reads both spellings of when Metaspace starts a text with a space.
func (c *component) prependScheme() string {
	switch {
	case !trueByDefault(c.AddPrefixSpace):
		return "never"
	case c.PrependScheme == "":
		return "always"
	}
	return c.PrependScheme
}

func trueByDefault(flag *bool) bool { return flag == nil || *flag }

func unsupported(kind, name string) error {
	return fmt.Errorf("the %s %q is not supported", kind, name)
}
