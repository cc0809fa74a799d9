package exec

import (
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Executable is a plan that a device has loaded.
type Executable struct {
	*passes.Result
	x          *Executor
	inputs     int
	program    device.Program
	groups     []Group
	comms      []device.Comm
	announced  [][]*plan.Collective // by group
	stages     []int                // the step at which each stage ends
	hostSteps  []int
	small      []int64 // for each output, its offset among the small results, or -1
	smallBytes int64
	early      earlyResults
	freshBytes int64  // of the outputs that get memory of their own
	away       []bool // if the session offloads, which inputs the plan expects on the host
	fit        *fit   // nil if the plan is held to no budget

	mu   sync.Mutex
	idle []*runState
}

// Load compiles a graph. forUser, if not nil, says which outputs go to the Go heap if they are small.
func (x *Executor) Load(g *ir.Graph, opts passes.Options, forUser []bool) *Executable {
	return x.LoadFor(g, opts, forUser, nil)
}

// LoadFor is Load with the inputs of the first run, which a session that offloads needs.
func (x *Executor) LoadFor(g *ir.Graph, opts passes.Options, forUser []bool, inputs []Buffer) *Executable {
	if x.Device.IsShut() {
		fault.Check("compile", device.ErrClosed)
	}
	opts.Target, opts.Verify = x.Device.Target(), x.Verify
	e := &Executable{x: x, inputs: g.Inputs}
	e.placeOutputs(g, forUser)
	if opts.Mode != passes.OneByOne {
		e.fit = x.newFit(g, opts, forUser, e)
		opts.Room = e.fit.room()
		if x.LeastBudget != nil {
			opts.Room, opts.Overdraws = 1, true
		}
	}
	var result *passes.Result
	var err error
	if e.fit != nil && x.Memory.Offloads() {
		result, err = e.compileOffloading(g, opts, inputs)
	} else {
		result, err = passes.Compile(g, opts)
	}
	fault.Check("compile", e.fit.explain(err))
	e.Result, e.announced = result, make([][]*plan.Collective, len(result.Groups))
	e.program = loadProgram(x.Device, e, result.Plan)
	for _, ranks := range result.Groups {
		group := ranks.Comm.(Group)
		e.groups, e.comms = append(e.groups, group), append(e.comms, group.Transport())
	}
	if e.away != nil {
		e.comms = append(e.comms, device.Pinned{Gate: x.Device})
	}
	for i, step := range result.Plan.Steps {
		switch k := step.Kernel.(type) {
		case *plan.Collective:
			if k.Way != 0 {
				continue
			}
			e.announced[k.Group] = append(e.announced[k.Group], k)
			if EndsStage(result.Nodes[i][0]) {
				e.stages = append(e.stages, i+1)
			}
		case *plan.Host:
			e.hostSteps = append(e.hostSteps, i)
		}
	}
	e.stages, e.early = append(e.stages, len(result.Plan.Steps)), e.findEarlyResults()
	return e
}

func (e *Executable) placeOutputs(g *ir.Graph, forUser []bool) {
	for i, out := range g.Outputs {
		offset := int64(-1)
		if bytes := out.Value.Of.Bytes(); forUser != nil && forUser[i] && bytes <= memory.LargestOnHost {
			offset, e.smallBytes = e.smallBytes, e.smallBytes+alignUp(bytes, 16)
		} else if out.Over == ir.Fresh {
			e.freshBytes += device.BlockBytes(bytes)
		}
		e.small = append(e.small, offset)
	}
}
