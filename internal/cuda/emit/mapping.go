package emit

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// shape is how threads cover a kernel's points.
type shape uint8

const (
	flat     shape = iota // no reduction: threads are numbered across all rows
	tiled                 // column stores alone: a block takes a group of rows and some of the columns
	resident              // row reductions, with the row in registers
	streamed              // row reductions, with a loop over the row for each pass
)

// mapping places a kernel on the GPU. A row is cut into chunks of width columns. The lanes threads that share a row
// take depth chunks each at a time, lanes apart.
type mapping struct {
	shape               shape
	width, lanes, depth int
	slots               int // rows that a block works on at once
	tiles               int // blocks side by side, if tiled
	blocks, threads     int
	residentBlocks      int // how many must fit on a multiprocessor

	// If peeled, a row's chunks leave out a few columns at its edges, which are taken one by one. The chunks start
	// where an argument with the row strides phase is aligned.
	peeled bool
	phase  []int

	// across is a dimension of rows along which neighbouring threads lie, for a transposed argument; or -1.
	across int

	// down says that a flat thread's chunks lie one under another, and so share what all rows read.
	down bool

	// The first stashChunks chunks of the fetches in stash wait in shared memory between passes.
	stash       []int
	stashChunks int
}

const (
	blockThreads = 256
	acrossRows   = 16
	busyThreads  = 128 << 10 // about what a large GPU needs to be busy

	// What a thread may hold from pass to pass, alone and with its sums of columns.
	rowRegisters, groupRegisters = 64, 80
)

func (n *nest) mapping(arch Arch) mapping {
	m := mapping{slots: 1, tiles: 1, depth: 1, residentBlocks: 1, across: -1, phase: make([]int, len(n.Rows))}
	n.chooseWidth(&m)
	if hasStore(n.Kernel, loop.Scatter) {
		// A warp's sums must fall side by side, and only from sm_90 on can a thread add four at once.
		m.width, m.peeled, m.phase = min(m.width, 4), false, make([]int, len(n.Rows))
		if s := n.Stores[0]; arch < 90 || n.facts[s.Index].ByCol || n.Cols%4 != 0 || m.width < 4 || !m.isVector(n.Args[s.Arg], s.Step) {
			m.width = 1
		}
	}
	switch {
	case hasReduce(n.Kernel):
		if !n.mapResident(&m) {
			n.mapStreamed(&m, arch)
		}
		m.threads = m.lanes * m.slots
	case hasStore(n.Kernel, loop.Column):
		n.mapTiled(&m)
	default:
		n.mapFlat(&m)
	}
	m.blocks = m.blocksFor(n.Kernel)
	return m
}

// blocksFor is the grid of the mapped kernel, or of that kernel with fewer rows.
func (m *mapping) blocksFor(k *loop.Kernel) int {
	switch {
	case m.shape == flat:
		return ceilDiv(m.paddedRows(k)*m.lanes, m.threads)
	case hasStore(k, loop.Column):
		return k.NumGroups() * m.tiles
	}
	return ceilDiv(k.NumRows(), m.slots)
}

// paddedRows also counts the rows that fill the last run of threads across a transposed argument.
func (m *mapping) paddedRows(k *loop.Kernel) int {
	if m.down {
		return k.NumRows() / m.depth
	}
	if m.across < 0 {
		return k.NumRows()
	}
	return k.NumRows() / k.Rows[m.across] * ceilDiv(k.Rows[m.across], acrossRows) * acrossRows
}

// chooseWidth makes accesses 16 bytes wide for the type that moves the most bytes.
func (n *nest) chooseWidth(m *mapping) {
	var lead *loop.Arg
	narrow, wide := 0, 0
	for i, a := range n.Args {
		if a.Col != 1 || !a.Aligned {
			continue
		}
		if lead == nil || n.isBulk(a) && (!n.isBulk(*lead) || a.Written && !lead.Written) {
			lead = &n.Args[i]
		}
		if n.isBulk(a) && a.DType.Size() < 4 {
			narrow += a.DType.Size()
		} else if n.isBulk(a) {
			wide += a.DType.Size()
		}
	}
	m.width = 1
	if lead == nil {
		return
	}
	best := 4
	if narrow >= max(wide, 1) {
		best = 8
	}
	all := n.Cols | best
	for _, stride := range lead.Rows {
		all |= stride
	}
	m.width = all & -all
	if m.width < best && n.Cols >= 32*best && !hasStore(n.Kernel, loop.Column) {
		m.width, m.peeled, m.phase = best, true, lead.Rows
	}
}

