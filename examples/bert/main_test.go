package main

import (
	"encoding/json"
	"errors"
	"fmt"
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
	service, err := newService(testkit.Open(t, sherd.Options{}), settings{model: model})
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
	testkit.Must(t, os.WriteFile(filepath.Join(first, lengthFile), []byte(`{"max_seq_length": 3}`), 0o666))
	e, err = open(s, settings{model: first})
	testkit.Must(t, errors.Join(err, e.loadWeights(), e.save(second, world)))
	nn.SetTraining(e.bert, false)
	text, _ := e.encode("fox")
	want := e.Forward(batch(s, []tokenizer.Encoding{text}, 3)).At(1, 0).Normalize(1)
	testkit.Close(t, "the first token's state", served(t, serviceOf(t, second), "foxes"), want.Floats(), 1e-5)
}

func fileOf(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	testkit.Must(t, os.WriteFile(path, []byte(text), 0o666))
	return path
}

func TestReadPairs(t *testing.T) {
	const plain, hard = "[{a? [b] []} {c [d] []}]", "[{a? [b] [x y]} {c [d] []}]"
	for _, c := range []struct{ name, text, columns, want string }{
		{"p.tsv", "\uFEFFa?\tb\r\n\r\nc\td", "", plain},
		{"p.txt", "\xff\xfea\x00?\x00\t\x00b\x00\r\x00c\x00\t\x00d\x00", "", plain},
		{"p.CSV", "id,Positive,Anchor\r\n1,\"b\",a?\r\n,,\r\n2,d,c", "", plain},
		{"p.csv", "Question;Answer\na?;b\n\uFEFFQuestion;Answer\nc;d", "", plain},
		{"p.tsv", "sentence_1\tsentence_2\na?\tb\t\nc\td\t\n", "", plain},
		{"p.csv", "Antwort,Frage\nb,a?\nd,c", "frage,antwort", plain},
		{"p.csv", "b,7,a?\nd,8,c", "3,1", plain},
		{"p.json", `[["a?", "b"], ["c", "d"]]`, "", plain},
		{"p.csv", "query,pos,negative_1,negative_2\na?,b,x,y\nc,d,,", "", hard},
		{"p.csv", "query,pos,neg\na?,b,\"[\"\"x\"\", \"\"y\"\"]\"\nc,d,[]", "", hard},
		{"p.jsonl", `{"anchor": "a?", "positive": "b", "negative": ["x", "y"]}` + "\n" + `{"anchor": "c", "positive": ["d"]}`, "", hard},
		{"p.tsv", "a?\t\"b\" said\nc\td", "", `[{a? ["b" said] []} {c [d] []}]`},
		{"p.tsv", "a?\t\"\"\"b\"\" said\"\nc\td", "", `[{a? ["b" said] []} {c [d] []}]`},

		{"p.csv", "Frage,Antwort\na,b\nc,d", "", "may be a header or a pair"},
		{"p.csv", "Customer Mail,Our Reply\na?,b\nc?,d", "", "may be a header or a pair"},
		{"p.csv", "Search Term,Product Name\nred shoes,Trail Runner\nwarm hat,Wool Cap", "", "may be a header or a pair"},
		{"p.csv", "Their Question,Our Answer\na,b\nc,d", "", "may be a header or a pair"},
		{"p.csv", "Exported on,the 1st of May.\nquery,pos\na,b", "", "is on line 2"},
		{"p.csv", "question,context,answer\na,b,c", "", "has the positive"},
		{"p.csv", "sentence1,sentence2,label\na,b,0", "", `"label" may say otherwise`},
		{"p.csv", "query,pos,neg\na,b,['x']", "", "as Python prints it"},
		{"p.csv", "query,pos\na,b\nc,d", "query,pos,bad", `none of the columns ["bad"]`},
		{"p.csv", "My pairs\nquery,pos\na,b", "", `not ["My pairs"]`},
		{"p.csv", "a?,b,c\nd,e,f", "", "3 columns"},
		{"p.csv", "a?,0\nc,1", "", "only numbers"},
		{"p.csv", "a?,b\n\"c,d\n", "", "line 2"},
		{"p.csv", "caf\xe9?,b", "", "UTF-8"},
		{"p.tsv", "a?\tb\nc\td\te\n", "", "line 2: the row has more cells"},
		{"p.jsonl", `{"query": "a", "pos": "b"}` + "\n\n" + `{"query": "a"}`, "", "line 3: it is unclear"},
		{"p.jsonl", `{"query": "a", "pos": {"text": "b"}}`, "", "is not a text"},
		{"p.json", `[["a?", "b"], ["c", "d"]`, "", "cut short"},
	} {
		var asked []string
		if c.columns != "" {
			asked = strings.Split(c.columns, ",")
		}
		got, _, err := readPairs(fileOf(t, c.name, c.text), asked)
		if err == nil && fmt.Sprint(got) != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q gave %v, %v", c.text, got, err)
		}
	}
}

func TestEveryHardNegativeCountsOnce(t *testing.T) {
	pairs := []pair{{"fox", []string{"den"}, []string{"hen", "owl"}}, {"bee", []string{"hive"}, nil}, {"cat", []string{"mat"}, []string{"rat"}}}
	testkit.Must(t, dist.Local(2, sherd.Options{Seed: 1}, func(s *sherd.Session, world *dist.Group) error {
		r, err := newTrainer(world, settings{length: 16})
		testkit.Must(t, err)
		nn.SetTraining(r.bert, false)
		var texts []tokenizer.Encoding
		for text := range strings.FieldsSeq("fox bee cat den hive mat hen owl rat") {
			e, _ := r.encode(text)
			texts = append(texts, e)
		}
		vectors := r.embed(batch(s, texts, 4)).Split(0, 3, 6)
		want := nn.CrossEntropy(nn.Project(vectors[0], vectors[1]).MulScalar(20), sherd.Arange(s, 3)).Floats()
		loader, err := data.NewLoader(3, func(i int, random *rand.Rand) (item, error) { return r.encodePair(pairs[i], 2, random) },
			data.LoaderOptions{Batch: 3, Rank: world.Rank(), Ranks: 2})
		for b := range loader.Batches(0, 2) { // the second shows that the first left no NaN
			loss, err := r.step(b, 0)
			testkit.Must(t, err)
			testkit.Close(t, "the loss", []float32{float32(loss)}, want, 1e-4)
		}
		return err
	}))
}

func TestMiniLMEqualsPyTorch(t *testing.T) {
	if testenv.Effort(true, false) {
		t.Skip("it downloads 90 MB, and so runs only with SHERD_TEST_STRICT=1")
	}
	var want struct { // see testdata/make_minilm.py
		Pairs                         []struct{ Anchor, Positive string }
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
		loader, err := data.NewLoader(5, func(i int, random *rand.Rand) (item, error) {
			return r.encodePair(pair{anchor: want.Pairs[i].Anchor, positives: []string{want.Pairs[i].Positive}}, 0, random)
		}, data.LoaderOptions{Batch: 5, Rank: world.Rank(), Ranks: ranks})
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
