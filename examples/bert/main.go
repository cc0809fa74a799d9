// Command bert trains a BERT to embed texts, so that the two of a pair lie close together, and serves the embeddings.
// With no arguments it trains a small one on pairs that it makes. It can also start from a published model and your file:
//
//	go build ./examples/bert
//	sherd run --ranks 2 -- ./bert -model sentence-transformers/all-MiniLM-L6-v2 -data pairs.tsv -out tuned
//	./bert serve -model tuned &
//	curl -d '{"texts": ["How do I reset my password?"]}' localhost:8080/embed
//
// The file is a table, with tabs, commas or semicolons, or it has JSON objects such as
//
//	{"anchor": "...", "positive": "...", "negatives": ["...", "..."]}
//
// Columns and fields are known by their usual names, such as query, question, answer, passage, pos or negative_1, and -columns picks
// any others. A table of two columns needs no header. Hard negatives are optional, and of several positives each pass draws one.
// The program stops where it could misread a file: at a first row that may be a header or a pair, or at a column of labels or scores.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
)

type settings struct {
	model, data, out     string
	steps, batch, length int
	negatives            int
	columns              []string
	lr                   float64
}

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	var set settings
	flags := flag.NewFlagSet("bert [serve]", flag.ExitOnError)
	flags.StringVar(&set.model, "model", "", "a BERT's folder or hub id; by default, a small new one")
	flags.StringVar(&set.data, "data", "", "a file of pairs of texts; by default, pairs that it makes")
	flags.Func("columns", "those of the anchor, the positive and any negatives: names such as q,a, or without a header numbers such as 1,2", func(list string) error {
		set.columns = strings.Split(list, ",")
		if len(set.columns) < 2 {
			return errors.New("it needs two or more, with commas between them")
		}
		return nil
	})
	flags.IntVar(&set.negatives, "negatives", 4, "the most hard negatives of a pair in one step; each pass draws them anew")
	flags.StringVar(&set.out, "out", "", "the folder to save the model in")
	flags.IntVar(&set.steps, "steps", 0, "how many steps to train; by default, one pass over the pairs")
	flags.IntVar(&set.batch, "batch", 32, "the pairs in a step, over all ranks")
	flags.IntVar(&set.length, "length", 0, "the most tokens of a text; by default, as many as the model takes in sentence-transformers")
	flags.Float64Var(&set.lr, "lr", 0, "the peak learning rate; by default 2e-5, or 2e-3 for a new model")
	device := flags.String("device", "cpu", "cpu or cuda")
	address := flags.String("address", "localhost:8080", "where to serve")
	serves := len(args) > 0 && args[0] == "serve"
	if serves {
		args = args[1:]
	}
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 || serves && set.model == "" || set.steps < 0 || set.negatives < 0 || set.batch < 2 || set.length != 0 && set.length < 3 {
		return errors.New("usage: bert [flags], or bert serve -model M; a batch has at least 2 pairs, and a text 3 tokens")
	}
	s, err := sherd.NewSession(sherd.Options{Device: *device, Seed: 1})
	if err != nil {
		return err
	}
	defer s.Close()

	if serves {
		service, err := newService(s, set)
		if err != nil {
			return err
		}
		log.Printf("serving POST http://%s/embed", *address)
		return (&http.Server{Addr: *address, Handler: service, ReadTimeout: 10 * time.Second}).ListenAndServe()
	}
	world, err := dist.Join(s, dist.Options{})
	if err != nil {
		return err
	}
	losses, err := train(world, set)
	if err != nil {
		world.Fail(err)
		return err
	}
	if err := world.Close(); err != nil || world.Rank() > 0 {
		return err
	}
	line, err := json.Marshal(map[string]float64{"first_loss": losses[0], "last_loss": losses[len(losses)-1]})
	fmt.Println(string(line))
	return err
}
