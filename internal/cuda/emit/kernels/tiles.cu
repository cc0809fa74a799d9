// Attention's tiles in shared memory, after fragments.cu. Given: T; SIZE, and D, which pads it; WARPS, each of which owns 16 rows,
// for each of ROLES; STEP, the rows of a streamed tile; PARTS, the blocks that share the columns of a result; WIDE, whether
// rows start at multiples of 16 bytes; and PANELS, whether the products are Hopper's.
//
// One of tiles_*.cu follows, with the products. All threads start each of them, and finish it before they touch its result:
//
//   start_scores(s, own, other)                 s = the warp's rows of own, times other transposed
//   start_weighted(x, weights, other, part)     x += weights times one part of other's columns

// No product works on the padding that fills the last panel.
constexpr int OWN = 16 * WARPS, THREADS = 32 * WARPS * ROLES, USED = PARTS > 1 ? D : (SIZE + 15) / 16 * 16, KEPT = USED / PARTS;
typedef float Scores[STEP / 8][4];
typedef float Rows[KEPT / 8][4];

template <int ROWS> struct Held : Tile<D, T, PANELS ? ROWS : 0> {
  __device__ __forceinline__ T* end() const { return this->start + ROWS * this->PITCH; }
};
typedef Held<OWN> Own;
typedef Held<STEP> Streamed;

// Two streamed tiles. Shared memory has two stages, one in use and one on its way.
struct Stage {
  Streamed first, second;
  __device__ __forceinline__ Stage(T* stages, int n) : first{{stages + n * 2 * STEP * Streamed::PITCH}}, second{{first.end()}} {}
};

INLINE Own first_tile() { return {{(T*)(PANELS ? room_for_panels() : dynamic_shared)}}; }
INLINE int band() { return threadIdx.x / 32 % WARPS; }
INLINE int own_row(int half) { return 16 * band() + lane() / 4 + 8 * half; }

// Starts to fetch the rows from top on. Those from end on become zeros.
template <int ROWS> INLINE void fetch(Held<ROWS> to, const T* from, i64 stride, int top, int end) {
  to.template fetch<ROWS, THREADS, WIDE>(from + top * stride, stride, end - top, SIZE);
}

// Waits until all that the block has fetched is there, and all its threads are done with what came before.
INLINE void finish_fetches() {
  finish_copies();
  if constexpr (PANELS) fence_shared();
  __syncthreads();
}

// Writes the warp's rows from top on, up to end, with a factor for each of the lane's two. It overwrites them in a tile.
INLINE void write_rows(T* to, i64 stride, int top, int end, Rows& x, const float (&factors)[2], Own spare, int part) {
  UNROLL(n, KEPT / 8) UNROLL(half, 2) {
    float pair[2] = {x[n][2 * half] * factors[half], x[n][2 * half + 1] * factors[half]};
    store(spare.at(own_row(half), column(n, 0)), pair);
  }
  __syncwarp();
  constexpr int UNIT = WIDE ? Own::PER_COPY : 1, UNITS = KEPT / UNIT;
  _Pragma("unroll 4") for (unsigned i = lane(); i < 16 * UNITS; i += 32) {
    int r = 16 * band() + i / UNITS, c = i % UNITS * UNIT;
    if (top + r >= end || part * KEPT + c >= SIZE) continue;
    T* place = to + (top + r) * stride + part * KEPT + c;
    if (WIDE) *(uint4*)place = *(const uint4*)spare.at(r, c);
    else *place = *spare.at(r, c);
  }
}
