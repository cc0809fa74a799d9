// Attention's gradient, after attention.cu. With HANDS, the kernel by queries leaves what its dropout keeps to the kernel by keys.

// The 32 words for a band of 16 queries and a tile of 64 keys. A lane's is at lane%4*8 + lane/4, and has element [n][e] in bit 4n + e.
INLINE unsigned* draws_of(const Problem& p, int b, int h, int band, int key) {
  int tiles = ((int)p.keys + 63) / 64;
  return (unsigned*)(p.notes + p.batch * (p.heads + 1) * p.queries) + (((b * p.heads + h) * query_bands(p) + band) * tiles + key / 64) * 32;
}

// Takes each query's dot from its weights, not from the rounded output, and sets its excess so that they add up to one.
// The queries, their gradients and the first tile of keys must be on their way, and are again afterwards.
INLINE void sum_again(const Problem& p, QueryBlock& at, Own queries, Own douts) {
  Dropout dropout(p);
  Stage in(douts.end(), 0);
  float total[2] = {}, dot[2] = {};
  for (int left = at.keys.low; left < at.keys.high; left += STEP) {
    Scores s, slope, biases;
    at.fetch_biases(p, biases, left);
    finish_fetches();
    start_scores(s, queries, in.first), start_scores(slope, douts, in.second);
    finish(s), finish(slope);
    at.pad(p, s, left);
    UNROLL(n, STEP / 8) UNROLL(e, 4) {
      float weight = weight_of(at.score(p, s, biases, n, e).value, at.mine[e / 2]);
      bool seen = sees(at.mine[e / 2], left + column(n, e));
      total[e / 2] += seen ? weight : 0;
      dot[e / 2] += seen ? weight * kept(slope[n][e], at.factor(dropout, left, n, e)) : 0;
    }
    if (at.keys.high - at.keys.low <= STEP) break;
    __syncthreads();
    at.fetch_keys(p, in, left + STEP < at.keys.high ? left + STEP : at.keys.low);
  }
  UNROLL(half, 2) {
    Query& q = at.mine[half];
    float sum = across_lanes<Sum, 4>(total[half]), weighted = across_lanes<Sum, 4>(dot[half]);
    if (SINKS) sum = 1;  // the sink has what the keys lack
    if (q.count) q.dot = weighted / sum;
    if (fabsf(q.stats) > PRECISE_STATS) q.excess = log2f(sum);
  }
}

// The lane's share of the dot of a row of the output and of its gradient, which has arrived.
INLINE float share_of_dot(const T* out, Own douts, int row) {
  constexpr int UNIT = WIDE ? Own::PER_COPY : 1;
  float dot = 0;
  _Pragma("unroll 8") for (int c = lane() % 4 * UNIT; c < SIZE; c += 4 * UNIT) {
    float x[Own::PER_COPY], y[Own::PER_COPY];
    if (WIDE) load(x, out + c), load(y, douts.at(row, c));
    else x[0] = get(out + c), y[0] = get(douts.at(row, c));
    UNROLL(e, UNIT) dot += x[e] * y[e];
  }
  return dot;
}

// Gives the bias no gradient at the keys of the tiles that a block leaves out.
INLINE void clear_slopes(const Problem& p, const QueryBlock& at, Square square) {
  int first = lesser(at.keys.low, (int)p.keys), tiles = (greater(at.keys.high - first, 0) + STEP - 1) / STEP;
  keep_square(square, {});
  for (int left = 0; left < first; left += STEP) at.write_slopes(p, square, left, first);
  for (int left = first + tiles * STEP; left < p.keys; left += STEP) at.write_slopes(p, square, left, p.keys);
}

