package emit

import (
	"fmt"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// expression is an instruction's value at point [n][j] of a span, or for the whole row if s is nil.
func (g *generator) expression(i int, s *span) string {
	in := g.Instrs[i]
	operands := make([]any, len(in.In))
	for n, operand := range in.In {
		operands[n] = g.value(operand, s)
	}
	switch in.Kind {
	case loop.Const:
		return constant(in.Value, in.DType)
	case loop.Load, loop.Gather:
		read := fmt.Sprintf("get(%s + %s)", g.rowPointer(i, s), g.columnOffset(in.Arg, s))
		if s != nil {
			// Outside the row, the index may come from memory that its owner has overwritten.
			return fmt.Sprintf("%s_in[n] ? %s : 0", s.name, read)
		}
		return read
	case loop.Index:
		index := fmt.Sprintf("%du + %s", uint32(int64(in.Value)), rowOffset(in.Strides.Rows, "unsigned"))
		if s != nil {
			index += fmt.Sprintf(" + (unsigned)(%s_at[n] + j) * %du", s.name, uint32(in.Strides.Col))
		}
		return "(int)(" + index + ")"
	case loop.Round:
		return fmt.Sprintf("round_%s(%s)", storedType(in.Precision), operands[0])
	}
	if in.Op == ir.Cast && in.DType.IsInt() && g.Instrs[in.In[0]].DType.IsFloat() {
		return fmt.Sprintf("to_%s(%s)", valueType(in.DType), operands[0])
	}
	if in.Op == ir.Cast {
		return fmt.Sprintf("(%s)%s", valueType(in.DType), operands[0])
	}
	if g.approximate[i] && in.Op == ir.Erf && g.isOnlyShifted(i, 1) {
		return fmt.Sprintf("coarse_erf(%s)", operands[0])
	}
	if g.approximate[i] && g.isSigmoid(in) {
		return fmt.Sprintf("quick_reciprocal(%s)", operands[1])
	}
	if in.Op == ir.Sqrt && g.isModerate(in.In[0]) {
		return fmt.Sprintf("moderate_root(%s)", operands[0])
	}
	return fmt.Sprintf(operation(in.Op, in.DType, g.approximate[i]), operands...)
}

// isModerate reports whether a value is clamped far from zero and infinity, or is the root of one that is.
func (n *nest) isModerate(i int) bool {
	isBound := func(in loop.Instr, op ir.Op) bool {
		if in.Kind != loop.Compute || in.Op != op {
			return false
		}
		bound := n.Instrs[in.In[1]]
		return bound.Kind == loop.Const && bound.Value >= 0x1p-100 && bound.Value <= 0x1p100
	}
	in := n.Instrs[i]
	return isBound(in, ir.Min) && isBound(n.Instrs[in.In[0]], ir.Max) || in.Kind == loop.Compute && in.Op == ir.Sqrt && n.isModerate(in.In[0])
}

// isOnlyShifted reports whether a value of some greatest size, perhaps scaled, is only added to constants as large. Its relative
// error near zero then does not show.
func (n *nest) isOnlyShifted(value int, size float64) bool {
	for i, in := range n.Instrs {
		if !n.live[i] || !slices.Contains(in.In, value) {
			continue
		}
		if in.Kind != loop.Compute || len(in.In) != 2 || n.Instrs[in.In[1]].Kind != loop.Const {
			return false
		}
		by := math.Abs(n.Instrs[in.In[1]].Value)
		if (in.Op != ir.Add || by < size) && (in.Op != ir.Mul || !n.isOnlyShifted(i, size*by)) {
			return false
		}
	}
	return !slices.ContainsFunc(n.Stores, func(s loop.Store) bool { return s.Value == value })
}

// isSigmoid reports whether an instruction is 1/(exp(x)+1), whose divisor is never so small that it must be scaled first.
func (n *nest) isSigmoid(in loop.Instr) bool {
	isOne := func(i int) bool { return n.Instrs[i].Kind == loop.Const && n.Instrs[i].Value == 1 }
	if in.Op != ir.Div || !isOne(in.In[0]) {
		return false
	}
	sum := n.Instrs[in.In[1]]
	return sum.Kind == loop.Compute && sum.Op == ir.Add && n.Instrs[sum.In[0]].Op == ir.Exp && isOne(sum.In[1])
}

// operation returns the format of an elementwise primitive whose result has the given type.
func operation(op ir.Op, dtype ir.DType, approximate bool) string {
	choose := func(first bool, a, b string) string {
		if first {
			return a
		}
		return b
	}
	float := dtype.IsFloat()
	wrapping := func(sign string) string {
		unsigned := choose(dtype == ir.Int64, "u64", "unsigned")
		return choose(float, "%s "+sign+" %s", "("+valueType(dtype)+")(("+unsigned+")%s "+sign+" %s)")
	}
	switch op {
	case ir.Neg:
		return choose(float, "-%s", "negate(%s)")
	case ir.Abs:
		return choose(float, "fabsf(%s)", "%s < 0 ? negate(%[1]s) : %[1]s")
	case ir.Exp:
		return choose(approximate, "quick_exp(%s)", "expf(%s)")
	case ir.Tanh:
		return choose(approximate, "quick_tanh(%s)", "tanhf(%s)")
	case ir.Erf:
		return choose(approximate, "quick_erf(%s)", "erff(%s)")
	case ir.Log, ir.Sqrt, ir.Sin, ir.Cos:
		return op.String() + "f(%s)"
	case ir.Pow:
		return choose(float, "power(%s, %s)", "whole_power(%s, %s)")
	case ir.Floor:
		return choose(float, "floorf(%s)", "%s")
	case ir.Not:
		return "!%s"
	case ir.Add:
		return "plus(%s, %s)"
	case ir.Sub:
		return wrapping("-")
	case ir.Mul:
		if float && !approximate {
			// Merged into a later sum, a product would round in a way that depends on the fusion.
			return "__fmul_rn(%s, %s)"
		}
		return wrapping("*")
	case ir.Div:
		return choose(float, choose(approximate, "quick_divide(%s, %s)", "%s / %s"), "quotient(%s, %s)")
	case ir.Max:
		return "greater(%s, %s)"
	case ir.Min:
		return "lesser(%s, %s)"
	case ir.Equal:
		return "%s == %s"
	case ir.Less:
		return "%s < %s"
	case ir.LessEqual:
		return "%s <= %s"
	case ir.And:
		return "%s & %s"
	case ir.Or:
		return "%s | %s"
	case ir.Hash:
		return "hash_bits(%s, %s)"
	case ir.Select:
		return "%s ? %s : %s"
	}
	panic(fmt.Sprintf("cuda: %s is not an elementwise primitive", op))
}

func constant(value float64, dtype ir.DType) string {
	switch {
	case dtype == ir.Bool:
		return fmt.Sprint(value != 0)
	case dtype.IsFloat():
		return fmt.Sprintf("__uint_as_float(%#xu)", math.Float32bits(float32(value)))
	}
	return fmt.Sprintf("(%s)%#xull", valueType(dtype), uint64(ir.ToInteger(value, ir.Int64)))
}

// combiner names the C type that combines two values of a reduction.
func combiner(op ir.Op) string {
	if op == ir.Max {
		return "Peak"
	}
	return "Sum"
}

func identity(op ir.Op, dtype ir.DType) string {
	lowest := map[ir.DType]float64{ir.Float32: math.Inf(-1), ir.Int32: math.MinInt32, ir.Int64: math.MinInt64, ir.Bool: 0}
	if op == ir.Max {
		return constant(lowest[dtype], dtype)
	}
	return constant(0, dtype)
}
