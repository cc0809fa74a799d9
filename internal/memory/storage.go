package memory

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/fault"
)

// Storage is the memory of a tensor and its views, which count their references. The collector frees it if they never
// release it.
type Storage struct {
	Block             // on the device, unless the data is Host
	Mark  device.Mark // the work that wrote it last
	// Small data lies on the Go heap, needs no freeing, and is sent along with each run that reads it.
	// Pool.HostBytes reads it.
	Host []byte

	pending  *Results // if not nil, Host is filled once these are fetched
	refs     atomic.Int32
	role     atomic.Uint32
	writes   atomic.Uint32
	cleanup  runtime.Cleanup
	mobility mobility
	isLate   bool // its first value was left to the device's backlog
}

// LargestOnHost is the size in bytes up to which data from the user, and results for the user, lie on the Go heap.
const LargestOnHost = 1024

// New returns device memory with any contents, and one reference.
func (m *Pool) New(bytes int64) *Storage { return m.newAt(bytes, fixed) }

// Upload returns a copy of data, with one reference.
func (m *Pool) Upload(data []byte) *Storage {
	if len(data) <= LargestOnHost {
		return &Storage{Host: append([]byte{}, data...)}
	}
	st := m.New(int64(len(data)))
	fault.Check("copy to the device", m.device.Write(st.Ptr, data))
	st.Mark = m.device.Mark()
	return st
}

// Clone returns a copy of device memory, with one reference.
func (m *Pool) Clone(from *Storage) *Storage {
	st := m.newAt(from.Bytes, from.mobility)
	fault.Check("copy", m.device.Copy(st.Ptr, from.Ptr, from.Bytes))
	st.Mark = m.device.Mark()
	runtime.KeepAlive(from)
	return st
}

func (m *Pool) freeWhenUnreachable(st *Storage) {
	// The cleanup must not reach the pool, through which the storage may be reachable.
	allocator := m.allocatorOf(st)
	count := &allocator.Tallies[st.role.Load()]
	st.cleanup = runtime.AddCleanup(st, func(b Block) {
		count.Add(-device.BlockBytes(b.Bytes))
		allocator.Free(b.Ptr, b.Bytes)
	}, st.Block)
}

// Wrote ends a write, with the mark of its work.
func (st *Storage) Wrote(mark device.Mark) {
	st.Mark = mark
	st.writes.Add(1)
}

// Writes counts the writes in place that have ended.
func (st *Storage) Writes() uint32 { return st.writes.Load() }

// Refs counts the references to device memory.
func (st *Storage) Refs() int32 { return st.refs.Load() }

// Retain adds a reference, and returns st.
func (st *Storage) Retain() *Storage {
	if st.Host == nil {
		st.refs.Add(1)
	}
	return st
}

// TryRetain is Retain for storage on the device that may be nil, or freed already. It then returns nil.
func (st *Storage) TryRetain() *Storage {
	for st != nil {
		refs := st.refs.Load()
		if refs == 0 {
			break
		}
		if st.refs.CompareAndSwap(refs, refs+1) {
			return st
		}
	}
	return nil
}

// Release drops a reference, and with the last frees the memory.
func (m *Pool) Release(st *Storage) {
	if st.Host == nil && st.refs.Add(-1) == 0 {
		if st.isLate {
			m.device.CatchUp() // or the next owner's first value might come before this one
		}
		st.cleanup.Stop()
		allocator := m.allocatorOf(st)
		allocator.Tallies[st.role.Load()].Add(-device.BlockBytes(st.Bytes))
		allocator.Free(st.Ptr, st.Bytes)
		runtime.KeepAlive(st)
	}
}

// Window is direct access to storage on the device, for several goroutines at once. Offsets must lie within it.
type Window struct {
	device  *device.Gate
	storage *Storage
}

// Window opens a storage.
func (m *Pool) Window(st *Storage) Window { return Window{m.device, st} }

// Direct calls f with the memory itself, which a Close does not free until f returns. The device must be synced first.
// On a GPU it calls nothing.
func (w Window) Direct(offset, bytes int64, f func(data []byte) error) (called bool, err error) {
	if w.device.IsGPU() {
		return false, nil
	}
	defer runtime.KeepAlive(w.storage)
	return true, w.device.Use(func() error { return f(unsafe.Slice((*byte)(unsafe.Pointer(w.at(offset))), bytes)) })
}

func (w Window) at(offset int64) device.Ptr { return w.storage.Ptr + device.Ptr(offset) }

// Read copies from the memory, once the work that wrote it is done.
func (w Window) Read(dst []byte, offset int64) error {
	defer runtime.KeepAlive(w.storage)
	return w.device.Read(dst, w.at(offset), w.storage.Mark)
}

// Write copies to the memory. Seal follows the last write.
func (w Window) Write(src []byte, offset int64) error { return w.device.Write(w.at(offset), src) }

var zeros [64 << 10]byte

// Seal ends a series of writes, and clears the memory from an offset on. It does so by doubling, so that little crosses
// to a GPU and no kernel is compiled.
func (w Window) Seal(zerosFrom int64) (err error) {
	p, bytes := w.at(zerosFrom), w.storage.Bytes-zerosFrom
	done := min(bytes, int64(len(zeros)))
	if done > 0 {
		err = w.device.Write(p, zeros[:done])
	}
	for ; err == nil && done < bytes; done *= 2 {
		err = w.device.Copy(p+device.Ptr(done), p, min(done, bytes-done))
	}
	w.storage.Wrote(w.device.Mark())
	return err
}
