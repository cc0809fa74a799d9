// The gated delta rule, token by token and all in float32, after delta.cu. Given: T; KEY and VALUE, the sizes of heads; SCALE; STARTS, STATE and
// BACKWARD; WINDOW and ANCHOR; and BY_COLUMNS, SIZE, LANES, PER and TILE, which say how a kernel holds the state.
//
// The columns of a state never meet. Nor do its rows, once it is known what each token writes. So LANES threads keep one
// such line in registers, PER elements each, and no sum leaves a warp. The gradient goes by columns, and then by rows.

constexpr int LINES = THREADS / LANES, PADDED = LANES * PER, ALL_LINES = BY_COLUMNS ? VALUE : KEY;

typedef ProblemWith<float*> Problem;

// The parts of the workspace. The first three have an element for each of v's, and the next for each of dk's.
struct Work {
  float *lack, *dwritten, *ddecay;  // v less what the state gives for k; the gradient of beta times that; a term of the decay's
  float* dk;                        // through the write
  float* anchors;                   // the state after every ANCHOR tokens

  __device__ Work(const Problem& p) {
    i64 heads = p.batch * p.positions * p.heads;
    lack = p.work, dwritten = lack + heads * VALUE, ddecay = dwritten + heads * VALUE;
    dk = ddecay + heads * VALUE, anchors = dk + heads * KEY;
  }
};

// What a block has read of some tokens: vectors along its lines, and numbers for each line.
struct __align__(16) Tile {
  float along[3][TILE][PADDED], own[3][TILE][LINES], keep[TILE], beta[TILE];
  bool starts[TILE];
};

// A block takes some lines of one head, through the examples that start in one window of a row.
struct Place {
  const Problem& p;
  int b, h, line, begin, end;

  __device__ __forceinline__ Place(const Problem& p) : p(p) {
    unsigned slices = (ALL_LINES + LINES - 1) / LINES, heads = p.heads, windows = STARTS ? (p.positions + WINDOW - 1) / WINDOW : 1;
    unsigned window = blockIdx.x / slices / heads % windows;
    b = blockIdx.x / slices / heads / windows, h = blockIdx.x / slices % heads;
    line = blockIdx.x % slices * LINES + threadIdx.x / LANES;
    begin = 0, end = p.positions;
    if (!STARTS) return;
    int limit = lesser<i64>((window + 1ll) * WINDOW, p.positions);
    if (window > 0) begin = first_start(window * WINDOW, limit);
    end = begin < limit ? first_start(limit, p.positions) : begin;
  }

  __device__ bool starts(int t) const { return STARTS && t > 0 && p.starts[b * p.positions + t]; }

  __device__ int first_start(int from, int limit) const {
    for (i64 t = from; t < limit; t += 32) {
      i64 own = t + threadIdx.x % 32;
      int found = -across_lanes<Peak, 32>(own < limit && starts(own) ? -(int)own : -limit);
      if (found < limit) return found;
    }
    return limit;
  }

  __device__ bool writes() const { return line < ALL_LINES && threadIdx.x % LANES == 0; }
  __device__ i64 token(int t) const { return (b * p.positions + t) * p.heads + h; }
  __device__ i64 at(const Strides& s, int t, int head) const { return b * s.batch + t * s.position + head * s.head; }
  __device__ int key_head() const { return h / (int)(p.heads / p.key_heads); }
  __device__ float q(int t, int i) const { return get(p.q + at(p.at_q, t, key_head()) + i) * SCALE; }
  __device__ float k(int t, int i) const { return get(p.k + at(p.at_k, t, key_head()) + i); }
  __device__ float v(int t, int i) const { return get(p.v + at(p.at_v, t, h) + i); }
  __device__ float dout(int t, int i) const { return get(p.out + at(p.at_out, t, h) + i); }
  __device__ i64 own_state() const { return (b * p.heads + h) * KEY * VALUE; }
  __device__ i64 anchor(int t) const { return ((b * (p.positions / ANCHOR) + t / ANCHOR) * p.heads + h) * KEY * VALUE; }

