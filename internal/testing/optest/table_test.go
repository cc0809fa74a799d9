package optest

import (
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/ref"
)

// trial is a sample of an op with its operands drawn, and what the reference makes of them.
type trial struct {
	name    string
	op      ir.Op
	attrs   ir.Attrs
	in, out []*ir.Array
	seed    *ir.Array   // the gradient of the first result, or nil if the op has none
	grads   []*ir.Array // for each operand, or nil
}

// unsampled says where the ops without samples are tested.
func unsampled(op ir.Op) string {
	switch {
	case op == ir.Input || op == ir.Slot:
		return "every trial has them"
	case op == ir.AttentionGrad:
		return "it is Attention's gradient"
	case slices.Contains(fp8Ops, op):
		return "the reference rounds nothing; see fp8_test.go"
	case op == ir.HostCall:
		return "it needs Go code"
	case op.IsCollective():
		return "it needs ranks"
	}
	return ""
}

// isSetting reports whether a float operand gets no gradient, by design.
func isSetting(op ir.Op, a *ir.Attrs, operand int) bool {
	switch op {
	case ir.Norm:
		return operand == 1
	case ir.Rotary, ir.Dropout:
		return operand >= 1
	case ir.Attention:
		return operand > 3 || operand == 3 && !a.Has(ir.WithSinks)
	}
	return false
}

func newTrial(name string, op ir.Op, sample ir.Sample, random *rand.Rand) *trial {
	k := &trial{name: name, op: op, attrs: sample.Attrs}
	for _, draw := range sample.Operands {
		k.in = append(k.in, ref.Draw(random, draw))
	}
	k.out = ref.Apply(op, k.attrs, k.in...)
	isFloat := func(a *ir.Array) bool { return a.Of.DType.IsFloat() }
	if op.Def().Grad != nil && isFloat(k.out[0]) && slices.ContainsFunc(k.in, isFloat) {
		k.seed = ref.Draw(random, ir.Draw{Type: k.out[0].Of, Low: -1, High: 1})
		k.grads = make([]*ir.Array, len(k.in))
		for operand, x := range k.in {
			if isFloat(x) && !isSetting(op, &k.attrs, operand) {
				k.grads[operand] = ref.Gradient(op, k.attrs, k.in, k.out, k.seed, operand)
			}
		}
	}
	return k
}

var trials = sync.OnceValue(func() map[ir.Op][]*trial {
	byOp := map[ir.Op][]*trial{}
	for op := range ir.Ops {
		if op.Def().Samples == nil {
			continue
		}
		for i, sample := range op.Def().Samples() {
			random := rand.New(rand.NewPCG(uint64(crc32.ChecksumIEEE([]byte(op.String()))), uint64(i)))
			byOp[op] = append(byOp[op], newTrial(fmt.Sprintf("%s#%d", op, i), op, sample, random))
		}
	}
	return byOp
})

func allTrials() (all []*trial) {
	for op := range ir.Ops {
		all = append(all, trials()[op]...)
	}
	return all
}

func TestEveryOpIsComplete(t *testing.T) {
	for op := range ir.Ops {
		def, exempt := op.Def(), unsampled(op) != ""
		differentiated := slices.ContainsFunc(trials()[op], func(k *trial) bool { return k.seed != nil })
		for lack, lacks := range map[string]bool{
			"a class":                   def.Class == ir.Unknown,
			"a rule for its dimensions": def.Dims == nil && op != ir.Input && op != ir.Slot && op != ir.HostCall && op != ir.AllToAllRows,
			"a type rule":               def.Infer == nil,
			"either a gradient rule or the reason for none": (def.Grad == nil) == (def.NoGrad == ""),
			"a decomposition":            op.IsComposite() && def.Decompose == nil,
			"a reference":                !op.IsComposite() && !exempt && def.Reference == nil,
			"samples":                    !exempt && len(trials()[op]) == 0,
			"a sample that has gradient": !exempt && def.Grad != nil && !differentiated,
		} {
			if lacks {
				t.Errorf("op %d (%s) lacks %s", op, op, lack)
			}
		}
	}
}

func TestDecompositionsKeepTheirTypes(t *testing.T) {
	for _, k := range allTrials() {
		var in []*ir.Type
		for _, array := range k.in {
			in = append(in, &array.Of)
		}
		want, err := ir.Infer(k.op, &k.attrs, in)
		if err != nil || !slices.EqualFunc(want, k.out, func(t ir.Type, a *ir.Array) bool { return t == a.Of }) {
			t.Errorf("%s: the type rule gives %v and %v, which the results do not match", k.name, want, err)
		}
	}
}

func dot(x, y []float64) (sum float64) {
	for i := range x {
		sum += x[i] * y[i]
	}
	return sum
}

// slope is the central difference of the weighted first result, along a direction of an operand.
func (k *trial) slope(operand int, direction []float64) float64 {
	const step = 1e-7
	at := func(distance float64) []float64 {
		in, moved := slices.Clone(k.in), &ir.Array{Of: k.in[operand].Of, Data: slices.Clone(k.in[operand].Data)}
		for i := range moved.Data {
			moved.Data[i] += distance * direction[i]
		}
		in[operand] = moved
		return ref.Apply(k.op, k.attrs, in...)[0].Data
	}
	ahead, behind := at(step), at(-step)
	for i := range ahead {
		ahead[i] -= behind[i]
	}
	return dot(ahead, k.seed.Data) / (2 * step)
}

func TestGradientRulesMatchFiniteDifferences(t *testing.T) {
	for _, k := range allTrials() {
		random := rand.New(rand.NewPCG(1, 2))
		for operand, grad := range k.grads {
			x := k.in[operand]
			if !x.Of.DType.IsFloat() || isSetting(k.op, &k.attrs, operand) {
				continue
			}
			if grad == nil || grad.Of.Shape != x.Of.Shape {
				t.Errorf("%s: operand %d has no gradient of its shape", k.name, operand)
				continue
			}
			// A random direction weighs every element, so an error in any of them shows.
			for range 3 {
				direction := ref.Draw(random, ir.Draw{Type: ir.Type{DType: ir.Float32, Shape: x.Of.Shape}, Low: -1, High: 1}).Data
				for i, value := range x.Data {
					if k.op == ir.Floor && value == math.Floor(value) { // a jump has no slope
						direction[i] = 0
					}
				}
				if got, want := dot(grad.Data, direction), k.slope(operand, direction); !(math.Abs(got-want) <= 1e-6*(1+math.Abs(want))) {
					t.Errorf("%s: the rule gives operand %d a slope of %g, want %g", k.name, operand, got, want)
				}
			}
		}
	}
}

func TestAdamWFlushesVanishingMoments(t *testing.T) {
	vector := func(data ...float64) *ir.Array {
		return &ir.Array{Of: ir.Type{DType: ir.Float32, Shape: ir.Dims(len(data))}, Data: data}
	}
	zeros, moments := vector(0, 0, 0), vector(1e-36, 1e-20, math.NaN())
	for _, moment := range ref.Apply(ir.AdamW, ir.Attrs{}, zeros, zeros, moments, moments, vector(1, 1, 0.5, 0.5, 1, 1e-8, 1))[1:] {
		if got := moment.Data; got[0] != 0 || got[1] != 0.5e-20 || !math.IsNaN(got[2]) {
			t.Errorf("the moments %v became %v", moments.Data, got)
		}
	}
}
