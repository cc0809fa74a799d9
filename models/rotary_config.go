package models

import (
	"cmp"
	"maps"
	"math"
	"regexp"
)

// foreignRotaryFields are for other loaders, or for another kind of rotary positions. transformers passes over them. An
// export leaves them out, so that every loader computes what was trained.
var foreignRotaryFields = regexp.MustCompile(`^(attn_factor|extrapolation_factor|factor|attention_factor|beta_(fast|slow)|` +
	`mscale(_all_dim)?|(low|high)_freq_factor|truncate|finetuned)$`)

const (
	originalName = "original_max_position_embeddings"
	partName     = "partial_rotary_factor"
)

// rotaryFields takes rope_parameters of transformers 5, or rope_scaling of transformers 4.
func rotaryFields(top *fields) *fields {
	f := top.object("rope_parameters")
	if scaling := top.object("rope_scaling"); len(scaling.left) > 0 {
		return scaling
	}
	return f
}

// takeRotary reads rotary positions that are the same in all layers.
func (c *Config) takeRotary(top *fields) {
	f := rotaryFields(top)
	if top.has(originalName) {
		f.left[originalName] = top.left[originalName]
	}
	delete(top.left, originalName)
	c.Rotary = c.readRotary(top, f, take(top, "rope_theta", 10000.0))
	delete(top.left, partName)
}

// takeRotaryByKind reads those of the layers with a window too, which rope_scaling leaves alone. The bases are fallbacks.
func (c *Config) takeRotaryByKind(top *fields, fullBase, slidingBase float64) {
	kinds := top.object("rope_parameters")
	full, sliding := kinds.object(fullAttention), kinds.object(slidingAttention)
	for _, name := range kinds.names() {
		kinds.fail(name, "is %s, but this family takes only %s and %s there", kinds.quote(name), fullAttention, slidingAttention)
	}
	maps.Copy(full.left, top.object("rope_scaling").left)
	c.Rotary, c.slidingRotary = c.readRotary(top, full, fullBase), c.readRotary(top, sliding, slidingBase)
	delete(top.left, partName)
	if c.Rotary.Unrounded || c.slidingRotary.Unrounded { // transformers looks for it outside the kinds
		c.Rotary.Unrounded, c.slidingRotary.Unrounded, top.ignored = false, false, append(top.ignored, kinds.prefix+"truncate")
	}
}

func (c *Config) readRotary(top, f *fields, base float64) Rotary {
	r := Rotary{Base: take(f, "rope_theta", base), Kind: take(f, "rope_type", take(f, "type", "default"))}
	r.Kind = cmp.Or(c.family().rotaryAliases[r.Kind], r.Kind)
	holder := f
	if !f.has(partName) {
		holder = top
	}
	switch part := peek(holder, partName, 1.0); {
	case part == 1:
	case part > 0 && (r.Kind == rotaryProportional || c.mayHave("Rotary.Part")):
		r.Part = part
	default:
		holder.refuse(partName)
	}
	delete(f.left, partName)
	if peek(f, "attention_factor", 1.0) == 0 && (r.Kind == rotaryYarn || r.Kind == rotaryLong) { // an Amplitude of 0 means 1
		f.refuse("attention_factor")
	}
	original := f.size(originalName, c.MaxPositions)
	switch r.Kind {
	case "default":
		r.Kind = ""
	case rotaryLinear, rotaryDynamic:
		r.Factor = required[float64](f, "factor")
	case rotaryProportional:
		r.Factor = take(f, "factor", 1.0)
	case rotaryLlama3:
		r.Factor, r.OriginalPositions = required[float64](f, "factor"), original
		r.SlowTurns, r.FastTurns = required[float64](f, "low_freq_factor"), required[float64](f, "high_freq_factor")
	case rotaryYarn:
		r.Factor, r.OriginalPositions = take(f, "factor", float64(c.MaxPositions)/float64(original)), original
		r.SlowTurns, r.FastTurns = cmp.Or(take(f, "beta_slow", 0.0), 1), cmp.Or(take(f, "beta_fast", 0.0), 32)
		r.Amplitude, r.Unrounded = takeYarnAmplitude(f, r.Factor), !take(f, "truncate", true)
		delete(f.left, "finetuned") // a remark, in older files
	case rotaryLong:
		r.OriginalPositions = original
		r.PairFactors = &PairFactors{required[[]float64](f, "short_factor"), required[[]float64](f, "long_factor")}
		r.Amplitude = take(f, "attention_factor", r.longAmplitude(take(f, "factor", float64(c.MaxPositions)/float64(original))))
	default:
		f.fail("rope_type", "is %q, which is not implemented; there are default, %s", r.Kind, rotaryKinds)
	}
	for _, name := range f.names() {
		switch {
		case !f.has(name) || c.kept[inRotary+name] != nil:
		case foreignRotaryFields.MatchString(name):
			top.ignored = append(top.ignored, f.prefix+name)
		default:
			f.refuse(name)
		}
	}
	return r
}

