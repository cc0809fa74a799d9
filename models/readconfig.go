package models

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const (
	configName     = "config.json"
	generationName = "generation_config.json"
)

// ReadConfig reads a config.json as transformers 4 or 5 writes it. It refuses a feature that is not implemented, by name.
func ReadConfig(path string) (Config, error) { return readConfig(path, nil) }

func readConfig(path string, warn func(string)) (Config, error) {
	outer, err := readFields(path)
	if err != nil {
		return Config{}, err
	}
	var c Config
	f := c.unwrap(outer)
	c.Family = familyOf(peek(f, "model_type", ""))
	switch read := c.family().read; {
	case c.Family == "":
		f.fail("model_type", "is missing")
	case read == nil:
		f.fail("model_type", "is %s, which is not implemented; there are %s, and the text models of %s",
			f.quote("model_type"), familyNames(), wrapperNames())
	default:
		f.addDefaults(c.family().defaults)
		c.takeOwn(f)
		read(&c, f)
		c.takeInert(f)
	}
	c.takeShared(f)
	if c.wrapping != nil {
		c.takeWrapping(outer)
	}
	unknown := append(refuseFeatures(f), f.ignored...)
	if err := cmp.Or(f.err(), c.check()); err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	if len(unknown) > 0 && warn != nil {
		warn(fmt.Sprintf("%s: these fields have no effect: %q", path, unknown))
	}
	c.carried = f.left
	return c, nil
}

// defaultTokens fills in token ids. Its fallbacks, like all here, are those of transformers, which leaves out fields that have them.
func defaultTokens(f *fields, start, end string) {
	for name, id := range map[string]string{"bos_token_id": start, "eos_token_id": end} {
		if f.left[name] == nil {
			f.left[name] = json.RawMessage(id)
		}
	}
}

func takeActivation(f *fields, field, fallback string) string {
	name := peek(f, field, fallback)
	switch name {
	case "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate":
		name = "gelu_new"
	case "gelu_python":
		name = "gelu"
	case "swish":
		name = "silu"
	}
	if activations[name] == nil {
		f.refuse(field)
	}
	delete(f.left, field)
	return name
}

func (c *Config) takeShared(f *fields) {
	c.InitDeviation, c.EndTokens = take(f, "initializer_range", 0.02), f.ids("eos_token_id")
	for _, name := range take(f, "architectures", []string(nil)) {
		if strings.HasSuffix(name, classifierSuffix) && c.wrapping == nil && c.Classifier == nil {
			c.Classifier = takeClassifier(f)
			continue
		}
		// A bare model, such as LlamaModel, lacks only the output layer, which may be tied.
		if !strings.HasSuffix(name, "ForCausalLM") && !strings.HasSuffix(name, "Model") || strings.Contains(name, "DoubleHeads") {
			f.fail("architectures", "has %q, but only causal language models and their classifiers are implemented", name)
		}
	}
	if !take(f, "is_causal", true) {
		f.fail("is_causal", "is false, which is not implemented")
	}
	c.takeQuantization(f)
	c.storedAs = take(f, "dtype", take(f, "torch_dtype", ""))
	for _, name := range []string{"model_type", "transformers_version", "_name_or_path"} {
		delete(f.left, name)
	}
}

var (
	// inertFields change nothing that a model computes.
	inertFields = regexp.MustCompile(`^_|^summary_|^output_|^unsloth_|_token_ids?$|^(n_ctx|n_special|predict_special_tokens|` +
		`use_cache|pretraining_tp|id2label|label2id|task_specific_params|gradient_checkpointing|is_llama_config|is_decoder|` +
		`return_dict|reorder_and_upcast_attn|attn_implementation|use_flash_attention(_2)?|use_flash_attn|transformers\.js_config|` +
		`do_sample|temperature|top_[kp]|typical_p|(max|min)_length|num_(beams|beam_groups|return_sequences)|\w+_penalty)$`)
	// featureFields, by their names, do. Variants of these families invent such fields, so no list of them is whole.
	featureFields = regexp.MustCompile(`rope|rotary|alibi|position|attn|attention|window|layer|head|norm|bias|mlp|expert|moe|` +
		`softcap|scal(e|ing)|multiplier|residual|qk|drop|quantiz|compress|encoder|^(auto_map|transformers_weights)$`)
)

// refuseFeatures goes through the fields that nothing took, and returns the names of those that it cannot judge.
func refuseFeatures(f *fields) (unknown []string) {
	for _, name := range f.names() {
		switch {
		case f.isOff(name) || slices.Contains(f.passed, name) || inertFields.MatchString(name):
		case featureFields.MatchString(name):
			f.refuse(name)
		default:
			unknown = append(unknown, name)
		}
	}
	return unknown
}

// addGeneration reads a generation_config.json, whose end tokens often include one that ends a turn of a chat.
func (c *Config) addGeneration(path string) error {
	f, err := readFields(path)
	if err != nil {
		return err
	}
	for _, id := range f.ids("eos_token_id") {
		if !slices.Contains(c.EndTokens, id) {
			c.EndTokens = append(c.EndTokens, id)
		}
	}
	if err := f.err(); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	c.generation = f.left
	return nil
}
