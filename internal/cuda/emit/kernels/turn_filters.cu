// Moves many filters between [filter, channel, tap] and [filter, tap, channel]. A thread has all taps of four channels, so all its
// accesses are wide. Given: T, R, ELEMENTS, TAPS and CHANNELS; and as in filters.cu PARTS, APART and BY_BITS.

struct Place {
  i64 number = (i64)blockIdx.x * 256 + threadIdx.x;
  __device__ bool exists() const { return number < ELEMENTS / TAPS / 4; }
  __device__ i64 by_channels(int i) const { return 4 * (number * TAPS + i); }
  __device__ i64 by_taps(int tap) const { return (number / (CHANNELS / 4) * TAPS + tap) * CHANNELS + number % (CHANNELS / 4) * 4; }
};

INLINE void turn_filters(const T* weight, R* result) {
  const Place at;
  if (!at.exists()) return;
  float x[TAPS][4], turned[4];
  UNROLL(i, TAPS) load(x[i], weight + at.by_channels(i));
  UNROLL(tap, TAPS) {
    UNROLL(c, 4) turned[c] = x[(c * TAPS + tap) / 4][(c * TAPS + tap) % 4];
    store(result + at.by_taps(tap), turned);
  }
}

INLINE void sum_filters(const T* terms, R* result, u64 present) {
  const Place at;
  if (!at.exists()) return;
  float sums[TAPS][4] = {}, x[4];
  _Pragma("unroll 1") for (int part = 0; part < PARTS; part++) {
    if (BY_BITS && !(present >> part & 1)) continue;
    UNROLL(tap, TAPS) {
      load(x, terms + part * APART + at.by_taps(tap));
      UNROLL(c, 4) sums[tap][c] += x[c];
    }
  }
  UNROLL(i, TAPS) {
    UNROLL(j, 4) x[j] = sums[(4 * i + j) % TAPS][(4 * i + j) / TAPS];
    store(result + at.by_channels(i), x);
  }
}
