package cpu

import (
	"fmt"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// scatterLoop returns a loop that takes a scatter's arguments, if that adds rows of floats, as an embedding's gradient does.
func scatterLoop(k *plan.Scatter) *loop.Kernel {
	const shortestRow = 4
	if !k.Add || k.DType != ir.Float32 || k.Index[2] != 0 || k.Inner < shortestRow {
		return nil
	}
	rows := func(outer, position int) []int {
		if k.Varies == plan.Positions { // only a loop's first dimension varies
			return []int{position, outer}
		}
		return []int{outer, position}
	}
	return &loop.Kernel{
		Rows: rows(k.Outer, k.Count), Cols: k.Inner, RowsVary: k.Varies != plan.Fixed,
		Args: []loop.Arg{
			{DType: ir.Float32, Strides: loop.Strides{Rows: rows(k.Size*k.Inner, 0), Col: 1}, Written: true},
			{DType: ir.Int32, Strides: loop.Strides{Rows: rows(k.Index[0], k.Index[1])}},
			{DType: ir.Float32, Strides: loop.Strides{Rows: rows(k.Source[0], k.Source[1]), Col: k.Source[2]}},
		},
		Instrs: []loop.Instr{{Kind: loop.Load, DType: ir.Int32, Arg: 1}, {Kind: loop.Load, DType: ir.Float32, Arg: 2}},
		Stores: []loop.Store{{Kind: loop.Scatter, Arg: 0, Index: 0, Value: 1, Step: k.Inner}},
	}
}

func newScatter(k *plan.Scatter) (indexedKernel, error) {
	if !ir.IsKnown(k.DType) || k.Add && k.DType != ir.Float32 && !k.DType.IsInt() || k.Greatest && k.DType != ir.Float32 {
		return nil, fmt.Errorf("cannot scatter %v with Add set to %t", k.DType, k.Add)
	}
	const shortestRow = 32 // below it, a call for each row costs more than it saves
	switch {
	case k.Greatest:
		return &elementScatter[float32]{*k}, nil
	case !k.Add && k.Index[2] == 0 && k.Inner >= shortestRow && k.Source[2] == 1:
		return &rowScatter{*k}, nil
	case k.DType == ir.Float32 && k.Add:
		return &elementScatter[float32]{*k}, nil
	case k.DType.Size() == 1:
		return &elementScatter[int8]{*k}, nil
	case k.DType.Size() == 2:
		return &elementScatter[int16]{*k}, nil
	case k.DType.Size() == 4:
		return &elementScatter[int32]{*k}, nil
	default:
		return &elementScatter[int64]{*k}, nil
	}
}

// sources is the shape of what a scatter reads in one run.
func sources(k *plan.Scatter, live int) strips {
	shape := strips{k.Outer, k.Count, k.Inner}
	switch k.Varies {
	case plan.Batch:
		shape.outer = live
	case plan.Positions:
		shape.length = live
	}
	return shape
}

// element is at an offset that may be negative.
func element[T any](p device.Ptr, offset int) *T {
	var zero T
	return (*T)(unsafe.Pointer(p + device.Ptr(offset*int(unsafe.Sizeof(zero)))))
}

type elementScatter[T float32 | int8 | int16 | int32 | int64] struct{ plan.Scatter }

func (s *elementScatter[T]) tasks(workers, live int) int {
	return sources(&s.Scatter, live).tasksFor(workers)
}

func (s *elementScatter[T]) runTask(l *indexedLauncher, _, task int) {
	shape := sources(&s.Scatter, l.live)
	array, indices, source := view[T](l.args[0], shape.outer*s.Size*s.Inner), l.args[1], l.args[2]
	shape.each(task, l.tasks, func(o, first, end int) {
		plane := array[o*s.Size*s.Inner:][:s.Size*s.Inner]
		for i := range shape.length {
			indexRow, sourceRow := o*s.Index[0]+i*s.Index[1], o*s.Source[0]+i*s.Source[1]
			if s.Index[2] == 0 { // one index serves the whole row
				row := plane[int(*element[int32](indices, indexRow))*s.Inner:]
				s.move(row[first:end], source, sourceRow+first*s.Source[2])
				continue
			}
			for n := first; n < end; n++ {
				to := &plane[int(*element[int32](indices, indexRow+n*s.Index[2]))*s.Inner+n]
				if x := *element[T](source, sourceRow+n*s.Source[2]); s.Add {
					*to += x
				} else if s.Greatest {
					*to = max(*to, x)
				} else {
					*to = x
				}
			}
		}
	})
}

// move adds or copies the source's elements, from an offset on, to a part of a row.
func (s *elementScatter[T]) move(to []T, source device.Ptr, offset int) {
	step := s.Source[2]
	if s.Add && step == 1 {
		for n, x := range unsafe.Slice(element[T](source, offset), len(to)) {
			to[n] += x
		}
		return
	}
	for n := range to {
		if x := *element[T](source, offset+n*step); s.Add {
			to[n] += x
		} else if s.Greatest {
			to[n] = max(to[n], x)
		} else {
			to[n] = x
		}
	}
}

// rowScatter sets whole rows. Every task reads all the indices, and takes the rows of
// the array that hash to it.
type rowScatter struct{ plan.Scatter }

func (s *rowScatter) tasks(workers, live int) int {
	const fewestElements = 1 << 14
	shape := sources(&s.Scatter, live)
	return max(min(2*workers, s.Inner/8, shape.outer*shape.length*s.Inner/fewestElements), 1)
}

func (s *rowScatter) runTask(l *indexedLauncher, _, task int) {
	size := s.DType.Size()
	shape := sources(&s.Scatter, l.live)
	for o := range shape.outer {
		for i := range shape.length {
			row := o*s.Size + int(*element[int32](l.args[1], o*s.Index[0]+i*s.Index[1]))
			if int(uint64(uint32(row)*ir.HashFactor1)*uint64(l.tasks)>>32) != task {
				continue
			}
			to := l.args[0] + device.Ptr(row*s.Inner*size)
			from := l.args[2] + device.Ptr((o*s.Source[0]+i*s.Source[1])*size)
			copy(view[byte](to, s.Inner*size), view[byte](from, s.Inner*size))
		}
	}
}
