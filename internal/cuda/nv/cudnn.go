package nv

import (
	"errors"
	"runtime"
	"strings"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/host/nvlib"
)

// CuDNN runs graphs of operations for which it has fused kernels.
type CuDNN struct{ library }

// OpenCuDNN loads the library. It needs no context.
func OpenCuDNN() (*CuDNN, error) {
	lib, err := nvlib.Open(nvlib.CuDNN)
	if err != nil {
		return nil, err
	}
	dnn := &CuDNN{library{Library: lib}}
	dnn.explain = func(status int32) string {
		reason := make([]byte, 300)
		dnn.release("cudnnGetLastErrorString", reason, len(reason))
		return strings.Join(strings.Fields(dnn.text("cudnnGetErrorString", status)+" "+goString(reason)), " ")
	}
	return dnn, nil
}

// Release is such as 91400.
func (dnn *CuDNN) Release() int {
	version, _ := dnn.invoke("cudnnGetVersion")
	return int(version)
}

// Version is such as "9.14.0".
func (dnn *CuDNN) Version() string { return dotted(dnn.Release()) }

// Values of cudnnBackendDescriptorType_t.
const (
	descPointwise, descEngineConfig, descHeuristics, descPlan = 0, 3, 4, 5
	descPointwiseOp, descOperationGraph, descVariantPack      = 13, 15, 16
	descTensor, descMatmul, descMatmulOp                      = 17, 18, 19
	descReduction, descReductionOp, descReshapeOp             = 21, 22, 31
)

// Values of cudnnBackendAttributeName_t.
const (
	attrHeuristicsMode, attrHeuristicsGraph, attrHeuristicsFound    = 200, 201, 202
	attrPlanHandle, attrPlanConfig, attrPlanWorkspace, attrPlanJSON = 400, 401, 402, 405
	attrGraphHandle, attrGraphOps                                   = 800, 801
	attrPackIDs, attrPackPointers, attrPackWorkspace                = 1000, 1001, 1003
)

// Values of cudnnBackendAttributeType_t.
const (
	typeHandle, typeData, typeBool, typeInt64, typePointer = 0, 1, 2, 3, 6
	typeHeuristics, typePointwiseMode, typeDescriptor      = 8, 14, 15
	typeDouble, typeReductionMode, typeChar                = 5, 18, 24
)

type descriptor uintptr

type attribute struct {
	name, kind, count int
	values            any
}

// attr makes an attribute. T must have the size of the C type, which is int32 for an enumeration.
func attr[T any](name, kind int, values ...T) attribute {
	return attribute{name, kind, len(values), values}
}

func link(name int, to ...descriptor) attribute { return attr(name, typeDescriptor, to...) }

// descriptors makes descriptors until a call fails, and frees them together.
type descriptors struct {
	calls
	made []descriptor
}

func (ds *descriptors) blank(kind int) (d descriptor) {
	ds.do("cudnnBackendCreateDescriptor", kind, &d)
	if ds.err == nil {
		ds.made = append(ds.made, d)
	}
	return d
}

func (ds *descriptors) describe(kind int, attributes ...attribute) descriptor {
	d := ds.blank(kind)
	for _, a := range attributes {
		ds.do("cudnnBackendSetAttribute", d, a.name, a.kind, a.count, a.values)
	}
	ds.do("cudnnBackendFinalize", d)
	return d
}

func (ds *descriptors) count(d descriptor, name, kind int) (n int) {
	ds.do("cudnnBackendGetAttribute", d, name, kind, 0, &n, nil)
	return n
}

func (ds *descriptors) destroy() {
	for i := len(ds.made) - 1; i >= 0; i-- {
		ds.release("cudnnBackendDestroyDescriptor", ds.made[i])
	}
	ds.made = nil
}

// Handle serves one thread, and one stream, at a time. It must outlive the plans that it builds, which any handle can run.
type Handle struct {
	*CuDNN
	id uintptr
}

// NewHandle makes a handle.
func (dnn *CuDNN) NewHandle() (Handle, error) {
	h := Handle{CuDNN: dnn}
	err := dnn.call("cudnnCreate", &h.id)
	return h, err
}

// Close frees the handle, if there is one.
func (h Handle) Close() {
	if h.id != 0 {
		h.release("cudnnDestroy", h.id)
	}
}

