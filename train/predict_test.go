package train_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/command"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/simulate"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/train"
)

func fileOf(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	testkit.Must(t, os.WriteFile(path, []byte(text), 0o666))
	return path
}

// shapes has published models by their sizes.
var shapes = map[string]string{
	"llama-1b":  `"llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": true`,
	"llama-8b":  `"llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8`,
	"qwen-600m": `"qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": true`,
	"six-of-8b": `"llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 6, "num_attention_heads": 32, "num_key_value_heads": 8`,
	"one-block": `"llama", "vocab_size": 1024, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1`,
	"deep":      `"llama", "vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 12, "num_attention_heads": 2`,
	"wide":      `"llama", "vocab_size": 4096, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 4, "num_attention_heads": 64, "num_key_value_heads": 8`,
}

func modelOf(t *testing.T, name string) string {
	if shapes[name] == "" {
		return name
	}
	return fileOf(t, "config.json", `{"max_position_embeddings": 262144, "model_type": `+shapes[name]+"}")
}

func mustPlan(t *testing.T, opts train.PlanOptions) *train.Planned {
	t.Helper()
	opts.Model = modelOf(t, opts.Model)
	p, err := train.Plan(t.Context(), opts)
	testkit.Must(t, err)
	return p
}

// The steps were measured on one H200, and are in docs/performance.md or docs/planning.md, but for that in float32.
func TestPredictionsOfFullRowsMatchMeasuredSteps(t *testing.T) {
	type step struct {
		model      string
		batch, seq int
		setup      train.Setup
		millis     float64
	}
	for _, c := range []step{
		{"small", 32, 256, train.Setup{}, 1.35}, {"gpt2", 16, 1024, train.Setup{}, 28.4},
		{"smol", 8, 2048, train.Setup{}, 45.0}, {"llama1b", 4, 2048, train.Setup{}, 119.8},
		{"gpt2", 16, 1024, train.Setup{Memory: 6 << 30}, 29.1}, {"gpt2", 16, 1024, train.Setup{Deterministic: true}, 31.4},
		{"gpt2", 16, 1024, train.Setup{DType: "float32"}, 316}, {"llama1b", 4, 2048, train.Setup{FP8: true}, 95.6},
		{"six-of-8b", 2, 8192, train.Setup{FP8: true}, 201.2}, {"six-of-8b", 2, 8192, train.Setup{Recompute: "selective"}, 307.2},
		{"one-block", 1, 262144, train.Setup{}, 465.7},
	}[:testenv.Effort(4, 11)] {
		c.setup.Hardware = "h200"
		p := mustPlan(t, train.PlanOptions{Setup: c.setup, Model: c.model, Batch: c.batch, Seq: c.seq})
		t.Logf("%s: %.3f of the measured time", c.model, p.StepMillis/c.millis)
		if math.Abs(p.StepMillis/c.millis-1) > 0.1 {
			t.Errorf("%+v: predicted %v ms", c, p.StepMillis)
		}
	}
}

// planExamples plans a run on examples like those of bench/torch_finetune.py.
func planExamples(t *testing.T, opts train.Options, lengths []int) *train.Planned {
	var rows bytes.Buffer
	random := rand.New(rand.NewPCG(1, 2))
	for _, length := range lengths {
		ids := slices.Repeat([]int{7}, length)
		prompt := int(float64(length) * (0.1 + 0.6*random.Float64()))
		testkit.Must(t, json.NewEncoder(&rows).Encode(map[string][]int{"input_ids": ids, "labels": append(slices.Repeat([]int{-100}, prompt), ids[prompt:]...)}))
	}
	opts.Model, opts.Data.Paths, opts.Epochs = modelOf(t, opts.Model), []string{fileOf(t, "rows.jsonl", rows.String())}, 3
	p, err := command.Trainer.(interface {
		PlanRun(context.Context, train.Options, int) (*train.Planned, error)
	}).PlanRun(t.Context(), opts, 1)
	testkit.Must(t, err)
	return p
}

func logNormalLengths(count int) (lengths []int) {
	random := rand.New(rand.NewPCG(3, 4))
	for range count {
		lengths = append(lengths, min(max(int(300*math.Exp(0.8*random.NormFloat64())), 16), 2048))
	}
	return lengths
}

