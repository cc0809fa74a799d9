package cuda

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/plan"
)

// problemOf describes attention to cuDNN.
func problemOf(k *plan.Attention) nv.Attention {
	p := nv.Attention{
		Batch: k.Batch, Queries: k.Queries, Keys: k.Keys, Heads: k.Heads, KVHeads: k.KVHeads, Size: k.Size,
		Scale: k.Scale, Causal: k.Causal, Window: k.Window, Backward: k.Backward, Packed: k.Examples > 0,
	}
	p.Strides[nv.Stats] = [3]int{k.Heads * k.Queries, k.Queries, 1}
	if p.Packed {
		longest := roundUp(k.Queries, 128) // a loose bound costs nothing
		p.Batch, p.Queries, p.Keys = k.Examples, longest, longest
		p.Strides[nv.Stats] = [3]int{k.Heads * longest, 1, k.Heads}
	}
	for i, l := range emit.Layouts(k) {
		// The stride of a dimension of one may be anything, but cuDNN wants it positive.
		if k.Heads == 1 {
			l.Head = k.Size
		}
		if k.Batch == 1 {
			l.Batch = max(max(p.Queries, p.Keys)*l.Position, k.Heads*l.Head)
		}
		p.Strides[nv.Q+i] = [3]int{l.Batch, l.Head, l.Position}
	}
	return p
}

// cuDNNWorkspace is what we offer cuDNN for its own use. For grouped heads that are not packed, it keeps a gradient of
// K and V there for each query head.
func cuDNNWorkspace(k *plan.Attention) int {
	const slack = 1 << 20
	if k.Backward && k.Heads != k.KVHeads && k.Examples == 0 {
		return max(4*k.Batch*k.Heads*k.Keys*k.Size+slack, scratchBytes)
	}
	return scratchBytes
}

// ownWorkspace is the ID of cuDNN's own workspace among its tensors. Its address is null for the device's scratch.
const ownWorkspace = 0

// placeScratch lays cuDNN's temporary tensors out in a step's workspace. It returns their offsets by ID, and the total.
func placeScratch(k *plan.Attention) (offsets map[int]int, total int) {
	p := problemOf(k)
	offsets = map[int]int{}
	take := func(id, bytes int) { offsets[id], total = total, total+roundUp(bytes, plan.Alignment) }
	if p.Padded() {
		list := emit.ListBytes(p.Batch)
		take(nv.QueryLengths, (2+nv.Stats)*list)
		offsets[nv.KeyLengths] = list
		for id := nv.Q; id <= nv.Stats; id++ {
			offsets[nv.Offsets+id] = (2 + id - nv.Q) * list
		}
	}
	if !k.Backward {
		return offsets, total
	}
	take(nv.RowDots, 4*k.Batch*k.Heads*k.Queries)
	if p.Packed {
		take(nv.DQSums, 4*k.Queries*k.DQ.Position)
	} else {
		take(nv.DQSums, 4*k.Batch*k.Heads*k.Queries*k.Size)
	}
	if group := k.Heads / k.KVHeads; p.Packed && group > 1 {
		take(nv.DKByHead, 2*k.Keys*group*k.DK.Position)
		take(nv.DVByHead, 2*k.Keys*group*k.DV.Position)
	}
	if cuDNNWorkspace(k) > scratchBytes {
		take(ownWorkspace, cuDNNWorkspace(k))
	}
	return offsets, total
}

func attentionWorkspace(k *plan.Attention) int64 {
	bytes := 0
	if !isBrief(k) && declined(k) == "" {
		_, bytes = placeScratch(k)
	}
	if emit.AttendsPacked(k) {
		bytes = max(bytes, int(emit.PackedWorkspace(k)))
	}
	return max(int64(bytes), emit.AttentionWorkspace(k))
}

// tensorPositions maps cuDNN's tensors to a step's arguments.
var tensorPositions = [...]int{
	nv.Q: plan.AttnQ, nv.K: plan.AttnK, nv.V: plan.AttnV, nv.Out: plan.AttnOut,
	nv.DOut: plan.AttnDOut, nv.DQ: plan.AttnDQ, nv.DK: plan.AttnDK, nv.DV: plan.AttnDV, nv.Stats: plan.AttnStats,
}

// areAligned reports whether the arguments of the tensors up to last are multiples of 16.
func areAligned(addresses []address, last int) bool {
	return !slices.ContainsFunc(tensorPositions[nv.Q:last+1], func(i int) bool {
		return i < len(addresses) && addresses[i].alignment() < 16
	})
}

// attention lowers a step to cuDNN's plans, or to our own kernels if there are none.
func (l *lowering) attention(k *plan.Attention, given []address, workspace address, fused []*nv.Fused) (actions []action, err error) {
	addresses := slices.Repeat([]address{null}, emit.AttentionAddresses)
	copy(addresses[:plan.AttnDV+1], given)
	if fused == nil {
		addresses[len(addresses)-1] = workspace
		if runsPacked(k, given, l.arch, l.deterministic) {
			return launchesOf(l.share(emit.Packed(k)...), addresses...), nil
		}
		dBias := null
		if k.BiasGrad {
			dBias = given[plan.AttnDBias]
		}
		aligned := areAligned(given, nv.DV) && (!k.BiasGrad || dBias.alignment() == 16)
		launches, err := emit.Attention(k, aligned, k.HasBias && given[plan.AttnBias].alignment() >= 8, l.arch)
		return launchesOf(l.share(launches...), append(addresses, dBias)...), err
	}
	for i, portion := range portionsOf(k) {
		calls := l.callCuDNN(portion, addresses, workspace, fused[i])
		if k.Varies == plan.Batch {
			calls[len(calls)-1].strides = batchStrides(k)
			for n := range calls {
				calls[n].size.portion = portion.Batch
			}
		}
		actions = append(actions, calls...)
	}
	return actions, nil
}

// batchStrides has, by ID, the bytes from one element of the batch to the next.
func batchStrides(k *plan.Attention) []int {
	strides := make([]int, nv.Stats+1)
	for i, l := range emit.Layouts(k) {
		strides[nv.Q+i] = l.Batch * k.DType.Size()
	}
	strides[nv.Stats] = 4 * k.Heads * k.Queries
	return strides
}

func (l *lowering) callCuDNN(k *plan.Attention, addresses []address, workspace address, fused *nv.Fused) (actions []action) {
	byID := slices.Repeat([]address{null}, nv.Tensors)
	for id := nv.Q; id < len(tensorPositions); id++ {
		byID[id] = addresses[tensorPositions[id]]
	}
	offsets, _ := placeScratch(k)
	for id, offset := range offsets {
		byID[id] = workspace.plus(offset)
	}
	if p := problemOf(k); p.Padded() {
		var strides []int
		for _, each := range p.Strides[nv.Q:] {
			strides = append(strides, each[2])
		}
		lists := emit.Lengths(p.Batch, p.Queries, p.Keys, strides)
		actions = launchesOf(l.share(lists), addresses[plan.AttnSpans], byID[nv.QueryLengths])
	}
	return append(actions, action{fused: fused, addresses: byID})
}
