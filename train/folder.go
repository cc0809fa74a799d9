package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

// What a run's folder holds.
const (
	metricsFile      = "metrics.jsonl"
	curveFile        = "loss.svg"
	lockFile         = ".lock"
	boardFolder      = "tensorboard"
	checkpointFolder = "checkpoints"
	modelFolder      = "model"
	adapterFolder    = "adapter"
)

// lockFolder makes a run's folder and takes it for this process. The system frees it however the process ends.
func lockFolder(dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, fmt.Errorf("--out: %w", err)
	}
	// A run that was just killed may take a moment to end.
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	lock := flock.New(filepath.Join(dir, lockFile))
	switch _, err := lock.TryLockContext(ctx, 20*time.Millisecond); {
	case errors.Is(err, context.DeadlineExceeded):
		return nil, fmt.Errorf("another run is using %s; wait for it, or choose another --out", dir)
	case err != nil:
		return nil, fmt.Errorf("cannot lock %s: %w", dir, err)
	}
	return lock, nil
}

// ownPaths lists a run's folder and what the run writes there, none of which is data.
func ownPaths(dir string) []string {
	paths := []string{dir}
	for _, name := range []string{metricsFile, curveFile, boardFolder, checkpointFolder, modelFolder, adapterFolder} {
		paths = append(paths, filepath.Join(dir, name))
	}
	return paths
}

// checkKeepsSource refuses a folder in which the export would replace the run's own starting point.
func checkKeepsSource(dir, source string) error {
	start, _ := os.Stat(source)
	for _, name := range []string{modelFolder, adapterFolder} {
		path := filepath.Join(dir, name)
		if there, err := os.Stat(path); err == nil && start != nil && os.SameFile(there, start) {
			return fmt.Errorf("the result would replace --model, %s; choose another --out", path)
		}
	}
	return nil
}

// checkUnused refuses to start afresh over another program's files, or the result of a run whose checkpoints are gone.
func checkUnused(dir string) error {
	for _, name := range []string{modelFolder, adapterFolder, metricsFile} {
		path := filepath.Join(dir, name)
		if _, err := os.Stat(path); err == nil && (name != metricsFile || !isHistory(path)) {
			return fmt.Errorf("a new run would replace %s, and %s has no checkpoint to resume from; move it, or choose another --out", path, dir)
		}
	}
	return nil
}

// replaceFolder fills a folder under another name, so that a kill never leaves a part of one, or a mix of two.
// What the user has added to the old one, such as a model card or a repository, stays.
func replaceFolder(dir string, fill func(partial string) error) error {
	partial, old := hiddenBeside(dir, "partial"), hiddenBeside(dir, "old")
	defer os.RemoveAll(partial)
	if err := cmp.Or(os.RemoveAll(partial), retire(old, dir)); err != nil {
		return err
	}
	if err := fill(partial); err != nil {
		return err
	}
	if err := os.Rename(dir, old); err != nil && !os.IsNotExist(err) {
		return err
	}
	if err := os.Rename(partial, dir); err != nil {
		return err
	}
	return retire(old, dir)
}

// hiddenBeside is a name that nobody gives a backup, as they do model.old.
func hiddenBeside(dir, suffix string) string {
	return filepath.Join(filepath.Dir(dir), "."+filepath.Base(dir)+"."+suffix)
}

// retire removes an old folder, if there is one, after moving to its successor what that lacks.
func retire(old, dir string) error {
	if info, err := os.Lstat(old); err != nil || !info.IsDir() { // a link's target is not ours
		return os.RemoveAll(old)
	}
	if _, err := os.Lstat(dir); os.IsNotExist(err) { // a kill came between the two renames
		return os.Rename(old, dir)
	}
	entries, err := os.ReadDir(old)
	for _, e := range entries {
		if _, absent := os.Lstat(filepath.Join(dir, e.Name())); os.IsNotExist(absent) {
			err = cmp.Or(err, os.Rename(filepath.Join(old, e.Name()), filepath.Join(dir, e.Name())))
		}
	}
	if err != nil {
		return err
	}
	return os.RemoveAll(old)
}
