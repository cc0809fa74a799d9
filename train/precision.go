package train

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/host/freemem"
	"github.com/sherd-ml/sherd/internal/optstate"
	"github.com/sherd-ml/sherd/internal/report"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

var quantizations = map[string]sherd.Quantization{"nf4": sherd.NF4, "int8": sherd.Int8}

func init() { optimizers["adamw8"] = optimizerKind{} } // which is a kind of AdamW

func (s Setup) validatePrecision() error {
	if s.hasNarrowWeights() && s.DType != "bfloat16" && (s.DType != "" || s.Device == "cpu") {
		return errors.New("--weight-dtype bfloat16 needs --dtype bfloat16")
	}
	return cmp.Or(oneOf("quantize", s.Quantize, "nf4", "int8"), oneOf("weight-dtype", s.WeightDType, "float32", "bfloat16"))
}

// validateTraining checks the precision of a setup that trains.
func (s Setup) validateTraining(m Method, hasAdapters bool) error {
	switch {
	case s.Quantize != "" && !hasAdapters:
		return errors.New("--quantize needs --lora or --adapter, since quantised weights are frozen")
	case s.hasNarrowWeights() && m.optimizerKind().build != nil:
		return errors.New("--weight-dtype bfloat16 needs --optimizer adamw or adamw8, which round at random")
	}
	return nil
}

func (s Setup) hasNarrowWeights() bool { return s.WeightDType == "bfloat16" }

func (s Setup) inFP8() bool { return s.FP8 || s.FP8Invariant }

func (s Setup) useFP8(m *models.Model) error {
	if !s.inFP8() {
		return nil
	}
	if err := nn.UseFP8(m.Blocks, nn.FP8Options{Invariant: s.FP8Invariant}); err != nil {
		return fmt.Errorf("--fp8: %w", err)
	}
	return nil
}

// products names the dtypes of a step's products.
func (s Setup) products() string {
	if s.inFP8() {
		return s.DType + " with FP8"
	}
	return s.DType
}

// refuseFP8 serves a setup that does not train.
func (s Setup) refuseFP8() error {
	if s.inFP8() {
		return errors.New("--fp8 is for training; all else multiplies in --dtype")
	}
	return nil
}

func multipliesInFP8(m *models.Model) bool {
	return slices.ContainsFunc(nn.Params(m), func(p *sherd.Param) bool {
		core := bridge.Param(p)
		return core.FP8 != 0 || core.Quantized() != nil && core.Quantized().Of.FP8 != 0
	})
}

// forExport keeps, of a run's setup, what decides the values of its weights.
func (s Setup) forExport() Setup {
	if s.Quantize == "" && !s.hasNarrowWeights() {
		return Setup{Device: "cpu"}
	}
	return Setup{Device: "cpu", DType: s.DType, Quantize: s.Quantize, WeightDType: s.WeightDType}
}

func (r Recipe) hasAdapters() bool { return r.LoRA.Rank > 0 || r.Source.Adapter != nil }

// store gives a model's weights the form that the recipe asks for. It comes before the model is distributed.
func (r Recipe) store(m *models.Model) error {
	if err := r.validatePrecision(); err != nil { // the dtype is known now
		return err
	}
	if r.Quantize != "" {
		if err := m.Quantize(quantizations[r.Quantize]); err != nil {
			return err
		}
	}
	if err := r.useFP8(m); err != nil {
		return err
	}
	for _, p := range nn.Params(m) {
		// A step in bfloat16 reads only such a copy of the other frozen matrices, the embedding among them.
		isNarrow := r.hasNarrowWeights() || r.Quantize != "" && (p.Frozen() || !r.hasAdapters()) && r.compute() == sherd.BFloat16
		if isNarrow && len(p.Shape()) >= 2 {
			p.SetDType(sherd.BFloat16)
		}
		if core := bridge.Param(p); r.Optimizer == "adamw8" && !p.Frozen() {
			core.MomentBlock = optstate.BlockOf(core)
		}
	}
	return nil
}