// These are the fine-tuning jobs of docs/performance.md on one H200. The last has the very lengths that were measured.
func TestPredictionsOfPackedExamplesMatchMeasuredRuns(t *testing.T) {
	type job struct {
		model           string
		batch, lora     int
		memory          int64
		tokensPerSecond float64
		lengths         []int
	}
	for _, c := range []job{
		{"qwen-600m", 32, 0, 26 << 30, 0, nil}, // measured only with the update halved, at 112,200
		{"llama-1b", 32, 0, 0, 80_300, nil}, {"llama-1b", 32, 16, 0, 109_900, nil},
		{"qwen-600m", 32, 0, 0, 127_900, nil}, {"llama-8b", 16, 16, 0, 19_450, nil},
		{"qwen-600m", 2, 0, 0, 64_400, []int{
			5179, 7210, 16384, 8222, 3878, 9096, 4586, 16384, 1823, 4174, 8933, 5177, 7638, 6356, 2276, 5566, 8165, 5893, 9115, 16384, 2036, 3363, 1888, 10960,
		}},
	}[testenv.Effort(5, 0):] {
		opts := train.DefaultOptions()
		opts.Hardware, opts.Model, opts.Data.Batch, opts.LoRA.Rank, opts.Memory = "h200", c.model, c.batch, c.lora, c.memory
		if c.lengths == nil {
			c.lengths = logNormalLengths(12 * c.batch)
		}
		p := planExamples(t, opts, c.lengths)
		if c.memory > 0 {
			if p.RecomputedBytes == 0 || p.TokensPerSecond < 112_200 {
				t.Errorf("recomputing a little should beat smaller micro-batches:\n%s\n%s", p.Title(), p)
			}
			continue
		}
		ratio := c.tokensPerSecond / float64(p.TokensPerSecond)
		t.Logf("%s: %.3f of the measured time", c.model, ratio)
		if math.Abs(ratio-1) > 0.1 {
			t.Errorf("%s at a batch of %d with LoRA %d: predicted %d tokens a second, not %v", c.model, c.batch, c.lora, p.TokensPerSecond, c.tokensPerSecond)
		}
	}
}

// bench/published.py compares many more.
func TestPredictionsAreNearPublishedRuns(t *testing.T) {
	type run struct {
		source  string
		opts    train.PlanOptions
		perCard float64 // tokens a second
	}
	for _, c := range []run{
		{"Megatron-Bridge", train.PlanOptions{Setup: train.Setup{Hardware: "h100", FP8: true}, Ranks: 8, Batch: 128, MicroBatch: 1}, 14_451},
		{"torchtitan", train.PlanOptions{Setup: train.Setup{Hardware: "h100-500w", TensorRanks: 8, Recompute: "selective"}, Ranks: 64, Batch: 96, MicroBatch: 12}, 4378},
	}[testenv.Effort(1, 0):] {
		c.opts.Model, c.opts.Seq = "llama-8b", 8192
		p := mustPlan(t, c.opts)
		if ratio := float64(p.TokensPerSecond) / float64(p.World) / c.perCard; ratio < 0.75 || ratio > 1.35 {
			t.Errorf("%.2f times the speed of %s:\n%s\n%s", ratio, c.source, p.Title(), p)
		}
	}
}

// With equal stages and free links, a pipeline is idle for (P-1)/(MV+P-1) of a step.
func TestPipelinesHaveTheirBubbles(t *testing.T) {
	free := fileOf(t, "free.json", `{"like": "h100", "memory_mib": 0, "bytes_per_s": 1e18, "kernel_us": 0, "within_host": {"bytes_per_s": 1e18, "start_us": 0, "hop_us": 0}}`)
	for _, c := range [][3]int{{4, 1, 4}, {2, 2, 4}} {
		ranks, interleave, batches := c[0], c[1], c[2]
		p := mustPlan(t, train.PlanOptions{
			Setup: train.Setup{Hardware: free, PipelineRanks: ranks, Interleave: interleave}, Model: "wide", Ranks: ranks, Batch: batches, Seq: 2048, MicroBatch: 1,
		})
		idle, want := p.Millis["waiting_for_other_stages"]/p.StepMillis, float64(ranks-1)/float64(batches*interleave+ranks-1)
		if math.Abs(idle-want) > 0.02 {
			t.Errorf("%s: idle for %.3f of a step, want %.3f", p.Layout, idle, want)
		}
		var page strings.Builder
		testkit.Must(t, p.WriteHTML(&page, ""))
		if strings.Count(page.String(), `<rect class="idle"`) != ranks {
			t.Errorf("%s: the page lacks a lane for each rank", p.Layout)
		}
	}
}

