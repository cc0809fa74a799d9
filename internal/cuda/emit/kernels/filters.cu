// Adds up the terms of a weight's gradient, which are [filter, tap, channel], and writes it as [filter, channel, tap].
// Given: T, R, ELEMENTS, TAPS, CHANNELS, PARTS terms that lie APART, and the LANES threads that share an element.
// With BY_BITS, only the terms whose bits are set in present count.

INLINE void sum_filters(const T* terms, R* result, u64 present) {
  constexpr int SIDE = 256 / LANES;
  __shared__ float sums[256];
  const i64 at = (i64)blockIdx.x * SIDE + threadIdx.x % SIDE;
  float sum = 0;
  if (at < ELEMENTS) {
    _Pragma("unroll 4") for (int part = threadIdx.x / SIDE; part < PARTS; part += LANES)
      if (!BY_BITS || present >> part & 1) sum += get(terms + part * APART + at);
  }
  if (LANES > 1) {
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= SIDE) return;
    UNROLL(i, LANES - 1) sum += sums[threadIdx.x + (i + 1) * SIDE];
  }
  if (at < ELEMENTS) put(result + (at / (TAPS * CHANNELS) * CHANNELS + at % CHANNELS) * TAPS + at / CHANNELS % TAPS, sum);
}
