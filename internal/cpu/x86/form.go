package x86

import (
	"strconv"
	"strings"
	"sync"
)

// form is one encoding of an instruction: a parsed entry of the table, whose notation table.go explains.
type form struct {
	scheme   byte // 'L' for legacy, 'V' for VEX, 'E' for EVEX
	level    ISA
	prefix   byte // as VEX numbers them: none, 66, F3, F2
	page     byte // as VEX numbers them: none, 0F, 0F38, 0F3A
	opcode   byte
	digit    byte // the ModRM reg field, if no operand takes it
	w        byte
	splat    int   // the size of a broadcast element, if there may be one
	tuple    int   // the bytes that a memory operand covers, if they do not follow from its class
	lengths  uint8 // the sum of the allowed vector lengths
	unmasked bool
	mod3     bool
	slots    []slot
}

// slot is an operand of a form.
type slot struct {
	field, class byte
	memory       bool
}

var formsOf = sync.OnceValue(func() [][]form {
	forms := make([][]form, numOps)
	for op, row := range table {
		for entry := range strings.SplitSeq(row.forms, ";") {
			forms[op] = append(forms[op], parseForms(entry)...)
		}
	}
	return forms
})

func parseForms(entry string) []form {
	encoding, operands, _ := strings.Cut(entry, ":")
	words := strings.Fields(encoding)
	f := form{lengths: 16 + 32 + 64}
	evexW, evexLevel := byte(0), AVX512
	for _, word := range words[1:] {
		n, _ := strconv.Atoi(word[1:])
		switch {
		case word == "p66":
			f.prefix = 1
		case word == "pF3":
			f.prefix = 2
		case word == "pF2":
			f.prefix = 3
		case word == "m0F":
			f.page = 1
		case word == "m38":
			f.page = 2
		case word == "m3A":
			f.page = 3
		case word == "W1":
			f.w, evexW = 1, 1
		case word == "EW1":
			evexW = 1
		case word == "bf16":
			evexLevel = AVX512BF16
		case word == "mod3":
			f.mod3 = true
		case word == "nomask":
			f.unmasked = true
		case word[0] == '/':
			f.digit = byte(n)
		case word[0] == 'b':
			f.splat = n
		case word[0] == 't':
			f.tuple = n
		case word[0] == 'l':
			f.lengths = 0
			for _, c := range word[1:] {
				f.lengths += 16 << (c - 'x')
			}
		default:
			opcode, err := strconv.ParseUint(word, 16, 8)
			if err != nil {
				panic("x86: bad table entry " + entry)
			}
			f.opcode = byte(opcode)
		}
	}
	for word := range strings.FieldsSeq(operands) {
		f.slots = append(f.slots, slot{word[0], word[1], word[1] == 'm' || word[1] == 's' || strings.HasSuffix(word, "/m")})
	}
	var forms []form
	for _, scheme := range []byte(words[0]) {
		g := f
		g.scheme, g.level = scheme, AVX2
		switch scheme {
		case 'K':
			g.scheme, g.level = 'V', AVX512
		case 'T':
			g.scheme, g.level = 'V', AMX
		case 'E':
			g.w, g.level = evexW, evexLevel
		}
		forms = append(forms, g)
	}
	return forms
}

// fields are an instruction's operands, sorted by where they are encoded.
type fields struct {
	reg, vvvv, rm byte
	hasRM, isMem  bool
	mem           Mem
	memClass      byte
	length        uint8 // of the vector, in bytes
	wide          bool  // the general registers have 64 bits
	mask          Mask
	zero          bool
	imm           int64
	immBytes      int
	label         Label
	jumps         bool
}

func (f *form) match(args []Operand) (in fields, ok bool) {
	if len(args) != len(f.slots) {
		return in, false
	}
	in.reg, in.hasRM = f.digit, f.mod3
	// Operands of the full length fix it; the others are then checked against it.
	sized := false
	for i, s := range f.slots {
		arg := args[i]
		if m, ok := arg.(Masked); ok {
			arg = m.Dest
		}
		switch arg := arg.(type) {
		case Vec:
			if s.class == 'v' {
				in.length = arg.Bytes
			}
		case Reg:
			if s.class == 'g' {
				in.wide, sized = true, true
			}
		case Reg32:
			sized = sized || s.class == 'g'
		}
	}
	if in.length == 0 {
		in.length = f.lengths & -f.lengths
	}
	if in.length&f.lengths == 0 || in.length == 64 && f.scheme != 'E' {
		return in, false
	}
	for i, s := range f.slots {
		in.wide = in.wide || s.class == 'g' && !sized
		arg := args[i]
		if m, ok := arg.(Masked); ok {
			_, toVec := m.Dest.(Vec)
			if i != 0 || f.scheme != 'E' || f.unmasked || m.K == K0 || m.Zero && !toVec {
				return in, false
			}
			arg, in.mask, in.zero = m.Dest, m.K, m.Zero
		}
		if !f.place(&in, s, arg) {
			return in, false
		}
	}
	if in.mem.IndexBytes != 0 && f.scheme == 'E' && (in.mask == K0 || in.zero) {
		return in, false
	}
	return in, true
}

// place checks an operand against its slot, and records it.
func (f *form) place(in *fields, s slot, arg Operand) bool {
	var n byte
	switch arg := arg.(type) {
	case Reg:
		n = byte(arg)
		if s.class != 'Q' && s.class != 'g' {
			return false
		}
	case Reg32:
		n = byte(arg)
		if s.class != 'D' && (s.class != 'g' || in.wide) {
			return false
		}
	case Vec:
		n = arg.N
		if int(arg.Bytes) != max(classBytes(s.class, in.length), 16) || !f.reaches(n) ||
			!strings.ContainsRune("vhqxy", rune(s.class)) {
			return false
		}
	case Mask:
		n = byte(arg)
		if s.class != 'k' {
			return false
		}
	case Tile:
		n = byte(arg)
		if s.class != 't' || n >= Tiles {
			return false
		}
	case Mem:
		in.hasRM, in.isMem, in.mem, in.memClass = true, true, arg, s.class
		if s.class == 'i' {
			return arg.IndexBytes == in.length && f.reaches(arg.Index) && !arg.Splat
		}
		if s.class == 's' && arg.Scale == 0 {
			return false
		}
		return s.memory && arg.IndexBytes == 0 && (!arg.Splat || f.scheme == 'E' && f.splat != 0)
	case Imm:
		in.imm = int64(arg)
		switch s.class {
		case 'u':
			in.immBytes = 1
			return arg >= 0 && arg <= 255
		case '1':
			in.immBytes = 1
			return fits8(int(arg))
		case '4':
			in.immBytes = 4
			return fits32(int(arg)) || !in.wide && arg>>32 == 0
		}
		in.immBytes = 8
		return s.class == '8'
	case Label:
		in.label, in.jumps = arg, true
		return s.class == 'l'
	default:
		return false
	}
	switch s.field {
	case 'R':
		in.reg = n
	case 'V':
		in.vvvv = n
	case 'M':
		in.rm, in.hasRM = n, true
	case 'O':
		in.rm = n
	case 'I':
		in.imm, in.immBytes = int64(n)<<4, 1
	}
	return true
}

func (f *form) reaches(vector uint8) bool { return vector < 16 || vector < 32 && f.scheme == 'E' }

// classBytes is the size of a vector operand.
func classBytes(class byte, length uint8) int {
	switch class {
	case 'h':
		return int(length) / 2
	case 'q':
		return int(length) / 4
	case 'x':
		return 16
	case 'y':
		return 32
	}
	return int(length)
}