// A pipeline keeps its gathered weights if they fit, and blocks run again where the compiler alone cannot make them fit.
func TestAPlanTakesTheQuickestWayThatFits(t *testing.T) {
	plan := func(setup train.Setup, batch int) (*train.Planned, error) {
		setup.Device = "cuda"
		return train.Plan(t.Context(), train.PlanOptions{Setup: setup, Model: "small", Ranks: 8, Batch: batch, MicroBatch: batch / 8, Seq: 32})
	}
	kept, err := plan(train.Setup{PipelineRanks: 2}, 8)
	testkit.Must(t, err)
	if kept.Parallel != "zero2" {
		t.Errorf("with room, the layout is %s", kept.Layout)
	}
	testenv.Slow(t, "plans that do not fit take long")
	given, err := plan(train.Setup{PipelineRanks: 2, Parallel: "fsdp"}, 8)
	testkit.Must(t, err)
	tight, err := plan(train.Setup{PipelineRanks: 2, Memory: given.PeakBytes + 1<<16}, 8)
	if err != nil || given.Parallel != "fsdp" || tight.Parallel != "fsdp" {
		t.Errorf("a pipeline that has room only for fsdp gives %v, %v", tight, err)
	}
	deep := train.PlanOptions{Setup: train.Setup{Device: "cuda", ContextRanks: 2, Memory: 1 << 20}, Model: "deep", Ranks: 2, Batch: 1, Seq: 1 << 16}
	deep.Model = modelOf(t, deep.Model)
	_, err = train.Plan(t.Context(), deep)
	var needed int64
	if _, scanErr := fmt.Sscanf(fmt.Sprint(err), "a rank needs %d MiB", &needed); scanErr != nil {
		t.Fatal(err)
	}
	deep.Memory = needed << 20
	const inputs = 12 * (1 << 15) * 128 * 4 // of the blocks, on a rank
	if p := mustPlan(t, deep); p.Parts.Activations > 2*inputs {
		t.Errorf("the least plan keeps more than the blocks' inputs and one block:\n%s", p)
	}
	deep.Parallel, deep.TensorRanks, deep.PipelineRanks = "auto", 1, 1
	if p := mustPlan(t, deep); !strings.Contains(p.Layout, "--recompute full") {
		t.Errorf("the search takes %s", p.Layout)
	}
}

// Selective recomputation repeats half of the products that full recomputation does, and no attention.
func TestRecomputingByChoiceTradesTimeForMemory(t *testing.T) {
	card := fileOf(t, "card.json", `{"like": "h100", "memory_mib": 0, "bytes_per_s": 1e18, "kernel_us": 0, "spread": 0}`)
	const rows, seq, products, keys = 8, 8192, 8192 * (10240 + 8192 + 2*28672), 8193/2.0 + 300
	const productMillis, attentionMillis = 2e3 * rows * seq * products / 700e12, 4e3 * rows * seq * 8192 * keys / 550e12
	last := int64(math.MaxInt64)
	for _, c := range []struct {
		recompute string
		millis    float64
	}{{"auto", 0}, {"selective", 2 * productMillis}, {"full", 4 * (productMillis + attentionMillis)}} {
		p := mustPlan(t, train.PlanOptions{Setup: train.Setup{Hardware: card, Recompute: c.recompute}, Model: "wide", Ranks: 8, Batch: 8 * rows, Seq: seq})
		if got := p.Millis["recomputing"]; math.Abs(got-c.millis) > 0.01*productMillis || p.PeakBytes >= last {
			t.Errorf("%s should recompute for %.1f ms, in under %d bytes:\n%s", c.recompute, c.millis, last, p)
		}
		last = p.PeakBytes
	}
}

