package models

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/format/safetensors"
	"github.com/sherd-ml/sherd/internal/hub"
)

// Adapter is a LoRA adapter in the form of peft, which a [Source] adds to its model.
type Adapter struct {
	// LoRA has its settings. Its Dropout and BaseDType may be changed before Load; the others only describe it.
	LoRA LoRA
	// Dir is its folder, which may hold a tokenizer too, and Base the name by which its model was opened.
	Dir, Base string

	config *adapterConfig
	unties bool // the base has one matrix as its embedding and its output layer, and the adapter makes them two
}

// peftPrefix begins the names of an adapter's tensors.
const peftPrefix = "base_model.model."

// mergeInPeft is the way on from an adapter of a kind that is not implemented.
const mergeInPeft = "peft's merge_and_unload makes a plain model of it"

// openAdapted finds an adapter and its model. It has refused all that it can before it downloads the model's weights.
func openAdapted(ctx context.Context, base string, opts OpenOptions) (*Source, error) {
	name, fetch := opts.Adapter, opts.fetching()
	fetch.Adapter, fetch.Revision, opts.Adapter = true, "", ""
	dir, err := hub.Resolve(ctx, name, fetch)
	if err != nil {
		return nil, fmt.Errorf("the adapter: %w", err)
	}
	config, err := readAdapterConfig(filepath.Join(dir, adapterConfigName))
	switch {
	case errors.Is(err, fs.ErrNotExist) && exists(filepath.Join(dir, "adapter"), adapterConfigName):
		return nil, fmt.Errorf("%s is not an adapter's folder, but %s is", dir, filepath.Join(dir, "adapter"))
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%s is not an adapter's folder: it has no %s", dir, adapterConfigName)
	case err != nil:
		return nil, err
	case base == "" && config.base == "":
		return nil, fmt.Errorf("%s has no base_model_name_or_path, so the model must be named", filepath.Join(dir, adapterConfigName))
	}
	a := &Adapter{LoRA: config.lora, Dir: dir, Base: base, config: config}
	if base == "" {
		a.Base, opts.Revision = config.base, cmp.Or(opts.Revision, config.revision)
		if hub.IsPreset(a.Base, PresetNames()) { // to peft such a name means a folder or the hub's model
			a.Base = hub.Scheme + a.Base
			if exists(config.base, configName) {
				a.Base = "./" + config.base
			}
		}
	}
	bare := opts
	bare.NoWeights = true
	src, err := Open(ctx, a.Base, bare)
	switch {
	case err != nil && base == "":
		return nil, fmt.Errorf("the model of the adapter %s: %w; if it has moved, name it too", name, err)
	case err != nil:
		return nil, err
	case !src.Pretrained:
		return nil, fmt.Errorf("%s has fresh weights, but an adapter needs those that it was trained on", a.Base)
	}
	fetch.Weights, fetch.Also = true, []string{classifierFile}
	if a.Dir, err = hub.Resolve(ctx, name, fetch); err != nil {
		return nil, fmt.Errorf("the adapter: %w", err)
	}
	if a.Dir != dir {
		return nil, fmt.Errorf("the adapter %s changed on the hub while it was read; try again", name)
	}
	if err := a.fit(src, opts.Warn); err != nil || opts.NoWeights {
		return src, err
	}
	opts.Warn = func(string) {} // it has all been said
	if src, err = Open(ctx, a.Base, opts); err != nil {
		return nil, err
	}
	return src, a.fit(src, opts.Warn)
}

