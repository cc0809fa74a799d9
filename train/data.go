package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/internal/dataset"
	"github.com/sherd-ml/sherd/internal/format/records"
	"github.com/sherd-ml/sherd/internal/hub"
	"github.com/sherd-ml/sherd/tokenizer"
)

// DataOptions say what is read, and in what batches.
type DataOptions struct {
	// Paths has files, folders, globs and the ids of data sets on the hub. Settings of its own may follow each, as in
	// "chats.jsonl,weight=3" or "owner/set,subset=en,split=train_sft".
	Paths []string
	// Subset is that of a data set with a card. Split may then have any name.
	Subset string
	// These are as in data.Options. Split does not apply to validation data, and Evaluate prefers a held-out split.
	Format, Encoding, Split string
	Columns                 data.Columns
	IgnoreColumns, Exclude  []string
	// Batch is the sequences, examples or pairs in an update, over all ranks.
	Batch int
	// MicroBatch is the most sequences that a rank holds at once. Of examples it holds as many tokens as that many of the
	// longest have. Zero is its share, or as much of that as fits in memory.
	MicroBatch int
	// Seq is the tokens in a sequence. Longer examples are cut to it. Zero keeps examples whole, refuses those that are too
	// long for the model, and cuts documents to a length that suits it.
	Seq int

	heldOut bool
	kind    data.Kind
}

func (o DataOptions) validate() error {
	if len(o.Paths) == 0 {
		return errors.New("--data is required")
	}
	_, err := o.sources()
	return cmp.Or(err, checkBatch(o.Batch, cmp.Or(o.Seq, 1), o.MicroBatch))
}

// excluded adds what the paths in Exclude mean within the data's folders.
func (o DataOptions) excluded() []string {
	all := slices.Clone(o.Exclude)
	for _, name := range o.Exclude {
		if !filepath.IsAbs(name) {
			for _, dir := range pathsOf(o.Paths) {
				all = append(all, filepath.Join(dir, name))
			}
		}
	}
	return all
}

// dataInternals has what package data does not promise to other programs; see data/internals.go.
var dataInternals = dataset.Internals.(interface {
	Tuned(b data.Batching, cost dataset.Cost, minMicroBatches int) data.Batching
	Needs(d *data.Dataset, b data.Batching, updates int64) (dataset.Needs, error)
	Mix(sets []*data.Dataset, sources []dataset.Source) (*data.Dataset, error)
	SetClasses(d *data.Dataset, names []string) error
	DoubtsOfClasses(d *data.Dataset) []string
	Sources(d *data.Dataset) []dataset.Source
	Items(ctx context.Context, d *data.Dataset, shown int, visit func(dataset.Item) error) error
	Retokenized(ctx context.Context, d *data.Dataset, saved data.Fingerprint, began time.Time) (bool, error)
})

// openData is readData on all ranks. It checks that every rank found the same.
func (j *job) openData(ctx context.Context, label string, opts DataOptions, c cut, m *model, exclude ...string) (set *data.Dataset, err error) {
	err = j.leaderFirst(label, func() (err error) {
		set, err = readData(ctx, j.monitor, label, opts, c, m, exclude)
		return err
	})
	if err == nil {
		err = j.compareData(label, set)
	}
	if err != nil && set != nil {
		set.Close()
		return nil, err
	}
	return set, err
}

