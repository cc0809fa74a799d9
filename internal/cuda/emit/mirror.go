package emit

import (
	_ "embed"

	"github.com/sherd-ml/sherd/internal/ir"
)

//go:embed kernels/mirror.cu
var mirrorSource string

// Mirror returns a launch that completes square matrices, of which each band of rows has been written from the diagonal on.
// Every row starts and ends at a multiple of 16 bytes, and a band has a multiple of 64 rows.
func Mirror(dtype ir.DType, count, size, pitch, next, band int) Launch {
	const tile = 64
	tiles := 0
	for start := 0; start < size; start += band {
		tiles += band / tile * ceilDiv(max(size-start-band, 0), tile)
	}
	var t text
	t.line("typedef %s T;", storedType(dtype))
	t.line("constexpr int TILE = %d, TILES = %d, SIZE = %d, BAND = %d;", tile, tiles, size, band)
	t.line("constexpr i64 PITCH = %d, NEXT = %d;", pitch, next)
	t.WriteString(mirrorSource)
	t.line("KERNEL(256, 1) %s(T* matrices) { mirror(matrices); }", entry)
	return Launch{Function: newFunction("mirror", t.String(), 0, 1), Blocks: count * tiles, Threads: 256}
}
