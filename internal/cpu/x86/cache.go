package x86

import "sync"

// L2Bytes is the size of a core's second-level cache, or a common size where the processor does not say.
func L2Bytes() int { return l2Bytes() }

// CPUID takes microseconds under a hypervisor.
var l2Bytes = sync.OnceValue(func() int {
	// Intel and AMD list their caches alike, at different leaves. Intel's servers put a wrong size in the older leaf.
	const intelList, amdList, older, extended = 4, 0x8000001d, 0x80000006, 0x80000000
	has := func(leaf uint32) bool {
		highest, _, _, _ := cpuid(leaf&extended, 0)
		return highest >= leaf
	}
	for _, leaf := range []uint32{intelList, amdList} {
		for entry := uint32(0); entry < 8 && has(leaf); entry++ {
			eax, ebx, ecx, _ := cpuid(leaf, entry)
			kind, level := eax&31, eax>>5&7
			if kind == 0 {
				break
			}
			if ways, partitions, line := ebx>>22+1, ebx>>12&1023+1, ebx&4095+1; level == 2 {
				return max(int(ways*partitions*line*(ecx+1)), 256<<10)
			}
		}
	}
	if _, _, ecx, _ := cpuid(older, 0); has(older) && ecx>>16 >= 256 {
		return int(ecx>>16) << 10
	}
	return 512 << 10
})
