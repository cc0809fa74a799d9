package arm64_test

import (
	"reflect"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu/arm64/kernels"
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A routine that ignored a field would be silently wrong, and only on Arm, where few who add one can try it.
// Only a target that asks for them gets a tile's Copies, Crossed and InOrder. PanelBytes matters only to a tile that is wider than a panel.
func TestKernelsKnowEveryFieldOfARoutine(t *testing.T) {
	if neon := (kernels.Machine{}).Dense(); neon.TilesCopy || neon.Crosses || neon.TileCols > plan.PanelCols {
		t.Errorf("NEON asks for tiles that it cannot write: %+v", neon)
	}
	for spec, known := range map[any]int{&routine.Tile{}: 21, &routine.Pack{}: 9, &routine.Softmax{}: 9} {
		if fields := reflect.TypeOf(spec).Elem().NumField(); fields != known {
			t.Errorf("%T has %d fields, and NEON knows %d: write the code in package kernels, and run .ci/systems arm", spec, fields, known)
		}
	}
}
