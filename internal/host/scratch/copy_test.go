package scratch

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestAppendKeepsEveryByte(t *testing.T) {
	data := make([]byte, 3<<20+5)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for _, size := range []int{0, 9, 1 << 20, len(data) - 3} {
		if !bytes.Equal(Append(data[:3:3], data[3:3+size]), data[:3+size]) {
			t.Errorf("appending %d bytes gave others", size)
		}
	}
}
