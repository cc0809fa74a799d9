// Package plan describes a compiled graph as a device runs it: kernels in order, on memory at fixed offsets.
// A plan is plain data, so it can be made and studied for a device that is not there.
package plan

import "github.com/sherd-ml/sherd/internal/ir"

// Plan is a list of steps. Compute steps run in order on one stream, and collectives in order in each Lane.
type Plan struct {
	Steps []Step
	// Bases is the number of pointers that a run takes. Base 0 is the arena, aligned to Alignment; the others are
	// inputs and outputs, aligned to 16 bytes at least.
	Bases      int
	ArenaBytes int64
	// HostBytes is the size of a second arena, in the host's pinned memory; see HostBase.
	HostBytes int64
}

// The bases of a plan. The graph's inputs follow, and then its fresh outputs.
const (
	ArenaBase = iota
	SlotBase
	FirstInputBase
)

// Alignment is that of every allocation, and of every buffer in the arena.
const Alignment = 256

// Arg is an address: an offset in bytes from one of the run's bases.
type Arg struct {
	Base   int
	Offset int64
	// Low and High bound the bytes that the step may touch through this argument, as offsets from the same base.
	// They are equal for an optional argument that is absent.
	Low, High int64
	Written   bool
	IsLast    bool // no later step uses the buffer of the arena that it lies in
}

// ConflictsWith reports whether two uses of memory must keep their order: they share bytes, and one writes.
func (a Arg) ConflictsWith(b Arg) bool {
	return a.Base == b.Base && a.Low < b.High && b.Low < a.High && (a.Written || b.Written)
}

// Step is one use of a kernel. Steps with equal kernels share one pointer.
type Step struct {
	Kernel    Kernel
	Args      []Arg
	Workspace Arg // as many bytes as Target.Workspace asked for
	Count     int // if the kernel's size varies, which of the run's counts is that size; see Extent
	// Aside says that the step would best run beside the loops after it. The back end must still check what they touch.
	Aside bool
}

// Touches yields the arguments that are present, and the workspace if there is one.
func (s *Step) Touches(yield func(Arg) bool) {
	for _, arg := range s.Args {
		if arg.Low != arg.High && !yield(arg) {
			return
		}
	}
	if workspace := s.Workspace; workspace.Low != workspace.High {
		workspace.Written = true
		yield(workspace)
	}
}

// Target is what the compiler must know about a kind of device. It needs no such device.
type Target struct {
	Name string
	// GroupRows says how many rows one task should reduce in the first stage of a sum down the columns.
	// Returning rows asks for a single stage.
	GroupRows func(rows, cols int) int
	// SpareGroups, if not zero, multiplies the number of long groups where the rows vary, since a run seldom has them all.
	SpareGroups int
	// RowLength is the longest row that one task should reduce when there are fewer than ManyRows rows.
	RowLength, ManyRows int
	// RowAlignment, if not zero, is the number of elements to which long, odd rows of narrow floats are padded.
	RowAlignment int
	// WaveRows, if not zero, is a number of rows at which narrow products leave no part of the device idle.
	WaveRows int
	// HasKernel says which products and composites the back end runs whole. One that it runs only on float32 has its
	// narrow operands widened, and its results rounded. Other composites are decomposed.
	HasKernel func(op ir.Op, a *ir.Attrs, in []*ir.Type) bool
	// Workspace is the scratch memory that a step needs in the arena, in bytes.
	Workspace func(Kernel) int64
	// QuickGathers says that a loop reads from a table of 16 sooner than it chooses among as many constants.
	QuickGathers bool
	// Joins, if not nil, says whether the back end may run a step together with the next. Its operands then stay as long as that one's.
	Joins func(kernel, next Kernel) bool
	// Panels says that a product of few rows is quicker if its right operand lies in panels.
	Panels bool
	// LateTables says that a table's gradient is best made just before its use, though equal updates then no longer follow each other.
	LateTables bool
	// AlignedFrom, if not zero, is the size of a matrix from which a narrow product repays padding its sides to multiples of 8.
	AlignedFrom int
	// WidestSums, if not zero, is the most columns of a loop that reduces both its rows and its columns.
	WidestSums int
	// FarStride, if not zero, is the distance in elements from which a loop reads a row much more slowly than it copies a transpose.
	FarStride int
	// Feeds, if not nil, says whether a product should come just before a loop that reads it, even ahead of other products.
	Feeds func(product, loop Kernel) bool
	// Branches says that the back end can run a step that is Aside beside others.
	Branches bool
	// Nominal rates, used only to rank plans against each other.
	Float32FLOPs, NarrowFLOPs, BytesPerSecond float64
	// CacheBytes is how much one step can leave in a cache for the next, or zero if that is unknown.
	CacheBytes int64
	// FewestChannels, if not zero, is how many channels an image of narrow floats needs for a convolution to be fast.
	FewestChannels int
	// LoopsScatter lets a loop kernel add its result straight into a scatter's array, in any order.
	LoopsScatter bool
	// ScattersRows limits that to dense rows with a stored index for each, which keep their order.
	ScattersRows bool
}

// Count returns how many steps do work, and how many distinct compute kernels they use.
func (p *Plan) Count() (steps, kernels int) {
	distinct := map[Kernel]bool{}
	for _, step := range p.Steps {
		switch step.Kernel.(type) {
		case *Wait:
			continue
		case *Collective, *Host:
		default:
			distinct[step.Kernel] = true
		}
		steps++
	}
	return steps, len(distinct)
}
