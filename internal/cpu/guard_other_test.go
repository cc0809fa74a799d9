//go:build !linux && !darwin

package cpu

import "github.com/sherd-ml/sherd/internal/device"

func withGuardPages(d device.Device) device.Device { return d }