// depthFor is how many chunks a thread must fetch at once to keep that many bytes in flight.
func (n *nest) depthFor(m *mapping, bytes int) int {
	return min(max(bytes/(m.width*max(n.earlyBytes(), 2)), 1), 8)
}

func (n *nest) mapFlat(m *mapping) {
	for _, a := range n.Args {
		for d, stride := range a.Rows {
			if abs(a.Col) >= acrossRows && abs(stride) == 1 && n.Rows[d] >= acrossRows {
				m.across = d
			}
		}
	}
	chunks, rows := n.Cols/m.width, m.paddedRows(n.Kernel)
	if m.across < 0 && rows*chunks >= 4*busyThreads {
		m.depth = max(min(n.depthFor(m, 32), chunks/32), 1)
	}
	if m.width == 1 && chunks < 32 && rows*chunks >= 16*busyThreads { // finding the row would be most of the work
		m.depth = ceilDiv(chunks, ceilDiv(chunks, 4))
	}
	m.lanes = ceilDiv(chunks, m.depth)
	if m.depth > 1 && m.lanes > 1024 {
		m.lanes = ceilDiv(m.lanes, 32) * 32
	}
	if depth := max(n.depthFor(m, 32), 2); rows*chunks >= 4*busyThreads && n.gainsGoingDown(m, depth) {
		m.down, m.depth, m.lanes = true, depth, chunks
	}
	m.shape, m.threads = flat, min(blockThreads, ceilDiv(rows*m.lanes, 32)*32)
}

// gainsGoingDown reports whether a flat kernel reads some vectors that all rows share, as a batch norm does, and can take so many
// rows at once. Those loads would otherwise outnumber the others.
func (n *nest) gainsGoingDown(m *mapping, depth int) bool {
	last := len(n.Rows) - 1
	if last < 0 || last == 0 && n.RowsVary || n.Rows[last]%depth != 0 || m.peeled || m.across >= 0 ||
		slices.ContainsFunc(n.Stores, func(s loop.Store) bool { return s.Kind != loop.Element || !m.isVector(n.Args[s.Arg], 0) }) ||
		slices.ContainsFunc(n.Args, func(a loop.Arg) bool { return abs(a.Rows[last]) > narrowLimit/2/depth }) || n.Cols > narrowLimit/2 {
		return false
	}
	shared := 0
	for i, in := range n.Instrs {
		switch {
		case !n.live[i]:
		case in.Kind == loop.Index || in.Kind == loop.Gather:
			return false
		case in.Kind != loop.Load:
		case m.isVector(n.Args[in.Arg], 0):
			if n.Args[in.Arg].Rows[last] == 0 {
				shared++
			}
		case n.Args[in.Arg].Col != 0 || n.Args[in.Arg].Rows[last] != 0:
			return false
		}
	}
	return shared > 1 && shared <= 8
}

func (n *nest) mapTiled(m *mapping) {
	chunks, groups, tallest := n.Cols/m.width, n.NumGroups(), ceilPower(min(n.Group, n.NumRows()))
	m.shape, m.lanes = tiled, min(max(32, blockThreads/tallest), ceilPower(chunks))
	if groups*chunks*8 >= 4*busyThreads {
		m.depth = max(min(n.depthFor(m, 16), chunks/m.lanes), 1)
	}
	// A tile that sticks out past the row has idle lanes, so the tiles share the row evenly.
	narrow := func(lanes int) {
		m.tiles = ceilDiv(chunks, lanes*m.depth)
		m.lanes = ceilDiv(chunks, m.tiles*m.depth)
		if m.tiles > 1 { // they then meet between the sectors of the cache
			m.lanes = min(m.lanes+m.lanes%2, lanes)
		}
	}
	narrow(m.lanes)
	// With few blocks, narrower and taller ones shorten each thread's walk down the rows.
	for m.lanes*m.width > 16 && blockThreads/m.lanes < tallest && groups*ceilDiv(chunks, m.lanes) < 128 {
		narrow((m.lanes + 1) / 2)
	}
	// So they do in a tall group, whose sums would otherwise need doubles.
	for m.lanes*m.width > 64 && blockThreads/m.lanes < tallest && min(n.Group, n.NumRows())*m.lanes/blockThreads >= longestStretch {
		narrow((m.lanes + 1) / 2)
	}
	m.slots = min(blockThreads/m.lanes, tallest)
	if fewer := longestStretch * 3 / 4; groups > 1 && m.slots > fewer && n.Group/fewer+fewer <= longestStretch { // as would adding up many slots
		m.slots = fewer
	}
	m.threads = m.lanes * m.slots
	if groups > 1 && m.depth == 1 { // otherwise the vectors that all rows share may take the registers of a second block
		m.residentBlocks = 2 * blockThreads / max(m.threads, blockThreads/2)
	}
}

