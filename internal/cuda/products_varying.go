package cuda

import (
	"math/bits"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/plan"
)

const (
	// mostSizes bounds the descriptions that a varying product keeps. They are only in the host's memory.
	mostSizes = 256
	// tunedOctaves is how many powers of two, from the bound down, are timed. All timing is done as a plan loads.
	tunedOctaves  = 3
	bandsInOctave = 32
)

func (s productShape) bound() int {
	return [...]int{plan.Rows: s.M, plan.Depth: s.K, plan.Batch: s.skipped + s.Batch}[s.varies]
}

// octaveOf is the exponent of the least power of two that holds a size.
func octaveOf(size int) int { return bits.Len(uint(size - 1)) }

// tuneOctaves times a varying product in the middle of each octave. It keeps the algorithms that beat the library's
// first choice, which has the advantage of knowing each size.
func (d *gpu) tuneOctaves(p *product, t *tuner) error {
	bound := p.bound()
	p.byOctave = map[int]nv.Algorithm{}
	for octave := octaveOf(bound); octave > max(octaveOf(bound)-tunedOctaves, 0) && p.skipped == 0; octave-- {
		middle := product{bytes: p.bytes}
		middle.Product, _ = p.at((1<<(octave-1) + min(1<<octave, bound) + 1) / 2)
		if middle.flops() < fewestTunedFLOPs {
			break
		}
		first, err := d.products.firstChoice(middle.Product)
		if err != nil {
			return err
		}
		middle.described = first.described
		err = d.chooseAlgorithm(&middle, true, t)
		middle.destroy()
		if err != nil {
			return err
		}
		if middle.algorithm != first.algorithm {
			p.byOctave[octave] = middle.algorithm
		}
	}
	return nil
}

// multiply enqueues a product on the addresses of A, B, C and any bias or, in FP8, factor.
func (d *gpu) multiply(p *product, live int, at []uintptr, on nv.Stream) (err error) {
	m := p.method
	if p.varies != plan.Fixed {
		if _, hasWork := p.at(live); !hasWork {
			return nil
		}
		if m, err = d.products.methodAt(p, live); err != nil {
			return err
		}
	}
	if len(at) > 3 {
		set := m.described.ScaleBy
		if p.Biased {
			set = m.described.BiasBy
		}
		if err := set(at[3]); err != nil {
			return err
		}
	}
	return m.described.Run(&m.algorithm, at[0], at[1], at[2], d.scratch, scratchBytes, on)
}

// methodAt describes a varying product at a size. Its algorithm does not depend on which sizes came before.
func (set *productSet) methodAt(p *product, live int) (m method, err error) {
	if known, has := p.bySize[live]; has {
		return known, nil
	}
	if m.algorithm, err = set.likelyAlgorithm(p, live); err != nil {
		return m, err
	}
	exact, _ := p.at(live)
	if m.described, err = set.multiplier.Describe(exact); err != nil {
		return m, err
	}
	if !m.described.Accepts(&m.algorithm, scratchBytes) {
		m.described.Destroy()
		if m, err = set.firstChoice(exact); err != nil {
			return m, err
		}
	}
	if len(p.bySize) == mostSizes {
		p.destroy()
	}
	p.bySize[live] = m
	return m, nil
}

// likelyAlgorithm is the one that was timed for a size's octave, or else the library's first choice for the top of its
// band. Asking takes as long as ten launches, so it is not done for every size.
func (set *productSet) likelyAlgorithm(p *product, live int) (nv.Algorithm, error) {
	if tuned, has := p.byOctave[octaveOf(live)]; has {
		return tuned, nil
	}
	top := min(roundUp(live, max(1<<octaveOf(live)/2/bandsInOctave, 1)), p.bound())
	if _, has := p.byBand[top]; !has {
		call, _ := p.at(top)
		first, err := set.firstChoice(call)
		if err != nil {
			return first.algorithm, err
		}
		first.described.Destroy()
		p.byBand[top] = first.algorithm
	}
	return p.byBand[top], nil
}

func (set *productSet) firstChoice(p nv.Product) (method, error) {
	described, err := set.multiplier.Describe(p)
	if err != nil {
		return method{}, err
	}
	algorithms, err := described.Candidates(1, scratchBytes)
	if err != nil {
		described.Destroy()
		return method{}, err
	}
	return method{described, algorithms[0]}, nil
}
