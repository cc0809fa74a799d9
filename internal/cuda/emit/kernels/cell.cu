// A small bfloat16 product whose result goes straight to a loop. It comes after hopper.cu. Given: the sizes that cell.go writes.
//
// A tile has ROWS rows, and the same PART_COLS columns of each of the PARTS parts that the loop reads side by side. The SPLIT blocks of a
// cluster share out its depth, and then its rows: each sends the others their rows of its sums. One warp fetches, one or two teams
// of four multiply, and eight run the loop. Blocks wait only for those of their cluster, which always run at once.
// A team multiplies 64 rows even if the tile has 32: the others are whatever lies there, and their sums are dropped.

constexpr int COLS = PARTS * PART_COLS, A_BYTES = ROWS * 128, STAGE_BYTES = A_BYTES + COLS * 128;
constexpr int FINISHERS = 256, MULTIPLIERS = (ROWS + 63) / 64 * 4, OWN_ROWS = (ROWS + SPLIT - 1) / SPLIT, LANES = PART_COLS / WIDTH, PITCH = COLS + 8;

struct Problem {
  void* of[ADDRESSES];
  u64 rows;
  Map a, b;
};

INLINE void let_next_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
INLINE void ask_for_map(const Map& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

INLINE void store_pair_in(unsigned block, unsigned to, float x, float y) {
  if constexpr (SPLIT == 1) asm volatile("st.shared.v2.f32 [%0], {%1,%2};" ::"r"(to), "f"(x), "f"(y) : "memory");
  else asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; st.shared::cluster.v2.f32 [there], {%2,%3}; }"
                    ::"r"(to), "r"(block), "f"(x), "f"(y) : "memory");
}

INLINE void meet() {
  __syncwarp();
  if constexpr (SPLIT > 1) sync_cluster();
  else barrier(1, FINISHERS + 32);
}

struct Block {
  unsigned first = (shared_address(dynamic_shared) + 1023) & ~1023;
  unsigned slice = blockIdx.x % SPLIT, tile = blockIdx.x / SPLIT;
  int top = tile / WIDE * ROWS, left = tile % WIDE * PART_COLS;

  __device__ unsigned stage(int i) const { return first + i * STAGE_BYTES; }
  __device__ unsigned sum(int slice, int row, int col) const { return stage(STAGES) + ((slice * OWN_ROWS + row) * PITCH + col) * 4; }
  __device__ unsigned full(int i) const { return sum(SPLIT, 0, 0) + 8 * i; }
  __device__ unsigned empty(int i) const { return full(STAGES + i); }

  // The points at which a thread runs the loop, if it has any.
  __device__ unsigned own_rows() const { return lesser(OWN_ROWS, ROWS - (int)slice * OWN_ROWS); }
  __device__ unsigned row() const { return top + slice * OWN_ROWS + threadIdx.x / LANES; }
  __device__ int col() const { return left + threadIdx.x % LANES * WIDTH; }
  __device__ bool has_points(unsigned rows) const { return threadIdx.x / LANES < own_rows() && row() < rows && col() < LOOP_COLS; }

  __device__ void fetch(const Problem& p, int step, int at) const {
    int k = (slice * STEPS + step) * 64;
    expect(full(at), STAGE_BYTES);
    fetch_box(stage(at) + A_BYTES, p.b, {B_BY_ROWS ? left : k, B_BY_ROWS ? k : left}, full(at));
    fetch_box(stage(at), p.a, {k, top}, full(at));
  }

  // Reports whether the thread is one of those that go on. The warp that fetches does all its work here.
  __device__ bool begin(const Problem& p) const {
    bool fetches = threadIdx.x == FINISHERS;
    if (fetches) {
      ask_for_map(p.b), ask_for_map(p.a);
      UNROLL(i, STAGES) start_gate(full(i), 1), start_gate(empty(i), MULTIPLIERS);
      fence_shared();
    }
    meet();
    take_turn();
    let_next_start();
    if (uniform(threadIdx.x) < FINISHERS) return true;
    if (fetches) {
      UNROLL(i, STAGES) fetch(p, i, i);
      Ring<STAGES> ring;
      _Pragma("unroll 1") for (int step = STAGES; step < STEPS; step++, ring.advance()) {
        await(empty(ring.at), ring.parity);
        fetch(p, step, ring.at);
      }
    }
    meet();
    return false;
  }

  // Gives a thread the product at its points, rounded as a store would.
  __device__ __forceinline__ void make_product(float (&c)[PARTS][WIDTH]) const {
    int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    if (warp < MULTIPLIERS) {
      float sums[COLS / 2];
      Ring<STAGES> ring;
      _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, ring.advance()) {
        u64 a = describe(stage(ring.at) + warp / 4 * 64 * 128, 16), b = describe(stage(ring.at) + A_BYTES, B_BY_ROWS ? 64 * 128 : 16);
        await(full(ring.at), ring.parity);
        begin_products();
        UNROLL(k, 4) multiply<COLS, B_BY_ROWS>(sums, a + 2 * k, b + (B_BY_ROWS ? 128 : 2) * k, step > 0 || k > 0);
        end_products();
        await_products<1>();
        if (step > 0 && step + STAGES <= STEPS && lane == 0) arrive(empty((ring.at + STAGES - 1) % STAGES));
      }
      await_products<0>();
      pin(sums);
      if (16 * warp < ROWS) UNROLL(half, 2) {
        int row = 16 * warp + 8 * half + lane / 4;
        UNROLL(j, COLS / 8)
          store_pair_in(row / OWN_ROWS, sum(slice, row % OWN_ROWS, 8 * j + lane % 4 * 2), sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]);
      }
    }
    meet();
    UNROLL(part, PARTS) UNROLL(j, WIDTH / 2) {
      float x = 0, y = 0;
      UNROLL(s, SPLIT) {
        float2 term = load_pair(sum(s, threadIdx.x / LANES % OWN_ROWS, part * PART_COLS + threadIdx.x % LANES * WIDTH + 2 * j));
        x += term.x, y += term.y;
      }
      c[part][2 * j] = round_bf16(x), c[part][2 * j + 1] = round_bf16(y);
    }
  }
};
