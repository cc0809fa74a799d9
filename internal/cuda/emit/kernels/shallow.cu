// A shallow bfloat16 product of many rows, whose result goes straight to a loop. It comes after hopper.cu. Given: the sizes that shallow.go writes.
//
// A block keeps COLS columns of B in shared memory, and walks down the rows with the other blocks of those columns. One warp fetches tiles
// of 64 rows of A. Three teams of four warps take the tiles in turn, so that two run the loop while one multiplies.
// B's columns lie in such an order that a thread's sums are runs of eight neighbours, which the loop takes from its registers.

constexpr int TEAMS = 3, WORKERS = 128 * TEAMS, STEPS = (DEPTH + 63) / 64, CHUNKS = COLS / 32, PANEL_BYTES = COLS * 128, STAGE_BYTES = 64 * 128;

struct Problem {
  void* of[ADDRESSES];
  u64 rows;
  Map a;
};

// A thread's part of a tile: for each of two rows, every fourth run of eight columns.
typedef unsigned Rounded[2][CHUNKS][4];

struct Block {
  char* room = dynamic_shared + -shared_address(dynamic_shared) % 1024;
  unsigned first = shared_address(room), walker = blockIdx.x / WIDE, walkers = gridDim.x / WIDE;
  int left = blockIdx.x % WIDE * COLS, warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;

  __device__ unsigned stage(int i) const { return first + STEPS * PANEL_BYTES + i * STAGE_BYTES; }
  __device__ unsigned full(int i) const { return stage(STAGES) + 8 * i; }
  __device__ unsigned empty(int i) const { return full(STAGES + i); }
  __device__ unsigned turn(int team) const { return full(2 * STAGES + team); }

  __device__ unsigned top(unsigned tile) const { return (walker + tile * walkers) * 64; }
  __device__ unsigned row(unsigned tile, int half) const { return top(tile) + warp % 4 * 16 + lane / 4 + 8 * half; }

  __device__ bf16* weight(int k, int col) const {
    int place = col & ~31 | col % 8 / 2 * 8 | col % 32 / 8 * 2 | col % 2;
    return (bf16*)(room + k / 64 * PANEL_BYTES) + place * 64 + (k % 64 ^ place % 8 * 8);
  }

  // Each thread takes runs of eight along B's dense dimension. Past B's end lie zeros.
  __device__ __forceinline__ void keep_weights(const bf16* b) const {
    constexpr int DEEP = (DEPTH + 15) / 16 * 16, RUNS = DEEP * COLS / 8, AT_ONCE = 8;
    auto corner = [](int i) { return B_BY_ROWS ? int2{i % DEEP, i / DEEP * 8} : int2{i % (DEEP / 8) * 8, i / (DEEP / 8)}; };
    _Pragma("unroll 1") for (int start = threadIdx.x; start < RUNS; start += AT_ONCE * WORKERS) {
      uint4 runs[AT_ONCE] = {};
      UNROLL(n, AT_ONCE) {
        int i = start + n * WORKERS, k = corner(i).x, col = left + corner(i).y;
        if (i >= RUNS || k >= DEPTH || col >= N) continue;
        const bf16* from = b + (B_BY_ROWS ? (i64)k * B_PITCH + col : (i64)col * B_PITCH + k);
        if (B_PITCH % 8 == 0 && (B_BY_ROWS || DEPTH % 8 == 0)) runs[n] = *(const uint4*)from;
        else UNROLL(j, 8) if (B_BY_ROWS || k + j < DEPTH) (&runs[n].x)[j / 2] |= (unsigned)from[j] << j % 2 * 16;
      }
      UNROLL(n, AT_ONCE) {
        int i = start + n * WORKERS;
        if (i >= RUNS) continue;
        if (B_BY_ROWS) UNROLL(j, 8) *weight(corner(i).x, corner(i).y + j) = (&runs[n].x)[j / 2] >> j % 2 * 16;
        else *(uint4*)weight(corner(i).x, corner(i).y) = runs[n];
      }
    }
    fence_shared();
    barrier(1, WORKERS);
  }

