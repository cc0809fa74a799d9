//go:build !linux

package control

import "net"

// limitSilence does nothing here, so a dead host is found by the freeze time-out.
func limitSilence(net.Conn) {}
