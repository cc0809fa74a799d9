package models

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// replaceFile writes beside the path and then renames, so that a crash leaves the old file or the new one. Each call
// has a file of its own, or replicas that export with no group could publish one that another has just emptied.
func replaceFile(path string, write func(io.Writer) error) error {
	dir, prefix := filepath.Dir(path), filepath.Base(path)+".partial-"
	files, _ := os.ReadDir(dir)
	for _, each := range files {
		if strings.HasPrefix(each.Name(), prefix) { // what a kill left may be all that fills the disk
			_ = os.Remove(filepath.Join(dir, each.Name()))
		}
	}
	partial := filepath.Join(dir, prefix+rand.Text())
	file, err := os.Create(partial)
	if err != nil {
		return err
	}
	defer os.Remove(partial)
	out := bufio.NewWriterSize(file, 1<<16)
	if err := cmp.Or(write(out), out.Flush(), file.Sync(), file.Close()); err != nil {
		return err
	}
	if err = os.Rename(partial, path); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("another export is writing there; give replicas their Group, or let only one of them export: %w", err)
	}
	return err
}
