package optest

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/ref"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

func boundsOf(a *ir.Array) ir.Range {
	if !a.Of.DType.IsInt() {
		return ir.AnyOf(a.Of.DType)
	}
	numbers := make([]int64, len(a.Data))
	for i, x := range a.Data {
		numbers[i] = int64(x)
	}
	return ir.RangeOf(numbers...)
}

// The reference does not wrap around, so where an int32 would, the rule must claim nothing.
func TestRangeRulesHoldTheReferences(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	spans := [][2]float64{{0, 1}, {-1, 0}, {3, 4}, {0, 9}, {1, 9}, {-9, 0}, {-9, 9}, {-101, -98}, {-100, -99}, {1 << 30, 1 << 31}, {-1 << 31, 2 - 1<<31}}
	checked := map[ir.Op]bool{}
	for _, k := range allTrials() {
		dtype := k.out[0].Of.DType
		if k.op.Def().Range == nil || !dtype.IsInt() && !k.op.IsView() {
			continue
		}
		checked[k.op] = true
		for range 200 {
			in, bounded := slices.Clone(k.in), make([]ir.Bounded, len(k.in))
			for i, x := range in {
				of, span := x.Of, spans[random.IntN(len(spans))]
				if k.op.IsView() {
					of.DType, dtype = ir.Int32, ir.Int32
				}
				if isIndex := i == 1 && k.op.Def().Attrs&ir.AttrAxis != 0 && k.op != ir.Concat; of.DType.IsInt() && !isIndex {
					in[i] = ref.Draw(random, ir.Draw{Type: of, Low: span[0], High: span[1]})
				}
				bounded[i] = ir.Bounded{Type: &in[i].Of, Range: boundsOf(in[i])}
			}
			r, got := ir.InferRange(k.op, &k.attrs, bounded, dtype), ref.Apply(k.op, k.attrs, in...)[0].Data
			isOutside := func(x float64) bool {
				return (x < float64(r.Low) || x > float64(r.High)) && (x != ir.Ignore || !r.Ignores)
			}
			isLoose := r.Exact && r.Low <= r.High && (!slices.Contains(got, float64(r.Low)) || !slices.Contains(got, float64(r.High)))
			if r != ir.AnyOf(dtype) && (slices.ContainsFunc(got, isOutside) || isLoose) {
				t.Fatalf("%s of %+v gives %+v, but its elements go from %v to %v", k.name, bounded, r, slices.Min(got), slices.Max(got))
			}
		}
	}
	for op := range ir.Ops {
		if op.Def().Range != nil && !checked[op] {
			t.Errorf("%s has a range rule, but no sample of integers", op)
		}
	}
}

func TestRangesSurviveNoOverflow(t *testing.T) {
	for _, op := range []ir.Op{ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Neg, ir.Abs} {
		x, y := ir.Bounded{Range: ir.RangeOf[int64](math.MinInt64, math.MaxInt64)}, ir.Bounded{Range: ir.RangeOf[int64](-1, 2)}
		if r := ir.InferRange(op, &ir.Attrs{}, []ir.Bounded{x, y}, ir.Int64); r != ir.AnyOf(ir.Int64) {
			t.Errorf("%s gives %+v", op, r)
		}
	}
}

func TestComputedIndicesNeedNoCheckOnTheHost(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	number := func(n int32) *sherd.Tensor { return sherd.Scalar(s, n) }
	anything := sherd.NewState(s, sherd.Int32, 4)
	anything.Set(sherd.From(s, []int32{-7, 3, 1 << 20, 2}))
	scores := sherd.From(s, []float32{0, 1, 0, 2, 0, 0, 0, 0, 3, 0, 4, 0}, 4, 3)
	for name, test := range map[string]struct {
		index  func() *sherd.Tensor
		checks int
		want   []int64
	}{
		"unknown": {func() *sherd.Tensor { return anything.Tensor().Slice(0, 1, 2) }, 1, []int64{3}},
		"a routing slot": {func() *sherd.Tensor {
			expert := scores.ArgMax(1)
			place := expert.OneHot(3).Cast(sherd.Int32).CumSum(0).Gather(1, expert.Unsqueeze(1)).Squeeze(1).Sub(number(1))
			return expert.Mul(number(4)).Add(place.Maximum(number(0)))
		}, 0, []int64{4, 0, 8, 5}},
		"clamped":   {func() *sherd.Tensor { return anything.Tensor().Maximum(number(0)).Minimum(number(11)) }, 0, []int64{0, 3, 11, 2}},
		"remainder": {func() *sherd.Tensor { return anything.Tensor().Mod(number(12)) }, 0, []int64{5, 3, 4, 2}},
		"distance":  {func() *sherd.Tensor { return sherd.Arange(s, 4).Sub(number(2)).Abs().Quo(number(2)) }, 0, []int64{1, 0, 0, 0}},
	} {
		f := s.Compile(sherd.FullGraph())
		got, err := f.Run(func() *sherd.Tensor { return sherd.Arange(s, 12).Take(0, test.index()) })
		testkit.Must(t, err)
		checks := 0
		for _, n := range bridge.Compiled(f).LastCall()[0].Captured.Nodes {
			if n.Op == ir.HostCall {
				checks++
			}
		}
		if checks != test.checks || !slices.Equal(got.Ints(), test.want) {
			t.Errorf("%s: got %v after %d checks, want %v after %d", name, got.Ints(), checks, test.want, test.checks)
		}
	}
	testkit.Must(t, sherd.Try(func() { nn.CrossEntropy(scores, sherd.From(s, []int32{1, nn.Ignore, 0, 2}).Add(number(0))) }))
	if sherd.Try(func() { nn.CrossEntropy(scores, sherd.From(s, []int32{1, nn.Ignore, -5, 2}).Add(number(0))) }) == nil {
		t.Error("a target of -5 passed")
	}
}

func TestRangesOfListsAreExact(t *testing.T) {
	for _, c := range []struct {
		list []int64
		want ir.Range
	}{
		{[]int64{5, 7, 6, ir.Ignore, 5, 9, 8, 2}, ir.Range{Low: 2, High: 9, Exact: true, Ignores: true}},
		{[]int64{-200, 3, ir.Ignore, 1}, ir.Range{Low: -200, High: 3, Exact: true, Ignores: true}},
		{[]int64{0, math.MaxInt64, 4, math.MinInt64}, ir.Range{Low: math.MinInt64, High: math.MaxInt64, Exact: true}},
	} {
		if got := ir.RangeOf(c.list...); got != c.want {
			t.Errorf("the range of %v is %+v", c.list, got)
		}
	}
}
