//go:build !(linux && amd64)

package x86

func enableTiles() bool { return false }
