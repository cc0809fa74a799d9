package engine

import (
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/rng"
)

// Random is the session's source of seeds.
func (s *Session) Random() *rng.Generator { return &s.random }

// RandomFill fills a parameter with shape(u), where u is uniform in (0, 1).
func (p *Param) RandomFill(d rng.Distribution) memory.Fill {
	return p.Session().random.Fill(p.ordinal, d)
}

// Journal is where the compiled call, if there is one, notes its changes of the random state.
func (c *Context) Journal() *rng.Journal {
	if c.trace == nil {
		return nil
	}
	return &c.trace.draws
}

// EndUpdate moves the random state on to the next update, unless the call fails.
func (c *Context) EndUpdate() { c.session.random.EndUpdate(c.Journal()) }

// NoteOwnUpdate tells the random state of a parameter that the user's code has changed, unless the call fails.
func (c *Context) NoteOwnUpdate() { c.session.random.NoteOwnUpdate(c.Journal()) }

// Stream is that of the goroutine's draws. An evaluation has its own, and so leaves training as it was.
func (c *Context) Stream() rng.Kind {
	if c.drawsApart {
		return rng.Evaluation
	}
	return rng.Training
}
