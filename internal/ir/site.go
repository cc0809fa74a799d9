package ir

import (
	"fmt"
	"runtime"
	"slices"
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
	stack  [40]uintptr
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
		if frame.File != "" && !isLibrary(&frame) {
			return fmt.Sprintf("%s:%d", frame.File, frame.Line)
		}
		if !more {
			return ""
		}
	}
}

// moduleRoot is the folder of the module's source, as stack frames spell it.
var moduleRoot = func() string {
	_, file, _, _ := runtime.Caller(0)
	return strings.TrimSuffix(file, "internal/ir/site.go")
}()

// isLibrary goes by the file, since an inlined closure is named after its caller.
func isLibrary(frame *runtime.Frame) bool {
	file, ours := strings.CutPrefix(frame.File, moduleRoot)
	if !ours {
		// Printing a tensor reaches the library through the standard one.
		pkg, _, _ := strings.Cut(frame.Function, ".")
		return slices.Contains([]string{"runtime", "slices", "sync", "fmt", "log", "log/slog"}, pkg)
	}
	folder, _, nested := strings.Cut(file, "/")
	return !strings.HasSuffix(file, "_test.go") && (!nested || slices.Contains([]string{"internal", "nn", "optim", "dist"}, folder))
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
