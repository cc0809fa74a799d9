package ir

import (
	"fmt"
	"math/bits"
	"slices"
	"strings"
	"unique"
	"unsafe"
)

// Attrs holds an op's constants. Each field has one meaning, and an op's Def says which it may use.
// Recording compares and copies these for every op, so they stay flat, comparable and without padding.
type Attrs struct {
	DType     DType     // of the result
	Reduction Reduction // how a collective combines the ranks' values
	Axes      uint16    // how many axes, from Axis on, are reduced
	Flags     Flags
	Order     Order

	Axis       int // that which the op works along
	Start, End int // the positions Start..End-1 along Axis
	Input      int // a number among the graph's inputs
	Offset     int // in bytes, within the data that the host supplies
	Call       int // a number among the Go functions of the compiled call
	Root       int // the rank that sends
	Window     int // how many keys a causal query sees, if not all

	Shape Shape   // of the result
	Float float64 // a constant's value, or the soft cap of attention's scores
	Ranks *Ranks

	Stencil unique.Handle[Stencil] // of a convolution
}

// Ranks says where a collective runs, and why. Equal collectives share one pointer.
type Ranks struct {
	Comm    any // the engine's handle of the group
	Size    int
	Purpose Purpose
	// Labels has one for each operand, and ranks must agree on them. They name parameters, or for Activations, are optional.
	Labels []string
}

// Purpose is what a collective is for, which decides what the compiler may do with it.
type Purpose uint8

// The purposes.
const (
	Activations  Purpose = iota // any tensor of the program. It always runs, and in its order
	GatherParams                // all ranks read parameters alike, so it may be prefetched, or dropped if unused
	ReduceGrads                 // a bucket of gradients, which ends a stage of the backward pass
)

// Order is a permutation: axis i of the result is axis Order[i] of the operand. Past the rank it is zero.
type Order [MaxRank]uint8

// OrderOf makes an Order. An axis that no tensor has stays one.
func OrderOf(axes ...int) (order Order) {
	for i, axis := range axes {
		order[i] = uint8(min(uint(axis), MaxRank))
	}
	return order
}

// Over is the attributes of a reduction of the axes from..to-1.
func Over(from, to int) Attrs { return Attrs{Axis: from, Axes: uint16(to - from)} }

// Reduced returns the axes from..to-1 that a reduction combines.
func (a *Attrs) Reduced() (from, to int) { return a.Axis, a.Axis + int(a.Axes) }

// Flags is a set of choices among an op's variants.
type Flags uint32

// The flags.
const (
	TransposeRight Flags = 1 << iota // a product takes the transpose of its second operand
	TransposeLeft                    // or of its first
	Invariant                        // the scales of a product in FP8 do not depend on the layout
	Causal                           // a query sees no later key
	WithSpans                        // attention has that operand; see AttentionOperands
	WithExamples
	WithBias
	WithDropout
	WithSinks
	BiasGrad      // the gradient of attention has a fourth result, that of its bias, in the dtype of the queries
	WithStarts    // an operand marks where examples start
	WithState     // the delta rule takes a first state, and gives the last
	WithErf       // GELU takes its exact form
	Logarithm     // softmax gives its logarithm
	Centred       // a norm subtracts the mean
	Reverse       // a rotation goes the other way
	Descending    // a sort puts the greatest first
	IsCheck       // Go code runs before any input is overwritten, since it may fail the call
	IsRoot        // this rank is the one that sends
	ChannelsLast  // a permutation moves an image's channels from axis 1 to the end
	ChannelsFirst // or back
	Pinned        // a gather of parameters is not prefetched
	Moves         // a collective takes a tensor from one layout on a mesh to another
	Feeds         // and a product comes next
	Again         // or the backward pass repeats it for a saved tensor
	EndsCall      // on the mark that ends a graph in a trace: no other graph follows
	FixesSize     // a slice takes the live part of a varying axis, and its result is fixed
	Piecewise     // a slice cuts a varying axis into chunks, which vary too, or a concatenation joins those
)

var flagNames = map[Flags]string{
	TransposeRight: "transpose_right", Causal: "causal", WithSpans: "spans", WithExamples: "examples", WithBias: "bias",
	WithDropout: "dropout", WithSinks: "sinks", WithStarts: "starts", WithState: "state",
	WithErf: "erf", Logarithm: "log", Centred: "centred", Reverse: "reverse", IsCheck: "check", IsRoot: "is_root",
	Pinned: "pinned", EndsCall: "ends_call", FixesSize: "fixes_size", Piecewise: "piecewise",
	ChannelsLast: "channels_last", ChannelsFirst: "channels_first",
	TransposeLeft: "transpose_left", Invariant: "invariant",
	BiasGrad: "bias_grad", Descending: "descending", Moves: "moves", Feeds: "feeds", Again: "again",
}

