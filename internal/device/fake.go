package device

import (
	"errors"
	"math"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/plan"
)

// ErrFake is the error of reading from a fake device.
var ErrFake = errors.New("a fake tensor has a shape but no values")

// Fake returns a device that has no storage and does no work. Plans for it are those of the given target.
func Fake(target *plan.Target) Device { return &fake{target: target} }

type fake struct {
	target *plan.Target
	next   atomic.Uint64
}

func (f *fake) Describe() string     { return "fake " + f.target.Name }
func (f *fake) Target() *plan.Target { return f.target }

func (f *fake) Alloc(bytes int64) (Ptr, error) {
	return Ptr(f.next.Add(uint64(bytes)+plan.Alignment) - uint64(bytes)), nil
}

func (*fake) Free(Ptr, int64)                  {}
func (*fake) Available() (int64, error)        { return math.MaxInt64, nil }
func (*fake) Write(Ptr, []byte) error          { return nil }
func (*fake) Read([]byte, Ptr, Mark) error     { return ErrFake }
func (*fake) Copy(Ptr, Ptr, int64) error       { return nil }
func (*fake) Mark() Mark                       { return 0 }
func (*fake) Sync() error                      { return nil }
func (*fake) Load(*plan.Plan) (Program, error) { return fakeProgram{}, nil }
func (*fake) Close() error                     { return nil }

type fakeProgram struct{}

func (fakeProgram) Run(*Run, int, int) error { return nil }
func (fakeProgram) Close()                   {}
