package vec

import (
	"fmt"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/ir"
)

// Stored says how a dtype goes between memory and the values of a loop, both in a graph and in Go.
type Stored struct {
	// load and store add a Load or a Store, with the conversion that it needs. Int64 takes two of each (int64.go).
	load  func(g *Graph, load Operation, index ...int) int
	store func(g *Graph, store Operation, x int) int
	// Read and Write move n elements, which lie step bytes apart, to or from the interpreter's lanes. A bool is 0 or 1 there.
	Read  func(lanes, from, step uintptr, n int)
	Write func(to, step, lanes uintptr, n int)
	// round and Round, for a narrow float, give the values that a store and then a load would.
	round func(g *Graph, x int) int
	Round func(to, from []float32)
}

// StoredAs has a case for each dtype that a loop can read or write.
func StoredAs(dtype ir.DType) (Stored, error) {
	switch dtype {
	case ir.Float32, ir.Int32:
		return Stored{load: (*Graph).Add, store: (*Graph).storeBits, Read: read[int32], Write: write[int32]}, nil
	case ir.Int64:
		return Stored{load: (*Graph).Add, store: (*Graph).storeBits, Read: read[int64], Write: write[int64]}, nil
	case ir.Bool:
		return Stored{load: (*Graph).loadBool, store: (*Graph).storeBool, Read: readBool, Write: writeBool}, nil
	case ir.BFloat16:
		return Stored{(*Graph).loadBFloat16, (*Graph).storeBFloat16, readBFloat16, writeBFloat16, (*Graph).roundBFloat16, roundBFloat16}, nil
	case ir.Float16:
		return Stored{half.load, half.store, readFloat16, writeFloat16, half.round, roundFloat16}, nil
	case ir.Float8E4M3, ir.Float8E5M2:
		f := map[ir.DType]minifloat{ir.Float8E4M3: {ir.E4M3Form, 8}, ir.Float8E5M2: {ir.E5M2Form, 8}}[dtype]
		return Stored{f.load, f.store, f.readFP8, f.writeFP8, f.round, f.roundFP8}, nil
	default:
		return Stored{}, fmt.Errorf("the CPU's loops cannot read or write %v", dtype)
	}
}

func place[T any](address uintptr) *T { return (*T)(unsafe.Pointer(address)) }

func view[T any](address uintptr, n int) []T { return unsafe.Slice(place[T](address), n) }

func read[T int32 | int64](lanes, from, step uintptr, n int) {
	move[T](lanes, unsafe.Sizeof(T(0)), from, step, n)
}

func write[T int32 | int64](to, step, lanes uintptr, n int) {
	move[T](to, step, lanes, unsafe.Sizeof(T(0)), n)
}

func move[T any](to, toStep, from, fromStep uintptr, n int) {
	if toStep == fromStep {
		copy(view[T](to, n), view[T](from, n))
		return
	}
	for i := range uintptr(n) {
		*place[T](to + i*toStep) = *place[T](from + i*fromStep)
	}
}

func (g *Graph) storeBits(store Operation, x int) int { return g.Add(store, x) }

func (g *Graph) loadBool(load Operation, index ...int) int {
	return g.Do(GreaterI32, g.Add(load, index...), g.Word(0))
}

func (g *Graph) storeBool(store Operation, x int) int {
	return g.Add(store, g.shift(ShiftRight, x, 31))
}

func readBool(lanes, from, step uintptr, n int) {
	values := view[int32](lanes, n)
	for i := range values {
		values[i] = int32(*place[uint8](from + uintptr(i)*step))
	}
}

func writeBool(to, step, lanes uintptr, n int) {
	for i, x := range view[int32](lanes, n) {
		*place[uint8](to + uintptr(i)*step) = uint8(x)
	}
}

func (g *Graph) loadBFloat16(load Operation, index ...int) int {
	high := load
	high.Op = LoadHigh
	v, ok := g.offer(high, index...)
	if !ok {
		v = g.shift(ShiftLeft, g.Add(load, index...), 16)
	}
	g.rounded[v] = true
	return v
}

func (g *Graph) storeBFloat16(store Operation, x int) int {
	if high, ok := g.highHalves[x]; ok {
		x = high
	} else if !g.rounded[x] {
		x = g.roundHigh(x)
	}
	high := store
	high.Op = StoreHigh
	if v, ok := g.offer(high, x); ok {
		return v
	}
	return g.Add(store, g.shift(ShiftRight, x, 16))
}

func readBFloat16(lanes, from, step uintptr, n int) {
	values := view[uint32](lanes, n)
	for i := range values {
		values[i] = uint32(*place[uint16](from + uintptr(i)*step)) << 16
	}
}

func writeBFloat16(to, step, lanes uintptr, n int) {
	for i, x := range view[float32](lanes, n) {
		*place[uint16](to + uintptr(i)*step) = ir.ToBFloat16(x)
	}
}

func roundBFloat16(to, from []float32) {
	for i, x := range from {
		to[i] = ir.FromBFloat16(ir.ToBFloat16(x))
	}
}

func (g *Graph) roundBFloat16(x int) int {
	if g.rounded[x] {
		return x
	}
	high := g.roundHigh(x)
	x = g.Do(And, high, g.Word(0xffff0000))
	g.rounded[x], g.highHalves[x] = true, high
	return x
}

func (g *Graph) roundHigh(x int) int {
	if v, ok := g.offer(Operation{Op: RoundHigh}, x); ok {
		return v
	}
	odd := g.Do(And, g.shift(ShiftRight, x, 16), g.Word(1))
	nearest := g.Do(AddI32, g.Do(AddI32, x, g.Word(0x7fff)), odd)
	return g.Choose(g.Do(UnorderedF32, x, x), g.Word(QuietNaN), nearest)
}
