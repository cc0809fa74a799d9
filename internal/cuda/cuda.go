// Package cuda runs plans on an NVIDIA GPU.
package cuda

import (
	"errors"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/nvlib"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Options configures a device.
type Options struct {
	Ordinal       int  // taken modulo the number of cards
	Deterministic bool // results repeat bit for bit
	// Notify, if not nil, hears once of each slower path that the device takes.
	Notify func(string)
}

// ErrMissing matches an error that means that the machine lacks a GPU or one of NVIDIA's libraries.
var ErrMissing = nvlib.ErrMissing

// Report is what Probe found.
type Report struct {
	Cards     []Card
	Libraries []Library
	Err       error // why Open would fail, or nil
}

// Card is one GPU.
type Card struct {
	Name, Arch string
	Bytes      int64
}

// Library is one of NVIDIA's libraries. Err says why it is missing, and how to get it.
type Library struct {
	Name, Version, Path string
	Err                 error
}

// Open opens a GPU. The result is a device.GPU.
func Open(Options) (device.Device, error) { return nil, errors.ErrUnsupported }

// Probe reports on the machine's GPUs and libraries.
func Probe() Report { return Report{Err: errors.ErrUnsupported} }

// CompilePlan compiles a plan's kernels for an architecture such as "sm_80". It needs NVRTC, but no GPU.
func CompilePlan(*plan.Plan, string) error { return errors.ErrUnsupported }

// Target describes a GPU to the compiler.
func Target() *plan.Target {
	return &plan.Target{Name: "cuda", GroupRows: func(rows, _ int) int { return min(rows, 64) }, RowLength: 16384, ManyRows: 256,
		Workspace: func(plan.Kernel) int64 { return 0 }, Float32FLOPs: 50e12, BFloat16FLOPs: 650e12, BytesPerSecond: 3.5e12}
}
