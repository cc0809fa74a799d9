//go:build unix

package dense

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/cpu/x86/kernels"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/devicetest"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// crossingMachine crosses its tiles whether or not that pays here, and in Go if it has no AVX2.
func crossingMachine(generated bool) machine {
	if generated && !isa.Refused() && x86.AVX2.Runs() {
		return machine{kernels.Machine{ISA: x86.AVX2, Crosses: true}.Target(), 512 << 10}
	}
	inGo := routine.Portable
	inGo.Crosses = true
	return machine{&inGo, 512 << 10}
}

func TestCrossedProducts(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	d := newStrictDevice(t, crossingMachine(true))
	giving := &givingDevice{strictDevice: newStrictDevice(t, d.machine), rng: rng}
	giving.pools = []*pool.Pool{d.pools[0], d.pools[len(d.pools)-1]}
	for _, i := range testenv.Sample(2, []int{0, 1, 2, 3, 4, 5, 6, 7}) {
		in, transposed := []ir.DType{ir.BFloat16, ir.Float32}[i/4], i%4
		some := func(from, to int) int { return from + rng.IntN(to-from+1) }
		devicetest.MatMulCase(t, d, rng, devicetest.RandomMatMul(rng, 1, some(129, 143), some(128, 160), some(128, 600), in, transposed))
		devicetest.MatMulCase(t, giving, rng, devicetest.RandomMatMul(rng, 1, some(400, 500), some(128, 160), some(289, 320), in, transposed))
		k := devicetest.RandomMatMul(rng, 1, 300, 130, 150, in, transposed)
		k.Varies = plan.Rows
		devicetest.VaryingMatMulCase(t, d, rng, k, some(1, 4), some(9, 127), some(128, 200))
		k = devicetest.RandomMatMul(rng, 1, 131, 130, 900, in, transposed)
		k.Varies = plan.Depth
		devicetest.VaryingMatMulCase(t, d, rng, k, some(1, 7), some(8, 40), some(257, 300))
	}
	devicetest.MatMulCase(t, newStrictDevice(t, crossingMachine(false)), rng, devicetest.RandomMatMul(rng, 1, 129, 130, 137, ir.Float32, 1))
}

// square is the side of the matrices below, which leaves a half round and single steps of the depth.
const square = 139

// squareProduct returns a function that multiplies two matrices, given by their elements. It takes no samples, so each row
// and column must be judged.
func squareProduct(t *testing.T, m machine, wideB bool) func(a, b func(row, col int) float64) (x, y, product []float32) {
	rows := plan.Matrix{Row: square, Col: 1}
	kernel, err := newProduct(&plan.MatMul{Batch: 1, M: square, N: square, K: square, In: ir.Float32, Out: ir.Float32, A: rows, B: rows, C: rows}, m)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = kernel.Close() })
	team, values, args := newTeam(t, 1), make([][]float32, 3), make([]device.Ptr, 3)
	for i := range args {
		values[i], args[i] = filled(t, square*square, 0)
	}
	return func(a, b func(row, col int) float64) (x, y, product []float32) {
		for i := range square * square {
			values[0][i], values[1][i] = float32(a(i/square, i%square)), float32(b(i/square, i%square))
		}
		j := &productJob{product: kernel, team: team, aBase: uintptr(args[0]), bBase: uintptr(args[1]), cBase: uintptr(args[2]), wideB: wideB}
		j.prepare(liveSize(&kernel.MatMul, 0), 1)
		for task := range j.down * j.across {
			j.runTask(0, task)
		}
		return values[0], values[1], slices.Clone(values[2])
	}
}

// normals returns fixed normal numbers.
func normals(seed uint64) func(row, col int) float64 {
	rng, values := rand.New(rand.NewPCG(seed, 0)), make([]float64, square*square)
	for i := range values {
		values[i] = rng.NormFloat64()
	}
	return func(row, col int) float64 { return values[row*square+col] }
}

func pick(first bool, x, y float64) float64 {
	if first {
		return x
	}
	return y
}

// spiked is an element that is large, or tiny, or else near 1 with the sign of x.
func spiked(x float64, isLarge, isTiny bool, large float64) float64 {
	return math.Copysign(1+math.Abs(x)/16, x) * pick(isLarge, large, pick(isTiny, 1e-6, 1))
}

