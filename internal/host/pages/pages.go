// Package pages takes memory off the Go heap from the system.
package pages

// Huge is the size of a huge page. Map aligns a block to it, unless the block is smaller.
const Huge = 2 << 20
