package train

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/host/freemem"
	"github.com/sherd-ml/sherd/internal/simulate"
)

// usualCard stands for a GPU of which nothing is known.
const usualCard = "h100"

// collectiveBytes is left free on a card for the buffers of groups that have not yet formed.
const collectiveBytes = 1 << 30

// validateCluster serves a job, in which the hardware's flags only steer the choice of a layout, and the way of tokens to experts.
func (s Setup) validateCluster() error {
	if (s.Hardware != "" || s.RanksPerHost != 0 && s.ExpertRanks <= 1) && !s.isAuto() {
		return errors.New("outside `sherd plan`, --hardware needs --parallel auto, and --ranks-per-host needs that or --ep")
	}
	return nil
}

// hardwareFor returns the rates that Hardware names, or else those of a card, or of some cores for each rank.
func (s Setup) hardwareFor(card string, cores float64, ranks, ranksPerHost int) (*simulate.Hardware, error) {
	h := simulate.CPU(cores, cmp.Or(s.RanksPerHost, ranksPerHost))
	if s.Hardware != "" || s.onGPU() {
		var err error
		if h, err = simulate.Open(cmp.Or(s.Hardware, card)); err != nil {
			return nil, err
		}
	}
	if s.Device != "" && s.onGPU() != (h.Device == "cuda") {
		return nil, fmt.Errorf("--hardware %s is for --device %s, not %s", s.Hardware, h.Device, s.Device)
	}
	h.Ranks, h.RanksPerHost, h.Ordered = ranks, cmp.Or(s.RanksPerHost, h.RanksPerHost), s.Deterministic
	return &h, nil
}

// forPlan is WithDefaults for ranks that are not there. Hardware implies its device and its memory.
func (s Setup) forPlan(ranks int) (Setup, *simulate.Hardware, error) {
	if s.Hardware == "" {
		s = s.WithDefaults()
	}
	cores := float64(comm.Cores()) / float64(cmp.Or(s.RanksPerHost, ranks))
	if s.Threads > 0 {
		cores = float64(s.Threads)
	}
	h, err := s.hardwareFor(usualCard, cores, ranks, ranks)
	if err != nil {
		return s, nil, err
	}
	s.Device = cmp.Or(s.Device, h.Device)
	if s.Memory == 0 && h.MemoryMiB > 0 && (s.Hardware != "" || s.isAuto()) && s.isCompiled() {
		s.Memory, s.isAllMemory = freemem.ForTensors(h.MemoryMiB<<20), true
		if s.onGPU() && ranks > 1 {
			s.Memory -= min(collectiveBytes, s.Memory/2)
		}
	}
	return s.WithDefaults(), h, nil
}

func (s Setup) isCompiled() bool { return s.Backend != "eager" && s.Stance != "force_eager" }

// hardware is that of a job's own ranks.
func (j *job) hardware() (*simulate.Hardware, error) {
	card := usualCard
	if strings.Contains(j.session.Device(), "H200") {
		card = "h200"
	}
	_, _, _, onHost, _ := comm.Detect()
	s := j.Setup
	s.RanksPerHost = cmp.Or(s.RanksPerHost, max(onHost, 1))
	return s.hardwareFor(card, float64(j.Threads), j.world.Size(), s.RanksPerHost)
}
