package main

import (
	"encoding/json"
	"errors"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/hub"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/tokenizer"
)

func post(service http.Handler, body string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	service.ServeHTTP(reply, httptest.NewRequest(http.MethodPost, "/embed", strings.NewReader(body)))
	return reply
}

func served(t *testing.T, service http.Handler, texts ...string) []float32 {
	body, err := json.Marshal(request{texts})
	testkit.Must(t, err)
	var got answer
	testkit.Must(t, json.Unmarshal(post(service, string(body)).Body.Bytes(), &got))
	return slices.Concat(got.Embeddings...)
}

func serviceOf(t *testing.T, model string) http.Handler {
	service, err := newService(testkit.Open(t, sherd.Options{}), settings{model: model, length: 256})
	testkit.Must(t, err)
	return service
}

func TestTrainsAlikeOnAnyRanksAndServes(t *testing.T) {
	var results [][]float32
	for _, ranks := range []int{1, 2} {
		set := settings{out: t.TempDir(), steps: 3, batch: 5, length: 64}
		testkit.Must(t, dist.Local(ranks, sherd.Options{Seed: 1}, func(_ *sherd.Session, world *dist.Group) error {
			_, err := train(world, set)
			return err
		}))
		service := serviceOf(t, set.out)
		results = append(results, served(t, service, "a red fox", "", strings.Repeat("long ", 99)))
		testkit.Close(t, "a text alone", served(t, service, "a red fox"), results[ranks-1][:64], 1e-5)
		for _, bad := range []string{"{", `{"texts": []}`, `{"texts": [1]}`} {
			if code := post(service, bad).Code; code != http.StatusBadRequest {
				t.Errorf("%s got the status %d", bad, code)
			}
		}
	}
	testkit.Close(t, "embeddings from two ranks", results[1], results[0], 1e-4)
}

func TestAModelsOwnPoolingIsUsedAndSaved(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	s, pooling := testkit.Open(t, sherd.Options{}), filepath.Join(first, poolingFile)
	world, err := dist.Join(s, dist.Options{})
	testkit.Must(t, err)
	defer world.Close()
	e, err := open(s, settings{length: 16})
	testkit.Must(t, errors.Join(err, e.save(first, world), os.Mkdir(filepath.Dir(pooling), 0o777)))
	testkit.Must(t, os.WriteFile(pooling, []byte(`{"pooling_mode_max_tokens": true}`), 0o666))
	if _, err := open(s, settings{model: first}); err == nil || !strings.Contains(err.Error(), "max_tokens") {
		t.Errorf("a maximum gave %v", err)
	}
	testkit.Must(t, os.WriteFile(pooling, []byte(`{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}`), 0o666))
	e, err = open(s, settings{model: first, length: 16})
	testkit.Must(t, errors.Join(err, e.loadWeights(), e.save(second, world)))
	nn.SetTraining(e.bert, false)
	text, _ := e.encode("fox")
	want := e.Forward(batch(s, []tokenizer.Encoding{text}, 3)).At(1, 0).Normalize(1)
	testkit.Close(t, "the first token's state", served(t, serviceOf(t, second), "fox"), want.Floats(), 1e-5)
}

func TestReadPairs(t *testing.T) {
	for _, c := range []struct{ name, text, failure string }{
		{"p.tsv", "\uFEFFa\tb\r\n\r\nc\td", ""},
		{"p.jsonl", `{"anchor": "a", "positive": "b"}` + "\n" + `{"anchor": "c", "positive": "d"}`, ""},
		{"p.CSV", "id,Positive,Anchor\r\n1,\"b\",a\r\n,,\r\n2,d,c", ""},
		{"p.tsv", "anchor\tpositive\na\tb\t\nc\td\t\n", ""},
		{"p.csv", "a,b\n\"c,d\n", "p.csv:2"},
		{"p.tsv", "a\tb\nc\td\te\n", "p.tsv:2"},
		{"p.jsonl", `{"query": "a"}`, "an anchor and a positive"},
	} {
		path := filepath.Join(t.TempDir(), c.name)
		testkit.Must(t, os.WriteFile(path, []byte(c.text), 0o666))
		got, err := readPairs(path)
		if c.failure == "" && !slices.Equal(got, []pair{{"a", "b"}, {"c", "d"}}) || c.failure != "" && (err == nil || !strings.Contains(err.Error(), c.failure)) {
			t.Errorf("%q gave %v, %v", c.text, got, err)
		}
	}
}