// fit gives a source the adapter, with the vocabulary and the tying that it has, and tries it on a model with no weights.
func (a *Adapter) fit(src *Source, warn func(string)) error {
	file, err := a.open(src.Config)
	if err != nil {
		return err
	}
	defer file.Close()
	c := &src.Config
	tokens, head := file.find(c.family().files.tokensName()), file.find(headName)
	if table := cmp.Or(tokens, head); table != nil && len(table.Shape) == 2 {
		c.Vocab = table.Shape[0]
	}
	if score := file.find(scoreName); score != nil && len(score.Shape) == 2 && score.Shape[0] <= mostWidth {
		if c.Classifier, err = a.classifierOf(*c, score.Shape[0]); err != nil {
			return err
		}
	}
	same := true
	if c.Tied && tokens != nil && head != nil {
		if same, err = sameValues(tokens, head); err != nil {
			return err
		}
	}
	// Peft trains a copy of each module that it saves. It ties the two only if asked to, and knows few names for an embedding.
	saves := a.config.lora.savesLoosely(c.family().files.tokensName()) || a.config.lora.savesLoosely(headName)
	tiesCopies := a.config.keepsTied && tokens != nil && (head != nil || slices.Contains(a.config.lora.ModulesToSave, "embed_tokens"))
	adapts := func(name string) bool { return a.config.adapts(moduleOf(file.place.of(name)), false) }
	adaptsTable := adapts(c.family().files.tokensName()) || adapts(headName)
	if c.Tied && adaptsTable && a.config.keepsTied {
		return fmt.Errorf("%s: ensure_weight_tying is true beside an adapter on the embedding or the output layer, which is not implemented; %s",
			filepath.Join(a.Dir, adapterConfigName), mergeInPeft)
	}
	a.unties = c.Tied && (!same || saves && !tiesCopies || adaptsTable)
	c.Tied, src.Adapter = c.Tied && !a.unties, a

	s, err := sherd.NewSession(sherd.Options{Device: "cpu", Threads: 1, Fake: true, Warnings: io.Discard})
	if err != nil {
		return err
	}
	defer s.Close()
	m, err := New(s, *c)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(file.Tensors(), func(t *safetensors.Tensor) bool { return file.isForOtherMedia(*c, t) }) {
		warn(fmt.Sprintf("%s also adapts parts of the model that only images or sound pass through; an export leaves that out", a.Dir))
	}
	_, err = a.attach(m, file)
	return err
}

func sameValues(a, b *safetensors.Tensor) (bool, error) {
	const run = 1 << 16
	if !slices.Equal(a.Shape, b.Shape) {
		return false, nil
	}
	first, second := make([]float32, run), make([]float32, run)
	for at := int64(0); at < a.Len(); at += run {
		n := min(run, a.Len()-at)
		if err := cmp.Or(a.ReadFloat32(first[:n], at), b.ReadFloat32(second[:n], at)); err != nil || !slices.Equal(first[:n], second[:n]) {
			return false, err
		}
	}
	return true, nil
}

// adapterFile is an adapter's tensors, by the names that they have in the model.
type adapterFile struct {
	*safetensors.Reader
	place filePlace
	// tied has the names of the embedding and the output layer, if they are one matrix in the base.
	tied []string
}

func (a *Adapter) open(c Config) (adapterFile, error) {
	reader, err := safetensors.OpenAdapter(a.Dir)
	if err != nil {
		return adapterFile{}, err
	}
	base := c.family().files.base
	var tied []string
	if c.Tied || a.unties {
		tied = []string{c.family().files.tokensName(), headName}
	}
	for _, place := range []filePlace{{base, textModule, ""}, {base, "language_model.model.", "language_model."}} {
		if slices.ContainsFunc(reader.Tensors(), func(t *safetensors.Tensor) bool { return strings.HasPrefix(t.Name, peftPrefix+place.base) }) {
			return adapterFile{reader, place, tied}, nil
		}
	}
	return adapterFile{reader, filePlace{base, base, ""}, tied}, nil
}

// find also finds a table where peft stores it beside its adapter. A tied one is then there for both of its uses.
func (f adapterFile) find(name string) *safetensors.Tensor {
	name = strings.Replace(name, ".base_layer.weight", ".weight", 1)
	names := []string{name}
	if slices.Contains(f.tied, name) {
		names = append(names, underAdapter(name), underAdapter(f.tied[0]), underAdapter(f.tied[1]))
	} else if lastPart(name) == "weight" {
		names = append(names, underAdapter(name))
	}
	for _, name := range names {
		if t, _ := f.Tensor(peftPrefix + f.place.of(name)); t != nil {
			return t
		}
	}
	return nil
}

// isForOtherMedia reports whether a tensor adapts a part of a multimodal model that text does not pass through.
func (f adapterFile) isForOtherMedia(c Config, t *safetensors.Tensor) bool {
	return c.wrapping != nil && f.place.base != c.family().files.base && !strings.HasPrefix(t.Name, peftPrefix+f.place.base) &&
		!strings.HasPrefix(t.Name, peftPrefix+moduleOf(f.place.of(headName)))
}

