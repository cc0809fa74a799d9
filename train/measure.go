package train

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/simulate"
	"github.com/sherd-ml/sherd/nn"
)

// meter times single kernels and collectives. All ranks work at once, as they do in training.
type meter struct {
	*job
	each time.Duration // for each rate; a card slows down as it nears its power limit
	// The side of a product, the elements of a loop, and the tokens of attention are enough to fill the device.
	side, elements, tokens int
}

// measure returns the rates of the job's hardware, on rank 0. Those of links that the job does not have are assumed.
func measure(ctx context.Context, setup Setup, each time.Duration, monitor Monitor) (h *simulate.Hardware, err error) {
	if err := setup.Validate(jobSize()); err != nil {
		return nil, err
	}
	err = withJob(ctx, "measure", setup, 0, monitor.guarded(), func(j *job) (err error) {
		m := meter{j, each, 384 * int(math.Ceil(math.Cbrt(float64(j.Threads)))), 1 << 23, 512}
		if j.onGPU() {
			m.side, m.elements, m.tokens = 8192, 1<<27, 8192
		}
		if h, err = j.hardware(); err != nil {
			return err
		}
		free, err := j.freeMemory()
		if err != nil {
			return err
		}
		h.Name, h.MemoryMiB = j.session.Device(), min(free>>20, 1<<30)
		m.kernels(h)
		return m.links(h)
	})
	return h, err
}

// seconds is the mean time of a compiled call, once the device is warm. All ranks make as many calls.
func (m meter) seconds(f func() *sherd.Tensor) float64 {
	step := m.session.Compile(sherd.FullGraph())
	run := func(calls int) time.Duration {
		start := time.Now()
		for range calls {
			result, err := step.Run(f)
			fault.Check("measure", err)
			result.Free()
		}
		fault.Check("measure", bridge.Session(m.session).Device().Sync())
		return time.Since(start)
	}
	run(2) // which compile, and capture
	once := max(run(1), time.Microsecond)
	calls, err := fromLeader(m.job, "calls to time", func() (int, error) { return int(m.each/2/once) + 1, nil })
	fault.Check("measure", err)
	run(calls)
	return run(calls).Seconds() / float64(calls)
}

func (m meter) scope(f func()) { fault.Check("measure", m.session.Scope(f)) }

func (m meter) random(dtype sherd.DType, shape ...int) *sherd.Tensor {
	return sherd.RandNormal(m.session, shape...).Cast(dtype) // zeros would draw less power
}

func (m meter) kernels(h *simulate.Hardware) {
	const chain = 200
	tiny := m.random(sherd.Float32, 16, 16).MulScalar(0.25)
	products := func(count int) float64 {
		return m.seconds(func() *sherd.Tensor {
			y := tiny
			for range count {
				y = y.MatMul(tiny)
			}
			return y
		})
	}
	one := products(1)
	h.CallMicros, h.KernelMicros = 1e6*one, 1e6*max(products(1+chain)-one, 0)/chain
	product := func(dtype sherd.DType) (rate float64) {
		m.scope(func() {
			a, b := m.random(dtype, m.side, m.side), m.random(dtype, m.side, m.side)
			rate = 2 * math.Pow(float64(m.side), 3) / m.seconds(func() *sherd.Tensor { return nn.Project(a, b) })
		})
		return rate
	}
	gain := h.Products.Float8 / h.Products.BFloat16
	h.Products.Float32, h.Products.BFloat16 = product(sherd.Float32), product(sherd.BFloat16)
	h.Products.Float8 = gain * h.Products.BFloat16
	m.scope(func() {
		a, b := m.random(sherd.Float32, m.elements), m.random(sherd.Float32, m.elements)
		h.BytesPerSecond = 12 * float64(m.elements) / m.seconds(func() *sherd.Tensor { return a.Add(b) })
	})
	h.Attention = []simulate.Attention{m.attention(sherd.BFloat16, 64, 0), m.attention(sherd.BFloat16, 128, 0)}
	h.PlainAttention, h.Float32Attention = m.attention(sherd.BFloat16, 64, 0.1), m.attention(sherd.Float32, 64, 0)
	h.PlainAttention.HeadSize, h.Float32Attention.HeadSize = 0, 0
}

