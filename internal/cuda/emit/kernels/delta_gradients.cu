// A block of eight warps finds the gradients of one head of a chunk, from S, dS', L and dU. Given: PASS, the columns of the keys
// that it takes at a time; and STAGES, the slices of the values that shared memory holds. With dV = beta dU:
//
//   X = SCALE D dOut Uᵀ, down from the diagonal;   Y = -D dV Uᵀ, below it;   dbeta[i] = dU[i]·L[i]
//   dQ = SCALE kept dOut Sᵀ + X K;   dK = -kept dV Sᵀ + Y K + left U dS'ᵀ + Xᵀ Q + Yᵀ K
//
// A token's decay is in each factor that spans it, and gets that factor times its gradient: a term's dot with Q or K. X's
// diagonal has no decay. It stays out of those sums, where it would leave its rounding beside the tiny gradient of a strong decay.

constexpr int SLICE = 32, SLICES = VALUES / SLICE, OWN = PASS / 32;  // OWN counts a warp's squares
typedef float Rows[2 * OWN][4];

// Some columns of the values, in shared memory.
struct Stage {
  static constexpr int ELEMENTS = 3 * CHUNK * Tile<SLICE>::PITCH + 2 * SLICE * PASS;
  Tile<SLICE> dout, lack, dwritten;
  bf16 *state, *dstate;

  __device__ __forceinline__ Stage(bf16* stages, int n)
      : dout{stages + n % STAGES * ELEMENTS}, lack{dout.at(CHUNK, 0)}, dwritten{lack.at(CHUNK, 0)}, state(dwritten.at(CHUNK, 0)),
        dstate(state + SLICE * PASS) {}
};

INLINE void add_dots(float (&sums)[2], const Fragment& a, const Fragment& b) {
  UNROLL(i, 4) UNROLL(e, 2) sums[i % 2] += half_of(a[i], e) * half_of(b[i], e);
}

