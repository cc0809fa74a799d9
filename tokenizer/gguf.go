package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// GGUFMetadata returns the entries of a GGUF file that give llama.cpp this tokenizer and its chat template. rows is the
// size of the model's embedding, and ends lists tokens that end a generation besides the tokenizer's own.
//
// It refuses a tokenizer that llama.cpp cannot follow. warn hears of rare texts on which the two would differ.
func (t *Tokenizer) GGUFMetadata(rows int, ends []int32, warn func(message string)) (map[string]any, error) {
	if t.model == nil {
		return nil, errors.New("only a byte-pair tokenizer can be written as GGUF")
	}
	if t.model.suffix != "" {
		return nil, errors.New("a tokenizer with an end_of_word_suffix cannot be written as GGUF")
	}
	v := &ggufVocabulary{Tokenizer: t, metadata: map[string]any{}, warn: warn}
	if warn == nil {
		v.warn = func(string) {}
	}
	if err := decodeJSON(t.source.tokenizer, &v.file); err != nil {
		return nil, err
	}
	v.listTokens(rows)
	describe := v.describeSentencePiece
	if t.model.rawBytes {
		describe = v.describeByteLevel
	}
	if err := cmp.Or(describe(), v.describeStart(), v.describeEnds(ends)); err != nil {
		return nil, fmt.Errorf("llama.cpp cannot follow the tokenizer: %w", err)
	}
	v.describeStripping()
	v.describeTemplates()
	return v.metadata, nil
}

type ggufVocabulary struct {
	*Tokenizer
	file     tokenizerFile
	metadata map[string]any
	warn     func(string)

	tokens []string
	kinds  []int32
	added  []*addedToken // by id
}

func (v *ggufVocabulary) set(key string, value any) { v.metadata["tokenizer.ggml."+key] = value }

// The kinds of tokens. llama.cpp cuts control tokens and those that users defined out of a text first, and hides the former.
const (
	normalKind      = 1
	unknownKind     = 2
	controlKind     = 3
	userDefinedKind = 4
	unusedKind      = 5
	byteKind        = 6
)

// shownTokens are special, but llama.cpp must see them in the output to find reasoning and tool calls.
var shownTokens = []string{"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", `<|"|>`}

func (n *trieNode) appendTokens(tokens []*addedToken) []*addedToken {
	if n.token != nil {
		tokens = append(tokens, n.token)
	}
	for _, child := range n.children {
		tokens = child.appendTokens(tokens)
	}
	return tokens
}

// listTokens gives each row of the embedding a spelling of its own.
func (v *ggufVocabulary) listTokens(rows int) {
	v.tokens, v.kinds = make([]string, rows), slices.Repeat([]int32{unusedKind}, rows)
	put := func(id int32, token string, kind int32) {
		if int(id) < rows {
			v.tokens[id], v.kinds[id] = token, kind
		}
	}
	for token, id := range v.model.vocab {
		put(id, token, normalKind)
		if !v.model.rawBytes && fallbackByte(token) != token {
			put(id, token, byteKind)
		}
	}
	v.added = v.normalizedTokens.root.appendTokens(v.rawTokens.root.appendTokens(nil))
	slices.SortFunc(v.added, func(a, b *addedToken) int { return cmp.Compare(a.ID, b.ID) })
	for _, token := range v.added {
		spelling := token.Content
		if token.Normalized { // and so may have been given a space
			spelling = strings.TrimPrefix(spelling, v.normalizedPrefix())
		}
		switch {
		case token.ID == v.model.unknown:
			put(token.ID, spelling, unknownKind)
		case token.Special && !slices.Contains(shownTokens, spelling):
			put(token.ID, spelling, controlKind)
		case v.model.rawBytes || !strings.Contains(spelling, metaspace):
			put(token.ID, spelling, userDefinedKind)
		case v.model.id(spelling) == noToken || token.Normalized: // else it stays a normal token, which merges make
			put(token.ID, strings.ReplaceAll(spelling, metaspace, " "), userDefinedKind)
		}
	}
	// llama.cpp aborts on two tokens of one spelling, which for it ends at a NUL.
	taken := map[string]bool{"": true}
	for id, token := range v.tokens {
		if taken[token] || strings.Contains(token, "\x00") {
			v.tokens[id], v.kinds[id] = fmt.Sprintf("[unused row %d]", id), unusedKind
		}
		taken[token] = true
	}
	v.set("tokens", v.tokens)
	v.set("token_type", v.kinds)
}