INLINE void backward_by_queries(const Problem& p) {
  Own queries = first_tile(), douts{{queries.end()}};
  QueryBlock at(p);
  Dropout dropout(p);
  at.fetch_own(p, douts, p.dout, p.at_dout), commit_copies();
  at.fetch_own(p, queries, p.q, p.at_q), commit_copies();
  at.find_keys(p);
  at.fetch_keys(p, Stage(douts.end(), 0), at.keys.low), commit_copies();
  UNROLL(half, 2) if (at.mine[half].count) at.mine[half].stats = stats_of(p, at.b, at.h, at.top + own_row(half));
  await_copies<2>();
  __syncthreads();
  UNROLL(half, 2) {
    int i = lesser(at.top + own_row(half), (int)p.queries - 1);
    at.mine[half].dot = share_of_dot(head_of(p.out, p.at_out, at.b, at.h) + i * p.at_out.position, douts, own_row(half));
  }
  UNROLL(half, 2) {
    Query& q = at.mine[half];
    q.dot = across_lanes<Sum, 4>(q.dot);
    if (q.stats == -INFINITE) q = {};
  }
  at.find_common();
  // Among few keys the dot cancels most of each slope, and to sum again costs little.
  bool imprecise = fmaxf(fabsf(at.mine[0].stats), fabsf(at.mine[1].stats)) > PRECISE_STATS;
  if (__syncthreads_or(imprecise || at.keys.high - at.keys.low <= greater(STEP, 32))) sum_again(p, at, queries, douts);
  UNROLL(half, 2) {
    int i = at.top + own_row(half);
    if (lane() % 4 || i >= p.queries || at.part) continue;
    notes_of(p, at.b, at.h)[i] = at.mine[half];
    if (at.h == 0 && i % 16 == 0) ranges_of(p, at.b)[i / 16] = at.band_keys;
  }
  Square slopes{Stage(douts.end(), 2).first.start};
  if (BIAS_GRAD) clear_slopes(p, at, slopes);
  Rows dq = {};
  for (int left = at.keys.low, stage = 0; left < at.keys.high; left += STEP, stage ^= 1) {
    Scores s, slope, biases;
    at.fetch_biases(p, biases, left);
    finish_fetches();
    Stage in(douts.end(), stage);
    start_scores(s, queries, in.first), start_scores(slope, douts, in.second);
    at.fetch_keys(p, Stage(douts.end(), stage ^ 1), left + STEP);
    unsigned draws = 0;
    if constexpr (HANDS) {  // while the products run
      UNROLL(n, 8) {
        UNROLL(e, 4) if (dropout.keeps(at.mine[e / 2], left + column(n, e))) draws |= 1u << 4 * n + e;
        asm volatile("" : "+r"(draws));
      }
      if (at.top + 16 * band() < p.queries) draws_of(p, at.b, at.h, at.top / 16 + band(), left)[lane() % 4 * 8 + lane() / 4] = draws;
    }
    finish(s), finish(slope);
    at.pad(p, s, left);
    UNROLL(n, STEP / 8) UNROLL(e, 4) {
      const Query& q = at.mine[e / 2];
      Score score = at.score(p, s, biases, n, e);
      bool is_kept = HANDS ? draws & 1u << (4 * n + e) % 32 : dropout.keeps(q, left + column(n, e));
      s[n][e] = weight_of(score.value, q) * score.bend * (kept(slope[n][e], dropout.factor(is_kept)) - q.dot);
    }
    at.hide(s, left, 0);
    if (BIAS_GRAD) keep_square(slopes, s);
    start_weighted(dq, s, in.first, at.part);
    if (BIAS_GRAD) at.write_slopes(p, slopes, left, p.keys);
    finish(dq);
  }
  if (at.keys.low >= at.keys.high) finish_fetches();
  write_rows(head_of(p.dq, p.at_dq, at.b, at.h), p.at_dq.position, at.top, p.queries, dq, {p.scale, p.scale}, queries, at.part);
}

// The place of a block that owns keys, and of the queries that it has come to.
struct KeyBlock {
  int b, kv, top, part, h, last_head, left;
  Range seers = {0x7fffffff, 0};
  float padding[2] = {};

