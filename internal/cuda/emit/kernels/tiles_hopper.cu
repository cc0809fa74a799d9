// The products of tiles.cu in bfloat16 on sm_90, after warpgroups.cu.

INLINE void start_scores(Scores& s, Own own, Streamed other) {
  u64 a = describe(own.start + band() / 4 * 64 * 64), b = describe(other.start);
  open_products();
  multiply_shared<0>(s, a, b);
  UNROLL(k, D / 16) if (k) multiply_shared<1>(s, a + k / 4 * OWN * 8 + k % 4 * 2, b + k / 4 * STEP * 8 + k % 4 * 2);
  close_products();
}

INLINE void start_weighted(Rows& x, const Scores& weights, Streamed other, int part) {
  Fragment a[STEP / 16];
  UNROLL(k, STEP / 16) round_square(a[k], weights, k), pin(a[k]);
  u64 b = describe(other.start + part * KEPT * STEP);
  pin(x), open_products();
  UNROLL(k, STEP / 16) UNROLL(n, KEPT / 64) multiply_panel<false>(x, n, a[k], b + (n * STEP + 16 * k) * 8);
  close_products();
}
