package loop

import (
	"encoding/binary"
	"math"
	"slices"
)

// Fact is what an emitter needs to place an instruction.
type Fact struct {
	ByRow, ByCol bool // whether the value varies from row to row, and along a row
	// Pass is the first pass over the columns in which the value can be known. A Reduce accumulates during the pass
	// before its own.
	Pass int
}

// Analyze returns a fact for each instruction, and the number of the last pass, which is the one that stores.
func (k *Kernel) Analyze() (facts []Fact, lastPass int) {
	facts = make([]Fact, len(k.Instrs))
	for i, in := range k.Instrs {
		var fact Fact
		switch in.Kind {
		case Load, Gather:
			fact = k.Args[in.Arg].fact()
		case Index:
			fact = in.Strides.fact()
		}
		for _, operand := range in.In {
			from := facts[operand]
			fact = Fact{fact.ByRow || from.ByRow, fact.ByCol || from.ByCol, max(fact.Pass, from.Pass)}
		}
		if in.Kind == Reduce {
			fact = Fact{ByRow: true, Pass: fact.Pass + 1}
		}
		facts[i] = fact
		lastPass = max(lastPass, fact.Pass)
	}
	return facts, lastPass
}

func (s Strides) fact() Fact {
	return Fact{ByRow: slices.ContainsFunc(s.Rows, func(n int) bool { return n != 0 }), ByCol: s.Col != 0}
}

// Key is equal for two kernels exactly when they are the same.
func (k *Kernel) Key() string {
	key := make([]byte, 0, 64+16*len(k.Instrs))
	put := func(numbers ...int) {
		key = binary.AppendVarint(key, int64(len(numbers)))
		for _, n := range numbers {
			key = binary.AppendVarint(key, int64(n))
		}
	}
	flag := func(b bool) int {
		if b {
			return 1
		}
		return 0
	}
	put(k.Rows...)
	put(k.Cols, k.Group, len(k.Args), len(k.Instrs), flag(k.RowsVary), flag(k.Pooled))
	for _, arg := range k.Args {
		put(int(arg.DType), arg.Col, flag(arg.Written), flag(arg.Aligned))
		put(arg.Rows...)
	}
	for _, in := range k.Instrs {
		put(int(in.Kind), int(in.Op), int(in.DType), int(in.Precision), in.Arg, in.Step, in.Strides.Col)
		put(in.In...)
		put(in.Strides.Rows...)
		key = binary.AppendUvarint(key, math.Float64bits(in.Value))
	}
	for _, store := range k.Stores {
		put(int(store.Kind), int(store.Op), store.Arg, store.Value, store.Index, store.Step)
	}
	return string(key)
}