// Fused is a compiled graph.
type Fused struct {
	Workspace int64

	descriptors
	builder uintptr
	plan    descriptor
	ids     []int // of the tensors in device memory, and then of the scalars
	scalars []float32
}

func (h Handle) newFused(ids []int) *Fused {
	return &Fused{descriptors: descriptors{calls: calls{library: &h.library}}, builder: h.id, ids: ids}
}

func (f *Fused) orError() (*Fused, error) {
	if f.err != nil {
		f.Destroy()
		return nil, f.err
	}
	return f, nil
}

// Values of cudnnBackendHeurMode_t.
const heuristicsFallback, heuristicsA int32 = 2, 3

// mostCompiled bounds the configurations that are tried, among those that take a second each.
const mostCompiled = 3

func (ds *descriptors) graphOf(h Handle, operations ...descriptor) descriptor {
	return ds.describe(descOperationGraph, attr(attrGraphHandle, typeHandle, h.id), link(attrGraphOps, operations...))
}

// proposals lists the configurations of engines that some heuristics find for a graph, the best first.
func (ds *descriptors) proposals(graph descriptor, mode int32) []descriptor {
	heuristics := ds.describe(descHeuristics, link(attrHeuristicsGraph, graph), attr(attrHeuristicsMode, typeHeuristics, mode))
	configs := make([]descriptor, ds.count(heuristics, attrHeuristicsFound, typeDescriptor))
	for i := range configs {
		configs[i] = ds.blank(descEngineConfig)
	}
	var found int
	if len(configs) > 0 {
		ds.do("cudnnBackendGetAttribute", heuristics, attrHeuristicsFound, typeDescriptor, len(configs), &found, configs)
	}
	return configs[:min(found, len(configs))]
}

// compile takes the first configuration that the heuristics propose and that needs no more than that workspace.
func (f *Fused) compile(graph descriptor, workspace int64) {
	configs := f.proposals(graph, heuristicsA)
	if f.err != nil {
		return
	}
	f.err = errNoEngine
	for _, config := range configs[:min(len(configs), mostCompiled)] {
		f.err = nil
		f.finish(link(attrPlanConfig, config), workspace)
		if f.err == nil {
			return
		}
	}
}

var errNoEngine = errors.New("it has no engine for this shape")

func (f *Fused) finish(source attribute, workspace int64) {
	f.plan = f.describe(descPlan, attr(attrPlanHandle, typeHandle, f.builder), source)
	f.do("cudnnBackendGetAttribute", f.plan, attrPlanWorkspace, typeInt64, 1, new(int), &f.Workspace)
	if f.err == nil && f.Workspace > workspace {
		f.err = errors.New("its engine needs too much scratch memory")
	}
}

// Save returns the plan in a form that the same version of the library can restore, or nil.
func (f *Fused) Save() []byte {
	ds := descriptors{calls: calls{library: f.library}}
	saved := make([]byte, ds.count(f.plan, attrPlanJSON, typeChar))
	ds.do("cudnnBackendGetAttribute", f.plan, attrPlanJSON, typeChar, len(saved), new(int), saved)
	if ds.err != nil {
		return nil
	}
	return saved
}

// Run enqueues the graph. The addresses are indexed by the tensors' IDs.
func (f *Fused) Run(h Handle, addresses []uintptr, workspace uintptr, s Stream) error {
	var pointers []uintptr
	for _, id := range f.ids[:len(f.ids)-len(f.scalars)] {
		pointers = append(pointers, addresses[id])
	}
	for i := range f.scalars {
		pointers = append(pointers, uintptr(unsafe.Pointer(&f.scalars[i])))
	}
	defer runtime.KeepAlive(f)
	ds := descriptors{calls: calls{library: f.library}}
	defer ds.destroy()
	ds.do("cudnnSetStream", h.id, s)
	pack := ds.describe(descVariantPack, attr(attrPackIDs, typeInt64, f.ids...),
		attr(attrPackPointers, typePointer, pointers...), attr(attrPackWorkspace, typePointer, workspace))
	ds.do("cudnnBackendExecute", h.id, f.plan, pack)
	return ds.err
}

// Destroy frees the plan.
func (f *Fused) Destroy() { f.destroy() }
