package fused

import (
	"fmt"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/vec"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// blockSize is how many columns the interpreter takes through one instruction before it turns to the next.
const blockSize = 256

// interpreter runs any kernel in plain Go. Each value has a register in scratch memory; a bool is an int32 there.
type interpreter struct {
	*loop.Kernel
	*schedule
	registers []register
	stored    []vec.Stored // of each argument
	strides   [][]int      // row strides of each argument, and then of each Index
	cursors   []int        // for an Index instruction, its place in strides
	bytes     int
}

type register struct {
	offset  int
	perCol  int                      // bytes by which a cached value's address moves with the column
	uniform bool                     // the value does not vary along the row
	spread  bool                     // it is uniform, but a block of copies is needed
	round   func(to, from []float32) // for a loop.Round
}

func newInterpreter(k *loop.Kernel) (*interpreter, error) {
	facts, _ := k.Analyze()
	nodes := make([]vec.Node, len(k.Instrs))
	for v, in := range k.Instrs {
		nodes[v] = vec.Node{Fact: facts[v], In: in.In, Cost: 2 * instrCost(in), Reduces: in.Kind == loop.Reduce}
		if in.Kind == loop.Compute && !computeBlock(in.Op, in.DType, k.Instrs[in.In[0]].DType, 0, [3]uintptr{}, 0) {
			return nil, fmt.Errorf("the CPU's loops have no %v of %v", in.Op, k.Instrs[in.In[0]].DType)
		}
	}
	var pointValues, rowValues []int
	for _, store := range k.Stores {
		if store.Kind == loop.Row {
			rowValues = append(rowValues, store.Value)
		} else {
			pointValues = append(pointValues, store.Value)
		}
		if store.Kind == loop.Scatter {
			rowValues = append(rowValues, store.Index)
		}
	}
	p := &interpreter{
		Kernel: k, schedule: newSchedule(k, nodes, pointValues, rowValues),
		registers: make([]register, len(nodes)), cursors: make([]int, len(nodes)),
	}
	for _, arg := range k.Args {
		stored, err := vec.StoredAs(arg.DType)
		if err != nil {
			return nil, err
		}
		p.stored, p.strides = append(p.stored, stored), append(p.strides, arg.Rows)
	}
	for v, in := range k.Instrs {
		if in.Kind == loop.Round {
			stored, err := vec.StoredAs(in.Precision)
			if err != nil {
				return nil, err
			}
			p.registers[v].round = stored.Round
		}
		if in.Kind == loop.Index {
			p.cursors[v] = len(p.strides)
			p.strides = append(p.strides, in.Strides.Rows)
		}
	}
	p.bytes = roundUp(8*(vec.HeaderWords+len(p.strides)+len(k.Rows)), 64)
	for v, n := range nodes {
		r, size, length := &p.registers[v], laneSize(k.Instrs[v].DType), min(k.Cols, blockSize)
		if p.cached[v] {
			r.perCol, length = size, k.Cols
		}
		r.offset, r.uniform = p.bytes, !n.ByCol
		p.bytes += roundUp(size*length, 64)
		for _, operand := range n.In {
			p.registers[operand].spread = p.registers[operand].spread || n.ByCol || n.Reduces
		}
	}
	for _, v := range pointValues {
		p.registers[v].spread = true
	}
	return p, nil
}

func laneSize(dtype ir.DType) int { return max(dtype.Size(), 4) }

func (p *interpreter) scratchBytes() int { return p.bytes }

// visit is the interpreter's place in a tile.
type visit struct {
	*interpreter
	args    []device.Ptr
	scratch uintptr
	offsets []int // of the row, under each of strides
	col, n  int   // the block
}

func (p *interpreter) run(args []device.Ptr, t tile, scratch uintptr) {
	state := view[int](scratch+8*vec.HeaderWords, len(p.strides)+len(p.Rows))
	at := visit{interpreter: p, args: args, scratch: scratch, offsets: state[:len(p.strides)]}
	coordinates := state[len(p.strides):]
	locate(coordinates, p.Rows, t.Row)
	at.seek(coordinates)
	at.evalUniform(p.once)
	at.trip(&p.columns, t, false)
	for range t.Rows {
		for i := range p.passes {
			at.evalUniform(p.passes[i].before)
			at.trip(&p.passes[i], t, i == len(p.passes)-1)
		}
		at.col, at.n = 0, 1
		for _, store := range p.Stores {
			if store.Kind == loop.Row {
				at.store(store)
			}
		}
		for d := len(coordinates) - 1; d >= 0; d-- {
			coordinates[d]++
			if coordinates[d] < p.Rows[d] {
				break
			}
			coordinates[d] = 0
		}
		at.seek(coordinates)
	}
}

func (at *visit) seek(coordinates []int) {
	for i, strides := range at.strides {
		at.offsets[i] = dot(coordinates, strides)
	}
}

func (at *visit) address(v int) uintptr {
	r := &at.registers[v]
	return at.scratch + uintptr(r.offset+r.perCol*at.col)
}

// element is the address of the block's first element in an argument.
func (at *visit) element(arg int) uintptr {
	a := &at.Args[arg]
	return uintptr(at.args[arg]) + uintptr((at.offsets[arg]+at.col*a.Col)*a.DType.Size())
}

func (at *visit) evalUniform(values []int) {
	at.col, at.n = 0, 1
	for _, v := range values {
		at.eval(v)
		at.spreadOut(v)
	}
}

func (at *visit) spreadOut(v int) {
	if !at.registers[v].spread {
		return
	}
	if n := min(at.Cols, blockSize); at.Instrs[v].DType == ir.Int64 {
		lanes := view[int64](at.address(v), n)
		fill(lanes, lanes[0])
	} else {
		lanes := view[int32](at.address(v), n)
		fill(lanes, lanes[0])
	}
}

func (at *visit) trip(p *pass, t tile, stores bool) {
	if !stores && len(p.body)+len(p.reduces) == 0 {
		return
	}
	for _, v := range p.reduces {
		in := &at.Instrs[v]
		fillIdentity(at.address(v), 1, in.Op, in.DType)
		switch total := at.address(v); in.DType {
		case ir.Bool:
			*place[int32](total) = 0
		case ir.Float32: // until the row ends, the register holds a float64
			*place[float64](total) = float64(*place[float32](total))
		}
	}
	for col := t.Col; col < t.Col+t.Cols; col += blockSize {
		at.col, at.n = col, min(blockSize, t.Col+t.Cols-col)
		for _, v := range p.body {
			at.eval(v)
		}
		for _, v := range p.reduces {
			at.reduce(v)
		}
		for _, store := range at.Stores {
			if stores && store.Kind != loop.Row {
				at.store(store)
			}
		}
	}
	for _, v := range p.reduces {
		if total := at.address(v); at.Instrs[v].DType == ir.Float32 {
			*place[float32](total) = float32(*place[float64](total))
		}
		at.spreadOut(v)
	}
}

func (at *visit) reduce(v int) {
	in := &at.Instrs[v]
	total, source := at.address(v), at.address(in.In[0])
	switch in.DType {
	case ir.Float32:
		reduceBlock(in.Op, place[float64](total), view[float32](source, at.n))
	case ir.Int64:
		reduceBlock(in.Op, place[int64](total), view[int64](source, at.n))
	default:
		reduceBlock(in.Op, place[int32](total), view[int32](source, at.n))
	}
}

func (at *visit) eval(v int) {
	in, to, n := &at.Instrs[v], at.address(v), at.n
	switch in.Kind {
	case loop.Const:
		switch in.DType {
		case ir.Float32:
			view[float32](to, 1)[0] = float32(in.Value)
		case ir.Int64:
			view[int64](to, 1)[0] = ir.ToInteger(in.Value, ir.Int64)
		default:
			view[uint32](to, 1)[0] = vec.ConstantBits(in)
		}
	case loop.Load:
		arg := &at.Args[in.Arg]
		at.stored[in.Arg].Read(to, at.element(in.Arg), uintptr(arg.Col*arg.DType.Size()), n)
	case loop.Gather:
		arg, read := &at.Args[in.Arg], at.stored[in.Arg].Read
		from, size, lane := at.element(in.Arg), arg.DType.Size(), laneSize(arg.DType)
		indices := view[int32](at.address(in.In[0]), n)
		if at.registers[in.In[0]].uniform {
			read(to, from+uintptr(int(indices[0])*in.Step*size), uintptr(arg.Col*size), n)
			return
		}
		for i, index := range indices {
			read(to+uintptr(i*lane), from+uintptr((i*arg.Col+int(index)*in.Step)*size), 0, 1)
		}
	case loop.Index:
		first, lanes := int(in.Value)+at.offsets[at.cursors[v]]+at.col*in.Strides.Col, view[int32](to, n)
		for i := range lanes {
			lanes[i] = int32(first + i*in.Strides.Col)
		}
	case loop.Round:
		at.registers[v].round(view[float32](to, n), view[float32](at.address(in.In[0]), n))
	case loop.Compute:
		var from [3]uintptr
		for i, operand := range in.In {
			from[i] = at.address(operand)
		}
		computeBlock(in.Op, in.DType, at.Instrs[in.In[0]].DType, to, from, n)
	}
}

func (at *visit) store(store loop.Store) {
	if store.Kind == loop.Scatter {
		at.scatter(store)
		return
	}
	arg, from := &at.Args[store.Arg], at.address(store.Value)
	if store.Kind != loop.Column {
		at.stored[store.Arg].Write(at.element(store.Arg), uintptr(arg.Col*arg.DType.Size()), from, at.n)
		return
	}
	to := uintptr(at.args[store.Arg]) + uintptr(at.col*arg.DType.Size())
	if arg.DType != ir.Bool {
		computeBlock(store.Op, arg.DType, arg.DType, to, [3]uintptr{to, from}, at.n)
		return
	}
	totals := view[uint8](to, at.n)
	for i, x := range view[int32](from, at.n) {
		totals[i] |= uint8(x)
	}
}

func view[T any](address uintptr, n int) []T { return unsafe.Slice((*T)(unsafe.Pointer(address)), n) }

func place[T any](address uintptr) *T { return (*T)(unsafe.Pointer(address)) }

func fill[T any](lanes []T, value T) {
	for i := range lanes {
		lanes[i] = value
	}
}
