package dist

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/shard"
)

// Group is this rank's end of a group of ranks. Its members must run the same collectives in the same order.
type Group struct {
	session *sherd.Session
	core    *shard.Group
	ranks   []int // in the job
	job     *comm.Job
	comm    *comm.Group // nil in a fake group
	isWorld bool
	aside   bool           // from Background
	pairs   map[int]*Group // with other members, by their ranks
	formed  []*Group       // those and others, which close with this one
	relays  []*shard.Group // what byHost has returned
}

var errBackground = errors.New("a background group moves no tensors")

func formGroup(s *sherd.Session, job *comm.Job, ranks []int, transport string) (*Group, error) {
	g, err := job.NewGroup(ranks, transport, bridge.Session(s).Device())
	if err != nil {
		return nil, err
	}
	return wrapGroup(s, job, g), nil
}

func wrapGroup(s *sherd.Session, job *comm.Job, g *comm.Group) *Group {
	group := &Group{session: s, ranks: g.Ranks(), job: job, comm: g}
	group.core = &shard.Group{Comm: g, Abort: job.Fail, Owner: group, Members: group.ranks}
	return group
}

func fakeGroup(s *sherd.Session, rank int, ranks []int) *Group {
	group := &Group{session: s, ranks: ranks}
	group.core = &shard.Group{Comm: comm.Fake(rank, len(ranks)), Owner: group, Members: ranks}
	return group
}

// Rank is this rank's number in the group, from 0.
func (g *Group) Rank() int { return g.core.Comm.Rank() }

// Size is the number of members.
func (g *Group) Size() int { return len(g.ranks) }

// Session is the session whose tensors the group moves.
func (g *Group) Session() *sherd.Session { return g.session }

// Transport names the transport in use.
func (g *Group) Transport() string {
	if g.comm == nil {
		return "fake"
	}
	return g.comm.Transport()
}

// Subgroup forms a group of some of g's ranks, numbered in the order given. Its members call it, and only they: any
// other rank gets an error. The transport is as in [Options].
func (g *Group) Subgroup(ranks []int, transport string) (*Group, error) {
	inJob := make([]int, len(ranks))
	for i, rank := range ranks {
		if rank < 0 || rank >= g.Size() || slices.Contains(ranks[:i], rank) {
			return nil, fmt.Errorf("subgroup %v: each rank must be from 0 to %d, and listed once", ranks, g.Size()-1)
		}
		inJob[i] = g.ranks[rank]
	}
	own := slices.Index(ranks, g.Rank())
	if own < 0 {
		return nil, fmt.Errorf("rank %d is not a member of subgroup %v; only members form a group", g.Rank(), ranks)
	}
	if g.comm == nil {
		return fakeGroup(g.session, own, inJob), nil
	}
	return formGroup(g.session, g.job, inJob, transport)
}

// Background forms a group of the same ranks for a goroutine beside the main work, such as one that saves or logs.
// Every member calls it. The group moves no tensors: it serves Exchange and Barrier, never waits for the device, and a
// wait in it does not count towards a deadlock.
func (g *Group) Background() (*Group, error) {
	group := fakeGroup(g.session, g.Rank(), g.ranks)
	if g.comm != nil {
		formed, err := g.job.NewBackground(g.ranks)
		if err != nil {
			return nil, err
		}
		group = wrapGroup(g.session, g.job, formed)
	}
	group.aside = true
	return group, nil
}

// awaitDevice waits for the collectives that are enqueued.
func (g *Group) awaitDevice() error {
	if g.aside {
		return nil
	}
	return g.session.Sync()
}

// Fail ends the job on every rank, with an error that names this one.
func (g *Group) Fail(cause error) {
	if g.job != nil {
		g.job.Fail(cause)
	}
}

// Close confirms that the members ran the same collectives, and frees the group. Closing the group from Join leaves
// the job, and closes its subgroups.
func (g *Group) Close() error {
	if g.comm == nil {
		return nil
	}
	if err := g.awaitDevice(); err != nil {
		g.job.Fail(err)
	}
	if g.isWorld {
		return g.job.Close()
	}
	var err error
	for _, part := range g.formed {
		err = cmp.Or(err, part.Close())
	}
	return cmp.Or(err, g.comm.Close())
}

// Exchange gives every member each member's message of up to 16 MiB, in the order of their ranks. It runs at once, on
// the host, even within a compiled call. Members must give the same label, which errors quote.
func (g *Group) Exchange(label string, message []byte) ([][]byte, error) {
	if g.comm == nil {
		return slices.Repeat([][]byte{message}, g.Size()), nil
	}
	return g.comm.Exchange(label, message)
}

