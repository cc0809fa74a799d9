//go:build unix

// Command scale tokenizes Go's source tree into a fresh cache, once and ten times over, and compares time and heap.
//
//	go run ./data/testdata/scale MODEL
//
// MODEL is a folder or a hub id. The exit status is 1 if the larger run takes over 12 times the CPU time, or over 1.25
// times the mean live heap. Peaks are printed but not judged: they depend on which files are in flight at a collection.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/internal/hub"
	"github.com/sherd-ml/sherd/tokenizer"
)

type cost struct{ seconds, cpu, heap float64 }

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: scale MODEL")
	}
	model := must(hub.Resolve(context.Background(), os.Args[1], hub.Options{}))
	tree := filepath.Join(strings.TrimSpace(string(must(exec.Command("go", "env", "GOROOT").Output()))), "src")
	one, ten := must(measure(model, tree, 1)), must(measure(model, tree, 10))
	fmt.Printf("ratios: time %.1f, CPU time %.1f, heap %.2f\n", ten.seconds/one.seconds, ten.cpu/one.cpu, ten.heap/one.heap)
	if ten.cpu > 12*one.cpu || ten.heap > 1.25*one.heap {
		os.Exit(1)
	}
}

func measure(model, tree string, copies int) (c cost, err error) {
	opts := data.Options{Seq: 1024, Tokenizer: must(tokenizer.Load(model)), CacheDir: must(os.MkdirTemp("", "scale"))}
	defer os.RemoveAll(opts.CacheDir)
	live, bytes := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}, int64(0)
	peaks, samples := make([]float64, copies), 0.0
	opts.Progress = func(p data.Progress) {
		metrics.Read(live)
		bytes = p.TotalBytes
		peak := &peaks[min(p.Bytes*int64(copies)/bytes, int64(copies-1))]
		megabytes := float64(live[0].Value.Uint64()) / 1e6
		*peak, c.heap, samples = max(*peak, megabytes), c.heap+megabytes, samples+1
	}
	runtime.GC()
	runtime.GC() // The second one empties the earlier run's pools.
	start, startCPU := time.Now(), cpuSeconds()
	d, err := data.Open(context.Background(), slices.Repeat([]string{tree}, copies), opts)
	if err != nil {
		return c, err
	}
	c.seconds, c.cpu = time.Since(start).Seconds(), cpuSeconds()-startCPU
	c.heap /= samples
	fmt.Printf("%dx: %d files, %.0f MB, %d tokens in %.1f s (%.1f s of CPU); live heap: mean %.1f MB, peak in each copy %.1f\n",
		copies, d.Stats().Files, float64(bytes)/1e6, d.Stats().Tokens, c.seconds, c.cpu, c.heap, peaks)
	return c, d.Close()
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		log.Fatal(err)
	}
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
