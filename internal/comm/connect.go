package comm

import (
	"fmt"

	"github.com/sherd-ml/sherd/internal/comm/transport"
	"github.com/sherd-ml/sherd/internal/device"
)

type engines struct{}

func (j *Job) closeEngines() error { return nil }

func checkTransport(name string, onGPU bool) error {
	if name != "" && name != "local" || onGPU {
		return fmt.Errorf("transport %q is not available", name)
	}
	return nil
}

func (g *Group) connect(name string, _ device.GPU) error {
	if _, err := g.sequence.Exchange(fmt.Sprint("the forming of group ", g.ranks), nil); err != nil {
		return err
	}
	c := g.job.client
	g.name, g.transport = "local", g.job.registry.Join(&transport.Group{
		Rank: g.rank, Ranks: g.ranks, Serial: g.sequence.Serial(), Failed: c.Failed(), Err: c.Err,
	})
	return nil
}
