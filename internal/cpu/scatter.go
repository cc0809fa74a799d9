package cpu

import (
	"fmt"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/fused"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/vec"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

func newScatter(k *plan.Scatter, target *vec.Target, arena *jit.Arena) (indexedKernel, error) {
	if !ir.IsKnown(k.DType) || k.Add && k.DType != ir.Float32 && !k.DType.IsInt() {
		return nil, fmt.Errorf("cannot scatter %v with Add set to %t", k.DType, k.Add)
	}
	const shortestRow = 32 // below it, a call for each row costs more than it saves
	if k.Index[2] == 0 && k.Inner >= shortestRow && (k.Add || k.Source[2] == 1) {
		return newRowScatter(k, target, arena)
	}
	switch {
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
		} else {
			to[n] = x
		}
	}
}

// rowScatter moves whole rows, as an embedding's gradient does. Every task reads all the indices, and takes the rows of
// the array that hash to it.
type rowScatter struct {
	plan.Scatter
	add *fused.Kernel // its arguments are the source, the array's row, and that row again as the result
}

func newRowScatter(k *plan.Scatter, target *vec.Target, arena *jit.Arena) (indexedKernel, error) {
	s := &rowScatter{Scatter: *k}
	if !k.Add {
		return s, nil
	}
	var err error
	s.add, err = fused.Compile(&loop.Kernel{
		Cols: k.Inner,
		Args: []loop.Arg{
			{DType: k.DType, Strides: loop.Strides{Col: k.Source[2]}},
			{DType: k.DType, Strides: loop.Strides{Col: 1}},
			{DType: k.DType, Strides: loop.Strides{Col: 1}, Written: true},
		},
		Instrs: []loop.Instr{
			{Kind: loop.Load, DType: k.DType, Arg: 0},
			{Kind: loop.Load, DType: k.DType, Arg: 1},
			{Kind: loop.Compute, DType: k.DType, Op: ir.Add, In: []int{1, 0}},
		},
		Stores: []loop.Store{{Arg: 2, Value: 2}},
	}, target, arena)
	return s, err
}

func (s *rowScatter) tasks(workers, live int) int {
	const fewestElements = 1 << 14
	shape := sources(&s.Scatter, live)
	return max(min(2*workers, s.Inner/8, shape.outer*shape.length*s.Inner/fewestElements), 1)
}

func (s *rowScatter) runTask(l *indexedLauncher, worker, task int) {
	const argBytes = 64
	size, scratch := s.DType.Size(), uintptr(0)
	if s.Add {
		scratch = l.team.Scratch(worker, argBytes+s.add.ScratchBytes())
	}
	shape := sources(&s.Scatter, l.live)
	for o := range shape.outer {
		for i := range shape.length {
			row := o*s.Size + int(*element[int32](l.args[1], o*s.Index[0]+i*s.Index[1]))
			if int(uint64(uint32(row)*ir.HashFactor1)*uint64(l.tasks)>>32) != task {
				continue
			}
			to := l.args[0] + device.Ptr(row*s.Inner*size)
			from := l.args[2] + device.Ptr((o*s.Source[0]+i*s.Source[1])*size)
			if !s.Add {
				copy(view[byte](to, s.Inner*size), view[byte](from, s.Inner*size))
				continue
			}
			args := view[device.Ptr](device.Ptr(scratch), 3)
			args[0], args[1], args[2] = from, to, to
			s.add.RunAlone(args, scratch+argBytes)
		}
	}
}
