package nv

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/host/nvlib"
)

// Driver is the CUDA driver.
type Driver struct {
	library
	hasPinned atomic.Bool // an address that stands for the card's may be one from Pin
}

// Handles of the driver.
type (
	Context  uintptr
	Stream   uintptr
	Event    uintptr
	Module   uintptr
	Function uintptr
)

// Statuses of the driver.
const (
	statusOutOfMemory = 2
	statusNotReady    = 600
)

// IsOutOfMemory reports whether a call of the driver failed for want of memory.
func IsOutOfMemory(err error) bool {
	var e *Error
	return errors.As(err, &e) && e.Status == statusOutOfMemory
}

// OpenDriver loads and starts the driver. It needs no context.
func OpenDriver() (*Driver, error) {
	lib, err := nvlib.Open(nvlib.Driver)
	if err != nil {
		return nil, err
	}
	d := &Driver{library: library{Library: lib}}
	d.explain = func(status int32) string {
		var meaning uintptr
		d.release("cuGetErrorString", status, &meaning)
		return nvlib.GoString(meaning)
	}
	return d, d.call("cuInit", 0)
}

// Version is the newest CUDA that the driver supports.
func (d *Driver) Version() string {
	return fmt.Sprintf("CUDA %d.%d", d.version()/1000, d.version()%1000/10)
}

func (d *Driver) version() (version int32) {
	d.release("cuDriverGetVersion", &version)
	return version
}

// Card is one GPU.
type Card struct {
	Name, UUID string
	Arch       int // the compute capability, such as 90
	Processors int
	Bytes      int64
	Integrated bool // it has no memory of its own, and uses the host's
	handle     int32
}

// Cards lists the visible GPUs. It needs no context.
func (d *Driver) Cards() ([]Card, error) {
	const attributeProcessors, attributeIntegrated, attributeMajor, attributeMinor = 16, 18, 75, 76
	var count, processors, integrated, major, minor int32
	c := calls{library: &d.library}
	c.do("cuDeviceGetCount", &count)
	cards := make([]Card, count)
	for i := range cards {
		card, name, uuid := &cards[i], make([]byte, 256), make([]byte, 16)
		c.do("cuDeviceGet", &card.handle, i)
		c.do("cuDeviceGetName", name, len(name), card.handle)
		c.do("cuDeviceGetUuid_v2", uuid, card.handle)
		c.do("cuDeviceTotalMem_v2", &card.Bytes, card.handle)
		c.do("cuDeviceGetAttribute", &major, attributeMajor, card.handle)
		c.do("cuDeviceGetAttribute", &minor, attributeMinor, card.handle)
		c.do("cuDeviceGetAttribute", &integrated, attributeIntegrated, card.handle)
		c.do("cuDeviceGetAttribute", &processors, attributeProcessors, card.handle)
		card.Integrated, card.Processors = integrated != 0, int(processors)
		card.Name, card.UUID, card.Arch = goString(name), fmt.Sprintf("%x", uuid), int(10*major+minor)
	}
	return cards, c.err
}

// Retain returns the card's primary context, which the other libraries use too.
func (d *Driver) Retain(card Card) (context Context, err error) {
	err = d.call("cuDevicePrimaryCtxRetain", &context, card.handle)
	return context, err
}

// MakeCurrent gives the calling thread a context.
func (d *Driver) MakeCurrent(c Context) error { return d.call("cuCtxSetCurrent", c) }

// Alloc returns device memory, aligned to 256 bytes.
func (d *Driver) Alloc(bytes int64) (p uintptr, err error) {
	err = d.call("cuMemAlloc_v2", &p, bytes)
	return p, err
}

// Free returns device memory.
func (d *Driver) Free(p uintptr) { d.release("cuMemFree_v2", p) }

// Available is the card's free memory.
func (d *Driver) Available() (free int64, err error) {
	err = d.call("cuMemGetInfo_v2", &free, new(int64))
	return free, err
}

// AllocPinned returns host memory that the card can copy to and from by itself.
func (d *Driver) AllocPinned(bytes int) ([]byte, error) {
	var p uintptr
	if err := d.call("cuMemHostAlloc", &p, bytes, 0); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), bytes), nil
}

