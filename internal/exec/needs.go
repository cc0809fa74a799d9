package exec

import (
	"bytes"
	"weak"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/plan"
)

// need is something that a plan's first steps wait for from the recording: an input, some bytes of slots, or else a count or the
// proof that indices are in range.
//
// A core need not wait for floats that have been the same in the last calls, as the weights' storage and most scalars are. It guesses
// them, and its work is dropped unless the recording bears that out. No float can take an index out of the range that is proved for it.
type need struct {
	subject
	records int // so many have it
	step    int // the first that waits for it

	// What the last call had.
	storage weak.Pointer[memory.Storage]
	shift   device.Ptr
	data    []byte

	repeats  int // calls in a row that have had the same
	patience int // how many more than one a guess needs; it grows with each wrong one

	isGuessed bool
	held      *memory.Storage // that of a guess, so that no update overwrites it
	writes    uint32          // its count then, since another goroutine may have begun one before
	limit     int             // the first step that waits for this need or a later one, and has no guess
}

// subject tells needs apart. That of a count or a proof has only its record.
type subject struct {
	input     int  // its number, or -1
	low, high int  // within the slots
	isFloat   bool // of those
	record    int
}

// needsOf lists those of a step that no earlier one has.
func (e *Executable) needsOf(number int, recording Recording, seen map[subject]bool) (needs []need) {
	add := func(of subject, records func() int) {
		if !seen[of] {
			seen[of] = true
			needs = append(needs, need{subject: of, records: records(), step: number})
		}
	}
	await := func(record int) { add(subject{input: -1, record: record}, func() int { return record }) }
	for _, n := range e.Nodes[number] {
		// Kernels trust their indices, which are proved to be in range only as the op is recorded.
		if n.Op == ir.Gather || n.Op.IsScatter() {
			await(recording.Node(n.Origin))
		}
	}
	step := &e.Plan.Steps[number]
	if extent, _ := plan.Varying(step.Kernel); extent != plan.Fixed {
		await(recording.Count(e.Lengths[step.Count].Count))
	}
	loop, _ := step.Kernel.(*plan.Loop)
	for i, arg := range step.Args {
		if input := arg.Base - plan.FirstInputBase; input >= 0 {
			add(subject{input: input}, func() int { return recording.Input(input) })
		} else if arg.Base == plan.SlotBase && arg.High > arg.Low {
			of := subject{input: -1, low: int(arg.Low), high: int(arg.High), isFloat: loop != nil && loop.Args[i].DType.IsFloat()}
			add(of, func() int { return recording.Slots(arg.High) })
		}
	}
	return needs
}

// guess reports whether the need is likely to be as it last was. If so it holds on to an input, until drop.
func (n *need) guess() bool {
	n.isGuessed = n.repeats > n.patience
	if n.isGuessed && n.input >= 0 {
		n.held = n.storage.Value().TryRetain()
		n.isGuessed = n.held != nil
	}
	if n.held != nil {
		n.writes = n.held.Writes()
	}
	return n.isGuessed
}

func (n *need) drop(pool *memory.Pool) {
	if n.held != nil {
		pool.Release(n.held)
	}
	n.isGuessed, n.held = false, nil
}

// meetInput notes what the call has, and reports whether that refutes a guess.
func (n *need) meetInput(in Buffer) (isWrong bool) {
	if !in.Type.DType.IsFloat() {
		return false
	}
	same := n.shift == in.shift() && (n.held == in.Storage || n.storage.Value() == in.Storage)
	if !same {
		n.storage, n.shift = weak.Make(in.Storage), in.shift()
	}
	return n.count(same && (n.held == nil || n.held.Writes() == n.writes))
}

// meetSlots is meetInput for the call's slots.
func (n *need) meetSlots(slots []byte) (isWrong bool) {
	const mostGuessedBytes = 256 // a batch is not worth comparing
	if !n.isFloat || n.high-n.low > mostGuessedBytes {
		return false
	}
	same := bytes.Equal(n.data, slots[n.low:n.high])
	if !same {
		n.data = append(n.data[:0], slots[n.low:n.high]...)
	}
	return n.count(same)
}

func (n *need) count(same bool) (isWrong bool) {
	if same {
		n.repeats++
		return false
	}
	n.repeats = 0
	if n.isGuessed {
		n.patience = 4*n.patience + 16
	}
	return n.isGuessed
}
