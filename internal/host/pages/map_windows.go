package pages

import (
	"fmt"

	"golang.org/x/sys/windows"
)

// Map takes zeroed pages from the system.
func Map(bytes int64) (uintptr, error) {
	address, err := windows.VirtualAlloc(0, uintptr(bytes), windows.MEM_COMMIT|windows.MEM_RESERVE, windows.PAGE_READWRITE)
	if err != nil {
		return 0, fmt.Errorf("mapping %d bytes: %w", bytes, err)
	}
	return address, nil
}

// Unmap returns the pages of one call of Map.
func Unmap(address uintptr, _ int64) { _ = windows.VirtualFree(address, 0, windows.MEM_RELEASE) }
