package plan

import "github.com/sherd-ml/sherd/internal/ir"

// Way says that a Collective is a transfer: a copy between the device and the host's pinned memory. Each way has a
// lane. It is waited for as any other, but involves no other rank. Its group is the last, which is the device's own.
type Way uint8

// The ways. A collective between ranks has neither.
const (
	ToHost Way = iota + 1
	FromHost
)

// NewTransfer returns the kernel of a transfer, whose arguments are its destination and its source.
func NewTransfer(way Way, group int, bytes int64) *Collective {
	lane := map[Way]Lane{ToHost: toHostLane, FromHost: fromHostLane}[way]
	return &Collective{Op: ir.BroadcastFrom, Way: way, Lane: lane, Group: group, Parts: []Part{{DType: ir.Bool, Count: int(bytes)}}}
}

// HostBase is the base of the host's arena, in a plan that has one.
func (p *Plan) HostBase() int { return p.Bases - 1 }
