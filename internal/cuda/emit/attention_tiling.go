package emit

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// The kernels of attention.
const (
	attendForward   = "forward"
	attendByQueries = "backward_by_queries"
	attendByKeys    = "backward_by_keys"
	attendAtOnce    = "backward_at_once"
)

// tiling has the constants that tiles.cu is given.
type tiling struct {
	padded, warps, roles, step, parts int
	panels, writesSlopes              bool
	together                          int // how many blocks a multiprocessor should have registers for
}

func (s tiling) shared(dtype ir.DType, body string) int {
	pitch, bytes, owned := s.padded*dtype.Size()+16, 0, 2
	if s.panels {
		pitch, bytes = pitch-16, 1024
	}
	square := 16 * s.warps * (s.step*dtype.Size() + 16)
	switch body {
	case attendForward:
		owned = 1
	case attendAtOnce:
		return 4*s.step*pitch + 2*square
	case attendByQueries:
		if s.writesSlopes {
			bytes += square
		}
	case attendByKeys:
		bytes += 2*s.step*noteBytes + (s.roles-1)*16*s.warps*s.step*4
	}
	return bytes + (16*s.warps*owned+4*s.step)*pitch
}

// tilingOf chooses tiles that fit a thread's registers and the card's shared memory.
func tilingOf(a *plan.Attention, body string, arch Arch) (s tiling, fits bool) {
	const (
		mostColumns = 256     // of a result that one warp sums
		staticRoom  = 2 << 10 // the least that Arch.sharedBytes leaves
	)
	parts := ceilDiv(a.Size, mostColumns)
	s = tiling{padded: ceilDiv(a.Size, 16*parts) * 16 * parts, warps: 4, roles: 1, step: 32, parts: parts, together: 1}
	s.writesSlopes = a.BiasGrad && body != attendByKeys
	if body == attendAtOnce {
		s.step, s.together = 64, min(256/max(s.padded, 64), 4)
		return s, true
	}
	if body == attendByKeys && 2*s.padded > mostColumns {
		s.roles = 2
	}
	if a.DType == ir.BFloat16 {
		// Hopper's products take whole panels, and tiles of 64 rows, for which the gradient of a still larger head has no room.
		s.step, s.panels = 64, arch == 90 && a.Size > 32 && (parts == 1 || a.Size <= 512 && body == attendForward)
		if s.panels {
			s.padded = ceilDiv(a.Size, 64*parts) * 64 * parts
		}
		// Blocks that share a multiprocessor hide each other's softmax. Where shared memory holds only one, it has more warps.
		switch {
		case s.padded <= 64:
			s.together = 3
			if body == attendByQueries && s.padded == 64 && a.HasBias && !HasPadding(a) || body == attendByKeys && (s.panels && a.HasDropout || s.padded == 64 && a.HasBias && !HasPadding(a)) { // a third block would leave it too few registers
				s.together = 2
			}
			if s.padded <= 32 && body == attendForward {
				s.together = 4
			}
			if s.panels && body == attendForward && !a.HasBias && !a.HasDropout {
				s.step = 128
			}
		case s.padded <= 128:
			s.together = 2
			if !s.panels && body == attendByKeys {
				s.step = 32
			}
		case s.roles == 1 && a.Queries > 64:
			s.warps = 8
		}
	}
	for room := arch.sharedBytes(); s.shared(a.DType, body) > room; {
		switch {
		case s.step > 32:
			s.step /= 2
		case s.warps > 4:
			s.warps /= 2
		case s.step > 16:
			s.step /= 2
		case s.warps > 1:
			s.warps /= 2
		case s.roles > 1:
			s.roles = 1
		case room == arch.sharedBytes():
			room += staticRoom - 64 // the static arrays of one warp are tiny, and heads of 512 need the rest on small cards
		default:
			return s, false
		}
	}
	return s, true
}
