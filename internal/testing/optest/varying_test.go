package optest

import (
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/ref"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// positions numbers a multiple of a count of rows.
func positions(rows *sherd.Rows, count, multiple int) *sherd.Tensor {
	numbers := make([]int32, count*multiple)
	for i := range numbers {
		numbers[i] = int32(i)
	}
	return sherd.FromRows(rows, numbers, multiple).Reshape(-1)
}

// varyAlong returns the same tensor, with an axis that varies with a count.
func varyAlong(x *sherd.Tensor, axis int, rows *sherd.Rows, count int) *sherd.Tensor {
	return x.Transpose(0, axis).Take(0, positions(rows, count, x.Dim(axis)/count)).Transpose(0, axis)
}

// resized is a sample whose axes in a factor have so many blocks.
func resized(op ir.Op, sample ir.Sample, f ir.Factor, count int) ir.Sample {
	sample.Operands = slices.Clone(sample.Operands)
	for i, axis := range f.In {
		draw := &sample.Operands[i]
		draw.Shape = draw.With(axis, draw.Dim(axis)/f.Size*count)
	}
	if axis, has := f.Out[0]; has && op.Def().Attrs&ir.AttrShape != 0 {
		sample.Attrs.Shape = sample.Attrs.Shape.With(axis, sample.Attrs.Shape.Dim(axis)/f.Size*count)
	}
	switch op {
	case ir.Gather, ir.ScatterAdd, ir.ScatterSet, ir.ScatterMax:
		sample.Operands[1].High = float64(sample.Operands[0].Dim(sample.Attrs.Axis))
	case ir.CrossEntropy, ir.CrossEntropyGrad:
		sample.Operands[1].High = float64(sample.Operands[0].Dim(1))
	}
	return sample
}

// applyVarying is apply with the axes of a factor varying.
func (k *trial) applyVarying(s *sherd.Session, f ir.Factor, count, bound int) []*sherd.Tensor {
	rows, axes, varying := s.Rows(count, bound), map[*ir.Array]int{}, *k
	for i, axis := range f.In {
		axes[k.in[i]] = axis
	}
	if axis, has := f.Out[0]; has {
		axes[k.seed] = axis
		if shape := &varying.attrs.Shape; shape.Rank() > 0 {
			*shape = shape.VaryingAs(axis, &bridge.Value(positions(rows, count, shape.Dim(axis)/count)).Type().Shape)
		}
	}
	return varying.apply(s, func(s *sherd.Session, a *ir.Array) *sherd.Tensor {
		axis, varies := axes[a]
		if !varies {
			return upload(s, a)
		}
		upright := transposed(a, axis)
		upright.Of.Shape = upright.Of.VaryingAs(0, &bridge.Value(positions(rows, count, a.Of.Dim(axis)/count)).Type().Shape)
		return upload(s, upright).Transpose(0, axis)
	})
}

func transposed(a *ir.Array, axis int) *ir.Array {
	return (&ir.Builder{Emitter: ref.Emitter{}}).Swap(a, 0, axis).(*ir.Array)
}

// mustNotPin reports whether a factor is one that every op should take: it is first in all that have it, and can be cut.
func mustNotPin(op ir.Op, f ir.Factor) bool {
	isLater := func(axis int) bool { return axis > 0 }
	return f.Cut != ir.Coupled && op != ir.SumSquares && op != ir.Dequantize && !slices.ContainsFunc(slices.Collect(maps.Values(f.In)), isLater) &&
		!slices.ContainsFunc(slices.Collect(maps.Values(f.Out)), isLater)
}

func TestOpsMatchTheReferenceAtEachCount(t *testing.T) {
	const bound, largest = 20, 6000
	for op, list := range trials() {
		t.Run(op.String(), func(t *testing.T) {
			skipOtherShards(t)
			var log strings.Builder
			s := testkit.OpenWithNaN(t, sherd.Options{Log: &log, Warnings: &log, Threads: 1})
			for i, sample := range op.Def().Samples() {
				for _, f := range ir.Dimensions(op, &sample.Attrs, typesOfArrays(list[i].in), typesOfArrays(list[i].out)) {
					isLarge := func(d ir.Draw) bool { return d.Elements() > largest }
					if slices.ContainsFunc(resized(op, sample, f, bound).Operands, isLarge) {
						continue
					}
					log.Reset()
					s.ResetStats()
					compiled, name := s.Compile(sherd.FullGraph()), fmt.Sprintf("%s, axes %v and %v", list[i].name, f.In, f.Out)
					for _, count := range testenv.Effort([]int{17, 2}, []int{17, 2, bound, 1}) {
						k := newTrial(name, op, resized(op, sample, f, count), rand.New(rand.NewPCG(uint64(i), uint64(count))))
						got, err := compiled.RunAll(func() []*sherd.Tensor { return k.applyVarying(s, f, count, bound) })
						testkit.Must(t, err)
						k.check(t, fmt.Sprint("count ", count), got)
					}
					pinned := strings.Contains(log.String(), "pinned size")
					if pinned && mustNotPin(op, f) || !pinned && s.Stats().Graphs > 2 {
						t.Errorf("%s compiles for each count:\n%s", name, &log)
					}
				}
			}
		})
	}
}

func typesOfArrays(arrays []*ir.Array) (types []*ir.Type) {
	for _, a := range arrays {
		types = append(types, &a.Of)
	}
	return types
}

// The first long axis of a fixture's first tensor varies, and so does that of each other tensor if it is as long.
func TestFunctionsMatchPyTorchOnRowsThatVary(t *testing.T) {
	s, fixtures := testkit.OpenWithNaN(t, sherd.Options{Warnings: io.Discard}), readFixtures(t, "torch")
	for _, call := range slices.Sorted(maps.Keys(fixtures)) {
		body := func() (got []*sherd.Tensor) {
			for _, k := range fixtures[call] {
				var rows *sherd.Rows
				var count int
				got = append(got, k.applyPlaced(s, func(x *sherd.Tensor) *sherd.Tensor {
					axis := slices.IndexFunc(x.Shape(), func(n int) bool { return n > 1 })
					if axis >= 0 && rows == nil {
						rows, count = s.Rows(x.Dim(axis), x.Dim(axis)+5), x.Dim(axis)
					}
					if axis < 0 || x.Dim(axis) != count {
						return x
					}
					return varyAlong(x, axis, rows, count)
				})...)
			}
			return got
		}
		t.Run(call, func(t *testing.T) {
			inModes(t, s, quickBackends(), body, func(mode string, got []*sherd.Tensor) {
				for _, k := range fixtures[call] {
					got = k.check(t, mode, got)
				}
			})
		})
	}
}

func TestRowsThatVaryCompileForCUDA(t *testing.T) {
	if !*long {
		t.Skip("needs -long")
	}
	compileForCUDA(t, sherd.Fused, func(s *sherd.Session) (loss []*sherd.Tensor) {
		s.Autocast(sherd.BFloat16, func() { loss = append(loss, testkit.NewPacked(s).Loss(s, []testkit.Example{{Length: 9}}, true)) })
		loss[0].Backward()
		return loss
	})
}
