package testkit

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

type retargeted struct {
	device.Device
	target plan.Target
}

func (d *retargeted) Target() *plan.Target { return &d.target }

// retargetedGPU is still a GPU, whose memory the host must not touch.
type retargetedGPU struct {
	device.GPU
	target *plan.Target
}

func (d retargetedGPU) Target() *plan.Target { return d.target }

// WithoutKernels has a new session decompose some ops, as a back end without their kernels does.
func WithoutKernels(s *sherd.Session, ops ...ir.Op) *sherd.Session {
	gate := bridge.Session(s).Executor().Device
	d, hasKernel := &retargeted{gate.Device, *gate.Target()}, gate.Target().HasKernel
	d.target.HasKernel = func(op ir.Op, a *ir.Attrs, in []*ir.Type) bool {
		return !slices.Contains(ops, op) && hasKernel(op, a, in)
	}
	if gpu, is := gate.Device.(device.GPU); is {
		gate.Device = retargetedGPU{gpu, &d.target}
	} else {
		gate.Device = d
	}
	return s
}
