package training

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/sherd-ml/sherd/dist"
)

const mostRanks = 4

// program is all that a seed decides. Its two stages train the same model one after the other.
type program struct {
	Seed              uint64
	Width, Vocabulary int
	Layers            []string
	Recomputed        []bool // for each layer
	Tied, Carries     bool
	Loss, Optimizer   string
	Clip, Gate, Hooks bool
	Sum               bool // the policy adds gradients, and the program divides the loss

	Steps, MicroBatches int
	Accumulation        string
	// The save comes after so many micro-batches, of all steps together.
	SavedAfter int
	InSeries   bool
	Stages     [2]stage
}

// stage is a way to run a program. The zero value, with one rank, is the reference.
type stage struct {
	Ranks int
	Mode  string
	// Units has the strategy of each layer, or nil to leave it to the root, which comes last.
	Units    []*strategy
	Evaluate bool // between the updates
	// Pipelined puts the layers on two or three stages. Four ranks are two such pipelines.
	Pipelined bool
}

type strategy struct {
	Shard, Hybrid bool
	Policy        dist.Policy
}

func (st *strategy) String() string {
	switch {
	case st == nil:
		return "-"
	case !st.Shard:
		return fmt.Sprint("ddp/", st.Policy.BucketBytes)
	}
	return fmt.Sprintf("shard/hybrid=%t/flat=%t/reshard=%d", st.Hybrid, st.Policy.Flat, st.Policy.Reshard)
}

// The kinds of layer.
const (
	linear    = "linear"
	layerNorm = "layernorm"
	batchNorm = "batchnorm"
	dropout   = "dropout"
	experts   = "experts"   // each row takes one of three, or none, so ranks use different parameters
	again     = "again"     // the first layer once more
	sometimes = "sometimes" // used in some micro-batches
	unused    = "unused"
	frozen    = "frozen"
	counting  = "counting"  // has a state that all ranks change alike
	penalised = "penalised" // adds a mean of its own to the loss
)

// How a step runs.
const (
	eager    = "eager"
	compiled = "compiled" // all its micro-batches and the update in one call
	pieces   = "pieces"   // each forward pass, backward pass and update in a call
	broken   = "broken"   // in one call, with graph breaks
)

// How micro-batches add up.
const (
	syncEach    = "sync-each"
	syncLast    = "sync-last"
	syncNever   = "sync-never"
	oneBackward = "one-backward"
)

type chooser struct{ *rand.Rand }

func oneOf[T any](c chooser, choices ...T) T { return choices[c.IntN(len(choices))] }

func (c chooser) oneIn(n int) bool { return c.IntN(n) == 0 }

func newProgram(seed uint64) *program {
	c := chooser{rand.New(rand.NewPCG(seed, 0))}
	p := &program{
		Seed: seed, Width: oneOf(c, 3, 8), Vocabulary: oneOf(c, 5, 11), Tied: c.oneIn(2), Carries: c.oneIn(8),
		Loss: oneOf(c, "cross-entropy", "cross-entropy", "mse", "mean"), Optimizer: oneOf(c, "adamw", "adamw", "sgd", "two", "own"),
		Clip: c.oneIn(2), Gate: c.oneIn(3), Hooks: c.oneIn(4), Sum: c.oneIn(4),
		Steps: 2 + c.IntN(2), MicroBatches: oneOf(c, 1, 1, 2, 3), Accumulation: oneOf(c, syncEach, syncLast, syncNever, oneBackward),
		InSeries: c.oneIn(3),
	}
	p.Layers = []string{oneOf(c, linear, experts)}
	for range c.IntN(4) {
		p.Layers = append(p.Layers, oneOf(c, linear, layerNorm, batchNorm, dropout, experts, experts, again, sometimes, unused, frozen, counting, penalised))
	}
	for _, kind := range p.Layers {
		p.Recomputed = append(p.Recomputed, c.oneIn(4) && kind != penalised) // only its result outlives such a layer
	}
	p.SavedAfter = p.MicroBatches * c.IntN(p.Steps)
	// Within an update, a save would run the hooks that NoSync has put off, and rows would get fresh random numbers.
	if c.oneIn(3) && p.Accumulation != oneBackward && !p.Hooks && !slices.Contains(p.Layers, dropout) {
		p.SavedAfter += c.IntN(p.MicroBatches)
	}
	for i := range p.Stages {
		p.Stages[i] = c.stage(len(p.Layers))
	}
	for i := range p.Stages {
		if st := &p.Stages[i]; p.suitsPipeline(st) && c.oneIn(2) {
			st.Pipelined = true
			for _, unit := range st.Units {
				if unit != nil {
					unit.Hybrid = false
				}
			}
		}
	}
	return p
}

// suitsPipeline reports whether every pass runs the same layers once, with no graph break, and there are enough of them.
func (p *program) suitsPipeline(st *stage) bool {
	varies := func(kind string) bool { return slices.Contains([]string{experts, again, sometimes, unused}, kind) }
	return st.Ranks > 1 && (st.Ranks != 3 || len(p.Layers) > 1) && st.Mode != broken && !p.Carries && !p.Hooks && !slices.ContainsFunc(p.Layers, varies)
}

func (c chooser) stage(layers int) stage {
	st := stage{Ranks: oneOf(c, 1, 2, 2, 3, 4), Mode: oneOf(c, eager, compiled, compiled, pieces, broken), Evaluate: c.oneIn(4)}
	common, mixed := c.strategy(st.Ranks), c.oneIn(6)
	for i := range layers + 1 {
		each := common
		if mixed {
			each = c.strategy(st.Ranks)
		}
		if i < layers && c.oneIn(2) {
			each = nil
		}
		st.Units = append(st.Units, each)
	}
	return st
}

func (c chooser) strategy(ranks int) *strategy {
	if c.oneIn(3) {
		return &strategy{Policy: dist.Policy{BucketBytes: oneOf[int64](c, 0, 1, 100)}}
	}
	return &strategy{Shard: true, Hybrid: ranks == mostRanks && c.oneIn(2), Policy: dist.Policy{Flat: c.oneIn(3), Reshard: dist.Reshard(c.IntN(3))}}
}

// row is an example of two positions.
type row struct {
	id, expert      int // the expert may be none
	tokens, targets [positions]int32
}

const positions = 2

// batch returns the rows of a micro-batch. They depend on no stage.
func (p *program) batch(number int) (rows []row) {
	c := chooser{rand.New(rand.NewPCG(p.Seed, uint64(1+number)))}
	count := mostRanks + c.IntN(3)
	if p.Accumulation == oneBackward { // a loop whose means each have one row on every rank is one over examples
		count = max(count, mostRanks+1)
	}
	for i := range count {
		r := row{id: 100*(number%p.MicroBatches) + i, expert: c.IntN(4)}
		for j := range positions {
			r.tokens[j], r.targets[j] = c.Int32N(int32(p.Vocabulary)), c.Int32N(int32(p.Vocabulary))
			if c.oneIn(3) {
				r.targets[j] = ignore
			}
		}
		rows = append(rows, r)
	}
	return rows
}

// share cuts a micro-batch into parts of one row or more, and returns a rank's.
func (p *program) share(number, rank, ranks int) []row {
	rows := p.batch(number)
	cuts := rand.New(rand.NewPCG(p.Seed, uint64(1000+number))).Perm(len(rows) - 1)[:ranks-1]
	cuts = slices.Sorted(slices.Values(append(cuts, -1, len(rows)-1)))
	return rows[cuts[rank]+1 : cuts[rank+1]+1]
}
