package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// smallProduct is too short to share, and has nothing to cut or to fetch. Jobs, blocks and bands would take a fifth of its time.
type smallProduct struct{ *product }

func (p *product) isSmall() bool {
	return p.Varies == plan.Fixed && p.Batch*max(p.M, tallTileRows)*p.N*p.K < 2*taskWork &&
		p.sliceDepth == p.K && p.N <= p.stripCols && p.slotBytes == 0 && p.stagingBytes == 0 && !p.only.Fetches
}

// Run implements Kernel.
func (p smallProduct) Run(team *pool.Team, args []device.Ptr, _ device.Ptr, _ int) {
	a, b, c := uintptr(args[0]), uintptr(args[1]), uintptr(args[2])
	for range p.Batch {
		var f routine.Frame
		f.A, f.B, f.C, f.Addend, f.Depth = a, b, c, c, p.K
		if p.packB != nil {
			f.B = team.Scratch(0, p.packB.bytes(p.N))
			p.packB.pack(f.B, b, p.N, p.K)
		}
		p.only.multiply(p.M, p.N, &f)
		a, b, c = at(a, p.A.Batch*p.In.Size()), at(b, p.B.Batch*p.In.Size()), at(c, p.C.Batch*p.Out.Size())
	}
}
