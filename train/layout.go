package train

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sherd-ml/sherd/dist"
)

// The axes along which ranks are laid out, from the outermost. Ranks that talk most are neighbours, and so share a host.
const (
	pipelineAxis = "pipeline"
	replicaAxis  = "replica"
	shardAxis    = "shard"
	expertAxis   = "expert"
	contextAxis  = "context"
	tensorAxis   = "tensor"
)

// dataAxes are those along which ranks have other examples. Along the rest they work on the same.
var dataAxes = []string{replicaAxis, shardAxis, expertAxis}

// degree is a flag that gives an axis its ranks.
type degree struct {
	flag  string
	ranks int
}

func (s Setup) degrees() []degree {
	return []degree{{"tp", s.TensorRanks}, {"cp", s.ContextRanks}, {"pp", s.PipelineRanks}, {"ep", s.ExpertRanks}}
}

// modelRanks is how many ranks work together on each example.
func (s Setup) modelRanks() int {
	return max(s.TensorRanks, 1) * max(s.ContextRanks, 1) * max(s.PipelineRanks, 1)
}

// dataRanks is into how many shares some ranks divide a batch.
func (s Setup) dataRanks(ranks int) int { return max(ranks/s.modelRanks(), 1) }

// folded is how many of the expert ranks differ as context ranks do, and how many as tensor ranks do. They take all of those that they can, since
// an expert is quickest whole, and a token then travels once. The rest of them differ as data ranks do.
func (s Setup) folded() (context, tensor int) {
	experts := max(s.ExpertRanks, 1)
	tensor = gcd(experts, max(s.TensorRanks, 1))
	return gcd(experts/tensor, max(s.ContextRanks, 1)), tensor
}

// expertDataRanks is that rest.
func (s Setup) expertDataRanks() int {
	context, tensor := s.folded()
	return max(s.ExpertRanks, 1) / context / tensor
}

func (s Setup) isFolded() bool { return s.expertDataRanks() < s.ExpertRanks }

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// validateDegrees checks that the degrees, one after another, divide the ranks that are left. Expert ranks include the tensor and context ranks.
func (s Setup) validateDegrees(ranks int) error {
	left, before := ranks, ""
	for _, d := range append(s.degrees(), degree{"replicas", s.Replicas}) {
		if err := within(d.flag, d.ranks, 0, mostPlannedRanks); err != nil {
			return err
		}
		among, after, taken := left, before, d.ranks
		if d.flag == "ep" {
			among, after, taken = ranks/max(s.PipelineRanks, 1), "", s.expertDataRanks()
			if among < ranks {
				after = " of a stage"
			}
		}
		switch {
		case taken <= 1:
			continue
		case left%taken != 0:
			return fmt.Errorf("--%s %d does not divide the %s%s; use %s, or a multiple of %d ranks",
				d.flag, d.ranks, count(int64(among), "rank"), after, divisors(among), ranks/left*taken)
		}
		left, before = left/taken, cmp.Or(before, " left by")+fmt.Sprintf(" --%s %d", d.flag, d.ranks)
	}
	return nil
}

// divisors lists those of n in words.
func divisors(n int) string {
	var list []string
	for d := 1; d < n; d++ {
		if n%d == 0 {
			list = append(list, strconv.Itoa(d))
		}
	}
	if list == nil {
		return "1"
	}
	return fmt.Sprintf("%s or %d", strings.Join(list, ", "), n)
}

// strategy is Parallel, and the degrees above 1 as flags.
func (s Setup) strategy() string {
	text := s.Parallel
	for _, d := range s.degrees() {
		if d.ranks > 1 {
			text += fmt.Sprintf(" --%s %d", d.flag, d.ranks)
		}
	}
	if s.Interleave > 1 {
		text += fmt.Sprint(" --interleave ", s.Interleave)
	}
	return text
}

// A grid is the ranks of a job along the axes. All ranks ask it for the same groups in the same order, since it forms each
// on first use.
type grid struct {
	world *dist.Group
	dims  []dist.Dim // the axes of several ranks
	mesh  *dist.Mesh // nil unless there are several of those
	alone *dist.Group
}

func (s Setup) gridOver(world *dist.Group) (g *grid, err error) {
	replicas, experts := max(s.Replicas, 1), s.expertDataRanks()
	g = &grid{world: world, dims: slices.DeleteFunc([]dist.Dim{
		{Name: pipelineAxis, Size: s.PipelineRanks},
		{Name: replicaAxis, Size: replicas},
		{Name: shardAxis, Size: s.dataRanks(world.Size()) / replicas / experts},
		{Name: expertAxis, Size: experts},
		{Name: contextAxis, Size: s.ContextRanks},
		{Name: tensorAxis, Size: s.TensorRanks},
	}, func(d dist.Dim) bool { return d.Size <= 1 })}
	if len(g.dims) > 1 || s.modelRanks() > 1 {
		g.mesh, err = dist.NewMesh(world, g.dims...)
	}
	return g, err
}

