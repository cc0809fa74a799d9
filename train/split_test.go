package train

import (
	"flag"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/dist"
	placing "github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
)

var everySplit = flag.Bool("every-split", false, "try each family under every layout, which takes minutes")

const fixtures = "../models/testdata/checkpoints"

// splitRun is a way to take a few updates of examples of mixed lengths.
type splitRun struct {
	ranks int
	Setup
	lora, padded bool
	pieces       bool // terms travel in them, as large ones do
	tight        bool // split experts start with too little room
}

func (r splitRun) String() string {
	return fmt.Sprintf("ranks=%d,%s,replicas=%d,%s,%s,lora=%t,padded=%t,recompute=%s", r.ranks, r.WithDefaults().strategy(), r.Replicas, r.Layout, r.Backend, r.lora, r.padded, r.Recompute)
}

// update gives the data ranks examples in turn, as two micro-batches each. The second is very short, or empty.
func (r splitRun) update(step, rank, ranks int) (u data.Update) {
	const seq = 16
	for pass, lengths := range [][]int{{13, 3, 16, 7 + step, 9}, {2}} {
		m := data.MicroBatch{Shape: data.Shape{Rows: 1}, Budget: data.Budget{Tokens: 60, Targets: 60, Items: 8}, Lengths: []int{}}
		add := func(item, length, room int) {
			for i := range room {
				input, target, id := int32((item*5+i*i+step)%19), int32((item+3*i)%19), int32(item*seq+i)
				if i >= length {
					input, id = 0, -1
				}
				if i >= length || i < length/3 {
					target = data.NoTarget
				}
				m.Inputs, m.Targets, m.Positions, m.TokenIDs = append(m.Inputs, input), append(m.Targets, target), append(m.Positions, int32(i)), append(m.TokenIDs, id)
			}
			m.Lengths, m.Length = append(m.Lengths, room), m.Length+room
		}
		for i, length := range lengths {
			u.Targets += int64(length - length/3)
			if i%ranks == rank {
				add(pass*5+i, length, map[bool]int{true: seq, false: length}[r.padded])
			}
		}
		if m.Length == 0 {
			add(0, 0, map[bool]int{true: seq, false: 2}[r.padded])
		}
		if r.padded {
			m.Shape, m.Causal, m.Lengths = data.Shape{Rows: len(m.Lengths), Length: seq}, true, nil
		}
		u.MicroBatches = append(u.MicroBatches, m)
	}
	return u
}

// train returns the losses and norms, the last gradients and the weights.
func (r splitRun) train(t *testing.T, family string) (got map[string][]float32) {
	source, err := models.Open(t.Context(), filepath.Join(fixtures, family), models.OpenOptions{Warn: func(string) {}})
	testkit.Must(t, err)
	if family != "lfm2" { // it has no dropout
		source.Config.AttentionDropout = 0.1
	}
	recipe := Recipe{Setup: r.Setup, Source: source, Clip: 0.5, WeightDecay: 0.1}
	if r.lora {
		recipe.LoRA = models.LoRA{Rank: 2, Dropout: 0.1}
	}
	recipe.Device = "cpu"
	if r.pieces {
		defer func(usual int) { placing.LeastPiece = usual }(placing.LeastPiece)
		placing.LeastPiece = 1
	}
	testkit.Must(t, dist.Local(r.ranks, sherd.Options{Device: "cpu", Threads: 1, Seed: 3}, func(s *sherd.Session, world *dist.Group) error {
		tr, err := New(world, recipe)
		if err != nil {
			return err
		}
		tr.Optimizer.Epsilon = 1e-3 // or a gradient that is only rounding would move its weight by the whole rate
		own, ranks := map[string][]float32{}, tr.ranks.data
		const tightSlack = 0.25
		if r.tight {
			tr.room.slack = tightSlack
		}
		var graphs int
		var rounds int
		for step := range 3 {
			graphs, rounds = s.Stats().Graphs, tr.room.rounds
			result, err := tr.Update(r.update(step, ranks.Rank(), ranks.Size()), 0.01)
			if err != nil {
				return err
			}
			own["losses"], own["norms"] = append(own["losses"], result.Floats()[0]), append(own["norms"], result.Floats()[1])
		}
		if r.tight && rounds == 1 {
			t.Errorf("%v: the tokens should have travelled in rounds", r)
		}
		if s.Stats().Graphs != graphs && tr.room.rounds == rounds {
			t.Errorf("%v: other lengths compiled again", r)
		}
		batches := r.update(3, ranks.Rank(), ranks.Size()).MicroBatches[:1]
		if _, err = tr.cacheFor(call{purpose: "training", place: place{first: true}, batches: 1}).Run(func() *sherd.Tensor { return tr.pass(batches, 30, place{first: true}) }); err != nil {
			return err
		}
		for _, p := range tr.namedTrained() {
			own[p.Name] = dist.Whole(p.Value, p.Value.Local()).Floats()
			if grad := p.Value.Grad(); grad != nil {
				own["gradients"] = append(own["gradients"], dist.Whole(p.Value, grad).Floats()...)
			}
		}
		if world.Rank() == r.ranks-1 {
			got = own
		}
		return nil
	}))
	return got
}

