package loop

import (
	"fmt"
	"strings"
)

// String lists the kernel's grid, arguments, instructions and stores, one on each line.
func (k *Kernel) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "loop rows %v cols %d", k.Rows, k.Cols)
	if k.RowsVary {
		text.WriteString(" varying")
	}
	if k.Group != 0 {
		fmt.Fprintf(&text, " group %d", k.Group)
	}
	for i, arg := range k.Args {
		direction := "in"
		if arg.Written {
			direction = "out"
		}
		fmt.Fprintf(&text, "\n  a%d: %s %v %s", i, direction, arg.DType, arg.text())
		if arg.Aligned {
			text.WriteString(" aligned")
		}
	}
	for i, in := range k.Instrs {
		fmt.Fprintf(&text, "\n  v%d: %v = %s", i, in.DType, in.text())
	}
	for _, store := range k.Stores {
		switch store.Kind {
		case Row:
			fmt.Fprintf(&text, "\n  a%d[row] = v%d", store.Arg, store.Value)
		case Column:
			fmt.Fprintf(&text, "\n  a%d[group, col] = %v of v%d", store.Arg, store.Op, store.Value)
		case Scatter:
			fmt.Fprintf(&text, "\n  a%d[row, col, v%d * %d] += v%d", store.Arg, store.Index, store.Step, store.Value)
		default:
			fmt.Fprintf(&text, "\n  a%d[row, col] = v%d", store.Arg, store.Value)
		}
	}
	return text.String()
}

func (s Strides) text() string { return fmt.Sprintf("strides %v %d", s.Rows, s.Col) }

func (in Instr) text() string {
	var operands string
	for _, operand := range in.In {
		operands += fmt.Sprintf(" v%d", operand)
	}
	switch in.Kind {
	case Const:
		return fmt.Sprint(in.Value)
	case Load:
		return fmt.Sprintf("load a%d", in.Arg)
	case Gather:
		return fmt.Sprintf("gather a%d at%s * %d", in.Arg, operands, in.Step)
	case Index:
		return fmt.Sprintf("index %v + %s", in.Value, in.Strides.text())
	case Round:
		return fmt.Sprintf("round%s to %v", operands, in.Precision)
	case Reduce:
		return fmt.Sprintf("reduce %v%s", in.Op, operands)
	default:
		return in.Op.String() + operands
	}
}
