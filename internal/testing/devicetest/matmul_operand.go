package devicetest

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// operandPage is the unit of an operand's allocation, so that a device under test can put guard pages on both sides.
const operandPage = 4096

// stridedOperand is an argument of a product or of attention. It touches one end of its allocation, and every byte
// that holds no element reads as NaN.
type stridedOperand struct {
	name           string
	dtype          ir.DType
	sizes, strides []int
	written        bool
	memory         []byte
	first, bytes   int // where the elements lie
}

func newStridedOperand(rng *rand.Rand, name string, dtype ir.DType, sizes, strides []int) *stridedOperand {
	o := &stridedOperand{name: name, dtype: dtype, sizes: sizes, strides: strides, bytes: dtype.Size()}
	for i, n := range sizes {
		o.bytes += (n - 1) * strides[i] * dtype.Size()
	}
	o.memory = bytes.Repeat([]byte{0xff}, (o.bytes+operandPage-1)/operandPage*operandPage)
	if rng.IntN(3) > 0 {
		o.first = len(o.memory) - o.bytes
	}
	return o
}

// each visits the elements' bytes in row-major order.
func (o *stridedOperand) each(memory []byte, visit func(element []byte)) {
	size := o.dtype.Size()
	var walk func(axis, offset int)
	walk = func(axis, offset int) {
		for i := range o.sizes[axis] {
			if at := offset + i*o.strides[axis]*size; axis == len(o.sizes)-1 {
				visit(memory[at : at+size])
			} else {
				walk(axis+1, at)
			}
		}
	}
	walk(0, o.first)
}

// fill sets the elements, and returns what they then hold: rounded, and repeated along strides of zero.
func (o *stridedOperand) fill(next func() float64) []float64 {
	o.each(o.memory, func(element []byte) {
		switch x := next(); o.dtype {
		case ir.BFloat16, ir.Float16:
			binary.LittleEndian.PutUint16(element, uint16(ir.InfoOf(o.dtype).Encode(x)))
		case ir.Bool:
			element[0] = byte(x)
		case ir.Int32:
			binary.LittleEndian.PutUint32(element, uint32(int32(x)))
		case ir.Int64:
			binary.LittleEndian.PutUint64(element, uint64(int64(x)))
		default:
			binary.LittleEndian.PutUint32(element, math.Float32bits(float32(x)))
		}
	})
	return o.values()
}

func (o *stridedOperand) values() []float64 {
	count := 1
	for _, n := range o.sizes {
		count *= n
	}
	values := make([]float64, 0, count)
	o.each(o.memory, func(element []byte) {
		switch o.dtype {
		case ir.BFloat16, ir.Float16:
			values = append(values, ir.InfoOf(o.dtype).Decode(uint64(binary.LittleEndian.Uint16(element))))
		case ir.Bool:
			values = append(values, float64(element[0]))
		case ir.Int32:
			values = append(values, float64(int32(binary.LittleEndian.Uint32(element))))
		case ir.Int64:
			values = append(values, float64(int64(binary.LittleEndian.Uint64(element))))
		default:
			values = append(values, float64(math.Float32frombits(binary.LittleEndian.Uint32(element))))
		}
	})
	return values
}

// expect compares each element with its wanted value, give or take its tolerance.
func (o *stridedOperand) expect(t *testing.T, want []float64, tolerance func(i int) float64) {
	t.Helper()
	for i, got := range o.values() {
		if got == want[i] || math.IsNaN(got) && math.IsNaN(want[i]) ||
			!math.IsInf(want[i], 0) && math.Abs(got-want[i]) <= tolerance(i) {
			continue
		}
		index := make([]int, len(o.sizes))
		for axis, rest := len(index)-1, i; axis >= 0; axis-- {
			index[axis], rest = rest%o.sizes[axis], rest/o.sizes[axis]
		}
		t.Fatalf("%s%v is %g, want %g within %g", o.name, index, got, want[i], tolerance(i))
	}
}

// runOnOperands runs one kernel, reads back the written operands, and checks that nothing else changed.
// A nil operand is an absent argument.
func runOnOperands(t *testing.T, d device.Device, k plan.Kernel, operands ...*stridedOperand) {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	var run device.Run
	var sizes []int
	defer func() {
		for i, p := range run.Bases {
			d.Free(p, int64(sizes[i]))
		}
	}()
	upload := func(memory []byte) (base int) {
		p, err := d.Alloc(int64(len(memory)))
		check(err)
		run.Bases, sizes = append(run.Bases, p), append(sizes, len(memory))
		check(d.Write(p, memory))
		return len(sizes) - 1
	}
	workspace := d.Target().Workspace(k)
	arena := bytes.Repeat([]byte{0xff}, int(max(workspace, plan.Alignment)))
	step := plan.Step{Kernel: k, Args: make([]plan.Arg, len(operands))}
	step.Workspace = plan.Arg{Base: upload(arena), High: workspace, Written: true}
	for i, o := range operands {
		if o != nil {
			first := int64(o.first)
			step.Args[i] = plan.Arg{Base: upload(o.memory), Offset: first, Low: first, High: first + int64(o.bytes), Written: o.written}
		}
	}
	program, err := d.Load(&plan.Plan{Steps: []plan.Step{step}, Bases: len(sizes), ArenaBytes: int64(len(arena))})
	check(err)
	defer program.Close()
	check(program.Run(&run, 0, 1))
	for i, o := range operands {
		if o == nil {
			continue
		}
		after := make([]byte, len(o.memory))
		check(d.Read(after, run.Bases[step.Args[i].Base], d.Mark()))
		rest := bytes.Clone(after)
		if o.written {
			for _, memory := range [][]byte{rest, o.memory} {
				o.each(memory, func(element []byte) { clear(element) })
			}
		}
		if !bytes.Equal(rest, o.memory) {
			t.Fatalf("the kernel changed bytes of %s's allocation that are not its to write", o.name)
		}
		o.memory = after
	}
}

func oneOf[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }
