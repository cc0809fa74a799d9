// Scatter. Given: T, ADD, GREATEST, OUTER, SIZE, COUNT, INNER, the strides INDEX_* and SOURCE_*, and OWNERS and WIDTH.
// Each method takes the live parts of OUTER and COUNT. Only one of them is ever short, and COUNT only if OUTER is 1.

INLINE int index_at(const int* index, i64 o, i64 i, i64 n) { return index[o * INDEX_0 + i * INDEX_1 + n * INDEX_2]; }
INLINE T source_at(const T* source, i64 o, i64 i, i64 n) { return source[o * SOURCE_0 + i * SOURCE_1 + n * SOURCE_2]; }

template <class V> INLINE void update(V* p, V x) {
  if constexpr (ADD) x = plus(*p, x);
  *p = x;
}

INLINE void add_at_once(float* p, float x) { atomicAdd(p, x); }
INLINE void add_at_once(int* p, int x) { atomicAdd(p, x); }
INLINE void add_at_once(i64* p, i64 x) { atomicAdd((u64*)p, (u64)x); }

// Positive floats rank as their bits do, and negative ones the other way. Neither displaces a positive NaN.
INLINE void raise_at_once(float* p, float x) {
  float old = *(volatile float*)p;
  if (old != old || x < old) return;
  if (x != x) atomicMax((int*)p, 0x7fffffff);
  else if (__float_as_int(x) >= 0) atomicMax((int*)p, __float_as_int(x));
  else atomicMin((unsigned*)p, __float_as_uint(x));
}

// A thread takes one element, in any order.
template <class V> INLINE void unordered(V* array, const int* __restrict__ index, const V* __restrict__ source, i64 outer, i64 count) {
  u64 id = blockIdx.x * 256ull + threadIdx.x;
  if (id >= outer * count * INNER) return;
  i64 n = id % INNER, i = id / INNER % COUNT, o = id / (INNER * COUNT);
  V* to = array + (o * SIZE + index_at(index, o, i, n)) * INNER + n;
  if constexpr (GREATEST) raise_at_once(to, source_at(source, o, i, n));
  else add_at_once(to, source_at(source, o, i, n));
}

// A block adds its share of the terms in shared memory first. OUTER is 1.
template <class V> INLINE void by_block(V* array, const int* __restrict__ index, const V* __restrict__ source, i64, i64 count) {
  __shared__ V sums[sizeof(V) * SIZE * INNER <= 1 << 15 ? SIZE * INNER : 1];
  for (int i = threadIdx.x; i < SIZE * INNER; i += 256) sums[i] = 0;
  __syncthreads();
  _Pragma("unroll 4") for (i64 id = blockIdx.x * 256 + threadIdx.x; id < count * INNER; id += gridDim.x * 256) {
    i64 n = id % INNER, i = id / INNER;
    add_at_once(sums + index_at(index, 0, i, n) * INNER + n, source_at(source, 0, i, n));
  }
  __syncthreads();
  for (int i = threadIdx.x; i < SIZE * INNER; i += 256)
    if (sums[i] != 0) add_at_once(array + i, sums[i]);
}

// A thread takes all the indices of one line.
INLINE void by_line(T* array, const int* __restrict__ index, const T* __restrict__ source, i64 outer, i64 count) {
  u64 id = blockIdx.x * 256ull + threadIdx.x;
  if (id >= outer * INNER) return;
  i64 n = id % INNER, o = id / INNER;
  for (i64 i = 0; i < count; i++) update(array + (o * SIZE + index_at(index, o, i, n)) * INNER + n, source_at(source, o, i, n));
}

// A warp owns WIDTH lines that share their indices, and on them the places that are equal modulo OWNERS.
// It looks through all the indices, and applies its own in order.
INLINE void by_owner(T* array, const int* __restrict__ index, const T* __restrict__ source, i64 outer, i64 count) {
  constexpr i64 TILES = (INNER + WIDTH - 1) / WIDTH;
  constexpr int BATCH = 8;
  u64 warp = blockIdx.x * 8ull + threadIdx.x / 32;
  if (warp >= outer * OWNERS * TILES) return;
  int lane = threadIdx.x % 32, owner = warp / TILES % OWNERS;
  i64 left = warp % TILES * WIDTH, n = left + lane, o = warp / (TILES * OWNERS);
  bool active = lane < WIDTH && n < INNER;
  // The latest place stays in a register, which spares a frequent index the trips to memory.
  int held = -1;
  T value = 0;
  T* line = array + o * SIZE * INNER + n;
  for (i64 first = 0; first < count; first += 32 * BATCH) {
    int places[BATCH];
    UNROLL(b, BATCH) places[b] = first + 32 * b + lane < count ? index_at(index, o, first + 32 * b + lane, left) : -1;
    UNROLL(b, BATCH) {
      for (unsigned mine = __ballot_sync(~0u, places[b] >= 0 && places[b] % OWNERS == owner); mine; mine &= mine - 1) {
        int from = __ffs(mine) - 1, place = __shfl_sync(~0u, places[b], from);
        if (!active) continue;
        T x = source_at(source, o, first + 32 * b + from, n);
        if (place != held) {
          if (held >= 0) line[held * INNER] = value;
          if (ADD) value = line[place * INNER];
          held = place;
        }
        update(&value, x);
      }
    }
  }
  if (held >= 0) line[held * INNER] = value;
}
