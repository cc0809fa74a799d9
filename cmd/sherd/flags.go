package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sherd-ml/sherd/internal/comm/launch"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/train"
)

// addSetupFlags adds the flags that train, eval, bench and plan share.
func addSetupFlags(flags *pflag.FlagSet, setup *train.Setup, ranks *int) {
	flags.StringVar(&setup.Device, "device", "", "cpu or cuda (default: cuda if one works)")
	flags.StringVar(&setup.DType, "dtype", "", "compute type, float32 or bfloat16 (default: float32 on a CPU, bfloat16 on a GPU)")
	flags.StringVar(&setup.Quantize, "quantize", "", "nf4 or int8: keep the blocks' frozen matrices in 4 or 8 bits; to train, it needs --lora")
	flags.StringVar(&setup.WeightDType, "weight-dtype", "", "bfloat16: train matrices without a float32 copy, rounding at random (default: float32)")
	flags.BoolVar(&setup.FP8, "fp8", false, "train with the blocks' products in FP8, on Ada, Hopper or later")
	flags.BoolVar(&setup.FP8Invariant, "fp8-invariant", false, "--fp8 with scales that do not depend on the layout; the weights' gradients stay in --dtype")
	flags.IntVar(ranks, "ranks", 1, "processes to start on this host; under mpirun, srun or torchrun, that job is joined instead")
	flags.StringVar(&setup.Parallel, "parallel", "", "fsdp: shard everything; zero2: keep gathered weights until backward; ddp: replicate; auto: choose this, the micro-batch and each degree that is not given (default: fsdp; with --pp, zero2 if that fits)")
	flags.IntVar(&setup.Replicas, "replicas", 1, "copies of the model, each sharded over its part of the ranks")
	flags.IntVar(&setup.TensorRanks, "tp", 1, "ranks that split each layer's matrices")
	flags.IntVar(&setup.ContextRanks, "cp", 1, "ranks that split each sequence")
	flags.IntVar(&setup.PipelineRanks, "pp", 1, "ranks that split the layers")
	flags.IntVar(&setup.Interleave, "interleave", 0, "stages on each rank of --pp; more leave the ranks less idle, and take more memory (default: the quickest that fits, with three blocks or more in a stage)")
	flags.IntVar(&setup.ExpertRanks, "ep", 1, "ranks that split the experts")
	flags.StringVar(&setup.Hardware, "hardware", "", "for --parallel auto, the rates to choose by: h100, h200 or a `file` from sherd measure (default: by the device)")
	flags.IntVar(&setup.RanksPerHost, "ranks-per-host", 0, "for --parallel auto and --ep, the ranks that share a host's fast links (default: the job's)")
	flags.StringVar(&setup.Layout, "layout", "param", "param: shard each parameter by rows; flat: each block as one buffer")
	flags.StringVar(&setup.Backend, "backend", "fused", "fused, aot_eager or eager")
	flags.StringVar(&setup.Stance, "stance", "default", "default, force_eager, eager_then_compile, eager_on_recompile or fail_on_recompile")
	flags.IntVar(&setup.Threads, "threads", 0, "threads for each rank (default: cores / ranks)")
	flags.Var((*byteSize)(&setup.Memory), "memory", "budget for each rank's tensors, such as 900MiB (default: what is free)")
	flags.StringVar(&setup.Recompute, "recompute", "auto", "what the backward pass computes again; auto: what --memory needs; selective: also every other block, but for its attention; full: every block")
	flags.BoolVar(&setup.Offload, "offload", false, "keep weights, optimizer state and saved activations in the host's memory, as far as --memory needs")
	flags.BoolVar(&setup.Deterministic, "deterministic", false, "repeat bit for bit on a GPU, as a CPU always does")
}

func addModelFlags(flags *pflag.FlagSet, opts *train.ModelOptions) {
	flags.StringVar(&opts.Model, "model", opts.Model,
		"a Hugging Face folder or hub id; or, with fresh weights, a config.json or a preset: "+strings.Join(models.PresetNames(), ", "))
	flags.StringVar(&opts.Adapter, "adapter", "", "the `folder` or hub id of a peft adapter to add; without --model, to the model that it names")
	flags.StringVar(&opts.Tokenizer, "tokenizer", "", "a folder or hub id with another tokenizer (default: the model's; bytes for a preset)")
	flags.StringVar(&opts.Revision, "revision", "", "the branch, tag or commit of a model on the hub (default: main)")
	flags.StringVar(&opts.ChatTemplate, "chat-template", "", "chatml, a Jinja file, or another model, whose special tokens come with it (default: the tokenizer's)")
	flags.StringVar(&opts.ChatTemplateKwargs, "chat-template-kwargs", "", `a JSON object of variables for the chat template, such as {"enable_thinking": false}`)
	flags.StringArrayVar(&opts.SpecialTokens, "special-token", nil, "a `token` to add to the tokenizer and the embedding; may be repeated")
	flags.StringVar(&opts.EndToken, "eos-token", "", "the `token` that ends a text or a turn (default: the tokenizer's)")
}

