package memory

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/host/pages"
	"github.com/sherd-ml/sherd/internal/ir"
)

// FillChunk is how many elements of a fill pass through the Go heap at once.
const FillChunk = 1 << 16

// Initialise gives new storage an extent's elements, and then zeros. On a CPU, it leaves zeros and pure fills to spare cores, which
// so take the faults on fresh pages too, while the step that needs them is recorded and compiled.
func (m *Pool) Initialise(st *Storage, from Source, dtype ir.DType, e Extent) (err error) {
	if from.Fill == nil || m.isFake {
		e.Count = 0
	}
	to := m.Window(st)
	switch {
	case !m.isFake && !m.device.IsGPU() && (e.Count == 0 || from.IsPure && dtype == ir.Float32):
		st.isLate = true
		for at := int64(0); at < st.Bytes; at += pages.Huge {
			m.device.Later(func() { to.fillPage(at, from.Fill, e) })
		}
		return nil
	case e.Count == 0:
	case from.Stored.DType == dtype:
		err = to.Load(dtype, e.Start, e.Count, from.Stored.Read)
	default:
		err = to.Fill(dtype, e.Start, e.Count, from.Fill, ir.AppendElement)
	}
	if err != nil {
		return err
	}
	return to.Seal(int64(e.Count * dtype.Size()))
}

// fillPage writes up to a huge page of a CPU's memory, from a byte on, with an extent's float32 and then zeros.
func (w Window) fillPage(at int64, fill Fill, e Extent) {
	data := unsafe.Slice((*byte)(unsafe.Pointer(w.at(at))), min(pages.Huge, w.storage.Bytes-at))
	populate(data)
	first := int(at / 4)
	count := min(max(e.Count-first, 0), len(data)/4)
	if count > 0 {
		_ = fill(viewAs[float32](data)[:count], e.Start+first) // it is pure
	}
	clear(data[4*count:])
	runtime.KeepAlive(w.storage)
}

// populate spares the faults on memory that is about to be written, where its pages are small.
func populate(data []byte) {
	pages.Populate(uintptr(unsafe.Pointer(unsafe.SliceData(data))), int64(len(data)))
}

// Fill writes count elements of a dtype, which fill gives from an offset on, in pieces and on several goroutines.
func (w Window) Fill(dtype ir.DType, offset, count int, fill func(dst []float32, offset int) error, encode func([]byte, ir.DType, float64) []byte) error {
	return inPieces(count, forAllCores(count, FillChunk), func() func(at, count int) error {
		floats := make([]float32, min(count, FillChunk))
		var converted []byte
		return func(at, count int) error {
			chunk := floats[:count]
			if err := fill(chunk, offset+at); err != nil {
				return err
			}
			data := unsafe.Slice((*byte)(unsafe.Pointer(&chunk[0])), 4*len(chunk))
			if dtype != ir.Float32 {
				converted = converted[:0]
				for _, x := range chunk {
					converted = encode(converted, dtype, float64(x))
				}
				data = converted
			}
			return w.Write(data, int64(at*dtype.Size()))
		}
	})
}

// loadBytes is a huge page, so that no two goroutines wait for one to be cleared.
const loadBytes = pages.Huge

var loadBuffers = sync.Pool{New: func() any { return new([loadBytes]byte) }}

// Load is Fill for elements that read gives as they are stored. On a CPU it reads straight into the memory.
func (w Window) Load(dtype ir.DType, offset, count int, read func(dst []byte, offset int) error) error {
	size := dtype.Size()
	load := func(at, count int) error {
		called, err := w.Direct(int64(at*size), int64(count*size), func(data []byte) error { populate(data); return read(data, offset+at) })
		if called {
			return err
		}
		buffer := loadBuffers.Get().(*[loadBytes]byte)
		defer loadBuffers.Put(buffer)
		if err := read(buffer[:count*size], offset+at); err != nil {
			return err
		}
		return w.Write(buffer[:count*size], int64(at*size))
	}
	piece := loadBytes / size
	if dtype == ir.Int32 { // codes, which are computed as they load
		piece = forAllCores(count, piece)
	}
	return inPieces(count, piece, func() func(at, count int) error { return load })
}

// forAllCores shortens a piece until each core has one, for elements that take work: a matrix's scales are few, but each reads a block.
func forAllCores(count, piece int) int {
	const least = 4096
	return min(piece, (count/runtime.GOMAXPROCS(0)/least+1)*least)
}

// inPieces shares out a range among goroutines, each with a function from newWorker, until one fails.
func inPieces(count, piece int, newWorker func() func(at, count int) error) error {
	var taken atomic.Int64
	var failure atomic.Pointer[error]
	var workers sync.WaitGroup
	next := func() int { return int(taken.Add(int64(piece))) - piece }
	for range min(runtime.GOMAXPROCS(0), (count+piece-1)/piece) {
		workers.Go(func() {
			do := newWorker()
			for at := next(); at < count && failure.Load() == nil; at = next() {
				var err error
				if failed := fault.Catch(func() { err = do(at, min(piece, count-at)) }); failed != nil {
					err = failed // no caller could recover it on this goroutine
				}
				if err != nil {
					failure.Store(&err)
				}
			}
		})
	}
	workers.Wait()
	if failure.Load() != nil {
		return *failure.Load()
	}
	return nil
}
