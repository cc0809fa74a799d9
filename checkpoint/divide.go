package checkpoint

import (
	"fmt"
	"hash/crc32"
	"maps"
	"os"
	"slices"

	"github.com/sherd-ml/sherd/internal/format/safetensors"
	"github.com/sherd-ml/sherd/internal/shard"
)

// offer is what a rank could write.
type offer struct {
	Host string
	// Tensors has the name and type of each entry, and Spans the part that the rank stores.
	Tensors []safetensors.Info
	Spans   []span
	// Copies says how each entry's compare. Ranks may see that differently, as the stages of a pipeline do.
	Copies []copies
	// Sums has a checksum of each entry whose copies must match, by its index.
	Sums map[int]uint32
	// Histories has a digest of the updates of each parameter that all the ranks share.
	Histories map[int]uint64
}

func makeOffer(t team, entries []entry) (offer, error) {
	o := offer{Sums: map[int]uint32{}, Histories: map[int]uint64{}}
	o.Host, _ = os.Hostname() // ranks with no name count as neighbours, which only makes snapshots rarer
	var buffer scratch
	for i, e := range entries {
		o.Tensors, o.Spans, o.Copies = append(o.Tensors, e.Info), append(o.Spans, e.span()), append(o.Copies, e.copies)
		if e.copies == ofParam && e.holders() == t.size() && e.variable == e.param.Var() {
			o.Histories[i] = shard.History(e.param)
		}
		if !e.mayDiffer(t) {
			continue
		}
		own := &piece{entry: e, span: e.span(), memory: e.variable.Window()}
		for _, b := range blocksOf(own) {
			add := func(data []byte) error {
				o.Sums[i] = crc32.Update(o.Sums[i], castagnoli, data)
				return nil
			}
			if err := b.read(&buffer, add); err != nil {
				return o, err
			}
		}
	}
	return o, nil
}

// duty is a span of an entry, and the rank that writes it.
type duty struct {
	span
	rank int
}

// assignment is a stored tensor, and who writes which span of it.
type assignment struct {
	safetensors.Info
	entry  int
	duties []duty
}

// ownStates says what becomes of a state that differs between ranks.
type ownStates int

const (
	keepEach ownStates = iota
	keepFirst
	refuse
)

// isOfParam reports whether any rank says that an entry's copies must be alike.
func isOfParam(offers []offer, i int) bool {
	return slices.ContainsFunc(offers, func(o offer) bool { return i < len(o.Copies) && o.Copies[i] == ofParam })
}

// divide lists the tensors to store, in order. It decides by the offers alone, so every rank gets the same result.
func divide(entries []entry, offers []offer, own ownStates) (list []assignment, err error) {
	if err := checkAlike(offers); err != nil {
		return nil, err
	}
	loads := make([]int64, len(offers))
	for i, e := range entries {
		first := offers[0].Tensors[i]
		differs := func(o offer) bool { return o.Sums[i] != offers[0].Sums[i] || describe(o.Tensors[i]) != describe(first) }
		isPart := func(o offer) bool { return o.Spans[i].Count != o.Tensors[i].Len() }
		if isOfParam(offers, i) || slices.ContainsFunc(offers, isPart) || !slices.ContainsFunc(offers, differs) {
			duties, err := shareOut(e, i, offers, loads)
			if err != nil {
				return nil, err
			}
			list = append(list, assignment{first, i, duties})
			continue
		}
		switch own {
		case refuse:
			return nil, fmt.Errorf("%s differs between ranks 0 and %d, and one file has room for one copy; set it alike on all, or use Save",
				e.Name, slices.IndexFunc(offers, differs))
		case keepFirst:
			list = append(list, assignment{first, i, []duty{{offers[0].Spans[i], 0}}})
		case keepEach:
			for rank, o := range offers {
				info := o.Tensors[i]
				info.Name = ownName(rank, info.Name)
				list = append(list, assignment{info, i, []duty{{o.Spans[i], rank}}})
			}
		}
	}
	return list, nil
}

// shareOut gives a span that several ranks store to the one with least to write so far.
func shareOut(e entry, i int, offers []offer, loads []int64) (duties []duty, err error) {
	writers, anyMayWrite := map[span]int{}, isOfParam(offers, i)
	for rank, o := range offers {
		writer, taken := writers[o.Spans[i]]
		switch {
		case taken && o.Sums[i] != offers[writer].Sums[i]:
			return nil, fmt.Errorf("%s differs between ranks %d and %d, and only one copy would be saved; shard or replicate it over the "+
				"whole group and change it alike on all ranks, or save each group of ranks in a folder of its own", e.Name, writer, rank)
		case o.Histories[i] != offers[0].Histories[i]:
			return nil, fmt.Errorf("ranks 0 and %d have updated %s differently: %s", rank, e.Name, shard.Drift)
		case o.Spans[i].Count > 0 && (!taken || anyMayWrite && loads[rank] < loads[writer]):
			writers[o.Spans[i]] = rank
		}
	}
	spans := slices.SortedFunc(maps.Keys(writers), compareSpans)
	if err := checkCover(offers[0].Tensors[i].Shape, spans); err != nil {
		return nil, fmt.Errorf("the ranks' parts of %s do not make up the whole; pass a group with all the ranks that share it (%w)", e.Name, err)
	}
	for _, s := range spans {
		duties = append(duties, duty{s, writers[s]})
		loads[writers[s]] += s.Count * e.DType.Size()
	}
	return duties, nil
}

// checkAlike compares the ranks' lists of tensors. Those that may be a rank's own may differ in type.
func checkAlike(offers []offer) error {
	at := func(o offer, i int, mayBeOwn bool) string {
		switch {
		case i >= len(o.Tensors):
			return "no further tensor"
		case mayBeOwn:
			return o.Tensors[i].Name
		}
		return o.Tensors[i].Name + " " + describe(o.Tensors[i])
	}
	longest := slices.MaxFunc(offers, func(a, b offer) int { return len(a.Tensors) - len(b.Tensors) })
	for i := range longest.Tensors {
		mayBeOwn := !isOfParam(offers, i)
		first := at(offers[0], i, mayBeOwn)
		for rank, o := range offers {
			if other := at(o, i, mayBeOwn); other != first {
				return fmt.Errorf("rank %d has %s where rank 0 has %s", rank, other, first)
			}
		}
	}
	return nil
}

// ownPieces opens the memory of what a rank writes. That gives a value to each variable that had none.
func ownPieces(entries []entry, tensors []assignment, rank int) (pieces []*piece, err error) {
	err = try(func() error {
		for _, t := range tensors {
			e := entries[t.entry]
			e.Info = t.Info
			for _, d := range t.duties {
				if d.rank == rank {
					pieces = append(pieces, &piece{entry: e, span: d.span, memory: e.variable.Window()})
				}
			}
		}
		return nil
	})
	return pieces, err
}
