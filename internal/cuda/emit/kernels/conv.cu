// Any convolution, as a product of matrices that are gathered tile by tile. It serves where cuDNN does not.
// Given: T, R, OP, GROUPS, a group's channels INPUTS and OUTPUTS, the slides H and W, and PARTS.
// The weight and its gradient are [output, tap, input]. The gradient is written as PARTS terms.

constexpr int TAPS = H.taps * W.taps, TILE = 64, DEPTH = 32, PITCH = DEPTH + 16 / sizeof(T);
constexpr i64 COLS = OP == FORWARD ? OUTPUTS : OP == TRANSPOSED ? INPUTS : (i64)TAPS * INPUTS;

// What a tap of an output pixel reads.
INLINE T input_at(const T* x, i64 pixel, int tap, int channel) {
  constexpr int PIXELS = H.out * W.out;
  int own = pixel % PIXELS;
  int row = own / W.out * H.stride - H.before + tap / W.taps * H.dilation;
  int col = own % W.out * W.stride - W.before + tap % W.taps * W.dilation;
  if ((unsigned)row >= H.in || (unsigned)col >= W.in) return 0;
  return x[((pixel / PIXELS * H.in + row) * W.in + col) * (GROUPS * INPUTS) + channel];
}

// The output that reads an input pixel through a tap.
INLINE T output_at(const T* y, i64 pixel, int tap, int channel) {
  constexpr int PIXELS = H.in * W.in;
  int own = pixel % PIXELS;
  int row = own / W.in + H.before - tap / W.taps * H.dilation, col = own % W.in + W.before - tap % W.taps * W.dilation;
  if (row < 0 || col < 0 || row % H.stride || col % W.stride || row / H.stride >= H.out || col / W.stride >= W.out) return 0;
  return y[((pixel / PIXELS * H.out + row / H.stride) * W.out + col / W.stride) * (GROUPS * OUTPUTS) + channel];
}

INLINE T left_at(const T* first, const T* second, int group, i64 row, i64 k) {
  if (OP == FORWARD) return input_at(first, row, k / INPUTS, group * INPUTS + k % INPUTS);
  if (OP == TRANSPOSED) return output_at(first, row, k / OUTPUTS, group * OUTPUTS + k % OUTPUTS);
  return second[(k * GROUPS + group) * OUTPUTS + row];
}

INLINE T right_at(const T* first, const T* second, int group, i64 col, i64 k) {
  if (OP == FORWARD) return second[(group * OUTPUTS + col) * TAPS * INPUTS + k];
  if (OP == TRANSPOSED) return second[((group * OUTPUTS + k % OUTPUTS) * TAPS + k / OUTPUTS) * INPUTS + col];
  return input_at(first, k, col / INPUTS, group * INPUTS + col % INPUTS);
}

// A warp adds 32 rows by 32 columns, in the layout of the tensor cores.
INLINE void multiply(float (&sums)[2][4][4], const bf16* left, const bf16* right, int lane) {
  UNROLL(k, DEPTH / 16) {
    unsigned a[2][4], b[2][4];
    UNROLL(i, 2) {
      load_matrices(a[i], left + (16 * i + lane % 16) * PITCH + 16 * k + lane / 16 * 8);
      load_matrices(b[i], right + (16 * i + lane % 8 + lane / 16 * 8) * PITCH + 16 * k + lane / 8 % 2 * 8);
    }
    UNROLL(i, 2) UNROLL(j, 4) multiply_16x8x16(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
  }
}

INLINE void multiply(float (&sums)[2][4][4], const float* left, const float* right, int lane) {
  _Pragma("unroll 4") for (int k = 0; k < DEPTH; k++) UNROLL(i, 2) UNROLL(j, 4) UNROLL(e, 4)
    sums[i][j][e] += left[(16 * i + lane / 4 + e / 2 * 8) * PITCH + k] * right[(8 * j + lane % 4 * 2 + e % 2) * PITCH + k];
}

INLINE void convolve(const T* first, const T* second, R* result, i64 batch) {
  __shared__ __align__(16) T left[TILE * PITCH], right[TILE * PITCH];
  constexpr unsigned ACROSS = (COLS + TILE - 1) / TILE;
  const i64 pixels = batch * (OP == TRANSPOSED ? H.in * W.in : H.out * W.out), rows = OP == WEIGHT ? OUTPUTS : pixels;
  const int group = blockIdx.x / ACROSS % GROUPS, part = blockIdx.x / ACROSS / GROUPS % PARTS;
  const i64 top = (i64)(blockIdx.x / ACROSS / GROUPS / PARTS) * TILE, edge = (i64)(blockIdx.x % ACROSS) * TILE;
  const i64 depth = OP == WEIGHT ? pixels : (i64)TAPS * (OP == FORWARD ? INPUTS : OUTPUTS);
  const int lane = threadIdx.x % 32, down = threadIdx.x / 64 * 32, along = threadIdx.x / 32 % 2 * 32;
  float totals[2][4][4] = {};
  for (i64 start = (i64)part * DEPTH; start < depth;) {
    float sums[2][4][4] = {};  // in stretches, so that a long sum keeps its digits
    for (int step = 0; step < 16 && start < depth; step++, start += PARTS * DEPTH) {
      __syncthreads();
      _Pragma("unroll 4") for (int n = threadIdx.x; n < TILE * DEPTH; n += 128) {
        // Neighbouring threads take neighbouring channels.
        int i = OP == WEIGHT ? n % TILE : n / DEPTH, k = OP == WEIGHT ? n / TILE : n % DEPTH;
        left[i * PITCH + k] = top + i < rows && start + k < depth ? left_at(first, second, group, top + i, start + k) : T(0);
        if (OP == TRANSPOSED) i = n % TILE, k = n / TILE;
        right[i * PITCH + k] = edge + i < COLS && start + k < depth ? right_at(first, second, group, edge + i, start + k) : T(0);
      }
      __syncthreads();
      multiply(sums, left + down * PITCH, right + along * PITCH, lane);
    }
    UNROLL(i, 2) UNROLL(j, 4) UNROLL(e, 4) totals[i][j][e] += sums[i][j][e];
  }
  UNROLL(i, 2) UNROLL(j, 4) UNROLL(e, 4) {
    i64 row = top + down + 16 * i + lane / 4 + e / 2 * 8, col = edge + along + 8 * j + lane % 4 * 2 + e % 2;
    i64 line = OP == WEIGHT ? ((i64)part * GROUPS + group) * OUTPUTS + row : row * GROUPS + group;
    if (row < rows && col < COLS) put(result + line * COLS + col, totals[i][j][e]);
  }
}
