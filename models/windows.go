package models

import (
	"fmt"
	"slices"
)

// The entries of layer_types.
const (
	fullAttention    = "full_attention"
	slidingAttention = "sliding_attention"
)

// takeWindowSize returns 0 for a window that is null. One of 0 hides every token in transformers, so it gives -1, which no layer takes.
func takeWindowSize(f *fields, fallback int) int {
	if f.isNull("sliding_window") {
		fallback = 0
	}
	if peek(f, "sliding_window", 1) == 0 {
		return take(f, "sliding_window", 0) - 1
	}
	return take(f, "sliding_window", fallback)
}

// takeWindows gives a window of a size, unless that is 0, to the layers that layer_types names, or else to those that slide.
func (c *Config) takeWindows(f *fields, size int, slides func(layer int) bool) {
	kinds := take(f, "layer_types", []string(nil))
	if kinds != nil && len(kinds) != c.Layers {
		f.fail("layer_types", "has %d entries for %d layers", len(kinds), c.Layers)
		return
	}
	windows := make([]int, min(c.Layers, mostLayers))
	for i := range windows {
		switch {
		case kinds == nil && (size == 0 || !slides(i)), kinds != nil && kinds[i] == fullAttention:
		case kinds != nil && kinds[i] != slidingAttention:
			f.fail("layer_types", "has %q, which is not implemented", kinds[i])
		case size < 1:
			f.fail("sliding_window", "must be in use, and above zero, for a layer with a window")
		default:
			windows[i], c.Windows = size, windows
		}
	}
}

func (c Config) layerTypes() []string {
	kinds := slices.Repeat([]string{fullAttention}, c.Layers)
	for layer, size := range c.Windows {
		if size > 0 {
			kinds[layer] = slidingAttention
		}
	}
	return kinds
}

// allButEvery picks the layers but every nth.
func allButEvery(n int) func(layer int) bool {
	return func(layer int) bool { return n < 1 || (layer+1)%n != 0 }
}

func (c Config) windowsJSON() object {
	o := object{"layer_types": c.layerTypes()}
	if slices.Contains(c.layerTypes(), slidingAttention) {
		o["sliding_window"] = slices.Max(c.Windows)
	}
	return o
}

// takeOneWindow is for a family that has a window in every layer or in none, whatever layer_types says.
func (c *Config) takeOneWindow(f *fields) {
	if f.has("layer_types") {
		f.refuse("layer_types")
	}
	c.takeWindows(f, takeWindowSize(f, 0), allButEvery(0))
}

func (c Config) checkOneWindow() error {
	if c.Windows != nil && slices.Min(c.Windows) != slices.Max(c.Windows) {
		return fmt.Errorf("the family %s has a window in every layer or in none, unlike %v", c.Family, c.Windows)
	}
	return nil
}

func (c Config) oneWindowJSON() object {
	if c.window(0) == 0 {
		return object{"sliding_window": nil}
	}
	return object{"sliding_window": c.window(0)}
}
