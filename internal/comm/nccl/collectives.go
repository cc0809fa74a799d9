package nccl

import (
	"cmp"
	"fmt"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/nvlib"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Values of ncclDataType_t and ncclRedOp_t.
var (
	dataTypes  = map[ir.DType]uintptr{ir.Bool: 1, ir.Float8E4M3: 1, ir.Int32: 2, ir.Int64: 4, ir.Float16: 6, ir.Float32: 7, ir.BFloat16: 9}
	reductions = [...]uintptr{ir.RankSum: 0, ir.RankMax: 2, ir.RankMin: 3, ir.RankMean: 4}
)

// movers are NCCL's functions that move tensors.
type movers struct{ allReduce, allGather, reduceScatter, broadcast, send, receive uintptr }

func (m *movers) symbols() map[string]*uintptr {
	return map[string]*uintptr{
		"ncclAllReduce": &m.allReduce, "ncclAllGather": &m.allGather, "ncclReduceScatter": &m.reduceScatter,
		"ncclBroadcast": &m.broadcast, "ncclSend": &m.send, "ncclRecv": &m.receive,
	}
}

// operands are one tensor of a collective, as NCCL takes it. count and bytes are those of a share.
type operands struct{ dst, src, count, bytes, dtype, reduction, root, stream uintptr }

// enqueuer adds one tensor to the open NCCL group, and returns NCCL's result.
type enqueuer func(c *communicator, o operands) uintptr

var enqueuers = map[ir.Op]enqueuer{
	ir.AllGather: func(c *communicator, o operands) uintptr {
		return nvlib.Call(c.allGather, o.src, o.dst, o.count, o.dtype, c.handle, o.stream)
	},
	ir.ReduceScatter: func(c *communicator, o operands) uintptr {
		return nvlib.Call(c.reduceScatter, o.src, o.dst, o.count, o.dtype, o.reduction, c.handle, o.stream)
	},
	ir.AllReduce: func(c *communicator, o operands) uintptr {
		return nvlib.Call(c.allReduce, o.src, o.dst, o.count, o.dtype, o.reduction, c.handle, o.stream)
	},
	ir.BroadcastFrom: func(c *communicator, o operands) uintptr {
		return nvlib.Call(c.broadcast, o.src, o.dst, o.count, o.dtype, o.root, c.handle, o.stream)
	},
	ir.AllToAll: func(c *communicator, o operands) uintptr {
		for member := range uintptr(c.Size()) {
			sent := nvlib.Call(c.send, o.src+member*o.bytes, o.count, o.dtype, member, c.handle, o.stream)
			received := nvlib.Call(c.receive, o.dst+member*o.bytes, o.count, o.dtype, member, c.handle, o.stream)
			if result := cmp.Or(uint32(sent), uint32(received)); result != 0 && result != inProgress {
				return uintptr(result)
			}
		}
		return 0
	},
}

// enqueue takes the part's destination and source from the start of args.
func (c *communicator) enqueue(with enqueuer, op *plan.Collective, part plan.Part, args []device.Ptr, stream uintptr) error {
	dtype, ok := dataTypes[part.DType]
	if !ok {
		return fmt.Errorf("NCCL cannot move %v", part.DType)
	}
	o := operands{dst: uintptr(args[0]), src: uintptr(args[1]), count: uintptr(part.Count), dtype: dtype, root: uintptr(op.Root), stream: stream}
	o.bytes = o.count * uintptr(part.DType.Size())
	switch {
	case op.Op.Pattern().Keeps != ir.Reduced:
	case part.DType == ir.Bool && op.Reduce == ir.RankSum:
		o.reduction = reductions[ir.RankMax] // a boolean stays 0 or 1
	default:
		o.reduction = reductions[op.Reduce]
	}
	return c.check("NCCL", with(c, o))
}
