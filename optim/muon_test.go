package optim_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/optim"
)

// muonStep returns how a step at the rate 1 moves a parameter of zeros, in a model that computes in a dtype.
func muonStep(t *testing.T, compute sherd.DType, grad []float32, shape []int, rows ...int) (step []float32) {
	testkit.Must(t, dist.Local(1, sherd.Options{Device: testkit.Device()}, func(s *sherd.Session, world *dist.Group) error {
		m := &struct{ P *sherd.Param }{sherd.NewParam(s, sherd.Init{}, shape...)}
		if err := dist.Shard(m, world, dist.Policy{Compute: compute}); err != nil {
			return err
		}
		o := optim.NewMuon([]*sherd.Param{m.P})
		o.LR, o.Momentum = 1, 0
		o.EmulateFloat16()
		if rows != nil {
			o.Divide(m.P, rows...)
		}
		f := s.Compile(sherd.FullGraph())
		for _, finite := range []bool{false, true} { // the first leaves nothing behind
			values := map[bool][]float32{true: grad, false: slices.Repeat([]float32{float32(math.NaN())}, len(grad))}[finite]
			if _, err := f.Run(func() *sherd.Tensor {
				m.P.SetGrad(sherd.From(s, values, shape...))
				o.StepIf(sherd.Scalar(s, finite))
				return nil
			}); err != nil {
				return err
			}
		}
		step = m.P.Local().Floats()
		return nil
	}))
	return step
}

func TestMuonTreatsEachMatrixApart(t *testing.T) {
	const columns = 6
	grad := make([]float32, 2*13*columns)
	for i := range grad {
		grad[i] = float32(math.Sin(float64(i * i)))
	}
	var want []float32
	for _, rows := range []int{9, 2, 2, 9, 2, 2} {
		want = append(want, muonStep(t, sherd.Float32, grad[len(want):][:rows*columns], []int{rows, columns})...)
	}
	testkit.Close(t, "a divided stack", muonStep(t, sherd.Float32, grad, []int{2, 13, columns}, 9, 2, 2), want, 4e-3)
	testkit.Close(t, "the same in a narrow model", muonStep(t, sherd.BFloat16, grad, []int{2, 13, columns}, 9, 2, 2), want, 5e-2)
}

// The iteration maps each singular value by one polynomial, so a diagonal shows it. A tall matrix is scaled by the root of its aspect.
func TestMuonFollowsItsPolynomial(t *testing.T) {
	grad, want := make([]float32, 8*2), make([]float32, 8*2)
	for i, x := range []float64{0.6, 0.8} {
		grad[3*i] = float32(100 * x)
		for range 5 {
			x = 3.4445*x - 4.775*x*x*x + 2.0315*math.Pow(x, 5)
		}
		want[3*i] = float32(-2 * x)
	}
	testkit.Close(t, "the step", muonStep(t, sherd.Float32, grad, []int{8, 2}), want, 5e-2)
	testkit.Close(t, "that of zeros", muonStep(t, sherd.Float32, make([]float32, 4), []int{2, 2}), make([]float32, 4), 0)
}

func TestMuonRefusesWhatIsNoMatrix(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	matrix := sherd.NewParam(s, sherd.Init{}, 4, 4)
	for want, misuse := range map[string]func(){
		"give it to AdamW":  func() { optim.NewMuon([]*sherd.Param{sherd.NewParam(s, sherd.Init{}, 4)}) },
		"cannot be divided": func() { optim.NewMuon([]*sherd.Param{matrix}).Divide(matrix, 3, 2) },
	} {
		if err := sherd.Try(misuse); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// exactStep is the iteration in float64, on a matrix of no more rows than columns that is first rounded as PyTorch rounds it.
func exactStep(grad []float32, rows int) []float64 {
	round := func(x float64) float64 { return float64(ir.FromBFloat16(ir.ToBFloat16(float32(x)))) }
	x, norm, columns := make([]float64, len(grad)), 0.0, len(grad)/rows
	for _, g := range grad {
		norm = math.Hypot(norm, float64(g))
	}
	for i, g := range grad {
		x[i] = round(float64(g) / round(norm))
	}
	for range 5 {
		gram := make([]float64, rows*rows)
		for i := range len(gram) * columns {
			gram[i/columns] += x[i/columns/rows*columns+i%columns] * x[i/columns%rows*columns+i%columns]
		}
		timesGram := func(y []float64) []float64 {
			z := make([]float64, len(y))
			for i := range len(z) * rows {
				z[i/rows] += gram[i/rows/columns*rows+i%rows] * y[i%rows*columns+i/rows%columns]
			}
			return z
		}
		once := timesGram(x)
		for i, twice := range timesGram(once) {
			x[i] = 3.4445*x[i] - 4.775*once[i] + 2.0315*twice
		}
	}
	return x
}

// Matrices of rank 2 and of full rank take turns, and their first singular value stands out less and less.
func TestMuonInANarrowModelIsNoLessExactThanPyTorch(t *testing.T) {
	const rows, count = 8, 64
	for _, columns := range []int{rows, 3 * rows} {
		rng, size := rand.New(rand.NewPCG(1, 2)), rows*columns
		var grad, turned []float32
		for m := range count {
			matrix := make([]float32, size)
			for k := range []int{2, 2 * rows}[m%2] {
				left, weight := rng.Perm(rows), math.Pow(float64(m/2)/(count/2), float64(min(k, 1)))
				for j := range columns {
					right := rng.NormFloat64()
					for i := range rows {
						matrix[i*columns+j] += float32(weight * right * (float64(left[i]) - 3.5))
					}
				}
			}
			for i := range matrix {
				matrix[i] = ir.FromBFloat16(ir.ToBFloat16(matrix[i]))
			}
			grad = append(grad, matrix...)
			for i := range matrix {
				turned = append(turned, matrix[i%rows*columns+i/rows])
			}
		}
		wide, tall := muonStep(t, sherd.BFloat16, grad, []int{count, rows, columns}), muonStep(t, sherd.BFloat16, turned, []int{count, columns, rows})
		asPyTorch := muonStep(t, sherd.Float32, grad, []int{count, rows, columns})
		for m := range count {
			var norm, ofWide, ofTall, ofPyTorch float64
			for i, want := range exactStep(grad[m*size:][:size], rows) {
				norm, ofWide = math.Hypot(norm, want), math.Hypot(ofWide, want+float64(wide[m*size+i]))
				ofTall = math.Hypot(ofTall, want+float64(tall[m*size+i%columns*rows+i/columns])/math.Sqrt(float64(columns/rows)))
				ofPyTorch = math.Hypot(ofPyTorch, want+float64(asPyTorch[m*size+i]))
			}
			if off := max(ofWide, ofTall); !(off <= max(1e-2*norm, ofPyTorch)) {
				t.Errorf("matrix %d of %d columns is off by %.2g, and with PyTorch's rounding by %.2g", m, columns, off/norm, ofPyTorch/norm)
			}
		}
	}
}