INLINE void gradients(const Problem& p, const Run& chunk, int h) {
  __shared__ __align__(16) float gates[GATES][CHUNK], diagonal[CHUNK], terms[2][2][CHUNK], through_terms[THREADS / 32];
  Tile<PASS> queries{(bf16*)dynamic_shared}, keys{queries.at(CHUNK, 0)};
  Tile<2 * CHUNK> triangles{keys.at(CHUNK, 0)};  // X without its diagonal, and Y
  bf16* stages = triangles.at(CHUNK, 0);
  Head at(p, h, chunk);
  // A warp has a band of 16 tokens, and one side of the columns. Side 0 also finds X, and side 1 Y.
  int side = threadIdx.x / 128, band = side ? 7 - threadIdx.x / 32 : threadIdx.x / 32;
  auto row = [&](int half) { return 16 * band + lane() / 4 + 8 * half; };
  bf16* dv = p.dv + at.dense(0) * VALUE;
  // Terms for the decays up to a token, for those after it, and for all.
  float up_to[2] = {}, after[2] = {}, through[2] = {}, dbeta[2] = {};
  at.fetch_gates<THREADS>(gates[0], 0, chunk.count);

  _Pragma("unroll 1") for (int left = 0; left < KEYS; left += PASS) {
    auto fetch = [&](int n) {
      Stage to(stages, n);
      int columns = VALUE - n * SLICE;
      to.dout.fetch<CHUNK, THREADS, WIDE>(at.out() + n * SLICE, p.at_out.position, chunk.count, columns);
      to.lack.fetch<CHUNK, THREADS, WIDE>(p.lack + at.dense(0) * VALUE + n * SLICE, p.heads * VALUE, chunk.count, columns);
      to.dwritten.fetch<CHUNK, THREADS, WIDE>(dv + n * SLICE, p.heads * VALUE, chunk.count, columns);
      UNROLL(step, SLICE / 16) for (int i = 8 * threadIdx.x; i < 16 * PASS; i += 8 * THREADS) {
        int from = (n * SLICE + 16 * step) * KEYS + 16 * left + i;
        start_copy(to.state + 16 * PASS * step + i, p.states + at.slot(greater(chunk.before, 0)) + from, chunk.before >= 0);
        start_copy(to.dstate + 16 * PASS * step + i, p.dstates + at.slot(greater(chunk.after, 0)) + from, chunk.after >= 0);
      }
    };
    _Pragma("unroll 1") for (int n = 0; n < STAGES - 1; n++) fetch(n), commit_copies();
    fetch(STAGES - 1);
    queries.fetch<CHUNK, THREADS, WIDE>(at.q() + left, p.at_q.position, chunk.count, KEY - left);
    keys.fetch<CHUNK, THREADS, WIDE>(at.k() + left, p.at_k.position, chunk.count, KEY - left);
    commit_copies();

    Rows dq = {}, dk = {}, other = {};
    float triangle[CHUNK / 8][4] = {};
    _Pragma("unroll 1") for (int n = 0; n < SLICES; n++) {
      await_copies<STAGES - 1>();
      __syncthreads();
      Stage in(stages, n);
      UNROLL(step, SLICE / 16) {
        Fragment dout, lack, dwritten, a, b, c;
        in.dout.left(dout, band, step), in.lack.left(lack, band, step), in.dwritten.left(dwritten, band, step);
        UNROLL(k, OWN) {
          int square = (2 * OWN * step + OWN * side + k) * 256 + 8 * lane();
          load_matrices_transposed(b, in.state + square), load_matrices_transposed(c, in.dstate + square);
          add_product(dq, k, dout, b), add_product(dk, k, dwritten, b), add_product(other, k, lack, c);
          if (k == band) add_dots(through, b, c);
        }
        if (left) continue;
        if (side == 0) add_dots(dbeta, dwritten, lack);
        UNROLL(i, 4) a[i] = side ? dwritten[i] : dout[i];
        UNROLL(j, SQUARES) if (j <= band) in.lack.right_turned(b, j, step), add_product(triangle, j, a, b);
      }
      if (left + PASS == KEYS) in.dwritten.each_piece<CHUNK, THREADS, WIDE>(p.heads * VALUE, [&](int r, int c, bf16* place, i64 offset) {
        if (r >= chunk.count || n * SLICE + c >= VALUE) return;
        bf16* to = dv + n * SLICE + offset;
        if (!WIDE) return put(to, gates[BETA][r] * get(place));
        float x[8];
        load(x, place);
        UNROLL(e, 8) x[e] *= gates[BETA][r];
        store(to, x);
      });
      if (n + STAGES < SLICES) __syncthreads(), fetch(n + STAGES);
      commit_copies();
    }
    if (left == 0) UNROLL(j, SQUARES) if (j <= band) {
      UNROLL(n, 2) UNROLL(e, 4) {
        int i = row(e / 2), col = column(2 * j + n, e);
        float& x = triangle[2 * j + n][e];
        x *= gates[BETA][col] * (side ? -gates[BETA][i] : SCALE);
        if (j == band && side == 0 && i == col) diagonal[i] = x;
        x = i > col && i < chunk.count ? x * quick_exp2(gates[LOG_KEPT][i] - gates[LOG_KEPT][col]) : 0;
      }
      Fragment a;
      round_square(a, triangle, j), triangles.set(band, SQUARES * side + j, a);
    }
    finish_copies();
    __syncthreads();

    UNROLL(half, 2) {
      float beta = gates[BETA][row(half)], kept = gates[KEPT][row(half)], lasting = beta * gates[LEFT][row(half)];
      UNROLL(n, 2 * OWN) UNROLL(e, 2) dq[n][2 * half + e] *= SCALE * kept, dk[n][2 * half + e] *= -beta * kept, other[n][2 * half + e] *= lasting;
    }
    for (int j = 0; j <= band; j++) {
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
    for (int i = band; i < SQUARES; i++) {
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
    if (left + PASS == KEYS) {
      UNROLL(half, 2) {
        float a = across_lanes<Sum, 4>(up_to[half]), b = across_lanes<Sum, 4>(after[half]), c = across_lanes<Sum, 4>(dbeta[half]);
        if (lane() % 4) continue;
        terms[0][side][row(half)] = a, terms[1][side][row(half)] = b;
        if (side == 0 && row(half) < chunk.count) p.dbeta[at.dense(row(half))] = c;
      }
      float sum = across_lanes<Sum, 32>(through[0] + through[1]);
      if (lane() == 0) through_terms[threadIdx.x / 32] = sum;
    }
    __syncthreads();
    queries.drain<CHUNK, THREADS, WIDE>(p.dq + at.dense(0) * KEY + left, p.heads * KEY, chunk.count, KEY - left);
    keys.drain<CHUNK, THREADS, WIDE>(p.dk + at.dense(0) * KEY + left, p.heads * KEY, chunk.count, KEY - left);
  }

  if (threadIdx.x >= 32) return;
  float all = 0;
  UNROLL(i, THREADS / 32) all += through_terms[i];
  UNROLL(e, 2) up_to[e] = terms[0][0][2 * lane() + e] + terms[0][1][2 * lane() + e], after[e] = terms[1][0][2 * lane() + e] + terms[1][1][2 * lane() + e];
  all = all * gates[KEPT][chunk.count - 1] + sum_beyond<true>(up_to[0] + up_to[1]) + sum_beyond<false>(after[0] + after[1]) + up_to[1];
  UNROLL(e, 2) {
    int i = 2 * lane() + e;
    bool forgets = i == 0 ? chunk.before < 0 || gates[KEPT][0] == 0 : gates[LOG_KEPT][i] - gates[LOG_KEPT][i - 1] < FORGOTTEN + 1;
    if (i < chunk.count) p.ddecay[at.dense(i)] = forgets ? 0 : all + (e ? after[0] : up_to[0]);
  }
}

INLINE void gradients(const Problem& p) {
  unsigned heads = p.heads;
  for (int i = blockIdx.x / heads; i < p.counts->chunks; i += gridDim.x / heads) {
    gradients(p, Run(p.chunks[i]), blockIdx.x % heads);
    __syncthreads();
  }
}
