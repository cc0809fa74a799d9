// Attention in tiles, after tiles.cu. Given: SPANS, PACKED, BIAS, DROPOUT, SINKS and CAP, which may be zero; and RISES, whether the
// scale is positive; PADDING, whether the bias is one row for all heads and queries; SHORT, whether there are at most 2^16 keys;
// DENSE_BIAS, whether any other bias lies key by key, and PAIRED_BIAS, whether a tile's pairs of it are aligned too; BIAS_GRAD, whether the
// kernel writes the bias's gradient, and WIDE_SLOPES, whether a tile's rows of that start at multiples of 16 bytes.
// A block keeps OWN rows and streams the others past them. The gradient takes two kernels, one by queries and one by keys, so it
// needs no atomics and repeats. This file has what the kernels share.

struct Strides { i64 batch, position, head; };

// What the kernel by queries leaves about each query for the kernel by keys.
struct __align__(16) Query {
  float stats, dot;  // dot is that of the output and its gradient
  float excess;      // the binary logarithm of what rounding took from stats
  int first, count;  // the keys that it sees
  unsigned seeds[2];  // of its dropout
};

// Below this size, stats gives the weights to about a part in a million.
constexpr float PRECISE_STATS = 32, LOG2_E = 1.44269504f;

struct Range { int low, high; };

struct Problem {
  T *q, *k, *v, *out;
  float* stats;
  const int* spans;
  const float* bias;
  const unsigned* seeds;
  const float* rate;
  T *dout, *dq, *dk, *dv;
  Query* notes;  // [batch, head, query], and after them a Range for each [batch, band of 16 queries]
  T* dbias;
  i64 batch, queries, keys, heads, kv_heads, lookahead, window, examples;
  Strides at_q, at_k, at_v, at_out, at_dout, at_dq, at_dk, at_dv;
  i64 at_bias[4];
  float scale;
};

INLINE T* head_of(T* p, const Strides& s, int b, int h) { return p + b * s.batch + h * s.head; }
INLINE int query_bands(const Problem& p) { return ((int)p.queries + 15) / 16; }
INLINE Query* notes_of(const Problem& p, int b, int h) { return p.notes + (b * p.heads + h) * p.queries; }
INLINE Range* ranges_of(const Problem& p, int b) { return (Range*)notes_of(p, p.batch, 0) + (i64)b * query_bands(p); }
INLINE bool sees(const Query& q, int key) { return (unsigned)(key - q.first) < (unsigned)q.count; }

INLINE float& stats_of(const Problem& p, int b, int h, int i) {
  return p.stats[PACKED ? i * p.heads + h : (b * p.heads + h) * p.queries + i];
}

INLINE float weight_of(float score, const Query& q) { return quick_exp2((score - q.stats) * LOG2_E - q.excess); }

INLINE Query visible(const Problem& p, int b, int i) {
  if (i >= p.queries) return {};
  int first = 0, end = lesser(p.keys, i + p.lookahead + 1);
  if (SPANS) {
    const int* span = p.spans + 2 * (b * p.queries + i);
    first = lesser(greater(span[0], 0), (int)p.keys);
    end = lesser(end, greater(span[1], 0));
  }
  if (PACKED) {
    int low = 0, high = p.examples;
    while (high - low > 1) {
      int middle = (low + high) / 2;
      if (p.spans[middle] <= i) low = middle;
      else high = middle;
    }
    first = p.spans[low], end = lesser(end, p.spans[high]);
  }
  if (p.window) first = greater<i64>(first, i + p.lookahead + 1 - p.window);
  return {0, 0, 0, first, greater(end - first, 0)};
}

INLINE Range warp_hull(Range r) { return {-across_lanes<Peak, 32>(-r.low), across_lanes<Peak, 32>(r.high)}; }

// The smallest range that holds the ranges of all the block's warps.
INLINE Range hull(Range r) {
  __shared__ int lows[THREADS / 32], highs[THREADS / 32];
  if (lane() == 0) lows[threadIdx.x / 32] = -r.low, highs[threadIdx.x / 32] = r.high;
  __syncthreads();
  return {-across_warps<Peak, THREADS / 32>(lows, -0x7fffffff), across_warps<Peak, THREADS / 32>(highs, 0)};
}

// A bias that is no padding is fetched a tile at a time, ahead of the products.
constexpr bool SQUARE_BIAS = BIAS && !PADDING;

INLINE i64 bias_step(const Problem& p) { return DENSE_BIAS ? 1 : p.at_bias[3]; }

INLINE const float* bias_at(const Problem& p, int b, int h, int i, int key) {
  return p.bias + b * p.at_bias[0] + h * p.at_bias[1] + i * p.at_bias[2] + key * bias_step(p);
}

