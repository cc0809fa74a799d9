package nv

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/host/nvlib"
)

// NVRTC compiles CUDA C. It needs neither a context nor a driver, and may compile on several threads at once.
type NVRTC struct {
	library
	major, minor int32
	archs        []int32
}

// OpenNVRTC loads the compiler.
func OpenNVRTC() (*NVRTC, error) {
	lib, err := nvlib.Open(nvlib.NVRTC)
	if err != nil {
		return nil, err
	}
	n := &NVRTC{library: library{Library: lib}}
	n.explain = func(status int32) string { return n.text("nvrtcGetErrorString", status) }
	var count int32
	c := calls{library: &n.library}
	c.do("nvrtcVersion", &n.major, &n.minor)
	c.do("nvrtcGetNumSupportedArchs", &count)
	n.archs = make([]int32, count)
	c.do("nvrtcGetSupportedArchs", n.archs)
	return n, c.err
}

// Version is such as "13.0".
func (n *NVRTC) Version() string { return fmt.Sprintf("%d.%d", n.major, n.minor) }

// Knows reports whether the compiler can make machine code for an architecture.
func (n *NVRTC) Knows(arch int) bool { return slices.Contains(n.archs, int32(arch)) }

// Compile returns a cubin. For an architecture that it does not know, it returns PTX for the driver to finish.
func (n *NVRTC) Compile(source string, arch int) ([]byte, error) {
	target, product := fmt.Sprint("sm_", arch), "CUBIN"
	if arch == 90 { // only this form has wgmma
		target += "a"
	}
	if !n.Knows(arch) {
		var nearest int32
		for _, known := range n.archs {
			if int(known) < arch {
				nearest = max(nearest, known)
			}
		}
		target, product = fmt.Sprint("compute_", nearest), "PTX"
	}
	options := []*byte{cString("--gpu-architecture=" + target), cString("--std=c++17"), cString("--disable-warnings")}
	if n.major > 12 || n.minor >= 4 {
		options = append(options, cString("--minimal"))
	}
	var program uintptr
	if err := n.call("nvrtcCreateProgram", &program, source, "kernels.cu", 0, nil, nil); err != nil {
		return nil, err
	}
	defer n.release("nvrtcDestroyProgram", &program)
	if err := n.call("nvrtcCompileProgram", program, len(options), options); err != nil {
		log, _ := n.output(program, "ProgramLog")
		return nil, fmt.Errorf("%w\n%.2000s", err, goString(log))
	}
	return n.output(program, product)
}

func (n *NVRTC) output(program uintptr, what string) ([]byte, error) {
	var size int
	if err := n.call("nvrtcGet"+what+"Size", program, &size); err != nil {
		return nil, err
	}
	content := make([]byte, size)
	return content, n.call("nvrtcGet"+what, program, content)
}