func TestAPipelineIsInterleavedIfItsStagesStayLong(t *testing.T) {
	for _, c := range []struct {
		ranks, given int
		want         string
	}{{2, 0, "--pp 2 --interleave 2 --micro"}, {2, 1, "--pp 2 --micro"}, {4, 0, "--pp 4 --micro"}}[:testenv.Effort(1, 3)] {
		setup := train.Setup{Hardware: "h100", PipelineRanks: c.ranks, Interleave: c.given}
		if p := mustPlan(t, train.PlanOptions{Setup: setup, Model: "deep", Ranks: c.ranks, Batch: 2, Seq: 4096}); !strings.Contains(p.Layout, c.want) {
			t.Errorf("the layout is %s, want %s", p.Layout, c.want)
		}
	}
}

// Of a block's moves, two gathers in each pass and two more for the weights' gradients take 2 bytes an element. The four sums take 4, or in FP8 also 2.
func TestTermsOfProductsInFP8TravelInBFloat16(t *testing.T) {
	sent := func(setup train.Setup) int64 {
		setup.Device, setup.TensorRanks = "cuda", 2
		return mustPlan(t, train.PlanOptions{Setup: setup, Model: "wide", Ranks: 2, Batch: 1, Seq: 256}).BytesSent
	}
	const blocks, sums, elements = 4, 4, 256 * 8192 / 2
	if saved := sent(train.Setup{}) - sent(train.Setup{FP8: true}); saved != blocks*sums*elements*2 {
		t.Errorf("FP8 sends %d bytes fewer", saved)
	}
}

// Each of 8 choices lies on one of 8 hosts, or for DeepSeek on one of the token's 4.
func TestATokenGoesOnceToEachHost(t *testing.T) {
	testenv.Slow(t, "experts take long to plan")
	const config = `{"model_type": "deepseek_v3", "num_hidden_layers": 1, "first_k_dense_replace": 0, "vocab_size": 256, "topk_group": %d}`
	card := fileOf(t, "card.json", `{"like": "h100", "between_hosts": {"contention": 0}, "call_us": 0, "product_flops": {"float32": 1e19, "bfloat16": 1e19}, "bytes_per_s": 1e19,
		"within_host": {"bytes_per_s": 1e19}}`)
	for groups, hosts := range map[int]float64{8: 5.29, 4: 3.62} {
		p := mustPlan(t, train.PlanOptions{
			Setup: train.Setup{Hardware: card, ExpertRanks: 64}, Model: fileOf(t, "config.json", fmt.Sprintf(config, groups)), Ranks: 64, Batch: 64, Seq: 8192,
		})
		const journeys, bytesPerMilli = 5, 47e6
		want := journeys * hosts * 7 / 8 * 8192 * 7168 * 2 / bytesPerMilli
		if waits := p.Millis["waiting_for_activations"]; waits < 0.95*want || waits > 1.25*want {
			t.Errorf("among %d groups, tokens take %v ms, want %.1f", groups, waits, want)
		}
	}
}

// The rates are those of an all-reduce on eight H200s, from network/benchmarks/results in stas00/ml-engineering.
func TestLinksReachTheirRateAsMeasured(t *testing.T) {
	card, _ := simulate.Card("h200")
	for mib, want := range map[float64]float64{1: 39.9e9, 8: 155.5e9, 32: 275.8e9, 128: 401.9e9, 512: 450.3e9, 4096: 473.1e9} {
		sent := 2 * mib * (1 << 20) * 7 / 8
		if got := sent / card.Collective(ir.AllReduce, sent, simulate.Group{Ranks: 8, Hosts: 1}); math.Abs(got/want-1) > 0.1 {
			t.Errorf("%v MiB travel at %.3g bytes a second, want %.3g", mib, got, want)
		}
	}
}

func TestAnAllToAllAmongHostsTakesOnlyTheirLinks(t *testing.T) {
	card, _ := simulate.Card("h100")
	for sent := 1e6; sent < 1e9; sent *= 1.1 {
		if j := card.Journey(ir.AllToAll, sent, simulate.Group{Ranks: 4, Hosts: 4}); j.Within != 0 || !(j.Seconds > sent/47e9) {
			t.Errorf("%v bytes take %+v", sent, j)
		}
	}
}

