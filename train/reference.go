package train

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/host/atomicfile"
	"github.com/sherd-ml/sherd/internal/quantize"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

// reference holds a number for each sequence, from the starting weights or from --reference. All are computed before the first update,
// so that no second model is held. They are known by a hash of the sequence, which no shuffle, split, mix or layout changes.
type reference struct {
	model   *models.Model
	measure func(b microBatch, logits *sherd.Tensor) *sherd.Tensor
	values  map[uint64]uint32 // the bits of floats
	updated bool              // the starting weights are gone
}

func newReference(t *Trainer, measure func(microBatch, *sherd.Tensor) *sherd.Tensor) (r *reference, err error) {
	r = &reference{model: t.Model, measure: measure, values: map[uint64]uint32{}}
	if t.recipe.opened["reference"] != nil {
		r.model, err = t.loadFrozen("reference")
	}
	return r, err
}

// logitsAsInTraining has the roundings of FP8 even under NoGrad, so that a model starts level with its reference.
func (b microBatch) logitsAsInTraining(m *models.Model) (logits *sherd.Tensor) {
	quantize.AsInTraining(bridge.Session(b.trainer.session), func() { logits = b.logits(m) })
	return logits
}

// keys has those of a micro-batch's sequences, in their order.
func (b microBatch) keys() (keys []uint64) {
	for i := range b.present() {
		text, _ := binary.Append(nil, binary.LittleEndian, b.sequence(i)) // which takes any integers
		sum := sha256.Sum256(text)
		keys = append(keys, binary.LittleEndian.Uint64(sum[:]))
	}
	return keys
}

// of returns the values of a micro-batch's sequences.
func (r *reference) of(b microBatch) *sherd.Tensor {
	s, values := b.trainer.session, make([]float32, b.slots())
	for i, key := range b.keys() {
		bits, known := r.values[key]
		if !known && !s.IsFake() {
			fault.Fail("reference", "a sequence has no value from the starting weights; give each update to Prepare before the first is taken")
		}
		values[i] = math.Float32frombits(bits)
	}
	return sherd.From(s, values)
}

// Prepare computes what the objective needs of an update from the starting weights: for DPO, the reference's log-probabilities.
// All ranks call it, for one epoch of updates or for as many as they will take, before the first Update. For other objectives it does nothing.
func (t *Trainer) Prepare(update data.Update) error {
	r := t.objective.reference
	if r == nil {
		return nil
	}
	if err := t.checkUpdate(update); err != nil {
		return err
	}
	lacks := slices.ContainsFunc(update.MicroBatches, func(batch data.MicroBatch) bool {
		return slices.ContainsFunc(t.layOut(batch).keys(), func(key uint64) bool { return !r.has(key) })
	})
	all, err := gather(t.world, "reference wanted", lacks)
	switch {
	case err != nil || !slices.Contains(all, true):
		return err
	case r.updated && r.model == t.Model:
		return errors.New("the starting weights are gone; call Prepare before the first Update")
	}
	var found []byte
	for _, batches := range t.calls(update.MicroBatches) {
		values, err := t.measureReference(batches)
		if err != nil {
			return err
		}
		for _, batch := range batches {
			b := t.layOut(batch)
			for i, key := range b.keys() {
				found = appendEntry(found, key, math.Float32bits(values[i]))
			}
			values = values[b.slots():]
		}
	}
	if rank, _ := t.ranks.at(pipelineAxis, contextAxis, tensorAxis); rank > 0 { // those that share examples have the same
		found = nil
	}
	return r.share(t, found)
}

func (r *reference) has(key uint64) bool {
	_, known := r.values[key]
	return known
}

func (t *Trainer) measureReference(batches []data.MicroBatch) ([]float32, error) {
	r := t.objective.reference
	if t.drops {
		nn.SetTraining(t.Model, false)
		defer nn.SetTraining(t.Model, true)
	}
	measure := func(i int) *sherd.Tensor {
		b := t.microBatch(batches[i])
		return r.measure(b, b.logitsAsInTraining(r.model))
	}
	// Each data set has bounds of its own.
	kind := call{purpose: fmt.Sprint("reference ", batches[0].Budget), batches: len(batches)}
	result, err := t.cacheFor(kind).Run(func() (values *sherd.Tensor) {
		if t.pipeline != nil {
			return sherd.Concat(0, t.pipeline.Forward(len(batches), measure)...)
		}
		t.session.NoGrad(func() { values = measure(0) })
		return values
	})
	if err != nil {
		return nil, err
	}
	defer result.Free()
	return result.Floats(), nil
}

// An entry is a key and a value, little-endian.
const entryBytes = 12

