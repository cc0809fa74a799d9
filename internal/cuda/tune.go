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

// tuner times the libraries' algorithms on a stream and memory of its own.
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

// contest is some ways to do one piece of work.
type contest struct {
	rivals  int
	buffers []int // the bytes of each
	scratch int   // bytes after them, which need no numbers
	isLong  bool  // one run tells the slow rivals from the rest
	// run enqueues a rival's turn, given the addresses of the buffers and then of the scratch memory.
	run func(rival int, at []uintptr, stream nv.Stream) error
}

// fastest times those rivals that can run. It returns the first with an error.
func (t *tuner) fastest(c contest) (best int, err error) {
	if c.rivals == 1 {
		return 0, nil
	}
	at, bytes := []uintptr{0}, 0
	for _, size := range c.buffers {
		bytes += roundUp(size, plan.Alignment)
		at = append(at, uintptr(bytes))
	}
	memory, err := t.alloc(int64(bytes + c.scratch))
	if err != nil {
		return 0, err
	}
	defer func() {
		err = cmp.Or(err, t.driver.SyncStream(t.stream))
		if err != nil {
			best = 0
		}
		t.driver.Free(memory)
	}()
	if err := t.fill(memory, bytes); err != nil {
		return 0, err
	}
	for i := range at {
		at[i] += memory
	}
	var turns []*nv.Graph
	var runners []int
	for i := range c.rivals {
		var turn *nv.Graph
		if turn, err = t.driver.Capture(t.stream, func() error { return c.run(i, at, t.stream) }); err == nil {
			defer t.driver.DestroyGraph(turn)
			turns, runners = append(turns, turn), append(runners, i)
		}
	}
	if len(turns) == 0 {
		return 0, err
	}
	if c.isLong {
		if turns, runners, err = t.heat(turns, runners); err != nil || len(turns) == 1 {
			return runners[0], err
		}
	}
	times, err := t.race(turns)
	if err != nil {
		return 0, err
	}
	times[0] *= clearGain
	return runners[slices.Index(times, slices.Min(times))], nil
}

// contest is that of a product's algorithms.
func (p *product) contest(algorithms []nv.Algorithm) contest {
	repeats := min(1+int(turnFLOPs/p.flops()), mostRepeats)
	run := func(rival int, at []uintptr, stream nv.Stream) (err error) {
		if p.Biased {
			err = p.described.BiasBy(at[1])
		}
		for i := 0; i < repeats && err == nil; i++ {
			err = p.described.Run(&algorithms[rival], at[0], at[1], at[2], at[3], scratchBytes, stream)
		}
		return err
	}
	return contest{rivals: len(algorithms), buffers: p.bytes[:3], scratch: scratchBytes, isLong: p.flops() >= longTurnFLOPs, run: run}
}

// heat runs each of some long turns once, and keeps the few that are worth a race, in their order.
func (t *tuner) heat(turns []*nv.Graph, runners []int) (kept []*nv.Graph, theirs []int, err error) {
	const mostKept, hopeless = 3, 1.1
	t.clock.reset()
	for _, turn := range slices.Concat(turns[:1], turns) { // the first keeps the card busy while the others are enqueued
		if err := t.driver.Replay(turn, t.stream); err != nil {
			return turns, runners, err
		}
		t.clock.lap(t.driver, t.stream)
	}
	laps, err := t.clock.read(t.driver)
	if err != nil {
		return turns, runners, err
	}
	times := make([]float64, len(turns))
	for i := range times {
		times[i] = (laps[i+1] - laps[i]).Seconds()
	}
	sorted := slices.Sorted(slices.Values(times))
	for i, seconds := range times {
		if seconds <= min(sorted[0]*hopeless, sorted[min(mostKept, len(sorted))-1]) {
			kept, theirs = append(kept, turns[i]), append(theirs, runners[i])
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
