package pipeline

import (
	"slices"
	"testing"
)

// Transfers here end only when both ranks are at them, as the slowest transport has it.
func TestEveryScheduleEndsAndHoldsFewMicroBatches(t *testing.T) {
	for ranks := 2; ranks <= 5; ranks++ {
		for chunks := 1; chunks <= 3; chunks++ {
			for batches := 1; batches <= 3*ranks+1; batches++ {
				for _, trains := range []bool{false, true} {
					checkSchedule(t, shape{ranks, chunks * ranks, batches, trains})
				}
			}
		}
	}
}

func checkSchedule(t *testing.T, s shape) {
	left, held, done := make([][]step, s.ranks), make([]int, s.ranks), map[step]bool{}
	chunks, duration, most := s.stages/s.ranks, 0, 0
	for rank := range left {
		left[rank], duration = s.schedule(rank)
	}
	for moved := true; moved; {
		moved = false
		for rank, steps := range left {
			if len(steps) == 0 {
				continue
			}
			switch next := steps[0]; next.verb {
			case computes:
				from := pass{next.isBackward, 2*next.stage - next.next().stage, next.batch}
				if from.stage >= 0 && from.stage < s.stages && !done[step{receives, from}] || next.isBackward && !done[step{computes, pass{false, next.stage, next.batch}}] {
					t.Fatalf("%+v: rank %d takes %+v too early", s, rank, next)
				}
				held[rank] += map[bool]int{false: 1, true: -1}[next.isBackward]
				most = max(most, held[rank])
			case sends:
				to := next.next().stage % s.ranks
				if len(left[to]) == 0 || left[to][0] != (step{receives, next.pass}) || !done[step{computes, next.pass}] {
					continue
				}
				done[left[to][0]], left[to] = true, left[to][1:]
			default:
				continue
			}
			done[steps[0]], left[rank], moved = true, steps[1:], true
		}
	}
	if slices.ContainsFunc(left, func(steps []step) bool { return len(steps) > 0 }) || len(done) != (3*s.stages-2)*s.batches*map[bool]int{false: 1, true: 2}[s.trains] {
		t.Fatalf("%+v: after %d steps these are left: %v", s, len(done), left)
	}
	if !s.trains {
		return
	}
	if chunks == 1 && most > s.ranks || most > (2*chunks+1)*s.ranks {
		t.Errorf("%+v: a rank holds %d forward passes", s, most)
	}
	if ideal := 3 * (chunks*s.batches + s.ranks - 1); (chunks == 1 || s.batches%s.ranks == 0) && duration != ideal {
		t.Errorf("%+v takes %d, not %d", s, duration, ideal)
	}
}

func TestBalance(t *testing.T) {
	for _, c := range []struct {
		costs []float64
		want  []int
	}{
		{[]float64{1, 1, 1, 1, 1}, []int{0, 0, 1, 1, 1}},
		{[]float64{1, 1, 1, 1, 1, 1, 1, 1, 9}, []int{0, 0, 0, 0, 1, 1, 1, 1, 2}},
		{[]float64{0, 0, 0}, []int{0, 1, 2}},
	} {
		var parts []Part
		for _, cost := range c.costs {
			parts = append(parts, Part{Cost: cost})
		}
		if runs := slices.Max(c.want) + 1; !slices.Equal(Balance(parts, runs, runs), c.want) {
			t.Errorf("%v is cut as %v, want %v", c.costs, Balance(parts, runs, runs), c.want)
		}
	}
	// The head sets the time, so the first stage can hold less for nothing.
	parts := append(slices.Repeat([]Part{{Cost: 1, Saved: 1}}, 6), Part{Cost: 4})
	if got := Balance(parts, 3, 3); !slices.Equal(got, []int{0, 0, 1, 1, 1, 1, 2}) {
		t.Errorf("the cut is %v", got)
	}
}