  __device__ __forceinline__ KeyBlock(const Problem& p) {
    unsigned tiles = ((int)p.keys + OWN - 1) / OWN, kv_heads = p.kv_heads, block = blockIdx.x / PARTS;
    b = block / tiles / kv_heads, kv = block / tiles % kv_heads, top = block % tiles * OWN, part = blockIdx.x % PARTS;
    if (PADDING) UNROLL(half, 2) padding[half] = padding_at(p, b, key(2 * half));
  }

  __device__ __forceinline__ void find_queries(const Problem& p) {
    _Pragma("unroll 4") for (int i = threadIdx.x; i < query_bands(p); i += THREADS) {
      Range r = ranges_of(p, b)[i];
      if (r.low < top + OWN && r.high > top) seers = {lesser(seers.low, 16 * i), lesser(16 * i + 16, (int)p.queries)};
    }
    seers = hull(warp_hull(seers));
    int group = (unsigned)p.heads / (unsigned)p.kv_heads;
    last_head = (kv + 1) * group, h = seers.low < seers.high ? kv * group : last_head, left = seers.low;
  }

  __device__ __forceinline__ KeyBlock next() const {
    KeyBlock n = *this;
    if ((n.left += STEP) >= seers.high) n.h++, n.left = seers.low;
    return n;
  }

  __device__ __forceinline__ void fetch_queries(const Problem& p, const Stage& to, Query* notes) const {
    if (h >= last_head) return;
    fetch(to.first, head_of(p.q, p.at_q, b, h), p.at_q.position, left, seers.high);
    fetch(to.second, head_of(p.dout, p.at_dout, b, h), p.at_dout.position, left, seers.high);
    constexpr int PIECES = sizeof(Query) / 16;
    for (int i = threadIdx.x; i < STEP * PIECES; i += THREADS)
      start_copy((uint4*)notes + i, (uint4*)(notes_of(p, b, h) + left) + i, left + i / PIECES < seers.high);
  }

  __device__ __forceinline__ int key(int e) const { return top + own_row(e / 2); }

  __device__ __forceinline__ void fetch_biases(const Problem& p, Scores& to) const {
    if (!SQUARE_BIAS) return;
    int first = left + column(0, 0), room = (int)p.queries - first;
    UNROLL(half, 2) {
      const float* start = bias_at(p, b, h, first, lesser(key(2 * half), (int)p.keys - 1));
      UNROLL(n, STEP / 8) UNROLL(e, 2) to[n][2 * half + e] = 8 * n + e < room ? start[(8 * n + e) * p.at_bias[2]] : 0;
    }
    call_for_biases<STEP, OWN>(p, b, h, left + STEP, top);
  }

  __device__ __forceinline__ Score score(const Problem& p, const Scores& s, const Scores& biases, int n, int e) const {
    if (PADDING) return __fmul_rn(s[n][e], p.scale) + padding[e / 2];
    return {p, s[n][e], biases[n][e]};
  }

  // Each band of queries has two words for the lane. Those of keys that no query sees hold anything.
  __device__ __forceinline__ void fetch_draws(const Problem& p, uint2 (&draws)[4]) const {
    int key = lesser(top + 16 * band(), (int)p.keys - 1);
    UNROLL(i, 4) draws[i] = ((const uint2*)draws_of(p, b, h, lesser(left / 16 + i, query_bands(p) - 1), key))[lane() / 8 * 4 + lane() % 4];
  }

  __device__ __forceinline__ bool keeps(const uint2 (&draws)[4], int n, int e) const {
    return (e % 2 ? draws[n / 2 % 4].y : draws[n / 2 % 4].x) >> (band() % 4 * 8 + lane() / 4 % 2) & 1 << e / 2 * 4 + n % 2 * 2;
  }

  // Clears the elements of the queries that do not see a key. Most tiles have none.
  __device__ __forceinline__ void hide(Scores& s, Scores& other, const Query* notes) const {
    bool all = true;
    for (int i = lane(); i < STEP; i += 32) all &= sees(notes[i], top + 16 * band()) && sees(notes[i], top + 16 * band() + 15);
    if (__all_sync(~0u, all)) return;
    UNROLL(n, STEP / 8) UNROLL(e, 4) if (!sees(notes[column(n, e)], key(e))) s[n][e] = other[n][e] = 0;
  }
};

