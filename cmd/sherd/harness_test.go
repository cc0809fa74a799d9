package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sherd-ml/sherd/internal/format/safetensors"
	"github.com/sherd-ml/sherd/train"
)

// program is the command, built once for all tests. A host that has no Go is given it.
var program = os.Getenv("SHERD_TEST_COMMAND")

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "sherd-command-")
	if err == nil && program == "" {
		program = filepath.Join(dir, "sherd.exe")
		build := exec.Command("go", "build", "-o", program, ".")
		build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
		err = build.Run()
	}
	err = cmp.Or(err, os.Setenv("SHERD_CACHE", filepath.Join(dir, "cache")), os.Setenv("HF_HUB_OFFLINE", "1"), os.Unsetenv("MLFLOW_TRACKING_URI"))
	status := 1
	if err == nil {
		status = m.Run()
	} else {
		fmt.Fprintln(os.Stderr, "building the command:", err)
	}
	os.RemoveAll(dir)
	os.Exit(status)
}

// shell runs the command in a folder of its own.
type shell struct {
	*testing.T
	dir   string
	stdin string
}

// The models of the tests. The Llama has no parameter whose true gradient is zero, on which Adam would magnify rounding.
const (
	llamaConfig = `{"model_type": "llama", "vocab_size": 259, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
		"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": true, "initializer_range": 0.2}`
	gpt2Config = `{"model_type": "gpt2", "vocab_size": 259, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128}`
)

// newShell starts with llama.json, gpt2.json, and a text.txt of 21 sequences of 16 tokens.
func newShell(t *testing.T) shell {
	sh := shell{T: t, dir: t.TempDir()}
	sh.write("llama.json", llamaConfig)
	sh.write("gpt2.json", gpt2Config)
	sh.write("text.txt", prose(330))
	return sh
}

func (sh shell) in(t *testing.T) shell { sh.T = t; return sh }

func prose(length int) string {
	words, random := strings.Fields("a shard of the weights moves to each rank in turn"), rand.New(rand.NewPCG(1, 2))
	var text strings.Builder
	for text.Len() < length {
		text.WriteString(words[random.IntN(len(words))] + " ")
	}
	return text.String()[:length]
}

// examples returns a row of input_ids for each count of targets, which follow a masked prompt of three tokens.
func examples(targets ...int) string {
	var rows strings.Builder
	random := rand.New(rand.NewPCG(3, 4))
	for _, n := range targets {
		ids := make([]int, 3+n)
		for i := range ids {
			ids[i] = random.IntN(257)
		}
		row, _ := json.Marshal(map[string][]int{"input_ids": ids, "labels": append([]int{-100, -100, -100}, ids[3:]...)})
		fmt.Fprintf(&rows, "%s\n", row)
	}
	return rows.String()
}

func (sh shell) path(parts ...string) string { return filepath.Join(sh.dir, filepath.Join(parts...)) }

func (sh shell) must(err error) {
	sh.Helper()
	if err != nil {
		sh.Fatal(err)
	}
}

func (sh shell) write(name, content string) {
	sh.Helper()
	sh.must(os.WriteFile(sh.path(name), []byte(content), 0o666))
}

func (sh shell) read(parts ...string) string {
	sh.Helper()
	content, err := os.ReadFile(sh.path(parts...))
	sh.must(err)
	return string(content)
}

// process is one run of the command.
type process struct {
	*exec.Cmd
	stdout, stderr bytes.Buffer
}

// start splits a command line at its spaces.
func (sh shell) start(format string, args ...any) *process {
	sh.Helper()
	ctx, cancel := context.WithTimeout(sh.Context(), 3*time.Minute)
	sh.Cleanup(cancel)
	p := &process{Cmd: exec.CommandContext(ctx, program, strings.Fields(fmt.Sprintf(format, args...))...)}
	p.Dir, p.Stdin, p.Stdout, p.Stderr = sh.dir, strings.NewReader(sh.stdin), &p.stdout, &p.stderr
	sh.must(p.Start())
	return p
}

// wait expects an exit status, and some texts on standard error.
func (sh shell) wait(p *process, status int, texts ...string) *process {
	sh.Helper()
	if err := p.Wait(); p.ProcessState.ExitCode() != status {
		sh.Fatalf("%v: %v, want status %d\n%s", p.Args[1:], err, status, &p.stderr)
	}
	sh.contains(p.stderr.String(), texts...)
	return p
}