  // Calls step(t, n) for each token, with slot n of the tile filled by along(which, t, element) and own(which, t, line).
  template <bool REVERSE, int ALONG, int OWN, class Along, class Own, class Step>
  __device__ __forceinline__ void sweep(Tile& tile, Along along, Own own, Step step) const {
    for (int done = 0; done < end - begin; done += TILE) {
      int count = lesser(TILE, end - begin - done), first_line = line - threadIdx.x / LANES;
      auto position = [&](int n) { return REVERSE ? end - 1 - done - n : begin + done + n; };
      __syncthreads();
      UNROLL(which, ALONG) _Pragma("unroll 4") for (int i = threadIdx.x; i < count * PADDED; i += THREADS)
        tile.along[which][i / PADDED][i % PADDED] = i % PADDED < SIZE ? along(which, position(i / PADDED), i % PADDED) : 0;
      UNROLL(which, OWN) for (int i = threadIdx.x; i < count * LINES; i += THREADS)
        tile.own[which][i / LINES][i % LINES] = first_line + i % LINES < ALL_LINES ? own(which, position(i / LINES), first_line + i % LINES) : 0;
      if (threadIdx.x < count) {
        int n = threadIdx.x, t = position(n);
        tile.keep[n] = expf(p.decay[token(t)]), tile.beta[n] = p.beta[token(t)], tile.starts[n] = starts(t);
      }
      __syncthreads();
      for (int n = 0; n < count; n++) step(position(n), n);
    }
  }
};

// A thread's part of a line of the state, or of its gradient. Lanes take four elements in turn, to spare the banks.
struct Line {
  float x[PER];

  INLINE int element(int i) { return (i / 4 * LANES + threadIdx.x % LANES) * 4 + i % 4; }
  INLINE bool exists(const Place& at, int i) { return at.line < ALL_LINES && element(i) < SIZE; }
  INLINE int offset(const Place& at, int i) { return BY_COLUMNS ? element(i) * VALUE + at.line : at.line * VALUE + element(i); }

  __device__ __forceinline__ void read(const Place& at, const float* state, bool present) {
    UNROLL(i, PER) x[i] = present && exists(at, i) ? state[offset(at, i)] : 0;
  }
  __device__ __forceinline__ void write(const Place& at, float* state) const {
    UNROLL(i, PER) if (exists(at, i)) state[offset(at, i)] = x[i];
  }
  __device__ __forceinline__ float dot_stored(const Place& at, const float* state) const {
    float sum = 0;
    UNROLL(i, PER) if (exists(at, i)) sum += x[i] * state[offset(at, i)];
    return across_lanes<Sum, LANES>(sum);
  }
  __device__ __forceinline__ float dot(const float* along) const {
    float sums[4] = {};
    UNROLL(i, PER) sums[i % 4] += x[i] * along[element(i)];
    return across_lanes<Sum, LANES>(sums[0] + sums[1] + (sums[2] + sums[3]));
  }
  __device__ __forceinline__ void add(const float* along, float factor) { UNROLL(i, PER) x[i] += factor * along[element(i)]; }
  // A start clears the line, so that not even a NaN crosses it.
  __device__ __forceinline__ void decay(const Tile& tile, int n) {
    if (tile.starts[n]) UNROLL(i, PER) x[i] = 0;
    else UNROLL(i, PER) x[i] *= tile.keep[n];
  }
};

