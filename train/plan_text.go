package train

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/sherd-ml/sherd/internal/format/plain"
	"github.com/sherd-ml/sherd/internal/report"
	"github.com/sherd-ml/sherd/internal/simulate"
)

// Alternative is a layout that --parallel auto has weighed.
type Alternative struct {
	Layout     string  `json:"layout"`
	StepMillis float64 `json:"step_ms"`    // zero if it cannot run
	PeakBytes  int64   `json:"peak_bytes"` // or what it needs, if it does not fit
	// Planned is false if the figures are only estimates from a few blocks.
	Planned bool   `json:"planned"`
	Why     string `json:"why,omitempty"` // it has lost
}

// alternatives lists the choice, the others that were planned, and the best with and without each kind of parallelism.
func (s *search) alternatives(best *candidate, all []*candidate) (list []Alternative) {
	shown := []*candidate{best}
	for _, c := range all {
		if c != best && (c.planned != nil || c.failure != nil) {
			shown = append(shown, c)
		}
	}
	const few = 4
	for _, c := range all {
		isNew := !slices.ContainsFunc(shown, func(other *candidate) bool { return other.kind() == c.kind() })
		if len(shown) < few && isNew && c.times.Total() >= best.times.Total() {
			shown = append(shown, c)
		}
	}
	for _, suits := range []func(layout) bool{
		func(l layout) bool { return l.kind() == layout{"fsdp", "", 1, 1, 1, 1, 0, 1, 0} },
		func(l layout) bool { return l.Parallel == "ddp" },
		func(l layout) bool { return l.TensorRanks > 1 != (best.TensorRanks > 1) },
		func(l layout) bool { return l.ContextRanks > 1 != (best.ContextRanks > 1) },
		func(l layout) bool { return l.PipelineRanks > 1 != (best.PipelineRanks > 1) },
		func(l layout) bool { return l.ExpertRanks > 1 != (best.ExpertRanks > 1) },
	} {
		has := func(c *candidate) bool { return suits(c.layout) }
		if i := slices.IndexFunc(all, has); i >= 0 && !slices.ContainsFunc(shown, has) {
			shown = append(shown, all[i])
		}
	}
	for _, c := range shown {
		list = append(list, s.compare(c, best))
	}
	slices.SortStableFunc(list[1:], func(a, b Alternative) int {
		return cmp.Compare(cmp.Or(a.StepMillis, math.Inf(1)), cmp.Or(b.StepMillis, math.Inf(1)))
	})
	return list
}

// compare scales an estimate by as much as that of the choice was off.
func (s *search) compare(c, best *candidate) Alternative {
	a := Alternative{Layout: s.flagsOf(c), PeakBytes: int64(c.bytes), Planned: c.planned != nil || c.failure != nil}
	times, toBeat := c.times, best.times
	switch shortage := asShortage(c.failure); {
	case shortage != nil:
		a.PeakBytes, a.Why = shortage.Needed, "it does not fit"
		return a
	case c.failure != nil:
		a.PeakBytes, a.Why = 0, c.failure.Error()
		return a
	case c.planned != nil:
		a.PeakBytes, times, toBeat = c.planned.PeakBytes, c.planned.times, best.planned.times
	case s.recipe.Memory > 0 && c.least > float64(s.recipe.Memory):
		a.Why = "it does not fit"
		return a
	}
	a.StepMillis = round(1e3*best.planned.times.Total()*times.Total()/toBeat.Total(), 3)
	if c == best {
		return a
	}
	slower, step := times.Total()/toBeat.Total()-1, toBeat.Total()
	times.Add(toBeat, -1)
	most := slices.Index(times[:], slices.Max(times[:]))
	switch {
	case slower < 0.005 && a.Planned:
		a.Why = "it is as quick"
	case slower < 0.005:
		a.Why = "it is no quicker by more than an estimate may be off"
	case simulate.Use(most) < simulate.Recomputing:
		a.Why = fmt.Sprintf("%.0f%% slower: smaller or uneven pieces add %.0f%% in %s", math.Ceil(100*slower), math.Ceil(100*times[most]/step), simulate.Use(most))
	default:
		a.Why = fmt.Sprintf("%.0f%% slower: %s adds %.0f%%", math.Ceil(100*slower), simulate.Use(most), math.Ceil(100*times[most]/step))
	}
	return a
}

// String prints the plan as a table, and then the ranks of any pipeline, the prediction, and any other layouts that were weighed.
func (p *Planned) String() string {
	var text strings.Builder
	text.WriteString(p.Plan.String())
	for rank, each := range p.Pipeline {
		peak := "not planned"
		if each.PeakBytes > 0 {
			peak = report.Size(each.PeakBytes) + " at the peak"
		}
		fmt.Fprintf(&text, "pipeline rank %d: %s, with the blocks %v\n", rank, peak, each.Blocks)
	}
	if p.Abridged > 0 {
		fmt.Fprintf(&text, "This pipeline is large, so only some ranks were compiled, for %d micro-batches, which the counts above are of.\n", p.Abridged)
	}
	fmt.Fprintf(&text, "\n%-36s%10s  on %s, %d tokens/s\n", "predicted step", report.Duration(p.times.Total()), p.cluster(), p.TokensPerSecond)
	for use, seconds := range p.times {
		if seconds >= 0.0005*p.times.Total() {
			fmt.Fprintf(&text, "  %-34s%10s %4.0f%%\n", simulate.Use(use), report.Duration(seconds), 100*seconds/p.times.Total())
		}
	}
	fmt.Fprintf(&text, "layout: %s\n", p.Layout)
	if p.Searched == 0 {
		return text.String()
	}
	fmt.Fprintf(&text, "\nThe best of %d layouts, and of each kind. Figures with ~ are estimates from a few blocks.\n", p.Searched)
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "step\tpeak\tlayout\twhy not")
	for _, a := range p.Alternatives {
		about, step := map[bool]string{false: "~"}[a.Planned], "-"
		if a.StepMillis > 0 {
			step = about + report.Duration(a.StepMillis/1e3)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", step, about+report.Size(a.PeakBytes), a.Layout, plain.Line(cmp.Or(a.Why, "chosen")))
	}
	_ = table.Flush() // a strings.Builder does not fail
	return text.String()
}

func (p *Planned) cluster() string {
	if p.World <= p.RanksPerHost {
		return plain.Line(p.Hardware)
	}
	return fmt.Sprintf("%s with %s a host", plain.Line(p.Hardware), count(int64(p.RanksPerHost), "rank"))
}
