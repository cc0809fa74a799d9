package train

import (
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

// checkReplaceable refuses a folder in which the export would replace the run's own starting point, or what no run wrote.
func checkReplaceable(dir, source string) error {
	_, noRun := os.Stat(filepath.Join(dir, metricsFile))
	start, _ := os.Stat(source)
	for _, name := range []string{modelFolder, adapterFolder} {
		path := filepath.Join(dir, name)
		switch there, err := os.Stat(path); {
		case err != nil:
		case start != nil && os.SameFile(there, start):
			return fmt.Errorf("the result would replace --model, %s; choose another --out", path)
		case noRun != nil:
			return fmt.Errorf("the result would replace %s, but %s holds no run; choose another --out", path, dir)
		}
	}
	return nil
}
