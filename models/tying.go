package models

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/format/safetensors"
)

// settleTying goes by the weights where the config is unclear, or says that two different matrices are one: they are tied
// unless the output layer has its own. So does transformers.
func (c *Config) settleTying(dir string, warn func(string)) {
	unclear := c.wrapping != nil && c.wrapping.tyingUnclear
	if !unclear && !c.Tied {
		return
	}
	reader, err := safetensors.Open(dir)
	if err != nil { // as loading will say
		return
	}
	defer reader.Close()
	files := c.family().files
	place := files.find(reader)
	head, hasHead := reader.Tensor(place.of(headName))
	tokens, hasTokens := reader.Tensor(place.of(files.tokensName()))
	c.Tied = !hasHead || !hasTokens || seemEqual(head, tokens)
	if !c.Tied && !unclear {
		warn(fmt.Sprintf("%s: %s is true, but %s differs from %s; they stay two matrices, as in transformers", dir, tiedName, head.Name, tokens.Name))
	}
}

// seemEqual compares runs from the start to the very end, where new tokens are. If a copy differs elsewhere, loading will say so.
func seemEqual(a, b *safetensors.Tensor) bool {
	const runs, run = 16, 1 << 12
	x, y := make([]float32, min(a.Len(), run)), make([]float32, min(a.Len(), run))
	for i := range int64(runs) {
		at := (a.Len() - int64(len(x))) * i / (runs - 1)
		if a.Len() != b.Len() || cmp.Or(a.ReadFloat32(x, at), b.ReadFloat32(y, at)) != nil || !sameFloats(x, y) {
			return false
		}
	}
	return true
}

func sameFloats(x, y []float32) bool {
	return slices.EqualFunc(x, y, func(a, b float32) bool { return a == b || math.IsNaN(float64(a)) })
}
