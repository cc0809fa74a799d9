package data

import (
	"errors"
	"fmt"
	"iter"
	"math"
)

// maxRanks bounds Batching.Ranks.
const maxRanks = 1 << 20

// Batching says how items are drawn and shared out. All but Rank must be the same on every rank.
type Batching struct {
	Seed  uint64 // Seeds the shuffle.
	Batch int    // Items in an update, over all ranks. It need not divide by Ranks.
	Rank  int
	Ranks int // The default is 1.
	// MicroBatch is the most rows that a rank holds at once. The default is all of its share.
	MicroBatch int
}

// A Shape is the size of a micro-batch.
type Shape struct{ Rows, Length int }

func (s Shape) tokens() int { return s.Rows * s.Length }

// A MicroBatch is the input of one forward pass. Each slice holds Rows*Length values, row after row.
// Padding has the input 0 and no target, and no other token attends to it.
type MicroBatch struct {
	Shape
	Inputs []int32
	// Targets holds the token that should follow each input, or NoTarget.
	Targets []int32
	// Positions counts from 0 within each item.
	Positions []int32
	// Starts holds the index in the row of the first token of each token's item. A token attends from there up to itself.
	Starts []int32
	// TokenIDs numbers the tokens for dropout: Seq times the item's index in the update, plus the position. It does
	// not depend on packing, ranks or micro-batches. It is 0 for padding.
	TokenIDs []int32
	// Causal is set if no row holds more than one item. Starts is then all 0 and each row's Positions are 0, 1, 2...,
	// so plain causal attention serves. It is the same for all micro-batches of a Dataset under one Batching.
	Causal bool
}

// An Update is one rank's part of an optimizer step.
type Update struct {
	// MicroBatches is never empty. Every rank gets as many, all of one shape; some may be all padding.
	MicroBatches []MicroBatch
	Items        int   // Over all ranks. Less than Batch at the end of an epoch.
	Targets      int64 // Over all ranks and micro-batches, and never 0. Divide the summed loss by it.
	Epoch        int64 // From 0.
	Next         int64 // The position of the next update.
}

// Update returns the update at a position, which counts the items consumed since the start of training and is all
// the state there is. Each epoch is a new shuffle, and its last update is short if need be, so that every item counts
// once. Ranks need not communicate, and their number does not change which items an update holds.
func (d *Dataset) Update(position int64, b Batching) (Update, error) {
	l, err := d.newLayout(b)
	if err != nil {
		return Update{}, err
	}
	if position < 0 || position > math.MaxInt64-d.count {
		return Update{}, fmt.Errorf("the data position %d is out of range", position)
	}
	return d.update(position, l, newPermutation(d.count, b.Seed, position/d.count).at)
}

// InOrder yields every item once, unshuffled, for evaluation. It stops after an error.
func (d *Dataset) InOrder(b Batching) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		l, err := d.newLayout(b)
		if err != nil {
			yield(Update{}, err)
			return
		}
		for position := int64(0); position < d.count; {
			u, err := d.update(position, l, func(i int64) int64 { return i })
			if !yield(u, err) || err != nil {
				return
			}
			position = u.Next
		}
	}
}

// UpdatesPerEpoch returns how many updates of batch items consume the data once.
func (d *Dataset) UpdatesPerEpoch(batch int) int64 {
	return ceilDiv(d.count, min(max(int64(batch), 1), d.count))
}

// LargestShape returns a shape that no micro-batch exceeds in rows or in length, for planning memory, and the value
// that Causal has.
func (d *Dataset) LargestShape(b Batching) (largest Shape, causal bool, err error) {
	l, err := d.newLayout(b)
	if err != nil {
		return Shape{}, false, err
	}
	return l.shapes[len(l.shapes)-1], l.causal, nil
}

func (d *Dataset) update(position int64, l *layout, order func(int64) int64) (Update, error) {
	if d.store.closed() {
		return Update{}, errors.New("the data is closed")
	}
	offset := position % d.count
	u := Update{Items: int(min(int64(l.Batch), d.count-offset)), Epoch: position / d.count}
	u.Next = position + int64(u.Items)
	items, lengths := make([]item, u.Items), make([]int, u.Items)
	for i := range items {
		var err error
		if items[i], err = d.item(order(offset + int64(i))); err != nil {
			return Update{}, err
		}
		lengths[i] = items[i].length
		u.Targets += int64(items[i].countTargets())
	}
	shape, rows := l.arrange(lengths)
	u.MicroBatches = make([]MicroBatch, ceilDiv(len(rows), l.Ranks*shape.Rows))
	for i := range u.MicroBatches {
		u.MicroBatches[i] = newMicroBatch(shape, l.causal)
	}
	for own, row := 0, l.Rank; row < len(rows); own, row = own+1, row+l.Ranks {
		start := 0
		for _, i := range rows[row] {
			u.MicroBatches[own/shape.Rows].place(items[i], own%shape.Rows, start, i*d.seq)
			start += lengths[i]
		}
	}
	return u, nil
}

// newMicroBatch returns one that is all padding.
func newMicroBatch(shape Shape, causal bool) MicroBatch {
	n := shape.tokens()
	m := MicroBatch{
		Shape: shape, Causal: causal, Inputs: make([]int32, n), Targets: make([]int32, n),
		Positions: make([]int32, n), Starts: make([]int32, n), TokenIDs: make([]int32, n),
	}
	counting := m.Starts // Packed padding attends to itself alone.
	if causal {
		counting = m.Positions
	}
	for i := range n {
		m.Targets[i], counting[i] = NoTarget, int32(i%shape.Length)
	}
	return m
}

func (m *MicroBatch) place(it item, row, start, firstID int) {
	for i := range it.length {
		at := row*m.Length + start + i
		m.Inputs[at], m.Targets[at] = it.inputs.at(i), it.targets.at(i)
		m.Positions[at], m.Starts[at], m.TokenIDs[at] = int32(i), int32(start), int32(firstID+i)
	}
}
