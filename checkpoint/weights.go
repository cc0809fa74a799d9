package checkpoint

import (
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/format/safetensors"
	"github.com/sherd-ml/sherd/internal/host/atomicfile"
)

// Export writes a model's parameters and state variables as one plain safetensors file: whole tensors, under the names
// of nn.NamedParams and nn.NamedStates. Each rank of the group, which may be nil without sharding, writes its own part.
// The file appears, or replaces the one before, only when it is whole and durable. An export that begins while
// another is writing to the path makes that one fail. A state variable must be equal on all ranks.
//
// [Rename] and [RepeatTied] give the names that another program expects.
func Export(path string, group *dist.Group, model any, opts ...Option) error {
	return failed("export", path, export(team{group}, realDisk{}, path, model, opts...))
}

func export(t team, d disk, path string, model any, opts ...Option) (err error) {
	var inv *inventory
	var own offer
	err = try(func() (err error) {
		if inv, err = takeInventory(Contents{Model: model}, ""); err != nil {
			return err
		}
		if inv.entries, err = combine(opts).exported(inv); err != nil {
			return err
		}
		own, err = makeOffer(t, inv.entries)
		return err
	})
	offers, err := share(t, "export "+filepath.Base(path), own, err)
	if err != nil {
		return err
	}
	tensors, err := divide(inv.entries, offers, refuse)
	if err != nil {
		return err
	}
	var partial string
	if t.rank() == 0 {
		partial = atomicfile.TempName(path)
		defer func() {
			if err != nil {
				_ = d.Remove(partial) // if it is there
			}
		}()
		err = makeBeside(d, partial, path)
	}
	names, err := share(t, "make the file", filepath.Base(partial), err)
	if err != nil {
		return err
	}
	write := func(out io.WriterAt) error { return writeWeights(out, inv.entries, tensors, t.rank()) }
	if err := t.agree("write", writeFile(d, filepath.Join(filepath.Dir(path), names[0]), 0, write)); err != nil {
		return err
	}
	return t.onFirst("commit", func() error {
		if err := publish(d, partial, path); err != nil {
			return err
		}
		return d.SyncDir(filepath.Dir(path))
	})
}

// makeBeside makes an empty file that will replace path, with the mode of what is there. It first removes those of
// other exports, which have been killed or will now fail.
func makeBeside(d disk, partial, path string) error {
	if err := makeDir(d, filepath.Dir(path)); err != nil {
		return err
	}
	atomicfile.Sweep(path, 0)
	return writeFile(d, partial, os.O_CREATE|os.O_EXCL, func(io.WriterAt) error {
		if old, err := os.Stat(path); err == nil && old.Mode().IsRegular() {
			atomicfile.Inherit(partial, old)
		}
		return nil
	})
}

func writeWeights(out io.WriterAt, entries []entry, assigned []assignment, rank int) error {
	pieces, err := ownPieces(entries, assigned, rank)
	if err != nil {
		return err
	}
	var tensors []safetensors.Info
	for _, e := range entries {
		tensors = append(tensors, e.Info)
	}
	slices.SortStableFunc(tensors, widestFirst)
	w, err := safetensors.NewWriterAt(out, tensors, map[string]string{"format": "pt"})
	if err != nil {
		return err
	}
	return inParallel(workers(), blocksOf(pieces...), func(b block, buffer *scratch) error {
		p, size := b.piece, int(b.piece.DType.Size())
		return b.read(buffer, func(data []byte) error {
			for s := range p.span.Box.of(p.Shape).Stretches(int(p.span.Start+b.first()), len(data)/size) {
				if err := w.WriteRaw(p.Name, int64(s.Whole), data[:s.N*size]); err != nil {
					return err
				}
				data = data[s.N*size:]
			}
			return nil
		})
	})
}

// Import fills a model from a file of safetensors or torch.save, or from a Hugging Face folder of one or several. Nothing in
// a file is run. It is as strict as [Load], unless [Rename], [Cast] or [Partial] is given.
// A tied weight may be stored under any of its names, or equally under several.
// It needs no group: if the model is sharded, this rank reads only its own part. It drops the model's gradients.
func Import(path string, model any, opts ...Option) error {
	return failed("import", path, try(func() error {
		inv, err := takeInventory(Contents{Model: model}, "")
		if err != nil {
			return err
		}
		from, err := plainSource(path)
		if err != nil {
			return err
		}
		defer from.close()
		adapted, err := combine(opts).adapt(inv, from, "")
		if err != nil {
			return err
		}
		var diff differences
		diff.compare(inv.entries, from.tensors)
		if len(diff) > 0 {
			return diff.err()
		}
		var in incoming
		defer in.abandon()
		if err := in.stage(inv.entries, from); err != nil {
			return err
		}
		for _, p := range inv.params {
			p.SetGrad(nil) // it belongs to the old weights
		}
		if err := in.commit(); err != nil {
			return err
		}
		adapted.report()
		return nil
	}))
}
