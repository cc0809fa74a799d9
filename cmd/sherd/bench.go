package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/train"
)

func newBench() *cobra.Command {
	var (
		opts   train.BenchOptions
		ranks  int
		asJSON bool
	)
	names := strings.Join(models.PresetNames(), ", ")
	command := &cobra.Command{
		Use:   "bench WORKLOAD",
		Short: "Time a training step on random tokens",
		Long: "Time the trainer's step on random tokens: forward, cross-entropy, backward, clipping and AdamW.\n" +
			"Three steps warm up, and the median of the rest is reported. The workloads are " + names + ".",
		Example:   "  sherd bench small --json",
		ValidArgs: models.PresetNames(),
		PreRunE: func(command *cobra.Command, args []string) error {
			if len(args) != 1 {
				return fmt.Errorf("name one workload: %s", names)
			}
			opts.Workload = args[0]
			return checkOptions(command, opts, ranks)
		},
		RunE: func(*cobra.Command, []string) error {
			return onRanks(ranks, 0, func() error {
				opts.Monitor = newDisplay().monitor()
				b, err := train.Bench(opts)
				switch {
				case err != nil || !leads():
					return err
				case asJSON:
					return printJSON(b)
				}
				_, err = fmt.Printf("%s: %d parameters, %d sequences of %d tokens\n%.3f ms a step, %d tokens/s; first step %.3f s; peak %d MiB; loss %s\n",
					b.Workload, b.Params, b.Batch, b.Seq, b.StepMillis, b.TokensPerSecond, b.FirstStepSeconds, b.PeakMiB, formatLoss(b.Loss))
				return err
			})
		},
	}
	flags := command.Flags()
	flags.IntVar(&opts.Steps, "steps", 10, "steps to time")
	flags.IntVar(&opts.Batch, "batch", 0, "sequences in an update, over all ranks (default: the workload's for each rank)")
	flags.IntVar(&opts.Seq, "seq", 0, "tokens in a sequence (default: the workload's)")
	addMicroBatchFlag(flags, &opts.MicroBatch)
	flags.BoolVar(&asJSON, "json", false, "print one JSON object")
	addSetupFlags(flags, &opts.Setup, &ranks)
	return command
}
