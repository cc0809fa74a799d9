package plan

import (
	"strings"
	"testing"
)

func TestVerifyOrdersTheStreams(t *testing.T) {
	at := func(low int64, written bool) Arg { return Arg{Offset: low, Low: low, High: low + 16, Written: written} }
	gather := Step{Kernel: &Collective{}, Args: []Arg{at(0, true), at(16, false)}}
	scan := func(args ...Arg) Step { return Step{Kernel: &Scan{}, Args: args} }
	wait := func(start int) Step { return Step{Kernel: &Wait{Start: start}} }
	beside := func(after int, args ...Arg) Step {
		return Step{Kernel: &Collective{Lane: WeightsLane, After: Progress{MovesLane: after}}, Args: args}
	}
	for name, test := range map[string]struct {
		steps []Step
		want  string
	}{
		"beside it":                {[]Step{gather, scan(at(16, false), at(32, true)), wait(0), scan(at(0, false))}, ""},
		"one wait covers two":      {[]Step{gather, gather, wait(1), scan(at(0, true))}, ""},
		"reads its result early":   {[]Step{gather, scan(at(8, false)), wait(0)}, "races"},
		"overwrites its source":    {[]Step{gather, scan(at(24, true)), wait(0)}, "races"},
		"workspace on it":          {[]Step{gather, {Kernel: &Scan{}, Workspace: at(16, true)}, wait(0)}, "races"},
		"waits for the earlier":    {[]Step{gather, gather, wait(0), scan(at(0, false)), wait(1)}, "races"},
		"lanes that share nothing": {[]Step{gather, beside(0, at(32, true), at(16, false)), wait(1), wait(0)}, ""},
		"follows another lane":     {[]Step{gather, beside(1, at(32, true), at(0, false)), wait(0), wait(1)}, ""},
		"overtakes another lane":   {[]Step{gather, gather, beside(1, at(32, true), at(0, false)), wait(1), wait(2)}, "races"},
		"waits in another lane":    {[]Step{gather, beside(0, at(32, true)), wait(1), scan(at(0, false)), wait(0)}, "races"},
		"follows a later one":      {[]Step{beside(1, at(32, true)), gather, wait(0), wait(1)}, "has not started"},
		"never waited for":         {[]Step{gather}, "nothing waits"},
		"waits for no start":       {[]Step{scan(), wait(0)}, "not a collective"},
		"past the arena":           {[]Step{scan(at(56, false))}, "outside"},
	} {
		err := (&Plan{Steps: test.steps, Bases: 1, ArenaBytes: 64}).Verify()
		if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %q", name, err, test.want)
		}
	}
}
