package models

import "slices"

// Mistral has the standard decoder, with a window in every layer or in none. With layer_types, which make transformers
// load it as Ministral, any of its layers may have the window. The model_type ministral loads as this.
const Mistral Family = "mistral"

func init() {
	families[Mistral] = family{
		architecture: "MistralForCausalLM",
		alias:        "ministral",
		read: func(c *Config, f *fields) {
			c.takeStandard(f, standardSizes{vocab: 32000, hidden: 14336, positions: 131072, kvHeads: 8})
			c.takeWindows(f, takeWindowSize(f, 4096), func(int) bool { return true })
			defaultTokens(f, "1", "2")
		},
		write: func(c Config) object {
			windows := object{"sliding_window": nil}
			if c.Windows != nil && slices.Max(c.Windows) > 0 {
				windows["sliding_window"] = slices.Max(c.Windows)
				if slices.Contains(c.Windows, 0) {
					windows["layer_types"] = c.layerTypes()
				}
			}
			return c.standardJSON(windows)
		},
		settings: []string{"Rotary", "Windows"},
		files:    standardFiles,
		norm:     rmsNorm,
		block:    standardBlock,
	}
}

func init() {
	ggufFamilies[Mistral] = ggufFamily{architecture: "llama", adjacentPairs: true, divisors: anyDivisors}
}
