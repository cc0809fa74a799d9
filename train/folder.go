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