// A warp has no room for both gradients of a large head. With two ROLES, the first takes the scores and the values' gradient, and
// hands its weights to the second, which takes their slopes and the keys' gradient.
INLINE void backward_by_keys(const Problem& p) {
  Own keys = first_tile(), values{{keys.end()}};
  Query* all_notes = (Query*)Stage(values.end(), 2).first.start;
  float* handed = (float*)(all_notes + 2 * STEP) + 4 * (threadIdx.x % (32 * WARPS));
  KeyBlock at(p);
  Dropout dropout(p);
  fetch(keys, head_of(p.k, p.at_k, at.b, at.kv), p.at_k.position, at.top, p.keys);
  fetch(values, head_of(p.v, p.at_v, at.b, at.kv), p.at_v.position, at.top, p.keys);
  at.find_queries(p);
  at.fetch_queries(p, Stage(values.end(), 0), all_notes);
  if (at.h == at.last_head) finish_fetches();

  bool second = ROLES > 1 && threadIdx.x >= 32 * WARPS;
  Own own = second ? values : keys;
  Rows sums = {}, dk = {};  // with one role, the sums are dv
  for (int stage = 0; at.h < at.last_head; at = at.next(), stage ^= 1) {
    uint2 draws[4];
    if (HANDS) at.fetch_draws(p, draws);
    Scores biases;
    if (!second) at.fetch_biases(p, biases);
    finish_fetches();
    Stage in(values.end(), stage);
    const Query* notes = all_notes + stage * STEP;
    Scores s, slope;
    start_scores(s, own, second ? in.second : in.first);
    if constexpr (ROLES == 1) start_scores(slope, values, in.second);
    at.next().fetch_queries(p, Stage(values.end(), stage ^ 1), all_notes + (stage ^ 1) * STEP);
    finish(s);
    if constexpr (ROLES == 1) finish(slope);
    if (!second) {
      UNROLL(n, STEP / 8) UNROLL(e, 4) {
        Query q = notes[column(n, e)];
        Score score = at.score(p, s, biases, n, e);
        float weight = weight_of(score.value, q), factor = dropout.factor(HANDS ? at.keeps(draws, n, e) : dropout.keeps(q, at.key(e)));
        s[n][e] = weight * factor;
        slope[n][e] = weight * score.bend * (ROLES == 1 ? kept(slope[n][e], factor) - q.dot : 1);
      }
      at.hide(s, slope, notes);
      if (ROLES > 1) UNROLL(n, STEP / 8) store(handed + n * 128 * WARPS, slope[n]);
    }
    if (ROLES > 1) barrier(1 + band(), 64);
    if (second) UNROLL(n, STEP / 8) {
      float weights[4];
      load(weights, handed + n * 128 * WARPS);
      UNROLL(e, 4) {
        Query q = notes[column(n, e)];
        s[n][e] = weights[e] == 0 ? 0 : weights[e] * (kept(s[n][e], dropout.factor(q, at.key(e))) - q.dot);
      }
    }
    start_weighted(sums, s, second ? in.first : in.second, at.part);
    if constexpr (ROLES == 1) start_weighted(dk, slope, in.first, at.part), finish(dk);
    finish(sums);
  }
  T *to_dk = head_of(p.dk, p.at_dk, at.b, at.kv), *to_dv = head_of(p.dv, p.at_dv, at.b, at.kv);
  float factor = second ? p.scale : 1;
  write_rows(second ? to_dk : to_dv, second ? p.at_dk.position : p.at_dv.position, at.top, p.keys, sums, {factor, factor}, own, at.part);
  if constexpr (ROLES == 1) write_rows(to_dk, p.at_dk.position, at.top, p.keys, dk, {p.scale, p.scale}, values, at.part);
}
