package nn_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

// attend returns attention's output beside the gradients of its operands, which are heads of one projection.
func attend(x *sherd.Tensor, attention func(q, k, v *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
	x = x.Detach().RequireGrad()
	parts := x.Split(2, 4, 2, 2)
	y := attention(parts[0], parts[1], parts[2])
	y.Mul(parts[0].Detach().Sin()).Sum().Backward()
	return sherd.Concat(2, y.Detach(), x.Grad())
}

func TestPackedExamplesAttendAsTheyDoAlone(t *testing.T) {
	for _, opts := range []nn.AttentionOptions{{}, {Causal: true}, {Causal: true, Window: 6}} {
		for _, decomposed := range []bool{false, true} {
			t.Run(fmt.Sprint(opts.Causal, opts.Window, decomposed), func(t *testing.T) {
				s := testkit.Open(t, sherd.Options{})
				x, step := sherd.RandNormal(s, 1, 90, 8, 16), s.Compile(sherd.FullGraph())
				for i, lengths := range [][]int{{1, 0, 70, 19}, {90}, {30, 30, 29, 1, 0}} {
					if i > 0 {
						s.SetStance(sherd.FailOnRecompile)
					}
					got, err := step.Run(func() *sherd.Tensor {
						packed := opts
						packed.Packing = nn.NewPacking(s, lengths)
						if decomposed {
							packed.Mask, packed.Cap = sherd.Zeros(s, sherd.Float32, 90).RequireGrad(), 1e4
						}
						return attend(x, func(q, k, v *sherd.Tensor) *sherd.Tensor { return nn.Attention(q, k, v, packed) })
					})
					testkit.Must(t, err)
					var want []float32
					start := 0
					for _, n := range lengths {
						if n == 0 {
							continue
						}
						alone := nn.AttentionOptions{Causal: opts.Causal}
						if opts.Window > 0 {
							own := sherd.Arange(s, n)
							alone.Mask = own.Unsqueeze(1).Sub(own).Less(sherd.Scalar(s, int32(opts.Window)))
						}
						example := attend(x.Slice(1, start, start+n), func(q, k, v *sherd.Tensor) *sherd.Tensor { return nn.Attention(q, k, v, alone) })
						want, start = append(want, example.Floats()...), start+n
					}
					testkit.Close(t, fmt.Sprint(lengths), got.Floats(), want, 2e-5)
				}
			})
		}
	}
}

func TestAttentionRefusesPackingsAndWindowsThatDoNotFit(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	x := sherd.RandNormal(s, 2, 5, 1, 8)
	row := x.Slice(0, 0, 1)
	for want, call := range map[string]func(){
		"example 1 has the length -1": func() { nn.NewPacking(s, []int{6, -1}) },
		"have 4 positions":            func() { nn.Attention(row, row, row, nn.AttentionOptions{Packing: nn.NewPacking(s, []int{2, 2})}) },
		"a batch of one":              func() { nn.Attention(x, x, x, nn.AttentionOptions{Packing: nn.NewPacking(s, []int{2, 3})}) },
		"needs causal":                func() { nn.Attention(x, x, x, nn.AttentionOptions{Window: 2}) },
	} {
		if err := sherd.Try(call); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
