// Command classifier trains a network to tell the shape of a noisy wave, and then serves it over HTTP.
//
//	go run ./examples/classifier train
//	go run ./examples/classifier serve &
//	curl -d '{"signals": [[1,1,1,1,-1,-1,-1,-1,1,1,1,1,-1,-1,-1,-1,1,1,1,1,-1,-1,-1,-1,1,1,1,1,-1,-1,-1,-1]]}' localhost:8080/classify
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/checkpoint"
)

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	flags := flag.NewFlagSet("classifier", flag.ExitOnError)
	device := flags.String("device", "cpu", "cpu or cuda")
	weights := flags.String("weights", "classifier.safetensors", "the file that train writes and serve reads")
	steps := flags.Int("steps", 1000, "how many steps to train")
	address := flags.String("address", "localhost:8080", "where to serve")
	if len(args) == 0 || args[0] != "train" && args[0] != "serve" {
		return errors.New("usage: classifier train|serve [flags]; -h after either lists the flags")
	}
	if err := flags.Parse(args[1:]); err != nil {
		return err
	}
	s, err := sherd.NewSession(sherd.Options{Device: *device, Seed: 1})
	if err != nil {
		return err
	}
	defer s.Close()

	if args[0] == "train" {
		m, err := train(s, *steps)
		if err != nil {
			return err
		}
		return checkpoint.Export(*weights, nil, m)
	}
	service, err := newService(s, *weights)
	if err != nil {
		return fmt.Errorf("cannot load the weights that train writes: %w", err)
	}
	log.Printf("serving POST http://%s/classify", *address)
	return (&http.Server{Addr: *address, Handler: service, ReadTimeout: 10 * time.Second}).ListenAndServe()
}
