package nccl

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/sherd-ml/sherd/internal/comm/transport"
	"github.com/sherd-ml/sherd/internal/device"
)

// Layout is where a job's ranks run.
type Layout struct {
	OneHost    bool
	OneProcess bool
}

// Join returns this rank's end of a group whose tensors are on the GPU. A group of one needs no NCCL.
func Join(g *transport.Group, gpu device.GPU, layout Layout) (transport.Transport, error) {
	ctx, err := contextOf(gpu)
	if err != nil {
		return nil, err
	}
	if g.Size() == 1 {
		return alone{ctx.driver}, nil
	}
	cards, err := g.Exchange("the naming of GPUs", []byte(gpu.Identity()))
	if err != nil {
		return nil, err
	}
	if err := configure(g.Ranks[g.Rank], hasRepeats(cards), layout); err != nil {
		return nil, err
	}
	lib, err := loadLibrary()
	if err != nil {
		return nil, err
	}
	var id []byte
	if g.Rank == 0 {
		if err := <-ctx.start(func() (err error) { id, err = lib.newID(); return err }); err != nil {
			return nil, err
		}
	}
	ids, err := g.Exchange("the start of NCCL", id)
	if err != nil {
		return nil, err
	}
	c := &communicator{
		Group: g, library: lib, context: ctx, gpu: gpu,
		turn: make(chan struct{}, 1), closing: make(chan struct{}), ended: make(chan error, 1),
	}
	select {
	case err = <-ctx.start(func() (err error) { c.handle, err = lib.connect(ids[0], g.Rank, g.Size()); return err }):
	case <-g.Failed:
		return nil, g.Err()
	}
	if err != nil {
		return nil, g.Suspect(err)
	}
	go c.watch()
	return c, nil
}

func hasRepeats(cards [][]byte) bool {
	for i, card := range cards {
		if slices.ContainsFunc(cards[:i], func(other []byte) bool { return slices.Equal(card, other) }) {
			return true
		}
	}
	return false
}

// settings is what this process told NCCL, which reads its environment only once.
var settings struct {
	sync.Mutex
	made, posing bool
}

// configure sets those of NCCL's variables that the user has not. NCCL refuses two ranks of one host on one card, so
// ranks that share a card each pose as a host, and talk through sockets.
func configure(rank int, sharedCard bool, layout Layout) error {
	settings.Lock()
	defer settings.Unlock()
	switch {
	case sharedCard && layout.OneProcess:
		return errors.New("ranks in one process cannot share a GPU; start them as processes")
	case sharedCard && settings.made && !settings.posing:
		return errors.New("ranks can share a GPU only if they do so in the first group that they form on it")
	case settings.made:
		return nil
	}
	settings.made, settings.posing = true, sharedCard
	values := map[string]string{}
	if sharedCard {
		values = map[string]string{
			"NCCL_HOSTID": fmt.Sprint("sherd-rank-", rank), "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none",
		}
	}
	if layout.OneHost {
		values["NCCL_SOCKET_IFNAME"] = "lo"
	}
	for name, value := range values {
		if os.Getenv(name) == "" {
			if err := os.Setenv(name, value); err != nil {
				return err
			}
		}
	}
	return nil
}
