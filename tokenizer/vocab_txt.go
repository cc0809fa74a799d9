package tokenizer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

const wordListName = "vocab.txt"

// fromWordList writes the tokenizer.json that transformers makes for an older BERT, which has only a token on each line.
func (s *source) fromWordList(dir string, list []byte) error {
	var class, family string
	model, err := readOptionalObject(dir, "config.json")
	if err != nil {
		return err
	}
	_ = json.Unmarshal(model["model_type"], &family) // any of them may be absent
	_ = json.Unmarshal(model["tokenizer_class"], &class)
	_ = json.Unmarshal(s.config["tokenizer_class"], &class)
	kind := cmp.Or(strings.TrimSuffix(strings.TrimSuffix(strings.ToLower(class), "fast"), "tokenizer"), family, "bert")
	if !slices.Contains([]string{"bert", "distilbert", "electra", "mobilebert", "convbert", "squeezebert"}, kind) || string(s.config["do_basic_tokenize"]) == "false" {
		return fmt.Errorf("%s is read only for BERT's own way to split words, but this is a tokenizer of %.40q; %s", wordListName, kind, howToConvert)
	}
	vocab := vocabulary{}
	for id, line := range strings.Split(strings.TrimSuffix(string(list), "\n"), "\n") {
		vocab[strings.TrimSuffix(line, "\r")] = int32(id)
	}
	var added []addedToken
	special := map[string][2]any{}
	for _, name := range []string{"pad", "unk", "cls", "sep", "mask"} {
		token := cmp.Or(s.namedToken(name+"_token"), "["+strings.ToUpper(name)+"]")
		if vocab.id(token) == noToken {
			return fmt.Errorf("%s lacks the token %.40q", wordListName, token)
		}
		added, special[name] = append(added, addedToken{ID: vocab[token], Content: token, Special: true}), [2]any{token, vocab[token]}
	}
	if s.config["added_tokens_decoder"] == nil {
		more, err := readOptionalObject(dir, "added_tokens.json")
		if err != nil {
			return err
		}
		byID := func(a, b string) int { return cmp.Or(len(more[a])-len(more[b]), slices.Compare(more[a], more[b])) }
		for _, token := range slices.SortedFunc(maps.Keys(more), byID) {
			isSpecial := strings.Contains(string(s.config[additionalTokensName]), strings.TrimSpace(string(encodeJSON(token))))
			added = append(added, addedToken{ID: int32(len(vocab) + len(added) - len(special)), Content: token, Normalized: !isSpecial, Special: isSpecial})
		}
	}
	isOn := func(name string) bool { return string(s.config[name]) != "false" }
	type object = map[string]any
	s.tokenizer = encodeJSON(object{
		"version": "1.0", "added_tokens": added,
		"normalizer": object{
			"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": isOn("tokenize_chinese_chars"),
			"strip_accents": s.config["strip_accents"], "lowercase": isOn("do_lower_case"),
		},
		"pre_tokenizer":  object{"type": "BertPreTokenizer"},
		"post_processor": object{"type": "BertProcessing", "cls": special["cls"], "sep": special["sep"]},
		"decoder":        object{"type": "WordPiece", "prefix": "##", "cleanup": true},
		"model": object{
			"type": "WordPiece", "unk_token": special["unk"][0], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": vocab,
		},
	})
	return nil
}
