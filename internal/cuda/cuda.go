// Package cuda runs plans on an NVIDIA GPU.
package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Options configures a device.
type Options struct {
	Ordinal       int  // taken modulo the number of cards
	Deterministic bool // results repeat bit for bit
	// Notify, if not nil, hears once of each slower path that the device takes. It must not call the device.
	Notify func(string)
}

var errClosed = errors.New("the GPU device is closed")

type gpu struct {
	options Options
	driver  *nv.Driver
	card    nv.Card
	context nv.Context
	opened  time.Time

	closed atomic.Bool

	// issuing orders the work, and guards these fields and every program.
	issuing   sync.Mutex
	live      lanes
	capturing branches // apart from live, which other threads may be waiting for
	params    *nv.Params
	marks     marks
	uploads   uploads
	sources   sources
	allocated map[device.Ptr]bool
	programs  map[*program]bool
	users     userCounts

	downloads downloads
	groups    sync.Map // each device.Comm that a run has used

	// loading guards what programs share.
	loading  sync.Mutex
	cache    *diskCache
	kernels  kernelSet
	products productSet
	cuDNN    planSet
	scratch  uintptr // scratchBytes for the libraries and some kernels, which all run on one stream

	notifying sync.Mutex
	notified  map[string]bool
}

const scratchBytes = emit.ScratchBytes

// Open opens a GPU. Its error matches ErrMissing if the machine lacks a card, the driver, NVRTC or cuBLASLt.
func Open(options Options) (device.GPU, error) {
	if options.Ordinal < 0 {
		return nil, fmt.Errorf("there is no GPU number %d", options.Ordinal)
	}
	driver, cards, err := findCards()
	if err != nil {
		return nil, err
	}
	d := &gpu{
		options: options, driver: driver, card: cards[options.Ordinal%len(cards)], opened: time.Now(), params: nv.NewParams(),
		allocated: map[device.Ptr]bool{}, programs: map[*program]bool{}, notified: map[string]bool{},
	}
	if err := checkCard(d.card); err != nil {
		return nil, err
	}
	// The context and the libraries each take tenths of a second.
	var loaded sync.WaitGroup
	var compilerErr, cublasErr error
	loaded.Go(func() {
		d.kernels.compiler, compilerErr = nv.OpenNVRTC()
		d.products.library, cublasErr = nv.OpenCublasLt()
	})
	d.context, err = driver.Retain(d.card)
	loaded.Wait()
	if err = errors.Join(err, compilerErr, cublasErr); err != nil {
		return nil, err
	}
	d.cache = openDiskCache(d.notify)
	if err := d.Do(d.start); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *gpu) start() (err error) {
	if err = d.live.open(d.driver); err != nil {
		return err
	}
	if err = d.capturing.open(d.driver); err != nil {
		return err
	}
	if err = d.uploads.open(d.driver); err != nil {
		return err
	}
	if d.downloads.stream, err = d.driver.NewStream(false); err != nil {
		return err
	}
	d.scratch, err = d.alloc(scratchBytes)
	return err
}

func (d *gpu) arch() emit.Arch { return emit.Arch(d.card.Arch) }

func (d *gpu) Describe() string {
	text := fmt.Sprintf("%s (sm_%d, %s), NVRTC %s, cuBLASLt %s",
		d.card.Name, d.card.Arch, formatBytes(d.card.Bytes), d.kernels.compiler.Version(), d.products.library.Version())
	if d.options.Deterministic {
		text += ", deterministic"
	}
	return text
}

func (d *gpu) Target() *plan.Target { return TargetFor(d.options.Deterministic) }

func (d *gpu) Identity() string { return d.card.UUID }

// Do takes no lock, so that a transport can use it while a run is stuck in a collective.
func (d *gpu) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := d.driver.MakeCurrent(d.context); err != nil {
		return err
	}
	return f()
}

// use is Do for a device that must be open.
func (d *gpu) use(f func() error) error {
	if d.closed.Load() {
		return errClosed
	}
	return d.Do(f)
}

// locked is use with the lock on issuing.
func (d *gpu) locked(f func() error) error {
	return d.use(func() error {
		d.issuing.Lock()
		defer d.issuing.Unlock()
		return f()
	})
}

// issue is locked for an f that enqueues work.
func (d *gpu) issue(f func() error) error {
	return d.locked(func() error {
		if err := d.marks.beforeWork(d.driver, d.live.compute); err != nil {
			return err
		}
		return f()
	})
}

// notify passes on the first message of each topic.
func (d *gpu) notify(topic, message string) {
	d.notifying.Lock()
	defer d.notifying.Unlock()
	if d.options.Notify != nil && !d.notified[topic] {
		d.notified[topic] = true
		d.options.Notify(message)
	}
}

func (d *gpu) Sync() error { return d.unlessJobFailed(d.use(d.drain)) }

func (d *gpu) watch(group device.Comm) {
	if _, known := d.groups.Load(group); !known {
		d.groups.Store(group, nil)
	}
}

// unlessJobFailed is called after a wait. A failed job aborts its collectives, which then end with wrong results and
// no error from the card, and so do those on which ranks disagree.
func (d *gpu) unlessJobFailed(err error) error {
	for group := range d.groups.Range {
		if failure := group.(device.Comm).Confirm(); failure != nil {
			return failure
		}
	}
	return err
}

func (d *gpu) drain() error { return d.live.drain(d.driver) }

// Close leaves the primary context alive, because NVIDIA's libraries keep state in it.
func (d *gpu) Close() error {
	if d.closed.Swap(true) {
		return nil
	}
	return d.Do(func() error {
		err := d.drain()
		for p := range d.programs {
			p.dropGraphs()
		}
		d.cuDNN.close()
		d.products.close()
		d.kernels.close(d.driver)
		d.marks.close(d.driver)
		d.uploads.close(d.driver)
		d.sources.close(d.driver)
		d.downloads.close(d.driver)
		d.live.close(d.driver)
		d.capturing.close(d.driver)
		for p := range d.allocated {
			d.driver.Free(uintptr(p))
		}
		d.driver.Free(d.scratch)
		return err
	})
}
