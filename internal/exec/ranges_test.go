package exec

import (
	"testing"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/ir"
)

func TestTheRangeOfManyIntegersMissesNone(t *testing.T) {
	numbers := make([]int32, 1<<19+3)
	for _, at := range []int{0, 1 << 16, len(numbers) - 3} {
		clear(numbers)
		numbers[at], numbers[at+2], numbers[len(numbers)-2-at] = -7, 9, ir.Ignore
		got := RangeOf(ir.Int32, unsafe.Slice((*byte)(unsafe.Pointer(&numbers[0])), 4*len(numbers)))
		if want := ir.RangeOf(numbers...); got != want {
			t.Errorf("the range is %+v, want %+v", got, want)
		}
	}
}