// Each element must be as good as a plain sum promises, which is relative to the sizes of its own terms.
func TestCrossedErrors(t *testing.T) {
	t.Run("wide A", func(t *testing.T) { testCrossedErrors(t, false) })
	t.Run("wide B", func(t *testing.T) { testCrossedErrors(t, true) })
}

func testCrossedErrors(t *testing.T, wideB bool) {
	type matrix = func(row, col int) float64
	x, y, z := normals(1), normals(2), normals(3)
	scale := func(n int) float64 { return math.Pow(10, float64(n%31-15)) }
	multiply := squareProduct(t, crossingMachine(true), wideB)
	for name, operands := range map[string][2]matrix{
		"normal":   {x, y},
		"positive": {func(i, k int) float64 { return math.Abs(x(i, k)) + 3 }, y},
		"scaled rows and columns": {
			func(i, k int) float64 { return x(i, k) * scale(i) }, func(k, j int) float64 { return y(k, j) * scale(j/4) },
		},
		"scaled depth": {func(i, k int) float64 { return x(i, k) * scale(k) }, func(k, j int) float64 { return y(k, j) / scale(k) }},
		"near overflow": {
			func(i, k int) float64 { return x(i, k) * 5e37 }, func(k, j int) float64 { return y(k, j) * 1e-9 },
		},
		"large features with small weights": {
			func(i, k int) float64 { return x(i, k) * pick(k/2 == 3, math.Pow(1.1, float64(i)), 1) },
			func(k, j int) float64 { return y(k, j) * pick(k/2 == 3, 1e-6, 1) },
		},
		// Row by row and panel by panel, these go from passing the check easily to failing it.
		"a large pair against another": {
			func(i, k int) float64 { return spiked(x(i, k), k/2 == 63, k/2 == 62, math.Pow(1.05, float64(i))) },
			func(k, j int) float64 { return spiked(y(k, j), k/2 == 62, k/2 == 63, math.Pow(1.8, float64(j/16))) },
		},
		"a large pair against large single terms": {
			func(i, k int) float64 { return spiked(x(i, k), k/2 == 63, k == 3, math.Pow(1.05, float64(i))) },
			func(k, j int) float64 {
				return spiked(y(k, j), k == 3, k/2 == 63 || k == 2, math.Pow(2.2, float64(j/16)))
			},
		},
		"many large pairs against others": {
			func(i, k int) float64 {
				return spiked(x(i, k), k%8 < 2 && k > 80, k%8 > 5 && k > 80, math.Pow(1.05, float64(i)))
			},
			func(k, j int) float64 {
				return spiked(y(k, j), k%8 > 5 && k > 80, k%8 < 2 && k > 80, math.Pow(1.8, float64(j/16)))
			},
		},
		"heavy tails": {
			func(i, k int) float64 { return x(i, k) * math.Exp(z(i, k)*float64(i)/50) },
			func(k, j int) float64 { return y(k, j) * math.Exp(z(j, k)*float64(j)/100) },
		},
		"disjoint": {
			func(i, k int) float64 { return pick(k%4 == 0, 0, x(i, k)) }, func(k, j int) float64 { return pick(k%4 == 0, y(k, j), 0) },
		},
	} {
		a, b, c := multiply(operands[0], operands[1])
		worst := 0.0
		for i, got := range c {
			var want, magnitude float64
			for k := range square {
				term := float64(a[i/square*square+k]) * float64(b[k*square+i%square])
				want, magnitude = want+term, magnitude+math.Abs(term)
			}
			if float64(got) != want {
				worst = max(worst, math.Abs(float64(got)-want)/magnitude/0x1p-24)
			}
		}
		t.Log(name, worst) //KNOB
		if !(worst < square) {
			t.Errorf("%s: an error is %.0f roundings of its terms, and a plain sum's at most %d", name, worst, square)
		}
	}
}

