package main

import (
	"encoding/json"
	"fmt"
	"log"
	"math"
	"net/http"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/checkpoint"
	"github.com/sherd-ml/sherd/nn"
)

// The limits of a request.
const (
	mostSignals = 256
	mostBytes   = 1 << 20
	mostHeight  = 1e6
)

type request struct {
	Signals [][]float32 `json:"signals"`
}

type answer struct {
	Shape       string  `json:"shape"`
	Probability float32 `json:"probability"`
}

// service needs no lock: requests share the weights and the compiled function, and change neither.
type service struct {
	model   *model
	forward *sherd.Compiled
}

func newService(s *sherd.Session, weights string) (http.Handler, error) {
	m := newModel(s)
	if err := checkpoint.Import(weights, m); err != nil {
		return nil, err
	}
	nn.SetTraining(m, false)
	routes := http.NewServeMux()
	routes.Handle("POST /classify", &service{m, s.Compile(sherd.FullGraph())})
	return routes, nil
}

func (v *service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	signals, err := readSignals(w, r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	answers, err := v.classify(signals)
	if err != nil {
		log.Print(err)
		http.Error(w, "the model failed", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	if err := json.NewEncoder(w).Encode(answers); err != nil {
		log.Print(err)
	}
}

func readSignals(w http.ResponseWriter, r *http.Request) ([][]float32, error) {
	var body request
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, mostBytes)).Decode(&body); err != nil {
		return nil, fmt.Errorf("cannot read the request: %w", err)
	}
	if n := len(body.Signals); n < 1 || n > mostSignals {
		return nil, fmt.Errorf("send 1 to %d signals, not %d", mostSignals, n)
	}
	for i, signal := range body.Signals {
		if len(signal) != samples {
			return nil, fmt.Errorf("signal %d has %d samples, not %d", i, len(signal), samples)
		}
		if slices.ContainsFunc(signal, func(x float32) bool { return math.Abs(float64(x)) > mostHeight }) {
			return nil, fmt.Errorf("signal %d has a sample beyond %g", i, mostHeight)
		}
	}
	return body.Signals, nil
}

// classify pads the batch to a bucket, so its 256 sizes take 16 compiles.
func (v *service) classify(signals [][]float32) (answers []answer, err error) {
	result, err := sherd.RunBucketed(v.forward, slices.Concat(signals...), []int{len(signals), samples}, []int{0},
		func(x *sherd.Tensor) *sherd.Tensor { return v.model.Forward(x).Softmax(1) })
	if err != nil {
		return nil, err
	}
	defer result.Free()
	err = sherd.Try(func() {
		for probabilities := range slices.Chunk(result.Floats(), len(shapes)) {
			best := slices.Max(probabilities)
			answers = append(answers, answer{shapes[slices.Index(probabilities, best)].name, best})
		}
	})
	return answers, err
}
