// The whole gradient of attention whose queries and keys each fit one tile, after attention.cu. A block takes one head, and reads it
// once. It finds the weights anew, and so needs neither the output nor its statistics.

// Adds the transpose of the warp's columns of a square, times some rows.
INLINE void add_turned(Rows& x, Square square, Own rows) {
  UNROLL(k, OWN / 16) {
    Fragment a, b;
    square.left_turned(a, k, band());
    UNROLL(n, KEPT / 16) rows.right(b, k, n), add_product(x, n, a, b);
  }
}

INLINE void backward_at_once(const Problem& p) {
  Own queries = first_tile(), douts{{queries.end()}};
  Stage in(douts.end(), 0);
  Square weights{in.second.end()}, slopes{weights.start + OWN * Square::PITCH};
  QueryBlock at(p);
  Dropout dropout(p);
  at.fetch_own(p, queries, p.q, p.at_q), at.fetch_own(p, douts, p.dout, p.at_dout);
  Scores s, slope, biases;
  at.fetch_biases(p, biases, 0);
  at.find_keys(p);
  fetch(in.first, at.k, p.at_k.position, 0, at.keys.high), fetch(in.second, at.v, p.at_v.position, 0, at.keys.high);
  finish_fetches();
  start_scores(s, queries, in.first);
  at.pad(p, s, 0);
  UNROLL(n, STEP / 8) UNROLL(e, 4) s[n][e] = at.score(p, s, biases, n, e).value;
  start_scores(slope, douts, in.second);
  at.hide(s, 0, -INFINITE), at.hide(slope, 0, 0);
  UNROLL(half, 2) {
    float top = -INFINITE, total = 0, dot = 0;
    UNROLL(n, STEP / 8) UNROLL(e, 2) top = greater(top, s[n][2 * half + e]);
    top = across_lanes<Peak, 4>(top);
    float base = top == -INFINITE ? 0 : top;
    UNROLL(n, STEP / 8) UNROLL(e, 2) total += s[n][2 * half + e] = quick_exp2((s[n][2 * half + e] - base) * LOG2_E);
    total = across_lanes<Sum, 4>(total);
    float share = total == 0 ? 0 : 1 / total;
    UNROLL(n, STEP / 8) {
      float pair[2];
      UNROLL(e, 2) {
        float factor = at.factor(dropout, 0, n, 2 * half + e), weight = s[n][2 * half + e] *= share;
        pair[e] = weight * factor;
        dot += weight * (slope[n][2 * half + e] = kept(slope[n][2 * half + e], factor));
      }
      store(weights.at(own_row(half), column(n, 0)), pair);
    }
    dot = across_lanes<Sum, 4>(dot);
    UNROLL(n, STEP / 8) UNROLL(e, 2) s[n][2 * half + e] *= slope[n][2 * half + e] - dot;
  }
  keep_square(slopes, s);
  if (BIAS_GRAD) at.write_slopes(p, slopes, 0, p.keys);
  Rows dq = {}, dk = {}, dv = {};
  start_weighted(dq, s, in.first, 0);
  __syncthreads();
  write_rows(head_of(p.dq, p.at_dq, at.b, at.h), p.at_dq.position, 0, p.queries, dq, {p.scale, p.scale}, in.first, 0);
  add_turned(dk, slopes, queries);
  write_rows(head_of(p.dk, p.at_dk, at.b, at.h), p.at_dk.position, 0, p.keys, dk, {p.scale, p.scale}, in.second, 0);
  add_turned(dv, weights, douts);
  write_rows(head_of(p.dv, p.at_dv, at.b, at.h), p.at_dv.position, 0, p.keys, dv, {1, 1}, in.first, 0);
}
