package cuda

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/freemem"
)

func (d *gpu) Alloc(bytes int64) (p device.Ptr, err error) {
	if bytes < 0 {
		return 0, fmt.Errorf("cannot allocate %d bytes of GPU memory", bytes)
	}
	err = d.locked(func() error {
		if err := d.makeRoom(bytes); err != nil {
			return err
		}
		address, err := d.alloc(bytes)
		p = device.Ptr(address)
		if err == nil {
			d.allocated[p] = true
		}
		return err
	})
	return p, err
}

func (d *gpu) alloc(bytes int64) (uintptr, error) {
	if bytes <= d.card.Bytes {
		if p, err := d.driver.Alloc(max(bytes, 1)); !nv.IsOutOfMemory(err) {
			return p, err
		}
	}
	free, _ := d.available()
	return 0, fmt.Errorf("out of GPU memory: %s more is needed, and %s has %s free of %s",
		formatBytes(bytes), d.card.Name, formatBytes(free), formatBytes(d.card.Bytes))
}

// Free waits for the work issued so far. Its errors are those of a lost context, which the next call reports.
func (d *gpu) Free(p device.Ptr, _ int64) {
	_ = d.use(func() error {
		d.issuing.Lock()
		delete(d.allocated, p)
		d.issuing.Unlock()
		defer d.driver.Free(uintptr(p))
		return d.drain()
	})
}

func (d *gpu) Available() (free int64, err error) {
	err = d.use(func() (err error) {
		free, err = d.available()
		free += d.uploads.landingBytes.Load()
		return err
	})
	return free, err
}

func (d *gpu) available() (int64, error) {
	if d.card.Integrated {
		return freemem.Available() // the driver counts the host's cached files as taken
	}
	return d.driver.Available()
}

func (d *gpu) Copy(dst, src device.Ptr, bytes int64) error {
	if bytes < 0 {
		return fmt.Errorf("cannot copy %d bytes", bytes)
	}
	if bytes == 0 || dst == src {
		return nil
	}
	return d.issue(func() error { return d.driver.Copy(uintptr(dst), uintptr(src), bytes, d.live.compute) })
}

func formatBytes(n int64) string { return humanize.IBytes(uint64(n)) }
