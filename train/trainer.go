// Package train trains and evaluates language models. It is what the sherd command runs, and its errors name options
// by the command's flags.
//
// [Run], [Evaluate] and [Bench] open a device and join the job that started the process, so every rank calls them.
// [Trainer] is the step alone, for a loop of your own.
package train

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/quantize"
	"github.com/sherd-ml/sherd/internal/simulate"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// Recipe is what a Trainer is built from.
type Recipe struct {
	// Setup's Device only decides the default DType, since the session is already open.
	Setup
	Source *models.Source
	LoRA   models.LoRA // none at a Rank of zero; for a Source with an Adapter, that one's Dropout and BaseDType
	// WeightDecay applies to parameters of two or more dimensions.
	WeightDecay float64
	// Clip limits the norm of all gradients together. Zero is no limit.
	Clip float64
	// Balance, if not nil, replaces the config's weight of the experts' balancing term.
	Balance *float64
	// Dump, if not nil, gets each graph after each pass of the compiler.
	Dump io.Writer

	Method

	seq      int     // the length of the longest item, if it is known
	accuracy bool    // the objective may report it, after the two numbers that Update promises
	groups   *groups // if they are already formed
	// These serve plans. Unless blocks is zero, the model has only so many.
	hardware *simulate.Hardware
	blocks   int
}

// Trainer is a distributed model, its optimizer and its compiled step. It serves one goroutine.
type Trainer struct {
	Model     *models.Model
	Optimizer *optim.AdamW

	recipe    Recipe
	session   *sherd.Session
	world     *dist.Group
	ranks     *groups
	trained   []*sherd.Param
	objective objective
	other     optimizer // beside Optimizer; it may have no parameters
	drops     bool
	room      expertRoom
	balancer  *balancer      // nil without experts
	pipeline  *dist.Pipeline // nil without --pp
	// caches has one for each kind of call, so that none of them counts as a recompile of another.
	caches      map[call]*sherd.Compiled
	options     []sherd.CompileOption
	sampling    *sherd.Compiled
	earlierSums *sherd.State // the objective's, over the update's earlier micro-batches
	settle      func()       // if not nil, ends what compileAhead began, before any call
}

// place is where a call stands in its update.
type place struct{ first, last bool }

// call is a kind of compiled call.
type call struct {
	purpose string
	place
	batches int
	rounds  int // of split experts
}

func (t *Trainer) cacheFor(kind call) *sherd.Compiled {
	if t.settle != nil {
		t.settle()
	}
	kind.rounds = t.room.rounds
	if t.caches[kind] == nil {
		t.caches[kind] = t.session.Compile(t.options...)
	}
	return t.caches[kind]
}

// New builds a model and distributes it over a group, whose ranks all call it. It allocates nothing yet. The group may
// be a fake one.
func New(world *dist.Group, recipe Recipe) (t *Trainer, err error) {
	if err := cmp.Or(recipe.validateValues(world.Size()), recipe.validateMethod()); err != nil {
		return nil, err
	}
	if recipe.isAuto() {
		return nil, errors.New("--parallel auto needs the batch of a run, an evaluation or a benchmark; Plan gives the layout that it would choose")
	}
	if recipe.opened == nil && len(recipe.Settings) > 0 {
		err = recipe.openModels(func(name string) (*model, error) {
			return findModel(context.Background(), ModelOptions{Model: name}, Monitor{}.guarded(), !world.Session().IsFake())
		})
		if err == nil {
			err = recipe.checkSecondModels(&model{Source: recipe.Source, Tokenizer: tokenizerBeside(recipe.Source)}, 0, Monitor{})
		}
		if err != nil {
			return nil, err
		}
	}
	if err := recipe.withHead(); err != nil {
		return nil, err
	}
	recipe.Setup = recipe.WithDefaults()
	s := world.Session()
	if recipe.Offload {
		s.Offload()
	}
	t = &Trainer{recipe: recipe, session: s, world: world}
	if t.ranks, err = recipe.groupsOver(world); err != nil {
		return nil, err
	}
	if t.Model, recipe.LoRA.Dropout, err = recipe.load(s); err != nil {
		return nil, err
	}
	if err := recipe.store(t.Model); err != nil {
		return nil, err
	}
	t.Model.Blocks = t.Model.Blocks[:cmp.Or(recipe.blocks, len(t.Model.Blocks))]
	if err := t.repeatBlocks(); err != nil {
		return nil, err
	}
	if t.balancer, err = newBalancer(t); err != nil {
		return nil, err
	}
	if t.objective, err = recipe.objectiveKind().build(t, recipe.settled()); err != nil {
		return nil, err
	}
	if err := t.distribute(t.Model); err != nil {
		return nil, err
	}
	c := recipe.Source.Config
	t.drops = max(c.EmbeddingDropout, c.ResidualDropout, c.AttentionDropout, c.Experts().Jitter, recipe.LoRA.Dropout) > 0
	t.earlierSums = sherd.NewState(s, sherd.Float32)
	if n := len(t.objective.metrics); n > 0 {
		t.earlierSums = sherd.NewState(s, sherd.Float32, 1+n)
	}
	for _, p := range t.namedTrained() {
		t.trained = append(t.trained, p.Value)
	}
	if err := t.buildOptimizers(); err != nil {
		return nil, err
	}
	return t, t.compile()
}

