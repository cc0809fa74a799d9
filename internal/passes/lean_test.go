package passes_test

import (
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

func TestALargeStepSavesLessAndKeepsItsBits(t *testing.T) {
	const rows, length, width, heads, size, layers = 16, 32, 32, 4, 32, 6
	var grads [2][]float32
	var arenas [2]int64
	for i, leanPast := range []int64{0, 1} {
		s := testkit.Open(t, sherd.Options{})
		var blocks [layers]struct {
			Norm, HeadNorm     *nn.RMSNorm
			QKV, Out, Up, Down *nn.Linear
		}
		for n := range blocks {
			b := &blocks[n]
			b.Norm, b.HeadNorm = nn.NewRMSNorm(s, width), nn.NewRMSNorm(s, size)
			b.QKV, b.Out = nn.NewLinear(s, width, 3*heads*size), nn.NewLinear(s, heads*size, width)
			b.Up, b.Down = nn.NewLinear(s, width, 4*width), nn.NewLinear(s, 4*width, width)
		}
		input := sherd.NewParam(s, sherd.Normal(1), rows, length, width)
		step := s.Compile(sherd.FullGraph(), bridge.Option(func(o *engine.CompileOptions) { o.Passes.LeanPast = leanPast }))
		_, err := step.Run(func() *sherd.Tensor {
			x, rotary := input.Tensor(), nn.NewRotary(sherd.Arange(s, length), nn.RotaryFrequencies(size, 100))
			for _, b := range blocks {
				qkv := b.QKV.Forward(b.Norm.Forward(x)).Reshape(rows, length, -1, size).Split(2, heads, heads, heads)
				q, k := rotary.Forward(b.HeadNorm.Forward(qkv[0])), rotary.Forward(b.HeadNorm.Forward(qkv[1]))
				x = x.Add(b.Out.Forward(nn.Attention(q, k, qkv[2], nn.AttentionOptions{Causal: true}).Reshape(rows, length, -1)))
				x = x.Add(b.Down.Forward(b.Up.Forward(x).SiLU()))
			}
			x.Square().Mean().Backward()
			return nil
		})
		testkit.Must(t, err)
		for _, p := range append(nn.Params(&blocks), input) {
			grads[i] = append(grads[i], p.Grad().Floats()...)
		}
		result, again := bridge.Compiled(step).LastCall()[0].Plan, 0
		for _, nodes := range result.Nodes {
			if slices.ContainsFunc(nodes, func(n *ir.Node) bool { return n.Site.Phase == ir.Recompute }) {
				again++
			}
		}
		// The queries and the keys take one kernel each. The norm and the activation share those of their gradients.
		arenas[i] = result.Plan.ArenaBytes
		if again > 4*layers*i || result.Savings.Recomputed > 0 {
			t.Errorf("%d kernels compute values again, and the plan says that a budget costs %d", again, result.Savings.Recomputed)
		}
	}
	if arenas[1] > arenas[0]*4/5 || !slices.Equal(grads[0], grads[1]) {
		t.Errorf("the arena goes from %d to %d bytes; equal gradients: %t", arenas[0], arenas[1], slices.Equal(grads[0], grads[1]))
	}
}
