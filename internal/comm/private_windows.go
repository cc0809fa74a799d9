package comm

import (
	"fmt"
	"os"
)

// openPrivate opens a file in the temporary folder, which here is the user's own. A file that is being renamed into
// place cannot be opened for a moment, so every error counts as its absence.
func openPrivate(path string) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", os.ErrNotExist, err)
	}
	return file, nil
}
