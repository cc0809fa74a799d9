// Carries a state through an example's chunks, or its gradient back through them. Given: STAGES, the chunks that shared memory
// holds; and HOPPER, whether to use the products of hopper.cu.
//
// The columns of a state never meet. So a warp keeps 16 of them in registers, transposed, and all that follows from them is
// transposed too: each product's left operand is then the result of the one before, and no sum leaves the warp.

constexpr int COLUMNS = THREADS / 2, SLICES = VALUES / COLUMNS, PANELS = KEYS / 64;
typedef float State[KEYS / 8][4];
typedef float Tokens[CHUNK / 8][4];
typedef Fragment Operand[SQUARES];

// Starts to add a times a panel, or its transpose, to panel n of x. A TRIANGLE has zeros below its diagonal.
template <bool TURNED, bool TRIANGLE, int N> INLINE void start_product(float (&x)[N][4], int n, Operand& a, Held<64> panel) {
  if constexpr (HOPPER) {
    UNROLL(k, SQUARES) pin(a[k]);
    begin_products();
    UNROLL(k, SQUARES) multiply<64, !TURNED>(x[8 * n], a[k], describe(panel.start) + (TURNED ? 2 : 128) * k);
    end_products();
  } else {
    UNROLL(k, SQUARES) UNROLL(i, SQUARES) if (!TRIANGLE || (TURNED ? i <= k : k <= i)) {
      Fragment b;
      TURNED ? panel.right_turned(b, i, k) : panel.right(b, k, i);
      add_product(x, SQUARES * n + i, a[k], b);
    }
  }
}

template <int N> INLINE void await(float (&x)[N][4]) {
  if constexpr (HOPPER) finish(x);
}

// A chunk in shared memory. What the block computes takes the place of the values.
struct Stage {
  static constexpr int ELEMENTS = CHUNK * (2 * KEYS + COLUMNS + 2 * CHUNK + 2 * GATES);
  Held<KEYS> keys, queries;
  Held<COLUMNS> values;
  Held<2 * CHUNK> triangles;
  float* gates;

  __device__ __forceinline__ Stage(int n)
      : keys{{(bf16*)room_for_panels() + n % STAGES * ELEMENTS}}, queries{{keys.end()}}, values{{queries.end()}},
        triangles{{values.end()}}, gates((float*)triangles.end()) {}

  // Calls visit(n, e, gate) for the elements of Tokens.
  template <class Visit> __device__ __forceinline__ void each(Gate which, Visit visit) const {
    UNROLL(n, CHUNK / 8) {
      float pair[2];
      load(pair, gates + which * CHUNK + column(n, 0));
      UNROLL(e, 4) visit(n, e, pair[e % 2]);
    }
  }
  __device__ __forceinline__ void scale(Tokens& x, Gate which) const {
    each(which, [&](int n, int e, float gate) { x[n][e] *= gate; });
  }
  __device__ __forceinline__ void round_scaled(Operand& a, const Tokens& x, Gate which, float factor) const {
    Tokens y;
    each(which, [&](int n, int e, float gate) { y[n][e] = x[n][e] * (factor * gate); });
    UNROLL(i, SQUARES) round_square(a[i], y, i);
  }
  __device__ __forceinline__ void get_values(Operand& a) const { UNROLL(i, SQUARES) values.left_turned(a[i], i, threadIdx.x / 32); }
  __device__ __forceinline__ void put_result(const Tokens& x) const {
    UNROLL(i, SQUARES) {
      Fragment a;
      round_square(a, x, i), values.set_turned(i, threadIdx.x / 32, a);
    }
  }

