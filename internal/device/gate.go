package device

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/host/pages"
	"github.com/sherd-ml/sherd/internal/plan"
)

// ErrClosed is the error of a call that comes after its session's Close.
var ErrClosed = errors.New("the session is closed")

// Gate lets a session close while other goroutines use its device: a call that has begun ends before its memory and code
// are freed, and a later one fails. So a device's own Close may assume that no other call is under way.
// No user's code runs within the gate, so any may close the session.
type Gate struct {
	Device
	open   sync.RWMutex // locked for good by Shut
	isShut atomic.Bool

	backlog backlog
	left    leftRun
}

// Use calls a function that needs the device or its memory, unless the gate is shut.
func (d *Gate) Use(call func() error) error {
	d.CatchUp()
	if failure := d.left.failure.Load(); failure != nil {
		return *failure
	}
	return d.enter(call)
}

// enter is Use for a call that does not touch tensors, and so need not wait for the backlog.
func (d *Gate) enter(call func() error) error {
	if !d.open.TryRLock() {
		return ErrClosed
	}
	defer d.open.RUnlock()
	return call()
}

// Shut waits for the calls that have begun, and for the work that they leave on the device. The one caller that is first
// then frees the memory and closes the device.
func (d *Gate) Shut() (first bool, err error) {
	if d.isShut.Swap(true) {
		return false, nil
	}
	d.open.Lock()
	return true, d.Device.Sync()
}

// IsShut reports whether Shut has been called.
func (d *Gate) IsShut() bool { return d.isShut.Load() }

// IsGPU reports whether the device's memory is out of the host's reach.
func (d *Gate) IsGPU() bool {
	_, ok := d.Device.(GPU)
	return ok
}

// Run is Program.Run within the gate.
func (d *Gate) Run(p Program, run *Run, from, to int) error {
	return d.Use(func() error { return p.Run(run, from, to) })
}

// Start is Background.Start within the gate.
func (d *Gate) Start(p Background, run *Run, from, to int) (started bool) {
	_ = d.Use(func() error { started = p.Start(run, from, to); return nil }) // the run itself says that the session is closed
	return started
}

// Extend is Background.Extend within the gate.
func (d *Gate) Extend(p Background, run *Run, to int) (extended bool) {
	_ = d.Use(func() error { extended = p.Extend(run, to); return nil }) // as in Start
	return extended
}

// Unload is Program.Close within the gate.
func (d *Gate) Unload(p Program) {
	_ = d.enter(func() error { p.Close(); return nil }) // a closed device has freed its programs
}

// Load implements Device.
func (d *Gate) Load(p *plan.Plan) (program Program, err error) {
	err = d.enter(func() error { program, err = d.Device.Load(p); return err })
	return program, err
}

// Alloc implements Device.
func (d *Gate) Alloc(bytes int64) (p Ptr, err error) {
	err = d.enter(func() error { p, err = d.Device.Alloc(bytes); return err })
	return p, err
}

// Available implements Device. Memory that the backlog has yet to write still looks free, so it waits unless that is little.
func (d *Gate) Available() (bytes int64, err error) {
	const share, most = 64, 256 << 20 // well within what a budget leaves aside
	unwritten := d.backlog.unfinished.Load() * pages.Huge
	ask := func() error { bytes, err = d.Device.Available(); return err }
	err = d.enter(ask)
	if err == nil && unwritten > min(bytes/share, most) {
		err = d.Use(ask)
	}
	return bytes, err
}

// Write implements Device.
func (d *Gate) Write(dst Ptr, src []byte) error {
	return d.Use(func() error { return d.Device.Write(dst, src) })
}

// WriteFrom implements Fetcher, for any device.
func (d *Gate) WriteFrom(dst Ptr, buffer []byte, from, to int) error {
	fetcher, ok := d.Device.(Fetcher)
	if !ok {
		return d.Write(dst, buffer[from:to])
	}
	return d.Use(func() error { return fetcher.WriteFrom(dst, buffer, from, to) })
}

// Read implements Device.
func (d *Gate) Read(dst []byte, src Ptr, after Mark) error {
	return d.Use(func() error { return d.Device.Read(dst, src, after) })
}

// Copy implements Device.
func (d *Gate) Copy(dst, src Ptr, bytes int64) error {
	return d.Use(func() error { return d.Device.Copy(dst, src, bytes) })
}

// Mark implements Device.
func (d *Gate) Mark() (mark Mark) {
	_ = d.enter(func() error { mark = d.Device.Mark(); return nil }) // nothing can be read after it
	return mark
}

// Sync implements Device.
func (d *Gate) Sync() error { return d.Use(d.Device.Sync) }
