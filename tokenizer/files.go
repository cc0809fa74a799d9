package tokenizer

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
)

const (
	tokenizerName = "tokenizer.json"
	configName    = "tokenizer_config.json"
	specialsName  = "special_tokens_map.json"
	templateName  = "chat_template.jinja"
	// otherTemplatesName is the folder of the templates that have names, such as tool_use.jinja.
	otherTemplatesName = "additional_chat_templates"
	toolTemplateName   = "tool_use.jinja"

	// The fields of the config that list special tokens, in transformers 4 and 5. The second may name them instead.
	additionalTokensName = "additional_special_tokens"
	extraTokensName      = "extra_special_tokens"

	howToConvert = "let transformers load and save its tokenizer"

	maxFileSize = 256 << 20
	// idsVersion is part of the fingerprint, by which stored runs know their tokenizer. So it never changes.
	idsVersion = 2
)

// source is a tokenizer's folder, in one form whichever version of transformers wrote it.
type source struct {
	tokenizer []byte
	config    map[string]json.RawMessage
	template  string
	// otherTemplates are by file name. All but toolTemplateName are only passed on.
	otherTemplates map[string][]byte
	// arguments is a JSON object of variables for the template, or empty. It is not saved.
	arguments string
}

// Load reads the tokenizer in a Hugging Face folder: tokenizer.json and, if they are there, tokenizer_config.json,
// special_tokens_map.json and chat_template.jinja. A BERT may have vocab.txt in place of the first.
func Load(dir string) (*Tokenizer, error) {
	src, err := readSource(dir)
	if err != nil {
		return nil, fmt.Errorf("tokenizer in %s: %w", dir, err)
	}
	t, err := build(src)
	if err != nil {
		return nil, fmt.Errorf("tokenizer in %s: %w", dir, err)
	}
	return t, nil
}

func readSource(dir string) (src source, err error) {
	var wordList []byte
	if src.tokenizer, err = readFile(dir, tokenizerName); errors.Is(err, fs.ErrNotExist) {
		missing := err
		if wordList, err = readFile(dir, wordListName); errors.Is(err, fs.ErrNotExist) {
			return src, fmt.Errorf("%w; if the model has only vocab.json or tokenizer.model, %s", missing, howToConvert)
		}
	}
	if err != nil {
		return src, err
	}
	if src.config, err = readOptionalObject(dir, configName); err != nil {
		return src, err
	}
	specials, err := readOptionalObject(dir, specialsName)
	if err != nil {
		return src, err
	}
	// transformers lets the older file win, unless the config is recent enough to list its added tokens.
	_, recent := src.config["added_tokens_decoder"]
	for name, token := range specials {
		if _, named := src.config[name]; !named || !recent {
			src.config[name] = plainToken(token)
		}
	}
	if wordList != nil {
		if err := src.fromWordList(dir, wordList); err != nil {
			return src, err
		}
	}
	err = src.readTemplates(dir)
	// These would make transformers rebuild the pipeline of a saved copy, and not take tokenizer.json as it is.
	for _, name := range []string{"chat_template", "auto_map", "add_bos_token", "add_eos_token", "tokenizer_file"} {
		delete(src.config, name)
	}
	return src, err
}

// plainToken gives a token object of special_tokens_map.json the form that it has in a config.
func plainToken(raw json.RawMessage) json.RawMessage {
	var object map[string]any
	if json.Unmarshal(raw, &object) == nil && object["content"] != nil {
		object["__type"] = "AddedToken"
		return encodeJSON(object)
	}
	var list []json.RawMessage
	if json.Unmarshal(raw, &list) == nil && list != nil {
		for i := range list {
			list[i] = plainToken(list[i])
		}
		return encodeJSON(list)
	}
	return raw
}

// readTemplates prefers files to the config, which holds one template or a list of named ones.
func (s *source) readTemplates(dir string) error {
	s.otherTemplates = map[string][]byte{}
	template, err := readFile(dir, templateName)
	if errors.Is(err, fs.ErrNotExist) {
		return s.readConfiguredTemplates(s.config["chat_template"])
	}
	s.template = strings.ReplaceAll(string(template), "\r\n", "\n") // Python reads the file with universal newlines
	others, _ := os.ReadDir(filepath.Join(dir, otherTemplatesName))
	for _, other := range others {
		if name := other.Name(); err == nil && filepath.Ext(name) == ".jinja" {
			s.otherTemplates[name], err = readFile(dir, filepath.Join(otherTemplatesName, name))
		}
	}
	return err
}

func (s *source) readConfiguredTemplates(raw json.RawMessage) error {
	if raw == nil || json.Unmarshal(raw, &s.template) == nil {
		return nil
	}
	var named []struct{ Name, Template string }
	if err := json.Unmarshal(raw, &named); err != nil {
		return fmt.Errorf("%s: chat_template is neither a string nor a list of named templates", configName)
	}
	for _, entry := range named {
		switch name := entry.Name + ".jinja"; {
		case entry.Name == "default":
			s.template = entry.Template
		case filepath.IsLocal(name) && filepath.Base(name) == name:
			s.otherTemplates[name] = []byte(entry.Template)
		default:
			return fmt.Errorf("%s: a chat template has the name %.40q", configName, entry.Name)
		}
	}
	return nil
}

// plainConfig is the config in one form whichever class and version of transformers wrote it.
func (s *source) plainConfig() map[string]json.RawMessage {
	config := maps.Clone(s.config)
	// The classes of single families build their own pipeline. This one follows tokenizer.json.
	config["tokenizer_class"] = encodeJSON("PreTrainedTokenizerFast")
	if config["model_input_names"] == nil {
		config["model_input_names"] = encodeJSON([]string{"input_ids", "attention_mask"})
	}
	if s.template != "" {
		config["chat_template"] = encodeJSON(s.template) // for releases that predate the template's own file
	}
	return config
}

func (s *source) hash() string {
	sum := sha256.New()
	fmt.Fprintf(sum, "%d %d\n", idsVersion, len(s.tokenizer))
	sum.Write(s.tokenizer)
	sum.Write(encodeJSON(s.plainConfig()))
	sum.Write([]byte(s.arguments))
	digest := sum.Sum(nil)
	if template := s.otherTemplates[toolTemplateName]; template != nil { // at the end, since stored runs know the rest
		digest = binary.BigEndian.AppendUint32(digest, crc32.ChecksumIEEE(template))
	}
	return hex.EncodeToString(digest)
}

func readFile(dir, name string) ([]byte, error) {
	file, err := os.Open(filepath.Join(dir, name))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(content) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d MiB", name, maxFileSize>>20)
	}
	return bytes.TrimPrefix(content, []byte("\uFEFF")), err
}

func readOptionalObject(dir, name string) (map[string]json.RawMessage, error) {
	var object map[string]json.RawMessage
	content, err := readFile(dir, name)
	if err == nil {
		err = decodeJSON(content, &object)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if object == nil {
		object = map[string]json.RawMessage{}
	}
	return object, nil
}

func decodeJSON(content []byte, into any) error {
	err := json.Unmarshal(content, into)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		if bytes.HasPrefix(content, []byte("version https://git-lfs")) {
			return errors.New("this is a Git LFS pointer, not the file; run `git lfs pull`")
		}
		return fmt.Errorf("line %d: %w", 1+bytes.Count(content[:syntax.Offset], []byte("\n")), err)
	}
	return err
}

// encodeJSON is for values that came from JSON or from constants, which always encode.
func encodeJSON(value any) json.RawMessage {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(value); err != nil {
		panic(err)
	}
	return out.Bytes()
}
