// Package draw gives each random op its seeds and the ids of its rows, from the session's random state in package rng.
package draw

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/rng"
)

// region is what WithRowIDs and WithSeed have put in force, and Alike. Any may be nil.
type region struct {
	rows   *rowIDs
	seeded *seeded
	alike  *alike
}

func regionOf(c *engine.Context) region {
	r, _ := c.Draws.(region)
	return r
}

// Repeater is an engine.Stager whose function is called several times, with the same draws. next makes a new one.
type Repeater interface {
	Repeat(c *engine.Context, next func() Choice) Choice
}

// RowIDs counts the row ids that are in force.
func RowIDs(c *engine.Context) int {
	if rows := regionOf(c).rows; rows != nil {
		return rows.ids.Type().Elements()
	}
	return 0
}

// rowIDs are the ids of the rows of a forward pass, whose draws are numbered from zero.
type rowIDs struct {
	ids      *engine.Value
	draws    uint64
	round    [2]uint64 // by stream, from its first draw on
	hasRound [2]bool
	renamed  []byte // in training, the ids with others for rows that have had the round, or nil if none has
}

// WithRowIDs calls a forward pass, in which the leading dimensions of every random tensor are rows with these ids.
func WithRowIDs(c *engine.Context, ids *engine.Value, f func()) {
	c.Use("row ids", ids)
	if !ids.Type().DType.IsInt() {
		c.FailOn("row ids", []*engine.Value{ids}, "they must be integers")
	}
	c.Within(func() {
		c.Draws = region{&rowIDs{ids: c.Cast(ids, ir.Int32).(*engine.Value)}, regionOf(c).seeded, regionOf(c).alike}
		f()
	})
}

// Choice is what the random state has decided of one random op.
type Choice struct {
	key     uint64
	first   int32  // without row ids, that of the first row
	renamed []byte // with them, others to use, or nil
}

// seeded is a region whose draws follow from a seed of its own.
type seeded struct{ seed, draws uint64 }

// WithSeed calls f, whose draws neither depend on the session's random state nor change it.
func WithSeed(c *engine.Context, seed uint64, f func()) {
	c.Within(func() { c.Draws = region{regionOf(c).rows, &seeded{seed: seed}, regionOf(c).alike}; f() })
}

func (s *seeded) next(random *rng.Generator, shape ir.Shape) Choice {
	s.draws++
	d := Choice{key: rng.Key(s.seed, s.draws)}
	if share, _ := random.Share(); shape.Rank() > 0 {
		d.first = int32(share * shape.Dim(0))
	}
	return d
}

// alike is the draws of the first of several calls, and how many of them the present call has taken.
type alike struct {
	choices []Choice
	taken   int
}

// Alike calls f several times. The later calls get the draws of the first, so the random state moves on as for one.
func Alike(c *engine.Context, calls int, f func(call int)) {
	c.Within(func() {
		r := regionOf(c)
		r.alike = new(alike)
		c.Draws = r
		for call := range calls {
			r.alike.taken = 0
			f(call)
		}
	})
}

func (a *alike) next(fresh func() Choice) Choice {
	if a == nil {
		return fresh()
	}
	if a.taken == len(a.choices) {
		a.choices = append(a.choices, fresh())
	}
	a.taken++
	return a.choices[a.taken-1]
}

// Next returns the operands of the next random op on a shape: row ids, and two seeds.
func Next(c *engine.Context, shape ir.Shape) (ids, seed0, seed1 *engine.Value) {
	rows := regionOf(c).rows
	if rows != nil {
		if n := rows.ids.Type().Rank(); n > shape.Rank() || !slices.Equal(rows.ids.Type().Slice(), shape.Slice()[:n]) {
			c.FailOn("random draw", nil, "the shape %s does not begin with that of the row ids, %s", shape, rows.ids.Type().Shape)
		}
	}
	d := regionOf(c).alike.next(func() Choice {
		if r, ok := c.Stager.(Repeater); ok {
			return r.Repeat(c, func() Choice { return choose(c, shape) })
		}
		return choose(c, shape)
	})
	switch {
	case d.renamed != nil:
		ids = c.From(*rows.ids.Type(), d.renamed)
	case rows != nil:
		ids = rows.ids
	case shape.Rank() == 0:
		ids = c.Scalar(ir.Int32, float64(d.first))
	default:
		rows := c.With(ir.Iota, ir.Attrs{Shape: shape.Axes(0, 1)})
		ids = c.Add(rows, c.Spread(c.Scalar(ir.Int32, float64(d.first)), rows)).(*engine.Value)
	}
	seed0, seed1 = c.Scalar(ir.Int32, float64(int32(d.key))), c.Scalar(ir.Int32, float64(int32(d.key>>32)))
	return ids, seed0.AsDrawn(), seed1
}

// choose moves the random state on. The first draw of a kind under row ids takes their round.
func choose(c *engine.Context, shape ir.Shape) (d Choice) {
	kind, rows, random := c.Stream(), regionOf(c).rows, c.Session().Random()
	if seeded := regionOf(c).seeded; seeded != nil {
		return seeded.next(random, shape)
	}
	if rows == nil {
		count := 0
		if shape.Rank() > 0 {
			count = shape.Dim(0)
		}
		d.key, d.first = random.ByPlace(c.Journal(), kind, count)
		return d
	}
	before := *rows // the ids may be from outside a compiled call
	c.OnFailure(func() { *rows = before })
	if !rows.hasRound[kind] && !c.Session().IsFake() {
		ids := make([]int32, rows.ids.Type().Elements())
		c.Foresee("row ids are read", rows.ids, engine.Bytes(ids))
		round, renamed := random.TakeRound(c.Journal(), kind, ids)
		rows.round[kind], rows.hasRound[kind] = round, true
		if renamed {
			rows.renamed = engine.Bytes(ids)
		}
	}
	if kind == rng.Training {
		d.renamed = rows.renamed
	}
	d.key = random.ByID(kind, rows.round[kind], rows.draws)
	rows.draws++
	return d
}
