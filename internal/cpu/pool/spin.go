package pool

// Relax waits for under a microsecond, leaving the core's units to a thread that shares it. Unlike a Backoff, it never gives the core up.
func Relax() {
	for range 8 {
		relax()
	}
}
