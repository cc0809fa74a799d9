// Convolutions by 3x3 filters with no stride, for sm_90, over hopper.cu. The copy engine fetches a tile of pixels with its border once, as
// rows of 64 channels. Each tap is then a product on those same rows, from a later one on. That is sound since the swizzle follows from addresses alone.
// Given: a tile's ROWS and COLS; the tiles DOWN and ACROSS an image; the padding at the TOP and LEFT; STAGES of STAGE bytes; and WARPS that multiply.

constexpr int TAPS = 9, PITCH = COLS + 2, PIXEL = 128, HALO = (ROWS + 2) * PITCH * PIXEL;

struct Problem {
  const bf16 *first, *second;
  void* result;
  i64 batch;
  Map halos, tiles;
};

struct Signals {
  u64 full[STAGES], empty[STAGES], turns[2];
};

INLINE unsigned gate(const u64& signal) { return shared_address(&signal); }

INLINE void arrive_once(const u64& signal) {
  if (threadIdx.x % 32 == 0) arrive(gate(signal));
}

struct Tile {
  int image, top, left;
  __device__ Tile(int number) : image(number / (DOWN * ACROSS)), top(number / ACROSS % DOWN * ROWS), left(number % ACROSS * COLS) {}
  __device__ int4 corner(int channel) const { return {channel, left, top, image}; }
  __device__ int4 halo(int channel) const { return {channel, left - LEFT, top - TOP, image}; }
};

// Opens the gates, of which so many warps empty a stage, and returns the start of shared memory.
INLINE unsigned begin(Signals& signals, int readers) {
  if (threadIdx.x == 0) {
    UNROLL(i, STAGES) start_gate(gate(signals.full[i]), 1), start_gate(gate(signals.empty[i]), readers);
    UNROLL(i, 2) start_gate(gate(signals.turns[i]), 4);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  take_turn();
  return uniform((shared_address(dynamic_shared) + 1023) / 1024 * 1024);
}