// If is f where a condition holds, and otherwise empty.
func (f Flags) If(condition bool) Flags {
	if condition {
		return f
	}
	return 0
}

func (f Flags) String() string {
	var names []string
	for ; f != 0; f &= f - 1 {
		names = append(names, flagNames[1<<bits.TrailingZeros32(uint32(f))])
	}
	return strings.Join(names, " ")
}

// Has reports whether a flag is set.
func (a *Attrs) Has(flag Flags) bool { return a.Flags&flag != 0 }

// AttrSet is a set of the fields of Attrs, apart from Flags.
type AttrSet uint16

// The sets of one field each.
const (
	AttrDType AttrSet = 1 << iota
	AttrShape
	AttrOrder
	AttrAxis
	AttrAxes
	AttrStartEnd
	AttrInput
	AttrOffset
	AttrCall
	AttrRoot
	AttrWindow
	AttrFloat
	AttrReduction
	AttrRanks
	AttrStencil
)

// present is the set of the fields that are not zero.
func (a *Attrs) present() (set AttrSet) {
	add := func(field AttrSet, present bool) {
		if present {
			set |= field
		}
	}
	add(AttrDType, a.DType != Invalid)
	add(AttrShape, a.Shape.rank > 0)
	add(AttrOrder, a.Order != Order{})
	add(AttrAxis, a.Axis != 0)
	add(AttrAxes, a.Axes != 0)
	add(AttrStartEnd, a.Start != 0 || a.End != 0)
	add(AttrInput, a.Input != 0)
	add(AttrOffset, a.Offset != 0)
	add(AttrCall, a.Call != 0)
	add(AttrRoot, a.Root != 0)
	add(AttrWindow, a.Window != 0)
	add(AttrFloat, a.Float != 0)
	add(AttrReduction, a.Reduction != RankSum)
	add(AttrRanks, a.Ranks != nil)
	add(AttrStencil, a.Stencil != unique.Handle[Stencil]{})
	return set
}

// describe prints some fields and flags.
func (a *Attrs) describe(fields AttrSet, flags Flags) string {
	var parts []string
	add := func(field AttrSet, format string, values ...any) {
		if fields&field != 0 {
			parts = append(parts, fmt.Sprintf(format, values...))
		}
	}
	add(AttrDType, "%s", a.DType)
	add(AttrShape, "%s", a.Shape)
	add(AttrOrder, "order=%d", slices.Clone(a.Order[:min(slices.Max(a.Order[:])+1, MaxRank)]))
	add(AttrAxis, "axis=%d", a.Axis)
	add(AttrAxes, "axes=%d", a.Axes)
	add(AttrStartEnd, "%d:%d", a.Start, a.End)
	add(AttrInput, "input=%d", a.Input)
	add(AttrOffset, "offset=%d", a.Offset)
	add(AttrCall, "call=%d", a.Call)
	add(AttrRoot, "root=%d", a.Root)
	add(AttrWindow, "window=%d", a.Window)
	add(AttrFloat, "value=%g", a.Float)
	add(AttrReduction, "%s", a.Reduction)
	if a.Ranks != nil {
		add(AttrRanks, "ranks=%d", a.Ranks.Size)
	}
	if fields&AttrStencil != 0 {
		parts = append(parts, a.Stencil.Value().String())
	}
	if flags != 0 {
		parts = append(parts, flags.String())
	}
	return strings.Join(parts, " ")
}

func (a Attrs) String() string { return a.describe(a.present(), a.Flags) }

// check refuses attributes that mean nothing to an op.
func (a *Attrs) check(def *Def) error {
	if fields, flags := a.present()&^def.Attrs, a.Flags&^def.Flags; fields != 0 || flags != 0 {
		return fmt.Errorf("%s has no use for %s", def.Name, a.describe(fields, flags))
	}
	return nil
}

// AppendKey appends bytes that are equal only for equal attributes, for as long as their Ranks and Stencil stay alive.
func (a *Attrs) AppendKey(key []byte) []byte {
	return append(key, (*[unsafe.Sizeof(*a)]byte)(unsafe.Pointer(a))[:]...)
}
