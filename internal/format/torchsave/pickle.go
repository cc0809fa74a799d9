package torchsave

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
)

// An object is a value of a pickle that is no string, whole number or nil: a container, or the description of a call that Python
// would make. Nothing makes that call.
type object struct {
	class global // what is called, if anything
	args  []any
	list  []any // the elements of a list, tuple or set
	pairs []any // keys and values in turn
	state any
}

// A global is a name in Python, with its module.
type global string

// persistent is the class of a reference to what lies outside the pickle.
const persistent global = "persistent id"

// unpickler reads the binary protocols of pickle, 2 to 5. The Go libraries for that either allocate whatever length a file
// claims or cannot read a state_dict, and none bounds its work.
type unpickler struct {
	in    *bufio.Reader
	read  int64 // bytes, over all pickles
	steps int
	err   error

	stack []any
	marks []int
	memo  map[uint64]any

	references [][]any // the persistent ids of the last pickle
}

func newUnpickler(in io.Reader) *unpickler {
	return &unpickler{in: bufio.NewReader(io.LimitReader(in, maxPickleBytes))}
}

// next reads one pickle.
func (u *unpickler) next() (any, error) {
	u.stack, u.marks, u.memo, u.references = nil, nil, map[uint64]any{}, nil
	for u.err == nil {
		u.steps++
		if u.steps > maxSteps {
			return nil, fmt.Errorf("its pickle has more than %d instructions", maxSteps)
		}
		op := byte(u.number(1))
		if op == '.' {
			result := u.pop()
			return result, u.err
		}
		u.step(op)
	}
	return nil, u.err
}

// operandBytes has the size of the number that follows an instruction: a value, a length or a place in the memo.
var operandBytes = [256]int{
	0x80: 1, 0x95: 8, 'J': 4, 'K': 1, 'M': 2, 'G': 8, 0x8a: 1, 0x8b: 4, 'h': 1, 'j': 4, 'q': 1, 'r': 4,
	'U': 1, 'C': 1, 0x8c: 1, 'T': 4, 'B': 4, 'X': 4, 0x8d: 8, 0x8e: 8, 0x96: 8,
}

func (u *unpickler) step(op byte) {
	n := u.number(operandBytes[op])
	switch op {
	case 0x80, 0x95: // PROTO, FRAME
	case '(': // MARK
		u.marks = append(u.marks, len(u.stack))
	case '0': // POP
		u.pop()
	case '1': // POP_MARK
		u.popMarked()
	case 'N', 'G': // NONE, and BINFLOAT, whose value nothing needs
		u.push(nil)
	case 0x88, 0x89: // NEWTRUE, NEWFALSE
		u.push(int64(0x89 - op))
	case 'K', 'M': // BININT1, BININT2
		u.push(int64(n))
	case 'J': // BININT
		u.push(int64(int32(n)))
	case 'I', 'L': // INT, LONG: older Pythons spell out what passes 32 bits, such as the keys of an optimizer's state
		digits := u.line()
		value, err := strconv.ParseInt(strings.TrimSuffix(digits[:min(len(digits), maxText)], "L"), 10, 64)
		u.require(err == nil)
		u.push(value)
	case 0x8a, 0x8b: // LONG1, LONG4
		if n > 8 {
			u.push(u.text(n))
		} else {
			u.push(int64(u.number(int(n))) << (64 - 8*n) >> (64 - 8*n))
		}
	case 'U', 'C', 0x8c, 'T', 'B', 'X', 0x8d, 0x8e, 0x96: // strings and bytes
		u.push(u.text(n))
	case 'q', 'r': // BINPUT, LONG_BINPUT
		u.memo[n] = u.top()
	case 0x94: // MEMOIZE
		u.memo[uint64(len(u.memo))] = u.top()
	case 'h', 'j': // BINGET, LONG_BINGET
		value, known := u.memo[n]
		u.require(known)
		u.push(value)
	case ')', ']', '}', 0x8f: // an empty tuple, list, dict or set
		u.push(&object{})
	case 't', 0x91: // TUPLE, FROZENSET
		u.push(&object{list: u.popMarked()})
	case 0x85, 0x86, 0x87: // TUPLE1 to TUPLE3
		u.push(&object{list: u.popLast(int(op - 0x84))})
	case 'a': // APPEND
		u.extend(u.popLast(1))
	case 'e', 0x90: // APPENDS, ADDITEMS
		u.extend(u.popMarked())
	case 's': // SETITEM
		u.update(u.popLast(2))
	case 'u': // SETITEMS
		u.update(u.popMarked())
	case 'c': // GLOBAL
		u.push(globalOf(u.line(), u.line()))
	case 0x93: // STACK_GLOBAL
		parts := u.popLast(2)
		u.push(globalOf(parts[0], parts[1]))
	case 'R', 0x81: // REDUCE, NEWOBJ
		u.call(u.popLast(2))
	case 0x92: // NEWOBJ_EX
		u.call(u.popLast(3))
	case 'o': // OBJ, for an old class of Python 2
		u.popMarked()
		u.push(&object{})
	case 'b': // BUILD
		state := u.pop()
		u.object(u.top()).state = state
	case 'Q': // BINPERSID
		id := elements(u.pop())
		u.references = append(u.references, id)
		u.push(&object{class: persistent, args: id})
	default:
		u.fail(fmt.Errorf("its pickle has the instruction %#x at byte %d, which torch.save does not write", op, u.read-1))
	}
}

