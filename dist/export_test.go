package dist

// Throttle slows a group's collectives down.
func (g *Group) Throttle(bytesPerSecond float64) error { return g.comm.Throttle(bytesPerSecond) }
