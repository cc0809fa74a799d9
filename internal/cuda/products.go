package cuda

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// productShape is one call of cuBLASLt. It holds the bound of a size that varies.
type productShape struct {
	nv.Product
	varies  plan.Extent
	skipped int // the matrices of a varying batch that earlier calls take
}

// at returns the call for a live size, and whether it has any work.
func (s productShape) at(live int) (nv.Product, bool) {
	switch s.varies {
	case plan.Rows:
		s.M = live
	case plan.Depth:
		s.K = live
		if ir.IsFP8(s.A.DType) { // whose transposed copies end with zeros
			s.K = roundUp(live, fp8Unit)
		}
	case plan.Batch:
		s.Batch = min(live-s.skipped, s.Batch)
	}
	return s.Product, s.Batch > 0
}

// method is a call that is ready to run.
type method struct {
	described *nv.Described
	algorithm nv.Algorithm
}

type product struct {
	productShape
	bytes [3]int // at least what A, B and C span

	method // of a fixed product

	// The rest is for a varying one. Once it is loaded, the lock on issuing guards it.
	bySize           map[int]method // for recent sizes
	byOctave, byBand map[int]nv.Algorithm
}

func (p *product) destroy() {
	if p.described != nil {
		p.described.Destroy()
	}
	for _, m := range p.bySize {
		m.described.Destroy()
	}
	clear(p.bySize)
}

func (p *product) flops() float64 {
	return 2 * float64(p.Batch) * float64(p.M) * float64(p.N) * float64(p.K)
}

type productKey struct {
	productShape
	tuned bool
}

// productSet holds a device's products, with their algorithms.
type productSet struct {
	library    *nv.CublasLt
	multiplier *nv.Multiplier
	chosen     map[productKey]*product
}

const (
	// Timing pays only for a product of some size, in a plan that looks like a step to be repeated.
	fewestTunedFLOPs = 1e8
	fewestTunedSteps = 16
	candidates       = 8
	// A product that varies is timed at several sizes, so all its uses together must be this share of the plan's products.
	leastTunedShare = 0.01
)

// loadProducts replaces the actions' products by ones that are ready to run.
func (d *gpu) loadProducts(steps [][]action) error {
	t := &tuner{gpu: d}
	defer t.close()
	shares := sharesOf(steps)
	for i, actions := range steps {
		for n, a := range actions {
			if a.product == nil {
				continue
			}
			tuned := !d.options.Deterministic && len(steps) >= fewestTunedSteps && a.product.flops() >= fewestTunedFLOPs &&
				(a.product.varies == plan.Fixed || shares[a.product.productShape] >= leastTunedShare)
			ready, err := d.loadProduct(a.product, tuned, t)
			if err != nil {
				return fmt.Errorf("step %d of the plan, a %d×%d×%d product: %w", i, a.product.M, a.product.K, a.product.N, err)
			}
			actions[n].product = ready
		}
	}
	return nil
}

func sharesOf(steps [][]action) map[productShape]float64 {
	shares, total := map[productShape]float64{}, 0.0
	for _, a := range slices.Concat(steps...) {
		if p := a.product; p != nil {
			shares[p.productShape], total = shares[p.productShape]+p.flops(), total+p.flops()
		}
	}
	for shape := range shares {
		shares[shape] /= total
	}
	return shares
}

func (d *gpu) loadProduct(p *product, tuned bool, t *tuner) (_ *product, err error) {
	set, key := &d.products, productKey{p.productShape, tuned}
	if known := set.chosen[key]; known != nil {
		return known, nil
	}
	if set.multiplier == nil {
		if set.multiplier, err = set.library.NewMultiplier(); err != nil {
			return nil, err
		}
		set.chosen = map[productKey]*product{}
	}
	if p.varies != plan.Fixed {
		if tuned {
			if err := d.tuneOctaves(p, t); err != nil {
				return nil, err
			}
		}
		p.bySize, p.byBand, set.chosen[key] = map[int]method{}, map[int]nv.Algorithm{}, p
		return p, nil
	}
	if p.described, err = set.multiplier.Describe(p.Product); err != nil {
		return nil, err
	}
	if err = d.chooseAlgorithm(p, tuned, t); err != nil {
		p.described.Destroy()
		return nil, err
	}
	set.chosen[key] = p
	return p, nil
}

func (d *gpu) chooseAlgorithm(p *product, tuned bool, t *tuner) error {
	key := keyOf(d.card.Name, d.card.Bytes, d.products.library.Version(), scratchBytes, p.Product)
	most := 1
	if tuned {
		if _, err := binary.Decode(d.cache.get(key), binary.LittleEndian, &p.algorithm); err == nil {
			return nil
		}
		most = candidates
	}
	algorithms, err := p.described.Candidates(most, scratchBytes)
	if err != nil {
		return err
	}
	p.algorithm = algorithms[0]
	if !tuned {
		return nil
	}
	best, err := t.fastest(p.contest(algorithms))
	p.algorithm = algorithms[best]
	if err != nil {
		d.notify("tuning", fmt.Sprintf("some matrix products use cuBLASLt's first guess, because they could not be timed: %v", err))
		return nil
	}
	saved, err := binary.Append(nil, binary.LittleEndian, p.algorithm)
	d.cache.put(key, saved)
	return err
}

func (set *productSet) close() {
	for _, p := range set.chosen {
		p.destroy()
	}
	if set.multiplier != nil {
		set.multiplier.Close()
	}
}
