package checkpoint

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

const (
	// Each save into a folder is a generation with files of its own, so the one before stays whole until the commit.
	partFormat    = "part-%d-%05d.safetensors"
	partialSuffix = ".partial"
)

func partName(generation, rank int) string { return fmt.Sprintf(partFormat, generation, rank) }

func parsePartName(name string) (generation int, ok bool) {
	var rank int
	_, err := fmt.Sscanf(name, "part-%d-%d.safetensors", &generation, &rank)
	return generation, err == nil && generation > 0 && name == partName(generation, rank)
}

// folder is the place of one checkpoint. It never touches a file whose name is not of the format.
type folder struct {
	disk
	path string
}

func (f folder) join(name string) string { return filepath.Join(f.path, name) }

// lock must be held to change the folder, since a save removes the files of all others.
func (f folder) lock() (unlock func(), err error) {
	return lock(f.path, os.O_RDONLY|syscall.O_NONBLOCK) // a pipe in its place must not hang the save
}

// begin makes and locks the folder, and returns a generation that no file in it has.
func (f folder) begin() (generation int, unlock func(), err error) {
	if err := makeDir(f.disk, f.path); err != nil {
		_ = f.sweep(func(int) bool { return false }) // in case it was made
		return 0, nil, err
	}
	if unlock, err = f.lock(); err != nil {
		return 0, nil, err
	}
	files, err := os.ReadDir(f.path)
	newest := 0
	for _, each := range files {
		if generation, ok := parsePartName(each.Name()); ok {
			newest = max(newest, generation)
		}
	}
	return newest + 1, unlock, err
}

// commit puts a manifest in place. If it fails, the one before stands.
func (f folder) commit(m *manifest) error {
	for _, part := range m.Files {
		if _, err := os.Stat(f.join(part.Name)); err != nil {
			return fmt.Errorf("all ranks must see the same folder: %w", err)
		}
	}
	text, err := m.encode()
	if err != nil {
		return err
	}
	partial := f.join(manifestName + partialSuffix)
	err = writeFile(f.disk, partial, os.O_CREATE|os.O_TRUNC, func(out io.WriterAt) error {
		_, err := out.WriteAt(text, 0)
		return err
	})
	if err != nil {
		return err
	}
	return publish(f.disk, partial, f.join(manifestName))
}

// sweep removes the files of some generations, a manifest that was never committed, and the folder if that empties it.
func (f folder) sweep(doomed func(generation int) bool) error {
	files, err := os.ReadDir(f.path)
	left := len(files)
	for _, each := range files {
		if generation, ok := parsePartName(each.Name()); ok && doomed(generation) || each.Name() == manifestName+partialSuffix {
			err = errors.Join(err, f.Remove(f.join(each.Name())))
			left--
		}
	}
	if err != nil || left > 0 {
		return err
	}
	return f.Remove(f.path)
}

// remove deletes the checkpoint, the manifest first, so that what a kill leaves counts as unfinished.
// Of a link, which may lead to another run's checkpoint, it deletes only the link.
func (f folder) remove() error {
	if stat, err := os.Lstat(f.path); err == nil && !stat.IsDir() {
		return f.Remove(f.path)
	}
	if err := f.Remove(f.join(manifestName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return f.sweep(func(int) bool { return true })
}

func (f folder) isUnfinished() bool {
	_, err := os.Lstat(f.join(manifestName))
	return errors.Is(err, fs.ErrNotExist)
}
