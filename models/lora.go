package models

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/nn"
)

// LoRA configures low-rank adapters.
type LoRA struct {
	Rank int
	// Alpha over Rank multiplies an adapter's output. The default is twice Rank.
	Alpha   float64
	Dropout float64 // on an adapter's input
	// Targets names layers as peft does, such as "q_proj" or "mlp.c_proj". The default is every linear layer of the blocks,
	// and each of their experts, which "all-linear" names too. An adapter on "embed_tokens" or "lm_head" makes them two matrices
	// in the export of a model that has one for both. A router, such as "gate", has one only if it is named.
	Targets []string
	// RankStabilized divides Alpha by the square root of Rank instead, as peft's use_rslora does.
	RankStabilized bool
	// ModulesToSave names embeddings, norms or the output layer as peft does, such as "embed_tokens" and "lm_head". They are
	// trained whole beside the adapters, and exported with them. An embedding that is also the output layer stays so.
	ModulesToSave []string
	// BaseDType, if BFloat16, stores the frozen matrices in half the memory. Their products then run in bfloat16.
	BaseDType sherd.DType
}

const mostRank = 1 << 12

// allLinear is peft's name for every linear layer of the blocks.
const allLinear = "all-linear"

func (l LoRA) scale() float64 {
	if l.RankStabilized {
		return l.Alpha / math.Sqrt(float64(l.Rank))
	}
	return l.Alpha / float64(l.Rank)
}

// saves reports whether ModulesToSave has the module of a tensor.
func (l LoRA) saves(tensor string) bool { return endsInAny(moduleOf(tensor), l.ModulesToSave) }

// spelledOut returns ModulesToSave with the names of those tensors' modules that only some versions of peft would save. To
// older ones, "norm" takes in "input_layernorm" too. All versions read the result alike.
func (l LoRA) spelledOut(tensors []fileTensor) []string {
	l.ModulesToSave = slices.Clone(l.ModulesToSave)
	for _, t := range tensors {
		for _, end := range l.ModulesToSave {
			if before, found := strings.CutSuffix(moduleOf(t.name), end); found && end != "" && !l.saves(t.name) {
				l.ModulesToSave = append(l.ModulesToSave, lastPart(before)+end)
			}
		}
	}
	return l.ModulesToSave
}

func (l LoRA) savesLoosely(tensor string) bool {
	return slices.ContainsFunc(l.ModulesToSave, func(end string) bool { return end != "" && strings.HasSuffix(moduleOf(tensor), end) })
}

func moduleOf(tensor string) string { return tensor[:max(strings.LastIndexByte(tensor, '.'), 0)] }

func lastPart(name string) string { return name[strings.LastIndexByte(name, '.')+1:] }

func (l LoRA) check() error {
	switch {
	case l.Rank < 1 || l.Rank > mostRank:
		return fmt.Errorf("the rank is %d, but must be from 1 to %d", l.Rank, mostRank)
	case !positive(l.Alpha):
		return fmt.Errorf("alpha is %v, but must be above zero", l.Alpha)
	case l.BaseDType != 0 && !l.BaseDType.IsFloat():
		return fmt.Errorf("the base cannot be stored as %s", l.BaseDType)
	case l.BaseDType != 0 && !ir.Trains(l.BaseDType):
		return fmt.Errorf("BaseDType is %s, and not one of %v", l.BaseDType, ir.DTypes(ir.Trains))
	}
	return checkRate(l.Dropout)
}

// adapterSet is all that an adapter's folder holds of a model, whether AddLoRA made it or it was loaded.
type adapterSet struct {
	LoRA
	layers  []adaptedLayer
	experts []adaptedExperts
	tables  []adaptedTable
	// whole has the tensors of the model that it replaces. Those that ModulesToSave names are trained.
	whole  []fileTensor
	config object    // adapter_config.json
	place  filePlace // of the text model among peft's modules
	unties bool      // as in Adapter
}

// adaptedLayer may have a rank and an alpha of its own.
type adaptedLayer struct {
	fileLayer
	lora LoRA
}

// AddLoRA freezes the model and adds adapters, which at first change nothing. Call it before the model is distributed.
func (m *Model) AddLoRA(lora LoRA) error {
	set, err := m.newAdapters(lora)
	if err == nil {
		err = m.addAdapters(set)
	}
	if err != nil {
		return fmt.Errorf("LoRA: %w", err)
	}
	return nil
}

