package train

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/dist"
	placing "github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/models"
)

// Tensor and context ranks run the same step on the same micro-batches. Tensor parallelism is marks on a model's matrices, and
// context parallelism a mark on its input. The compiler does the rest.

// together is the mesh of those ranks, or nil if this one is alone.
func (g *grid) together() *dist.Mesh {
	names := g.present(contextAxis, tensorAxis)
	if names == nil {
		return nil
	}
	return g.mesh.Sub(names...)
}

// split puts a module on that mesh.
func (t *Trainer) split(module any) error {
	mesh := t.ranks.together()
	if mesh == nil {
		return nil
	}
	var marks dist.Marks
	if m, isModel := module.(*models.Model); isModel && t.recipe.TensorRanks > 1 {
		marks = m.Marks(mesh, tensorAxis)
	}
	return mesh.Place(module, marks)
}

// byPosition gives each context rank a part of a tensor [row, position], which may be nil.
func (t *Trainer) byPosition(x *sherd.Tensor) *sherd.Tensor {
	if x == nil || t.recipe.ContextRanks <= 1 {
		return x
	}
	mesh := t.ranks.together()
	placements := make([]dist.Placement, len(mesh.Dims()))
	placements[0] = dist.Sharded(1)
	return mesh.Lay(x, placements...)
}

// leastCount is the least count of tokens, or of targets, that compiles to the plan of all larger ones.
func (t *Trainer) leastCount() int {
	_, ranks := t.ranks.at(contextAxis, tensorAxis)
	return placing.LeastRows(ranks)
}

// padded lengthens a packed row to the least count, by one more example.
func (t *Trainer) padded(rows data.MicroBatch) data.MicroBatch {
	if t.leastCount() == leastRows {
		return rows
	}
	more := max(t.leastCount()-rows.Length, 0)
	pad := func(values []int32, with int32) []int32 {
		return slices.Concat(values, slices.Repeat([]int32{with}, more))
	}
	rows.Inputs, rows.Targets, rows.TokenIDs = pad(rows.Inputs, 0), pad(rows.Targets, data.NoTarget), pad(rows.TokenIDs, -1)
	rows.Positions, rows.Starts = pad(rows.Positions, 0), pad(rows.Starts, int32(rows.Length))
	rows.Lengths, rows.Length = append(slices.Clip(rows.Lengths), more), rows.Length+more
	rows.Budget.Items++
	return rows
}

func (j *job) warnOfFewHeads(c models.Config) {
	if j.TensorRanks > c.Heads {
		j.monitor.warnf("--tp is %d, but the model has %s, so the further ranks make attention no faster", j.TensorRanks, count(int64(c.Heads), "head"))
	}
}