// load gives a model the adapter, and then the weights of its base that the adapter does not replace.
func (a *Adapter) load(m *Model, loadBase func() error) error {
	file, err := a.open(m.config)
	if err != nil {
		return err
	}
	fills, err := a.attach(m, file)
	if err == nil {
		err = loadBase()
	}
	if err != nil {
		file.Close()
		return err
	}
	for p, data := range fills { // the file closes when the collector finds no fill left
		p.Reset(sherd.InitFunc(func(dst []float32, offset int) error { return data.fill(dst, offset) }))
	}
	return nil
}

// attach adds the adapters that the config describes, and finds the values of those and of what else the file replaces.
func (a *Adapter) attach(m *Model, file adapterFile) (fills map[*sherd.Param]*stored, err error) {
	c, lora := a.config, a.config.lora
	lora.Dropout, lora.BaseDType = a.LoRA.Dropout, a.LoRA.BaseDType
	lora.ModulesToSave = lora.spelledOut(slices.DeleteFunc(m.wholeTensors(), func(t fileTensor) bool { return file.find(t.name) == nil }))
	set := adapterSet{LoRA: lora, config: object{}, place: file.place, unties: a.unties}
	for name, value := range c.all {
		set.config[name] = value
	}
	if len(lora.ModulesToSave) > 0 {
		set.config["modules_to_save"] = lora.ModulesToSave
	}
	for _, t := range m.wholeTensors() {
		isTable := slices.ContainsFunc(m.names.tables, func(known table) bool { return known.name == t.name })
		if module := moduleOf(file.place.of(t.name)); !isTable && len(t.shape()) == 2 && c.adapts(module, false) {
			return nil, fmt.Errorf("%s: target_modules has %s, but adapters on it are not implemented; %s", filepath.Join(a.Dir, adapterConfigName), module, mergeInPeft)
		}
		if file.find(t.name) != nil || lora.saves(t.name) && (t.name != headName || m.head != nil) {
			set.whole = append(set.whole, t)
		}
	}
	for _, l := range m.names.layers {
		if name := file.place.of(l.name); c.adapts(name, true) {
			set.layers = append(set.layers, adaptedLayer{l, c.of(name)})
		}
	}
	c.findTables(m, &set)
	err = c.findExperts(m, &set)
	if err == nil && len(set.layers)+len(set.experts)+len(set.tables) == 0 {
		err = fmt.Errorf("target_modules names no linear layer of this model's blocks; there are %s", strings.Join(m.layerKinds(), ", "))
	}
	if err = cmp.Or(err, m.addAdapters(&set)); err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(a.Dir, adapterConfigName), err)
	}
	if fills, err = m.matchAdapter(file); err != nil {
		return nil, fmt.Errorf("the adapter %s does not fit the model %s: %w", a.Dir, a.Base, err)
	}
	return fills, nil
}

func (m *Model) matchAdapter(file adapterFile) (map[*sherd.Param]*stored, error) {
	fills, used := map[*sherd.Param]*stored{}, map[*safetensors.Tensor]bool{}
	for _, want := range m.adapterTensors() {
		data := file.find(want.name)
		if data == nil {
			return nil, fmt.Errorf("it lacks %s", peftPrefix+file.place.of(want.name))
		}
		if err := checkStored(data, want.shape()); err != nil {
			return nil, err
		}
		fills[want.param], used[data] = &stored{fileTensor: want, width: want.width(), data: data}, true
	}
	for _, data := range file.Tensors() {
		// Beside a resized module that it has saved, peft stores that again, and the original, which it no longer runs.
		isSpare := strings.HasSuffix(moduleOf(data.Name), ".original_module") || strings.HasSuffix(moduleOf(data.Name), ".modules_to_save")
		if !used[data] && !isSpare && !file.isForOtherMedia(m.config, data) {
			return nil, fmt.Errorf("it has %q, for which target_modules has no place; modules_to_save may have only embeddings, norms and the output layer", data.Name)
		}
	}
	return fills, nil
}