  // Starts to add the state's products with the keys and, if ASKS, the queries, and writes it to a slot if there is one. Then it decays.
  template <bool ASKS> __device__ __forceinline__ void read(State& s, Tokens& by_keys, Tokens& by_queries, int count, bf16* slot) const {
    Operand a[PANELS];
    pin(by_keys);
    if (ASKS) pin(by_queries);
    UNROLL(n, PANELS) {
      if (n && n % 2 == 0) await(by_keys);  // which frees the operands' registers
      UNROLL(k, SQUARES) round_square(a[n][k], s, SQUARES * n + k);
      if (BACKWARD && slot) UNROLL(k, SQUARES) UNROLL(i, 4) ((unsigned*)slot)[(4 * (SQUARES * n + k) + i) * 32 + lane()] = a[n][k][i];
      start_product<true, false>(by_keys, 0, a[n], keys.panel(n));
      if (ASKS) start_product<true, false>(by_queries, 0, a[n], queries.panel(n));
    }
    float kept = gates[KEPT * CHUNK + count - 1];
    UNROLL(n, KEYS / 8) UNROLL(e, 4) s[n][e] *= kept;
    pin(s);
  }
};

INLINE void start_write(State& s, Operand& a, Held<KEYS> tile) { UNROLL(n, PANELS) start_product<false, false>(s, n, a, tile.panel(n)); }

// Calls visit(x, i) with the state's elements, and their places in a whole state. The warp has the columns from left on.
template <class Visit> INLINE void each_element(State& s, int left, Visit visit) {
  UNROLL(n, KEYS / 8) UNROLL(e, 4) {
    int row = column(n, e), col = left + lane() / 4 + e / 2 * 8;
    if (row < KEY && col < VALUE) visit(s[n][e], row * VALUE + col);
  }
}

// Leaves Out, or L for the gradient. It calls meanwhile(0) and meanwhile(1) while products run.
template <class Meanwhile> INLINE void advance(State& s, const Stage& in, int count, bf16* slot, Meanwhile meanwhile) {
  Tokens lack = {}, out = {};
  Operand a, written;
  in.read<!BACKWARD>(s, lack, out, count, slot), meanwhile(0), await(lack);
  if (!BACKWARD) pin(out);
  in.get_values(a);
  in.each(KEPT, [&](int n, int e, float kept) { lack[n][e] = element_of(a[n / 2], n, e) - kept * lack[n][e], out[n][e] *= SCALE * kept; });
  in.round_scaled(a, lack, BETA, -1), pin(lack);
  start_product<false, true>(lack, 0, a, in.triangles.panel(0)), meanwhile(1), await(lack);
  if (BACKWARD) in.put_result(lack);
  in.scale(lack, BETA), in.round_scaled(a, lack, LEFT, 1);
  if (!BACKWARD) {
    UNROLL(i, SQUARES) round_square(written[i], lack, i);
    pin(out), start_product<false, true>(out, 0, written, in.triangles.panel(1));
  }
  start_write(s, a, in.keys), await(s);
  if (!BACKWARD) pin(out), in.put_result(out);
}

// Takes the gradient of S' to that of S, and leaves dU, the whole gradient of U:
//
//   F = left K dS' + Pᵀ dOut;   dU = F - Nᵀ beta F;   dS = kept[last] dS' + SCALE Qᵀ kept dOut - Kᵀ kept beta dU
template <class Meanwhile> INLINE void retreat(State& s, const Stage& in, int count, bf16* slot, Meanwhile meanwhile) {
  Tokens x = {}, wide;
  Operand dout, a;
  in.read<false>(s, x, x, count, slot), meanwhile(0), await(x);
  in.scale(x, LEFT), in.get_values(dout);
  UNROLL(n, CHUNK / 8) UNROLL(e, 4) wide[n][e] = element_of(dout[n / 2], n, e);
  in.round_scaled(a, wide, KEPT, SCALE), pin(x);
  start_product<true, true>(x, 0, dout, in.triangles.panel(1)), start_write(s, a, in.queries), meanwhile(1), await(x), pin(s);
  in.round_scaled(a, x, BETA, -1);
  start_product<true, true>(x, 0, a, in.triangles.panel(0)), await(x);
  in.put_result(x), in.scale(x, BETA), in.round_scaled(a, x, KEPT, -1);
  start_write(s, a, in.keys), await(s);
}