func TestMiniLMEqualsPyTorch(t *testing.T) {
	if testenv.Effort(true, false) {
		t.Skip("it downloads 90 MB, and so runs only with SHERD_TEST_STRICT=1")
	}
	var want struct { // see testdata/make_minilm.py
		Pairs                         []pair
		Before, Hidden, Losses, After []float32
		Changes                       map[string][2]float64
	}
	text, err := os.ReadFile("testdata/minilm.json")
	testkit.Must(t, err)
	testkit.Must(t, json.Unmarshal(text, &want))
	published, err := hub.Download(t.Context(), "sentence-transformers/all-MiniLM-L6-v2", hub.Options{})
	if err != nil {
		testenv.Missing(t, "needs the hub: %v", err)
	}
	testkit.Close(t, "embeddings", served(t, serviceOf(t, published), want.Pairs[1].Anchor, want.Pairs[1].Positive), want.Before, 1e-5)

	tuned, ranks := t.TempDir(), 2
	if testkit.Device() == "cuda" { // ranks that share a GPU must be processes
		ranks = 1
	}
	testkit.Must(t, dist.Local(ranks, sherd.Options{Device: testkit.Device()}, func(s *sherd.Session, world *dist.Group) error {
		r, err := newTrainer(world, settings{model: published, length: 256})
		if err != nil {
			return err
		}
		nn.SetTraining(r.bert, false)
		joined, _ := r.tokenizer.EncodePair(want.Pairs[2].Anchor, want.Pairs[2].Positive, tokenizer.Truncation{})
		hidden := r.Forward(batch(s, []tokenizer.Encoding{joined}, len(joined.IDs)))
		testkit.Close(t, "hidden states", hidden.Slice(2, 0, 16).Floats(), want.Hidden, 2e-5)
		start := map[string][]float32{}
		for _, p := range nn.NamedParams(r.bert) {
			start[p.Name] = dist.Whole(p.Value, p.Value.Local()).Floats()
		}
		loader, err := data.NewLoader(5, func(i int, _ *rand.Rand) ([]tokenizer.Encoding, error) { return r.encodePair(want.Pairs[i]) },
			data.LoaderOptions{Batch: 5, Rank: world.Rank(), Ranks: ranks})
		if err != nil {
			return err
		}
		var losses []float32
		for b := range loader.Batches(0, 3) {
			loss, err := r.step(b, 1e-4)
			if err != nil {
				return err
			}
			losses = append(losses, float32(loss))
		}
		testkit.Close(t, "losses", losses, want.Losses, 2e-5)
		for _, p := range nn.NamedParams(r.bert) {
			var squares, along float64
			for i, x := range dist.Whole(p.Value, p.Value.Local()).Floats() {
				change := float64(x - start[p.Name][i])
				squares, along = squares+change*change, along+change*math.Sin(float64(i))
			}
			// A key's bias has no gradient but rounding, and so hardly moves.
			if w := want.Changes[p.Name]; max(math.Abs(math.Sqrt(squares)-w[0]), math.Abs(along-w[1])) > 1e-3*w[0]+1e-5 {
				t.Errorf("%s has changed by %g and %g, want %g", p.Name, math.Sqrt(squares), along, w)
			}
		}
		return r.save(tuned, world)
	}))
	testkit.Close(t, "tuned embeddings", served(t, serviceOf(t, tuned), want.Pairs[1].Anchor, want.Pairs[1].Positive), want.After, 1e-5)
}