func (r splitRun) check(t *testing.T, family string, plain map[string]map[string][]float32) {
	one := splitRun{ranks: 1, Setup: Setup{Backend: "eager"}, lora: r.lora}
	key := fmt.Sprint(family, one)
	if plain[key] == nil {
		plain[key] = one.train(t, family)
	}
	got, worst := r.train(t, family), 0.0
	for _, name := range slices.Sorted(maps.Keys(plain[key])) {
		want, largest, gap := plain[key][name], 0.0, 0.0
		for i, y := range want {
			largest, gap = max(largest, math.Abs(float64(y))), max(gap, math.Abs(float64(got[name][i]-y)))
		}
		if !(gap <= 1e-4*largest) {
			t.Errorf("%s is off by %.2g of its largest element", name, gap/largest)
		}
		worst = max(worst, gap/max(largest, 1e-30))
	}
	t.Logf("the largest difference is %.2g", worst)
}

var splitRuns = []splitRun{
	{ranks: 2, Setup: Setup{TensorRanks: 2}, pieces: true},
	{ranks: 3, Setup: Setup{ContextRanks: 3}},
	{ranks: 3, Setup: Setup{TensorRanks: 3}, lora: true, pieces: true},
	{ranks: 4, Setup: Setup{TensorRanks: 2, ContextRanks: 2}, padded: true, pieces: true},
	{ranks: 2, Setup: Setup{ContextRanks: 2, Parallel: "ddp", Stance: "force_eager"}, lora: true},
	{ranks: 8, Setup: Setup{TensorRanks: 2, ContextRanks: 2}},
	{ranks: 6, Setup: Setup{TensorRanks: 2, Parallel: "ddp"}},
	{ranks: 6, Setup: Setup{TensorRanks: 3, ContextRanks: 2, Layout: "flat"}, pieces: true},
	{ranks: 6, Setup: Setup{ContextRanks: 3, Replicas: 2}, padded: true},
	{ranks: 6, Setup: Setup{TensorRanks: 2, ContextRanks: 3, Parallel: "zero2"}, lora: true},
	{ranks: 8, Setup: Setup{TensorRanks: 2, Replicas: 2}, lora: true, padded: true},
	{ranks: 4, Setup: Setup{TensorRanks: 4, Stance: "force_eager"}},
	{ranks: 4, Setup: Setup{TensorRanks: 2, ContextRanks: 2, Recompute: "full"}, lora: true},
	{ranks: 4, Setup: Setup{TensorRanks: 2, PipelineRanks: 2, Recompute: "full"}, pieces: true},
	{ranks: 1, Setup: Setup{Recompute: "selective"}},
	{ranks: 4, Setup: Setup{TensorRanks: 2, ContextRanks: 2, Recompute: "selective"}, pieces: true},
	{ranks: 2, Setup: Setup{TensorRanks: 2, Recompute: "selective", Stance: "force_eager"}, lora: true},
}

// Each layout has a family, and each family one of the first three layouts.
func TestTensorAndContextRanksEqualOneRank(t *testing.T) {
	entries, err := os.ReadDir(fixtures)
	testkit.Must(t, err)
	type trial struct {
		splitRun
		family string
	}
	var trials []trial
	for i, r := range splitRuns {
		trials = append(trials, trial{r, []string{"qwen2", "gpt2", "mistral"}[i%3]})
	}
	for i, entry := range entries {
		for j, r := range splitRuns {
			if *everySplit || j == i%3 && !strings.Contains(entry.Name(), "-") {
				trials = append(trials, trial{r, entry.Name()})
			}
		}
	}
	for _, family := range []string{"gemma4_experts", "qwen3_5_text"} { // whose blocks share more than the stream
		trials = append(trials, trial{splitRun{ranks: 2, Setup: Setup{TensorRanks: 2, Recompute: "full"}}, family},
			trial{splitRun{ranks: 1, Setup: Setup{Recompute: "selective"}}, family})
	}
	plain := map[string]map[string][]float32{}
	if !*everySplit {
		trials = testenv.Sample(100, trials)
	}
	for _, tr := range trials {
		t.Run(fmt.Sprint(tr.family, ",", tr.splitRun), func(t *testing.T) { tr.check(t, tr.family, plain) })
	}
}

func TestSplitRanksHoldTheirShareOfMemory(t *testing.T) {
	model, seq := testenv.Effort("small", "llama1b"), testenv.Effort(1024, 4096)
	plan := func(ranks int, setup Setup) *Planned {
		setup.Device = "cpu"
		p, err := Plan(t.Context(), PlanOptions{Setup: setup, Model: model, Ranks: ranks, Batch: 1, Seq: seq})
		testkit.Must(t, err)
		return p
	}
	one := plan(1, Setup{})
	if four := plan(4, Setup{TensorRanks: 4}); four.PeakBytes > one.PeakBytes/2 {
		t.Errorf("one of 4 tensor ranks takes %d bytes, and one rank alone %d", four.PeakBytes, one.PeakBytes)
	}
	if four := plan(4, Setup{ContextRanks: 4}); four.Parts.Activations > one.Parts.Activations/3 {
		t.Errorf("one of 4 context ranks has %d bytes of activations, and one rank alone %d", four.Parts.Activations, one.Parts.Activations)
	}
}

func TestDegreesThatDoNotDivideNameOthers(t *testing.T) {
	err := Setup{TensorRanks: 2, ContextRanks: 4}.Validate(12)
	if want := "--cp 4 does not divide the 6 ranks left by --tp 2; use 1, 2, 3 or 6, or a multiple of 8 ranks"; err == nil || err.Error() != want {
		t.Errorf("got %v", err)
	}
}
