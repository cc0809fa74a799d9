// Command sherd trains, evaluates and runs language models, on one rank or many.
package main

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/format/plain"
	"github.com/sherd-ml/sherd/internal/host/pages"
	"github.com/sherd-ml/sherd/train"
)

func main() {
	pages.GrowHeap(32 << 20)
	command, err := newRoot().ExecuteC()
	comm.Exit(report(command, err))
}

func newRoot() *cobra.Command {
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:           "sherd",
		Short:         "Train language models with one compiled, sharded step, on CPUs and GPUs",
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(
		newTrain(), newEval(), newGenerate(), newExport(), newInspect(), newTokenize(), newBench(), newPlan(), newMeasure(),
		newRun(), newDoctor(),
	)
	for _, command := range root.Commands() {
		command.Flags().SortFlags = false
		command.SetFlagErrorFunc(adviseOnFlag)
		markFailures(command)
		if slices.Contains(configurable, command.Name()) {
			addConfigFlag(command)
		}
	}
	return root
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// failure is an error from a command's RunE. Any other, from parsing or from PreRunE, is a usage error.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

// exitStatus ends the process with nothing more to say.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func markFailures(command *cobra.Command) {
	run := command.RunE
	command.RunE = func(command *cobra.Command, args []string) error {
		if err := run(command, args); err != nil {
			return failure{err}
		}
		return nil
	}
}

// report prints an error, and returns the exit status.
func report(command *cobra.Command, err error) int {
	var status exitStatus
	switch {
	case err == nil:
		return 0
	case errors.As(err, &status):
		return int(status)
	case errors.Is(err, train.ErrOtherRank):
		return statusOf(err)
	case errors.As(err, new(failure)):
		fmt.Fprintln(os.Stderr, "sherd:", plain.Block(err.Error()))
		return statusOf(err)
	}
	fmt.Fprintf(os.Stderr, "sherd: %s\nSee '%s --help'.\n", plain.Block(strings.TrimSpace(err.Error())), command.CommandPath())
	return 2
}