// Going backward it takes a token's ddecay from the next one's, which differs by two products. Anchors keep that from drifting.
INLINE void by_columns(const Problem& p) {
  __shared__ Tile tile;
  Place at(p);
  if (at.begin == at.end) return;
  Work work(p);
  int own = threadIdx.x / LANES;
  bool is_first = STATE && at.begin == 0, is_last = STATE && at.end == p.positions;
  auto keys = [&](int which, int t, int i) { return which == 0 ? at.k(t, i) : at.q(t, i); };
  auto values = [&](int which, int t, int c) {
    return which == 0 ? at.v(t, c) : which == 1 ? at.dout(t, c) : work.ddecay[at.token(t) * VALUE + c];
  };
  Line s;
  s.read(at, p.state + at.own_state(), is_first);
  at.sweep<false, 2, BACKWARD ? 2 : 1>(tile, keys, values, [&](int t, int n) {
    s.decay(tile, n);
    float lack = tile.own[0][n][own] - s.dot(tile.along[0][n]);
    s.add(tile.along[0][n], tile.beta[n] * lack);
    float out = s.dot(tile.along[1][n]);
    i64 i = at.token(t) * VALUE + at.line;
    if (!BACKWARD && at.writes()) put(p.out + at.at(p.at_out, t, at.h) + at.line, out);
    if (BACKWARD && at.writes()) work.lack[i] = lack, work.ddecay[i] = out * tile.own[1][n][own];
    if (BACKWARD && t % ANCHOR == ANCHOR - 1) s.write(at, work.anchors + at.anchor(t));
  });
  if (!BACKWARD) {
    if (is_last) s.write(at, p.last + at.own_state());
    return;
  }
  double ddecay = is_last ? s.dot_stored(at, p.last + at.own_state()) : 0;
  s.read(at, p.last + at.own_state(), is_last);
  at.sweep<true, 2, 3>(tile, keys, values, [&](int t, int n) {
    if (t % ANCHOR == ANCHOR - 1) ddecay = s.dot_stored(at, work.anchors + at.anchor(t));
    s.add(tile.along[1][n], tile.own[1][n][own]);
    float dwritten = s.dot(tile.along[0][n]), dv = tile.beta[n] * dwritten;
    s.add(tile.along[0][n], -dv);
    s.decay(tile, n);
    ddecay += tile.own[2][n][own] - dv * tile.own[0][n][own];
    if (tile.starts[n] || tile.keep[n] == 0 || t == 0 && !STATE) ddecay = 0;
    i64 i = at.token(t) * VALUE + at.line;
    if (at.writes()) put(p.dv + i, dv), work.dwritten[i] = dwritten, work.ddecay[i] = ddecay;
  });
  if (is_first) s.write(at, p.dstate + at.own_state());
}

INLINE void by_rows(const Problem& p) {
  __shared__ Tile tile;
  Place at(p);
  if (at.begin == at.end) return;
  Work work(p);
  int own = threadIdx.x / LANES;
  auto values = [&](int which, int t, int c) {
    return which == 2 ? at.dout(t, c) : (which == 0 ? work.lack : work.dwritten)[at.token(t) * VALUE + c];
  };
  Line s;
  s.read(at, p.last + at.own_state(), STATE && at.end == p.positions);
  at.sweep<true, 3, 2>(tile, values, [&](int which, int t, int r) { return which == 0 ? at.k(t, r) : at.q(t, r); }, [&](int t, int n) {
    s.add(tile.along[2][n], tile.own[1][n][own]);
    float dk = tile.beta[n] * s.dot(tile.along[0][n]);
    s.add(tile.along[1][n], -tile.beta[n] * tile.own[0][n][own]);
    s.decay(tile, n);
    if (at.writes()) work.dk[at.token(t) * KEY + at.line] = dk;
  });
  s.read(at, p.state + at.own_state(), STATE && at.begin == 0);
  auto keys = [&](int which, int t, int r) { return which == 0 ? at.k(t, r) : work.dk[at.token(t) * KEY + r]; };
  at.sweep<false, 3, 2>(tile, values, keys, [&](int t, int n) {
    s.decay(tile, n);
    float dk = tile.own[1][n][own] - tile.beta[n] * s.dot(tile.along[1][n]);
    s.add(tile.along[0][n], tile.beta[n] * tile.own[0][n][own]);
    float dq = SCALE * s.dot(tile.along[2][n]);
    i64 i = at.token(t) * KEY + at.line;
    if (at.writes()) put(p.dq + i, dq), put(p.dk + i, dk);
  });
}

// A warp adds up the columns' terms for one head of one token.
INLINE void gates(const Problem& p) {
  i64 token = (blockIdx.x * (i64)THREADS + threadIdx.x) / 32;
  if (token >= p.batch * p.positions * p.heads) return;
  Work work(p);
  float ddecay = 0, dbeta = 0;
  for (i64 i = token * VALUE + threadIdx.x % 32; i < (token + 1) * VALUE; i += 32)
    ddecay += work.ddecay[i], dbeta += work.dwritten[i] * work.lack[i];
  ddecay = across_lanes<Sum, 32>(ddecay), dbeta = across_lanes<Sum, 32>(dbeta);
  if (threadIdx.x % 32 == 0) p.ddecay[token] = ddecay, p.dbeta[token] = dbeta;
}
