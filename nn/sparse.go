package nn

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/internal/sparse"
)

// NewSparseEmbedding is NewEmbedding for a large table. Its gradient lists the rows that were looked up, and optim's
// SparseAdam, Adagrad and plain SGD touch only those, so a step takes no longer on a larger table.
//
// dist.Shard cuts it by rows and never gathers it. The ranks that share it then look it up together, in the same order.
func NewSparseEmbedding(s *sherd.Session, count, width int) *Embedding {
	e := NewEmbedding(s, count, width)
	sparse.Make(bridge.Param(e.Weight))
	return e
}

// lookUp is Forward for a caller that ignores the ids where a mask of their shape, which may be nil, is false.
func (e *Embedding) lookUp(ids, mask *sherd.Tensor) *sherd.Tensor {
	p := bridge.Param(e.Weight)
	if !p.IsSparse() {
		rows := weightOf(e, e.Weight).Take(0, ids)
		if e.padding == nil {
			return rows
		}
		return sherd.Where(ids.Equal(sherd.Scalar(ids.Session(), *e.padding)).Unsqueeze(-1), rows.Detach(), rows)
	}
	engine.For("embedding", value(ids))
	c := p.Session().Context()
	if boundary.IsTied(p) {
		boundary.Require(c, e)
	}
	rows := tensor(shard.LookUp(c, p, value(ids), value(mask)))
	return rows.Reshape(append(ids.Shape(), rows.Dim(1))...)
}
