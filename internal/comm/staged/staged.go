// Package staged runs collectives between processes in rounds: each rank packs a lane of bytes for the others, and
// unpacks or reduces what they packed. Sums are taken in the order of the ranks, so every medium gives the same bits.
package staged

import (
	"github.com/sherd-ml/sherd/internal/comm/reduce"
	"github.com/sherd-ml/sherd/internal/comm/transport"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Medium carries lanes between the members of a group.
type Medium interface {
	// Outbox is this round's lane for a member. The rank's own lane is the one that all can be shown.
	Outbox(member int) device.Ptr
	// Swap ends a round. It gives each other member the first bytes of its lane, or with shared, of this rank's own.
	// It sets inboxes to what they gave, which lasts until the next Swap. It fails if a signature differs.
	Swap(signature uint64, shared bool, bytes int, inboxes []device.Ptr) error
	Close() error
}

// Align is the alignment of a lane, of its size, and of each tensor's piece in it.
const Align = 64

// smallReduce is the size up to which an all-reduce saves a round by having every rank reduce everything.
const smallReduce = 16 << 10

type rounds struct {
	Medium
	rank, size, lane int
	inboxes, sources []device.Ptr

	// The collective in progress.
	c         *plan.Collective
	signature uint64
	pieces    []piece
	filled    int
}

// piece is a run of elements of one tensor that travels in the current round.
type piece struct {
	dtype        ir.DType
	dst, src     device.Ptr
	first, count int        // within a share
	share, total int        // elements in a member's share, and in all shares, of which the last may be short
	at           device.Ptr // within a lane
}

// of returns the offset in bytes and the count of the piece's elements within a member's share.
func (p *piece) of(member int) (device.Ptr, int) {
	start := min(member*p.share+p.first, p.total)
	return device.Ptr(start * p.dtype.Size()), min(p.count, p.total-start)
}

func (p *piece) copy(dst, src device.Ptr, count int) { transport.Copy(dst, src, count*p.dtype.Size()) }

// New returns a transport over a medium whose lanes have the given size.
func New(g *transport.Group, m Medium, lane int) transport.Transport {
	n := g.Size()
	return &rounds{Medium: m, rank: g.Rank, size: n, lane: lane, inboxes: make([]device.Ptr, n), sources: make([]device.Ptr, n)}
}

func (r *rounds) Run(c *plan.Collective, signature uint64, args []device.Ptr, _ uintptr) error {
	r.c, r.signature, r.pieces, r.filled = c, signature, r.pieces[:0], 0
	sliced := c.Op == ir.AllReduce && transport.Bytes(c, r.size) > smallReduce
	for i, part := range c.Parts {
		p := piece{dtype: part.DType, dst: args[2*i], src: args[2*i+1], share: part.Count, total: part.Count * r.size}
		if sliced {
			p.share, p.total = (part.Count+r.size-1)/r.size, part.Count
		}
		for ; p.first < p.share; p.first += p.count {
			if r.filled == r.lane {
				if err := r.round(sliced); err != nil {
					return err
				}
			}
			p.count, p.at = min(p.share-p.first, (r.lane-r.filled)/p.dtype.Size()), device.Ptr(r.filled)
			r.pieces = append(r.pieces, p)
			r.filled += (p.count*p.dtype.Size() + Align - 1) &^ (Align - 1)
		}
	}
	return r.round(sliced)
}

func (r *rounds) round(sliced bool) (err error) {
	switch {
	case sliced:
		if err = r.reduceScatter(r.rank); err == nil {
			err = r.allGather(true)
		}
	case r.c.Op == ir.ReduceScatter:
		err = r.reduceScatter(0)
	case r.c.Op == ir.AllGather:
		err = r.allGather(false)
	case r.c.Op == ir.AllReduce:
		err = r.allReduce()
	default:
		err = r.broadcast()
	}
	r.pieces, r.filled = r.pieces[:0], 0
	return err
}

// reduceScatter leaves this rank's result at the given share of the destination.
func (r *rounds) reduceScatter(into int) error {
	for member := range r.size {
		if member != r.rank {
			lane := r.Outbox(member)
			for i := range r.pieces {
				p := &r.pieces[i]
				offset, count := p.of(member)
				p.copy(lane+p.at, p.src+offset, count)
			}
		}
	}
	if err := r.Swap(r.signature, false, r.filled, r.inboxes); err != nil {
		return err
	}
	for i := range r.pieces {
		p := &r.pieces[i]
		from, count := p.of(r.rank)
		to, _ := p.of(into)
		r.reduce(p, p.dst+to, p.src+from, count)
	}
	return nil
}

func (r *rounds) reduce(p *piece, dst, own device.Ptr, count int) {
	for member, inbox := range r.inboxes {
		r.sources[member] = inbox + p.at
	}
	r.sources[r.rank] = own
	reduce.Into(dst, r.sources, count, p.dtype, r.c.Reduce)
}

// show gives every member this rank's sources, or with inPlace, its share of the destinations.
func (r *rounds) show(inPlace bool) error {
	lane := r.Outbox(r.rank)
	for i := range r.pieces {
		p := &r.pieces[i]
		from, share := p.src, 0
		if inPlace {
			from, share = p.dst, r.rank
		}
		offset, count := p.of(share)
		p.copy(lane+p.at, from+offset, count)
	}
	return r.Swap(r.signature, true, r.filled, r.inboxes)
}

func (r *rounds) allGather(inPlace bool) error {
	if err := r.show(inPlace); err != nil {
		return err
	}
	for member, inbox := range r.inboxes {
		for i := range r.pieces {
			p := &r.pieces[i]
			to, count := p.of(member)
			if member != r.rank {
				p.copy(p.dst+to, inbox+p.at, count)
			} else if !inPlace {
				from, _ := p.of(0)
				p.copy(p.dst+to, p.src+from, count)
			}
		}
	}
	return nil
}

func (r *rounds) allReduce() error {
	if err := r.show(false); err != nil {
		return err
	}
	for i := range r.pieces {
		p := &r.pieces[i]
		offset, count := p.of(0)
		r.reduce(p, p.dst+offset, p.src+offset, count)
	}
	return nil
}

func (r *rounds) broadcast() (err error) {
	if r.rank == r.c.Root {
		err = r.show(false)
	} else {
		err = r.Swap(r.signature, true, 0, r.inboxes)
	}
	if err != nil {
		return err
	}
	for i := range r.pieces {
		p := &r.pieces[i]
		offset, count := p.of(0)
		from := r.inboxes[r.c.Root] + p.at
		if r.rank == r.c.Root {
			from = p.src + offset
		}
		p.copy(p.dst+offset, from, count)
	}
	return nil
}