func (u *unpickler) fail(err error) {
	switch {
	case u.err != nil || err == nil:
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		u.err = fmt.Errorf("its pickle is cut short, or has more than %d bytes", maxPickleBytes)
	default:
		u.err = err
	}
}

func (u *unpickler) require(condition bool) {
	if !condition {
		u.fail(fmt.Errorf("its pickle is damaged before byte %d", u.read))
	}
}

func (u *unpickler) number(size int) uint64 {
	var word [8]byte
	n, err := io.ReadFull(u.in, word[:size])
	u.read += int64(n)
	u.fail(err)
	return binary.LittleEndian.Uint64(word[:])
}

// text takes memory as the bytes come, whatever length is claimed. It keeps too much for a name, and no more.
func (u *unpickler) text(length uint64) string {
	text, err := io.ReadAll(io.LimitReader(u.in, int64(min(length, maxPickleBytes))))
	u.read += int64(len(text))
	if err == nil && uint64(len(text)) < length {
		err = io.EOF
	}
	u.fail(err)
	return string(text[:min(len(text), maxText)])
}

func (u *unpickler) line() string {
	line, err := u.in.ReadString('\n')
	u.read += int64(len(line))
	u.fail(err)
	return strings.TrimSuffix(line, "\n")
}

func globalOf(module, name any) global {
	m, _ := module.(string)
	n, _ := name.(string)
	return global(m[:min(len(m), 64)] + "." + n[:min(len(n), 64)]) // those that mean something here are shorter
}

func (u *unpickler) push(value any) { u.stack = append(u.stack, value) }

func (u *unpickler) top() any {
	u.require(len(u.stack) > 0)
	return at(u.stack, len(u.stack)-1)
}

func (u *unpickler) pop() any { return u.popLast(1)[0] }

// popLast returns count values, even if it fails.
func (u *unpickler) popLast(count int) []any {
	from := len(u.stack) - count
	if from < 0 {
		u.require(false)
		return make([]any, count)
	}
	values := slices.Clone(u.stack[from:])
	u.stack = u.stack[:from]
	return values
}

func (u *unpickler) popMarked() []any {
	last := len(u.marks) - 1
	if last < 0 || u.marks[last] > len(u.stack) {
		u.require(false)
		return nil
	}
	count := len(u.stack) - u.marks[last]
	u.marks = u.marks[:last]
	return u.popLast(count)
}

func (u *unpickler) object(value any) *object {
	if o, ok := value.(*object); ok {
		return o
	}
	u.require(false)
	return &object{}
}

func (u *unpickler) extend(values []any) {
	o := u.object(u.top())
	o.list = append(o.list, values...)
}

func (u *unpickler) update(pairs []any) {
	o := u.object(u.top())
	u.require(len(pairs)%2 == 0)
	o.pairs = append(o.pairs, pairs...)
}

func (u *unpickler) call(parts []any) {
	class, _ := parts[0].(global)
	u.push(&object{class: class, args: u.object(parts[1]).list})
}

// at is nil outside the list.
func at(list []any, i int) any {
	if i < 0 || i >= len(list) {
		return nil
	}
	return list[i]
}

// elements is nil for what is no list.
func elements(value any) []any {
	if o, ok := value.(*object); ok {
		return o.list
	}
	return nil
}
