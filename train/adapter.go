package train

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/format/safetensors"
	"github.com/sherd-ml/sherd/models"
)

// noAdapter stands for the digest in a run that started from none.
const noAdapter = "none"

// load builds the recipe's model with its adapters, whether those are new or the source's, and gives their dropout.
func (r Recipe) load(s *sherd.Session) (m *models.Model, dropout float64, err error) {
	if r.Source.Adapter == nil {
		if m, err = r.Source.Load(s); err == nil && r.LoRA.Rank > 0 {
			err = m.AddLoRA(r.LoRA)
		}
		return m, r.LoRA.Dropout, err
	}
	source, adapter := *r.Source, *r.Source.Adapter
	if err := checkAgrees(r.LoRA, adapter.LoRA); err != nil {
		return nil, 0, err
	}
	if r.LoRA.Rank > 0 {
		adapter.LoRA.Dropout, adapter.LoRA.BaseDType = r.LoRA.Dropout, r.LoRA.BaseDType
	}
	source.Adapter = &adapter
	m, err = source.Load(s)
	return m, adapter.LoRA.Dropout, err
}

// checkAgrees refuses settings that were given, and that an adapter does not have.
func checkAgrees(given, has models.LoRA) error {
	names := func(list []string) string { return strings.Join(slices.Sorted(slices.Values(list)), ",") }
	lacks := func(module string) bool { return !slices.Contains(has.ModulesToSave, module) }
	for _, c := range []struct {
		flag       string
		given, has any
		differs    bool
	}{
		{"lora", given.Rank, has.Rank, given.Rank != 0 && given.Rank != has.Rank},
		{"lora-alpha", given.Alpha, has.Alpha, given.Alpha != 0 && given.Alpha != has.Alpha},
		{"rslora", given.RankStabilized, has.RankStabilized, given.RankStabilized && !has.RankStabilized},
		{"lora-targets", names(given.Targets), cmp.Or(names(has.Targets), "a pattern"), !slices.Contains([]string{"", names(has.Targets)}, names(given.Targets))},
		{"lora-modules-to-save", names(given.ModulesToSave), cmp.Or(names(has.ModulesToSave), "none"), slices.ContainsFunc(given.ModulesToSave, lacks)},
	} {
		if c.differs {
			return fmt.Errorf("--%s is %v, but the adapter has %v; leave it out, or merge the adapter with sherd export and start new ones", c.flag, c.given, c.has)
		}
	}
	return nil
}

// settleAdapter takes the model's name and the settings of LoRA from the adapter that the run starts from, if there is one.
func (r *run) settleAdapter() error {
	o, adapter := &r.opts, r.model.Adapter
	if adapter == nil {
		return nil
	}
	if err := checkAgrees(o.LoRA, adapter.LoRA); err != nil {
		return err
	}
	dropout := o.LoRA.Dropout
	o.Model, o.LoRA = adapter.Base, adapter.LoRA
	if isGiven := o.omitted != nil && !slices.Contains(o.omitted, "lora-dropout"); dropout != 0 || isGiven || r.earlier.resumes && o.omitted != nil {
		o.LoRA.Dropout = dropout
	}
	return nil
}

// tokenizerDir is the adapter's folder if that has a tokenizer, which may have tokens and a template that the model's lacks.
func (m *model) tokenizerDir() string {
	if m.Adapter != nil && exists(filepath.Join(m.Adapter.Dir, tokenizerFile)) {
		return m.Adapter.Dir
	}
	return m.Dir
}

// compareAdapter identifies the model's adapter, and checks that all ranks have that one.
func (j *job) compareAdapter(ctx context.Context, m *model) error {
	if m.Adapter == nil {
		return nil
	}
	config, err := os.ReadFile(filepath.Join(m.Adapter.Dir, "adapter_config.json"))
	if err != nil {
		return err
	}
	file, err := safetensors.OpenAdapter(m.Adapter.Dir)
	if err != nil {
		return err
	}
	defer file.Close()
	values, err := file.Digest(ctx)
	if err != nil {
		return err
	}
	m.adapterDigest = fmt.Sprintf("the adapter %.8x", sha256.Sum256(append(config, values...)))
	all, err := gather(j.world, "adapter", m.adapterDigest)
	if err == nil && all[0] != m.adapterDigest {
		err = fmt.Errorf("rank %d has another --adapter than rank 0", j.world.Rank())
	}
	return err
}
