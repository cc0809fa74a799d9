// Multiplies a large matrix X, and its transpose, each by a thin one, in one pass over X: P = X U and Q = Xᵀ V. It comes after
// fragments.cu. Given: the sizes that both_ways.go writes.
//
// A block takes a group of rows in a strip of columns, tile by tile. Four warps each have 32 rows of a tile for P, and four 32 columns for Q. It
// leaves the strip's term of P and the group's term of Q in scratch memory, and a second kernel adds the terms in a fixed order.

constexpr int SIDE = 128, THREADS = 256, STRIPS = (COLS + ACROSS * SIDE - 1) / (ACROSS * SIDE);

struct Problem {
  const bf16 *x, *u, *v;
  bf16* p;
  float* q;
  i64 rows, group_rows;
  float* scratch;

  __device__ float* q_term(int group) const { return scratch + ((i64)STRIPS * rows + (i64)group * COLS) * PADDED; }
  __device__ float* p_term(int strip) const { return scratch + strip * rows * PADDED; }
};

typedef Tile<SIDE, bf16, SIDE> Large;

struct Stage {
  Large x;
  Tile<PADDED> u, v;
  __device__ __forceinline__ Stage(int n)
      : x{(bf16*)room_for_panels() + n % STAGES * SIDE * (x.PITCH + 2 * u.PITCH)}, u{x.start + SIDE * x.PITCH}, v{u.start + SIDE * u.PITCH} {}
};

typedef float Sums[2][PADDED / 8][4];

// Writes a warp's 32 lines of a term from top on, up to end.
INLINE void write_term(float* term, const Sums& sums, int top, int end) {
  UNROLL(i, 4) if (int line = top + lane() / 4 + 8 * i; line < end)
    UNROLL(n, PADDED / 8) *(float2*)(term + (i64)line * PADDED + column(n, 0)) = {sums[i / 2][n][i % 2 * 2], sums[i / 2][n][i % 2 * 2 + 1]};
}

template <bool TURNED> INLINE void add_band(Sums& sums, Large x, Tile<PADDED> thin, int band) {
  UNROLL(k, SIDE / 16) {
    Fragment a[2], b;
    UNROLL(i, 2) TURNED ? x.left_turned(a[i], k, 2 * band + i) : x.left(a[i], 2 * band + i, k);
    UNROLL(r, PADDED / 16) {
      thin.right(b, k, r);
      UNROLL(i, 2) add_product(sums[i], r, a[i], b);
    }
  }
}

INLINE void terms(const Problem& p) {
  int strip = blockIdx.x % STRIPS, group = blockIdx.x / STRIPS, band = warp() % 4;
  bool has_q = warp() >= 4;
  int first = group * p.group_rows, end = lesser(first + p.group_rows, p.rows), tiles = (end - first + SIDE - 1) / SIDE * ACROSS;
  auto fetch = [&](int n) {
    int top = first + n / ACROSS * SIDE, left = (strip * ACROSS + n % ACROSS) * SIDE;
    if (n < tiles && left < COLS) {
      Stage to(n);
      to.x.fetch<SIDE, THREADS, true>(p.x + top * X_PITCH + left, X_PITCH, end - top, COLS - left);
      to.u.fetch<SIDE, THREADS, true>(p.u + left * U_PITCH, U_PITCH, COLS - left, RANK);
      to.v.fetch<SIDE, THREADS, true>(p.v + top * V_PITCH, V_PITCH, end - top, RANK);
    }
    commit_copies();
  };
  _Pragma("unroll 1") for (int n = 0; n < STAGES - 1; n++) fetch(n);
  Sums q[ACROSS] = {};
  _Pragma("unroll 1") for (int n = 0; n < tiles; n += ACROSS) {
    Sums sums = {};
    UNROLL(i, ACROSS) {
      await_copies<STAGES - 2>();
      __syncthreads();
      fetch(n + i + STAGES - 1);
      if ((strip * ACROSS + i) * SIDE >= COLS) continue;
      Stage in(n + i);
      has_q ? add_band<true>(q[i], in.x, in.v, band) : add_band<false>(sums, in.x, in.u, band);
    }
    if (!has_q) write_term(p.p_term(strip), sums, first + n / ACROSS * SIDE + 32 * band, end);
  }
  if (has_q) UNROLL(i, ACROSS) write_term(p.q_term(group), q[i], (strip * ACROSS + i) * SIDE + 32 * band, COLS);
}

// Four threads add the terms of four numbers.
INLINE void totals(const Problem& p) {
  i64 place = ((i64)blockIdx.x * THREADS + threadIdx.x) / 4, line = place / (RANK / 4), col = place % (RANK / 4) * 4, row = line - COLS;
  bool of_q = row < 0;
  int count = of_q ? (p.rows + p.group_rows - 1) / p.group_rows : row < p.rows ? STRIPS : 0;
  const float* from = (of_q ? p.q_term(0) + line * PADDED : p.p_term(0) + row * PADDED) + col;
  i64 apart = (of_q ? COLS : p.rows) * PADDED;
  float sum[4] = {}, term[4];
  _Pragma("unroll 4") for (int i = threadIdx.x % 4; i < count; i += 4) {
    load(term, from + i * apart);
    UNROLL(e, 4) sum[e] += term[e];
  }
  UNROLL(e, 4) sum[e] = across_lanes<Sum, 4>(sum[e]);
  if (threadIdx.x % 4 || count == 0) return;
  if (!of_q) return store(p.p + row * P_PITCH + col, sum);
  if constexpr (ACCUMULATE) {
    load(term, p.q + line * Q_PITCH + col);
    UNROLL(e, 4) sum[e] += term[e];
  }
  store(p.q + line * Q_PITCH + col, sum);
}
