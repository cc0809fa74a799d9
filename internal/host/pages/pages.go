// Package pages takes memory off the Go heap from the system.
package pages

// Huge is the size of a huge page.
const Huge = 2 << 20