// mapResident finds the fewest threads whose registers hold a row, and reports whether there are any.
func (n *nest) mapResident(m *mapping) bool {
	chunks, perPoint, registers := n.Cols/m.width, n.heldValues(), rowRegisters
	grouped := hasStore(n.Kernel, loop.Column)
	for _, s := range n.Stores {
		if s.Kind == loop.Column {
			perPoint, registers = perPoint+1, groupRegisters
		}
	}
	// Many short rows take few lanes each, or finding a row and combining its lanes would be most of the work.
	fewest := min(32, ceilPower(chunks))
	for fewest > 1 && ceilDiv(chunks, fewest)*m.width < 4 && n.NumRows()*fewest >= 8*busyThreads {
		fewest /= 2
	}
	for _, lanes := range []int{fewest, max(fewest, min(32, ceilPower(chunks))), 64, 128, 256, 512} {
		depth := ceilDiv(chunks, lanes)
		idle := !grouped && depth > 2 && lanes < blockThreads && n.NumRows()*lanes < busyThreads/4
		if depth > 1 && (depth*m.width*perPoint > registers || depth > 16 || idle) {
			continue
		}
		m.shape, m.lanes, m.depth = resident, lanes, depth
		if grouped {
			m.slots = min(max(blockThreads/lanes, 1), max(ceilPower(n.Group), 32/lanes))
			m.residentBlocks = max(2*blockThreads/(lanes*m.slots), 1)
		} else if lanes <= 32 {
			m.slots = 128 / lanes
		} else if slices.ContainsFunc(n.DTypes(), ir.IsFP8) { // with so much arithmetic, other blocks must load while one computes
			m.residentBlocks = ceilDiv(3*blockThreads, lanes)
		}
		return true
	}
	return false
}

func (n *nest) mapStreamed(m *mapping, arch Arch) {
	m.shape, m.lanes, m.residentBlocks = streamed, 512, 2
	uses, chunkBytes := make([]int, len(n.Instrs)), 0
	for pass := range n.lastPass + 1 {
		for _, i := range n.needed(pass, make([]bool, len(n.Instrs))) {
			uses[i]++
		}
	}
	for i, in := range n.Instrs {
		if in.Kind != loop.Load || uses[i] < 2 {
			continue
		}
		if a := n.Args[in.Arg]; n.isBulk(a) && m.isVector(a, 0) && m.width*a.DType.Size()%16 == 0 {
			m.stash, chunkBytes = append(m.stash, i), chunkBytes+m.width*a.DType.Size()
		}
	}
	if len(m.stash) == 0 {
		m.depth = n.depthFor(m, 64)
		return
	}
	m.stashChunks = min(n.Cols/m.width, arch.sharedBytes()/chunkBytes)
	if m.stashChunks*chunkBytes > arch.sharedBytes()/2 {
		m.lanes, m.residentBlocks = 1024, 1
	}
}

// isVector reports whether each chunk of an argument, moved by any multiple of step, can be accessed as whole words.
func (m *mapping) isVector(a loop.Arg, step int) bool {
	unit := min(m.width, 16/a.DType.Size())
	if a.Col != 1 || !a.Aligned || m.width == 1 || m.width*a.DType.Size() < ir.Int32.Size() || step%unit != 0 {
		return false
	}
	return slices.EqualFunc(a.Rows, m.phase, func(stride, phase int) bool { return (stride-phase)%unit == 0 })
}
