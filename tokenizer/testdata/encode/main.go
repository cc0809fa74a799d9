//go:build unix

// Command encode is the Go side of compare.py: encode TOKENIZER TEXTS IDS SAVED.
//
// It encodes a JSON array of texts on all cores and prints the seconds and CPU seconds that this took. It writes each
// text's count and ids to IDS, as little-endian int32, and saves the tokenizer in SAVED.
package main

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sherd-ml/sherd/tokenizer"
)

func main() {
	if len(os.Args) != 5 {
		log.Fatal("usage: encode TOKENIZER TEXTS IDS SAVED")
	}
	if err := run(os.Args[1], os.Args[2], os.Args[3], os.Args[4]); err != nil {
		log.Fatal(err)
	}
}

func run(dir, textsPath, idsPath, saved string) error {
	t, err := tokenizer.Bytes(), error(nil)
	if dir != "bytes" {
		if t, err = tokenizer.Load(dir); err != nil {
			return err
		}
	}
	content, err := os.ReadFile(textsPath)
	if err != nil {
		return err
	}
	var texts []string
	if err := json.Unmarshal(content, &texts); err != nil {
		return err
	}

	runtime.GC()
	start, startCPU := time.Now(), cpuTime()
	ids := make([][]int32, len(texts))
	var next atomic.Int64
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(texts)); i = next.Add(1) - 1 {
				ids[i] = t.Encode(texts[i])
			}
		})
	}
	workers.Wait()
	fmt.Println(time.Since(start).Seconds(), (cpuTime() - startCPU).Seconds())

	out, err := os.Create(idsPath)
	if err != nil {
		return err
	}
	for _, row := range ids {
		if err := binary.Write(out, binary.LittleEndian, append([]int32{int32(len(row))}, row...)); err != nil {
			return err
		}
	}
	return errors.Join(out.Close(), t.Save(saved))
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		log.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
