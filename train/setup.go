package train

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/cpu"
	"github.com/sherd-ml/sherd/internal/cuda"
)

// Setup says where and how a model runs. But for Quantize and WeightDType, it changes results only by rounding, so a run
// may resume under another.
// Fields take the values of the command's flags, and the zero value takes every default.
type Setup struct {
	Device   string // "cpu", "cuda" or "cuda:N"; the default is cuda if one works
	DType    string // "float32" or "bfloat16", the default on a GPU
	Parallel string // "fsdp", "zero2" or "ddp"; or "auto", which also chooses each degree that is zero, and the micro-batch
	Replicas int    // how many copies of the model are each sharded over their part of the ranks
	Layout   string // "param" or "flat"
	Backend  string // as for sherd.ParseBackend
	Stance   string // as for sherd.ParseStance
	Threads  int    // for each rank
	// These ranks split each layer's matrices, each sequence, and the layers. What is left of the ranks splits the data, by
	// Parallel. ExpertRanks of a stage's ranks split the experts: first its tensor ranks, then its context ranks, and then data ranks.
	TensorRanks, ContextRanks, PipelineRanks, ExpertRanks int
	// Interleave is how many stages each of the PipelineRanks has. Zero leaves the choice to a run, and is one in New.
	Interleave int
	// Hardware is "h100", "h200", "h100-500w" or a file of rates, and RanksPerHost replaces its own. They describe the cluster of a plan, or that
	// for which "auto" chooses.
	Hardware     string
	RanksPerHost int
	// Memory is the budget for each rank's tensors, in bytes. The default is what is free on the rank with least.
	Memory int64
	// Recompute is the least that the backward pass computes again: "auto", which is what Memory needs; "selective", every other
	// block but for its attention; or "full", every block.
	Recompute string
	// Offload keeps weights, optimizer state and saved tensors in the host's memory, as far as Memory needs.
	Offload bool
	// Deterministic makes runs on a GPU repeat bit for bit.
	Deterministic bool
	// Quantize, "nf4" or "int8", is the form of the blocks' frozen matrices. Training with it needs adapters.
	Quantize string
	// WeightDType, if "bfloat16", trains matrices without a float32 copy, and rounds their updates at random.
	WeightDType string
	// FP8 has the blocks' linear layers multiply in FP8 while they train, as [nn.UseFP8] does. FP8Invariant does so too, with scales
	// that do not depend on the layout.
	FP8, FP8Invariant bool

	isOpen bool // Parallel was not given
	// isAllMemory says that Memory is what the Hardware has, and not the user's budget.
	isAllMemory bool
}

// Validate checks the setup for a number of ranks, without looking at the machine.
func (s Setup) Validate(ranks int) error {
	if s.Memory > 0 && !s.isCompiled() {
		return errors.New("--memory needs a compiled step to plan, which --backend eager and --stance force_eager rule out")
	}
	if s.Offload && (s.Backend == "eager" || s.Stance == "force_eager") {
		return errors.New("--offload needs a compiled step to plan, which --backend eager and --stance force_eager rule out")
	}
	return s.validateValues(ranks)
}

// validateValues serves a Recipe, whose Memory may be the free memory and no wish of the user's.
func (s Setup) validateValues(ranks int) error {
	number, numbered := strings.CutPrefix(s.Device, "cuda:")
	if card, err := strconv.Atoi(number); !numbered || err != nil || card < 0 {
		if err := oneOf("device", s.Device, "cpu", "cuda"); err != nil {
			return err
		}
	}
	err := cmp.Or(
		oneOf("dtype", s.DType, "float32", "bfloat16"),
		oneOf("parallel", s.Parallel, "fsdp", "zero2", "ddp", "auto"),
		within("ranks-per-host", s.RanksPerHost, 0, mostPlannedRanks),
		oneOf("layout", s.Layout, "param", "flat"),
		oneOf("recompute", s.Recompute, "auto", "selective", "full"),
		oneOf("backend", s.Backend, "fused", "aot_eager", "eager"),
		oneOf("stance", s.Stance, "default", "force_eager", "eager_then_compile", "eager_on_recompile", "fail_on_recompile"),
		within("threads", s.Threads, 0, cpu.MaxThreads),
		within("replicas", s.Replicas, 0, ranks),
		s.validateStages(), s.validatePrecision(),
	)
	switch {
	case err != nil:
		return err
	case s.Memory < 0:
		return errors.New("--memory cannot be negative")
	case s.Replicas > 1 && s.Parallel == "ddp":
		return errors.New("--replicas needs --parallel fsdp or zero2: under ddp every rank is a replica")
	}
	return s.validateDegrees(ranks)
}

// WithDefaults fills in the choices that were left open, but for Threads and Memory. It looks for a GPU if Device is empty.
func (s Setup) WithDefaults() Setup {
	if s.Device == "" {
		s.Device = "cpu"
		if cuda.Works() {
			s.Device = "cuda"
		}
	}
	if s.DType == "" && s.onGPU() {
		s.DType = "bfloat16"
	}
	s.isOpen = s.isOpen || s.Parallel == ""
	s.DType, s.Parallel, s.Layout = cmp.Or(s.DType, "float32"), cmp.Or(s.Parallel, "fsdp"), cmp.Or(s.Layout, "param")
	s.Backend, s.Stance, s.Recompute = cmp.Or(s.Backend, "fused"), cmp.Or(s.Stance, "default"), cmp.Or(s.Recompute, "auto")
	if !s.isAuto() {
		s.Replicas = max(s.Replicas, 1)
	}
	return s
}

func (s Setup) onGPU() bool { return strings.HasPrefix(s.Device, "cuda") }

func (s Setup) compute() sherd.DType {
	if s.DType == "bfloat16" {
		return sherd.BFloat16
	}
	return sherd.Float32
}

// oneOf accepts the empty string too, which stands for the default.
func oneOf(flag, value string, choices ...string) error {
	if value == "" || slices.Contains(choices, value) {
		return nil
	}
	last := len(choices) - 1
	if last == 0 {
		return fmt.Errorf("--%s is %q; use %s", flag, value, choices[0])
	}
	return fmt.Errorf("--%s is %q; use %s or %s", flag, value, strings.Join(choices[:last], ", "), choices[last])
}

func within[T int | float64](flag string, value, least, most T) error {
	if value >= least && value <= most {
		return nil
	}
	return fmt.Errorf("--%s is %v; it must be from %v to %v", flag, value, least, most)
}
