package models_test

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/format/safetensors"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

func fromBitsAndBytes(name string) string { return filepath.Join("testdata", "quantized", name) }

func TestCodesAndScalesEqualThoseOfBitsAndBytes(t *testing.T) {
	s, want := testkit.Open(t, sherd.Options{}), readTensors(t, fromBitsAndBytes("matrices.safetensors"))
	for name, columns := range map[string]int{"even": 128, "spanning": 96, "odd": 19, "ties": 64} {
		for q, sizes := range map[sherd.Quantization]struct{ bits, block int }{sherd.NF4: {4, 64}, sherd.Int8: {8, columns}} {
			p, perWord := sherd.NewParam(s, sherd.Values(want[name]), len(want[name])/columns, columns), 32/sizes.bits
			p.Quantize(q)
			parts, prefix := nn.Params(p), name+"."+q.String()
			words, scales, groups := parts[0].Local().Ints(), parts[1].Local().Floats(), parts[1].Shape()[1]
			for i, wanted := range want[prefix+".codes"] {
				row, column := i/columns, i%columns
				code := uint8(words[row/perWord*columns+column]>>(row%perWord*sizes.bits)) & (1<<sizes.bits - 1)
				scale := scales[row*groups+column*groups/columns]
				if float32(int8(code)) != wanted || scale != want[prefix+".scales"][i/sizes.block] {
					t.Fatalf("%s[%d] has the code %d and the scale %g, want %g and %g", prefix, i, code, scale, wanted, want[prefix+".scales"][i/sizes.block])
				}
			}
		}
	}
}

func TestCheckpointsOfBitsAndBytesLoad(t *testing.T) {
	ids := []int32{3, 1, 4, 1, 5, 9, 2, 6}
	again := map[string]sherd.Quantization{"llama_nf4": sherd.NF4, "llama_nf4_double": sherd.NF4, "gpt2_nf4": sherd.NF4, "llama_int8": sherd.Int8}
	for name, want := range readTensors(t, fromBitsAndBytes("logits.safetensors")) {
		s, m := load(t, fromBitsAndBytes(name))
		widened := readTensors(t, export(t, m))
		testkit.Close(t, name, logitsOf(t, s, m, ids), want, 2e-5)
		if again[name] == 0 {
			continue
		}
		// Quantising loses nothing more of such weights, and makes the same of the plain ones.
		sources := []string{name}
		if plain, is := map[string]string{"llama_nf4": "llama", "gpt2_nf4": "gpt2"}[name]; is {
			sources = append(sources, plain)
		}
		for _, source := range sources {
			s, m := load(t, fromBitsAndBytes(source))
			testkit.Must(t, m.Quantize(again[name]))
			closeTensors(t, readTensors(t, export(t, m)), widened, 0)
			testkit.Close(t, source, logitsOf(t, s, m, ids), want, 2e-5)
		}
	}
}

func TestDamagedCheckpointOfBitsAndBytesIsRefused(t *testing.T) {
	const name = "model.layers.0.mlp.up_proj.weight"
	from, err := safetensors.Open(fromBitsAndBytes("llama_nf4_double"))
	testkit.Must(t, err)
	defer from.Close()
	for _, lacking := range []string{name, name + ".absmax", name + ".nested_absmax", name + ".quant_map"} {
		kept := slices.DeleteFunc(from.Tensors(), func(each *safetensors.Tensor) bool { return each.Name == lacking })
		var infos []safetensors.Info
		for _, each := range kept {
			infos = append(infos, each.Info)
		}
		dir := t.TempDir()
		out, err := safetensors.CreateFolder(dir, safetensors.ModelName, infos, 1<<30)
		testkit.Must(t, err)
		for _, each := range kept {
			data := make([]byte, each.Bytes())
			testkit.Must(t, each.ReadRaw(data, 0))
			testkit.Must(t, out.WriteRaw(each.Name, 0, data))
		}
		testkit.Must(t, out.Commit())
		damaged, err := safetensors.Open(dir)
		testkit.Must(t, err)
		wantError(t, damaged.WidenBitsAndBytes(), lacking)
		testkit.Must(t, damaged.Close())
	}
}

// quantizedRun trains adapters on a quantised model, and returns its merged export.
func quantizedRun(t *testing.T, source *models.Source, q sherd.Quantization, how strategy, isData bool) (merged, adapter string) {
	merged, adapter = t.TempDir(), t.TempDir()
	onRanks(t, how.ranks, func(s *sherd.Session, world *dist.Group) error {
		m, err := source.Load(s)
		testkit.Must(t, err)
		nn.SetTraining(m, false)
		testkit.Must(t, m.AddLoRA(models.LoRA{Rank: 2}))
		testkit.Must(t, m.Quantize(q))
		testkit.Must(t, how.apply(s, m, world))
		rank, ranks := 0, 1
		if isData {
			rank, ranks = world.Rank(), world.Size()
		}
		testkit.Must(t, train(s, m, rank, ranks))
		testkit.Must(t, m.ExportAdapter(adapter, models.ExportOptions{Group: world}))
		return m.Export(merged, models.ExportOptions{Group: world})
	})
	return merged, adapter
}

func TestQuantizedModelsGiveOneResultOnAnyLayout(t *testing.T) {
	byTensor := strategy{"tensor", 2, func(_ *sherd.Session, m *models.Model, world *dist.Group) error {
		mesh, err := dist.NewMesh(world, dist.Dim{Name: "tensor", Size: 2})
		if err != nil {
			return err
		}
		return mesh.Place(m, m.Marks(mesh, "tensor"))
	}}
	type trial struct {
		model string
		q     sherd.Quantization
		how   strategy
	}
	var trials []trial
	for _, how := range append([]strategy{byTensor}, strategies[:4]...) {
		for i, model := range []string{fromBitsAndBytes("llama"), fixture("gpt_oss"), fixture("gpt2"), fixture("qwen3_5_moe_text")} {
			trials = append(trials, trial{model, []sherd.Quantization{sherd.NF4, sherd.Int8}[(i+len(trials)/4)%2], how})
		}
	}
	alone := map[[2]any]tensors{}
	for _, each := range testenv.Sample(9, trials) {
		t.Run(filepath.Base(each.model)+"/"+each.q.String()+"/"+each.how.name, func(t *testing.T) {
			source, key := open(t, each.model), [2]any{each.model, each.q}
			if alone[key] == nil {
				merged, _ := quantizedRun(t, source, each.q, reference, true)
				alone[key] = readTensors(t, merged)
			}
			merged, _ := quantizedRun(t, source, each.q, each.how, each.how.name != "tensor")
			closeTensors(t, readTensors(t, merged), alone[key], 2e-5)
		})
	}
}

func TestAdapterOfAQuantizedModelLoadsInPeft(t *testing.T) {
	testenv.Slow(t, "starting transformers")
	merged, adapter := quantizedRun(t, open(t, fromBitsAndBytes("llama")), sherd.NF4, strategies[0], true)
	python(t, "make_bitsandbytes.py", fromBitsAndBytes("llama"), adapter, merged)
}
