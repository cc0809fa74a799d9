package cuda

import (
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
)

func TestWritesThatOvertakeKeepTheirTurn(t *testing.T) {
	const words, rounds, ballast = (uploadBytes*3/2 + 12) / 4, 14, 256 << 20
	d := openGPU(t, false)
	place, kept, slow := allocate(t, d, 4*words), allocate(t, d, 4*words*rounds), allocate(t, d, 2*ballast)
	data := make([]uint32, words)
	fill := func(round int) {
		for i := range data {
			data[i] = uint32(i*rounds + round)
		}
	}
	for round := range rounds {
		fill(round)
		for range 200 {
			must(t, d.Copy(slow, slow+ballast, ballast))
		}
		if round%3 == 0 {
			must(t, d.Write(place, bytesOf(data)))
		} else {
			must(t, d.WriteFrom(place, bytesOf(data), 0, 4*words))
		}
		must(t, d.Copy(kept+device.Ptr(4*words*round), place, 4*words))
		if round == rounds/2 {
			if free, err := d.Available(); d.uploads.landingBytes.Load() == 0 && err == nil && free > 4*spareBytes {
				t.Error("no write overtook")
			}
			if _, err := d.Alloc(d.card.Bytes + 1); err == nil || d.uploads.landingBytes.Load() != 0 {
				t.Errorf("an allocation that cannot fit gave %v, and left %d bytes of landings", err, d.uploads.landingBytes.Load())
			}
		}
	}
	for round := range rounds {
		fill(round)
		if !slices.Equal(read[uint32](t, d, kept+device.Ptr(4*words*round), words), data) {
			t.Errorf("round %d saw other data", round)
		}
	}
}
