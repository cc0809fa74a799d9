// A block of eight warps finds the gradients of one head of a chunk, from S, dS', L and dU. Given: PASS, the columns of the keys
// that it takes at a time; and STAGES, the slices of the values that shared memory holds, 1 or 2. With dV = beta dU:
//
//   X = SCALE D dOut Uᵀ, down from the diagonal;   Y = -D dV Uᵀ, below it;   dbeta[i] = dU[i]·L[i]
//   dQ = SCALE kept dOut Sᵀ + X K;   dK = -kept dV Sᵀ + Y K + left U dS'ᵀ + Xᵀ Q + Yᵀ K
//
// A token's decay is in each factor that spans it, and gets that factor times its gradient: a term's dot with Q or K. X's
// diagonal has no decay. It stays out of those sums, where it would leave its rounding beside the tiny gradient of a strong decay.

constexpr int SLICE = 64, SLICES = VALUES / SLICE, OWN = PASS / 32;  // OWN counts a warp's squares
typedef float Rows[2 * OWN][4];

// Some columns of the values, in shared memory.
struct Stage {
  static constexpr int ELEMENTS = 3 * CHUNK * SLICE + 2 * SLICE * PASS;
  Held<SLICE> dout, lack, dwritten;
  bf16 *state, *dstate;

  __device__ __forceinline__ Stage(bf16* stages, int n)
      : dout{{stages + n % STAGES * ELEMENTS}}, lack{{dout.end()}}, dwritten{{lack.end()}}, state(dwritten.end()),
        dstate(state + SLICE * PASS) {}
};

// One pass over a chunk. A block takes several in turn, and fetches the start of each while it ends the one before.
struct Pass {
  Run chunk;
  int left, turn;

  __device__ __forceinline__ void fetch(const Head& at, bf16* stages, int n) const {
    const Problem& p = at.p;
    Stage to(stages, n);
    int columns = VALUE - n * SLICE;
    to.dout.fetch<CHUNK, THREADS, WIDE>(at.out() + n * SLICE, p.at_out.position, chunk.count, columns);
    to.lack.fetch<CHUNK, THREADS, WIDE>(p.work.lack + at.dense(0) * VALUE + n * SLICE, p.heads * VALUE, chunk.count, columns);
    to.dwritten.fetch<CHUNK, THREADS, WIDE>(p.dv + at.dense(0) * VALUE + n * SLICE, p.heads * VALUE, chunk.count, columns);
    int own = 8 * threadIdx.x;
    if (own >= 16 * PASS) return;
    const bf16 *state = p.work.states + at.slot(chunk.before) + 16 * left + own, *dstate = p.work.dstates + at.slot(chunk.after) + 16 * left + own;
    UNROLL(step, SLICE / 16) {
      start_copy(to.state + 16 * PASS * step + own, state + (n * SLICE + 16 * step) * KEYS, chunk.before >= 0);
      start_copy(to.dstate + 16 * PASS * step + own, dstate + (n * SLICE + 16 * step) * KEYS, chunk.after >= 0);
    }
  }

  // Fetches what a stage holds first. A thread stalls once it has asked for much, so the stages are started apart.
  __device__ __forceinline__ void start(const Problem& p, int h, bf16* stages, float* gates, int n) const {
    Head at(p, h, chunk);
    if (n == 0) at.fetch_gates<THREADS>(gates, 0, chunk.count);
    if (n < STAGES) fetch(at, stages, n), commit_copies();
  }
};

// The lane's share of the sum of a square's diagonal.
INLINE float trace(const float (&x)[2][4]) {
  float sum = 0;
  UNROLL(n, 2) UNROLL(e, 2) sum += column(0, e) == lane() / 4 ? x[n][2 * n + e] : 0;
  return sum;
}

// One warp adds up the terms of both sides.
INLINE void write_ddecay(const Head& at, const Run& chunk, const float (*gates)[CHUNK], const float (*terms)[2][CHUNK], const float* through) {
  float all = 0, up_to[2], after[2];
  UNROLL(i, THREADS / 32) all += through[i];
  UNROLL(e, 2) {
    int i = 2 * lane() + e;
    up_to[e] = terms[0][0][i] + terms[0][1][i], after[e] = terms[1][0][i] + terms[1][1][i];
  }
  all = all * gates[KEPT][chunk.count - 1] + sum_beyond<true>(up_to[0] + up_to[1]) + sum_beyond<false>(after[0] + after[1]) + up_to[1];
  UNROLL(e, 2) {
    int i = 2 * lane() + e;
    bool forgets = i == 0 ? chunk.before < 0 || gates[KEPT][0] == 0 : gates[LOG_KEPT][i] - gates[LOG_KEPT][i - 1] < FORGOTTEN + 1;
    if (i < chunk.count) at.p.ddecay[at.dense(i)] = forgets ? 0 : all + (e ? after[0] : up_to[0]);
  }
}