// namedTrained lists the parameters that are not frozen, under their names in a checkpoint.
func (t *Trainer) namedTrained() []nn.Named[*sherd.Param] {
	return slices.DeleteFunc(nn.NamedParams(t.Model), func(p nn.Named[*sherd.Param]) bool { return p.Value.Frozen() })
}

// distribute shards or replicates a module as the recipe says, and a language model block by block. It applies the policy
// on one rank too, so that results do not depend on the number of ranks.
func (t *Trainer) distribute(module any) error {
	experts, err := t.splitExperts(module)
	if err != nil {
		return err
	}
	if err := t.split(module); err != nil {
		return err
	}
	if err := t.divide(module); err != nil {
		return err
	}
	policy := dist.Policy{Compute: t.recipe.compute(), Sum: true}
	if t.recipe.Parallel == "ddp" {
		for _, each := range experts {
			if err := dist.Replicate(each, t.ranks.expertShards, policy); err != nil {
				return err
			}
		}
		return dist.Replicate(module, t.ranks.shards, policy)
	}
	policy.Flat = t.recipe.Layout == "flat"
	if t.recipe.Parallel == "zero2" {
		policy.Reshard = dist.ReshardNever
	}
	shards := t.ranks.shards
	policy.Replicas = t.ranks.replicas
	for _, each := range experts {
		if err := dist.Shard(each, t.ranks.expertShards, t.forExperts(policy, each, t.ranks.expertShards)); err != nil {
			return err
		}
	}
	if m, isModel := module.(*models.Model); isModel {
		for _, block := range m.Blocks {
			if err := dist.Shard(block, shards, t.forExperts(policy, block, shards)); err != nil {
				return err
			}
		}
	}
	return dist.Shard(module, shards, policy)
}

func (t *Trainer) compile() error {
	backend, backendErr := sherd.ParseBackend(t.recipe.Backend)
	stance, stanceErr := sherd.ParseStance(t.recipe.Stance)
	t.session.SetStance(stance)
	t.options = []sherd.CompileOption{
		sherd.FullGraph(), sherd.WithBackend(backend), sherd.MemoryBudget(t.recipe.Memory), sherd.DumpPasses(t.recipe.Dump),
	}
	t.sampling, t.caches = t.session.Compile(t.options...), map[call]*sherd.Compiled{}
	return cmp.Or(backendErr, stanceErr)
}

// Update runs one step of the optimizer, as one compiled call for each micro-batch, or in a pipeline for several.
// It returns two numbers, the same on
// all ranks: the mean loss, and the gradients' norm before clipping. If either is not finite, nothing was changed.
// The objective's metrics follow, and then the figures of the experts' load, as in metrics.jsonl.
// On a GPU it does not wait for the work, unless experts are split; reading the result does. Free the result.
//
// Packed micro-batches compile once for their data.Budget, and make logits only for their targets.
func (t *Trainer) Update(update data.Update, lr float64) (*sherd.Tensor, error) {
	if err := t.recipe.validateTraining(t.recipe.Method, t.recipe.hasAdapters()); err != nil {
		return nil, err
	}
	if err := t.checkUpdate(update); err != nil {
		return nil, err
	}
	if r := t.objective.reference; r != nil {
		r.updated = true
	}
	t.setRate(lr)
	if t.balancer.countsFirst(len(update.MicroBatches) == 1) {
		if _, err := t.withRoom(func() (*sherd.Tensor, error) { return nil, t.balancer.count(update) }, nil); err != nil {
			return nil, err
		}
	}
	return t.withRoom(func() (*sherd.Tensor, error) { return t.passes(update) }, wasTaken)
}

