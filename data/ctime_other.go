//go:build !linux && !darwin

package data

func changeTime(string) int64 { return 0 }
