// The products of tiles.cu in bfloat16, each warp by itself.

INLINE void start_scores(Scores& s, Own own, Streamed other) {
  UNROLL(n, STEP / 8) UNROLL(e, 4) s[n][e] = 0;
  UNROLL(k, D / 16) {
    Fragment a, b;
    own.left(a, band(), k);
    UNROLL(n, STEP / 16) other.right_turned(b, n, k), add_product(s, n, a, b);
  }
}

INLINE void start_weighted(Rows& x, const Scores& weights, Streamed other, int part) {
  UNROLL(k, STEP / 16) {
    Fragment a, b;
    round_square(a, weights, k);
    UNROLL(n, KEPT / 16) other.right(b, k, part * KEPT / 16 + n), add_product(x, n, a, b);
  }
}

template <int N> INLINE void finish(float (&)[N][4]) {}
