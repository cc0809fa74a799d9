package train

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd/internal/hub"
)

// flags points to each option that belongs to the run, by the name of its flag. A resume takes those that it is not given.
// The rest of Setup, and the micro-batch, belong to the machine of the day.
func (o *Options) flags() map[string]any {
	d, c := &o.Data, &o.Data.Columns
	return map[string]any{
		"model": &o.Model, "tokenizer": &o.Tokenizer, "data": &d.Paths, "format": &d.Format, "encoding": &d.Encoding,
		"text-column": &c.Text, "prompt-column": &c.Prompt, "completion-column": &c.Completion, "messages-column": &c.Messages,
		"input-ids-column": &c.InputIDs, "labels-column": &c.Labels, "chosen-column": &c.Chosen, "rejected-column": &c.Rejected,
		"instruction-column": &c.Instruction, "output-column": &c.Output,
		"revision": &o.Revision, "chat-template": &o.ChatTemplate, "chat-template-kwargs": &o.ChatTemplateKwargs,
		"special-token": &o.SpecialTokens, "eos-token": &o.EndToken, "subset": &d.Subset,
		"split": &d.Split, "exclude": &d.Exclude, "ignore-column": &d.IgnoreColumns,
		"batch": &d.Batch, "seq": &d.Seq, "lr": &o.LR, "warmup": &o.Warmup, "schedule": &o.Schedule,
		"weight-decay": &o.WeightDecay, "clip": &o.Clip, "dropout": &o.Dropout, "seed": &o.Seed, "balance": &o.Balance,
		"warmup-ratio": &o.WarmupRatio, "min-lr-ratio": &o.MinLRRatio, "decay-ratio": &o.DecayRatio, "decay-shape": &o.DecayShape,
		"adam-beta1": &o.AdamBeta1, "adam-beta2": &o.AdamBeta2, "adam-epsilon": &o.AdamEpsilon,
		"keep-best": &o.KeepBest, "patience": &o.Patience, "min-delta": &o.MinDelta,
		"lora": &o.LoRA.Rank, "lora-alpha": &o.LoRA.Alpha, "lora-dropout": &o.LoRA.Dropout, "lora-targets": &o.LoRA.Targets,
		"adapter": &o.Adapter, "rslora": &o.LoRA.RankStabilized, "lora-modules-to-save": &o.LoRA.ModulesToSave,
		"val-data": &o.ValPaths, "val-split": &o.ValSplit, "eval-every": &o.EvalEvery,
		"save-every": &o.SaveEvery, "keep": &o.Keep, "max-skipped": &o.MaxSkipped,
		"export-dtype": &o.ExportDType, "sample-tokens": &o.SampleTokens, "dtype": &o.DType, "deterministic": &o.Deterministic,
		"quantize": &o.Quantize, "weight-dtype": &o.WeightDType, "fp8": &o.FP8, "fp8-invariant": &o.FP8Invariant,
	}
}

func (o *Options) savedFlags() map[string]json.RawMessage {
	saved := map[string]json.RawMessage{}
	for name, field := range o.flags() {
		saved[name], _ = json.Marshal(field) // they are valid, so finite
	}
	return saved
}

// inheritance is what a run takes from its newest checkpoint before it starts.
type inheritance struct {
	taken   []string // the flags that this changed, with their values
	trial   bool     // the length is that of a trial
	whole   bool     // no --seq was ever given
	dropout string   // the rates, as in state.Settings
	tokens  string   // see retokenized

	resumes      bool // there is such a checkpoint
	firstRelease bool // it wrote the checkpoint
}

// inherit fills the options that were left out from the run in Out, if there is one.
func (o *Options) inherit() inheritance {
	saved, found := newestState(filepath.Join(o.Out, checkpointFolder))
	if !found || o.Out == "" {
		return inheritance{whole: o.Data.Seq == 0}
	}
	return o.inheritFrom(saved)
}

