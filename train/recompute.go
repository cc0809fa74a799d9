package train

import (
	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	placing "github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/nn"
)

// repeats reports whether the backward pass runs a block again, whatever the budget. Selective recomputation so repeats half of the
// products, as torchtitan's does. That takes every other product of a block, which here would mean parts of fused ones.
func (s Setup) repeats(block int) bool {
	return s.Recompute == "full" || s.Recompute == "selective" && block%2 == 0
}

// isDear tells the results that selective recomputation keeps: they are small beside the time that it takes to get them.
func isDear(op ir.Op, result *engine.Value) bool {
	return op == ir.Attention || op == ir.DeltaRule || placing.HasTerms(result)
}

func (t *Trainer) repeatBlocks() error {
	for i, block := range t.Model.Blocks {
		if !t.recipe.repeats(i) {
			continue
		}
		if err := nn.Checkpoint(t.session, block); err != nil {
			return err
		}
		if t.recipe.Recompute == "selective" {
			boundary.Of(bridge.Session(t.session), block).Keeps = isDear
		}
	}
	return nil
}
