package cuda

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// recurrence has at each position a product with some parts, and a cell that makes the next product's operand of some others.
type recurrence struct {
	rows, width, parts, operandParts int
	varies, byRows                   bool
}

const positions = 12

var recurrences = []recurrence{
	{rows: 128, width: 1024, parts: 4, operandParts: 1},
	{rows: 128, width: 1024, parts: 1, operandParts: 4, byRows: true},
	{rows: 70, width: 200, parts: 3, operandParts: 1, varies: true},
	{rows: 300, width: 328, parts: 1, operandParts: 3, varies: true, byRows: true},
	{rows: 3, width: 72, parts: 4, operandParts: 1, byRows: true},
	{rows: 512, width: 512, parts: 4, operandParts: 1},
	{rows: 1, width: 40, parts: 2, operandParts: 2},
}

func (r recurrence) String() string {
	return fmt.Sprintf("%dx%d_%d_to_%d", r.rows, r.width, r.operandParts, r.parts)
}

func (r recurrence) build(s *sketch) {
	rows := func(dtype ir.DType, cols int) ir.Val { return s.rows(dtype, r.rows, cols, r.varies) }
	depth, cols := r.operandParts*r.width, r.parts*r.width
	sides := []int{cols, depth}
	if r.byRows {
		slices.Reverse(sides)
	}
	weight, bias := s.input(ir.BFloat16, sides...), s.input(ir.Float32, r.width)
	operand, state := rows(ir.BFloat16, depth), rows(ir.Float32, r.width)
	for range positions {
		y := s.MatMul(operand, weight, !r.byRows, ir.BFloat16)
		sum := s.Add(s.Cast(rows(ir.BFloat16, r.width), ir.Float32), s.Spread(bias, state))
		for i := range r.parts {
			part := s.Cast(s.Slice(y, 1, i*r.width, (i+1)*r.width), ir.Float32)
			sum = s.Add(sum, s.Mul(part, s.Like(part, float64(i+1)/float64(r.parts)/math.Sqrt(float64(depth)))))
		}
		state = s.Add(s.Mul(state, s.Like(state, 0.5)), s.Do(ir.Tanh, sum))
		var next []ir.Val
		for i := range r.operandParts {
			next = append(next, s.Cast(s.Mul(state, s.Like(state, 1.5-0.4*float64(i))), ir.BFloat16))
		}
		operand = next[0]
		if len(next) > 1 {
			operand = s.With(ir.Concat, ir.Attrs{Axis: 1}, next...)
		}
	}
	s.output(operand)
}

func TestCellsAreOneLaunchOnHopperAlone(t *testing.T) {
	for i, r := range recurrences {
		_, result := workload{r.String(), r.build}.compile(t)
		p := result.Plan
		for arch, least := range map[emit.Arch]int{80: 0, 90: positions - 3} {
			steps, err := lowerPlan(p, arch, false, nil)
			must(t, err)
			cells := len(slices.DeleteFunc(slices.Concat(steps...), func(a action) bool { return a.linked == nil }))
			if cells < least || least == 0 && cells > 0 {
				t.Errorf("%v has %d cells on sm_%d", r, cells, arch)
			}
		}
		if i < testenv.Effort(0, 2) {
			openCompiler(t)
			must(t, CompilePlan(p, "sm_90"))
		}
	}
}

func TestCellsEqualTheirSteps(t *testing.T) {
	for _, r := range recurrences {
		t.Run(r.String(), func(t *testing.T) {
			t.Parallel()
			lives := []int{r.rows, r.rows, r.rows} // the last replays a graph
			if r.varies {
				lives = append(lives, 1, r.rows/3)
			}
			expectLinksChangeNothing(t, workload{r.String(), r.build}, lives)
		})
	}
}
