// Carries a state through an example's chunks, or its gradient back through them. Given: STAGES, the chunks that shared memory holds.
//
// The columns of a state never meet. So a warp keeps 16 of them in registers, transposed, and all that follows from them is
// transposed too: each product's left operand is then the result of the one before, and no sum leaves the warp.

constexpr int COLUMNS = THREADS / 2, SLICES = VALUES / COLUMNS;
typedef float State[KEYS / 8][4];
typedef float Tokens[CHUNK / 8][4];

// A chunk in shared memory. What the block computes takes the place of the values.
struct Stage {
  static constexpr int ELEMENTS = CHUNK * (2 * Tile<KEYS>::PITCH + Tile<COLUMNS>::PITCH + Tile<2 * CHUNK>::PITCH + 2 * GATES);
  Tile<KEYS> keys, queries;
  Tile<COLUMNS> values;
  Tile<2 * CHUNK> triangles;
  float* gates;

  __device__ __forceinline__ Stage(int n)
      : keys{(bf16*)dynamic_shared + n % STAGES * ELEMENTS}, queries{keys.at(CHUNK, 0)}, values{queries.at(CHUNK, 0)},
        triangles{values.at(CHUNK, 0)}, gates((float*)triangles.at(CHUNK, 0)) {}

  // Calls visit(n, e, gate) for the elements of a square of Tokens.
  template <class Visit> __device__ __forceinline__ void each(int square, Gate which, Visit visit) const {
    UNROLL(i, 2) {
      float pair[2];
      load(pair, gates + which * CHUNK + column(2 * square + i, 0));
      UNROLL(e, 4) visit(2 * square + i, e, pair[e % 2]);
    }
  }
  __device__ __forceinline__ void scale(Tokens& x, int square, Gate which, float factor = 1) const {
    each(square, which, [&](int n, int e, float gate) { x[n][e] *= factor * gate; });
  }
  __device__ __forceinline__ void round_scaled(Fragment& a, const Tokens& x, int square, Gate which, float factor = 1) const {
    Tokens y;
    each(square, which, [&](int n, int e, float gate) { y[n][e] = x[n][e] * (factor * gate); });
    round_square(a, y, square);
  }
  __device__ __forceinline__ void put_result(const Tokens& x, int square) const {
    Fragment a;
    round_square(a, x, square), values.set_turned(square, threadIdx.x / 32, a);
  }
};

// s += a times a square's rows of a tile.
INLINE void add_rows(State& s, const Fragment& a, const Tile<KEYS>& tile, int square) {
  UNROLL(n, KEYS / 16) {
    Fragment b;
    tile.right(b, square, n), add_product(s, n, a, b);
  }
}

// Calls visit(k, a) with the state's squares, and writes them to a slot if there is one.
template <class Visit> INLINE void each_square(const State& s, bf16* slot, Visit visit) {
  UNROLL(k, KEYS / 16) {
    Fragment a;
    round_square(a, s, k), visit(k, a);
    if (BACKWARD && slot) UNROLL(i, 4) ((unsigned*)slot)[(4 * k + i) * 32 + lane()] = a[i];
  }
}

// Calls visit(x, i) with the state's elements, and their places in a whole state. The warp has the columns from left on.
template <class Visit> INLINE void each_element(State& s, int left, Visit visit) {
  UNROLL(n, KEYS / 8) UNROLL(e, 4) {
    int row = column(n, e), col = left + lane() / 4 + e / 2 * 8;
    if (row < KEY && col < VALUE) visit(s[n][e], row * VALUE + col);
  }
}

INLINE void add_reads(Tokens& x, const Fragment& a, const Tile<KEYS>& tile, int k) {
  UNROLL(n, SQUARES) {
    Fragment b;
    tile.right_turned(b, n, k), add_product(x, n, a, b);
  }
}

// Leaves Out, or L for the gradient.
INLINE void advance(State& s, const Stage& in, int count, bf16* slot) {
  Tokens lack = {}, out = {};
  Fragment a, b, written[SQUARES];
  each_square(s, slot, [&](int k, const Fragment& a) {
    add_reads(lack, a, in.keys, k);
    if (!BACKWARD) add_reads(out, a, in.queries, k);
  });
  UNROLL(j, SQUARES) {
    in.values.left_turned(a, j, threadIdx.x / 32);
    in.each(j, KEPT, [&](int n, int e, float kept) {
      lack[n][e] = element_of(a, n, e) - kept * lack[n][e];
      out[n][e] *= SCALE * kept;
    });
    in.round_scaled(written[j], lack, j, BETA, -1);
  }
  UNROLL(j, SQUARES) UNROLL(i, SQUARES) if (i >= j) in.triangles.right(b, j, i), add_product(lack, i, written[j], b);
  float kept = in.gates[KEPT * CHUNK + count - 1];
  UNROLL(n, KEYS / 8) UNROLL(e, 4) s[n][e] *= kept;
  UNROLL(j, SQUARES) {
    if (BACKWARD) in.put_result(lack, j);
    in.scale(lack, j, BETA);
    if (!BACKWARD) {
      round_square(a, lack, j);
      UNROLL(i, SQUARES) if (i >= j) in.triangles.right(b, j, SQUARES + i), add_product(out, i, a, b);
      in.put_result(out, j);
    }
    in.round_scaled(a, lack, j, LEFT), add_rows(s, a, in.keys, j);
  }
}

