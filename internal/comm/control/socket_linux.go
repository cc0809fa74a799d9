package control

import (
	"net"

	"golang.org/x/sys/unix"
)

// limitSilence ends a connection to another host once that host's kernel has acknowledged nothing for a few seconds.
// This tells a dead host from a frozen process, whose kernel still answers.
func limitSilence(conn net.Conn) {
	const milliseconds = 7000
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return
	}
	if peer, ok := tcp.RemoteAddr().(*net.TCPAddr); !ok || peer.IP.IsLoopback() {
		return
	}
	if raw, err := tcp.SyscallConn(); err == nil {
		// Without it, the freeze time-out still applies.
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, milliseconds)
		})
	}
}
