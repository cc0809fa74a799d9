package sherd

import "github.com/sherd-ml/sherd/internal/engine"

// StressMemory has the compiler make every trade for memory, and compute every nth saved tensor again.
func StressMemory(n int) CompileOption {
	return CompileOption{func(o *engine.CompileOptions) { o.Passes.Stress = n }}
}