func (v *ggufVocabulary) normalizedPrefix() string { return strings.TrimSuffix(v.normalize("a"), "a") }

// chatOpening returns the first id of a conversation, or noToken without a template that works.
func (v *ggufVocabulary) chatOpening() int32 {
	if ids, err := v.EncodeChatPrompt([]Message{{Role: "user", Content: "Hello"}}); err == nil && len(ids) > 0 && v.source.template != "" {
		return ids[0]
	}
	return noToken
}

func (v *ggufVocabulary) setID(name string, id int32) {
	if id != noToken && int(id) < len(v.tokens) {
		v.set(name+"_token_id", uint32(id))
	}
}

func (v *ggufVocabulary) namedID(name string) int32 {
	if spelling := v.source.namedToken(name); spelling != "" {
		return int32(slices.Index(v.tokens, spelling))
	}
	return noToken
}

// describeStart says what comes before a prompt. llama.cpp adds that to conversations too, where only the template may.
func (v *ggufVocabulary) describeStart() error {
	if len(v.before) > 1 || len(v.after) > 0 {
		return errors.New("it puts other tokens around a text than one before it")
	}
	start, adds := v.namedID("bos_token"), len(v.before) == 1
	if adds {
		opening := v.chatOpening()
		start, adds = v.before[0], opening == noToken || opening == v.before[0]
	}
	if start == noToken { // what a document follows, and so what llama.cpp should give an empty prompt
		start = v.end
	}
	v.setID("bos", start)
	v.setID("unknown", v.model.unknown)
	v.setID("padding", v.namedID("pad_token"))
	v.set("add_bos_token", adds)
	v.set("add_eos_token", false)
	return nil
}

// knownEnds are those at which llama.cpp stops by their spelling alone.
var knownEnds = []string{
	"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>",
	"</s>", "<eos>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>",
}

// describeEnds fills the three places that a file has for tokens at which to stop.
func (v *ggufVocabulary) describeEnds(ends []int32) error {
	own := []int32{v.end}
	if turn, ok := v.TurnEndToken(); ok {
		own = append(own, turn)
	}
	var placed []int32
	for i, id := range slices.Concat(own, ends) {
		if id < 0 || int(id) >= len(v.tokens) || slices.Contains(placed, id) {
			continue
		}
		if i < len(own) || placed == nil || !slices.Contains(knownEnds, v.tokens[id]) {
			placed = append(placed, id)
		}
	}
	places := []string{"eos", "eot", "eom"}
	switch {
	case placed == nil:
		return errors.New("it has no end token that the model knows, and llama.cpp would take an ordinary token for one")
	case len(placed) > len(places):
		return fmt.Errorf("a file can name %d end tokens, but the model has the ids %v", len(places), placed)
	}
	for i, id := range placed {
		v.setID(places[i], id)
	}
	return nil
}

// describeStripping deals with tokens that take the spaces beside them. llama.cpp knows them only from Phi-3, by its name.
func (v *ggufVocabulary) describeStripping() {
	unstripped := []string{"<unk>", "<s>", endOfText}
	likePhi3 := !slices.ContainsFunc(append(unstripped, "</s>"), func(token string) bool { return !slices.Contains(v.tokens, token) }) &&
		!slices.ContainsFunc(v.added, func(token *addedToken) bool {
			return token.Special && token.Content != "</s>" && token.StripRight == slices.Contains(unstripped, token.Content)
		})
	if likePhi3 {
		v.metadata["general.name"] = "Phi3"
	}
	for _, token := range v.added {
		if token.StripLeft || token.SingleWord || token.StripRight && !likePhi3 {
			v.warn(fmt.Sprintf("llama.cpp cannot follow the tokenizer's rules for the text beside %q, and may give other ids there", token.Content))
			return
		}
	}
}

func (v *ggufVocabulary) describeTemplates() {
	if v.source.template != "" {
		v.metadata["tokenizer.chat_template"] = v.source.template
	}
	var names []string
	for _, file := range slices.Sorted(maps.Keys(v.source.otherTemplates)) {
		name := strings.TrimSuffix(file, ".jinja")
		v.metadata["tokenizer.chat_template."+name], names = string(v.source.otherTemplates[file]), append(names, name)
	}
	if names != nil {
		v.metadata["tokenizer.chat_templates"] = names
	}
}