INLINE void gradients(const Problem& p) {
  __shared__ __align__(16) float all_gates[2][GATES][CHUNK], diagonal[CHUNK], terms[2][2][CHUNK], through_terms[THREADS / 32];
  Held<PASS> queries{{(bf16*)room_for_panels()}}, keys{{queries.end()}};
  Held<2 * CHUNK> triangles{{keys.end()}};  // X without its diagonal, and Y
  bf16* stages = triangles.end();
  // A warp has a band of 16 tokens, and one side of the columns. Side 0 also finds X, and side 1 Y.
  int side = warp() / SQUARES, band = side ? 7 - warp() : warp();
  auto row = [&](int half) { return 16 * band + lane() / 4 + 8 * half; };
  unsigned heads = p.heads, h = blockIdx.x % heads, index = blockIdx.x / heads, chunks = p.work.counts->chunks;
  if (index >= chunks) return;
  Pass next = {p.work.chunks[index], 0, 0};
  UNROLL(n, 2) next.start(p, h, stages, all_gates[0][0], n);
  // Terms for the decays up to a token, for those after it, and for all.
  float up_to[2], after[2], through;

  while (index < chunks) {
    const Pass pass = next;
    const Run& chunk = pass.chunk;
    int left = KEYS == PASS ? 0 : pass.left;
    bool is_last = left + PASS == KEYS;
    auto& gates = all_gates[pass.turn];
    next.left = is_last ? 0 : left + PASS, next.turn ^= 1;
    if (is_last && (index += gridDim.x / heads) < chunks) next.chunk = p.work.chunks[index];
    Head at(p, h, chunk);
    queries.fetch<CHUNK, THREADS, WIDE>(at.q() + left, p.at_q.position, chunk.count, KEY - left);
    keys.fetch<CHUNK, THREADS, WIDE>(at.k() + left, p.at_k.position, chunk.count, KEY - left);

    Rows dq = {}, dk = {}, other = {};
    float triangle[CHUNK / 8][4] = {}, states[2][4] = {};
    _Pragma("unroll 1") for (int n = 0; n < SLICES; n++) {
      await_copies<STAGES - 1>();
      __syncthreads();
      Stage in(stages, n);
      UNROLL(step, SLICE / 16) {
        Fragment dout, lack, dwritten, b, c;
        auto load_states = [&](int k) {
          int square = (2 * OWN * step + OWN * side + k) * 256 + 8 * lane();
          load_matrices_transposed(b, in.state + square), load_matrices_transposed(c, in.dstate + square);
        };
        in.dout.left(dout, band, step), in.lack.left(lack, band, step), in.dwritten.left(dwritten, band, step);
        UNROLL(k, OWN) load_states(k), add_product(dq, k, dout, b), add_product(dk, k, dwritten, b), add_product(other, k, lack, c);
        load_states(lesser(band, OWN - 1)), add_product(states, 0, b, {c[0], c[2], c[1], c[3]});
        UNROLL(i, 4) c[i] = side ? dwritten[i] : dout[i];
        if (left == 0) UNROLL(j, SQUARES) in.lack.right_turned(b, j, step), add_product(triangle, j, c, b);
      }
      if (is_last) in.dwritten.each_piece<CHUNK, THREADS, WIDE>(p.heads * VALUE, [&](int r, int c, bf16* place, i64 offset) {
        bf16* to = p.dv + at.dense(0) * VALUE + n * SLICE + offset;
        float x[8];
        if (WIDE) load(x, place);
        else x[0] = get(place);
        UNROLL(e, WIDE ? 8 : 1) x[e] *= gates[BETA][r];
        if (r < chunk.count && n * SLICE + c < VALUE) WIDE ? store(to, x) : put(to, x[0]);
      });
      if (n + STAGES < SLICES) __syncthreads(), pass.fetch(at, stages, n + STAGES);
      commit_copies();
    }
    if (left == 0) up_to[0] = up_to[1] = after[0] = after[1] = through = 0;
    if (band < OWN) through += trace(states);
    if (left == 0) UNROLL(j, SQUARES) if (j <= band) {
      UNROLL(n, 2) {
        float betas[2], logs[2];
        load(betas, gates[BETA] + column(2 * j + n, 0)), load(logs, gates[LOG_KEPT] + column(2 * j + n, 0));
        UNROLL(e, 4) {
          int i = row(e / 2), col = column(2 * j + n, e);
          float &x = triangle[2 * j + n][e], factor = side ? -gates[BETA][i] : SCALE;
          if (e / 2 == n && i == col && side == 0) diagonal[i] = x * betas[e % 2] * SCALE;
          if (e / 2 == n && i == col && side == 1 && i < chunk.count) p.dbeta[at.dense(i)] = x;
          factor *= betas[e % 2] * quick_exp2(gates[LOG_KEPT][i] - logs[e % 2]);
          x = i > col & i < chunk.count ? x * factor : 0;
        }
      }
      Fragment a;
      round_square(a, triangle, j), triangles.set(band, SQUARES * side + j, a);
    }
    finish_copies();
    __syncthreads();
    if (index < chunks) next.start(p, h, stages, all_gates[next.turn][0], 0);

    UNROLL(half, 2) {
      float beta = gates[BETA][row(half)], kept = gates[KEPT][row(half)], lasting = beta * gates[LEFT][row(half)];
      UNROLL(n, 2 * OWN) UNROLL(e, 2) dq[n][2 * half + e] *= SCALE * kept, dk[n][2 * half + e] *= -beta * kept, other[n][2 * half + e] *= lasting;
    }
    _Pragma("unroll 1") for (int j = 0; j <= band; j++) {
      Fragment x, y, b;
      triangles.left(x, band, j), triangles.left(y, band, SQUARES + j);
      UNROLL(k, OWN) keys.right(b, j, OWN * side + k), add_product(dq, k, x, b), add_product(dk, k, y, b);
    }
    Fragment own_keys[OWN];
    UNROLL(k, OWN) {
      Fragment own_queries;
      queries.left(own_queries, band, OWN * side + k), keys.left(own_keys[k], band, OWN * side + k);
      UNROLL(i, 2) UNROLL(e, 4) {
        int n = 2 * k + i;
        float query = element_of(own_queries, n, e), key = element_of(own_keys[k], n, e), itself = diagonal[row(e / 2)];
        up_to[e / 2] += query * dq[n][e] + key * dk[n][e], after[e / 2] += key * other[n][e];
        dq[n][e] += itself * key, dk[n][e] += itself * query + other[n][e], other[n][e] = 0;
      }
    }
    if (index < chunks) next.start(p, h, stages, nullptr, 1);
    _Pragma("unroll 1") for (int i = band; i < SQUARES; i++) {
      Fragment x, y, b;
      triangles.left_turned(x, i, band), triangles.left_turned(y, i, SQUARES + band);
      UNROLL(k, OWN) queries.right(b, i, OWN * side + k), add_product(other, k, x, b);
      UNROLL(k, OWN) keys.right(b, i, OWN * side + k), add_product(other, k, y, b);
    }
    UNROLL(n, 2 * OWN) UNROLL(e, 4) up_to[e / 2] -= element_of(own_keys[n / 2], n, e) * other[n][e], dk[n][e] += other[n][e];
    __syncthreads();
    UNROLL(k, OWN) {
      Fragment a;
      round_square(a, dq, k), queries.set(band, OWN * side + k, a);
      round_square(a, dk, k), keys.set(band, OWN * side + k, a);
    }
    if (is_last) {
      UNROLL(half, 2) {
        float a = across_lanes<Sum, 4>(up_to[half]), b = across_lanes<Sum, 4>(after[half]);
        if (lane() % 4 == 0) terms[0][side][row(half)] = a, terms[1][side][row(half)] = b;
      }
      float sum = across_lanes<Sum, 32>(through);
      if (lane() == 0) through_terms[threadIdx.x / 32] = sum;
    }
    __syncthreads();
    queries.drain<CHUNK, THREADS, WIDE>(p.dq + at.dense(0) * KEY + left, p.heads * KEY, chunk.count, KEY - left);
    keys.drain<CHUNK, THREADS, WIDE>(p.dk + at.dense(0) * KEY + left, p.heads * KEY, chunk.count, KEY - left);
    if (is_last && warp() == 0) write_ddecay(at, chunk, gates, terms, through_terms);
  }
}