func (r Recipe) newAdamW(params []*sherd.Param) *optim.AdamW {
	create := optim.NewAdamW
	if r.Optimizer == "adamw8" {
		create = optim.NewAdamW8
	}
	o := create(params)
	o.RoundRandomly = r.hasNarrowWeights()
	return o
}

// saving is a way to take less memory at some cost.
type saving struct {
	flags string
	apply func(*Recipe)
	most  float64 // bounds the bytes that it frees for each parameter
}

// savings lists those that the recipe leaves open, from the least change of the result to the greatest.
func (p planner) savings() (list []saving) {
	r := p.recipe
	c, _ := p.load.largest(r.dataRanks(p.ranks), p.load.microBatch) // which has been planned before
	quantize := func(form string) saving {
		return saving{"--quantize " + form, func(r *Recipe) { r.Quantize = form }, 6}
	}
	switch isFrozen := r.hasAdapters() || c.most == 0; {
	case isFrozen && r.Quantize == "":
		return []saving{quantize("int8"), quantize("nf4")}
	case isFrozen && r.Quantize == "int8":
		return []saving{quantize("nf4")}
	case isFrozen:
		return nil
	}
	isAdamW, both := r.optimizerKind().build == nil, ""
	if isAdamW && r.Optimizer != "adamw8" {
		list, both = append(list, saving{"--optimizer adamw8", func(r *Recipe) { r.Optimizer = "adamw8" }, 6}), "--optimizer adamw8 "
	}
	if isAdamW && r.compute() == sherd.BFloat16 && !r.hasNarrowWeights() {
		list = append(list, saving{both + "--weight-dtype bfloat16", func(r *Recipe) { r.Optimizer, r.WeightDType = "adamw8", "bfloat16" }, 10})
	}
	if r.Source.Pretrained {
		adapt := saving{"--lora 16", func(r *Recipe) { r.LoRA.Rank = 16 }, 22}
		list = append(list, adapt, adapt.and(quantize("int8")), adapt.and(quantize("nf4")))
	}
	return list
}

func (s saving) and(other saving) saving {
	return saving{s.flags + " " + other.flags, func(r *Recipe) { s.apply(r); other.apply(r) }, s.most + other.most}
}

// fewerBits returns the flags of the cheapest saving that fits, or nothing. The recipe as it is needs some bytes, rounded up to
// a mebibyte.
func (p planner) fewerBits(needed int64) string {
	offload, mayOffload := saving{flags: "--offload", apply: func(r *Recipe) { r.Offload = true }}, p.recipe.onGPU() && !p.recipe.Offload
	var ways []string
	offer := func(s saving) (isEnough bool) { // if it fits the card, and this host has room for it
		fit, fits := p.fitsWith(s)
		if !fits {
			return false
		}
		if whole := p; p.load.microBatch == 0 && p.load.rows > 1 { // the trainer prefers one call, which keeps no gradients for a next
			s.apply(&whole.recipe)
			if one, err := whole.try(0); err == nil {
				fit = one
			}
		}
		ways = append(ways, fmt.Sprintf("%s and about %s of the host's memory", s.flags, report.Size(fit.HostBytes)))
		free, err := freemem.Available()
		return err != nil || fit.HostBytes <= freemem.ForTensors(free)
	}
	if mayOffload && offer(offload) { // which alone changes no result
		return ways[0]
	}
	all, params := p.savings(), roughParams(p.recipe.Source.Config)
	list := slices.DeleteFunc(slices.Clone(all), func(s saving) bool { return float64(needed-1<<20)-s.most*params > float64(p.recipe.Memory) })
	if least := firstThatFits(len(list), func(i int) bool { _, fits := p.fitsWith(list[i]); return fits }); least < len(list) {
		ways = append(ways, list[least].flags)
	} else if mayOffload && len(all) > 0 {
		offer(all[len(all)-1].and(offload))
	}
	return strings.Join(ways, ", or with ")
}

// fitsWith plans a changed recipe with the least micro-batch that the trainer may choose.
func (p planner) fitsWith(s saving) (fitted, bool) {
	s.apply(&p.recipe)
	fit, err := p.try(cmp.Or(p.load.microBatch, 1))
	return fit, err == nil
}
