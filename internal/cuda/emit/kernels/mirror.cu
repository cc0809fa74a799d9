// A block takes one tile to the right of its band's square, and writes it turned below the diagonal.

constexpr int WIDTH = 16 / sizeof(T), IN_ROW = TILE / WIDTH, ROUNDS = TILE * IN_ROW / 256;

union Run {
  uint4 whole;  // as which it moves in one instruction
  T at[WIDTH];
};

INLINE void mirror(T* matrices) {
  __shared__ T tile[TILE][TILE + 4 / sizeof(T)];
  T* matrix = matrices + blockIdx.x / TILES * NEXT;
  int number = blockIdx.x % TILES, end = BAND, across;
  for (;; end += BAND) {
    across = (SIZE - end + TILE - 1) / TILE;
    if (number < across * (BAND / TILE)) break;
    number -= across * (BAND / TILE);
  }
  const int top = end - BAND + number / across * TILE, left = end + number % across * TILE;
  const int first = threadIdx.x / IN_ROW, col = threadIdx.x % IN_ROW * WIDTH;
  Run runs[ROUNDS] = {};
  UNROLL(round, ROUNDS) {
    const int row = first + round * (TILE / ROUNDS);
    if (left + col < SIZE) runs[round].whole = *(const uint4*)(matrix + (top + row) * PITCH + left + col);
  }
  UNROLL(round, ROUNDS) UNROLL(i, WIDTH) tile[first + round * (TILE / ROUNDS)][col + i] = runs[round].at[i];
  __syncthreads();
  UNROLL(round, ROUNDS) {
    const int row = first + round * (TILE / ROUNDS);
    Run run;
    UNROLL(i, WIDTH) run.at[i] = tile[col + i][row];
    if (left + row < SIZE) store_passing((uint4*)(matrix + (left + row) * PITCH + top + col), run.whole);
  }
}
