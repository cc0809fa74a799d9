package simulate

import (
	"cmp"
	"math"

	"github.com/sherd-ml/sherd/internal/cuda"
	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

const micro = 1e-6

// Run is one run of a plan.
type Run struct {
	*exec.Observed
	// Lengths has those of the examples that lie end to end in its packed attention, or of examples like them.
	Lengths []int
}

// kernel is the time of a step on the compute stream. Arithmetic and traffic overlap, but not wholly where they are near each other.
func (s Simulation) kernel(run Run, step int) float64 {
	h, own, work := s.Hardware, &run.Plan.Steps[step], run.Work(step)
	arithmetic := work.FLOPs / h.Products.Float32
	if work.Narrow {
		arithmetic = work.FLOPs / h.Products.BFloat16
	}
	var copied float64
	switch k := own.Kernel.(type) {
	case *plan.Host:
		return h.CallMicros * micro
	case *plan.MatMul:
		if ir.IsFP8(k.In) {
			arithmetic, copied = work.FLOPs/h.Products.Float8, transposedBytes(run, step)
		}
		if k.Accumulate { // it reads the result too
			work.Bytes += int64(k.Batch) * int64(k.M) * int64(k.N) * int64(k.Out.Size())
		}
	case *plan.Grouped: // it passes over the rows that are in no group
		if ir.IsFP8(k.In) {
			arithmetic, copied = work.FLOPs/h.Products.Float8, transposedBytes(run, step)*cmp.Or(s.Grouped, 1)
		}
		arithmetic *= cmp.Or(s.Grouped, 1) / cmp.Or(h.GroupedShare, 1)
	case *plan.DeltaRule:
		if h.DeltaRuleShare > 0 && ir.IsNarrow(k.DType) {
			arithmetic = work.FLOPs / h.Products.BFloat16 / h.DeltaRuleShare
		}
	case *plan.Attention:
		path := cuda.PathOnHopper(k, h.Ordered) // which follows from the bound
		if k.Varies != plan.Fixed {
			k = plan.At(k, run.Counts[own.Count]).(*plan.Attention)
		}
		arithmetic = h.attention(k, run.Lengths, path)
	}
	arithmetic *= h.slowest()
	traffic := float64(work.Bytes) / h.BytesPerSecond
	return h.KernelMicros*micro + 2*copied/h.BytesPerSecond + math.Cbrt(arithmetic*arithmetic*arithmetic+traffic*traffic*traffic)
}

var gpu = cuda.Target()

// transposedBytes is the size of the copies that a product in FP8 first makes of its operands, in kernels that hide behind nothing.
func transposedBytes(run Run, step int) float64 {
	own := &run.Plan.Steps[step]
	if extent, _ := plan.Varying(own.Kernel); extent != plan.Fixed {
		return float64(gpu.Workspace(plan.At(own.Kernel, max(run.Counts[own.Count], 1))))
	}
	return float64(gpu.Workspace(own.Kernel))
}

func (h *Hardware) attention(k *plan.Attention, lengths []int, path cuda.AttentionPath) float64 {
	rates := h.Attention[0]
	for _, each := range h.Attention {
		if each.HeadSize <= k.Size {
			rates = each
		}
	}
	switch {
	case k.DType == ir.Float32:
		rates = h.Float32Attention
	case path == cuda.ByGeneralKernels:
		rates = h.PlainAttention
	case path == cuda.ByPackedKernels && h.PackedExtraKeys > 0:
		rates.ExtraKeys, rates.GradientExtraKeys = h.PackedExtraKeys, 0
	}
	values := k.SizeOf(plan.AttnV)
	depth, rate, extra := k.Size+values, rates.FLOPs, rates.ExtraKeys
	if k.Backward {
		depth, rate, extra = 3*k.Size+2*values, rates.GradientFLOPs, cmp.Or(rates.GradientExtraKeys, extra)
	}
	keys := keysSeen(k, k.Queries, k.Keys)
	if k.Examples > 0 && lengths != nil {
		var seen, queries float64
		for _, length := range lengths {
			seen, queries = seen+float64(length)*keysSeen(k, length, length), queries+float64(length)
		}
		keys = seen / max(queries, 1)
	}
	return 2 * float64(k.Batch) * float64(k.Heads) * float64(k.Queries) * float64(depth) * (keys + extra) / rate
}

// keysSeen is the mean over the queries of one example. A language model's spans end at the query, as if it were causal.
func keysSeen(k *plan.Attention, queries, keys int) float64 {
	if !k.Causal && !k.HasSpans || queries == 0 {
		return float64(keys)
	}
	window := float64(keys)
	if k.Window > 0 {
		window = min(window, float64(k.Window))
	}
	upTo := func(n float64) float64 { // the sum over the first n positions
		rising := min(n, window)
		return rising*(rising+1)/2 + (n-rising)*window
	}
	return (upTo(float64(keys)) - upTo(float64(max(keys-queries, 0)))) / float64(queries)
}

// Group is how some ranks lie on hosts.
type Group struct{ Ranks, Hosts int }

// GroupOf takes ranks of the job, which fill the hosts in order.
func (h *Hardware) GroupOf(members []int) Group {
	hosts := map[int]bool{}
	for _, rank := range members {
		hosts[rank/h.RanksPerHost] = true
	}
	return Group{len(members), len(hosts)}
}

// Collective is the time of one in which each rank sends some bytes, once all have reached it.
func (h *Hardware) Collective(op ir.Op, sent float64, g Group) float64 {
	return h.Journey(op, sent, g).Seconds
}

// Journey is the time of a collective that runs alone, and the shares of it for which each of a rank's links is busy.
type Journey struct{ Seconds, Within, Between float64 }

func journeyOf(micros, within, between float64) Journey {
	seconds := max(micros*micro+max(within, between), math.SmallestNonzeroFloat32)
	return Journey{seconds, within / seconds, between / seconds}
}

// Journey is Collective with the use of the links.
func (h *Hardware) Journey(op ir.Op, sent float64, g Group) Journey {
	if g.Ranks <= 1 {
		return Journey{}
	}
	pattern, onHost := op.Pattern(), float64(g.Ranks)/float64(g.Hosts)
	start, near, far := h.Within.StartMicros, float64(g.Ranks-g.Hosts), float64(g.Hosts-1)
	within, between := sent/h.Within.BytesPerSecond, 0.0
	if g.Hosts > 1 { // rings leave a host through the link of each of the group's ranks on it
		start, within, between = h.Between.StartMicros, within*(1-1/onHost), sent/onHost/h.Between.BytesPerSecond
	}
	switch {
	case pattern.Splits && pattern.Keeps == ir.Joined: // each share goes straight to its rank
		each := sent / float64(g.Ranks-1)
		near, far = onHost-1, min(far, 1)
		within, between = each*near/h.Within.BytesPerSecond, each*(float64(g.Ranks)-onHost)/h.Between.BytesPerSecond
	case pattern.InPlace() && pattern.Keeps == ir.Reduced: // up and down a tree of hosts
		near, far = 2*(onHost-1), 2*math.Log2(float64(g.Hosts))
		if g.Hosts == 1 && g.Ranks == h.RanksPerHost {
			within = sent / max(h.Within.BytesPerSecond, h.Within.AllReduceBytesPerSecond)
		}
	}
	return journeyOf(start+near*h.Within.HopMicros+far*h.Between.HopMicros, h.Within.ramped(within), h.Between.ramped(between))
}

// bytesSent takes rows that are counted to fill a share of the smaller of their two rooms.
func (s Simulation) bytesSent(run Run, step int, g Group) float64 {
	sent := float64(run.Work(step).Bytes)
	if c := run.Plan.Steps[step].Kernel.(*plan.Collective); c.Op.Pattern().Counted {
		sent *= float64(min(c.Rows[0], c.Rows[1])) / float64(c.Rows[0])
		if s.Filled != nil {
			sent *= s.Filled(g)
		}
	}
	return sent
}
