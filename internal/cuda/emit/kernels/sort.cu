// The first KEEP places of each sorted row. Given: T; Key, which is unsigned and as wide; SIZE, and PADDED, a power of two that
// is no less; DESCENDING; and THREADS.

// Keys rise as the elements do. All NaNs have one, and so have the two zeros.
INLINE Key rising(int x) { return x ^ 0x80000000u; }
INLINE Key rising(i64 x) { return x ^ 1ull << 63; }
INLINE Key rising(float x) {
  unsigned bits = x == 0 ? 0 : __float_as_uint(x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A place past the end sorts last.
INLINE Key key_at(const T* row, int place) { return place >= SIZE ? ~Key(0) : DESCENDING ? ~rising(row[place]) : rising(row[place]); }

INLINE unsigned least_in_warp(unsigned x) { return __reduce_min_sync(~0u, x); }
INLINE u64 least_in_warp(u64 x) {
  unsigned high = least_in_warp(unsigned(x >> 32));
  return (u64)high << 32 | least_in_warp(x >> 32 == high ? unsigned(x) : ~0u);
}

// A warp holds a row of at most 1024 in registers, and picks the least of what is left, at most 32 times.
INLINE void by_picking(const T* x, int* order, i64 rows) {
  constexpr int PER = SIZE > 1024 ? 1 : (SIZE + 31) / 32;
  take_turn();
  i64 row = (i64)blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  if (row >= rows) return;
  unsigned lane = threadIdx.x % 32, taken = 0, own = 0;
  Key keys[PER];
  UNROLL(i, PER) keys[i] = key_at(x + row * SIZE, 32 * i + lane);
  _Pragma("unroll 1") for (int round = 0; round < KEEP; round++) {
    Key least = ~Key(0);
    unsigned place = ~0u;
    UNROLL(j, PER) {
      int i = PER - 1 - j;
      if (!(taken >> i & 1) && keys[i] <= least) least = keys[i], place = 32 * i + lane;
    }
    place = least_in_warp(least == least_in_warp(least) ? place : ~0u);
    if (place % 32 == lane) taken |= 1u << place / 32;
    if (round == lane) own = place;
  }
  if (lane < KEEP) order[row * KEEP + lane] = own;
}

// A block sorts a row in shared memory, with a bitonic network. Places break ties, which makes that stable.
INLINE void by_network(const T* x, int* order, i64) {
  take_turn();
  Key* keys = (Key*)dynamic_shared;
  int* places = (int*)(keys + PADDED);
  for (int i = threadIdx.x; i < PADDED; i += THREADS) keys[i] = key_at(x + (i64)blockIdx.x * SIZE, i), places[i] = i;
  for (int run = 2; run <= PADDED; run *= 2) {
    for (int apart = run / 2; apart > 0; apart /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < PADDED / 2; pair += THREADS) {
        int i = 2 * pair - (pair & apart - 1), j = i + apart, first = places[i], second = places[j];
        Key a = keys[i], b = keys[j];
        if ((b < a || b == a && second < first) == !(i & run)) keys[i] = b, keys[j] = a, places[i] = second, places[j] = first;
      }
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < KEEP; i += THREADS) order[(i64)blockIdx.x * KEEP + i] = places[i];
}
