package engine

// RequireBoundary fails if a module that needs its boundary runs outside it. A layer with no parameter calls it, since
// no read of one would tell.
func (c *Context) RequireBoundary(key any) {
	if m := c.session.FindModule(key); m != nil && m.need() != "" && c.entryOf(m) == nil {
		c.FailOn("forward", nil, "%s has %s, so it must be called through nn.Call", m.Name(), m.need())
	}
}
