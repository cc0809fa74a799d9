package passes_test

import (
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/passes/lower"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

// planLikeEager returns the plan of a loss and its backward pass, whose gradients must equal the eager ones.
func planLikeEager(t *testing.T, s *sherd.Session, model any, tolerance float64, loss func() *sherd.Tensor) *passes.Result {
	gradients := func() (all []float32) {
		for _, p := range nn.Params(model) {
			all = append(all, p.Grad().Floats()...)
			p.SetGrad(nil)
		}
		return all
	}
	loss().Backward()
	want, step := gradients(), s.Compile(sherd.FullGraph())
	_, err := step.Run(func() *sherd.Tensor {
		loss().Backward()
		return nil
	})
	testkit.Must(t, err)
	testkit.Close(t, "the gradients", gradients(), want, tolerance)
	return bridge.Compiled(step).LastCall()[0].Plan
}

func TestAPositionOfAGRUIsAProductAndALoop(t *testing.T) {
	const positions = 12
	s := testkit.Open(t, sherd.Options{})
	layer, x := nn.NewGRU(s, 5, 16, nn.RecurrentOptions{}), sherd.RandNormal(s, 4, positions, 5)
	result := planLikeEager(t, s, layer, 1e-4, func() *sherd.Tensor { return layer.Forward(x).Square().Sum() })
	pairs := 0
	for i := range len(result.Nodes) - 2 {
		if result.Nodes[i][0].Op == ir.MatMul && result.Nodes[i+1][0].Op != ir.MatMul && result.Nodes[i+2][0].Op == ir.MatMul {
			pairs++
		}
	}
	if pairs < 2*(positions-3) {
		t.Errorf("only %d products of %d positions, both ways, have one step before the next", pairs, positions)
	}
}

func TestOddSidesAndTransposedScoresKeepTheirGradients(t *testing.T) {
	if testkit.Device() != "cuda" {
		t.Skip("only a GPU pads them")
	}
	s := testkit.Open(t, sherd.Options{})
	layers := []*nn.Linear{nn.NewLinear(s, 11, 64), nn.NewLinear(s, 75, 72), nn.NewLinear(s, 72, 3), nn.NewLinear(s, 3, 9000)}
	x := sherd.RandNormal(s, 1024, 67, 11)
	planLikeEager(t, s, layers, 0.02, func() (loss *sherd.Tensor) {
		s.Autocast(sherd.BFloat16, func() {
			h := layers[1].Forward(sherd.Concat(2, x, layers[0].Forward(x).Tanh().Cast(sherd.Float32))).Reshape(1024, 67, 3, 24).Transpose(1, 2)
			h = h.MatMul(h.Sin().Transpose(2, 3)).Softmax(3).MatMul(h).Transpose(1, 2).Reshape(-1, 72)
			scores, own := layers[3].Forward(layers[2].Forward(h).Slice(0, 0, 2048)), sherd.Arange(s, 2048)
			loss = nn.CrossEntropy(scores, own).Add(nn.CrossEntropy(scores.Slice(1, 0, 2048).Transpose(0, 1), own)).MulScalar(50)
		})
		return loss
	})
}

func TestWeightedMessagesAreNeverStored(t *testing.T) {
	const heads, size = 4, 32
	nodes := 64
	if testkit.Device() == "cuda" { // only an array that outgrows the cache is taken head by head
		nodes = 40_000
	}
	s, edges := testkit.Open(t, sherd.Options{}), 16*nodes
	params := []*sherd.Param{sherd.NewParam(s, sherd.Normal(1), nodes, heads, size), sherd.NewParam(s, sherd.Normal(1), edges, heads, 1)}
	from, to := sherd.RandInt(s, 0, nodes, edges), sherd.RandInt(s, 0, nodes, edges, 1, 1)
	result := planLikeEager(t, s, params, 1e-3, func() *sherd.Tensor {
		x := params[0].Tensor().Tanh()
		return x.ScatterAdd(0, to, x.Take(0, from).Mul(params[1].Tensor().Sigmoid())).Sin().Sum()
	})
	if slices.ContainsFunc(result.Buffers, func(b lower.Buffer) bool { return b.Bytes >= int64(edges*heads*size*4) }) {
		t.Error("a buffer has room for all the messages")
	}
}

func TestAGPUMakesLogitsOnceAndSumsTheirColumnsApart(t *testing.T) {
	const rows = 10_000
	result := planOf(t, "cuda", func(s *sherd.Session) func() *sherd.Tensor {
		head := nn.NewLinear(s, 16, rows)
		return func() *sherd.Tensor {
			scores, own := head.Forward(sherd.Rand(s, rows, 16)), sherd.Arange(s, rows)
			nn.CrossEntropy(scores, own).Add(nn.CrossEntropy(scores.Transpose(0, 1), own)).Backward()
			return nil
		}
	})
	products := 0
	for _, step := range result.Plan.Steps {
		switch k := step.Kernel.(type) {
		case *plan.MatMul:
			products++
		case *plan.Loop:
			reduces := slices.ContainsFunc(k.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Reduce })
			if reduces && k.Cols == rows && (k.Group > 0 || slices.ContainsFunc(k.Args, func(a loop.Arg) bool { return a.Col > 1 })) {
				t.Errorf("a loop reduces long rows that it reads or sums as columns: %+v", k.Args)
			}
		}
	}
	if products != 2 {
		t.Errorf("the layer and its gradient take %d products", products)
	}
}