  __device__ __forceinline__ void fetch(const Problem& p) const {
    Ring<STAGES> ring;
    _Pragma("unroll 1") for (unsigned tile = 0; top(tile) < p.rows; tile++)
      _Pragma("unroll 1") for (int k = 0; k < DEPTH; k += 64, ring.advance()) {
        await(empty(ring.at), ring.parity ^ 1);
        expect(full(ring.at), STAGE_BYTES);
        fetch_box(stage(ring.at), p.a, {k, (int)top(tile)}, full(ring.at));
      }
  }

  // Reports whether the thread is one of those that go on. The warp that fetches does all its work here.
  __device__ __forceinline__ bool begin(const Problem& p) const {
    if (walker >= walkers) return false;
    if (threadIdx.x == 0) {
      UNROLL(i, STAGES) start_gate(full(i), 1), start_gate(empty(i), 4);
      UNROLL(i, TEAMS) start_gate(turn(i), 4);
      fence_shared();
    }
    __syncthreads();
    take_turn();
    if (warp >= 4 * TEAMS) {
      give_registers<32>();
      if (threadIdx.x == WORKERS) fetch(p);
      return false;
    }
    take_registers<160>();
    keep_weights((const bf16*)p.of[1]);
    return true;
  }

  // A gate tells only its last two openings apart, so a team looks at none before the team ahead has passed all of its own.
  __device__ __forceinline__ void multiply_tile(Rounded& c, unsigned tile) const {
    int team = warp / 4;
    Ring<STAGES> ring{tile * STEPS % STAGES, tile * STEPS / STAGES % 2};
    auto release_last = [&] { if (lane == 0) arrive(empty((ring.at + STAGES - 1) % STAGES)); };
    float sums[COLS / 2];
    await(turn(team), tile / TEAMS % 2 ^ (team == 0));
    UNROLL(step, STEPS) {
      u64 a = describe(stage(ring.at), 16), b = describe(first + step * PANEL_BYTES, 16);
      await(full(ring.at), ring.parity);
      if (step == STEPS - 1 && lane == 0) arrive(turn((team + 1) % TEAMS));
      __syncwarp();
      begin_products();
      UNROLL(k, 4) if (64 * step + 16 * k < DEPTH) multiply<COLS, 0>(sums, a + 2 * k, b + 2 * k, step > 0 || k > 0);
      end_products();
      if (step > 0) await_products<1>(), release_last();
      ring.advance();
    }
    await_products<0>();
    pin(sums);
    release_last();
    UNROLL(half, 2) UNROLL(n, CHUNKS) UNROLL(j, 4) c[half][n][j] = pack(sums[16 * n + 4 * j + 2 * half], sums[16 * n + 4 * j + 2 * half + 1]);
  }

  // Writes the block's sums of its columns as those of one group. The groups that no block stands for get zeros.
  __device__ __forceinline__ void fold(float* groups, unsigned count, const float (&sums)[CHUNKS][8]) const {
    float* parts = (float*)(room + STEPS * PANEL_BYTES);
    barrier(1, WORKERS);
    UNROLL(n, CHUNKS) UNROLL(j, 8) {
      float x = sums[n][j];
      UNROLL(d, 3) x += __shfl_xor_sync(~0u, x, 4 << d);
      if (lane < 4) parts[warp * COLS + 32 * n + 8 * lane + j] = x;
    }
    barrier(1, WORKERS);
    if (threadIdx.x >= COLS || left + threadIdx.x >= N) return;
    float x = 0;
    UNROLL(w, 4 * TEAMS) x += parts[w * COLS + threadIdx.x];
    for (unsigned group = walker; group < count; group += walkers, x = 0) groups[(i64)group * N + left + threadIdx.x] = x;
  }
};
