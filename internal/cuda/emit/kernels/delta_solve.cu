// A block of four warps finds the gates, Nᵀ and Pᵀ of one head of a chunk. A warp has a band of 16 rows, and of that the squares
// from the diagonal on. It solves Nᵀ = Gᵀ - Nᵀ beta Gᵀ from left to right, with the inverses of the diagonal squares of I + beta Gᵀ.
//
// Keys that are alike make those sums cancel. So each operand there is the sum of two bfloat16s, which have 16 bits together.

typedef float Square[2][4];

INLINE void split(Fragment& high, Fragment& low, const Square& x) {
  Square rest;
  round_square(high, x, 0);
  UNROLL(n, 2) UNROLL(e, 4) rest[n][e] = x[n][e] - element_of(high, n, e);
  round_square(low, rest, 0);
}

// x += a times square (r, c) of a matrix whose low parts lie beside its high ones.
INLINE void add_precisely(Square& x, const Fragment& high, const Fragment& low, Held<2 * CHUNK> factors, int r, int c) {
  Fragment b, rest;
  factors.right(b, r, c), factors.right(rest, r, SQUARES + c);
  add_product(x, 0, low, b), add_product(x, 0, high, rest), add_product(x, 0, high, b);
}

// Writes (I - x)⁻¹, for an x that lies above its diagonal, as a diagonal square of the factors. Two lanes find each row.
INLINE void invert(Held<2 * CHUNK> factors, int band, const Square& x) {
  __shared__ __align__(16) float all[SQUARES][16][20];
  UNROLL(n, 2) UNROLL(e, 4) all[band][lane() / 4 + e / 2 * 8][column(n, e)] = x[n][e];
  __syncwarp();
  float row[16], above[16];
  UNROLL(i, 16) row[i] = i == lane() % 16;
  UNROLL(m, 15) {
    load(above, all[band][m]);
    UNROLL(i, 16) if (i > m) row[i] += row[m] * above[i];
  }
  UNROLL(half, 2) {
    float some[8];
    UNROLL(i, 8) some[i] = row[8 * half + i] - (lane() < 16 ? 0 : round_bf16(row[8 * half + i]));
    store(factors.at(16 * band + lane() % 16, 16 * band + lane() / 16 * CHUNK + 8 * half), some);
  }
}

// One warp writes the gates, and leaves two of them in shared memory too.
INLINE void find_gates(const Head& at, int count, float* beta, float* logs) {
  float log[2], own[2];
  UNROLL(e, 2) {
    int i = 2 * lane() + e;
    log[e] = i < count ? greater(at.p.decay[at.dense(i)] * LOG2_E, FORGOTTEN) : 0;
    own[e] = i < count ? at.p.beta[at.dense(i)] : 0;
  }
  float before = sum_beyond<false>(log[0] + log[1]), after = sum_beyond<true>(log[0] + log[1]);
  UNROLL(e, 2) {
    int i = 2 * lane() + e;
    logs[i] = before += log[e], beta[i] = own[e];
    if (i >= count) continue;
    at.gate(BETA)[i] = own[e], at.gate(LOG_KEPT)[i] = before;
    at.gate(KEPT)[i] = quick_exp2(before), at.gate(LEFT)[i] = quick_exp2(e ? after : after + log[1]);
  }
}

INLINE void solve(const Problem& p, const Run& chunk, int h) {
  __shared__ __align__(16) float beta[CHUNK], logs[CHUNK];
  Held<KEYS> keys{{(bf16*)room_for_panels()}}, queries{{keys.end()}};
  Held<2 * CHUNK> triangles{{keys.start}}, factors{{triangles.end()}};  // these take the place of those
  Head at(p, h, chunk);
  keys.fetch<CHUNK, THREADS, WIDE>(at.k(), p.at_k.position, chunk.count, KEY);
  queries.fetch<CHUNK, THREADS, WIDE>(at.q(), p.at_q.position, chunk.count, KEY);
  // The bands' work is uneven, so blocks deal it in turn to the parts of a multiprocessor.
  int band = (warp() + (blockIdx.x * 2654435761u >> 30)) % SQUARES;
  auto row = [&](int e) { return 16 * band + lane() / 4 + e / 2 * 8; };
  if (band == SQUARES - 1) find_gates(at, chunk.count, beta, logs);
  finish_copies();
  __syncthreads();

  Square gram[SQUARES] = {};  // by the distance from the diagonal
  Fragment weights[SQUARES], high, low;
  UNROLL(d, SQUARES) if (band + d < SQUARES) {
    Square scores = {};
    UNROLL(k, KEYS / 16) {
      Fragment a, b;
      keys.left(a, band, k);
      keys.right_turned(b, band + d, k), add_product(gram[d], 0, a, b);
      queries.right_turned(b, band + d, k), add_product(scores, 0, a, b);
    }
    UNROLL(n, 2) UNROLL(e, 4) {
      int i = 16 * (band + d) + column(n, e);
      float left = quick_exp2(logs[i] - logs[row(e)]);
      gram[d][n][e] = d || i > row(e) ? left * gram[d][n][e] : 0;
      scores[n][e] = d || i >= row(e) ? SCALE * left * scores[n][e] : 0;
    }
    round_square(weights[d], scores, 0);
  }
  __syncthreads();
  UNROLL(d, SQUARES) if (band + d < SQUARES) {
    triangles.set(band, SQUARES + band + d, weights[d]);
    Square x;
    UNROLL(n, 2) UNROLL(e, 4) x[n][e] = -beta[row(e)] * gram[d][n][e];
    if (d == 0) invert(factors, band, x);
    else split(high, low, x), factors.set(band, band + d, high), factors.set(band, SQUARES + band + d, low);
  }
  __syncthreads();
  UNROLL(d, SQUARES) if (band + d < SQUARES) {
    Square solved = {};
    split(high, low, gram[d]), add_precisely(solved, high, low, factors, band + d, band + d);
    split(high, low, solved), triangles.set(band, band + d, high);
    UNROLL(later, SQUARES) if (later > d && band + later < SQUARES) add_precisely(gram[later], high, low, factors, band + d, band + later);
  }
  __syncthreads();
  triangles.each_piece<CHUNK, THREADS, true>(2 * CHUNK, [&](int r, int c, bf16* place, i64 offset) {
    if (r < chunk.count && c % CHUNK / 16 >= r / 16) *(uint4*)(at.triangles() + offset) = *(const uint4*)place;
  });
}

INLINE void solve(const Problem& p) {
  unsigned heads = p.heads;
  for (int i = blockIdx.x / heads; i < p.work.counts->chunks; i += gridDim.x / heads) {
    solve(p, Run(p.work.chunks[i]), blockIdx.x % heads);
    __syncthreads();
  }
}
