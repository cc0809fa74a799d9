package nv

import (
	"slices"
	"unsafe"
)

// LoadModule loads a cubin, or PTX that ends in a zero byte.
func (d *Driver) LoadModule(image []byte) (m Module, err error) {
	err = d.call("cuModuleLoadData", &m, image)
	return m, err
}

// UnloadModule frees a module.
func (d *Driver) UnloadModule(m Module) { d.release("cuModuleUnload", m) }

// Function finds a kernel, and allows it that many bytes of dynamic shared memory.
func (d *Driver) Function(m Module, name string, shared int) (f Function, err error) {
	const maxDynamicShared = 8
	if err = d.call("cuModuleGetFunction", &f, m, name); err == nil && shared > 0 {
		err = d.call("cuFuncSetAttribute", f, maxDynamicShared, shared)
	}
	return f, err
}

// Grid is a kernel with the sizes of its launch.
type Grid struct {
	Function                        Function
	Blocks, Layers, Threads, Shared int
	// Early lets the kernel start before the one ahead of it ends, for which it must itself wait.
	Early bool
}

// MaxWords bounds a kernel's parameters.
const MaxWords = 500

// Params holds a kernel's parameters, which are 64-bit words or one struct of them. The driver copies them at a launch.
type Params struct {
	Words    [MaxWords]uint64
	pointers [MaxWords]*uint64
}

// NewParams returns room for parameters.
func NewParams() *Params {
	p := new(Params)
	for i := range p.pointers {
		p.pointers[i] = &p.Words[i]
	}
	return p
}

// Launch enqueues a kernel.
func (d *Driver) Launch(g Grid, p *Params, s Stream) error {
	// This is CUlaunchConfig.
	config := &struct {
		sizes
		stream     Stream
		attributes *launchAttribute
		count      uint32
	}{sizes: g.sizes(), stream: s}
	if g.Early {
		config.attributes, config.count = &startEarly, 1
	}
	return d.call("cuLaunchKernelEx", config, g.Function, &p.pointers, nil)
}

type sizes struct {
	grid, block [3]uint32
	shared      uint32
}

func (g Grid) sizes() sizes {
	return sizes{[3]uint32{uint32(g.Blocks), uint32(g.Layers), 1}, [3]uint32{uint32(g.Threads), 1, 1}, uint32(g.Shared)}
}

// launchAttribute is CUlaunchAttribute.
type launchAttribute struct {
	id    uint64
	value [8]uint64
}

// startEarly is CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
var startEarly = launchAttribute{6, [8]uint64{1}}

// StartsEarly reports whether a card's launches may be Early. Graphs can hold such launches from CUDA 12.3.
func (d *Driver) StartsEarly(card Card) bool { return card.Arch >= 90 && d.version() >= 12030 }

// Graph is captured work that is ready to replay.
type Graph struct{ recorded, executable uintptr }

// Node is one launch in a graph.
type Node uintptr

// Capture records the work that enqueue puts on a stream.
func (d *Driver) Capture(s Stream, enqueue func() error) (*Graph, error) {
	const threadLocal = 1
	if err := d.call("cuStreamBeginCapture_v2", s, threadLocal); err != nil {
		return nil, err
	}
	g := new(Graph)
	err := enqueue()
	if ended := d.call("cuStreamEndCapture", s, &g.recorded); err == nil {
		err = ended
	}
	if err == nil {
		err = d.call("cuGraphInstantiateWithFlags", &g.executable, g.recorded, 0)
	}
	if err != nil {
		d.DestroyGraph(g)
		return nil, err
	}
	return g, nil
}

// LastNodes returns the nodes that the next launch on a capturing stream would follow.
func (d *Driver) LastNodes(s Stream) ([]Node, error) {
	var first uintptr
	var count int
	if err := d.call("cuStreamGetCaptureInfo_v2", s, new(int32), nil, nil, &first, &count); err != nil {
		return nil, err
	}
	return slices.Clone(unsafe.Slice((*Node)(unsafe.Pointer(first)), count)), nil
}

// Relaunch changes the parameters of a node in later replays.
func (d *Driver) Relaunch(g *Graph, n Node, grid Grid, p *Params) error {
	// This is CUDA_KERNEL_NODE_PARAMS_v2.
	node := &struct {
		function Function
		sizes
		params               *[MaxWords]*uint64
		extra, kern, context uintptr
	}{function: grid.Function, sizes: grid.sizes(), params: &p.pointers}
	return d.call("cuGraphExecKernelNodeSetParams_v2", g.executable, n, node)
}

// Replay enqueues a graph.
func (d *Driver) Replay(g *Graph, s Stream) error { return d.call("cuGraphLaunch", g.executable, s) }

// DestroyGraph frees a graph once its replays are done.
func (d *Driver) DestroyGraph(g *Graph) {
	if g.executable != 0 {
		d.release("cuGraphExecDestroy", g.executable)
	}
	if g.recorded != 0 {
		d.release("cuGraphDestroy", g.recorded)
	}
}