func TestCrossedRowsKeepToThemselves(t *testing.T) {
	x, y := normals(1), normals(2)
	multiply := squareProduct(t, crossingMachine(true), false)
	_, _, usual := multiply(x, y)
	if _, _, plain := squareProduct(t, machine{kernelsWithoutCrossing(), 512 << 10}, false)(x, y); slices.Equal(usual, plain) {
		t.Fatal("nothing was crossed")
	}
	for _, odd := range []float64{math.NaN(), math.Inf(1), 1e30, 1e4, 0} {
		isOdd := func(row int) bool { return row%7 == 3 || row > 100 && row%2 == 0 }
		_, _, c := multiply(func(i, k int) float64 { return pick(isOdd(i) && k == i, odd, x(i, k)) }, y)
		for i, got := range c {
			if row := i / square; !isOdd(row) && got != usual[i] {
				t.Fatalf("beside rows with %v, row %d has %v, and not %v", odd, row, got, usual[i])
			} else if isOdd(row) && math.IsInf(odd, 1) && float64(got) != odd*y(row, i%square) {
				t.Fatalf("an infinite row gives %v", got)
			}
		}
	}
}

// Zeros in all rows turn the whole product plain, which those rows must not notice.
func TestUncrossedProductsKeepTheBits(t *testing.T) {
	const m, n, k = 133, 137, 600
	rng := rand.New(rand.NewPCG(1, 2))
	for _, in := range []ir.DType{ir.Float32, ir.BFloat16} {
		p, err := newProduct(&plan.MatMul{
			Batch: 1, M: m, N: n, K: k, In: in, Out: ir.Float32,
			A: plan.Matrix{Row: k, Col: 1}, B: plan.Matrix{Row: 1, Col: k}, C: plan.Matrix{Row: n, Col: 1},
		}, crossingMachine(true))
		if err != nil {
			t.Fatal(err)
		}
		_, a := filled(t, m*k, 0)
		_, b := filled(t, n*k, 0)
		c, result := filled(t, m*n, 0)
		fill := func(base device.Ptr, from, to int, least float64) {
			for i := from; i < to; i++ {
				routine.Write(at(uintptr(base), i*in.Size()), in, float32(max(rng.NormFloat64(), least)))
			}
		}
		team, args := newTeam(t, 2), []device.Ptr{a, b, result}
		run := func(crossed bool) []float32 {
			if form, _ := p.forOperands(team, args, liveSize(&p.MatMul, 0)); (form == p) != crossed {
				t.Errorf("%v: crossed is %v", in, !crossed)
			}
			p.Run(team, args, 0, 0)
			return slices.Clone(c[:(m-1)*n])
		}
		fill(a, 0, m*k, 0)
		fill(b, 0, n*k, -9)
		whole := run(false)
		fill(a, m*k-200, m*k, -9)
		if !slices.Equal(whole, run(true)) {
			t.Errorf("%v: a row without zeros changes the others", in)
		}
		_ = p.Close()
	}
}

func kernelsWithoutCrossing() *routine.Target {
	target := *crossingMachine(true).Target
	target.Crosses = false
	return &target
}

// A zero hides its partner wholly, as a causal mask needs, and selections and small integers are exact.
func TestCrossedZeros(t *testing.T) {
	x, y := normals(1), normals(2)
	multiply := squareProduct(t, crossingMachine(true), false)
	lower := func(i, k int) float64 { return pick(k <= i, x(i, k), 0) }
	_, _, usual := multiply(lower, y)
	_, _, changed := multiply(lower, func(k, j int) float64 { return pick(k < 120, y(k, j), 3) })
	if !slices.Equal(usual[:120*square], changed[:120*square]) {
		t.Error("earlier rows depend on later positions")
	}
	whole := func(m func(int, int) float64) func(int, int) float64 {
		return func(i, k int) float64 { return 2*math.Floor(20*m(i, k)) + 1 }
	}
	a, b, c := multiply(whole(x), whole(y))
	for i, got := range c {
		for k := range square {
			got -= a[i/square*square+k] * b[k*square+i%square]
		}
		if got != 0 {
			t.Fatalf("a product of small integers is off by %v", got)
		}
	}
	identity := func(i, k int) float64 { return pick(i == k, 1, 0) }
	if _, b, c := multiply(identity, y); !slices.Equal(b, c) {
		t.Error("selected rows are not exact")
	}
	if a, _, c := multiply(x, identity); !slices.Equal(a, c) {
		t.Error("selected columns are not exact")
	}
}