// at is this rank's number among those that differ from it only along some axes, and how many they are.
func (g *grid) at(axes ...string) (rank, ranks int) {
	stride, ranks := g.world.Size(), 1
	for _, d := range g.dims {
		stride /= d.Size
		if slices.Contains(axes, d.Name) {
			rank, ranks = rank*d.Size+g.world.Rank()/stride%d.Size, ranks*d.Size
		}
	}
	return rank, ranks
}

// present leaves out the axes of one rank.
func (g *grid) present(axes ...string) (names []string) {
	for _, d := range g.dims {
		if slices.Contains(axes, d.Name) {
			names = append(names, d.Name)
		}
	}
	return names
}

// group is the ranks that at numbers.
func (g *grid) group(axes ...string) (_ *dist.Group, err error) {
	switch names := g.present(axes...); {
	case len(names) == len(g.dims):
		return g.world, nil
	case names != nil:
		return g.mesh.Flatten(names...)
	case g.alone == nil:
		g.alone, err = g.world.Subgroup([]int{g.world.Rank()}, "")
	}
	return g.alone, err
}

// sharers is group for ranks that share parameters. A group has one lane, so those that also move activations form another.
func (g *grid) sharers(axes ...string) (*dist.Group, error) {
	names := g.present(axes...)
	if len(names) != 1 || names[0] == shardAxis || names[0] == contextAxis && len(g.dims) == 1 {
		return g.group(axes...)
	}
	stride := g.world.Size()
	for _, d := range g.dims[:1+slices.IndexFunc(g.dims, func(d dist.Dim) bool { return d.Name == names[0] })] {
		stride /= d.Size
	}
	rank, ranks := g.at(axes...)
	members := make([]int, ranks)
	for i := range members {
		members[i] = g.world.Rank() + (i-rank)*stride
	}
	return g.world.Subgroup(members, "")
}

// groups are those that every trainer needs.
type groups struct {
	*grid
	data     *dist.Group // its ranks have other examples
	shards   *dist.Group // share the parameters, or under DDP hold them alike
	stages   *dist.Group // nil without a pipeline
	replicas *dist.Group // nil unless there are several copies of the shards
	// These are nil unless the experts are split. The first have other experts, and the second share this rank's.
	experts, expertShards *dist.Group
}

// foldedGroups forms the groups of split experts whose ranks include tensor or context ranks.
func (s Setup) foldedGroups(world *dist.Group) (experts, shards *dist.Group, err error) {
	tensors, contexts := max(s.TensorRanks, 1), max(s.ContextRanks, 1)
	context, tensor := s.folded()
	together, size := tensors*contexts, world.Size()/max(s.PipelineRanks, 1)/max(s.Replicas, 1)
	// seat tells a rank's experts, and which of their copies it is among.
	seat := func(rank int) (own, among [3]int) {
		t, c, d := rank%tensors, rank/tensors%contexts, rank/together
		return [3]int{t % tensor, c % context, d % s.expertDataRanks()}, [3]int{t / tensor, c / context, d / s.expertDataRanks()}
	}
	own, among := seat(world.Rank())
	var others, same []int
	for i := range size {
		rank := world.Rank()/size*size + i
		its, itsCopy := seat(rank)
		if itsCopy == among {
			others = append(others, rank)
		}
		if its == own {
			same = append(same, rank)
		}
	}
	if experts, err = world.Subgroup(others, ""); err == nil {
		shards, err = world.Subgroup(same, "")
	}
	return experts, shards, err
}

// groupsOver forms them. Context ranks have different tokens, so they share parameters as data ranks do.
func (r Recipe) groupsOver(world *dist.Group) (_ *groups, err error) {
	if r.groups != nil {
		return r.groups, nil
	}
	g := new(groups)
	if g.grid, err = r.gridOver(world); err != nil {
		return nil, err
	}
	if g.data, err = g.group(dataAxes...); err != nil {
		return nil, err
	}
	if r.PipelineRanks > 1 {
		if g.stages, err = g.group(pipelineAxis); err != nil {
			return nil, err
		}
	}
	if r.isFolded() {
		if g.experts, g.expertShards, err = r.foldedGroups(world); err != nil {
			return nil, err
		}
	} else if r.ExpertRanks > 1 {
		if g.experts, err = g.group(expertAxis); err != nil {
			return nil, err
		}
		if g.expertShards, err = g.sharers(shardAxis, contextAxis); err != nil {
			return nil, err
		}
	}
	if g.shards, err = g.sharers(shardAxis, expertAxis, contextAxis); err == nil && r.Replicas > 1 {
		g.replicas, err = g.group(replicaAxis)
	}
	return g, err
}
