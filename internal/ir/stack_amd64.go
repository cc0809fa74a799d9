package ir

// returnAddresses lists those of the calls that lead to it, as far as there is room. It follows frame pointers, which is some
// fifty times as quick as runtime.Callers. That was half of the time to record a new call.
//
//go:noescape
func returnAddresses(into *stack)
