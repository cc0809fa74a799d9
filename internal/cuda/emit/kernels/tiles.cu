// Tiles in shared memory and their products, for attention. Given: T; SIZE, and D, which pads it to a multiple of 16;
// WARPS; STEP, the rows of a streamed tile; and WIDE, whether rows start at multiples of 16 bytes.
//
// A warp holds a result of 16 rows as tensor cores do: in x[n][e], a lane has row lane/4 + e/2*8 and column
// 8n + lane%4*2 + e%2. Float32 keeps that layout, and multiplies with ordinary instructions.

constexpr int OWN = 16 * WARPS, THREADS = 32 * WARPS, PER_COPY = 16 / sizeof(T), PITCH = D + PER_COPY;
typedef float Scores[STEP / 8][4];
typedef float Rows[D / 8][4];

INLINE int lane() { return threadIdx.x % 32; }
INLINE int own_row(int half) { return threadIdx.x / 32 * 16 + lane() / 4 + 8 * half; }
INLINE int column(int n, int e) { return 8 * n + lane() % 4 * 2 + e % 2; }

// Starts to fetch ROWS rows from top on. Those outside [low, high) become zeros.
template <int ROWS> INLINE void fetch(T* tile, const T* from, i64 stride, int top, int low, int high) {
  constexpr int UNIT = WIDE ? PER_COPY : 1, UNITS = D / UNIT;
  _Pragma("unroll 4") for (int first = 0; first < ROWS * UNITS; first += THREADS) {
    unsigned i = first + threadIdx.x;
    if (ROWS * UNITS % THREADS && i >= ROWS * UNITS) break;
    int r = i / UNITS, c = i % UNITS * UNIT;
    bool present = top + r >= low && top + r < high && c < SIZE;
    const T* p = present ? from + (top + r) * stride + c : from;
    if (WIDE) start_copy(tile + r * PITCH + c, p, present);
    else tile[r * PITCH + c] = present ? *p : 0;
  }
}

// s += the warp's rows of own, times other transposed.
INLINE void add_scores(Scores& s, const bf16* own, const bf16* other) {
  own += (threadIdx.x / 32 * 16 + lane() % 16) * PITCH + lane() / 16 * 8;
  other += (lane() / 16 * 8 + lane() % 8) * PITCH + lane() / 8 % 2 * 8;
  UNROLL(k, D / 16) {
    unsigned a[4], b[4];
    load_matrices(a, own + 16 * k);
    UNROLL(n, STEP / 16) {
      load_matrices(b, other + 16 * n * PITCH + 16 * k);
      multiply_16x8x16(s[2 * n], a, b[0], b[1]);
      multiply_16x8x16(s[2 * n + 1], a, b[2], b[3]);
    }
  }
}

INLINE void add_scores(Scores& s, const float* own, const float* other) {
  _Pragma("unroll 2") for (int k = 0; k < D; k += 4) {
    float a[2][4], b[4];
    UNROLL(half, 2) load(a[half], own + own_row(half) * PITCH + k);
    UNROLL(n, STEP / 8) UNROLL(e, 2) {
      load(b, other + column(n, e) * PITCH + k);
      UNROLL(half, 2) UNROLL(j, 4) s[n][2 * half + e] += a[half][j] * b[j];
    }
  }
}

// x += weights times other.
INLINE void add_weighted(Rows& x, const Scores& weights, const bf16* other) {
  other += lane() % 16 * PITCH + lane() / 16 * 8;
  UNROLL(k, STEP / 16) {
    unsigned a[4], b[4];
    UNROLL(i, 4) a[i] = pack(weights[2 * k + i / 2][i % 2 * 2], weights[2 * k + i / 2][i % 2 * 2 + 1]);
    UNROLL(n, D / 16) {
      load_matrices_transposed(b, other + 16 * k * PITCH + 16 * n);
      multiply_16x8x16(x[2 * n], a, b[0], b[1]);
      multiply_16x8x16(x[2 * n + 1], a, b[2], b[3]);
    }
  }
}

INLINE void add_weighted(Rows& x, const Scores& weights, const float* other) {
  _Pragma("unroll 1") for (int holder = 0; holder < 4; holder++) {
    UNROLL(k, STEP / 8) UNROLL(e, 2) {
      float w[2], b[2];
      UNROLL(half, 2) w[half] = __shfl_sync(~0u, weights[k][2 * half + e], lane() / 4 * 4 + holder);
      UNROLL(n, D / 8) {
        load(b, other + (8 * k + 2 * holder + e) * PITCH + column(n, 0));
        UNROLL(i, 4) x[n][i] += w[i / 2] * b[i % 2];
      }
    }
  }
}

// Writes the lane's part of one of its two rows.
INLINE void write_row(T* to, const Rows& x, int half, float factor) {
  UNROLL(n, D / 8) {
    float pair[2] = {x[n][2 * half] * factor, x[n][2 * half + 1] * factor};
    if (WIDE && column(n, 0) < SIZE) store(to + column(n, 0), pair);
    UNROLL(e, 2) if (!WIDE && column(n, e) < SIZE) put(to + column(n, e), pair[e]);
  }
}
