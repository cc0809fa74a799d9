package engine

import (
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// gatedDevice lets a session close while other goroutines use it. A call that has begun ends before its memory and code
// are freed, and a later one fails. No user's code runs within the gate, so any may close the session.
type gatedDevice struct {
	device.Device
	open sync.RWMutex // locked for good by shut
}

func (d *gatedDevice) use(call func() error) error {
	if !d.open.TryRLock() {
		return errClosed
	}
	defer d.open.RUnlock()
	return call()
}

// shut waits for the calls that have begun, and for the work that they leave on the device.
func (d *gatedDevice) shut() error {
	d.open.Lock()
	return d.Device.Sync()
}

func (d *gatedDevice) isGPU() bool {
	_, ok := d.Device.(device.GPU)
	return ok
}

func (d *gatedDevice) run(p device.Program, run *device.Run, from, to int) error {
	return d.use(func() error { return p.Run(run, from, to) })
}

func (d *gatedDevice) start(p device.Background, run *device.Run) (started bool) {
	_ = d.use(func() error { started = p.Start(run); return nil }) // the run itself says that the session is closed
	return started
}

func (d *gatedDevice) Load(p *plan.Plan) (program device.Program, err error) {
	err = d.use(func() error { program, err = d.Device.Load(p); return err })
	return program, err
}

func (d *gatedDevice) Alloc(bytes int64) (p device.Ptr, err error) {
	err = d.use(func() error { p, err = d.Device.Alloc(bytes); return err })
	return p, err
}

func (d *gatedDevice) Available() (bytes int64, err error) {
	err = d.use(func() error { bytes, err = d.Device.Available(); return err })
	return bytes, err
}

func (d *gatedDevice) Write(dst device.Ptr, src []byte) error {
	return d.use(func() error { return d.Device.Write(dst, src) })
}

func (d *gatedDevice) Read(dst []byte, src device.Ptr, after device.Mark) error {
	return d.use(func() error { return d.Device.Read(dst, src, after) })
}

func (d *gatedDevice) Copy(dst, src device.Ptr, bytes int64) error {
	return d.use(func() error { return d.Device.Copy(dst, src, bytes) })
}

func (d *gatedDevice) Mark() (mark device.Mark) {
	_ = d.use(func() error { mark = d.Device.Mark(); return nil }) // nothing can be read after it
	return mark
}

func (d *gatedDevice) Sync() error { return d.use(d.Device.Sync) }
