package models

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// A family's own settings are those that Config has no field for. The family declares them as a struct with json tags.
// A float, or a pointer to one, may also have the tag want:"positive".
// Users cannot change them, so an export writes them back as they were read.

// inRotary before a tag's name says that the field lies in rope_parameters or rope_scaling.
const inRotary = "rope."

// own returns the settings of a family whose struct is T.
func own[T any](c Config) T { return c.own.(T) }

func orZero[T any](setting *T) T { return *cmp.Or(setting, new(T)) }

// addDefaults fills in the fields of a JSON object that are absent. An object also replaces a null.
func (f *fields) addDefaults(text string) {
	var defaults map[string]json.RawMessage
	if text != "" && json.Unmarshal([]byte(text), &defaults) != nil {
		f.fail("the family's defaults", "are not a JSON object")
	}
	for name, value := range defaults {
		if f.left[name] == nil || f.isNull(name) && value[0] == '{' {
			f.left[name] = value
		}
	}
}

// takeOwn leaves a setting zero if it is null, or absent and without a default.
func (c *Config) takeOwn(top *fields) {
	if c.family().own == nil {
		return
	}
	settings := reflect.New(reflect.TypeOf(c.family().own)).Elem()
	rotary := rotaryFields(&fields{left: maps.Clone(top.left), prefix: top.prefix, errs: top.errs})
	c.kept = map[string]json.RawMessage{}
	for _, field := range reflect.VisibleFields(settings.Type()) {
		tag, f := field.Tag.Get("json"), top
		name, nested := strings.CutPrefix(tag, inRotary)
		if nested {
			f = rotary
		}
		if tag != "" && f.left[name] != nil {
			value := settings.FieldByIndex(field.Index)
			f.decode(name, value.Addr().Interface())
			if number := reflect.Indirect(value); field.Tag.Get("want") == "positive" && number.IsValid() && !positive(number.Float()) {
				f.fail(name, "is %s, but must be above zero", f.quote(name))
			}
			c.kept[tag] = f.left[name]
			delete(f.left, name)
		}
	}
	c.own = settings.Interface()
}

// takeInert keeps the fields that change nothing, whatever their names suggest, and drops a pointer to the code from which
// the family was loaded before transformers had it: an export has no such code.
func (c *Config) takeInert(f *fields) {
	family := c.family()
	for name := range strings.FieldsSeq(family.inert) {
		if f.left[name] != nil {
			f.passed = append(f.passed, name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(family.fixed)) {
		isGiven := func(text string) bool {
			var value any
			return json.Unmarshal([]byte(text), &value) == nil && reflect.DeepEqual(value, peek[any](f, name, value))
		}
		if !slices.ContainsFunc(family.fixed[name], isGiven) {
			f.refuse(name)
		}
		f.passed = append(f.passed, name)
	}
	var classes map[string]string
	if !family.hadRemoteCode || json.Unmarshal(f.left["auto_map"], &classes) != nil {
		return
	}
	delete(classes, "AutoTokenizer") // tokenizer.json is read as it is
	stem := "." + strings.TrimSuffix(family.architecture, "ForCausalLM")
	if !slices.ContainsFunc(slices.Collect(maps.Values(classes)), func(class string) bool { return !strings.Contains(class, stem) }) {
		delete(f.left, "auto_map")
	}
}

// keptJSON gives back the settings at the top of the file, or with the prefix inRotary those that are nested.
func (c Config) keptJSON(prefix string) object {
	o := object{}
	for tag, value := range c.kept {
		if name, ok := strings.CutPrefix(tag, prefix); ok && !strings.HasPrefix(name, inRotary) {
			o[name] = value
		}
	}
	return o
}

func (c Config) checkOwn() error {
	if reflect.TypeOf(c.own) != reflect.TypeOf(c.family().own) || c.kinds == nil && c.family().kinds != nil {
		return fmt.Errorf("the family %s has settings of its own; start from one of its config.json files", c.Family)
	}
	if c.kinds != nil && len(c.kinds) != c.Layers {
		return fmt.Errorf("config.json has the kinds of %d layers, not of %d", len(c.kinds), c.Layers)
	}
	return nil
}

// FamilySettings lists as JSON, by their names in config.json, the settings that only some families have, and that can be
// changed only in that file.
func (c Config) FamilySettings() map[string]string {
	settings := map[string]string{}
	add := func(name string, value any) {
		text, _ := json.Marshal(value) // it came from JSON
		settings[name] = string(text)
	}
	if c.own != nil {
		for _, field := range reflect.VisibleFields(reflect.TypeOf(c.own)) {
			if tag := field.Tag.Get("json"); tag != "" {
				add(tag, reflect.ValueOf(c.own).FieldByIndex(field.Index).Interface())
			}
		}
	}
	if c.kinds != nil {
		add("layer_types", c.kinds)
	}
	if c.slidingRotary != (Rotary{}) {
		add(inRotary+slidingAttention, c.scalingJSON(c.slidingRotary))
		add(inRotary+slidingAttention+".rope_theta", c.slidingRotary.Base)
	}
	return settings
}

// takeKinds reads layer_types, for a family with several kinds of mixer. usual gives a layer's kind if it is absent.
func (c *Config) takeKinds(f *fields, usual func(layer int) string) {
	c.kinds = take(f, "layer_types", []string(nil))
	if c.kinds == nil {
		for layer := range min(c.Layers, mostLayers) {
			c.kinds = append(c.kinds, usual(layer))
		}
	} else if len(c.kinds) != c.Layers {
		f.fail("layer_types", "has %d entries for %d layers", len(c.kinds), c.Layers)
	}
	for _, kind := range c.kinds {
		if !slices.Contains(c.family().kinds, kind) {
			f.fail("layer_types", "has %q, which is not implemented; there are %s", kind, strings.Join(c.family().kinds, ", "))
			return
		}
	}
}

// ofLayer is the config as one block sees it.
func (c Config) ofLayer(layer int) Config {
	if c.slidingRotary != (Rotary{}) && c.window(layer) > 0 {
		c.Rotary = c.slidingRotary
	}
	if vary := c.family().vary; vary != nil {
		vary(&c, layer)
	}
	return c
}

func (c Config) window(layer int) int {
	if c.Windows == nil {
		return 0
	}
	return c.Windows[layer]
}