// attention fits the rates and the extra keys to causal attention on long and on short rows.
func (m meter) attention(dtype sherd.DType, size int, dropout float64) simulate.Attention {
	heads, lengths := m.tokens/256, [2]int{m.tokens, m.tokens / 8}
	var forward, backward [2]float64
	for i, length := range lengths {
		m.scope(func() {
			x, step := m.random(dtype, m.tokens/length, length, heads, size), m.session.Compile(sherd.FullGraph())
			call := func() error {
				_, err := step.Run(func() *sherd.Tensor {
					q := x.Detach().RequireGrad()
					nn.Attention(q, q, q, nn.AttentionOptions{Causal: true, Dropout: dropout}).Mul(x).Sum().Backward()
					return q.Grad().Sum()
				})
				return err
			}
			for start := time.Now(); time.Since(start) < m.each/2; {
				fault.Check("measure", cmp.Or(call(), bridge.Session(m.session).Device().Sync()))
			}
			const calls = 3
			runs, err := bridge.Session(m.session).Executor().Observe(true, func() (err error) {
				for range calls {
					err = cmp.Or(err, call())
				}
				return err
			})
			fault.Check("measure", err)
			for _, run := range runs {
				for step, t := range run.Timings {
					if k, ok := run.Plan.Steps[step].Kernel.(*plan.Attention); ok {
						map[bool]*[2]float64{false: &forward, true: &backward}[k.Backward][i] += (t.End - t.Start).Seconds() / calls
					}
				}
			}
		})
	}
	fit := func(products float64, seconds [2]float64) (rate, extra float64) {
		long, short := float64(lengths[0])/2, float64(lengths[1])/2
		if ratio := seconds[0] / seconds[1]; ratio > 1 {
			extra = min(max((long-ratio*short)/(ratio-1), 0), long)
		}
		return 2 * products * float64(m.tokens*heads*size) * (long + extra) / seconds[0], math.Ceil(max(extra, 1))
	}
	a := simulate.Attention{HeadSize: size}
	a.FLOPs, a.ExtraKeys = fit(2, forward)
	a.GradientFLOPs, a.GradientExtraKeys = fit(5, backward)
	return a
}

// links times the ranks of each host, and those that have the same place on different hosts.
func (m meter) links(h *simulate.Hardware) error {
	_, ranks, _, onHost, _ := comm.Detect()
	hosts, err := gather(m.world, "hosts", string(comm.HostIdentity()))
	if err != nil {
		return err
	}
	place := func(rank int) (earlier int) {
		for _, host := range hosts[:rank] {
			if host == hosts[rank] {
				earlier++
			}
		}
		return earlier
	}
	var within, between []int
	for rank, own := 0, m.world.Rank(); rank < ranks; rank++ {
		if hosts[rank] == hosts[own] {
			within = append(within, rank)
		}
		if place(rank) == place(own) {
			between = append(between, rank)
		}
	}
	sizes, err := gather(m.world, "ranks of a host", len(within))
	if err != nil {
		return err
	}
	h.RanksPerHost = max(onHost, 1)
	for _, each := range []struct {
		name    string
		members []int
		link    *simulate.Link
	}{{"within a host", within, &h.Within}, {"between hosts", between, &h.Between}} {
		if len(each.members) == 1 || slices.Min(sizes) != slices.Max(sizes) {
			m.monitor.notef("the link %s is assumed; to measure it, run on several ranks %[1]s, with as many on each host", each.name)
			continue
		}
		group, err := m.world.Subgroup(each.members, "")
		if err != nil {
			return err
		}
		if err := cmp.Or(m.session.Scope(func() { m.link(h, each.link, group) }), group.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (m meter) link(h *simulate.Hardware, l *simulate.Link, group *dist.Group) {
	const chain = 20
	ranks := group.Size()
	few, share, whole := m.random(sherd.Float32, 1), m.random(sherd.Float32, m.elements/4/ranks), m.random(sherd.Float32, m.elements/4)
	latency := 1e6 * m.seconds(func() *sherd.Tensor {
		y := few
		for range chain {
			y = group.AllGather(y).Slice(0, 0, 1)
		}
		return y.Sum()
	}) / chain
	// One group cannot tell the start from the hops, so they keep their proportions.
	scale := latency / (l.StartMicros + float64(ranks-1)*l.HopMicros)
	l.StartMicros, l.HopMicros = scale*l.StartMicros, scale*l.HopMicros
	first := func(x *sherd.Tensor) *sherd.Tensor { return x.Reshape(-1).Slice(0, 0, 1).Sum() }
	sent, gathering := 4*float64(share.Len()*(ranks-1)), m.seconds(func() *sherd.Tensor { return first(group.AllGather(share)) })
	l.BytesPerSecond, l.RampMicros = sent/gathering, 0 // the rate is that of a usual size
	if l != &h.Within {
		return
	}
	l.AllReduceBytesPerSecond = 2 * sent / m.seconds(func() *sherd.Tensor { return first(group.AllReduce(whole, dist.Sum)) })
	a := m.random(m.compute(), m.side, m.side)
	alone := m.seconds(func() *sherd.Tensor { return nn.Project(a, a) })
	both := m.seconds(func() *sherd.Tensor {
		all, product := group.AllGather(share), nn.Project(a, a)
		return first(product).Add(first(all))
	})
	l.Contention = min(max(both-max(alone, gathering), 0)/min(alone, gathering), 1)
}
