package cuda

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// fewestBiased is the size of a result from which a pass over it takes longer than cuBLASLt does to add a bias.
const fewestBiased = 1 << 22

// useBiases has cuBLASLt add a bias to a product, where a loop would do nothing else. That happens before
// a kernel that fuses with nothing, such as attention.
func useBiases(p *plan.Plan, steps [][]action) {
	for i := 0; i+1 < len(p.Steps); i++ {
		if !isAlone(steps[i]) || steps[i][0].product == nil || !isAlone(steps[i+1]) {
			continue
		}
		bias, found := biasOf(&p.Steps[i], &p.Steps[i+1])
		if !found {
			continue
		}
		a, biased := steps[i][0], *steps[i][0].product
		biased.Biased = true
		a.linked = &linked{first: i, main: i, last: i + 1, args: append(slices.Clone(p.Steps[i].Args[:3]), bias)}
		a.steps, a.product, a.addresses = []int{i + 1}, &biased, addressesOf(a.linked.args)
		steps[i], steps[i+1] = nil, []action{a}
	}
}

func onlyAddsBias(product, step *plan.Step) bool {
	_, found := biasOf(product, step)
	return found
}

// biasOf returns the vector that a step adds to each row of a product, if it does only that, and in place.
func biasOf(product, step *plan.Step) (bias plan.Arg, found bool) {
	k, multiplies := product.Kernel.(*plan.MatMul)
	l, isLoop := step.Kernel.(*plan.Loop)
	if !multiplies || !isLoop || !suitsTiles(k) || k.Accumulate || k.M*k.N < fewestBiased || len(l.Args) != 3 || len(l.Stores) != 1 ||
		liveSizeOf(step) != liveSizeOf(product) {
		return bias, false
	}
	grid := regridded(k, l, k.N)
	if grid == nil {
		return bias, false
	}
	sum := grid.Instrs[grid.Stores[0].Value]
	if sum.Kind == loop.Round && sum.Precision == ir.BFloat16 {
		sum = grid.Instrs[sum.In[0]]
	}
	if sum.Kind != loop.Compute || sum.Op != ir.Add {
		return bias, false
	}
	x, y, result := grid.Instrs[sum.In[0]], grid.Instrs[sum.In[1]], product.Args[2]
	has := func(arg, pitch int) bool {
		a := grid.Args[arg]
		return a.DType == ir.BFloat16 && a.Col == 1 && a.Rows[0] == pitch && step.Args[arg].Offset%16 == 0
	}
	isResult := func(arg int) bool { return has(arg, k.C.Row) && addressOf(step.Args[arg]) == addressOf(result) }
	if x.Kind != loop.Load || y.Kind != loop.Load || !isResult(x.Arg) || !isResult(grid.Stores[0].Arg) || !has(y.Arg, 0) {
		return bias, false
	}
	bias = step.Args[y.Arg]
	return bias, !mayConflict(bias, result)
}