func addDataFlags(flags *pflag.FlagSet, opts *train.DataOptions) {
	flags.StringArrayVar(&opts.Paths, "data", nil, "the `path` of a file or folder, a quoted glob or a hub id; may be repeated, and mixed as in a.jsonl,weight=3")
	flags.StringVar(&opts.Subset, "subset", "", "the subset of a data set (default: the one that its card marks)")
	flags.StringVar(&opts.Format, "format", "", "text, jsonl, json, csv, tsv, parquet or arrow (default: by each file's extension)")
	flags.StringVar(&opts.Encoding, "encoding", "", "character set of files with no byte-order mark, such as windows-1252 (default: UTF-8)")
	flags.StringVar(&opts.Split, "split", "", "train, validation, test, all, or another of a data set (default: train; for eval, validation or else test)")
	flags.StringArrayVar(&opts.Exclude, "exclude", nil, "the `path` of a file or folder, or a quoted glob, that is not data; may be repeated")
	flags.StringArrayVar(&opts.IgnoreColumns, "ignore-column", nil, "the `name` of a column, such as tools or weight, to pass over; may be repeated")
	c := &opts.Columns
	for _, column := range []struct {
		usual string
		name  *string
	}{
		{"text", &c.Text}, {"prompt", &c.Prompt}, {"completion", &c.Completion}, {"messages", &c.Messages},
		{"input_ids", &c.InputIDs}, {"labels", &c.Labels}, {"chosen", &c.Chosen}, {"rejected", &c.Rejected},
		{"instruction", &c.Instruction}, {"output", &c.Output},
	} {
		flags.StringVar(column.name, strings.ReplaceAll(column.usual, "_", "-")+"-column", "", fmt.Sprintf("the `name` to read in place of %q", column.usual))
	}
	flags.IntVar(&opts.Batch, "batch", opts.Batch, "sequences, examples or pairs in an update, over all ranks")
	addMicroBatchFlag(flags, &opts.MicroBatch)
	flags.IntVar(&opts.Seq, "seq", 0, "tokens in a sequence; longer examples lose their end (default: whole examples, and a length that suits the model for documents)")
}

// omittedFlags names those that the command line does not have.
func omittedFlags(flags *pflag.FlagSet) (names []string) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if !flag.Changed {
			names = append(names, flag.Name)
		}
	})
	return names
}

func addMicroBatchFlag(flags *pflag.FlagSet, microBatch *int) {
	flags.IntVar(microBatch, "micro-batch", 0, "sequences that a rank holds at once, or the tokens of that many of the longest examples (default: its share, or what fits in memory)")
}

// noArgs catches the files that a shell put after --data.
func noArgs(command *cobra.Command, args []string) error {
	switch {
	case len(args) == 0:
		return nil
	case command.Flags().Changed("data"):
		return fmt.Errorf("unexpected argument %q; repeat --data for each path, or put a glob in quotes", args[0])
	}
	return fmt.Errorf("unexpected argument %q", args[0])
}

// degreeFlags are those that --parallel auto chooses.
var degreeFlags = []string{"replicas", "tp", "cp", "pp", "interleave", "ep"}

// checkDegrees refuses a degree of zero. Under --parallel auto that leaves the choice open, so there it sets those that were not given to zero.
func checkDegrees(command *cobra.Command) (err error) {
	flags := command.Flags()
	if parallel, _ := flags.GetString("parallel"); parallel != "auto" {
		return checkPositive(command, degreeFlags...)
	}
	for _, name := range degreeFlags {
		if !flags.Changed(name) {
			err = cmp.Or(err, flags.Lookup(name).Value.Set("0"))
		}
	}
	return err
}

// checkOptions checks options that hold the shared flags, for the ranks that will run. They come by their pointer.
func checkOptions(command *cobra.Command, opts interface{ Validate(ranks int) error }, ranks int) error {
	if err := checkRanks(ranks); err != nil {
		return err
	}
	ranks = ranksInJob(command, ranks)
	zeros := cmp.Or(checkDegrees(command), checkPositive(command, "ranks-per-host", "threads", "steps", "epochs", "batch", "micro-batch", "seq", "eval-every", "max-tokens"))
	return cmp.Or(zeros, opts.Validate(ranks))
}

func checkRanks(ranks int) error {
	if ranks < 1 || ranks > launch.MaxRanks {
		return fmt.Errorf("--ranks is %d; it must be from 1 to %d", ranks, launch.MaxRanks)
	}
	return nil
}

// checkPositive refuses a zero that was typed, where the options would take it to mean the default.
func checkPositive(command *cobra.Command, names ...string) error {
	for _, name := range names {
		if value, _ := command.Flags().GetInt(name); value < 1 && command.Flags().Changed(name) {
			return fmt.Errorf("--%s is %d; it must be at least 1", name, value)
		}
	}
	return nil
}

// optionalNumber is a flag that stays nil unless it is given.
type optionalNumber[T int | float64] struct{ value **T }

func optional[T int | float64](value **T) pflag.Value { return optionalNumber[T]{value} }

func (o optionalNumber[T]) Set(text string) error {
	number, err := strconv.ParseFloat(text, 64)
	if err != nil || float64(T(number)) != number {
		return fmt.Errorf("want %s", numberKind(o.Type()))
	}
	*o.value = new(T(number))
	return nil
}

func (o optionalNumber[T]) String() string {
	if o.value == nil || *o.value == nil {
		return ""
	}
	return fmt.Sprint(**o.value)
}

func (optionalNumber[T]) Type() string { return fmt.Sprintf("%T", T(0)) }

// byteSize is a flag such as 900MiB or 1.5GB.
type byteSize int64

var byteUnits = map[string]float64{
	"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
	"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40,
}

func (b *byteSize) Set(text string) error {
	text = strings.ToLower(text)
	digits := strings.TrimRight(text, "kmgtib ")
	number, err := strconv.ParseFloat(digits, 64)
	bytes := number * byteUnits[strings.TrimSpace(text[len(digits):])]
	if err != nil || !(bytes >= 1 && bytes < math.MaxInt64) {
		return errors.New("want a positive size such as 900MiB or 6GB")
	}
	*b = byteSize(bytes)
	return nil
}

func (b *byteSize) String() string { return strconv.FormatInt(int64(*b), 10) }

func (*byteSize) Type() string { return "size" }

func printJSON(value any) error { return json.NewEncoder(os.Stdout).Encode(value) }