// Barrier returns once every member has reached it. In a compiled call it is a step of the graph.
func (g *Group) Barrier() error {
	s := bridge.Session(g.session)
	c := s.Context()
	if c.Recording() && !g.aside {
		token := g.AllReduce(sherd.Zeros(g.session, sherd.Int32), Sum)
		c.CallHost(&engine.HostFunc{Name: "barrier", Run: func([]*engine.Value) (*engine.Value, error) { return nil, nil }}, bridge.Value(token))
		return nil
	}
	if err := g.awaitDevice(); err != nil {
		return err
	}
	_, err := g.Exchange("barrier", nil)
	return err
}

// Reduction is how a collective combines the ranks' values.
type Reduction uint8

// The reductions. Mean needs floats; Max and Min have no gradient.
const (
	Sum  = Reduction(ir.RankSum)
	Mean = Reduction(ir.RankMean)
	Max  = Reduction(ir.RankMax)
	Min  = Reduction(ir.RankMin)
)

// contextFor checks that the group can move a tensor.
func (g *Group) contextFor(op string, t *sherd.Tensor) *engine.Context {
	operands := []*engine.Value{bridge.Value(t)}
	c := engine.For(op, operands...)
	switch {
	case t.Session() != g.session:
		c.FailOn(op, operands, "the tensor and the group belong to different sessions")
	case g.aside:
		c.FailOn(op, operands, "%w", errBackground)
	}
	return c
}

// collective applies one to a tensor. Ranks must agree on the label, if there is one.
func (g *Group) collective(op ir.Op, a ir.Attrs, t *sherd.Tensor, label ...string) *sherd.Tensor {
	v := bridge.Value(t)
	c, operands := g.contextFor(op.String(), t), []*engine.Value{v}
	switch reduces := op.Pattern().Keeps == ir.Reduced; {
	case a.Reduction > ir.RankMin:
		c.FailOn(op.String(), operands, "unknown reduction")
	case a.Reduction >= ir.RankMax && t.NeedsGrad() && c.Taping():
		c.FailOn(op.String(), operands, "a %s over ranks has no gradient; Detach the tensor", a.Reduction)
	case reduces && t.DType() == sherd.Bool && a.Reduction < ir.RankMax:
		c.FailOn(op.String(), operands, "bools reduce only by Max or Min")
	}
	a.Ranks = g.core.Ranks(ir.Activations, label...)
	if g.Size() == 1 {
		c.Check(op, &a, []ir.Val{v})
		return t.Reshape(t.Shape()...) // a tensor of its own, with its own hooks, as on several ranks
	}
	return bridge.Tensor(c.With(op, a, v).(*engine.Value))
}

// AllReduce combines the members' tensors, and gives each the result. Like the other collectives on tensors, it works
// in eager and compiled code, and its gradient is that of the sum of all ranks' losses.
func (g *Group) AllReduce(t *sherd.Tensor, by Reduction) *sherd.Tensor {
	return g.collective(ir.AllReduce, ir.Attrs{Reduction: ir.Reduction(by)}, t)
}

// AllGather joins the members' tensors, of one shape, along the first axis.
func (g *Group) AllGather(t *sherd.Tensor) *sherd.Tensor {
	return g.collective(ir.AllGather, ir.Attrs{}, t)
}

// ReduceScatter combines the members' tensors, and gives each an equal part of the first axis.
func (g *Group) ReduceScatter(t *sherd.Tensor, by Reduction) *sherd.Tensor {
	return g.collective(ir.ReduceScatter, ir.Attrs{Reduction: ir.Reduction(by)}, t)
}

// AllToAll cuts the first axis into an equal part for each member, and sends part i to member i. The result has the same
// shape, and its part i is what member i sent. The members' tensors have one shape.
func (g *Group) AllToAll(t *sherd.Tensor) *sherd.Tensor {
	return g.collective(ir.AllToAll, ir.Attrs{}, t)
}

// Broadcast gives every member the root's tensor. The others pass one of the same type.
func (g *Group) Broadcast(t *sherd.Tensor, root int) *sherd.Tensor {
	if root < 0 || root >= g.Size() {
		fault.Fail("broadcast", "the root %d is not a rank of a group of %d", root, g.Size())
	}
	return g.collective(ir.BroadcastFrom, ir.Attrs{Root: root, Flags: ir.IsRoot.If(root == g.Rank())}, t)
}
