package engine

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/host/scratch"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/padding"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/recording"
)

// Stance says whether compiled functions compile.
type Stance uint32

// The stances.
const (
	Default Stance = iota
	ForceEager
	EagerThenCompile
	EagerOnRecompile
	FailOnRecompile
)

// SetStance sets the stance of every goroutine that has none of its own.
func (s *Session) SetStance(stance Stance) { s.stance.Store(uint32(stance)) }

// WithStance calls f in a stance.
func (c *Context) WithStance(stance Stance, f func()) { c.Within(func() { c.stance = &stance; f() }) }

// Stance is the stance in force.
func (c *Context) Stance() Stance {
	if c.stance != nil {
		return *c.stance
	}
	return Stance(c.session.stance.Load())
}

// CompileOptions configure a compiled function.
type CompileOptions struct {
	// Passes are the compiler's options. In passes.OneByOne mode, the ops run as eager mode runs them.
	Passes    passes.Options
	FullGraph bool
	MaxTraces int
	Quiet     bool // reaching MaxTraces is no cause for a warning
	// Backend, if not nil, sees each graph in stages. It chooses the mode, and returns a function that is given each
	// stage of each run to perform.
	Backend func(stages []exec.Stage) (passes.Mode, func(stage int, run func()))
	// Check runs each graph op by op as well, and fails at the first op whose results differ.
	Check bool
}

// Compiled is a cache of the plans of a function's traces. Several goroutines may run it at once.
type Compiled struct {
	session *Session
	options CompileOptions
	root    atomic.Pointer[record]
	calls   atomic.Uint64
	traces  sync.Pool
	// idle is kept apart from the pool, which has one for each core, each with its own room for a batch.
	idle atomic.Pointer[trace]
	next predictor
	// padding is what RunBucketed has found out about the sizes that it has met.
	padding padding.Verdicts

	mu           sync.Mutex // held to compile, and to change the trie
	cached       []*cachedTrace
	evicted      bool
	pinnedTraces int
	last         atomic.Pointer[cachedTrace]
}

// NewCompiled returns an empty cache.
func (s *Session) NewCompiled(opts CompileOptions) *Compiled {
	f := &Compiled{session: s, options: opts}
	f.root.Store(&record{Record: recording.Root})
	f.traces.New = func() any {
		return &trace{owner: f, views: map[inputKey]int32{}, loans: map[Unit]*Loan{}, once: map[any]*Value{}}
	}
	return f
}

// Session is the function's session.
func (f *Compiled) Session() *Session { return f.session }

// Padding is what is known of the sizes that the function has been padded from.
func (f *Compiled) Padding() *padding.Verdicts { return &f.padding }

// WouldRecord reports whether a call made now would be a compiled call of its own.
func (f *Compiled) WouldRecord() bool {
	c := f.session.Context()
	return c.trace == nil && c.Stance() != ForceEager && (c.Stance() != EagerThenCompile || f.calls.Load() > 0)
}

// Run traces one call of body, and runs its graphs. Within another compiled call, body is simply a part of that.
func (f *Compiled) Run(body func() []*Value) (results []*Value) {
	c := f.session.Context()
	if c.trace != nil {
		c.Within(func() {
			c.fullGraph = c.fullGraph || f.options.FullGraph && !c.paused
			results = body()
		})
		return results
	}
	checked := func() []*Value {
		c.inCall = true
		suspects := len(c.suspects)
		defer func() { c.suspects = c.suspects[:suspects] }()
		results := body()
		c.judgeSuspects(suspects)
		for _, v := range results {
			if v != nil {
				c.Use("return", v)
			}
		}
		return results
	}
	if stance := c.Stance(); stance == ForceEager || f.calls.Add(1) == 1 && stance == EagerThenCompile {
		return c.Scoped(checked)
	}
	t := f.idle.Swap(nil)
	if t == nil {
		t = f.traces.Get().(*trace)
	}
	t.path, t.known, t.ran, t.eager = append(t.path, f.root.Load()), 1, 0, false
	if c.scopes == 0 {
		c.lists, t.spare = t.spare, c.lists
	}
	defer func() {
		if c.scopes == 0 {
			c.lists, t.spare = t.spare, c.lists
		}
		for _, undo := range slices.Backward(t.undo) {
			undo()
		}
		f.session.random.End(&t.draws, t.finished)
		t.reset()
		if !f.idle.CompareAndSwap(nil, t) {
			f.traces.Put(t)
		}
		c.Forget()
	}()
	t.scope, t.head = c.openScope(), f.next.head.Load()
	return c.Scoped(func() []*Value {
		c.trace, c.paused, c.fullGraph = t, false, f.options.FullGraph
		results := checked()
		if t.failure != nil {
			panic(t.failure)
		}
		t.finish(c, results)
		t.undo = scratch.Emptied(t.undo)
		f.remember(t)
		return results
	})
}

// compile completes the record that ends the trace's path, which is new.
func (f *Compiled) compile(c *Context, t *trace, w *recording.Wants, reason string) {
	r := t.path.Last()
	if t.eager {
		r.Cut = t.newCut(w, reason)
		r.Cut.runner = f.session.executor.Interpret(r.Cut.Graph)
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if twin := t.path.Twin(f.root.Load()); twin != nil { // another goroutine got here first
		r.Cut = twin.Cut
		return
	}
	start := time.Now()
	k := t.newCut(w, reason)
	if len(k.Graph.Nodes) > 0 {
		f.choose(c, t, k)
	}
	r.Cut = k
	f.session.count(func(stats *Stats) {
		stats.Graphs += min(len(k.Graph.Nodes), 1)
		stats.Ops += countOps(k.Graph)
		stats.CompileTime += time.Since(start)
		if reason != "" {
			stats.Breaks++
		}
	})
	f.logCompile(k, r.Site, time.Since(start))
	if reason == "" {
		f.reportPin(t)
		f.publish(t)
	}
}

// choose gives a cut its runner.
func (f *Compiled) choose(c *Context, t *trace, k *cut) {
	opts := f.options.Passes
	if f.options.Backend != nil {
		c.aside(func() { opts.Mode, k.around = f.options.Backend(exec.Stages(k.Graph)) })
	}
	switch {
	case opts.Mode == passes.OneByOne:
		k.runner = f.session.executor.Interpret(k.Graph)
	case f.options.Check && !f.session.IsFake():
		k.runner = f.session.executor.LoadChecked(k.Graph, opts, k.ForUser)
	default:
		inputs := make([]exec.Buffer, len(k.Inputs))
		for i, id := range k.Inputs {
			inputs[i] = t.ready[id].buffer(&t.counts)
		}
		k.runner = f.session.executor.LoadFor(k.Graph, opts, k.ForUser, inputs)
	}
}

func countOps(g *ir.Graph) (ops int) {
	for _, n := range g.Nodes {
		if !n.Op.IsSource() || n.Op == ir.Iota {
			ops++
		}
	}
	return ops
}