func (o *Options) inheritFrom(saved state) inheritance {
	in := inheritance{whole: o.Data.Seq == 0 && saved.Whole, dropout: saved.Settings["dropout"], resumes: true, firstRelease: saved.Version == 1}
	if o.Steps == 0 && o.Epochs == 0 {
		o.Steps, in.trial, in.taken = saved.Steps, saved.Trial, []string{fmt.Sprint("--steps ", saved.Steps)}
	}
	o.inheritMethod(saved)
	values, fields := saved.flags(), o.flags()
	// These would only turn the flag that was given into a conflict, and hide that it differs from the run's.
	if len(o.ValPaths) > 0 || o.ValSplit != 0 {
		delete(values, "val-data")
		delete(values, "val-split")
	}
	if o.Warmup != nil || o.WarmupRatio != nil {
		delete(values, "warmup")
		delete(values, "warmup-ratio")
	}
	if o.Patience == 0 && !slices.Contains(o.omitted, "patience") {
		delete(values, "min-delta")
	}
	if o.Schedule != saved.Settings["schedule"] && !slices.Contains(o.omitted, "schedule") {
		delete(values, "min-lr-ratio")
		delete(values, "decay-ratio")
		delete(values, "decay-shape")
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		field := reflect.ValueOf(fields[name]).Elem()
		value := reflect.New(field.Type())
		unset := field.IsZero() && (field.Kind() == reflect.Pointer && name != "sample-tokens" || name == "seq" || name == "lora-alpha" || name == "decay-shape")
		if !unset && !slices.Contains(o.omitted, name) || json.Unmarshal(values[name], value.Interface()) != nil {
			continue
		}
		saved.relocate(name, value.Interface())
		same := reflect.DeepEqual(field.Interface(), value.Elem().Interface()) || field.IsZero() && string(values[name]) == "[]"
		if !same {
			field.Set(value.Elem())
			if text := fmt.Sprint(reflect.Indirect(field)); onceFixed[name] == nil || text != fmt.Sprint(onceFixed[name]) {
				in.taken = append(in.taken, fmt.Sprintf("--%s %s", name, text))
			}
		}
	}
	return in
}

// newestState reads the newest manifest that can be read. What is wrong with any of them is told when the run resumes.
func newestState(dir string) (_ state, found bool) {
	all, _ := listSaved(dir)
	if len(all) == 0 {
		return state{}, false
	}
	return all[0].state, true
}

// flags returns the saved flags. Of version 1, it makes them from the settings.
func (s state) flags() map[string]json.RawMessage {
	if s.Version > 1 {
		return s.Flags
	}
	flags := map[string]json.RawMessage{}
	for name, text := range s.Settings {
		flags[name] = json.RawMessage(text) // a number, but for those below
	}
	delete(flags, "dropout") // see settleDropout
	flags["model"], _ = json.Marshal(s.Model)
	flags["schedule"], _ = json.Marshal(s.Settings["schedule"])
	flags["lora-targets"], _ = json.Marshal(strings.Fields(strings.Trim(s.Settings["lora-targets"], "[]")))
	return flags
}

// relocate makes the paths in a saved value lead from the present working folder to where they did.
func (s state) relocate(flag string, value any) {
	if here, _ := os.Getwd(); s.Dir == "" || here == s.Dir {
		return
	}
	if _, err := os.Stat(s.Dir); err != nil { // the project has moved as a whole
		return
	}
	anchor(s.Dir, flag, value)
}

func pathFrom(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(dir, path)
}

// anchor makes the relative paths in a flag's value start from a folder.
func anchor(dir, flag string, value any) {
	from := func(path string) string { return pathFrom(dir, path) }
	switch flag {
	case "data", "val-data", "exclude":
		paths := slices.Clone(*value.(*[]string))
		for i, path := range paths {
			bare, _ := cutSettings(path)
			// What is excluded may also lie within the data's folders.
			if flag == "exclude" && matchesAny(from(path)) || flag != "exclude" && !hub.NamesData(dir, bare) {
				paths[i] = from(path)
			}
		}
		*value.(*[]string) = paths
	case "model", "tokenizer", "adapter", "chat-template": // which may be a preset or a hub id
		name := value.(*string)
		if _, err := os.Stat(from(*name)); err == nil && *name != "" && !isPreset(*name) {
			*name = from(*name)
		}
	}
}
