package cuda

import (
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/plan"
)

// tuner times cuBLASLt's algorithms on a stream and memory of its own.
type tuner struct {
	*gpu
	stream nv.Stream
	clock  stopwatch
	noise  []byte // pinned
}

const (
	tuningRounds = 3
	// turnFLOPs makes a turn of a small product long enough to time.
	turnFLOPs, mostRepeats = 1e11, 16
	// From longTurnFLOPs on, one run tells the slow algorithms from the rest.
	longTurnFLOPs = 4e11
	// clearGain keeps noise from displacing the library's first choice.
	clearGain = 0.985
)

func (t *tuner) fastest(p *product, algorithms []nv.Algorithm) (best nv.Algorithm, err error) {
	if len(algorithms) == 1 {
		return algorithms[0], nil
	}
	a, b, c := roundUp(p.bytes[0], plan.Alignment), roundUp(p.bytes[1], plan.Alignment), roundUp(p.bytes[2], plan.Alignment)
	memory, err := t.alloc(int64(a + b + c + scratchBytes))
	if err != nil {
		return best, err
	}
	defer func() {
		err = cmp.Or(err, t.driver.SyncStream(t.stream))
		t.driver.Free(memory)
	}()
	if err := t.fill(memory, a+b+c); err != nil {
		return best, err
	}
	var turns []*nv.Graph
	repeats := min(1+int(turnFLOPs/p.flops()), mostRepeats)
	algorithms = slices.DeleteFunc(slices.Clone(algorithms), func(how nv.Algorithm) bool {
		var turn *nv.Graph
		turn, err = t.driver.Capture(t.stream, func() (err error) {
			for i := 0; i < repeats && err == nil; i++ {
				err = p.described.Run(&how, memory, memory+uintptr(a), memory+uintptr(a+b), memory+uintptr(a+b+c), scratchBytes, t.stream)
			}
			return err
		})
		if err == nil {
			turns = append(turns, turn)
		}
		return err != nil
	})
	if len(turns) == 0 {
		return best, err
	}
	for _, turn := range turns {
		defer t.driver.DestroyGraph(turn)
	}
	if p.flops() >= longTurnFLOPs {
		if turns, algorithms, err = t.heat(turns, algorithms); err != nil || len(turns) == 1 {
			return algorithms[0], err
		}
	}
	times, err := t.race(turns)
	if err != nil {
		return best, err
	}
	times[0] *= clearGain
	return algorithms[slices.Index(times, slices.Min(times))], nil
}

// heat runs each of some long turns once, and keeps the few that are worth a race, in their order.
func (t *tuner) heat(turns []*nv.Graph, algorithms []nv.Algorithm) (kept []*nv.Graph, theirs []nv.Algorithm, err error) {
	const mostKept, hopeless = 3, 1.1
	t.clock.reset()
	for _, turn := range slices.Concat(turns[:1], turns) { // the first keeps the card busy while the others are enqueued
		if err := t.driver.Replay(turn, t.stream); err != nil {
			return turns, algorithms, err
		}
		t.clock.lap(t.driver, t.stream)
	}
	laps, err := t.clock.read(t.driver)
	if err != nil {
		return turns, algorithms, err
	}
	times := make([]float64, len(turns))
	for i := range times {
		times[i] = (laps[i+1] - laps[i]).Seconds()
	}
	sorted := slices.Sorted(slices.Values(times))
	for i, seconds := range times {
		if seconds <= min(sorted[0]*hopeless, sorted[min(mostKept, len(sorted))-1]) {
			kept, theirs = append(kept, turns[i]), append(theirs, algorithms[i])
		}
	}
	return kept, theirs, nil
}

// race returns each rival's median time. They take turns, because a card's clock swings at its power limit.
func (t *tuner) race(turns []*nv.Graph) ([]float64, error) {
	t.clock.reset()
	for round := range 1 + tuningRounds {
		for i, turn := range turns {
			if err := t.driver.Replay(turn, t.stream); err != nil {
				return nil, err
			}
			// The first round only warms up.
			if round > 0 || i == len(turns)-1 {
				t.clock.lap(t.driver, t.stream)
			}
		}
	}
	laps, err := t.clock.read(t.driver)
	if err != nil {
		return nil, err
	}
	medians := make([]float64, len(turns))
	for i := range medians {
		var times []time.Duration
		for lap := i; lap+1 < len(laps); lap += len(turns) {
			times = append(times, laps[lap+1]-laps[lap])
		}
		slices.Sort(times)
		medians[i] = times[len(times)/2].Seconds()
	}
	return medians, nil
}

// fill writes numbers that are moderate in every float type. Zeros would draw less power, and run faster.
func (t *tuner) fill(memory uintptr, bytes int) (err error) {
	if t.stream == 0 {
		if t.stream, err = t.driver.NewStream(false); err != nil {
			return err
		}
	}
	if t.noise == nil {
		if t.noise, err = t.driver.AllocPinned(1 << 18); err != nil {
			return err
		}
		for word := range slices.Chunk(t.noise, 4) {
			binary.LittleEndian.PutUint32(word, rand.Uint32()&0x81ef81ef|0x3c003c00)
		}
	}
	filled := min(bytes, len(t.noise))
	err = t.driver.Upload(memory, t.noise[:filled], t.stream)
	for ; filled < bytes && err == nil; filled *= 2 {
		err = t.driver.Copy(memory+uintptr(filled), memory, int64(min(filled, bytes-filled)), t.stream)
	}
	return err
}

func (t *tuner) close() {
	t.clock.close(t.driver)
	if t.noise != nil {
		t.driver.FreePinned(t.noise)
	}
	if t.stream != 0 {
		t.driver.DestroyStream(t.stream)
	}
}
