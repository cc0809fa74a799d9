package train

import (
	"io"
	"math"
	"testing"

	"github.com/sherd-ml/sherd/internal/simulate"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
)

// onCards is the preset llama1b with fewer layers, for hosts of four cards.
func onCards(t *testing.T, layers int, setup Setup) Recipe {
	config, err := models.Preset("llama1b")
	testkit.Must(t, err)
	config.Layers, config.Vocab, setup.Device = layers, 8192, "cuda"
	card, _ := simulate.Card("h100")
	card.RanksPerHost = 4
	return Recipe{Setup: setup.WithDefaults(), Source: &models.Source{Config: config}, Clip: 1, hardware: &card, seq: 4096}
}

func TestAnAbridgedPipelineIsNearTheWholeOne(t *testing.T) {
	testenv.Slow(t, "planning every rank of a pipeline")
	const ranks = 8
	for _, setup := range []Setup{{PipelineRanks: 4, Parallel: "zero2"}, {PipelineRanks: 4, Interleave: 2, TensorRanks: 2}} {
		r := onCards(t, 8, setup)
		whole, err := fullLoad(12*r.dataRanks(ranks), r.seq, 1, r.dataRanks(ranks)).largest(r.dataRanks(ranks), 1)
		testkit.Must(t, err)
		var seconds, peaks [2]float64
		for i, c := range []calls{whole, r.abridged(whole)} {
			plans, err := r.planRanks(c, ranks, io.Discard, c.plan)
			testkit.Must(t, err)
			p, err := r.predict(c, ranks, plans)
			testkit.Must(t, err)
			seconds[i] = p.Total()
			for _, each := range plans {
				peaks[i] = max(peaks[i], float64(each.own.PeakBytes))
			}
		}
		t.Logf("%s: %.3f of the time, %.3f of the peak", r.strategy(), seconds[1]/seconds[0], peaks[1]/peaks[0])
		if math.Abs(seconds[1]/seconds[0]-1) > 0.1 || math.Abs(peaks[1]/peaks[0]-1) > 0.05 {
			t.Errorf("%s: whole and abridged, the times are %v and the peaks %v", r.strategy(), seconds, peaks)
		}
	}
}

// The search plans only what its estimates favour, so they must be near the plans of every kind of layout.
func TestEstimatesAreNearThePlans(t *testing.T) {
	const ranks, batch = 8, 16
	for _, l := range testenv.Sample(7, []layout{
		{"fsdp", "", 1, 1, 1, 1, 1, 1, 1}, {"ddp", "", 1, 1, 1, 1, 1, 1, 2}, {"zero2", "", 2, 1, 1, 1, 1, 1, 1}, {"fsdp", "", 1, 4, 1, 1, 1, 1, 4},
		{"zero2", "", 1, 1, 2, 1, 1, 1, 2}, {"zero2", "", 1, 1, 1, 2, 1, 1, 1}, {"ddp", "", 1, 2, 1, 2, 2, 1, 1}, {"ddp", "", 1, 1, 1, 2, 2, 1, 1},
	}) {
		setup := l.on(Setup{})
		setup.Parallel = "auto"
		s := &search{recipe: onCards(t, 4, setup), ranks: ranks, trains: true, loadOf: fullLoads(batch, 4096, l.MicroBatch, ranks)}
		s.prepare()
		all, err := s.estimateAll()
		testkit.Must(t, err)
		s.refine(all)
		for _, c := range all {
			if c.layout != l {
				continue
			}
			s.titled = PlanOptions{Ranks: ranks, Monitor: Monitor{}.guarded()}
			_, err := s.planBest([]*candidate{c})
			testkit.Must(t, err)
			time, peak := c.times.Total()/c.planned.times.Total(), c.bytes/float64(c.planned.PeakBytes)
			t.Logf("%s: %.2f of the time, %.2f of the peak", s.flagsOf(c), time, peak)
			if math.Abs(time-1) > 0.2 || math.Abs(peak-1) > 0.3 {
				t.Errorf("%s: estimated %v and %v bytes, but planned:\n%s", s.flagsOf(c), c.times, c.bytes, c.planned)
			}
			all = nil
		}
		if all != nil {
			t.Errorf("the search has no layout %+v", l)
		}
	}
}
