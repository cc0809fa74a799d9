// A grouped product for any card, dtype and layout. A block takes one tile of 128 by 128, and each of its 8 warps 64 by 32 of that.
// Given, for A and for B: whether the depth is DENSE, the PITCH of the other dimension, and whether lines start at multiples of
// 16 bytes (WIDE). Also B_NEXT and C_NEXT, from one group's matrix to the next, C_PITCH, C_PAIRS and STAGES.

constexpr int THREADS = 256, PER_COPY = 16 / sizeof(T), STEP = 4 * PER_COPY;
typedef float Sums[4][4][4];  // by 16 rows and by 8 columns, and then as a tensor core holds those

// Panel is a STEP of the depth for 128 rows of A or columns of B. It lies in shared memory as it does in its matrix.
// SLAB_SIDES is the number of rows or columns in a slab, or zero.
template <bool DENSE, i64 PITCH, bool WIDE, i64 SLAB_SIDES> struct Panel {
  static constexpr int LINES = DENSE ? 128 : STEP, LENGTH = DENSE ? STEP : 128, APART = LENGTH + PER_COPY;
  T cells[LINES * APART];

  static __device__ i64 offset(i64 side, i64 depth) {
    if (SLAB_SIDES) return (depth / SLAB * SLAB_SIDES + side) * SLAB + depth % SLAB;
    return DENSE ? side * PITCH + depth : depth * PITCH + side;
  }
  __device__ const T* at(int side, int depth) const { return cells + (DENSE ? side * APART + depth : depth * APART + side); }

  // Starts to fetch it. What lies past so many sides or so much depth becomes zeros.
  __device__ __forceinline__ void fetch(const T* from, int sides, int depth) {
    constexpr int UNIT = WIDE ? PER_COPY : 1, UNITS = LENGTH / UNIT;
    int lines = DENSE ? sides : depth, length = DENSE ? depth : sides;
    UNROLL(round, LINES * UNITS / THREADS) {
      int line = (round * THREADS + threadIdx.x) / UNITS, start = threadIdx.x % UNITS * UNIT;
      int present = line < lines ? max(min(length - start, UNIT), 0) : 0;
      const T* source = present ? from + line * PITCH + start : from;
      T* to = cells + line * APART + start;
      if constexpr (WIDE)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(source), "r"(present * (int)sizeof(T)) : "memory");
      else *to = present ? *source : T{};
    }
  }

  // Loads four squares of 8 lines of 16 bytes. Bit SIDE_BIT of a square's number moves it along the side, and the other along the depth.
  template <int SIDE_BIT> __device__ __forceinline__ void load_squares(unsigned (&r)[4], int side, int depth) const {
    int lane = threadIdx.x % 32;
    side += (lane >> 3 + SIDE_BIT & 1) * 8, depth += (lane >> 4 - SIDE_BIT & 1) * PER_COPY;
    if constexpr (DENSE) load_matrices(r, (const bf16*)at(side + lane % 8, depth));
    else load_matrices_transposed(r, (const bf16*)at(side, depth + lane % 8));
  }
};

typedef Panel<A_DENSE, A_PITCH, A_WIDE, A_SLABS * FIXED> Left;
typedef Panel<B_DENSE, B_PITCH, B_WIDE, B_SLABS * N> Right;

struct Stage {
  Left a;
  Right b;
};

INLINE void multiply(const bf16*, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { multiply_16x8x16(c, a, b0, b1); }

INLINE void multiply(const void*, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#define MULTIPLY_FP8(left) \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.f32." left ".e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// The tensor cores would add FP8 to c with too few bits.
template <int E> INLINE void multiply(const fp8<E>*, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  float d[4] = {};
  if constexpr (E == 4) MULTIPLY_FP8("e4m3");
  else MULTIPLY_FP8("e5m2");
  UNROLL(i, 4) c[i] += d[i];
}

// Adds a stage's terms to the sums of the warp whose corner is at top and left.
INLINE void add_terms(Sums& sums, const Stage& stage, int top, int left) {
  if constexpr (sizeof(T) == 4) {
    top += threadIdx.x % 32 / 4, left += threadIdx.x % 4 * 2;
    _Pragma("unroll 4") for (int k = 0; k < STEP; k++) {
      float a[8], b[8];
      UNROLL(i, 8) a[i] = get(stage.a.at(top + 8 * i, k)), b[i] = get(stage.b.at(left + i / 2 * 8 + i % 2, k));
      UNROLL(i, 8) UNROLL(j, 8) sums[i / 2][j / 2][i % 2 * 2 + j % 2] += a[i] * b[j];
    }
  } else {
    UNROLL(k, 2) {
      unsigned a[4], b[2][4];
      UNROLL(j, 2) stage.b.load_squares<1>(b[j], left + 16 * j, STEP / 2 * k);
      UNROLL(i, 4) {
        stage.a.load_squares<0>(a, top + 16 * i, STEP / 2 * k);
        UNROLL(j, 4) multiply((const T*)nullptr, sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
}

INLINE void product(const T* a, const T* b, Out* c, const Work* work, Scales scales) {
  take_turn();
  Tile tile = find_tile(work, blockIdx.x);
  if (tile.rows == 0) return;
  Stage* stages = (Stage*)dynamic_shared;
  i64 in_slabs = (i64)first_slab(tile.group, tile.first) * SLAB;
  a += Left::offset(tile.row, A_SLABS ? in_slabs : tile.first);
  b += Right::offset(tile.column, B_SLABS ? in_slabs : tile.first) + tile.group * B_NEXT;
  c += tile.group * C_NEXT + tile.row * C_PITCH + tile.column;
  int columns = min(TILE_N, N - tile.column), top = threadIdx.x / 128 * 64, left = threadIdx.x / 32 % 4 * 32;
  int steps = (tile.depth + STEP - 1) / STEP;
  Sums sums = {};
  _Pragma("unroll 1") for (int step = 1 - STAGES; step < steps; step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    if (int ahead = step + STAGES - 1; ahead < steps) {
      stages[ahead % STAGES].a.fetch(a + Left::offset(0, ahead * STEP), tile.rows, tile.depth - ahead * STEP);
      stages[ahead % STAGES].b.fetch(b + Right::offset(0, ahead * STEP), columns, tile.depth - ahead * STEP);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (step >= 0 && top < tile.rows && left < columns) add_terms(sums, stages[step % STAGES], top, left);
  }
  UNROLL(i, 8) UNROLL(j, 4) {
    int row = top + 8 * i + threadIdx.x % 32 / 4, column = left + 8 * j + threadIdx.x % 4 * 2;
    if (row >= tile.rows || column >= columns) continue;
    Out* to = c + row * C_PITCH + column;
    float pair[2] = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
    UNROLL(e, 2) if (Scales::APPLY && tile.depth) pair[e] *= scales.of_row(tile, row) * scales.of_column(tile, column + e);
    UNROLL(e, 2) if (ACCUMULATE && (C_PAIRS || column + e < columns)) pair[e] += get(to + e);
    if (C_PAIRS) store(to, pair);
    UNROLL(e, 2) if (!C_PAIRS && column + e < columns) put(to + e, pair[e]);
  }
}
