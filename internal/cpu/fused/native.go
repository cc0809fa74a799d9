package fused

import (
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/loop"
)

func canGenerate(*loop.Kernel) bool { return false }

func generate(k *loop.Kernel, _ x86.ISA, _ *x86.Arena) (backend, error) {
	return newInterpreter(k), nil
}
