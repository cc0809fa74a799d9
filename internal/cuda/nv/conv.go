package nv

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// Conv is one of the three ops of a convolution. Its tensors are dense, start at multiples of 16 bytes and have their
// channels last, the weight included. Their IDs are 1 and 2 for the operands, and 3 for the result.
type Conv struct {
	ir.Stencil
	Op                     ir.Op
	Batch, Inputs, Outputs int
	In, Out                ir.DType
}

// Values of cuDNN's enumerations that only convolutions need.
const (
	descConv, descEngine                                    = 1, 2
	attrConvPrecision, attrConvMode, attrConvDilations      = 100, 101, 102
	attrConvStrides, attrConvAfter, attrConvBefore          = 103, 104, 105
	attrConvAxes, attrConfigEngine                          = 106, 300
	attrEngineNumerics, attrEngineBehaviour                 = 1303, 1305
	typeFloat, typeConvMode, typeNumerics, typeBehaviour    = 4, 7, 11, 19
	noteTensorCores, noteNarrows, noteNarrowSums, noteFFT   = 0, 1, 2, 3
	noteAnyOrder, noteWinograd, noteCompiles, mostNoteKinds = 4, 5, 0, 32
)

// convOperations has each op's kind of descriptor, and the attribute of its first scalar. The second scalar and the stencil
// follow that one. The tensors' attributes are by role.
var convOperations = map[ir.Op]struct {
	kind, scalars int
	tensors       [3]int
}{
	ir.Conv:           {10, 700, [3]int{ir.ConvWeight: 703, ir.ConvInput: 704, ir.ConvOutput: 705}},
	ir.ConvTransposed: {12, 706, [3]int{ir.ConvWeight: 709, ir.ConvInput: 710, ir.ConvOutput: 711}},
	ir.ConvWeightGrad: {11, 712, [3]int{ir.ConvWeight: 715, ir.ConvInput: 716, ir.ConvOutput: 717}},
}

var convIDs = []int{1, 2, 3}

func (c Conv) describe(ds *descriptors) descriptor {
	h, w := c.Slides[0], c.Slides[1]
	after := func(s ir.Slide) int { // most engines take only equal padding, which may go unused at the end
		if (s.In+2*s.Before-(s.Taps-1)*s.Dilation-1)/s.Stride+1 == s.Out {
			return s.Before
		}
		return max((s.Out-1)*s.Stride+(s.Taps-1)*s.Dilation+1-s.In-s.Before, 0)
	}
	const crossCorrelation int32 = 1
	stencil := ds.describe(descConv, attr(attrConvPrecision, typeData, dataFloat), attr(attrConvMode, typeConvMode, crossCorrelation),
		attr(attrConvAxes, typeInt64, 2), attr(attrConvBefore, typeInt64, h.Before, w.Before), attr(attrConvAfter, typeInt64, after(h), after(w)),
		attr(attrConvDilations, typeInt64, h.Dilation, w.Dilation), attr(attrConvStrides, typeInt64, h.Stride, w.Stride))
	dims := [3][4]int{
		ir.ConvInput: {c.Batch, c.Inputs, h.In, w.In}, ir.ConvOutput: {c.Batch, c.Outputs, h.Out, w.Out},
		ir.ConvWeight: {c.Outputs, c.Inputs / c.Groups, h.Taps, w.Taps},
	}
	g, op := opGraph{descriptors: ds}, convOperations[c.Op]
	links := []attribute{attr(op.scalars, typeFloat, float32(1)), attr(op.scalars+1, typeFloat, float32(0)), link(op.scalars+2, stencil)}
	for i, role := range c.Op.ConvRoles() {
		d, data := dims[role], dataFloat
		if []ir.DType{c.In, c.In, c.Out}[i] == ir.BFloat16 {
			data = dataBFloat16
		}
		channelsLast := layout{dims: d, strides: [4]int{d[1] * d[2] * d[3], 1, d[1] * d[3], d[1]}}
		links = append(links, link(op.tensors[role], g.declare(convIDs[i], data, channelsLast).descriptor))
	}
	return ds.describe(op.kind, links...)
}

// ConvLimits says which of cuDNN's engines may be used, beyond those that would lose digits.
type ConvLimits struct {
	Workspace  int64
	Repeatable bool
}

// RestoreConv makes a plan from what Save returned.
func (h Handle) RestoreConv(limits ConvLimits, saved []byte) (*Fused, error) {
	f := h.newFused(convIDs)
	f.finish(attr(attrPlanJSON, typeChar, saved...), limits.Workspace)
	return f.orError()
}

// BuildConvs returns up to so many plans, the likeliest to be fast first. An engine that must compile its kernel, which
// takes about a second, is the last resort.
func (h Handle) BuildConvs(c Conv, limits ConvLimits, most int) (plans []*Fused, err error) {
	ds := descriptors{calls: calls{library: &h.library}}
	defer ds.destroy()
	graph := ds.graphOf(h, c.describe(&ds))
	unfit := []int32{noteNarrows, noteNarrowSums, noteFFT, noteWinograd}
	if c.In == ir.Float32 {
		unfit = append(unfit, noteTensorCores) // that is TF32
	}
	if limits.Repeatable {
		unfit = append(unfit, noteAnyOrder)
	}
	err = errNoEngine
	var compiling []descriptor
	try := func(configs []descriptor, most int) {
		for _, config := range configs {
			if len(plans) < most {
				f := h.newFused(convIDs)
				f.finish(link(attrPlanConfig, config), limits.Workspace)
				if f, err = f.orError(); err == nil {
					plans = append(plans, f)
				}
			}
		}
	}
	for _, mode := range []int32{heuristicsA, heuristicsFallback} {
		for _, config := range ds.proposals(graph, mode) {
			if len(plans) == most {
				break
			}
			switch numerics, behaviour := ds.notesOf(config); {
			case ds.err != nil, slices.ContainsFunc(numerics, func(note int32) bool { return slices.Contains(unfit, note) }):
			case slices.Contains(behaviour, noteCompiles):
				compiling = append(compiling, config)
			default:
				try([]descriptor{config}, most)
			}
		}
		try(compiling[:min(len(compiling), mostCompiled)], 1)
		if len(plans) > 0 {
			return plans, nil
		}
		compiling = nil
	}
	if ds.err != nil {
		return nil, ds.err
	}
	return nil, err
}

// notesOf has what cuDNN says of a configuration's engine.
func (ds *descriptors) notesOf(config descriptor) (numerics, behaviour []int32) {
	engine := ds.blank(descEngine)
	ds.do("cudnnBackendGetAttribute", config, attrConfigEngine, typeDescriptor, 1, new(int), &engine)
	read := func(name, kind int) []int32 {
		notes, count := make([]int32, mostNoteKinds), 0
		ds.do("cudnnBackendGetAttribute", engine, name, kind, len(notes), &count, notes)
		return notes[:min(count, len(notes))]
	}
	return read(attrEngineNumerics, typeNumerics), read(attrEngineBehaviour, typeBehaviour)
}
