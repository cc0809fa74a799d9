// A block of four warps finds the gates, Nᵀ and Pᵀ of one head of a chunk.

constexpr int GRAM_PITCH = CHUNK + 4;

// Solves N = G - G beta N by substitution, for the lane's column among the 32 from top on. Row m of gram has what lies below G[m,m].
// x has the rows that are still open, and moves up by one with each step, so that the steps can be a loop.
INLINE void solve_column(Tile<2 * CHUNK> to, const float* gram, const float* beta, int top) {
  float x[CHUNK + 1] = {};
  UNROLL(square, SQUARES) if (16 * square >= top) {
    _Pragma("unroll 1") for (int first = 16 * square; first < 16 * square + 16; first += 4) {
      float done[4], betas[4], g[4];
      load(betas, beta + first);
      UNROLL(m, 4) {
        float written = first + m == top + lane() ? -1 : betas[m] * x[0];
        done[m] = x[0];
        UNROLL(i, CHUNK / 4) if (4 * i < CHUNK - 16 * square) {
          load(g, gram + (first + m) * GRAM_PITCH + 4 * i);
          UNROLL(e, 4) x[4 * i + e] = x[4 * i + e + 1] - g[e] * written;
        }
      }
      store(to.at(top + lane(), first), done);
    }
  }
}

INLINE void solve(const Problem& p, const Run& chunk, int h) {
  __shared__ __align__(16) float beta[CHUNK], logs[CHUNK];
  Tile<KEYS> keys{(bf16*)dynamic_shared}, queries{keys.at(CHUNK, 0)};
  // These take the place of those.
  Tile<2 * CHUNK> triangles{keys.start};
  float* gram = (float*)triangles.at(CHUNK, 0);
  Head at(p, h, chunk);
  keys.fetch<CHUNK, THREADS, WIDE>(at.k(), p.at_k.position, chunk.count, KEY);
  queries.fetch<CHUNK, THREADS, WIDE>(at.q(), p.at_q.position, chunk.count, KEY);
  // The work of the warps is uneven, so blocks deal it in turn to the parts of a multiprocessor.
  int band = (threadIdx.x / 32 + (blockIdx.x * 2654435761u >> 30)) % SQUARES;
  if (band == SQUARES - 1) {
    float log[2], own[2];
    UNROLL(e, 2) {
      int i = 2 * lane() + e;
      log[e] = i < chunk.count ? greater(p.decay[at.dense(i)] * LOG2_E, FORGOTTEN) : 0;
      own[e] = i < chunk.count ? p.beta[at.dense(i)] : 0;
    }
    float before = sum_beyond<false>(log[0] + log[1]), after = sum_beyond<true>(log[0] + log[1]);
    UNROLL(e, 2) {
      int i = 2 * lane() + e;
      logs[i] = before += log[e], beta[i] = own[e];
      if (i >= chunk.count) continue;
      at.gate(BETA)[i] = own[e], at.gate(LOG_KEPT)[i] = before;
      at.gate(KEPT)[i] = quick_exp2(before), at.gate(LEFT)[i] = quick_exp2(e ? after : after + log[1]);
    }
  }
  finish_copies();
  __syncthreads();

  float with_keys[CHUNK / 8][4] = {}, with_queries[CHUNK / 8][4] = {};
  _Pragma("unroll 2") for (int k = 0; k < KEYS / 16; k++) {
    Fragment a, b;
    keys.left(a, band, k);
    UNROLL(n, SQUARES) if (n >= band) {
      keys.right_turned(b, n, k), add_product(with_keys, n, a, b);
      queries.right_turned(b, n, k), add_product(with_queries, n, a, b);
    }
  }
  __syncthreads();
  UNROLL(n, CHUNK / 8) UNROLL(half, 2) {
    int j = 16 * band + lane() / 4 + 8 * half;
    float weights[2];
    UNROLL(e, 2) {
      int i = column(n, e);
      float left = quick_exp2(logs[i] - logs[j]);
      if (i > j) gram[j * GRAM_PITCH + i - j - 1] = left * with_keys[n][2 * half + e];
      weights[e] = i >= j ? SCALE * left * with_queries[n][2 * half + e] : 0;
    }
    store(triangles.at(j, CHUNK + column(n, 0)), weights);
  }
  __syncthreads();
  if (band < 2 && 32 * band < chunk.count) solve_column(triangles, gram, beta, 32 * band);
  __syncthreads();
  triangles.each_piece<CHUNK, THREADS, true>(2 * CHUNK, [&](int r, int c, bf16* place, i64 offset) {
    if (r < chunk.count && c % CHUNK / 16 >= r / 16) *(uint4*)(at.triangles() + offset) = *(const uint4*)place;
  });
}

INLINE void solve(const Problem& p) {
  unsigned heads = p.heads;
  for (int i = blockIdx.x / heads; i < p.counts->chunks; i += gridDim.x / heads) {
    solve(p, Run(p.chunks[i]), blockIdx.x % heads);
    __syncthreads();
  }
}
