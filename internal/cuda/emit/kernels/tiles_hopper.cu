// The products of tiles.cu in bfloat16 on sm_90, after hopper.cu.

INLINE void start_scores(Scores& s, Own own, Streamed other) {
  u64 a = describe(own.start + band() / 4 * 64 * 64), b = describe(other.start);
  begin_products();
  UNROLL(k, USED / 16) multiply<STEP, 0>(s[0], a + k / 4 * OWN * 8 + k % 4 * 2, b + k / 4 * STEP * 8 + k % 4 * 2, k > 0);
  end_products();
}

INLINE void start_weighted(Rows& x, const Scores& weights, Streamed other, int part) {
  Fragment a[STEP / 16];
  UNROLL(k, STEP / 16) round_square(a[k], weights, k), pin(a[k]);
  u64 b = describe(other.start + part * KEPT * STEP);
  pin(x), begin_products();
  UNROLL(k, STEP / 16) {
    UNROLL(n, KEPT / 64) multiply<64, 1>(x[8 * n], a[k], b + (n * STEP + 16 * k) * 8);
    if constexpr (KEPT % 64) multiply<KEPT % 64, 1>(x[KEPT / 64 * 8], a[k], b + (KEPT / 64 * STEP + 16 * k) * 8);
  }
  end_products();
}
