package training

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/checkpoint"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/rng"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

func must(err error) {
	if err != nil {
		fault.Fail("program", "%w", err)
	}
}

// team is the ranks of a stage.
type team struct {
	*dist.Group
	mesh *dist.Mesh // of two by two, if there are four, and otherwise with one part
}

func newTeam(g *dist.Group) team {
	parts := 1 + g.Size()/mostRanks
	mesh, err := dist.NewMesh(g, dist.Dim{Name: "copies", Size: g.Size() / parts}, dist.Dim{Name: "parts", Size: parts})
	must(err)
	return team{g, mesh}
}

// outcome is what a rank has at the end of a stage.
type outcome struct {
	Values  map[string][]float32
	Refusal string
}

// run is one rank's part in a stage.
type run struct {
	*program
	stage
	team       team
	sharers    *dist.Group // of the rows
	pipeline   *dist.Pipeline
	session    *sherd.Session
	model      *model
	optimizers []optimizer
	calls      map[string]*sherd.Compiled
	progress   struct{ microBatches int }
}

func (p *program) start(st stage, t team, seed uint64) *run {
	s := t.Session()
	bridge.Session(s).Random().SetState(rng.State{Seed: seed})
	r := &run{program: p, stage: st, team: t, sharers: t.Group, session: s, model: newModel(s, p), calls: map[string]*sherd.Compiled{}}
	if st.Pipelined {
		sample := func() *sherd.Tensor { return r.model.loss(s, p, 0, p.batch(0), nil) }
		pipeline, err := dist.NewPipeline(r.model, r.model.Layers, t.mesh.Group("copies"), dist.PipelineOptions{Sample: sample})
		must(err)
		r.sharers, r.pipeline = t.mesh.Group("parts"), pipeline
	}
	for i, l := range r.model.Layers {
		if p.Layers[i] != again && st.Units != nil {
			r.spread(l, st.Units[i])
			if p.Recomputed[i] {
				must(nn.Checkpoint(s, l))
			}
		}
	}
	root := &strategy{}
	if st.Units != nil {
		root = st.Units[len(p.Layers)]
	}
	r.spread(r.model, root)
	params := nn.Params(r.model)
	r.optimizers = newOptimizers(p, params)
	for i, each := range params {
		if p.Hooks && i%3 == 0 {
			each.OnGrad(func(p *sherd.Param) { p.SetGrad(p.Grad().MulScalar(0.5)) })
		}
	}
	return r
}

func (r *run) spread(module any, st *strategy) {
	if st == nil {
		return
	}
	group, policy := r.sharers, st.Policy
	policy.Sum = r.Sum
	if st.Hybrid {
		group, policy.Replicas = r.team.mesh.Group("parts"), r.team.mesh.Group("copies")
	}
	if st.Shard {
		must(dist.Shard(module, group, policy))
	} else {
		must(dist.Replicate(module, group, policy))
	}
}

// call runs f compiled in the given modes, and otherwise as it is.
func (r *run) call(name string, f func() *sherd.Tensor, modes ...string) *sherd.Tensor {
	if !slices.Contains(modes, r.Mode) {
		return f()
	}
	if r.calls[name] == nil {
		r.calls[name] = r.session.Compile()
	}
	result, err := r.calls[name].Run(f)
	must(err)
	return result
}

// train goes on until so many micro-batches are done.
func (r *run) train(end int) {
	for from := &r.progress.microBatches; *from < end; {
		to := min(end, (*from/r.MicroBatches+1)*r.MicroBatches)
		must(r.session.Scope(func() {
			r.call("step", func() *sherd.Tensor {
				r.accumulate(*from, to)
				if to%r.MicroBatches == 0 {
					r.call("update", func() *sherd.Tensor { r.update(to); return nil }, pieces)
				}
				return nil
			}, compiled, broken)
			if r.Evaluate {
				r.evaluate()
			}
		}))
		*from = to
	}
}

// loss is that of the rank's rows of a micro-batch.
func (r *run) loss(number int, pause func()) *sherd.Tensor {
	return r.model.loss(r.session, r.program, number, r.share(number, r.sharers.Rank(), r.sharers.Size()), pause)
}

func (r *run) accumulate(from, to int) {
	if r.Pipelined {
		r.call("passes", func() *sherd.Tensor {
			return r.pipeline.Backward(to-from, func(i int) *sherd.Tensor { return r.loss(from+i, nil).DivScalar(float64(r.MicroBatches)) })
		}, pieces)
		return
	}
	var pause func()
	if r.Mode == broken {
		pause = func() { r.session.Eagerly(func() {}) }
	}
	var losses []*sherd.Tensor
	for number := from; number < to; number++ {
		losses = append(losses, r.call("forward", func() *sherd.Tensor {
			if carry := r.model.Carry; carry != nil {
				carry.Set(carry.Tensor().Add(sherd.Scalar(r.session, int32(1+r.team.Rank()))))
			}
			return r.loss(number, pause)
		}, pieces))
		isLast := (number+1)%r.MicroBatches == 0
		if r.Accumulation == oneBackward && !isLast {
			continue
		}
		backward := func() {
			r.call("backward", func() *sherd.Tensor {
				sherd.Stack(0, losses...).Sum().DivScalar(float64(r.MicroBatches)).Backward()
				return nil
			}, pieces)
		}
		if r.Accumulation == syncNever || r.Accumulation == syncLast && !isLast {
			dist.NoSync(r.session, backward)
		} else {
			backward()
		}
		losses = nil
	}
}

