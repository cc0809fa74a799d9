package x86

// L2Bytes is the size of a core's second-level cache, or a common size where the processor does not say.
func L2Bytes() int {
	const leaf = 0x80000006
	if highest, _, _, _ := cpuid(0x80000000, 0); highest >= leaf {
		if _, _, ecx, _ := cpuid(leaf, 0); ecx>>16 >= 256 {
			return int(ecx>>16) << 10
		}
	}
	return 512 << 10
}