// FreePinned returns what AllocPinned gave.
func (d *Driver) FreePinned(pinned []byte) { d.release("cuMemFreeHost", pinned) }

// Register pins memory where it lies. The caller keeps it alive until Unregister.
func (d *Driver) Register(memory []byte) error {
	return d.call("cuMemHostRegister_v2", memory, len(memory), 0)
}

// Unregister undoes Register.
func (d *Driver) Unregister(memory []byte) { d.release("cuMemHostUnregister", memory) }

// Pin returns pinned host memory, aligned to a page, whose address serves wherever one from Alloc does.
func (d *Driver) Pin(bytes int64) (p uintptr, err error) {
	const deviceMap = 2
	d.hasPinned.Store(true)
	err = d.call("cuMemHostAlloc", &p, bytes, deviceMap)
	return p, err
}

// Unpin returns what Pin gave.
func (d *Driver) Unpin(p uintptr) { d.release("cuMemFreeHost", p) }

// copier names the call for a copy in one direction or, once any address may be the host's, that which tells from the addresses.
func (d *Driver) copier(directed string) string {
	if d.hasPinned.Load() {
		return "cuMemcpyAsync"
	}
	return directed
}

// Upload enqueues a copy from pinned memory.
func (d *Driver) Upload(dst uintptr, pinned []byte, s Stream) error {
	return d.call(d.copier("cuMemcpyHtoDAsync_v2"), dst, pinned, len(pinned), s)
}

// Download enqueues a copy to pinned memory.
func (d *Driver) Download(pinned []byte, src uintptr, s Stream) error {
	return d.call(d.copier("cuMemcpyDtoHAsync_v2"), pinned, src, len(pinned), s)
}

// Copy enqueues a copy within the card.
func (d *Driver) Copy(dst, src uintptr, bytes int64, s Stream) error {
	return d.call(d.copier("cuMemcpyDtoDAsync_v2"), dst, src, bytes, s)
}

// NewStream makes a stream that never waits for the default one. An urgent stream's blocks start ahead of others.
func (d *Driver) NewStream(urgent bool) (s Stream, err error) {
	const nonBlocking = 1
	priority := 0
	if urgent {
		priority = -1
	}
	err = d.call("cuStreamCreateWithPriority", &s, nonBlocking, priority)
	return s, err
}

// DestroyStream frees a stream.
func (d *Driver) DestroyStream(s Stream) { d.release("cuStreamDestroy_v2", s) }

// SyncStream waits for a stream's work.
func (d *Driver) SyncStream(s Stream) error { return d.call("cuStreamSynchronize", s) }

// Busy reports whether SyncStream would wait.
func (d *Driver) Busy(s Stream) bool {
	status, _ := d.invoke("cuStreamQuery", s)
	return int32(status) == statusNotReady
}

// NewEvent makes an event. A timed one is slower, and works with Elapsed.
func (d *Driver) NewEvent(timed bool) (e Event, err error) {
	flags := 2 // CU_EVENT_DISABLE_TIMING
	if timed {
		flags = 0
	}
	err = d.call("cuEventCreate", &e, flags)
	return e, err
}

// DestroyEvent frees an event.
func (d *Driver) DestroyEvent(e Event) { d.release("cuEventDestroy_v2", e) }

// Record makes an event stand for a stream's work so far.
func (d *Driver) Record(e Event, s Stream) error { return d.call("cuEventRecord", e, s) }

// Await holds a stream's later work until what the event now stands for is done.
func (d *Driver) Await(s Stream, e Event) error { return d.call("cuStreamWaitEvent", s, e, 0) }

// SyncEvent waits for an event.
func (d *Driver) SyncEvent(e Event) error { return d.call("cuEventSynchronize", e) }

// Pending reports whether SyncEvent would wait.
func (d *Driver) Pending(e Event) bool {
	status, _ := d.invoke("cuEventQuery", e)
	return int32(status) == statusNotReady
}

// Elapsed waits for the event end, and returns its distance from start.
func (d *Driver) Elapsed(start, end Event) (time.Duration, error) {
	var millis float32
	c := calls{library: &d.library}
	c.do("cuEventSynchronize", end)
	c.do("cuEventElapsedTime", &millis, start, end)
	return time.Duration(float64(millis) * 1e6), c.err
}
