package cpu

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/dense"
	"github.com/sherd-ml/sherd/internal/cpu/fused"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// compiled is a kernel ready to run, shared by every plan on the device. One of its three forms is set.
type compiled struct {
	key   any
	users int // the programs that have it, guarded by the set's lock

	once    sync.Once
	err     error
	bound   int // of the size that varies, or zero if none does
	code    jit.Arena
	loop    *fused.Kernel
	dense   dense.Kernel
	indexed indexedKernel
}

func (c *compiled) close() error {
	if c.err == nil && c.dense != nil {
		return c.dense.Close()
	}
	return c.code.Close()
}

// kernelSet has the kernels of the programs that are open.
type kernelSet struct {
	mu    sync.Mutex
	byKey map[any]*compiled
}

func (set *kernelSet) acquire(key any) *compiled {
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.byKey == nil {
		set.byKey = map[any]*compiled{}
	}
	c := set.byKey[key]
	if c == nil {
		c = &compiled{key: key}
		set.byKey[key] = c
	}
	c.users++
	return c
}

// release frees those of some kernels that no other program has.
func (set *kernelSet) release(kernels []*compiled) {
	set.mu.Lock()
	defer set.mu.Unlock()
	for _, c := range kernels {
		c.users--
		if c.users == 0 && set.byKey[c.key] == c {
			delete(set.byKey, c.key)
			_ = c.close() // pages that cannot be unmapped only stay
		}
	}
}

func (set *kernelSet) close() (err error) {
	set.mu.Lock()
	defer set.mu.Unlock()
	for _, c := range set.byKey {
		err = errors.Join(err, c.close())
	}
	set.byKey = nil
	return err
}

// contentKey is equal for kernels that are the same, and nil for steps that compute nothing.
func contentKey(kernel plan.Kernel) any {
	switch k := kernel.(type) {
	case *plan.Loop:
		return k.Key()
	case *plan.MatMul:
		return *k
	case *plan.Attention:
		return *k
	case *plan.Grouped:
		return *k
	case *plan.Conv:
		return *k
	case *plan.Sort:
		return *k
	case *plan.DeltaRule:
		return *k
	case *plan.Scatter:
		return *k
	case *plan.Scan:
		return *k
	default:
		return nil
	}
}

func (d *host) compile(c *compiled, kernel plan.Kernel) {
	c.once.Do(func() {
		extent, bound := plan.Varying(kernel)
		if extent != plan.Fixed && bound < 1 {
			c.err = fmt.Errorf("extent %d cannot vary in this kernel", extent)
			return
		}
		c.bound = bound
		switch k := kernel.(type) {
		case *plan.Loop:
			c.loop, c.err = fused.Compile(&k.Kernel, d.isa.Loops(), &c.code)
		case *plan.MatMul:
			c.dense, c.err = dense.NewMatMul(k, d.isa.Dense())
		case *plan.Grouped:
			c.dense, c.err = dense.NewGrouped(k, d.isa.Dense())
		case *plan.Conv:
			c.dense, c.err = dense.NewConv(k, d.isa.Dense(), d.isa.Loops())
		case *plan.Sort:
			c.indexed, c.err = newSort(k)
		case *plan.Attention:
			c.dense, c.err = dense.NewAttention(k, d.isa.Dense())
		case *plan.DeltaRule:
			c.dense, c.err = dense.NewDeltaRule(k, d.isa.Dense())
		case *plan.Scatter:
			if rows := scatterLoop(k); rows != nil {
				c.loop, c.err = fused.Compile(rows, d.isa.Loops(), &c.code)
			} else {
				c.indexed, c.err = newScatter(k)
			}
		case *plan.Scan:
			c.indexed, c.err = newScan(k)
		}
	})
}

func (d *host) Load(p *plan.Plan) (_ device.Program, err error) {
	if d.closed.Load() {
		return nil, errClosed
	}
	prog := &program{device: d, bases: p.Bases, steps: make([]step, len(p.Steps))}
	prog.holds.Store(1)
	defer func() {
		if err != nil {
			prog.Close()
		}
	}()
	seen := map[plan.Kernel]*compiled{}
	var firstUses []int
	for i := range p.Steps {
		source, s := &p.Steps[i], &prog.steps[i]
		if err := checkStep(p, i); err != nil {
			return nil, fmt.Errorf("step %d: %w", i, err)
		}
		s.kernel, s.workspace = source.Kernel, address{source.Workspace.Base, source.Workspace.Offset}
		s.count = source.Count
		for _, arg := range source.Args {
			s.args = append(s.args, address{arg.Base, arg.Offset})
		}
		prog.mostArgs = max(prog.mostArgs, len(s.args))
		var known bool
		s.compiled, known = seen[s.kernel]
		if known {
			continue
		}
		if key := contentKey(s.kernel); key != nil {
			s.compiled = d.kernels.acquire(key)
			prog.kernels = append(prog.kernels, s.compiled)
			seen[s.kernel], firstUses = s.compiled, append(firstUses, i)
		}
	}
	team := d.pool.Acquire()
	defer team.Release()
	team.For(len(firstUses), func(_, task int) {
		s := &prog.steps[firstUses[task]]
		d.compile(s.compiled, s.kernel)
	})
	for _, i := range firstUses {
		if s := &prog.steps[i]; s.err != nil {
			return nil, fmt.Errorf("step %d (%s): %w", i, s.kernel.Name(), s.err)
		}
	}
	if p.Bases > 0 && !slices.ContainsFunc(prog.kernels, func(c *compiled) bool { return c.bound > 0 }) {
		prog.untouched.Store(p.ArenaBytes)
	}
	return prog, nil
}

// checkStep catches the mistakes in a plan that would otherwise be a fault in generated code, or a hang.
func checkStep(p *plan.Plan, i int) error {
	s := &p.Steps[i]
	want := len(s.Args)
	switch k := s.Kernel.(type) {
	case *plan.Loop:
		want = len(k.Args)
	case *plan.MatMul, *plan.Conv, *plan.Scatter:
		want = 3
	case *plan.Grouped:
		want = 4
	case *plan.Scan, *plan.Sort:
		want = 2
	case *plan.DeltaRule:
		want = plan.DeltaArgs
	case *plan.Collective:
		if err := k.Check(); err != nil {
			return err
		}
		want = k.Args()
	case *plan.Wait:
		if k.Start < 0 || k.Start >= i {
			return fmt.Errorf("waits for step %d, which is not an earlier one", k.Start)
		}
		if _, ok := p.Steps[k.Start].Kernel.(*plan.Collective); !ok {
			return fmt.Errorf("waits for step %d, which is not a collective", k.Start)
		}
	case *plan.Attention, *plan.Host:
	default:
		return fmt.Errorf("the CPU has no kernel of type %T", k)
	}
	if len(s.Args) != want {
		return fmt.Errorf("%s takes %d arguments, not %d", s.Kernel.Name(), want, len(s.Args))
	}
	for _, arg := range s.Args {
		if arg.Base < 0 || arg.Base >= p.Bases {
			return fmt.Errorf("%s uses base %d of %d", s.Kernel.Name(), arg.Base, p.Bases)
		}
	}
	return nil
}
