package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"
)

// stopOnSignal returns a context that SIGINT, SIGTERM and SIGHUP end, and a function for the exit status that then fits.
// A second Ctrl-C ends the process at once.
func stopOnSignal() (context.Context, func() exitStatus) {
	ctx, cancel := context.WithCancel(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	var status atomic.Int32
	status.Store(int32(signalStatus(syscall.SIGTERM))) // if only another rank got one
	go func() {
		first, at := (<-signals).(syscall.Signal), time.Now()
		status.Store(int32(signalStatus(first)))
		cancel()
		if first == syscall.SIGINT && leads() {
			fmt.Fprintln(os.Stderr, "\nsaving and stopping; press Ctrl-C again to quit without saving")
		}
		for next := range signals {
			// A launcher may pass on the signal that a terminal has already sent.
			if next == syscall.SIGINT && time.Since(at) > time.Second {
				os.Exit(signalStatus(syscall.SIGINT))
			}
		}
	}()
	return ctx, func() exitStatus { return exitStatus(status.Load()) }
}

// signalStatus is the exit status by which shells report a signal.
func signalStatus(s syscall.Signal) int { return 128 + int(s) }