// The gradient leaves dU where dv will be.
template <bool REVERSE> INLINE void carry(const Problem& p, const Run& example, int h, int left) {
  constexpr bool READS = REVERSE || !BACKWARD;
  Head at(p, h, example);
  int chunks = (example.count + CHUNK - 1) / CHUNK, own = left + threadIdx.x / 32 * 16;
  const bf16 *q = at.q(), *k = at.k(), *values = (REVERSE ? at.out() : at.v()) + left;
  bf16* results = (BACKWARD ? (REVERSE ? p.dv : p.work.lack) + at.dense(0) * VALUE : at.out()) + left;
  i64 values_stride = REVERSE ? p.at_out.position : p.at_v.position, results_stride = BACKWARD ? p.heads * VALUE : p.at_out.position;
  auto nth = [&](int n) { return chunk_of(example, REVERSE ? chunks - 1 - n : n); };
  auto fetch = [&](int n, int half) {
    Stage to(n);
    int t = nth(n).first - example.first, count = nth(n).count;
    if (half == 0) {
      to.keys.fetch<CHUNK, THREADS, WIDE>(k + t * p.at_k.position, p.at_k.position, count, KEY);
      if (READS) to.queries.fetch<CHUNK, THREADS, WIDE>(q + t * p.at_q.position, p.at_q.position, count, KEY);
      return;
    }
    to.values.fetch<CHUNK, THREADS, WIDE>(values + t * values_stride, values_stride, count, VALUE - left);
    UNROLL(i, READS ? 2 : 1) to.triangles.panel(i).each_piece<CHUNK, THREADS, true>(2 * CHUNK, [&](int r, int c, bf16* place, i64 offset) {
      start_copy(place, at.triangles() + ((i64)t * 2 + i) * CHUNK + offset, r < count && c / 16 >= r / 16);
    });
    at.fetch_gates<THREADS>(to.gates, t, count);
  };
  auto drain = [&](int n) {
    Stage(n).values.drain<CHUNK, THREADS, WIDE>(results + (nth(n).first - example.first) * results_stride, results_stride, nth(n).count, VALUE - left);
  };
  State s = {};
  i64 whole = (at.b * p.heads + h) * KEY * VALUE;

  fetch(0, 0), fetch(0, 1);
  if (STATE && (REVERSE ? example.after : example.before) >= 0)
    each_element(s, own, [&](float& x, int i) { x = (REVERSE ? p.last : p.state)[whole + i]; });
  for (int n = 0; n < chunks; n++) {
    if (STAGES == 1 && n > 0) __syncthreads(), drain(n - 1), fetch(n, 0), fetch(n, 1);
    finish_copies();
    if constexpr (HOPPER) fence_shared();
    __syncthreads();
    auto meanwhile = [&](int half) {
      if (STAGES > 1 && n + 1 < chunks && half == 0) fetch(n + 1, 0);
      if (STAGES > 1 && n > 0 && half == 0) drain(n - 1);
      if (STAGES > 1 && n + 1 < chunks && half == 1) fetch(n + 1, 1);
    };
    int slot = REVERSE ? nth(n).after : nth(n).before;
    bf16* saved = slot < 0 ? nullptr : (REVERSE ? p.work.dstates : p.work.states) + at.slot(slot) + own * KEYS;
    if (REVERSE) retreat(s, Stage(n), nth(n).count, saved, meanwhile);
    else advance(s, Stage(n), nth(n).count, saved, meanwhile);
  }
  __syncthreads();
  drain(chunks - 1);
  if (STATE && READS && (REVERSE ? example.before : example.after) >= 0)
    each_element(s, own, [&](float& x, int i) { (REVERSE ? p.dstate : p.last)[whole + i] = x; });
}

// The gradient's two directions need nothing of each other, so they share a launch, and its idle multiprocessors.
INLINE void carry(const Problem& p) {
  unsigned heads = p.heads, tasks = heads * SLICES * (BACKWARD ? 2 : 1), task = blockIdx.x % tasks;
  for (int i = blockIdx.x / tasks; i < p.work.counts->examples; i += gridDim.x / tasks) {
    Run example = p.work.examples[i];
    int h = task / SLICES % heads, left = task % SLICES * COLUMNS;
    if (BACKWARD && task < heads * SLICES) carry<BACKWARD>(p, example, h, left);
    else carry<false>(p, example, h, left);
  }
}
