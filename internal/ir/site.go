package ir

import (
	"fmt"
	"runtime"
	"strings"
)

// Phase is the part of a training step that an op belongs to.
type Phase uint8

// The phases.
const (
	Forward Phase = iota
	Gradient
	Recompute
	Update
)

func (p Phase) String() string { return [...]string{"forward", "backward", "recompute", "update"}[p] }

// Site is where an op came from. An op of the backward pass has the site of its forward op, in another phase.
type Site struct {
	Module string // the path of the module that was running, if any
	Phase  Phase
	stack  [24]uintptr
}

// Here is the caller's site. It walks the stack, so it is for misses and errors.
func Here(module string, phase Phase) *Site {
	site := &Site{Module: module, Phase: phase}
	runtime.Callers(2, site.stack[:])
	return site
}

// In is the same place in another phase.
func (s *Site) In(phase Phase) *Site {
	if s == nil || s.Phase == phase {
		return s
	}
	moved := *s
	moved.Phase = phase
	return &moved
}

// Line is "file:line" of the innermost caller outside the tensor library, or "" if there is none.
func (s *Site) Line() string {
	if s == nil {
		return ""
	}
	frames := runtime.CallersFrames(s.stack[:])
	for {
		frame, more := frames.Next()
		if frame.File != "" && (!isLibrary(frame.Function) || strings.HasSuffix(frame.File, "_test.go")) {
			return fmt.Sprintf("%s:%d", frame.File, frame.Line)
		}
		if !more {
			return ""
		}
	}
}

func isLibrary(function string) bool {
	rest, ours := strings.CutPrefix(function, "github.com/sherd-ml/sherd")
	if !ours {
		return strings.HasPrefix(function, "runtime.") || strings.HasPrefix(function, "slices.")
	}
	for _, prefix := range []string{".", "/internal/", "/nn.", "/optim.", "/dist."} {
		if strings.HasPrefix(rest, prefix) {
			return true
		}
	}
	return false
}

func (s *Site) String() string {
	if s == nil {
		return ""
	}
	text := s.Line()
	if s.Module != "" {
		text = s.Module + " at " + text
	}
	if s.Phase != Forward {
		text = s.Phase.String() + " of " + text
	}
	return text
}