// passes makes an update's compiled calls.
func (t *Trainer) passes(update data.Update) (result *sherd.Tensor, err error) {
	divisor := t.objective.divisor(update)
	calls := t.calls(update.MicroBatches)
	for i, batches := range calls {
		at := place{first: i == 0, last: i == len(calls)-1}
		result, err = t.cacheFor(call{purpose: "training", place: at, batches: len(batches)}).Run(func() *sherd.Tensor { return t.pass(batches, divisor, at) })
		if err != nil {
			for _, o := range t.steppers() {
				o.ZeroGrad()
			}
			return nil, err
		}
	}
	return result, nil
}

// pass returns nil but for the last call. After the loss and the norm come the objective's metrics, and then the balancer's.
func (t *Trainer) pass(batches []data.MicroBatch, divisor float64, at place) *sherd.Tensor {
	var means, load *sherd.Tensor
	if t.pipeline != nil {
		means, load = t.throughStages(batches, divisor, at)
	} else {
		means, load = t.forward(batches[0], divisor, at.first && at.last, func(total *sherd.Tensor) {
			if !at.last && t.recipe.Parallel == "ddp" {
				dist.NoSync(t.session, total.Backward) // every rank holds whole gradients anyway
			} else {
				total.Backward()
			}
		})
	}
	return t.balancer.report(t.conclude(means, at), load, at)
}

// forward gives a function what a micro-batch adds to the loss that is minimised. It returns what it adds to the figures of the
// objective and of the balancer. alone says that it is the whole update.
func (t *Trainer) forward(batch data.MicroBatch, divisor float64, alone bool, minimise func(*sherd.Tensor)) (means, load *sherd.Tensor) {
	var loss *sherd.Tensor
	t.balancer.measure(false, func() { loss, means = t.sums(batch, false) })
	loss = loss.DivScalar(divisor)
	minimise(t.balancer.addTerm(loss, alone))
	if means.Rank() == 0 {
		return loss.Detach(), t.balancer.sums()
	}
	return means.Detach().DivScalar(divisor), t.balancer.sums()
}

// conclude adds a call's means to the earlier ones, and after the last takes the step.
func (t *Trainer) conclude(means *sherd.Tensor, at place) *sherd.Tensor {
	if !at.first {
		means = means.Add(t.earlierSums.Tensor())
	}
	if !at.last {
		t.earlierSums.Set(means)
		return nil
	}
	var norm *sherd.Tensor
	if t.recipe.Clip > 0 {
		norm = optim.ClipNorm(t.trained, t.recipe.Clip)
	} else {
		norm = optim.GradNorm(t.trained)
	}
	means = t.ranks.data.AllReduce(means, dist.Sum)
	if means.Rank() == 0 {
		return t.stepIfFinite(means, norm)
	}
	return sherd.Concat(0, t.stepIfFinite(means.Slice(0, 0, 1).Reshape(), norm), means.Slice(0, 1, means.Len()))
}

// stepIfFinite returns the loss and the norm as one tensor.
func (t *Trainer) stepIfFinite(loss, norm *sherd.Tensor) *sherd.Tensor {
	both := sherd.Stack(0, loss, norm)
	finite := both.IsFinite().All()
	for _, o := range t.steppers() {
		o.StepIf(finite)
	}
	return both
}

// fullUpdate returns one rank's part of an update of batch rows that all have a given length, with every token zero.
// It has the shapes that documents give, so it serves to plan and to time a step. A microBatch of zero is a rank's share.
func fullUpdate(batch, length, microBatch, ranks int) data.Update {
	share := ceilDiv(batch, ranks)
	passes := ceilDiv(share, cmp.Or(microBatch, share))
	update := data.Update{Items: batch, Targets: int64(batch) * int64(length)}
	update.MicroBatches = slices.Repeat([]data.MicroBatch{blank(data.Shape{Rows: ceilDiv(share, passes), Length: length}, 0)}, passes)
	return update
}

// blank returns a micro-batch whose inputs are all zero, with one target throughout.
func blank(shape data.Shape, target int32) data.MicroBatch {
	n := shape.Rows * shape.Length
	return data.MicroBatch{
		Shape: shape, Causal: true, Inputs: make([]int32, n), Targets: slices.Repeat([]int32{target}, n),
		Positions: make([]int32, n), Starts: make([]int32, n), TokenIDs: make([]int32, n),
	}
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func countElements(params []*sherd.Param) (total int64) {
	for _, p := range params {
		total += quantize.Weights(bridge.Param(p))
	}
	return total
}