func takeYarnAmplitude(f *fields, factor float64) float64 {
	grown := func(weight float64) float64 { return 1 + 0.1*weight*math.Log(max(factor, 1)) }
	amplitude := grown(1)
	if above, below := take(f, "mscale", 0.0), take(f, "mscale_all_dim", 0.0); above != 0 && below != 0 {
		amplitude = grown(above) / grown(below)
	}
	return take(f, "attention_factor", amplitude)
}

func (r Rotary) longAmplitude(factor float64) float64 {
	if factor <= 1 {
		return 1
	}
	return math.Sqrt(1 + math.Log(factor)/math.Log(float64(r.OriginalPositions)))
}

// rotaryJSON gives back what takeRotary or takeRotaryByKind took.
func (c Config) rotaryJSON() object {
	whole := func(r Rotary) object {
		o := c.scalingJSON(r)
		o["rope_theta"] = float(r.Base)
		if r.Part != 0 || c.mayHave("Rotary.Part") {
			o[partName] = float(cmp.Or(r.Part, 1))
		}
		return o
	}
	r, o := c.Rotary, object{}
	forVersion4 := !c.family().version5 && r.Kind != rotaryProportional
	switch {
	case c.slidingRotary != Rotary{}:
		o["rope_parameters"] = object{fullAttention: whole(r), slidingAttention: whole(c.slidingRotary)}
	case !forVersion4:
		o["rope_parameters"] = whole(r)
	}
	if forVersion4 {
		scaling := c.scalingJSON(r)
		if r.Kind == rotaryLong { // transformers 4 takes these three fields alone
			scaling["type"], o[originalName] = r.Kind, r.OriginalPositions
			delete(scaling, "rope_type")
			delete(scaling, originalName)
		}
		o["rope_theta"], o["rope_scaling"] = float(r.Base), scaling
		if len(scaling) == 1 {
			o["rope_scaling"] = nil
		}
		if c.mayHave("Rotary.Part") {
			o[partName] = float(cmp.Or(r.Part, 1))
		}
	}
	return o
}

func (c Config) scalingJSON(r Rotary) object {
	o := c.keptJSON(inRotary)
	o["rope_type"] = cmp.Or(r.Kind, "default")
	if r.Kind != "" && r.Kind != rotaryLong {
		o["factor"] = float(r.Factor)
	}
	switch r.Kind {
	case rotaryLlama3:
		o["low_freq_factor"], o["high_freq_factor"] = float(r.SlowTurns), float(r.FastTurns)
	case rotaryYarn:
		o["beta_slow"], o["beta_fast"], o["attention_factor"] = float(r.SlowTurns), float(r.FastTurns), float(r.amplitude())
		if r.Unrounded {
			o["truncate"] = false
		}
	case rotaryLong:
		o["short_factor"], o["long_factor"] = r.PairFactors.Short, r.PairFactors.Long
		if r.amplitude() != r.longAmplitude(float64(c.MaxPositions)/float64(r.OriginalPositions)) {
			o["attention_factor"] = float(r.amplitude())
		}
	default:
		return o
	}
	o[originalName] = r.OriginalPositions
	return o
}
