package tokenizer

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"
)

const maxAddedTokenLength = 1 << 10

// build assembles a tokenizer from the contents of its files.
func build(src source) (*Tokenizer, error) {
	var file tokenizerFile
	if err := decodeJSON(src.tokenizer, &file); err != nil {
		return nil, fmt.Errorf("%s: %w", tokenizerName, err)
	}
	configured, err := src.configuredTokens()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", configName, err)
	}
	t := &Tokenizer{source: src, end: noToken}
	if err := t.assemble(&file, configured); err != nil {
		return nil, fmt.Errorf("%s: %w", tokenizerName, err)
	}
	t.chat = sync.OnceValues(func() (*chatTemplate, error) { return newChatTemplate(t, t.source.template, nil) })
	t.fingerprint = sync.OnceValue(t.source.hash)
	return t, nil
}

func (t *Tokenizer) assemble(file *tokenizerFile, configured []addedToken) error {
	steps := file.PreTokenizer.steps()
	spelled := &spelling{rawBytes: endsInByteLevel(steps)}
	encodeWord, size, err := t.readModel(file.Model, spelled)
	if err != nil {
		return err
	}
	if t.normalizers, err = newNormalizers(file.Normalizer.steps()); err != nil {
		return err
	}
	if t.encodeText, err = newPreTokenizer(steps, spelled.locating(encodeWord)); err != nil {
		return err
	}
	tokens, err := t.addTokens(slices.Concat(file.AddedTokens, configured), size)
	if err != nil {
		return err
	}
	spelled.tokens = tokens
	if t.decoding, err = newDecoding(file.Decoder.steps(), tokens); err != nil {
		return err
	}
	processors := file.PostProcessor.steps()
	if err := t.readPostProcessor(processors); err != nil {
		return err
	}
	// The config of any other tokenizer stays as it is, since stored runs know its fingerprint.
	if t.model == nil || slices.ContainsFunc(processors, func(step *component) bool { return step.Class[0] != nil }) {
		t.nameEncoderTokens()
	}
	return nil
}

// addTokens numbers the added tokens as the tokenizers library does, which goes by their order and not by the ids in
// the file, from the model's size on. It returns the spelling of every id.
func (t *Tokenizer) addTokens(added []addedToken, size int) ([]string, error) {
	t.rawTokens, t.normalizedTokens, t.special = &addedTokens{}, &addedTokens{}, map[int32]bool{}
	t.normalizedSpellings = &addedTokens{}
	tokens := make([]string, 0, size+len(added))
	spell := func(id int32, token string) {
		if missing := int(id) + 1 - len(tokens); missing > 0 {
			tokens = append(tokens, make([]string, missing)...)
		}
		tokens[id] = token
	}
	for token, id := range t.vocab {
		if int(id) < len(tokens) && tokens[id] != "" {
			return nil, fmt.Errorf("model.vocab: two tokens have the id %d", id)
		}
		spell(id, token)
	}
	next := int32(size)
	ids := map[string]int32{}
	for _, token := range added {
		if _, seen := ids[token.Content]; seen || token.Content == "" {
			continue
		}
		if len(token.Content) > maxAddedTokenLength {
			return nil, fmt.Errorf("the added token %.40q is longer than %d bytes", token.Content, maxAddedTokenLength)
		}
		token.ID = t.vocab.id(token.Content)
		if token.ID == noToken {
			token.ID = next
		}
		next = max(next, token.ID+1)
		ids[token.Content], t.special[token.ID] = token.ID, token.Special
		t.added = append(t.added, token)
		if token.Normalized {
			t.normalizedSpellings.add(token.Content, &token)
			token.Content = t.normalize(token.Content)
			t.normalizedTokens.add(token.Content, &token)
		} else {
			t.rawTokens.add(token.Content, &token)
		}
		spell(token.ID, token.Content)
	}
	t.source.nameEndToken(ids)
	if id, ok := ids[t.source.namedToken("eos_token")]; ok {
		t.end = id
	}
	return tokens, nil
}

// configuredTokens returns the added tokens that transformers takes from the config, if tokenizer.json lacks them.
func (s *source) configuredTokens() ([]addedToken, error) {
	if string(s.config["split_special_tokens"]) == "true" {
		return nil, unsupported("option", "split_special_tokens")
	}
	var tokens []addedToken
	if raw := s.config["added_tokens_decoder"]; raw != nil {
		var byID map[int]addedToken
		if err := json.Unmarshal(raw, &byID); err != nil {
			return nil, fmt.Errorf("added_tokens_decoder: %w", err)
		}
		for _, id := range slices.Sorted(maps.Keys(byID)) {
			tokens = append(tokens, byID[id])
		}
	}
	for _, name := range tokenNames() {
		tokens = append(tokens, specialToken(s.config[name]))
	}
	for _, name := range []string{additionalTokensName, extraTokensName} {
		var list []json.RawMessage
		var named map[string]json.RawMessage
		if json.Unmarshal(s.config[name], &list) != nil && json.Unmarshal(s.config[name], &named) == nil {
			for _, key := range slices.Sorted(maps.Keys(named)) {
				list = append(list, named[key])
			}
		}
		for _, raw := range list {
			tokens = append(tokens, specialToken(raw))
		}
	}
	return tokens, nil
}

// tokenNames lists the special tokens that a config can name, in the order in which transformers adds them.
func tokenNames() []string {
	return []string{"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}
}

// specialToken reads a token that is written as a string or as an object. Anything else gives an empty token.
func specialToken(raw json.RawMessage) addedToken {
	var token addedToken
	if json.Unmarshal(raw, &token.Content) != nil && json.Unmarshal(raw, &token) != nil {
		return addedToken{}
	}
	token.Special = true
	return token
}

func (s *source) namedToken(name string) string { return specialToken(s.config[name]).Content }

// nameEndToken fills in an end token that the config leaves to the defaults of a Python class, as GPT-2's does.
func (s *source) nameEndToken(added map[string]int32) {
	if _, named := s.config["eos_token"]; named {
		return
	}
	for _, pair := range [][2]string{{"<|begin_of_text|>", "<|end_of_text|>"}, {endOfText, endOfText}, {"<s>", "</s>"}} {
		if _, ok := added[pair[1]]; !ok {
			continue
		}
		s.config["eos_token"] = encodeJSON(pair[1])
		if _, ok := added[pair[0]]; ok && s.config["bos_token"] == nil {
			s.config["bos_token"] = encodeJSON(pair[0])
		}
		return
	}
}
