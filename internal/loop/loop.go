// Package loop describes fused kernels, in one form for every emitter.
//
// A kernel visits a grid of rows and columns. Rows may have several dimensions, numbered flat in row-major order;
// columns have one. At each point it evaluates a list of instructions in SSA form, and stores some of the results.
// A row reduction makes later instructions wait for a whole row, so a row takes one pass over its columns for each
// level of reductions, and a last pass that stores.
//
// A written argument may be the same memory as a read argument with equal strides and element size. So an emitter
// stores an element only in the last pass, after all its loads at that point, and a row's value only after that pass.
// Results must not depend on the number of threads, nor differ between runs. A sum of floats, along a row or down a
// group, must stay accurate at any length: an emitter adds only short stretches in float32.
package loop

import "github.com/sherd-ml/sherd/internal/ir"

// MaxArgs bounds the arguments of a kernel.
const MaxArgs = 48

// Kernel is a fused loop nest. No dimension is zero.
type Kernel struct {
	Rows   []int // outermost first; empty for a single row
	Cols   int
	Args   []Arg
	Instrs []Instr
	Stores []Store
	// Group is the number of consecutive rows that a column store reduces to one; the last group may be shorter.
	// It is zero if there is no column store.
	Group int
	// Pooled says that the groups' results are only combined with each other, so that it does not matter which group has which rows.
	Pooled bool
	// RowsVary says that Rows[0] is a bound, and each run gives the live number; see plan.Extent. The groups are then those
	// of the live rows. A vector whose length varies is rows of one column.
	RowsVary bool
}

// Strides gives an offset in elements for each point. A stride may be zero or negative; offsets may exceed 32 bits.
type Strides struct {
	Rows []int // one for each of Kernel.Rows
	Col  int
}

// Arg is a pointer that the kernel takes. It points at the element of the first row and column.
type Arg struct {
	DType ir.DType
	Strides
	Written bool // an argument is read or written, never both
	Aligned bool // the pointer is a multiple of 16 bytes
}

// Kind says what an instruction does.
type Kind uint8

// The kinds of instruction.
const (
	Const   Kind = iota // Value
	Load                // Args[Arg] at this point
	Gather              // Args[Arg] at this point's offset plus In[0]*Step; In[0] is an int32 known to be in range
	Index               // the int32 Value + offset of this point under Strides
	Compute             // the elementwise primitive Op on In
	Round               // In[0] rounded to Precision, as a float32
	Reduce              // In[0] combined over the row's columns by Op, which is ir.Add or ir.Max
)

// Instr is one instruction. Its operands are earlier instructions.
type Instr struct {
	Kind Kind
	Op   ir.Op
	// DType is Float32, Int32, Int64 or Bool. Loading a narrow float widens it. ir.Cast converts from the DType of In[0].
	// Int64 is rare: it appears only in kernels that compute on int64 tensors.
	DType   ir.DType
	In      []int
	Arg     int
	Step    int
	Value   float64
	Strides Strides
	// Precision is the narrow float that a Round rounds to.
	Precision ir.DType
}

// StoreKind says how often a store writes.
type StoreKind uint8

// The kinds of store.
const (
	// Element writes at every point.
	Element StoreKind = iota
	// Row writes once for each row. Its value does not vary along the row, and its argument's Col is zero.
	Row
	// Column combines the value over each group of rows by Op, and writes a dense [groups, Cols] array.
	// Its argument's strides are all zero, and it is not a narrow float.
	Column
	// Scatter adds a float32 at every point, in any order, to the element Index*Step past that point's. Index is an int32 known
	// to be in range. It is a kernel's only store, beside no reduction, and only for a target that asks for it.
	Scatter
)

// Store writes an instruction's value. Storing to a narrow float rounds to nearest even.
type Store struct {
	Kind  StoreKind
	Op    ir.Op // for Column: ir.Add or ir.Max
	Arg   int
	Value int
	// Index and Step are for Scatter.
	Index, Step int
}

// DTypes lists the dtypes that the kernel reads, writes or rounds to, with repeats.
func (k *Kernel) DTypes() (list []ir.DType) {
	for _, arg := range k.Args {
		list = append(list, arg.DType)
	}
	for _, in := range k.Instrs {
		if in.Kind == Round {
			list = append(list, in.Precision)
		}
	}
	return list
}

// NumRows is the flat number of rows.
func (k *Kernel) NumRows() int {
	rows := 1
	for _, n := range k.Rows {
		rows *= n
	}
	return rows
}

// NumGroups is the number of rows that a column store writes.
func (k *Kernel) NumGroups() int {
	if k.Group == 0 {
		return 0
	}
	return (k.NumRows() + k.Group - 1) / k.Group
}
