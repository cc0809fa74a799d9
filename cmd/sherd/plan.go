package main

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sherd-ml/sherd/internal/host/freemem"
	"github.com/sherd-ml/sherd/train"
)

func newPlan() *cobra.Command {
	var (
		run    = train.DefaultOptions()
		ofRun  = pflag.NewFlagSet("", pflag.ContinueOnError)
		ranks  int
		page   string
		asJSON bool
	)
	// With no data, every row is full.
	full := func() train.PlanOptions {
		return train.PlanOptions{
			Setup: run.Setup, Model: run.Model, Adapter: run.Adapter, Ranks: ranks, LoRA: run.LoRA, Monitor: run.Monitor, Method: run.Method,
			Batch: run.Data.Batch, Seq: cmp.Or(run.Data.Seq, 128), MicroBatch: run.Data.MicroBatch,
		}
	}
	command := &cobra.Command{
		Use:   "plan",
		Short: "Tell a training step's memory, communication and time, without running it",
		Long: "Compile the trainer's step for any device and number of ranks, with no GPU and no weights, and report on one rank:\n" +
			"its peak of tensor memory by part, its kernels, its collectives and the bytes that it sends.\n" +
			"It predicts the step's time on --hardware by simulating the ranks' plans, and --parallel auto searches for the quickest layout.\n" +
			"With --data and the other flags of a run, the plan is for the updates that the run will have.",
		Example: "  sherd plan --model gpt2 --device cuda --batch 16 --seq 1024\n" +
			"  sherd plan --model HuggingFaceTB/SmolLM2-135M-Instruct --device cuda --data chats.jsonl --batch 32\n" +
			"  sherd plan --model config.json --hardware h100 --ranks 64 --batch 128 --seq 4096 --parallel auto --html plan.html",
		Args: noArgs,
		PreRunE: func(command *cobra.Command, _ []string) error {
			zeros := cmp.Or(checkDegrees(command), checkPositive(command, "ranks", "ranks-per-host", "threads", "micro-batch", "lora", "seq", "steps", "epochs"))
			if len(run.Data.Paths) > 0 {
				return cmp.Or(zeros, trainer.ValidatePlan(run, ranks))
			}
			return cmp.Or(zeros, checkNeedsNoData(ofRun), full().Validate())
		},
		RunE: func(command *cobra.Command, _ []string) (err error) {
			suitHeapToGraphs()
			display := newDisplay()
			run.Monitor = display.monitor()
			var p *train.Planned
			if len(run.Data.Paths) > 0 {
				p, err = trainer.PlanRun(command.Context(), run, ranks)
			} else {
				p, err = train.Plan(command.Context(), full())
			}
			display.close()
			if err == nil && page != "" {
				err = writePage(page, p)
			}
			switch {
			case err != nil:
				return err
			case asJSON:
				return printJSON(p)
			}
			_, err = fmt.Printf("%s\n\n%s", p.Title(), p)
			return err
		},
	}
	flags := command.Flags()
	addRunFlags(ofRun, &run)
	flags.AddFlagSet(ofRun)
	flags.Lookup("seq").Usage = "tokens in a sequence (default: 128, or with --data as in train)"
	flags.BoolVar(&asJSON, "json", false, "print one JSON object")
	flags.StringVar(&page, "html", "", "draw the plan in this file, as a page that needs nothing else")
	addSetupFlags(flags, &run.Setup, &ranks)
	flags.Lookup("ranks").Usage = "ranks to plan for; none is started"
	flags.Lookup("memory").Usage = "budget for each rank's tensors, such as 900MiB (default: that of --hardware, or else none)"
	flags.Lookup("hardware").Usage = "the cluster's cards, which imply the device and its memory: h100, h200, h100-500w or a `file` from sherd measure"
	flags.Lookup("ranks-per-host").Usage = "ranks that share a host's fast links (default: 8, or the file's)"
	return command
}

// checkNeedsNoData refuses the flags of a run that would have no effect on a plan of full rows.
func checkNeedsNoData(ofRun *pflag.FlagSet) (err error) {
	ofRun.VisitAll(func(flag *pflag.Flag) {
		shapesAdapters := strings.Contains(flag.Name, "lora") && (ofRun.Changed("lora") || ofRun.Changed("adapter"))
		_, isOfMethod := flag.Value.(methodSetting)
		if flag.Changed && !shapesAdapters && !isOfMethod && !slices.Contains([]string{"model", "adapter", "objective", "optimizer", "batch", "micro-batch", "seq"}, flag.Name) {
			err = cmp.Or(err, fmt.Errorf("--%s needs --data", flag.Name))
		}
	})
	return err
}

func writePage(path string, p *train.Planned) error {
	var page bytes.Buffer
	if err := p.WriteHTML(&page, p.Title()); err != nil {
		return err
	}
	return os.WriteFile(path, page.Bytes(), 0o666)
}

// suitHeapToGraphs is for a process that holds no tensors. The collector runs seldom, unless the host's memory is short.
func suitHeapToGraphs() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(200)
	}
	if free, err := freemem.Available(); err == nil {
		debug.SetMemoryLimit(min(debug.SetMemoryLimit(-1), free/4*3))
	}
}
