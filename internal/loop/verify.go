package loop

import (
	"errors"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// Verify reports the first way in which the kernel breaks the rules that emitters rely on.
func (k *Kernel) Verify() error {
	if k.Cols < 1 || slices.ContainsFunc(k.Rows, func(n int) bool { return n < 1 }) {
		return fmt.Errorf("loop kernel has an empty grid: rows %v, %d columns", k.Rows, k.Cols)
	}
	if len(k.Args) > MaxArgs {
		return fmt.Errorf("loop kernel has %d arguments; the limit is %d", len(k.Args), MaxArgs)
	}
	for i, arg := range k.Args {
		if !ir.IsKnown(arg.DType) {
			return fmt.Errorf("loop kernel argument a%d has type %v", i, arg.DType)
		}
		if len(arg.Rows) != len(k.Rows) {
			return fmt.Errorf("loop kernel argument a%d has %d row strides for %d dimensions", i, len(arg.Rows), len(k.Rows))
		}
	}
	for i := range k.Instrs {
		if err := k.verifyInstr(i); err != nil {
			return fmt.Errorf("loop kernel instruction v%d: %w", i, err)
		}
	}
	facts, _ := k.Analyze()
	hasColumn := false
	for i, store := range k.Stores {
		if err := k.verifyStore(store, facts); err != nil {
			return fmt.Errorf("loop kernel store %d: %w", i, err)
		}
		hasColumn = hasColumn || store.Kind == Column
	}
	if k.Group < 0 || hasColumn != (k.Group > 0) {
		return fmt.Errorf("loop kernel has group %d, which must be positive exactly when it has a column store", k.Group)
	}
	return nil
}

func (k *Kernel) verifyInstr(i int) error {
	in := k.Instrs[i]
	if !ir.IsKnown(in.DType) || ir.Widened(in.DType) != in.DType {
		return fmt.Errorf("a value cannot have type %v", in.DType)
	}
	var types []ir.DType
	for _, operand := range in.In {
		if operand < 0 || operand >= i {
			return fmt.Errorf("operand v%d is not an earlier instruction", operand)
		}
		types = append(types, k.Instrs[operand].DType)
	}
	var want []ir.DType
	switch in.Kind {
	case Const:
	case Load, Gather:
		if in.Arg < 0 || in.Arg >= len(k.Args) || k.Args[in.Arg].Written {
			return fmt.Errorf("a%d is not an argument that is read", in.Arg)
		}
		if ir.Widened(k.Args[in.Arg].DType) != in.DType {
			return fmt.Errorf("reads %v from a%d, which is %v", in.DType, in.Arg, k.Args[in.Arg].DType)
		}
		if in.Kind == Gather {
			want = []ir.DType{ir.Int32}
		}
	case Index:
		if in.DType != ir.Int32 || len(in.Strides.Rows) != len(k.Rows) {
			return errors.New("an index must be int32, with a stride for each dimension")
		}
	case Round:
		if in.DType != ir.Float32 || !ir.IsNarrow(in.Precision) {
			return fmt.Errorf("rounding to %v cannot give %v", in.Precision, in.DType)
		}
		want = []ir.DType{ir.Float32}
	case Reduce:
		if !combines(in.Op, in.DType) {
			return fmt.Errorf("cannot reduce %v by %v", in.DType, in.Op)
		}
		want = []ir.DType{in.DType}
	case Compute:
		want = operandTypes(in.Op, in.DType, types)
		if want == nil {
			return fmt.Errorf("no elementwise %v gives %v from %v", in.Op, in.DType, types)
		}
	default:
		return fmt.Errorf("unknown kind %d", in.Kind)
	}
	if !slices.Equal(types, want) {
		return fmt.Errorf("operands are %v, want %v", types, want)
	}
	return nil
}

// operandTypes is what op must be given to produce the result type, or nil if it cannot produce it.
func operandTypes(op ir.Op, result ir.DType, given []ir.DType) []ir.DType {
	if len(given) == 0 {
		return nil
	}
	operand, count, allowed := result, 2, true
	switch op {
	case ir.Neg, ir.Abs, ir.Floor:
		count, allowed = 1, result != ir.Bool
	case ir.Exp, ir.Log, ir.Sqrt, ir.Tanh, ir.Sin, ir.Cos, ir.Erf:
		count, allowed = 1, result == ir.Float32
	case ir.Not:
		count, allowed = 1, result == ir.Bool
	case ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Pow:
		allowed = result != ir.Bool
	case ir.Max, ir.Min:
	case ir.Equal, ir.Less, ir.LessEqual:
		operand, allowed = given[0], result == ir.Bool
	case ir.And, ir.Or:
		allowed = result != ir.Float32
	case ir.Hash:
		allowed = result == ir.Int32
	case ir.Select:
		return []ir.DType{ir.Bool, result, result}
	case ir.Cast:
		operand, count = given[0], 1
	default:
		allowed = false
	}
	if !allowed {
		return nil
	}
	return slices.Repeat([]ir.DType{operand}, count)
}

func (k *Kernel) verifyStore(store Store, facts []Fact) error {
	if store.Arg < 0 || store.Arg >= len(k.Args) || !k.Args[store.Arg].Written {
		return fmt.Errorf("a%d is not an argument that is written", store.Arg)
	}
	if store.Value < 0 || store.Value >= len(k.Instrs) {
		return fmt.Errorf("v%d is not an instruction", store.Value)
	}
	arg, dtype := k.Args[store.Arg], k.Instrs[store.Value].DType
	if ir.Widened(arg.DType) != dtype {
		return fmt.Errorf("writes %v to a%d, which is %v", dtype, store.Arg, arg.DType)
	}
	switch store.Kind {
	case Element:
	case Scatter:
		if arg.DType != ir.Float32 || store.Index < 0 || store.Index >= len(k.Instrs) || k.Instrs[store.Index].DType != ir.Int32 ||
			len(k.Stores) > 1 || slices.ContainsFunc(k.Instrs, func(in Instr) bool { return in.Kind == Reduce }) {
			return errors.New("a scatter adds float32 at an int32 index, beside no other store and no reduction")
		}
	case Row:
		if arg.Col != 0 || facts[store.Value].ByCol && k.Cols > 1 {
			return errors.New("a row's value and its address must not vary along the row")
		}
	case Column:
		if arg.fact() != (Fact{}) || ir.IsNarrow(arg.DType) {
			return errors.New("a column store's argument has no strides, and is not a narrow float")
		}
		if !combines(store.Op, dtype) {
			return fmt.Errorf("cannot reduce %v by %v", dtype, store.Op)
		}
	default:
		return fmt.Errorf("unknown kind %d", store.Kind)
	}
	return nil
}

func combines(op ir.Op, dtype ir.DType) bool { return op == ir.Max || op == ir.Add && dtype != ir.Bool }
