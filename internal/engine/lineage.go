package engine

import (
	"math"

	"github.com/sherd-ml/sherd/internal/ir"
)

// lineage says what a value follows from, through no variable. It tells which values may differ between ranks, and why.
type lineage uint8

const (
	drawn    lineage = 1 << iota // a random draw
	ofRows                       // data from the host, with its rows still apart
	ofMean                       // see MeanOf
	ofTotal                      // a sum or a maximum over such rows
	ofTally                      // a state that holds such a total, of this rank's rows alone
	ofSource                     // see Source
)

// Source is what some data from the host looked like, by which ranks can compare it. A later one has a greater Serial.
type Source struct {
	Serial    uint64
	Hash      uint32
	Sum, Norm float64
}

// Source is the newest that the value follows from, through no collective, or nil.
func (v *Value) Source() *Source {
	if v.lineage&ofSource == 0 {
		return nil
	}
	return v.source
}

// FromSource gives a new value one.
func (v *Value) FromSource(s *Source) *Value {
	v.lineage, v.source = v.lineage|ofSource, s
	return v
}

// IsDrawn reports whether the value depends on a random draw.
func (v *Value) IsDrawn() bool { return v.lineage&drawn != 0 }

// IsOfRows reports whether the value depends on data from the host, whose rows it keeps apart.
func (v *Value) IsOfRows() bool { return v.lineage&ofRows != 0 }

// AsDrawn notes that a new value is a seed.
func (v *Value) AsDrawn() *Value {
	v.lineage |= drawn
	return v
}

// MeanOf is the number of rows of a mean that the value follows from element by element, and from no single row, or zero.
func (v *Value) MeanOf() int { return int(v.meanOf) }

// NoteMeanOf says that a new value is a mean of so many rows.
func (v *Value) NoteMeanOf(rows int) {
	v.lineage, v.meanOf = v.lineage&^ofRows|ofMean, int32(min(rows, math.MaxInt32))
}

// NoteTotal says that a new value is a sum or a maximum over rows.
func (v *Value) NoteTotal() {
	if v.IsOfRows() {
		v.lineage = v.lineage&^ofRows | ofTotal
	}
}

// IsTotal reports whether the value follows from totals over this rank's rows, and from no single row.
func (v *Value) IsTotal() bool { return v.lineage&(ofTotal|ofTally) != 0 }

// NoteTally says that a new value is read from a state that holds such a total. An op that applies it to rows fails with the refusal.
func (v *Value) NoteTally(refusal *error) {
	v.lineage |= ofTally
	v.session.tally.Store(refusal)
}

// descend gives a result its lineage, from that of all its operands together.
func (c *Context) descend(op ir.Op, result *Value, in []*Value, all lineage) {
	if op.IsCollective() {
		all &= drawn
	}
	for _, v := range in {
		if s := v.Source(); s != nil && (result.source == nil || s.Serial > result.source.Serial) {
			result.source = s
		}
	}
	if all&ofRows != 0 {
		if all&ofTally != 0 {
			c.FailOn(op.String(), in, "%w", *c.session.tally.Load())
		}
		all &^= ofMean | ofTotal
	}
	result.lineage = all &^ ofMean
	if all&ofMean != 0 && (op.IsElementwise() || op.Class() == ir.Join || op.IsView() && result.of.Elements() <= in[0].of.Elements()) {
		result.lineage = all
		for _, v := range in {
			result.meanOf = max(result.meanOf, v.meanOf)
		}
	}
}
