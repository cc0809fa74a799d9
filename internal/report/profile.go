package report

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Kernel is the sum of one kernel's calls in one phase.
type Kernel struct {
	Name, Kind, Phase string
	Calls             int
	Time              time.Duration
	FLOPs             float64
	Bytes             int64
	Lines             []string
	Beside            bool // it runs on the communication stream, so its time is no part of the whole
}

// Kernels sums timed runs by kernel, the slowest first.
func Kernels(runs []exec.Observed) (kernels []Kernel) {
	type key struct {
		kernel      plan.Kernel
		name, phase string
	}
	rows, lines := map[key]int{}, sourceLines{}
	for _, run := range runs {
		for i, t := range run.Timings {
			kernel := run.Plan.Steps[i].Kernel
			k := key{name: kernelName(run.Result, i)}
			k.phase, _ = placeOf(run.Nodes[i])
			if k.name != kernel.Name() {
				k.kernel = kernel
			}
			row, ok := rows[k]
			if !ok {
				row, kernels = len(kernels), append(kernels, Kernel{Name: k.name, Kind: kernel.Name(), Phase: k.phase})
				kernels[row].Beside = passes.IsCollective(&run.Plan.Steps[i])
				rows[k] = row
			}
			sum, work := &kernels[row], run.Work(i)
			if a, is := kernel.(*plan.Attention); is && a.Examples > 1 { // its arithmetic follows lengths that no plan holds
				work.FLOPs = 0
			}
			sum.Calls, sum.Time, sum.FLOPs, sum.Bytes = sum.Calls+1, sum.Time+t.End-t.Start, sum.FLOPs+work.FLOPs, sum.Bytes+work.Bytes
			sum.Lines = lines.add(sum.Lines, run.Nodes[i])
		}
	}
	slices.SortStableFunc(kernels, slowestFirst)
	return kernels
}

func slowestFirst(a, b Kernel) int {
	return cmp.Or(cmp.Compare(b.Time, a.Time), strings.Compare(a.Name, b.Name))
}

func (k *Kernel) rate() string {
	amount, unit := float64(k.Bytes), "B/s"
	if k.FLOPs > 0 {
		amount, unit = k.FLOPs, "FLOP/s"
	}
	switch rate := amount / k.Time.Seconds(); {
	case amount == 0 || k.Time == 0:
		return "-"
	case rate >= 1e12:
		return fmt.Sprintf("%.2f T%s", rate/1e12, unit)
	default:
		return fmt.Sprintf("%.1f G%s", rate/1e9, unit)
	}
}

// Table prints a row for each kernel, and then one for each kind of kernel.
func Table(kernels []Kernel) string {
	var total time.Duration
	kinds := map[string]Kernel{}
	for _, k := range kernels {
		sum := kinds[k.Kind]
		sum.Name, sum.Calls, sum.Time = "all of kind "+k.Kind, sum.Calls+k.Calls, sum.Time+k.Time
		sum.FLOPs, sum.Bytes = sum.FLOPs+k.FLOPs, sum.Bytes+k.Bytes
		kinds[k.Kind] = sum
		if !k.Beside {
			total += k.Time
		}
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "total ms\tshare\tcalls\tus each\trate\tphase\tkernel\tsource")
	for _, k := range slices.Concat(kernels, slices.SortedFunc(maps.Values(kinds), slowestFirst)) {
		fmt.Fprintf(table, "%8.3f\t%4.1f%%\t%5d\t%7.1f\t%s\t%s\t%s\t%s\n", k.Time.Seconds()*1e3, 100*float64(k.Time)/float64(max(total, 1)),
			k.Calls, k.Time.Seconds()*1e6/float64(k.Calls), k.rate(), k.Phase, k.Name, abridged(k.Lines, 3))
	}
	_ = table.Flush() // a strings.Builder does not fail
	fmt.Fprintf(&text, "%8.3f  in all; collectives run beside the rest, and count only as waits\n", total.Seconds()*1e3)
	return text.String()
}

// traceEvent is an entry of the Trace Event Format. Its times are in microseconds.
type traceEvent struct {
	Name     string         `json:"name"`
	Category string         `json:"cat,omitempty"`
	Type     string         `json:"ph"`
	Start    float64        `json:"ts"`
	Length   float64        `json:"dur"`
	Process  int            `json:"pid"`
	Thread   int            `json:"tid"`
	Args     map[string]any `json:"args"`
}

// The threads of a trace.
const (
	computeThread = iota + 1
	communicationThread
)

// WriteTrace writes timed runs as JSON that Perfetto opens.
func WriteTrace(w io.Writer, runs []exec.Observed) error {
	out := bufio.NewWriter(w)
	encoder, separator := json.NewEncoder(out), `{"displayTimeUnit":"ms","traceEvents":[`
	write := func(e traceEvent) {
		e.Process = 1
		_, _ = out.WriteString(separator) // Flush reports the first failure
		_, separator = encoder.Encode(e), ","
	}
	write(traceEvent{Name: "thread_name", Type: "M", Thread: computeThread, Args: map[string]any{"name": "compute"}})
	write(traceEvent{Name: "thread_name", Type: "M", Thread: communicationThread, Args: map[string]any{"name": "communication"}})
	lines := sourceLines{}
	for _, run := range runs {
		for i, t := range run.Timings {
			phase, module := placeOf(run.Nodes[i])
			work, thread := run.Work(i), computeThread
			if passes.IsCollective(&run.Plan.Steps[i]) {
				thread = communicationThread
			}
			write(traceEvent{
				Name: kernelName(run.Result, i), Category: phase, Type: "X", Thread: thread,
				Start: float64(run.Start+t.Start) / 1e3, Length: float64(t.End-t.Start) / 1e3,
				Args: map[string]any{
					"module": module, "ops": strings.Join(opsOf(run.Nodes[i]), " "), "flops": work.FLOPs, "bytes": work.Bytes,
					"source": strings.Join(lines.add(nil, run.Nodes[i]), " "),
				},
			})
		}
	}
	_, _ = out.WriteString("]}\n")
	return out.Flush()
}