// Has the cache fetch the tile of the bias that starts at a query and a key.
template <int QUERIES, int KEYS> INLINE void call_for_biases(const Problem& p, int b, int h, int top, int left) {
  constexpr int LINES = (KEYS + 31) / 32;
  if (DENSE_BIAS) UNROLL(n, (QUERIES * LINES + THREADS - 1) / THREADS) {
    int place = n * THREADS + threadIdx.x, i = top + place / LINES, key = left + place % LINES * 32;
    if (place < QUERIES * LINES && i < p.queries && key < p.keys) prefetch(bias_at(p, b, h, i, key));
  }
}

// The scores of a block's queries for a tile of keys, or their like, in shared memory.
typedef Tile<STEP, T> Square;

INLINE void keep_square(Square to, const Scores& s) {
  __syncwarp();
  UNROLL(n, STEP / 8) UNROLL(half, 2) {
    float pair[2] = {s[n][2 * half], s[n][2 * half + 1]};
    store(to.at(own_row(half), column(n, 0)), pair);
  }
  __syncwarp();
}

// A score, and its derivative by the scaled product. With PADDING the caller adds the bias.
struct Score {
  float value, bend = 1;

  __device__ __forceinline__ Score(float ready) : value(ready) {}
  __device__ __forceinline__ Score(const Problem& p, float product, const float& bias) {
    value = __fmul_rn(product, p.scale);  // never fused, so that every kernel rounds a large score alike
    if (CAP != 0) {
      float squashed = sizeof(T) == 4 ? tanhf(value * (1 / CAP)) : quick_tanh(value * (1 / CAP));
      value = __fmul_rn(CAP, squashed), bend = 1 - squashed * squashed;
    }
    if (SQUARE_BIAS) value += bias;
  }
};

struct Dropout {
  unsigned least;  // of the 24 bits that keep a probability
  float gain;
  __device__ Dropout(const Problem& p) : least(DROPOUT ? ceilf(*p.rate * 16777216) : 0), gain(DROPOUT ? 1 / (1 - *p.rate) : 1) {}

  // What a probability is multiplied by.
  __device__ float factor(bool is_kept) const { return is_kept ? gain : 0; }
  __device__ float factor(const Query& q, int key) const { return factor(keeps(q, key)); }

  // The hash's first shift leaves nothing of a SHORT position.
  __device__ bool keeps(const Query& q, int key) const {
    if (!DROPOUT) return true;
    unsigned x = (key - q.first) ^ q.seeds[0];
    x = (x ^ (SHORT ? q.seeds[0] : x) >> 16) * HASH_FACTOR_1;
    x = (x ^ x >> 15) * HASH_FACTOR_2;
    return (hash_bits(x ^ x >> 15, q.seeds[1]) & 0xffffff) >= least;
  }
};

INLINE float padding_at(const Problem& p, int b, int key) { return p.bias[b * p.at_bias[0] + lesser(key, (int)p.keys - 1) * p.at_bias[3]]; }

// Never fused, so that a lone key's slope cancels its query's dot exactly.
INLINE float kept(float slope, float factor) { return DROPOUT ? __fmul_rn(slope, factor) : slope; }

// The place of a block that owns queries. Late queries, which see the most keys, go first, and heads that share keys go together.
struct QueryBlock {
  int b, h, top, part;
  const T *k, *v;
  Query mine[2];
  Range keys, band_keys, common;  // those that any query sees, any of the warp's, and all of the warp's
  int unbiased = 0x7fffffff;      // with PADDING, the first key that is seen and has a bias

  __device__ __forceinline__ QueryBlock(const Problem& p) {
    unsigned tiles = ((int)p.queries + OWN - 1) / OWN, kv_heads = p.kv_heads, group = (unsigned)p.heads / kv_heads;
    unsigned block = blockIdx.x / PARTS, tile = block / group, kv = tile / tiles % kv_heads;
    b = tile / tiles / kv_heads, h = kv * group + block % group, top = (tiles - 1 - tile % tiles) * OWN, part = blockIdx.x % PARTS;
    k = head_of(p.k, p.at_k, b, kv), v = head_of(p.v, p.at_v, b, kv);
  }

  __device__ __forceinline__ void fetch_own(const Problem& p, Own to, T* from, const Strides& s) const {
    fetch(to, head_of(from, s, b, h), s.position, top, p.queries);
  }