func (m *Model) newAdapters(lora LoRA) (*adapterSet, error) {
	lora.Alpha, lora.Targets = cmp.Or(lora.Alpha, 2*float64(lora.Rank)), slices.Clone(lora.Targets)
	if len(lora.Targets) == 0 {
		lora.Targets = m.layerKinds()
	} else if at := slices.Index(lora.Targets, allLinear); at >= 0 {
		lora.Targets = slices.Replace(lora.Targets, at, at+1, m.layerKinds()...)
	}
	for _, target := range lora.Targets {
		if len(m.targeted(target))+len(m.targetedExperts(target))+len(m.targetedTables(target)) == 0 {
			return nil, fmt.Errorf("no linear layer is named %q; there are %s", target, strings.Join(append(m.layerKinds(), m.tableKinds()...), ", "))
		}
	}
	whole := m.wholeTensors()
	for _, name := range lora.ModulesToSave {
		if one := (LoRA{ModulesToSave: []string{name}}); !slices.ContainsFunc(whole, func(t fileTensor) bool { return one.savesLoosely(t.name) }) {
			var kinds []string
			for _, t := range whole {
				kinds = append(kinds, lastPart(moduleOf(t.name)))
			}
			slices.Sort(kinds)
			return nil, fmt.Errorf("no module that can be trained whole is named %q; there are %s", name, strings.Join(slices.Compact(kinds), ", "))
		}
	}
	config := object{
		"peft_type": "LORA", "task_type": "CAUSAL_LM", "inference_mode": true, "r": lora.Rank, "lora_alpha": lora.Alpha, "bias": "none",
		"target_modules": lora.Targets, "fan_in_fan_out": m.config.family().files.transposed,
	}
	lora.ModulesToSave = lora.spelledOut(whole)
	if m.score != nil { // which peft trains whole too
		config["task_type"] = "SEQ_CLS"
		if !lora.saves(scoreName) {
			lora.ModulesToSave = append(lora.ModulesToSave, moduleOf(scoreName))
		}
	}
	// With both modules named and stored, any version of peft computes the same, whether or not it knows how to tie them.
	if tied := []string{m.config.family().files.tokensName(), headName}; m.isTied() && slices.ContainsFunc(tied, lora.saves) {
		for _, name := range slices.DeleteFunc(tied, lora.saves) {
			lora.ModulesToSave = append(lora.ModulesToSave, lastPart(moduleOf(name)))
		}
		config["ensure_weight_tying"] = true
	}
	if len(lora.ModulesToSave) > 0 {
		config["modules_to_save"] = lora.ModulesToSave
	}
	if lora.RankStabilized {
		config["use_rslora"] = true
	}
	base := m.config.family().files.base
	place := filePlace{base, m.moduleName(base), ""}
	if place.base == textModule { // the rest of a multimodal model has layers of the same names
		config["exclude_modules"] = "(?!" + regexp.QuoteMeta(textModule) + "|" + moduleOf(headName) + "$).*"
	}
	set := &adapterSet{LoRA: lora, config: config, place: place, whole: slices.DeleteFunc(whole, func(t fileTensor) bool { return !lora.saves(t.name) })}
	for _, l := range m.targeted(lora.Targets...) {
		set.layers = append(set.layers, adaptedLayer{l, lora})
	}
	return set, cmp.Or(m.checkSaved(set), m.targetTables(set), m.targetExperts(set))
}

// checkSaved refuses a name that also stands for a module around others, all of which peft would look for in the adapter.
func (m *Model) checkSaved(set *adapterSet) error {
	for _, name := range set.ModulesToSave {
		for _, t := range m.fileTensors() {
			if strings.Contains("."+t.name, "."+name+".") && !set.replaces(t.param) {
				return fmt.Errorf("%q also names the module around %s, which cannot be trained whole; give a longer name", name, t.name)
			}
		}
	}
	return nil
}

// addAdapters changes nothing if it fails.
func (m *Model) addAdapters(set *adapterSet) error {
	switch {
	case m.lora != nil:
		return errors.New("the model has adapters already")
	case slices.ContainsFunc(nn.Params(m), func(p *sherd.Param) bool { return shard.UnitOf(bridge.Param(p)) != nil }):
		return errors.New("add adapters before the model is sharded or replicated")
	}
	err := set.check()
	for _, l := range set.layers {
		err = cmp.Or(err, l.lora.check())
	}
	for _, l := range set.experts {
		err = cmp.Or(err, l.lora.check())
	}
	for _, t := range set.tables {
		err = cmp.Or(err, t.lora.check())
	}
	if err != nil {
		return err
	}
	return sherd.Try(func() {
		for _, p := range nn.Params(m) {
			p.SetFrozen(true)
			// Norms and biases are too small to be worth their rounding.
			if ir.IsNarrow(set.BaseDType) && len(p.Shape()) >= 2 && !set.replaces(p) {
				p.SetDType(set.BaseDType)
			}
		}
		for _, t := range set.whole {
			if set.saves(t.name) && !t.exact {
				t.param.SetFrozen(false)
			}
		}
		dropout := m.dropout // in the model's mode
		dropout.Rate = set.Dropout
		for _, l := range set.layers {
			in := l.of.Weight.Shape()[1]
			bound := 1 / math.Sqrt(float64(in))
			a := &adapter{
				a:     sherd.NewParam(m.session, sherd.Uniform(-bound, bound), l.lora.Rank, in),
				b:     sherd.NewParam(m.session, sherd.Init{}, l.rows, l.lora.Rank),
				first: l.first, scale: l.lora.scale(), dropout: dropout,
			}
			l.of.adapters = append(l.of.adapters, a)
		}
		for _, l := range set.experts {
			l.add(m.session, dropout)
		}
		for _, t := range set.tables {
			t.add(m, dropout)
		}
		m.lora = set
		nn.NamedParams(m) // so that errors name the adapters
	})
}