// update has the last rank alone refuse the second step, if there is a gate.
func (r *run) update(done int) {
	if r.Clip {
		optim.ClipNorm(nn.Params(r.model), 0.5)
	}
	var condition *sherd.Tensor
	if r.Gate {
		condition = sherd.Scalar(r.session, done/r.MicroBatches != 2 || r.team.Rank() < r.Ranks-1)
	}
	for _, o := range r.optimizers {
		o.StepIf(condition)
	}
}

func (r *run) evaluate() {
	nn.SetTraining(r.model, false)
	defer nn.SetTraining(r.model, true)
	r.session.NoGrad(func() {
		r.call("evaluate", func() *sherd.Tensor {
			if r.Pipelined {
				return r.pipeline.Forward(1, func(int) *sherd.Tensor { return r.loss(-1, nil) })[0]
			}
			return r.loss(-1, nil)
		}, compiled, pieces)
	})
}

func (r *run) contents() checkpoint.Contents {
	return checkpoint.Contents{Model: r.model, Optimizer: r.optimizers, User: &r.progress}
}

func (r *run) save(dir string) error {
	if !r.InSeries {
		return checkpoint.Save(dir, r.team.Group, r.contents())
	}
	series, err := checkpoint.OpenSeries(dir, r.team.Group, checkpoint.SeriesOptions{})
	must(err)
	_, err = series.Start(r.SavedAfter, r.contents())
	return cmp.Or(err, series.Close())
}

func (r *run) load(dir string) error {
	if !r.InSeries {
		return checkpoint.Load(dir, r.team.Group, r.contents())
	}
	series, err := checkpoint.OpenSeries(dir, r.team.Group, checkpoint.SeriesOptions{})
	must(err)
	_, err = series.Resume(r.contents(), nil)
	return cmp.Or(err, series.Close())
}

// values has every weight and state. The carry is divided by what the rank adds to it, so that it is alike on all.
func (r *run) values() outcome {
	values := map[string][]float32{}
	for _, p := range nn.NamedParams(r.model) {
		values[p.Name] = dist.Whole(p.Value, p.Value.Local()).Floats()
	}
	for _, state := range nn.NamedStates(r.model) {
		values[state.Name] = state.Value.Tensor().Floats()
	}
	if carry := values["carry"]; carry != nil {
		carry[0] /= float32(1 + r.team.Rank())
	}
	return outcome{Values: values}
}

// launcher calls f on so many ranks, and returns their outcomes.
type launcher func(ranks int, f func(team) outcome) ([]outcome, error)

// asGoroutines gives each rank a new session on the CPU.
func asGoroutines(ranks int, f func(team) outcome) ([]outcome, error) {
	all := make([]outcome, ranks)
	return all, dist.Local(ranks, sherd.Options{Device: "cpu", Threads: 1}, func(_ *sherd.Session, world *dist.Group) error {
		all[world.Rank()] = f(newTeam(world))
		return nil
	})
}

// execute runs both stages, with a checkpoint in a folder between them.
func (p *program) execute(launch launcher, dir string) ([]outcome, error) {
	first, second := p.Stages[0], p.Stages[1]
	_, err := launch(first.Ranks, func(t team) outcome {
		r := p.start(first, t, p.Seed)
		r.train(p.SavedAfter)
		must(r.save(dir))
		return outcome{}
	})
	if err != nil {
		return nil, fmt.Errorf("the first stage: %w", err)
	}
	return launch(second.Ranks, func(t team) outcome {
		r := p.start(second, t, p.Seed+1)
		if err := r.load(dir); err != nil {
			return outcome{Refusal: err.Error()}
		}
		r.train(p.Steps * p.MicroBatches)
		return r.values()
	})
}

// judge compares the ranks' outcomes with each other, bit for bit, and with one eager rank that never stops.
// A load must be refused if, and only if, the ranks that saved had states of their own and their number has changed.
func (p *program) judge(got []outcome) error {
	first, second := p.Stages[0], p.Stages[1]
	isOwn := p.Carries && p.SavedAfter > 0
	if isOwn && first.Ranks > 1 && first.Ranks != second.Ranks {
		if !strings.Contains(got[0].Refusal, "its own values of model/carry") {
			return fmt.Errorf("the ranks' own states were not refused, but: %q", got[0].Refusal)
		}
		return nil
	}
	want, err := asGoroutines(1, func(t team) outcome {
		r := p.start(stage{Ranks: 1}, t, p.Seed)
		r.train(p.Steps * p.MicroBatches)
		return r.values()
	})
	if err != nil {
		return fmt.Errorf("the reference: %w", err)
	}
	for rank, each := range got {
		if each.Refusal != "" {
			return errors.New(each.Refusal)
		}
		if isOwn && first.Ranks == 1 && rank > 0 { // it began with the first rank's
			each.Values["carry"] = got[0].Values["carry"]
		}
		if err := compare(each.Values, got[0].Values, 0); err != nil {
			return fmt.Errorf("rank %d against rank 0: %w", rank, err)
		}
	}
	return compare(got[0].Values, want[0].Values, 1e-4)
}

func compare(got, want map[string][]float32, tolerance float64) error {
	near := func(x, y float32) bool { return math.Abs(float64(x-y)) <= tolerance*(0.5+math.Abs(float64(y))) }
	for _, name := range slices.Sorted(maps.Keys(want)) {
		if !slices.EqualFunc(got[name], want[name], near) {
			return fmt.Errorf("%s is\n%v, want\n%v", name, got[name], want[name])
		}
	}
	return nil
}
