package models_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/format/safetensors"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
)

// wrap makes a multimodal model of a fixture, with the names of transformers 4, a vision tower and a processor.
func wrap(t *testing.T, name, outer string) string {
	dir := t.TempDir()
	reader, err := safetensors.Open(fixture(name))
	testkit.Must(t, err)
	defer reader.Close()
	infos := []safetensors.Info{{Name: "vision_tower.q_proj.weight", DType: safetensors.F16, Shape: []int{3}}}
	for _, tensor := range reader.Tensors() {
		infos = append(infos, safetensors.Info{Name: "language_model." + tensor.Name, DType: tensor.DType, Shape: tensor.Shape})
	}
	w, err := safetensors.CreateFolder(dir, safetensors.ModelName, infos, 1<<30)
	testkit.Must(t, err)
	for name, values := range readTensors(t, fixture(name)) {
		testkit.Must(t, w.WriteFloat32("language_model."+name, 0, values))
	}
	testkit.Must(t, cmp.Or(w.WriteFloat32(infos[0].Name, 0, []float32{1.0009765625, 2, 3}), w.Finish(), w.Commit()))
	text, err := os.ReadFile(filepath.Join(fixture(name), "config.json"))
	testkit.Must(t, err)
	writeFile(t, dir, "config.json", fmt.Sprintf(`{%s, "vision_config": {"depth": 2}, "text_config": %s}`, outer, text))
	writeFile(t, dir, "preprocessor_config.json", `{"size": 896}`)
	return dir
}

func TestAnExportOfAMultimodalModelHasAllItsParts(t *testing.T) {
	// The output layer has weights of its own, though the outer config ties it by default.
	dir := wrap(t, "mistral", `"model_type": "mistral3", "eos_token_id": [7, 9]`)
	s, m := load(t, dir)
	want := results(t, "mistral")
	testkit.Close(t, "logits", logitsOf(t, s, m, want.ids("ids")[:length]), want["logits"][:length*vocab], 2e-5)
	out := t.TempDir()
	testkit.Must(t, m.Export(out, models.ExportOptions{DType: "bfloat16"}))
	closeTensors(t, readTensors(t, out), readTensors(t, dir), 0)
	wantFiles(t, out, "config.json", "generation_config.json", "model.safetensors", "preprocessor_config.json")
	text, err := os.ReadFile(filepath.Join(out, "config.json"))
	c := open(t, out).Config
	if err != nil || !strings.Contains(string(text), `"depth": 2`) || c.Tied || !slices.Equal(c.EndTokens, []int32{7, 9}) {
		t.Errorf("the config is %s (%v)", text, err)
	}

	_, fresh := load(t, filepath.Join(dir, "config.json"))
	text, err = os.ReadFile(filepath.Join(export(t, fresh), "config.json"))
	if err != nil || strings.Contains(string(text), "vision_config") {
		t.Errorf("fresh weights have no vision tower, but their config is %s (%v)", text, err)
	}
}

func TestGemma4ReadsPlaceholdersAsPadding(t *testing.T) {
	s, whole := load(t, wrap(t, "gemma4_text", `"model_type": "gemma4", "image_token_id": 7, "audio_token_id": 8`))
	var config struct {
		Pad int32 `json:"pad_token_id"`
	}
	testkit.Must(t, json.Unmarshal(readBytes(t, filepath.Join(fixture("gemma4_text"), "config.json")), &config))
	textSession, text := load(t, fixture("gemma4_text"))
	testkit.Close(t, "logits", logitsOf(t, s, whole, []int32{9, 7, 8, 6}), logitsOf(t, textSession, text, []int32{9, config.Pad, config.Pad, 6}), 0)
}

func TestTheEmbeddingsOfEachLayerGrowWithTheVocabulary(t *testing.T) {
	const name = "model.embed_tokens_per_layer.weight"
	src := open(t, fixture("gemma4_text"))
	src.Config.Vocab += 60 // past the spare rows
	m, err := src.Load(testkit.Open(t, sherd.Options{}))
	testkit.Must(t, err)
	out := export(t, m)
	s, again := load(t, out)
	logitsOf(t, s, again, []int32{1, int32(src.Config.Vocab - 1)})
	before, after := readTensors(t, fixture("gemma4_text"))[name], readTensors(t, out)[name]
	testkit.Close(t, "old rows", after[:len(before)], before, 0)
	width := len(after) / src.Config.Vocab
	mean := make([]float32, width)
	for i, x := range before {
		mean[i%width] += x / float32(len(before)/width)
	}
	testkit.Close(t, "a new row", after[len(after)-width:], mean, 1e-6)
}

func TestAMultimodalModelLoadsByItsHubID(t *testing.T) {
	cache, commit := t.TempDir(), strings.Repeat("a", 40)
	t.Setenv("HF_HUB_OFFLINE", "1")
	t.Setenv("HF_HUB_CACHE", cache)
	repo := filepath.Join(cache, "models--us--seeing")
	dir := wrap(t, "mistral", `"model_type": "mistral3", "tie_word_embeddings": true`) // which its weights belie
	testkit.Must(t, cmp.Or(os.CopyFS(filepath.Join(repo, "snapshots", commit), os.DirFS(dir)), os.Mkdir(filepath.Join(repo, "refs"), 0o777)))
	writeFile(t, repo, "refs/main", commit)
	_, m := load(t, "us/seeing")
	out := export(t, m)
	closeTensors(t, readTensors(t, out), readTensors(t, dir), 0)
	wantFiles(t, out, "config.json", "generation_config.json", "model.safetensors", "preprocessor_config.json")
}

func TestALargeExportIsInShardsAndLeavesNoOlderWeights(t *testing.T) {
	dir := copyFixture(t, "llama") // which has three shards, still unread
	testkit.Must(t, cmp.Or(os.Remove(filepath.Join(dir, "gradients.safetensors")), os.Remove(filepath.Join(dir, "results.safetensors"))))
	_, m := load(t, dir)
	two := []string{"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"}
	for _, c := range []struct {
		bytes int64
		files []string
	}{{7000, two}, {0, []string{"model.safetensors"}}, {7000, two}} {
		testkit.Must(t, m.Export(dir, models.ExportOptions{ShardBytes: c.bytes}))
		wantFiles(t, dir, append([]string{"config.json", "generation_config.json"}, c.files...)...)
		closeTensors(t, readTensors(t, dir), readTensors(t, fixture("llama")), 0)
	}
}