  // Returns where the padding starts that hides all later keys. Their tiles are left out, and most others need no bias.
  __device__ __forceinline__ int find_padding(const Problem& p) {
    Range r = {0x7fffffff, 0};
    _Pragma("unroll 8") for (int key = lane(); key < p.keys; key += 32) {
      float bias = padding_at(p, b, key);
      if (bias != 0) r.low = lesser(r.low, key);
      if (bias != -INFINITE) r.high = key + 1;
    }
    r = warp_hull(r);
    if (r.low < r.high) unbiased = r.low;
    return r.high;
  }

  __device__ __forceinline__ void find_keys(const Problem& p) {
    int end = PADDING ? find_padding(p) : 0;
    Range any = {0x7fffffff, 0};
    UNROLL(half, 2) {
      Query& q = mine[half] = visible(p, b, top + own_row(half));
      if (PADDING) q.count = greater(lesser(q.count, end - q.first), 0);
      if (DROPOUT && q.count) UNROLL(n, 2) q.seeds[n] = p.seeds[2 * ((b * p.queries + top + own_row(half)) * p.heads + h) + n];
      if (q.count) any = {lesser(any.low, q.first), greater(any.high, q.first + q.count)};
    }
    keys = hull(band_keys = warp_hull(any));
    find_common();
  }

  __device__ __forceinline__ void find_common() {
    Range turned = warp_hull({lesser(mine[0].first + mine[0].count, mine[1].first + mine[1].count), greater(mine[0].first, mine[1].first)});
    common = {turned.high, turned.low};
  }

  __device__ __forceinline__ void fetch_keys(const Problem& p, const Stage& to, int left) const {
    if (left >= keys.high) return;
    fetch(to.first, k, p.at_k.position, left, keys.high);
    fetch(to.second, v, p.at_v.position, left, keys.high);
  }

  // With PADDING, turns a tile's products into its scores.
  __device__ __forceinline__ void pad(const Problem& p, Scores& s, int left) const {
    if (!PADDING) return;
    UNROLL(n, STEP / 8) UNROLL(e, 4) s[n][e] = __fmul_rn(s[n][e], p.scale);
    if (left + STEP > unbiased) UNROLL(n, STEP / 8) UNROLL(e, 4) s[n][e] += padding_at(p, b, left + column(n, e));
  }

  __device__ __forceinline__ void fetch_biases(const Problem& p, Scores& to, int left) const {
    if (!SQUARE_BIAS) return;
    int first = left + column(0, 0), room = (int)p.keys - first;
    UNROLL(half, 2) {
      const float* row = bias_at(p, b, h, lesser(top + own_row(half), (int)p.queries - 1), first);
      UNROLL(n, STEP / 8) {
        float pair[2] = {};
        if (PAIRED_BIAS && 8 * n < room) load(pair, row + 8 * n);
        if (!PAIRED_BIAS) UNROLL(e, 2) if (8 * n + e < room) pair[e] = row[(8 * n + e) * bias_step(p)];
        UNROLL(e, 2) to[n][2 * half + e] = pair[e];
      }
    }
    call_for_biases<OWN, STEP>(p, b, h, top, left + STEP);
  }

  __device__ __forceinline__ Score score(const Problem& p, const Scores& s, const Scores& biases, int n, int e) const {
    if (PADDING) return s[n][e];
    return {p, s[n][e], biases[n][e]};
  }

  // Writes the warp's rows of a square as the bias's gradient, for the keys from left on and before end.
  __device__ __forceinline__ void write_slopes(const Problem& p, Square from, int left, int end) const {
    constexpr int UNIT = WIDE_SLOPES ? Square::PER_COPY : 1, UNITS = STEP / UNIT;
    T* to = p.dbias + ((b * p.heads + h) * p.queries + top + 16 * band()) * p.keys + left;
    int rows = part ? 0 : (int)p.queries - top - 16 * band();
    _Pragma("unroll 8") for (unsigned i = lane(); i < 16 * UNITS; i += 32) {
      int r = i / UNITS, c = i % UNITS * UNIT;
      if (r >= rows || left + c >= end) continue;
      if (WIDE_SLOPES) *(uint4*)(to + r * p.keys + c) = *(const uint4*)from.at(16 * band() + r, c);
      else to[r * p.keys + c] = *from.at(16 * band() + r, c);
    }
  }

  __device__ __forceinline__ float factor(const Dropout& dropout, int left, int n, int e) const {
    return dropout.factor(mine[e / 2], left + column(n, e));
  }

  // Replaces the elements of the keys that a query does not see. Most tiles have none.
  __device__ __forceinline__ void hide(Scores& s, int left, float with) const {
    if (left >= common.low && left + STEP <= common.high) return;
    UNROLL(n, STEP / 8) UNROLL(e, 4) if (!sees(mine[e / 2], left + column(n, e))) s[n][e] = with;
  }
};
