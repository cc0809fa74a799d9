// Package dense runs matrix products, convolutions and attention on the CPU, by generated code or by portable Go.
//
// All are built from the tiles, packers and softmaxes of package routine, so the blocking and the sharing of work are
// the same on every processor. While a tile multiplies, it also fetches what will be packed next (fetch.go).
package dense

import (
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Kernel is a prepared step. Its results do not depend on the size of the team.
type Kernel interface {
	// Run computes the step on its arguments. If a size varies, live is that size, from one up to its bound.
	// Runs on different teams may overlap.
	Run(team *pool.Team, args []device.Ptr, workspace device.Ptr, live int)
	// Close frees the generated code. No run may be in flight.
	Close() error
}

// Workspace is the memory that a step needs in the arena, in bytes, on any processor and team.
func Workspace(k plan.Kernel) int64 {
	if a, ok := k.(*plan.Attention); ok && a.Backward {
		return int64(mostPlanes(a)) * int64(planeBytes(a))
	}
	if c, ok := k.(*plan.Conv); ok {
		return int64(convWorkspace(c))
	}
	if p, ok := k.(*plan.MatMul); ok && deepParts(p) > 1 {
		return int64(deepWorkspace(p)) + Workspace(batchOfParts(*p))
	}
	if p, ok := k.(*plan.MatMul); ok && isNarrow(p) {
		return int64(p.Batch) * int64(p.M) * int64(p.N) * wordBytes
	}
	return 0
}

const (
	wordBytes, lineBytes = routine.WordBytes, routine.LineBytes
	// taskWork is the fewest multiply-adds that are worth handing to another thread.
	taskWork = 1 << 18
)

// Multiplies reports whether the routines read and write a dtype. Past that check, what is not one of them is the other.
func Multiplies(dtype ir.DType) bool { return dtype == ir.Float32 || dtype == ir.BFloat16 }

// extent is a size that routines are written for: most, or if it varies anything from one up to that.
type extent struct {
	most   int
	varies bool
}

func exactly(n int) extent { return extent{most: n} }

// sizes has a size for each way in which the extent can end, when it is cut into pieces of this unit.
func (e extent) sizes(unit int) (sizes []int) {
	if !e.varies {
		return []int{e.most}
	}
	for n := min(e.most, unit); n > 0; n-- {
		sizes = append(sizes, n)
	}
	return sizes
}

// space hands out offsets in a worker's scratch memory.
type space int

func (s *space) take(bytes int) int {
	offset := int(*s)
	*s += space(alignUp(bytes, lineBytes))
	return offset
}

func ceilDiv(n, by int) int { return (n + by - 1) / by }
func alignUp(n, to int) int { return ceilDiv(n, to) * to }

// oddLines pads a stride to an odd number of cache lines, so that rows fall in different sets.
func oddLines(bytes int) int { return (ceilDiv(bytes, lineBytes) | 1) * lineBytes }

func at(base uintptr, bytes int) uintptr { return base + uintptr(bytes) }

func view[T any](address uintptr, n int) []T { return unsafe.Slice((*T)(unsafe.Pointer(address)), n) }
