//go:build unix

package dense

import (
	"math/rand/v2"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/devicetest"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// givingDevice has products give parts away at random moments, which real threads do too seldom for a test.
type givingDevice struct {
	*strictDevice
	rng   *rand.Rand
	gifts int
}

func (d *givingDevice) Load(p *plan.Plan) (device.Program, error) {
	each, err := newProduct(p.Steps[0].Kernel.(*plan.MatMul), d.machine)
	return &strictProgram{device: d.strictDevice, step: p.Steps[0], kernel: givingProduct{each, d}}, err
}

type givingProduct struct {
	*product
	device *givingDevice
}

// Run plays all the workers on one thread. A gift is done at once, and may be shared further.
func (p givingProduct) Run(team *pool.Team, args []device.Ptr, _ device.Ptr, live int) {
	p.giftWork = 1
	j := p.jobs.Get().(*productJob)
	j.prepare(liveSize(&p.MatMul, live), 1)
	j.team, j.aBase, j.bBase, j.cBase, j.relays = team, uintptr(args[0]), uintptr(args[1]), uintptr(args[2]), true
	r := j.relay
	r.start(team.Size(), 0)
	var run func(b block)
	run = func(b block) {
		now := b.sized(band{k: b.firstK})
		for b.packBand(&now); now.depth > 0; {
			asks := p.device.rng.IntN(4) == 0
			for worker := 1; worker < team.Size() && asks; worker++ {
				if !r.states[worker].CompareAndSwap(working, asking) {
					continue
				}
				j.give(&b, &now)
				if r.states[worker].Load() == given {
					p.device.gifts++
					run(r.gifts[worker])
				}
				r.states[worker].Store(working)
				break
			}
			next := b.after(now)
			b.runBand(&now, &next)
			now = next
		}
	}
	for task := range j.down * j.across {
		run(j.newBlock(0, j.regionOf(task)))
	}
}

func TestGivenPartsKeepTheirBits(t *testing.T) {
	eachMachine(t, func(t *testing.T, strict device.Device) {
		d := &givingDevice{strictDevice: strict.(*strictDevice), rng: rand.New(rand.NewPCG(1, 2))}
		alone, several := d.pools[0], d.pools[len(d.pools)-1]
		d.pools = []*pool.Pool{alone, several, several}
		for _, shape := range testenv.Sample(2, [][3]int{{251, 43, 420}, {301, 90, 120}, {150, 14, 801}, {40, 100, 400}}) {
			for transposed := range 4 {
				for _, in := range []ir.DType{ir.Float32, ir.BFloat16} {
					devicetest.MatMulCase(t, d, d.rng, devicetest.RandomMatMul(d.rng, 1, shape[0], shape[1], shape[2], in, transposed))
				}
			}
		}
		if d.gifts == 0 {
			t.Error("nothing was given")
		}
	})
}