func TestLinksBetweenHostsCostMore(t *testing.T) {
	card := fileOf(t, "card.json", `{"like": "h100", "within_host": {"contention": 0.2, "ramp_us": 0}}`) // the links differ only in their rates
	waits := func(ranksPerHost int) float64 {
		setup := train.Setup{Hardware: card, TensorRanks: 4, RanksPerHost: ranksPerHost}
		return mustPlan(t, train.PlanOptions{Setup: setup, Model: "wide", Ranks: 4, Batch: 1, Seq: 8192}).Millis["waiting_for_activations"]
	}
	if ratio := waits(1) / waits(4); ratio < 8 || ratio > 20 { // the links differ by 7.7, and the slower hides less
		t.Errorf("tensor ranks on their own hosts wait %.1f times as long", ratio)
	}
}

func TestTensorRanksHideMostOfTheirTraffic(t *testing.T) {
	card := fileOf(t, "card.json", `{"like": "h100", "within_host": {"contention": 0, "ramp_us": 0}}`)
	p := mustPlan(t, train.PlanOptions{Setup: train.Setup{Hardware: card, TensorRanks: 4}, Model: "wide", Ranks: 4, Batch: 1, Seq: 8192})
	const bytesPerMilli = 362e6
	if waits, all := p.Millis["waiting_for_activations"], float64(p.BytesSent)/bytesPerMilli; waits > all/2 {
		t.Errorf("the rank waits for %v ms of %v:\n%s", waits, all, p)
	}
}

func TestAutoChoosesALayoutThatSuits(t *testing.T) {
	for _, c := range []struct {
		why  string
		opts train.PlanOptions
		want []string // any of them
	}{
		{"there is room for copies", train.PlanOptions{Setup: train.Setup{Device: "cpu"}, Model: "micro", Ranks: 2, Batch: 64, Seq: 64}, []string{"ddp --micro", "zero2 --micro"}},
		{"one row cannot be shared out", train.PlanOptions{Setup: train.Setup{Hardware: "h100"}, Model: "wide", Ranks: 2, Batch: 1, Seq: 8192}, []string{"--tp 2", "--cp 2"}},
		{"weights are slow to send", train.PlanOptions{Setup: train.Setup{Hardware: "h100", RanksPerHost: 1, ContextRanks: 1}, Model: "wide", Ranks: 2, Batch: 8, Seq: 512}, []string{"--pp 2"}},
	}[:testenv.Effort(2, 3)] {
		c.opts.Parallel = "auto"
		p := mustPlan(t, c.opts)
		if !slices.ContainsFunc(c.want, func(flag string) bool { return strings.Contains(p.Layout, flag) }) || p.Alternatives[0].Layout != p.Layout {
			t.Errorf("%s, but the choice is:\n%s", c.why, p)
		}
		for _, other := range p.Alternatives[1:] {
			if other.Why == "" || other.Planned && other.StepMillis > 0 && other.StepMillis < 0.99*p.StepMillis {
				t.Errorf("%s: %+v should have a reason to lose to %v ms", c.why, other, p.StepMillis)
			}
		}
	}
	_, err := train.Plan(t.Context(), train.PlanOptions{Setup: train.Setup{Device: "cpu", Parallel: "auto", Memory: 1 << 10}, Model: "micro", Ranks: 2, Batch: 2, Seq: 16})
	if err == nil || !strings.Contains(err.Error(), "no layout of 2 ranks fits") {
		t.Errorf("the error is %v", err)
	}
}

func TestBadHardwareIsRefusedByName(t *testing.T) {
	for text, want := range map[string]string{
		`[1]`:                                    "no JSON object",
		`{"like": "a100"}`:                       `like is "a100"`,
		`{"like": "h100", "bytes_per_sec": 1}`:   `unknown field "bytes_per_sec"`,
		`{"like": "h100", "bytes_per_s": 0}`:     "bytes_per_s is 0",
		`{"like": "h100", "attention": [{}]}`:    "attention[0].flops is 0",
		`{"like": "h100", "ranks_per_host": -1}`: "ranks_per_host is -1",
		`{"like": "h100", "device": "cpu"}`:      "is for --device cpu",
		`{}`:                                     `device is ""`,
	} {
		_, err := train.Plan(t.Context(), train.PlanOptions{Setup: train.Setup{Device: "cuda", Hardware: fileOf(t, "h.json", text)}, Model: "micro", Batch: 1, Seq: 8})
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: the error is %v, want %q", text, err, want)
		}
	}
}
