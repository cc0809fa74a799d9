// The products of tiles.cu in float32, with ordinary instructions.

INLINE void start_scores(Scores& s, Own own, Streamed other) {
  UNROLL(n, STEP / 8) UNROLL(e, 4) s[n][e] = 0;
  _Pragma("unroll 2") for (int k = 0; k < D; k += 4) {
    float a[2][4], b[4];
    UNROLL(half, 2) load(a[half], own.at(own_row(half), k));
    UNROLL(n, STEP / 8) UNROLL(e, 2) {
      load(b, other.at(column(n, e), k));
      UNROLL(half, 2) UNROLL(j, 4) s[n][2 * half + e] += a[half][j] * b[j];
    }
  }
}

INLINE void start_weighted(Rows& x, const Scores& weights, Streamed other, int part) {
  _Pragma("unroll 1") for (int holder = 0; holder < 4; holder++) {
    UNROLL(k, STEP / 8) UNROLL(e, 2) {
      float w[2], b[2];
      UNROLL(half, 2) w[half] = __shfl_sync(~0u, weights[k][2 * half + e], lane() / 4 * 4 + holder);
      UNROLL(n, KEPT / 8) {
        load(b, other.at(8 * k + 2 * holder + e, part * KEPT + column(n, 0)));
        UNROLL(i, 4) x[n][i] += w[i / 2] * b[i % 2];
      }
    }
  }
}

template <int N> INLINE void finish(float (&)[N][4]) {}
