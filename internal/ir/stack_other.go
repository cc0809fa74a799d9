//go:build !amd64

package ir

import "runtime"

func returnAddresses(into *stack) { runtime.Callers(2, into[:]) }