// replaces takes a nil set too.
func (set *adapterSet) replaces(p *sherd.Param) bool {
	return set != nil && slices.ContainsFunc(set.whole, func(t fileTensor) bool { return t.param == p })
}

// wholeTensors lists those of the modules that are no linear layers of a block, such as embeddings and norms. A tied output
// layer is among them.
func (m *Model) wholeTensors() (tensors []fileTensor) {
	renamed := m.config.family().files.renamed
	for _, forms := range m.names.params {
		f := forms[max(slices.IndexFunc(forms, func(f form) bool { return renamed == "" || !strings.Contains(f[0].name, renamed) }), 0)]
		t := f[0]
		// Peft saves a module with its constants, such as a router's correction, which are made after its weight.
		isOfLast := t.exact && len(tensors) > 0 && moduleOf(tensors[len(tensors)-1].name) == moduleOf(t.name)
		if isOfLast || len(f) == 1 && !t.exact && !t.transposed && slices.Contains([]string{"weight", "bias"}, lastPart(t.name)) {
			tensors = append(tensors, t)
		}
	}
	if m.isTied() {
		tensors = append(tensors, fileTensor{name: headName, rowRange: allRows(m.tokens.Weight)})
	}
	return tensors
}

// layerKinds lists the last parts of the names of the blocks' linear layers.
func (m *Model) layerKinds() (kinds []string) {
	for _, l := range m.names.layers {
		if kind := lastPart(l.name); !slices.Contains(kinds, kind) {
			kinds = append(kinds, kind)
		}
	}
	for _, l := range m.names.experts {
		if kind := lastPart(l.name); !slices.Contains(kinds, kind) {
			kinds = append(kinds, kind)
		}
	}
	return kinds
}

// targeted lists the layers whose dotted names end in one of the targets.
func (m *Model) targeted(targets ...string) (layers []fileLayer) {
	for _, l := range m.names.layers {
		if endsInAny(l.name, targets) {
			layers = append(layers, l)
		}
	}
	return layers
}

func endsInAny(name string, ends []string) bool {
	return slices.ContainsFunc(ends, func(end string) bool { return strings.HasSuffix("."+name, "."+end) })
}

const (
	adapterConfigName  = "adapter_config.json"
	adapterWeightsName = "adapter_model.safetensors"
)

// ExportAdapter writes the adapters as a folder that peft loads. Give it a folder of its own.
func (m *Model) ExportAdapter(dir string, opts ExportOptions) error {
	if m.lora == nil {
		return fmt.Errorf("export to %s: the model has no adapters", dir)
	}
	tensors, config := m.adapterTensors(), maps.Clone(m.lora.config)
	for i := range tensors {
		tensors[i].name = peftPrefix + m.lora.place.of(tensors[i].name)
	}
	config["base_model_name_or_path"], config["lora_dropout"] = nil, float(m.lora.Dropout)
	if m.lora.hasParameters() { // peft has no dropout on those, and would refuse to load any
		config["lora_dropout"] = float(0)
	}
	if m.origin != "" {
		config["base_model_name_or_path"] = m.origin
	}
	delete(config, "revision")
	if m.revision != "" {
		config["revision"] = m.revision
	}
	configs := []jsonFile{{adapterConfigName, config}}
	if m.score != nil {
		configs = slices.Insert(configs, 0, jsonFile{classifierFile, m.config.Classifier.fields()})
	}
	return m.export(dir, opts, folder{weightsName: adapterWeightsName, tensors: tensors, configs: configs, rival: configName})
}

// adapterTensors lists what an adapter's file holds, without peftPrefix.
func (m *Model) adapterTensors() (tensors []fileTensor) {
	set := m.lora
	for _, l := range set.layers {
		a := l.adapter()
		tensors = append(tensors,
			fileTensor{name: l.name + ".lora_A.weight", rowRange: allRows(a.a)},
			fileTensor{name: l.name + ".lora_B.weight", rowRange: allRows(a.b)})
	}
	for _, l := range set.experts {
		tensors = append(tensors, l.fileTensors()...)
	}
	for _, t := range set.tables {
		tensors = append(tensors, t.fileTensors(m)...)
	}
	for _, t := range set.whole {
		if slices.ContainsFunc(set.tables, func(adapted adaptedTable) bool { return adapted.name == t.name }) {
			t.name = underAdapter(t.name)
		}
		tensors = append(tensors, t)
	}
	return tensors
}
