package models

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/format/safetensors"
)

// A wrapper is a multimodal model. Only its text model is built. The rest passes from its folder to an export as it is.
type wrapper struct {
	architecture string
	text         Family   // of its text_config,
	others       []Family // unless that names one of these
	tied         bool     // the default of its own tie_word_embeddings
	passedOver   string   // a field of text_config that has no effect within it
	absent       string   // the text_config that a missing one means, if that is not the family's defaults
	// placeholders are the fields, with their defaults, of the tokens that stand for an image or a sound, and that it reads
	// as padding where there is none.
	placeholders map[string]int
}

// wrapping is what a config.json has around a text_config.
type wrapping struct {
	wrapper
	fields map[string]json.RawMessage // never changed
	// tyingUnclear says that the two levels disagree on tie_word_embeddings, as in published files they do.
	tyingUnclear bool
	asPadding    []int32 // the ids of the placeholders
}

const (
	textConfigName = "text_config"
	tiedName       = "tie_word_embeddings"
	// textModule is the text model's place among the modules of every wrapper.
	textModule = "model.language_model."
)

// processorNames are the files with which transformers prepares images and sound.
var processorNames = []string{"preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json", "chat_template.json"}

// unwrap returns the fields of the text model, which are those given unless they are a wrapper's.
func (c *Config) unwrap(outer *fields) *fields {
	w, ok := wrappers[peek(outer, "model_type", "")]
	if !ok {
		return outer
	}
	absent := !outer.has(textConfigName)
	f := outer.object(textConfigName)
	if absent {
		f.addDefaults(w.absent)
	}
	if name := Family(peek(f, "model_type", "")); name == "" {
		f.left["model_type"], _ = json.Marshal(w.text) // which cannot fail
	} else if name != w.text && !slices.Contains(w.others, name) {
		f.refuse("model_type")
	}
	if slices.ContainsFunc(take(outer, "architectures", []string(nil)), func(name string) bool {
		return name != w.architecture && !strings.HasSuffix(name, "Model") && !strings.HasSuffix(name, "ForCausalLM")
	}) {
		outer.fail("architectures", "has another model than %s, which is not implemented", w.architecture)
	}
	if !outer.isOff("auto_map") {
		outer.refuse("auto_map")
	}
	f.passOver(w.passedOver)
	c.wrapping = &wrapping{wrapper: w, fields: outer.left}
	return f
}

// takeWrapping adds what the outer fields say of the text model, which has been read.
func (c *Config) takeWrapping(outer *fields) {
	c.takeQuantization(outer)
	c.storedAs = take(outer, "dtype", take(outer, "torch_dtype", c.storedAs))
	for _, id := range outer.ids("eos_token_id") {
		if !slices.Contains(c.EndTokens, id) {
			c.EndTokens = append(c.EndTokens, id)
		}
	}
	c.wrapping.tyingUnclear = peek(outer, tiedName, c.wrapping.tied) != c.Tied
	c.Tied = take(outer, tiedName, c.Tied)
	for _, name := range slices.Sorted(maps.Keys(c.wrapping.placeholders)) {
		if id := peek(outer, name, c.wrapping.placeholders[name]); c.padding != nil && id >= 0 && id < mostEntries {
			c.wrapping.asPadding = append(c.wrapping.asPadding, int32(id))
		}
	}
	delete(outer.left, "transformers_version")
	delete(outer.left, "_name_or_path")
}

// around returns the whole config.json.
func (w *wrapping) around(text object) object {
	o := object{"architectures": []string{w.architecture}, textConfigName: text}
	for name, value := range w.fields {
		o[name] = value
	}
	for _, name := range []string{"dtype", "torch_dtype", tiedName} {
		o[name] = text[name]
	}
	delete(text, "architectures")
	return o
}

// A filePlace is where a file has the text model: what it writes for the family's base, and before the output layer's name.
type filePlace struct{ usual, base, head string }

func (l fileLayout) tokensName() string { return l.base + l.tokens + ".weight" }

// find tries the places of transformers 5 and 4, and of bare models.
func (l fileLayout) find(reader *safetensors.Reader) filePlace {
	for _, p := range []filePlace{
		{l.base, l.base, ""}, {l.base, textModule, ""}, {l.base, "language_model.model.", "language_model."},
		{l.base, "language_model.", ""}, {l.base, "", ""},
	} {
		blocks := p.base + l.blocks + "."
		if slices.ContainsFunc(reader.Tensors(), func(t *safetensors.Tensor) bool { return strings.HasPrefix(t.Name, blocks) }) {
			return p
		}
	}
	return filePlace{l.base, l.base, ""}
}

// of returns the name that the file has for one of the text model's.
func (p filePlace) of(name string) string {
	if rest, ok := strings.CutPrefix(name, p.usual); ok {
		return p.base + rest
	}
	return p.head + name
}

// baggage is what an export passes on from the folder that was loaded.
type baggage struct {
	// tensors keep their files open, so they can be read even after an export has replaced those.
	tensors []*safetensors.Tensor
	// The rest is only for a multimodal model.
	wrapping *wrapping
	place    filePlace
	files    map[string][]byte
}

func (b *baggage) readProcessors(dir string) error {
	b.files = map[string][]byte{}
	for _, name := range processorNames {
		text, err := readSmallFile(filepath.Join(dir, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return err
		}
		b.files[name] = text
	}
	return nil
}

// isWrapped reports whether transformers loads the model, and its export, as a multimodal one.
func (m *Model) isWrapped() bool { return m.config.wrapping != nil && m.origin != "" }

// withoutPlaceholders returns the ids that the text model gets from the one around it.
func (m *Model) withoutPlaceholders(ids *sherd.Tensor) *sherd.Tensor {
	if m.isWrapped() {
		for _, id := range m.config.wrapping.asPadding {
			ids = sherd.Where(ids.Equal(sherd.Scalar(m.session, id)), sherd.Scalar(m.session, *m.config.padding), ids)
		}
	}
	return ids
}

// moduleName is what transformers, and so peft, calls a part of the text model once it has loaded the model's folder.
func (m *Model) moduleName(name string) string {
	if !m.isWrapped() {
		return name
	}
	return filePlace{m.config.family().files.base, textModule, ""}.of(name)
}

func wrapperNames() string { return strings.Join(slices.Sorted(maps.Keys(wrappers)), ", ") }