// Takes the gradient of S' to that of S, and leaves dU, the whole gradient of U:
//
//   F = left K dS' + Pᵀ dOut;   dU = F - Nᵀ beta F;   dS = kept[last] dS' + SCALE Qᵀ kept dOut - Kᵀ kept beta dU
INLINE void retreat(State& s, const Stage& in, int count, bf16* slot) {
  Tokens x = {}, dout;
  Fragment a, b, scaled[SQUARES];
  each_square(s, slot, [&](int k, const Fragment& a) { add_reads(x, a, in.keys, k); });
  float kept = in.gates[KEPT * CHUNK + count - 1];
  UNROLL(n, KEYS / 8) UNROLL(e, 4) s[n][e] *= kept;
  UNROLL(i, SQUARES) {
    in.scale(x, i, LEFT);
    in.values.left_turned(a, i, threadIdx.x / 32);
    UNROLL(j, SQUARES) if (j <= i) in.triangles.right_turned(b, j, SQUARES + i), add_product(x, j, a, b);
    UNROLL(n, 2) UNROLL(e, 4) dout[2 * i + n][e] = element_of(a, n, e);
    in.round_scaled(a, dout, i, KEPT, SCALE), add_rows(s, a, in.queries, i);
  }
  UNROLL(i, SQUARES) in.round_scaled(scaled[i], x, i, BETA, -1);
  UNROLL(i, SQUARES) UNROLL(j, SQUARES) if (j <= i) in.triangles.right_turned(b, j, i), add_product(x, j, scaled[i], b);
  UNROLL(j, SQUARES) {
    in.put_result(x, j), in.scale(x, j, BETA);
    in.round_scaled(a, x, j, KEPT, -1), add_rows(s, a, in.keys, j);
  }
}

// The gradient leaves dU where dv will be.
template <bool REVERSE> INLINE void carry(const Problem& p, const Run& example, int h, int left) {
  constexpr bool READS = REVERSE || !BACKWARD;
  Head at(p, h, example);
  int chunks = (example.count + CHUNK - 1) / CHUNK, own = left + threadIdx.x / 32 * 16;
  const bf16 *q = at.q(), *k = at.k(), *values = (REVERSE ? at.out() : at.v()) + left;
  bf16* results = (BACKWARD ? (REVERSE ? p.dv : p.lack) + at.dense(0) * VALUE : at.out()) + left;
  i64 values_stride = REVERSE ? p.at_out.position : p.at_v.position, results_stride = BACKWARD ? p.heads * VALUE : p.at_out.position;
  auto nth = [&](int n) { return chunk_of(example, REVERSE ? chunks - 1 - n : n); };
  auto fetch = [&](int n) {
    Stage to(n);
    int t = nth(n).first - example.first, count = nth(n).count;
    to.keys.fetch<CHUNK, THREADS, WIDE>(k + t * p.at_k.position, p.at_k.position, count, KEY);
    if (READS) to.queries.fetch<CHUNK, THREADS, WIDE>(q + t * p.at_q.position, p.at_q.position, count, KEY);
    to.values.fetch<CHUNK, THREADS, WIDE>(values + t * values_stride, values_stride, count, VALUE - left);
    to.triangles.each_piece<CHUNK, THREADS, true>(2 * CHUNK, [&](int r, int c, bf16* place, i64 offset) {
      if (c % CHUNK / 16 >= r / 16 && (READS || c < CHUNK)) start_copy(place, at.triangles() + (i64)t * 2 * CHUNK + offset, r < count);
    });
    at.fetch_gates<THREADS>(to.gates, t, count);
  };
  auto drain = [&](int n) {
    Stage(n).values.drain<CHUNK, THREADS, WIDE>(results + (nth(n).first - example.first) * results_stride, results_stride, nth(n).count, VALUE - left);
  };
  State s = {};
  i64 whole = (at.b * p.heads + h) * KEY * VALUE;

  fetch(0);
  if (STATE && (REVERSE ? example.after : example.before) >= 0)
    each_element(s, own, [&](float& x, int i) { x = (REVERSE ? p.last : p.state)[whole + i]; });
  for (int n = 0; n < chunks; n++) {
    if (STAGES == 1 && n > 0) __syncthreads(), drain(n - 1), fetch(n);
    finish_copies();
    __syncthreads();
    if (STAGES > 1 && n > 0) drain(n - 1);
    if (STAGES > 1 && n + 1 < chunks) fetch(n + 1);
    int slot = REVERSE ? nth(n).after : nth(n).before;
    bf16* saved = slot < 0 ? nullptr : (REVERSE ? p.dstates : p.states) + at.slot(slot) + own * KEYS;
    if (REVERSE) retreat(s, Stage(n), nth(n).count, saved);
    else advance(s, Stage(n), nth(n).count, saved);
  }
  __syncthreads();
  drain(chunks - 1);
  if (STATE && READS && (REVERSE ? example.before : example.after) >= 0)
    each_element(s, own, [&](float& x, int i) { (REVERSE ? p.dstate : p.last)[whole + i] = x; });
}

// The gradient's two directions need nothing of each other, so they share a launch, and its idle multiprocessors.
INLINE void carry(const Problem& p) {
  unsigned heads = p.heads, tasks = heads * SLICES * (BACKWARD ? 2 : 1), task = blockIdx.x % tasks;
  for (int i = blockIdx.x / tasks; i < p.counts->examples; i += gridDim.x / tasks) {
    Run example = p.examples[i];
    int h = task / SLICES % heads, left = task % SLICES * COLUMNS;
    if (BACKWARD && task < heads * SLICES) carry<BACKWARD>(p, example, h, left);
    else carry<false>(p, example, h, left);
  }
}
