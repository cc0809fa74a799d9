package models

import (
	"maps"
	"regexp"
	"slices"
	"strings"
)

// Family is a kind of model, spelled as the model_type of config.json.
type Family string

// A family is all that is particular to one. Its file, family_NAME.go, adds it to families.
type family struct {
	// architecture is the class of transformers that loads an export.
	architecture string
	// classifier is that of a classifier, unless it is named alike, or else noClassifier.
	classifier string
	// defaults is a JSON object of the fields that transformers assumes where config.json has none.
	defaults string
	// own, if not nil, is a zero struct of the settings that Config has no field for; see own.go. They are taken before read.
	own any
	// kinds are the entries of layer_types, if they name several kinds of mixer; see takeKinds.
	kinds []string
	// inert lists, between spaces, fields of published files that transformers passes over.
	inert string
	// fixed has more of those, which other programs do read, each with the JSON values that say what transformers computes.
	// Any other value is another model.
	fixed map[string][]string
	// alias, if not empty, is another model_type for the same model.
	alias string
	// hadRemoteCode says that published files have an auto_map, though transformers now has the family itself.
	hadRemoteCode bool
	// rotaryAliases gives the kinds that other names of rope_type mean.
	rotaryAliases map[string]string
	// version5 says that transformers 4 lacks the family, so that an export writes rope_parameters.
	version5 bool
	// read takes the family's fields from config.json, and write gives them back in the form of transformers 4.
	read  func(*Config, *fields)
	write func(Config) object
	// settings names the optional fields of Config that its config.json can hold. check, if not nil, refuses what else
	// that file cannot say. An export would otherwise be another model.
	settings []string
	check    func(Config) error
	// dropsStream says that it has dropout on embeddings and residual branches too.
	// dropsResults says so of the branches alone.
	dropsStream, dropsResults bool

	files fileLayout
	norm  normKind
	// vary, if not nil, changes the config for one block: its HeadSize, KVHeads, Hidden or Rotary, which may become zero.
	vary func(c *Config, layer int)
	// block builds one layer. The order in which it makes parameters seeds them, so it is a stored format.
	block func(*builder) *Block
	// finish, if not nil, runs last, for what else lies outside the blocks.
	finish func(*builder, *Model)

	presets []preset
}

// A fileLayout is how transformers names and stores what lies outside the blocks.
type fileLayout struct {
	// base begins every name but that of the output layer. Files saved from a bare model lack it.
	base string
	// These follow base. positions is empty unless the model learns a vector for each position.
	tokens, positions, blocks, norm string
	// transposed says that the blocks' weights are stored as [in, out].
	transposed bool
	// derived matches tensors that older files hold, and that follow from the config.
	derived *regexp.Regexp
	// unused, if not nil, picks out tensors that the model has no use for, such as those that predict further tokens.
	// An export passes them on.
	unused func(c Config, name string) bool
	// aliases has pairs of a part of a name, and what some files have in its place.
	aliases []string
	// renamed, if not empty, is a part of names in published files that the modules of transformers, and so adapters, do not have.
	renamed string
}

var families = map[Family]family{}

// family is the zero one if the config names none.
func (c Config) family() family { return families[c.Family] }

func familyOf(modelType string) Family {
	for name, f := range families {
		if f.alias != "" && f.alias == modelType {
			return name
		}
	}
	return Family(modelType)
}

func familyNames() string {
	var names []string
	for _, name := range slices.Sorted(maps.Keys(families)) {
		names = append(names, string(name))
	}
	return strings.Join(names, ", ")
}
