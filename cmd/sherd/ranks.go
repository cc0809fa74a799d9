package main

import (
	"context"
	"errors"
	"os"
	"syscall"

	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/launch"
)

// onRanks does the work in this process if it is a rank, or the only one. Otherwise it starts the same command on
// each rank.
func onRanks(ranks, maxRestarts int, work func() error) error {
	if _, _, _, _, joined := comm.Detect(); joined || ranks == 1 && maxRestarts == 0 {
		return work()
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	err = launch.Run(context.Background(), launch.Options{
		Ranks: ranks, MaxRestarts: maxRestarts, Command: append([]string{self}, os.Args[1:]...),
	})
	var exit *launch.ExitError
	if errors.As(err, &exit) && exit.Signal == 0 {
		switch exit.Code {
		case 1, signalStatus(syscall.SIGINT), signalStatus(syscall.SIGTERM): // a rank has said why
			return exitStatus(exit.Code)
		}
	}
	return err
}

// signalStatus is the exit status by which shells report a signal.
func signalStatus(s syscall.Signal) int { return 128 + int(s) }

// leads reports whether this process prints the results.
func leads() bool {
	rank, _, _, _, _ := comm.Detect()
	return rank == 0
}
