package train

import (
	"cmp"
	"io"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/pipeline"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/internal/simulate"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

// A search has tens of thousands of layouts, and can plan only a few. So it plans a sample, the model's first blocks, once for each way
// to split a block. Arithmetic then extends that to all blocks, stages, shards and micro-batches. It only picks which layouts to plan.

// part is what a block costs a rank, or else all that is outside the blocks.
type part struct {
	passTimes         // without the collectives of weights and gradients
	saved     float64 // bytes, for the backward pass
	kept      float64 // those that recomputation cannot save
	// These count elements before any sharding: of the experts that are split, and of all else.
	experts, dense, trainedExperts, trainedDense float64
}

// repeated is a block under full recomputation, which saves only its input.
func (p part) repeated(input float64) *part {
	p.saved, p.kept = input, input
	p.backward[simulate.Recomputing] = p.forward.Total() - p.forward[simulate.Activations]
	p.backward[simulate.Activations] += p.forward[simulate.Activations]
	return &p
}

// sample is the parts of a model, for one micro-batch.
type sample struct {
	parts      []part  // the rest comes last
	transient  float64 // bytes of activations that are not saved
	stateBytes float64 // of weights and moments, for an element
}

// blockKinds has, for each block, the first that is like it. So that a sample stays small, the last of it stands for later kinds.
func (r Recipe) blockKinds() (kinds []int) {
	const fewest, most = 2, 6
	type kind struct {
		elements int64
		window   int
		repeats  bool
	}
	c := r.Source.Config
	inspectBlank(c, func(m *models.Model) {
		first := map[kind]int{}
		for i, block := range m.Blocks {
			key := kind{elements: countElements(nn.Params(block)), repeats: r.repeats(i)}
			if i < len(c.Windows) {
				key.window = c.Windows[i]
			}
			if _, seen := first[key]; !seen || i < fewest { // the very first is fused with the embedding
				first[key] = min(i, most-1)
			}
			kinds = append(kinds, first[key])
		}
	})
	return kinds
}

// takeSample plans some blocks on the ranks that split them.
func (r Recipe) takeSample(blocks, rows int, trains bool) (s sample, err error) {
	r.Parallel, r.Replicas, r.PipelineRanks, r.Interleave, r.Memory, r.Backend, r.blocks = "ddp", 1, 1, 1, 0, "", blocks
	batch := blank(data.Shape{Rows: rows, Length: r.seq}, 0)
	c := calls{scored: []data.MicroBatch{batch}}
	if trains {
		c = calls{trained: batch, most: 1}
	}
	err = withFakeTrainer(r, 0, r.modelRanks()*r.expertDataRanks(), io.Discard, func(t *Trainer) error {
		p, err := t.session.Plan(func() error { return c.take(t, data.Update{Targets: 1, MicroBatches: []data.MicroBatch{batch}}) })
		if err != nil {
			return err
		}
		s.parts = make([]part, blocks+1)
		partOf := s.count(t)
		runs := withLengths(bridge.Report(p).Runs(), nil)
		simulation := r.simulation()
		simulation.Free = func(of *ir.Ranks) bool { return of.Purpose != ir.Activations }
		simulation.Observe = func(run simulate.Run, step int, use simulate.Use, seconds float64) {
			to := &s.parts[blocks]
			if nodes := run.Nodes[step]; len(nodes) > 0 {
				to = partOf(nodes[len(nodes)-1])
			}
			to.phaseTimes(run, step)[use] += seconds
		}
		if _, err = simulation.Run(simulate.Rank{Runs: runs}); err != nil {
			return err
		}
		stream := 4 * float64(rows) * float64(r.seq) * float64(r.Source.Config.Width) / float64(r.modelRanks())
		s.weigh(runs[len(runs)-1], p.Parts, stream, partOf)
		return nil
	})
	return s, err
}

// count fills in the parts' elements, and returns the part that a node belongs to.
func (s *sample) count(t *Trainer) (partOf func(*ir.Node) *part) {
	rest, owners, byName := &s.parts[len(s.parts)-1], map[*sherd.Param]*part{}, map[string]*part{}
	for _, each := range nn.NamedModules(t.Model) {
		if block, ok := each.Value.(*models.Block); ok {
			byName[each.Name] = &s.parts[slices.Index(t.Model.Blocks, block)]
			for _, p := range nn.Params(block) {
				owners[p] = byName[each.Name]
			}
		}
	}
	for _, p := range nn.Params(t.Model) {
		to, elements := cmp.Or(owners[p], rest), float64(bridge.Param(p).Var().Type().Elements())
		all, trained := &to.dense, &to.trainedDense
		if shard.SplitOf(bridge.Param(p)) != nil {
			all, trained = &to.experts, &to.trainedExperts
		}
		*all += elements
		if !p.Frozen() {
			*trained += elements
		}
	}
	return func(n *ir.Node) *part {
		if n.Site == nil {
			return rest
		}
		path := n.Site.Module
		for byName[path] == nil && path != "" {
			path = path[:max(strings.LastIndexByte(path, '.'), 0)]
		}
		return cmp.Or(byName[path], rest)
	}
}

// weigh fills in the bytes. What is saved is what the forward pass has left when the backward pass reaches the blocks.
func (s *sample) weigh(run simulate.Run, peak sherd.MemoryParts, stream float64, partOf func(*ir.Node) *part) {
	rest := &s.parts[len(s.parts)-1]
	turn := slices.IndexFunc(run.Nodes, func(nodes []*ir.Node) bool {
		return len(nodes) > 0 && nodes[0].Site != nil && nodes[0].Site.Phase == ir.Gradient && partOf(nodes[0]) != rest
	})
	for _, b := range run.Buffers {
		if b.First >= turn || b.Last < turn || len(b.Values) == 0 {
			continue
		}
		if n := b.Values[0].Node; n.Site != nil && n.Site.Phase == ir.Forward {
			to := partOf(n)
			to.saved += float64(b.Bytes)
			if n.Op.IsCollective() { // which never runs twice
				to.kept += float64(b.Bytes)
			}
		}
	}
	var saved, elements float64
	for i := range s.parts {
		p := &s.parts[i]
		p.kept = min(p.kept+1.5*stream, p.saved)
		saved, elements = saved+p.saved, elements+p.dense+p.experts
	}
	s.transient = max(float64(peak.Activations)-saved, 0)
	s.stateBytes = float64(peak.Weights+peak.Moments) / elements
}

// between extends two samples linearly: to the first at 0, and to the second at 1.
func between(a, b sample, at float64) sample {
	mix := func(x, y float64) float64 { return max(x+at*(y-x), min(x, y)) }
	s := a
	s.parts, s.transient = slices.Clone(a.parts), mix(a.transient, b.transient)
	for i := range s.parts {
		p, q := &s.parts[i], &b.parts[i]
		p.saved, p.kept = mix(p.saved, q.saved), mix(p.kept, q.kept)
		for use := range p.forward {
			p.forward[use], p.backward[use] = mix(p.forward[use], q.forward[use]), mix(p.backward[use], q.backward[use])
		}
	}
	return s
}

// estimator extends a sample to a whole layout.
type estimator struct {
	layout
	*search
	sample
	passes int
	// follows has the estimate take a pipeline's whole schedule, in which uneven stages hold each other up. That takes milliseconds.
	follows bool
}

// hidden is the share of a pass's kernels behind which weights and gradients can travel, where moves of activations share their links.
const hidden = 0.7

// weightBytes is the size of a gathered element.
func (e *estimator) weightBytes() float64 {
	if e.recipe.compute() == sherd.BFloat16 {
		return 2
	}
	return 4
}

// streamBytes is a rank's part of what passes from block to block.
func (e *estimator) streamBytes() float64 {
	return 4 * float64(e.MicroBatch) * float64(e.recipe.seq) * float64(e.recipe.Source.Config.Width) / float64(e.TensorRanks*e.ContextRanks)
}

// traffic is the time that a part's weights take to be gathered, and its gradients to be reduced.
func (e *estimator) traffic(p *part) (gather, reduce float64) {
	h, width := e.recipe.hardware, e.weightBytes()
	own, together := e.on(Setup{}), e.TensorRanks*e.ContextRanks
	inner, outer := together*own.expertDataRanks(), e.shards()/e.ContextRanks/own.expertDataRanks()
	near := e.expertShards() / outer
	replicas := e.groupAlong(e.Replicas, inner*outer, 1, 1)
	add := func(all, trained float64, shards simulate.Group) {
		others := 1 - 1/float64(shards.Ranks)
		switch {
		case all == 0:
		case e.Parallel == "ddp":
			reduce += h.Collective(ir.AllReduce, 8*trained*others, shards)
		default:
			gather += h.Collective(ir.AllGather, width*all*others, shards)
			reduce += h.Collective(ir.ReduceScatter, 4*trained*others, shards) +
				h.Collective(ir.AllReduce, 8*trained/float64(shards.Ranks)*(1-1/float64(e.Replicas)), replicas)
		}
	}
	add(p.dense, p.trainedDense, e.groupAlong(e.shards(), e.TensorRanks, 1, 1))
	add(p.experts, p.trainedExperts, e.groupAlong(outer, inner, near, together/near))
	return gather, reduce
}

// exposed is what some traffic adds to a pass.
func (e *estimator) exposed(traffic float64, beside simulate.Times) float64 {
	room := beside.Total() - beside[simulate.Activations]
	if beside[simulate.Activations] > 0 {
		room *= hidden
	}
	contention := e.recipe.hardware.LinkOf(e.groupAlong(e.shards()*e.Replicas, e.TensorRanks, 1, 1)).Contention
	return max(contention*traffic, traffic-room)
}

// shards is how many ranks share each parameter that is not split, or under DDP hold it alike.
func (e *estimator) shards() int { return e.ranks / e.TensorRanks / e.PipelineRanks / e.Replicas }

// expertShards is the same for experts that are split.
func (e *estimator) expertShards() int {
	if e.on(Setup{}).isFolded() {
		return e.shards() * e.TensorRanks / e.ExpertRanks
	}
	return e.shards() / e.ExpertRanks
}

// rankEstimate is what a rank of a pipeline takes for a micro-batch, for each compiled call, and for an update.
type rankEstimate struct {
	pass, call, update simulate.Times
	least, bytes       float64 // with all recomputation, and with as much as the budget asks
}

// ofRank takes how many of each of the sample's parts a rank has, for how many micro-batches it holds their activations, and
// the bytes that it holds besides.
func (e *estimator) ofRank(counts []float64, inFlight, held float64) (r rankEstimate) {
	var saved, kept, forward, largest, rebuilt, elements, trained, sampled, updating float64
	width, shards, expertShards := e.weightBytes(), float64(e.shards()), float64(e.expertShards())
	if e.Parallel == "ddp" {
		shards, expertShards = 1, 1
	}
	staysWhole := e.Parallel == "ddp" || e.Parallel == "zero2" && e.PipelineRanks > 1
	for i, count := range counts {
		p, isRest := &e.parts[i], i == len(counts)-1
		all, learnt := p.dense+p.experts, p.trainedDense+p.trainedExperts
		sampled, updating = sampled+learnt, updating+p.once.Total()
		if count == 0 {
			continue
		}
		if !isRest && e.Recompute == "full" && e.recipe.Recompute != "full" {
			p, rebuilt = p.repeated(e.streamBytes()), max(rebuilt, p.saved)
		}
		elements += count * (p.dense/shards + p.experts/expertShards)
		trained += count * (p.trainedDense/shards + p.trainedExperts/expertShards)
		saved, kept, forward = saved+count*p.saved*inFlight, kept+count*p.kept*inFlight, forward+count*(p.forward.Total()-p.forward[simulate.Activations])
		r.pass.Add(p.forward, count)
		r.pass.Add(p.backward, count)
		if expertShards == 1 { // nothing of them is gathered
			all, learnt = p.dense, p.trainedDense
		}
		gather, reduce := e.traffic(p)
		if !e.trains {
			reduce, learnt = 0, 0
		}
		again, waits := gather, &r.pass[simulate.Weights]
		if e.Parallel != "fsdp" || isRest || !e.trains {
			again = 0
		}
		if staysWhole {
			waits = &r.call[simulate.Weights]
		}
		if isRest { // its gather opens a pass, and its reduction ends it
			*waits += count * (gather + reduce)
		} else {
			*waits += count * (e.exposed(gather, p.forward) + e.exposed(again+reduce, p.backward))
		}
		switch {
		case shards == 1 && expertShards == 1:
		case staysWhole, isRest:
			held += count * (width*all + 4*learnt)
		case e.Parallel == "zero2":
			held, largest = held+count*width*all, max(largest, 2*4*learnt)
		default:
			largest = max(largest, 3*width*all+2*4*learnt)
		}
	}
	if e.trains {
		held += 4 * trained
		r.update[simulate.OtherKernels] = updating * trained / max(sampled, 1)
		if e.passes > 1 && !staysWhole { // whole gradients are added up by their products
			r.pass[simulate.OtherKernels] += 8 * trained / e.recipe.hardware.BytesPerSecond
		}
	}
	held += e.stateBytes*elements + largest + e.transient + rebuilt
	r.least, r.bytes = held+min(kept+e.parts[len(e.parts)-2].saved, saved), held+saved // a block that is computed again is whole
	if over := r.bytes - float64(e.recipe.Memory); e.recipe.Memory > 0 && over > 0 {
		// The first bytes to go are those of norms and activations, which cost little. The last take nearly a forward pass.
		share := min(over/max(saved-kept, 1), 1)
		r.pass[simulate.Recomputing] += forward * (0.1*share + 0.7*share*share)
		r.bytes = max(float64(e.recipe.Memory), r.least)
	}
	return r
}

// embeddingBytes is what the first rank of a pipeline holds for the embedding. A sample counts that with the head.
func (e *estimator) embeddingBytes() float64 {
	c, rest := e.recipe.Source.Config, &e.parts[len(e.parts)-1]
	elements, shards := float64(c.Vocab)*float64(c.Width)/float64(e.TensorRanks), float64(e.shards())
	gradient := 0.0
	if e.trains {
		gradient = 4 * rest.trainedDense / max(rest.dense, 1)
	}
	if e.Parallel == "ddp" || shards == 1 {
		return elements * (e.stateBytes + gradient)
	}
	return elements * ((e.stateBytes+gradient)/shards + e.weightBytes() + gradient)
}

// estimate returns an update's times, the peak, and the least budget.
func (e *estimator) estimate() (times simulate.Times, bytes, least float64) {
	ranks, stages, size := e.PipelineRanks, float64(e.Interleave), e.batchesInCall(e.passes)
	calls, slowest, all := float64(ceilDiv(e.passes, size)), 0.0, 0.0
	if e.Parallel == "ddp" && ranks == 1 {
		calls = 1 // only the last reduces
	}
	var passes []float64
	for rank, counts := range e.partsByRank(ranks, e.Interleave) {
		inFlight := float64(ranks - rank)
		if e.Interleave > 1 {
			inFlight = (float64(2*(ranks-1-rank)+1) + (stages-1)*float64(ceilDiv(size, max(size/ranks, 1)))) / stages
		}
		var embedding float64
		if ranks > 1 && rank == 0 {
			embedding = e.embeddingBytes()
		} else if ranks > 1 && rank == ranks-1 && !e.recipe.Source.Config.Tied {
			embedding = -e.embeddingBytes()
		}
		r := e.ofRank(counts, min(inFlight, float64(size)), embedding)
		bytes, least, all = max(bytes, r.bytes), max(least, r.least), all+r.pass.Total()
		passes = append(passes, r.pass.Total())
		if r.pass.Total() > slowest {
			slowest, times = r.pass.Total(), r.update
			times.Add(r.pass, float64(e.passes))
			times.Add(r.call, calls)
		}
	}
	times[simulate.OtherKernels] += float64(ceilDiv(e.passes, size)) * e.recipe.hardware.CallMicros / 1e6
	if ranks > 1 {
		stream := e.streamBytes()
		transfer := e.recipe.hardware.Collective(ir.BroadcastFrom, stream, e.groupAlong(2, (ranks-1)*(e.ranks/ranks), 1, 1))
		// Fewer micro-batches than ranks cannot fill the pipeline, however it is interleaved.
		filling := max((all-slowest)/stages, all-slowest*float64(size))
		times[simulate.Stages] = calls*filling + (4*stages-2/float64(ranks-1))*float64(e.passes)*transfer
		if e.follows {
			times[simulate.Stages] = max(calls*e.schedule(passes, size, stream)-float64(e.passes)*slowest, 0)
		}
	}
	return times, bytes, least
}

// schedule is the time of a compiled call of a pipeline, given each rank's for a micro-batch, and the bytes that pass between stages.
func (e *estimator) schedule(passes []float64, batches int, stream float64) float64 {
	ranks, h := e.PipelineRanks, e.recipe.hardware
	costs := pipeline.Costs{Blocking: !h.HasLanes() && (e.TensorRanks*e.ContextRanks*e.ExpertRanks > 1 || e.Parallel == "fsdp" && e.shards() > 1)}
	costs.Transfer = func(from, to int) float64 {
		hosts := 1
		if from*(e.ranks/ranks)/h.RanksPerHost != to*(e.ranks/ranks)/h.RanksPerHost {
			hosts = 2
		}
		return h.Collective(ir.BroadcastFrom, stream, simulate.Group{Ranks: 2, Hosts: hosts})
	}
	byStage, ofRank := e.partsByRank(ranks*e.Interleave, 1), make([]float64, ranks)
	costs.Forward, costs.Backward = make([]float64, len(byStage)), make([]float64, len(byStage))
	for stage, counts := range byStage {
		for i, count := range counts {
			costs.Forward[stage] += count * e.parts[i].forward.Total()
			costs.Backward[stage] += count * e.parts[i].backward.Total()
		}
		ofRank[stage%ranks] += costs.Forward[stage] + costs.Backward[stage]
	}
	for stage := range byStage { // recomputation and waits fall mostly in the backward pass
		costs.Backward[stage] += (passes[stage%ranks]/ofRank[stage%ranks] - 1) * (costs.Forward[stage] + costs.Backward[stage])
	}
	_, seconds := pipeline.Timeline(ranks, batches, costs)
	return seconds
}
