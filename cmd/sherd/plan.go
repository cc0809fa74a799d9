package main

import (
	"bytes"
	"cmp"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/sherd-ml/sherd/train"
)

func newPlan() *cobra.Command {
	var (
		opts   train.PlanOptions
		page   string
		asJSON bool
	)
	command := &cobra.Command{
		Use:   "plan",
		Short: "Tell a training step's memory, kernels and communication, without running it",
		Long: "Compile the trainer's step for any device and number of ranks, with no GPU and no weights, and report on one rank:\n" +
			"its peak of tensor memory by part, its kernels, its collectives and the bytes that it sends.",
		Example: "  sherd plan --model gpt2 --device cuda --batch 16 --seq 1024\n" +
			"  sherd plan --model config.json --device cuda --ranks 64 --batch 128 --seq 4096 --memory 75GiB --html plan.html",
		Args: cobra.NoArgs,
		PreRunE: func(command *cobra.Command, _ []string) error {
			return cmp.Or(checkPositive(command, "ranks", "replicas", "threads", "micro-batch", "lora"), opts.Validate())
		},
		RunE: func(command *cobra.Command, _ []string) error {
			opts.Monitor = newDisplay().monitor()
			p, err := train.Plan(command.Context(), opts)
			if err == nil && page != "" {
				err = writePage(page, p)
			}
			switch {
			case err != nil:
				return err
			case asJSON:
				return printJSON(p)
			}
			_, err = fmt.Printf("%s\n\n%s", p.Title(), p.Plan)
			return err
		},
	}
	flags := command.Flags()
	flags.StringVar(&opts.Model, "model", "small", "a preset, a config.json, a Hugging Face folder or a hub id")
	flags.IntVar(&opts.Batch, "batch", 8, "sequences in an update, over all ranks")
	flags.IntVar(&opts.Seq, "seq", 128, "tokens in a sequence")
	addMicroBatchFlag(flags, &opts.MicroBatch)
	flags.IntVar(&opts.LoRA.Rank, "lora", 0, "freeze the model, and train adapters of this rank")
	flags.BoolVar(&asJSON, "json", false, "print one JSON object")
	flags.StringVar(&page, "html", "", "draw the plan in this file, as a page that needs nothing else")
	addSetupFlags(flags, &opts.Setup, &opts.Ranks)
	flags.Lookup("ranks").Usage = "ranks to plan for; none is started"
	flags.Lookup("memory").Usage = "budget for each rank's tensors, such as 900MiB (default: none)"
	return command
}

func writePage(path string, p *train.Planned) error {
	var page bytes.Buffer
	if err := p.WriteHTML(&page, p.Title()); err != nil {
		return err
	}
	return os.WriteFile(path, page.Bytes(), 0o666)
}