func appendEntry(entries []byte, key uint64, bits uint32) []byte {
	return binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(entries, key), bits)
}

// share gives all ranks the entries of each. A sequence keeps the first value that it gets, in the order of the ranks.
func (r *reference) share(t *Trainer, entries []byte) error {
	const most = entryBytes << 13 // in one message
	for more := true; more; {
		own := entries[:min(len(entries), most)]
		all, err := t.world.Exchange("reference", own)
		if err != nil {
			return err
		}
		entries, more = entries[len(own):], false
		for _, each := range all {
			more = more || len(each) == most
			for entry := range slices.Chunk(each, entryBytes) {
				if key := binary.LittleEndian.Uint64(entry); !r.has(key) {
					r.values[key] = binary.LittleEndian.Uint32(entry[8:])
				}
			}
		}
	}
	return nil
}

// A stretch is some updates of a data set: those of a run from its start, or with no steps, all in order.
type stretch struct {
	set      *data.Dataset // may be nil
	batching data.Batching
	steps    int
}

func (s stretch) each(visit func(u data.Update, done, total int64) error) error {
	if s.set == nil {
		return nil
	}
	if s.steps == 0 {
		for u, err := range s.set.InOrder(s.batching) {
			if err != nil {
				return err
			}
			if err := visit(u, u.Next, s.set.Len()); err != nil {
				return err
			}
		}
		return nil
	}
	steps := int64(s.steps)
	if dataInternals.Sources(s.set) == nil { // an epoch of a mix need not have every item
		steps = min(steps, s.set.UpdatesPerEpoch(s.batching.Batch))
	}
	var position int64
	for step := range steps {
		u, err := s.set.Update(position, s.batching)
		if err == nil {
			err = visit(u, step+1, steps)
		}
		if err != nil {
			return err
		}
		position = u.Next
	}
	return nil
}

// prepare computes the reference of some stretches, if the objective has one, and then frees any second model.
func (j *job) prepare(ctx context.Context, t *Trainer, stretches ...stretch) error {
	r := t.objective.reference
	if r == nil {
		return nil
	}
	for _, s := range stretches {
		err := s.each(func(u data.Update, done, total int64) error {
			if wished, err := j.agree(ctx, 0); err != nil || wished&wishStop != 0 {
				return cmp.Or(err, fmt.Errorf("%w before the first step", ErrStopped))
			}
			defer j.monitor.progress("computing the reference", done, total)
			return t.Prepare(u)
		})
		if err != nil {
			return err
		}
	}
	if r.model != t.Model {
		for _, p := range nn.Params(r.model) {
			p.Reset(sherd.Init{})
		}
	}
	return nil
}

// prepareRun is prepare with a file beside the checkpoints, which spares a resume the work, and gives it the same bits on any layout.
// The file has entries and then their SHA-256, and is named for the model that they come from.
func (r *run) prepareRun(ctx context.Context) error {
	reference, s := r.trainer.objective.reference, r.state
	if reference == nil {
		return nil
	}
	origin := sha256.Sum256(fmt.Appendln(nil, s.Weights, s.Config, s.Settings["adapter"], s.Settings["reference"], s.Settings["quantize"],
		s.Settings["weight-dtype"], r.opts.Seed, r.products()))
	path := filepath.Join(r.folder.path(checkpointFolder), fmt.Sprintf("reference-%.8x.bin", origin))
	var entries []byte
	if r.leads() {
		file, _ := os.ReadFile(path) // what it lacks is computed
		end := max(len(file)-sha256.Size, 0)
		if sum := sha256.Sum256(file[:end]); bytes.Equal(sum[:], file[end:]) && end%entryBytes == 0 {
			entries = file[:end]
		} else if file != nil {
			r.monitor.warnf("%s is damaged, so the reference is computed again", path)
		}
	}
	if err := reference.share(r.trainer, entries); err != nil {
		return err
	}
	before := len(reference.values)
	err := r.prepare(ctx, r.trainer, stretch{r.set, r.batching, s.Steps}, stretch{r.validation, r.valBatching, 0})
	if !r.leads() || len(reference.values) == before {
		return err
	}
	r.monitor.notef("reference: computed for %s", count(int64(len(reference.values)-before), "sequence"))
	entries = nil
	for _, key := range slices.Sorted(maps.Keys(reference.values)) {
		entries = appendEntry(entries, key, reference.values[key])
	}
	sum := sha256.Sum256(entries)
	if failure := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o777), atomicfile.WriteFile(path, append(entries, sum[:]...), 0o666)); failure != nil {
		r.monitor.warnf("the reference was not saved, so a resume will compute it again: %v", failure)
	}
	return err
}
