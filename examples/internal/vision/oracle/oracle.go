// Package oracle has the tests that the examples resnet and vit share.
package oracle

import (
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/examples/internal/vision"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

//go:embed testdata/*.json
var records embed.FS

// record is what testdata/make_published.py writes. A change is a tensor's length, and its product with a fixed direction.
type record struct {
	Images         int
	Logits, Losses []float64
	Changes        map[string][2]float64
	// Stray, for a record in float64, is the largest part of a change by which PyTorch's own float32 differs from it.
	Stray float64
}

// Compare holds a published model on two ranks to PyTorch's logits, and to its losses and weights in three steps. Ranks that
// share a GPU must be processes, so there it takes one.
func Compare(name string, build vision.Builder, folder, device string) error {
	var want record
	text, err := records.ReadFile("testdata/" + name + ".json")
	if err = errors.Join(err, json.Unmarshal(text, &want)); err != nil {
		return err
	}
	ranks := 2
	if device == "cuda" {
		ranks = 1
	}
	return dist.Local(ranks, sherd.Options{Device: device}, func(s *sherd.Session, world *dist.Group) error {
		n, err := vision.Open(world, build, folder, len(want.Logits))
		if err != nil {
			return err
		}
		start, f := tensorsOf(n.Model), s.Compile(sherd.FullGraph())
		nn.SetTraining(n.Model, false)
		logits, err := f.Run(func() (logits *sherd.Tensor) {
			s.NoGrad(func() { logits = nn.Call(n.Model, images(s, 0, 1)) })
			return logits
		})
		if err != nil {
			return err
		}
		faults := []error{differ("logit", logits.Floats(), want.Logits, 0)}

		nn.SetTraining(n.Model, true)
		opt, first, end := optim.NewSGD(nn.Params(n.Model)), want.Images*world.Rank()/ranks, want.Images*(world.Rank()+1)/ranks
		opt.LR, opt.Momentum = 1e-4, 0.9
		var losses []float32
		for range want.Losses {
			loss, err := f.Run(func() *sherd.Tensor {
				classes := sherd.Arange(s, want.Images).Slice(0, first, end).MulScalar(300)
				loss := nn.CrossEntropyWith(nn.Call(n.Model, images(s, first, end)), classes, nn.CrossEntropyOptions{Smoothing: 0.1})
				loss.Backward()
				opt.Step()
				return world.AllReduce(loss.Detach().MulScalar(float64(end-first)/float64(want.Images)), dist.Sum)
			})
			if err != nil {
				return err
			}
			losses = append(losses, float32(loss.Item()))
		}
		return errors.Join(append(faults, differ("loss", losses, want.Losses, want.Stray), want.checkChanges(start, tensorsOf(n.Model)))...)
	})
}

func images(s *sherd.Session, first, end int) *sherd.Tensor {
	const size = 3 * 224 * 224
	pixels := make([]float32, (end-first)*size)
	for i := range pixels {
		at := float64(first*size + i)
		pixels[i] = float32(math.Sin(at*at*1e-6) + math.Cos(at*0.01))
	}
	return sherd.From(s, pixels, end-first, 3, 224, 224)
}

func tensorsOf(model any) map[string][]float32 {
	tensors := map[string][]float32{}
	for _, p := range nn.NamedParams(model) {
		whole := dist.Whole(p.Value, p.Value.Local())
		tensors[p.Name] = whole.Floats()
		whole.Free()
	}
	for _, state := range nn.NamedStates(model) {
		tensors[state.Name] = state.Value.Tensor().Floats()
	}
	return tensors
}

// differ also allows a part of each number's distance from the first.
func differ(what string, got []float32, want []float64, stray float64) error {
	for i, y := range want {
		if !(math.Abs(float64(got[i])-y) <= 1e-4+stray*math.Abs(y-want[0])) {
			return fmt.Errorf("%s %d is %.7g, want %.7g", what, i, got[i], y)
		}
	}
	return nil
}

func (r *record) checkChanges(before, after map[string][]float32) (faults error) {
	var direction []float64
	for name, want := range r.Changes {
		var squares, along float64
		for i, x := range after[name] {
			if i == len(direction) {
				direction = append(direction, math.Sin(float64(i)))
			}
			change := float64(x) - float64(before[name][i])
			squares, along = squares+change*change, along+change*direction[i]
		}
		// The floor is a weight's last digit, to which so small a change is rounded.
		if off := max(math.Abs(math.Sqrt(squares)-want[0]), math.Abs(along-want[1])); after[name] == nil || !(off <= (1e-3+2*r.Stray)*want[0]+1e-6) {
			faults = errors.Join(faults, fmt.Errorf("%s has changed by %.6g and %.6g, want %g", name, math.Sqrt(squares), along, want))
		}
	}
	return faults
}
