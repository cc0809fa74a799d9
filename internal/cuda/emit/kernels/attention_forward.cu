// Attention's forward pass, after attention.cu.

// Then the products rank as their scores do, and the scale joins the exponential's factor.
constexpr bool SCALES_LATE = sizeof(T) == 2 && RISES && !BIAS && CAP == 0;

INLINE void forward(const Problem& p) {
  Own queries = first_tile();
  QueryBlock at(p);
  Dropout dropout(p);
  at.fetch_own(p, queries, p.q, p.at_q);
  at.find_keys(p);
  at.fetch_keys(p, Stage(queries.end(), 0), at.keys.low);
  Rows out = {};
  float peak[2] = {-INFINITE, -INFINITE}, total[2] = {}, unit = SCALES_LATE ? p.scale : 1;
  for (int left = at.keys.low, stage = 0; left < at.keys.high; left += STEP, stage ^= 1) {
    Scores s, biases;
    at.fetch_biases(p, biases, left);
    finish_fetches();
    Stage in(queries.end(), stage);
    start_scores(s, queries, in.first);
    at.fetch_keys(p, Stage(queries.end(), stage ^ 1), left + STEP);
    finish(s);
    at.pad(p, s, left);
    if (!SCALES_LATE) UNROLL(n, STEP / 8) UNROLL(e, 4) s[n][e] = at.score(p, s, biases, n, e).value;
    at.hide(s, left, -INFINITE);
    UNROLL(half, 2) {
      float tops[2] = {peak[half], peak[half]}, sums[2] = {};
      UNROLL(n, STEP / 8) UNROLL(e, 2) tops[e] = greater(tops[e], s[n][2 * half + e]);
      float top = across_lanes<Peak, 4>(greater(tops[0], tops[1]));
      float base = top == -INFINITE ? 0 : top, shrink = quick_exp2((peak[half] - base) * (unit * LOG2_E));
      UNROLL(n, KEPT / 8) UNROLL(e, 2) out[n][2 * half + e] *= shrink;
      UNROLL(n, STEP / 8) UNROLL(e, 2) {
        float weight = quick_exp2((s[n][2 * half + e] - base) * (unit * LOG2_E));
        sums[e] += weight;
        s[n][2 * half + e] = weight * at.factor(dropout, left, n, 2 * half + e);
      }
      peak[half] = top, total[half] = total[half] * shrink + (sums[0] + sums[1]);
    }
    start_weighted(out, s, in.second, at.part);
    finish(out);
  }
  if (at.keys.low >= at.keys.high) finish_fetches();
  UNROLL(half, 2) {
    int i = at.top + own_row(half);
    float sum = across_lanes<Sum, 4>(total[half]);
    if (lane() % 4 == 0 && i < p.queries && at.part == 0) stats_of(p, at.b, at.h, i) = __fmul_rn(peak[half], unit) + logf(sum);
    total[half] = sum == 0 ? 0 : 1 / sum;
  }
  write_rows(head_of(p.out, p.at_out, at.b, at.h), p.at_out.position, at.top, p.queries, out, total, queries, at.part);
}