// readData downloads, tokenizes and mixes the sources, and reports what was found. The cut replaces opts.Seq.
func readData(ctx context.Context, monitor Monitor, label string, opts DataOptions, c cut, m *model, exclude []string) (_ *data.Dataset, err error) {
	sources, err := opts.sources()
	if err != nil {
		return nil, err
	}
	sets, mixed := make([]*data.Dataset, len(sources)), make([]dataset.Source, len(sources))
	defer func() {
		for _, set := range sets {
			if set != nil && err != nil {
				set.Close()
			}
		}
	}()
	for i := range sources {
		if sources[i], err = sources[i].locate(ctx, monitor); err != nil {
			return nil, withFlags(err)
		}
		if sets[i], err = sources[i].open(ctx, monitor, label, c, m, exclude); err != nil {
			return nil, err
		}
		c.seq, mixed[i] = sets[i].Fingerprint().Seq, sources[i].Source
	}
	for i, s := range sources {
		if sets[i].Fingerprint().Seq != c.seq { // a later source has longer examples
			sets[i].Close()
			if sets[i], err = s.open(ctx, monitor, label, cut{seq: c.seq, relent: c.relent}, m, exclude); err != nil {
				return nil, err
			}
		}
		stats, title := sets[i].Stats(), label
		if len(sources) > 1 {
			title += " " + s.Name
		}
		monitor.notef("%s: %s, %s, %s", title, count(int64(stats.Files), "file"), describeItems(stats, opts.kind), count(stats.Targets, "target"))
		for _, warning := range stats.Warnings() {
			monitor.warnf("%s: %s", title, warning)
		}
	}
	if len(sets) == 1 {
		return sets[0], nil
	}
	return dataInternals.Mix(sets, mixed)
}

func (s source) open(ctx context.Context, monitor Monitor, label string, c cut, m *model, exclude []string) (*data.Dataset, error) {
	task := "tokenizing " + label
	defer monitor.progress(task, 1, 1)
	set, err := c.open(ctx, s.Paths, data.Options{
		Kind: s.kind, Tokenizer: m.Tokenizer, VocabSize: m.Config.Vocab, Format: s.Format, Encoding: s.Encoding,
		Columns: s.Columns, IgnoreColumns: s.IgnoreColumns, Exclude: slices.Concat(exclude, s.excluded()),
		Split: s.Split, HeldOut: s.heldOut,
		Progress: func(p data.Progress) { monitor.progress(task, p.Bytes, max(p.TotalBytes, 1)) },
	}, m)
	if err != nil && m.NoTokenizer != nil && ctx.Err() == nil {
		err = fmt.Errorf("%w (the model has no tokenizer: %w)", err, m.NoTokenizer)
	}
	return set, withFlags(err)
}

// withFlags adds the flags for what a reader's error advises.
func withFlags(err error) error {
	var flags []string
	for _, each := range [...]struct {
		advice error
		flags  string
	}{
		{records.ErrColumns, "--instruction-column and --output-column for a question and its answer in the chat template, or else " +
			"--text-column, --prompt-column, --completion-column, --messages-column, --labels-column, --chosen-column, --rejected-column and --format"},
		{records.ErrPairs, "--objective dpo and --objective reward"},
		{records.ErrUnusedColumn, "--ignore-column"}, {records.ErrEncoding, "--encoding"}, {records.ErrSplit, "--split"},
		{records.ErrFormat, "--format"}, {records.ErrInFolder, "--exclude"}, {hub.ErrSubset, "--subset"}, {hub.ErrSplit, "--split"},
		{tokenizer.ErrNoChatTemplate, "--chat-template, which takes chatml or another model"},
	} {
		if errors.Is(err, each.advice) {
			flags = append(flags, each.flags)
		}
	}
	if _, unused := errors.AsType[tokenizer.UnusedError](err); unused {
		flags = slices.Insert(flags, 0, "--chat-template, whose chatml has tools, calls and reasoning")
	}
	if flags == nil {
		return err
	}
	return fmt.Errorf("%w (see %s)", err, strings.Join(flags, ", or "))
}

func (j *job) compareData(label string, set *data.Dataset) error {
	first, err := fromLeader(j, label+" fingerprint", func() (data.Fingerprint, error) { return set.Fingerprint(), nil })
	if err != nil {
		return err
	}
	if err := set.Fingerprint().Check(first); err != nil {
		return fmt.Errorf("rank %d has other %s than rank 0: %w", j.world.Rank(), label, err)
	}
	return nil
}

func describeItems(s data.Stats, kind data.Kind) string {
	switch {
	case kind.Sequences() == 2:
		return count(s.Examples, "pair")
	case s.Examples == 0:
		return count(s.Sequences, "sequence")
	case s.Sequences == 0:
		return count(s.Examples, "example")
	}
	return count(s.Sequences, "sequence") + " and " + count(s.Examples, "example")
}

func count[N int64 | float64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%v %ss", n, noun)
}