func (sh shell) contains(text string, parts ...string) {
	sh.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			sh.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func (sh shell) run(format string, args ...any) *process {
	sh.Helper()
	return sh.wait(sh.start(format, args...), 0)
}

// refuse expects an exit status, no result, and one message that has the texts.
func (sh shell) refuse(status int, line string, texts ...string) string {
	sh.Helper()
	p := sh.wait(sh.start("%s", line), status)
	_, message, _ := strings.Cut("\n"+p.stderr.String(), "\nsherd: ")
	if p.stdout.Len() > 0 || message == "" || strings.Contains(message, "sherd: ") || strings.Contains(message, "goroutine") {
		sh.Errorf("%s: want one message, got:\n%s%s", line, &p.stdout, &p.stderr)
	}
	sh.contains(message, texts...)
	return message
}

// onCPU starts a command line that trains in float32 and writes no sample.
const onCPU = "train --device cpu --sample-tokens 0 "

// train runs to the end, and returns the metrics.
func (sh shell) train(out, format string, args ...any) []train.Step {
	sh.Helper()
	sh.run(onCPU+"--out %s %s", out, fmt.Sprintf(format, args...))
	return sh.metrics(out)
}

// metrics checks that each step stands once.
func (sh shell) metrics(out string) (steps []train.Step) {
	sh.Helper()
	for line := range strings.Lines(sh.read(out, "metrics.jsonl")) {
		var s train.Step
		sh.must(json.Unmarshal([]byte(line), &s))
		if s.Step != len(steps)+1 {
			sh.Fatalf("%s: line %d is step %d", out, len(steps)+1, s.Step)
		}
		steps = append(steps, s)
	}
	return steps
}

// awaitStep waits until a run has written a step.
func (sh shell) awaitStep(out string, step int) {
	sh.Helper()
	for deadline := time.Now().Add(time.Minute); sh.stepsWritten(out) < step; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			sh.Fatalf("%s did not reach step %d", out, step)
		}
	}
}

func (sh shell) stepsWritten(out string) int {
	content, _ := os.ReadFile(sh.path(out, "metrics.jsonl"))
	return bytes.Count(content, []byte("\n"))
}

func (sh shell) evaluate(format string, args ...any) (result train.Evaluation) {
	sh.Helper()
	sh.must(json.Unmarshal(sh.run("eval --device cpu --json "+format, args...).stdout.Bytes(), &result))
	return result
}

func (sh shell) checkpoints(out string) (names []string) {
	paths, _ := filepath.Glob(sh.path(out, "checkpoints", "step-*"))
	for _, path := range paths {
		names = append(names, strings.TrimLeft(filepath.Base(path), "step-0"))
	}
	return names
}

func (sh shell) weights(path ...string) map[string][]float32 {
	sh.Helper()
	file, err := safetensors.Open(sh.path(path...))
	sh.must(err)
	defer file.Close()
	all := map[string][]float32{}
	for _, t := range file.Tensors() {
		all[t.Name] = make([]float32, t.Len())
		sh.must(t.ReadFloat32(all[t.Name], 0))
	}
	return all
}

func (sh shell) near(what string, got, want, tolerance float64) {
	sh.Helper()
	if !(math.Abs(got-want) <= tolerance*(1+math.Abs(want))) {
		sh.Errorf("%s is %v, want %v", what, got, want)
	}
}

// sameWeights returns the largest difference.
func (sh shell) sameWeights(got, want map[string][]float32, tolerance float64) (largest float64) {
	sh.Helper()
	if len(got) != len(want) || len(want) == 0 {
		sh.Fatalf("got %d tensors, want %d", len(got), len(want))
	}
	for name := range want {
		if !slices.EqualFunc(got[name], want[name], func(a, b float32) bool {
			largest = max(largest, math.Abs(float64(a-b)))
			return math.Abs(float64(a-b)) <= tolerance
		}) {
			sh.Fatalf("%s differs by %g", name, largest)
		}
	}
	return largest
}

// The tolerances of sameRun.
const exactly, toRounding = 0, 2e-5

// sameRun compares every step's targets, rate, loss and gradient norm, and every weight at the end.
func (sh shell) sameRun(got, want string, tolerance float64) float64 {
	sh.Helper()
	a, b := sh.metrics(got), sh.metrics(want)
	if len(a) != len(b) {
		sh.Fatalf("%s has %d steps, and %s has %d", got, len(a), want, len(b))
	}
	for i := range a {
		if a[i].Tokens != b[i].Tokens || a[i].LR != b[i].LR {
			sh.Errorf("%s: got %+v, want %+v", got, a[i], b[i])
		}
		sh.near(fmt.Sprintf("%s: the loss of step %d", got, i+1), *a[i].Loss, *b[i].Loss, tolerance)
		sh.near(fmt.Sprintf("%s: the norm of step %d", got, i+1), *a[i].GradNorm, *b[i].GradNorm, tolerance)
	}
	return sh.sameWeights(sh.weights(got, "model"), sh.weights(want, "model"), tolerance)
}
