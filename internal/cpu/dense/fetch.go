package dense

import (
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/x86"
)

// fetch is memory that a tile routine brings into the second-level cache while it multiplies, for a later routine to
// read. Its lines are spread evenly over the call, since a burst would hold up the routine's own loads.
type fetch struct {
	base    uintptr
	offsets uintptr // a lineList's
	lines   int
}

const (
	// fetchLines is the most lines that one round of any tile's loop fetches.
	fetchLines = 8
	// fetchShift is the number of fraction bits in a position in the list.
	fetchShift = 16
)

// lineList holds the offset of each cache line in some rows of memory.
type lineList struct {
	offsets []int32
	perRow  int
}

func newLineList(rows, bytes, stride int) lineList {
	l := lineList{perRow: ceilDiv(bytes, lineBytes)}
	if bytes%lineBytes != 0 || stride%lineBytes != 0 {
		l.perRow++ // a row may start within a line
	}
	l.offsets = make([]int32, rows*l.perRow+fetchLines)
	for row := range rows {
		for line := range l.perRow {
			l.offsets[row*l.perRow+line] = int32(row*stride + min(line*lineBytes, bytes-1))
		}
	}
	return l
}

// from fetches the list's first rows.
func (l *lineList) from(base uintptr, rows int) fetch {
	if l.offsets == nil || rows <= 0 {
		return fetch{}
	}
	return fetch{base, uintptr(unsafe.Pointer(&l.offsets[0])), min(rows*l.perRow, len(l.offsets)-fetchLines)}
}

var noLines [fetchLines]int32

func (s *tileSpec) linesPerRound() int {
	if s.unit != nil {
		return fetchLines
	}
	return 2
}

// pace sets a frame to fetch over this many rounds, as much as they can.
func (f *frame) pace(rounds, linesPerRound int) {
	if f.fetch.lines == 0 || rounds == 0 {
		f.fetch, f.fetchRate = fetch{base: f.b, offsets: uintptr(unsafe.Pointer(&noLines))}, 0
		return
	}
	f.fetchRate = min(f.fetch.lines<<fetchShift/rounds, linesPerRound<<fetchShift)
}

func startFetching(v x86.Vector) {
	v.Emit(x86.MOV, regFetchBase, frameFetchBase)
	v.Emit(x86.MOV, regFetchList, frameFetchOffsets)
	v.Emit(x86.XOR, regFetchAt.D(), regFetchAt.D())
}

// fetchSome emits one round's share of the fetching.
func fetchSome(v x86.Vector, lines int) {
	v.Emit(x86.MOV, regIndex, regFetchAt)
	v.Emit(x86.SHR, regIndex, x86.Imm(fetchShift))
	v.Emit(x86.ADD, regFetchAt, frameFetchRate)
	for i := range lines {
		v.Emit(x86.MOVSXD, regOffset, x86.At(regFetchList, 4*i).Indexed(regIndex, 4))
		v.Emit(x86.PREFETCHT1, x86.At(regFetchBase, 0).Indexed(regOffset, 1))
	}
}
