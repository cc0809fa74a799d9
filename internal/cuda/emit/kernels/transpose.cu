// Transposes dense matrices of FP8 with COLS columns, a multiple of 16, into rows that lie PITCH apart. If SCALED, each row of the source
// is first multiplied by its term over the greatest, and rounded again.
//
// A block takes a square of 128 by 128 elements. Each of its 256 threads reads 16 columns of four rows, and writes 16 rows of four columns.

constexpr int SQUARES_ACROSS = (COLS + 127) / 128;

// The pointers are at the square's first row. Those past so many rows become zeros.
INLINE void transpose_square(const Code* source, Code* result, const float* terms, const float* greatest, int rows) {
  __shared__ __align__(16) unsigned tile[128][32];  // by column, in runs of four words whose places differ from bank to bank
  const int left = blockIdx.x % SQUARES_ACROSS * 128, run = threadIdx.x % 8, quad = threadIdx.x / 8;
  unsigned w[4][4];
  float ratios[4];
  UNROLL(r, 4) {
    const int row = 4 * quad + r;
    uint4 x{0, 0, 0, 0};
    if (row < rows && left + 16 * run < COLS) x = *(const uint4*)(source + row * COLS + left + 16 * run);
    w[r][0] = x.x, w[r][1] = x.y, w[r][2] = x.z, w[r][3] = x.w;
    ratios[r] = SCALED && row < rows ? terms[row] : 0;
  }
  if constexpr (SCALED) {
    const float most = *greatest;
    UNROLL(r, 4) {
      const float ratio = ratios[r] / most;
      float x[16];
      UNROLL(j, 16) x[j] = element(source, w[r], j) * ratio;
      UNROLL(i, 4) w[r][i] = word(result, x, i);
    }
  }
  UNROLL(i, 4) UNROLL(half, 2) {
    const unsigned pairs = half ? 0x7362 : 0x5140;
    const unsigned upper = __byte_perm(w[0][i], w[1][i], pairs), lower = __byte_perm(w[2][i], w[3][i], pairs);
    const int col = 16 * run + 4 * i + 2 * half;
    tile[col][quad ^ 4 * run] = __byte_perm(upper, lower, 0x5410);
    tile[col + 1][quad ^ 4 * run] = __byte_perm(upper, lower, 0x7632);
  }
  __syncthreads();
  UNROLL(i, 4) {
    const int col = 32 * i + quad;
    if (left + col < COLS) *(uint4*)(result + (left + col) * PITCH + 16 * run) = *(const uint4*)&tile[col][4 * (run ^ col / 16)];
  }
}

// Transposes a whole matrix.
INLINE void transpose(const Code* source, Code* result, const float* terms, const float* greatest, i64 rows) {
  const i64 top = (i64)(blockIdx.x / SQUARES_ACROSS) * 128;
  take_turn();
  transpose_square(source + top * COLS, result + top, terms + top, greatest, lesser(rows - top, 128ll));
}
