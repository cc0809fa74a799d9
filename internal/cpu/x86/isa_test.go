package x86

import (
	"slices"
	"testing"
)

func TestTheHighestLevelThatRunsIsChosen(t *testing.T) {
	highest := slices.Max(Supported())
	for name, want := range map[string]ISA{"": highest, "amx": highest, "avx512": min(highest, AVX512BF16), "avx2": min(highest, AVX2)} {
		t.Setenv("SHERD_ISA", name)
		if got, err := Choose(); got != want || err != nil {
			t.Errorf("SHERD_ISA=%s gives %v and %v, want %v", name, got, err, want)
		}
	}
}
