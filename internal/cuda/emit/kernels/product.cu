// C is a sum of bfloat16 products, and a loop follows each tile of it. It comes after hopper.cu. Given: the sizes that product.go
// writes, and the stages of the loop, which work on one thread's part of a row.
//
// Two blocks form a cluster. Each makes tiles of 128 rows by two halves of 128 columns, and fetches one half of B for both.
// A block has three kinds of warps. One fetches. Eight multiply, and send their tiles to memory. Three read those back from the cache
// and run the loop, whose traffic so hides behind the next tile's arithmetic.
//
// The last wave of tiles leaves some clusters spare. If SHARES, those take pieces from the end of each such tile's depth, and pass
// their sums to its owner through scratch memory. All tiles are cut at the same depths, so they still share their operands in the cache.

constexpr int PART_BYTES = 128 * 128, STAGE_BYTES = 3 * PART_BYTES, BOX_BYTES = 16 * 128;
constexpr int STAGES = 4, BOXES = 2, MULTIPLIERS = 8, FINISHERS = 3;

struct Problem {
  void* of[ADDRESSES];
  u64 rows;
  float4* scratch;
  Map a_and_b[2 * TERMS], c;
};

struct Room {
  unsigned first = (shared_address(dynamic_shared) + 1023) & ~1023;
  __device__ unsigned stage(int i) const { return first + i * STAGE_BYTES; }
  __device__ unsigned box(int i) const { return stage(STAGES) + i * BOX_BYTES; }
  __device__ unsigned full(int i) const { return box(MULTIPLIERS * BOXES) + 8 * i; }
  __device__ unsigned empty(int i) const { return full(STAGES + i); }
  __device__ unsigned sent() const { return empty(STAGES); }
  __device__ unsigned taken() const { return empty(STAGES + 1); }
};

// A step is 64 of the depth. Passing a piece on takes about as long as PASSING steps.
constexpr int STEPS = (term_depth(0) + 63) / 64, FEWEST_STEPS = 6, PASSING = 6, MOST_CLUSTERS = 128;

// A cluster's work. Tiles go down a band of rows and then to the right, so that those in work at once share their operands in the cache.
struct Tiles {
  unsigned number = blockIdx.x / 2, tall, band;
  unsigned whole, last, spare;      // the tiles of full waves, those after them, and the clusters that those leave
  unsigned pieces = 0, length = 0;  // what spare clusters take of each, and in how many steps

  __device__ __forceinline__ Tiles(unsigned rows) : tall((rows + 255) / 256) {
    unsigned bands = (tall + BAND - 1) / BAND, clusters = gridDim.x / 2;
    band = (tall + bands - 1) / bands;
    last = SHARES ? tall * WIDE % clusters : 0, whole = tall * WIDE - last, spare = clusters - last;
    if (last == 0 || clusters > MOST_CLUSTERS) return;
    int each = lesser<int>(greater(spare / last, 1u), MOST_PIECES), rounds = (last * each + spare - 1) / spare;
    int steps = (STEPS - PASSING * rounds) / (rounds + each);
    if (steps >= FEWEST_STEPS) pieces = each, length = steps;
  }

  // Spare clusters come first and wait for nothing, so an owner never waits for a block that has yet to start.
  __device__ bool is_last() const { return SHARES && number >= whole; }
  __device__ bool is_piece() const { return is_last() && blockIdx.x / 2 < spare; }
  __device__ bool remain() const { return number < whole + (is_piece() ? last * pieces : SHARES ? blockIdx.x / 2 + 1 : 0); }
  __device__ void advance() { number += is_last() ? spare : gridDim.x / 2; }

  // The number of this piece, or of an owner's first. Its others follow, each last further on.
  __device__ unsigned piece() const { return number - whole - (is_piece() ? 0 : spare); }
  __device__ int first_step() const { return is_piece() ? STEPS - (piece() / last + 1) * length : 0; }
  __device__ int steps() const { return is_piece() ? length : is_last() ? STEPS - pieces * length : STEPS; }

  // The first column and row.
  __device__ int2 corner() const {
    unsigned tile = is_last() ? whole + piece() % last : number;
    unsigned top = tile / (band * WIDE) * band, within = tile - top * WIDE, height = lesser(band, tall - top);
    return {int(within / height * TILE_COLS), int((top + within % height) * 256 + blockIdx.x % 2 * 128)};
  }
};

// For each piece, a warp sets a flag when its sums are in scratch memory. The owner's warp clears it.
__device__ unsigned passed[MOST_CLUSTERS * 2 * MULTIPLIERS];

INLINE unsigned slot_of(unsigned piece, int warp) { return (2 * piece + blockIdx.x % 2) * MULTIPLIERS + warp; }

INLINE void pass_on(const float (&sums)[128], float4* scratch, unsigned slot) {
  float4* to = scratch + slot * 1024 + threadIdx.x % 32;
  UNROLL(i, 32) to[32 * i] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  __syncwarp();
  if (threadIdx.x % 32 == 0) asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(passed + slot) : "memory");
}

INLINE void take_over(float (&sums)[128], const float4* scratch, unsigned slot) {
  for (unsigned is_there = 0; !is_there;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(is_there) : "l"(passed + slot) : "memory");
  __syncwarp();
  if (threadIdx.x % 32 == 0) passed[slot] = 0;
  const float4* from = scratch + slot * 1024 + threadIdx.x % 32;
  UNROLL(round, 4) {
    uint4 some[8];
    UNROLL(i, 8) some[i] = load_fresh(from + 32 * (8 * round + i));
    UNROLL(i, 32) sums[32 * round + i] += __uint_as_float(i % 4 == 0 ? some[i / 4].x : i % 4 == 1 ? some[i / 4].y : i % 4 == 2 ? some[i / 4].z : some[i / 4].w);
  }
}

INLINE bool has_term(int term, int left) {
  auto overlaps = [&](int from) { return from < term_end(term) && from + 128 > term_first(term); };
  return overlaps(left) || overlaps(left + SECOND_HALF);
}

INLINE void fetch_tiles(const Problem& p, const Room& room) {
  Ring<STAGES> ring;
  int half = blockIdx.x % 2;
  for (Tiles tiles(p.rows); tiles.remain(); tiles.advance()) {
    int2 at = tiles.corner();
    UNROLL(term, TERMS) if (term == 0 || !tiles.is_piece() && has_term(term, at.x)) {
      int column = at.x + half * SECOND_HALF - term_first(term);
      int first = term ? 0 : 64 * tiles.first_step(), end = term ? term_depth(term) : first + 64 * tiles.steps();
      _Pragma("unroll 1") for (int k = first; k < end; k += 64, ring.advance()) {
        unsigned a = room.stage(ring.at), b = a + (1 + half) * PART_BYTES, full = room.full(ring.at);
        await(room.empty(ring.at), ring.parity ^ 1);
        expect(full, STAGE_BYTES);
        fetch_box(a, p.a_and_b[2 * term], {k, at.y}, full);
        if (B_BY_ROWS) UNROLL(i, 2) fetch_box<3, 2>(b + i * PART_BYTES / 2, p.a_and_b[2 * term + 1], {column + 64 * i, k}, full);
        else fetch_box<3, 2>(b, p.a_and_b[2 * term + 1], {k, column}, full);
      }
    }
  }
  // The block must outlast the other's arrivals at its gates.
  for (int i = 0; i < STAGES; i++, ring.advance()) await(room.empty(ring.at), ring.parity ^ 1);
}

INLINE void multiply_tiles(const Problem& p, const Room& room, int warp) {
  int lane = threadIdx.x % 32;
  Ring<STAGES> ring;
  float sums[128];
  auto release_last = [&] { if (lane < 2) arrive_in(lane, room.empty((ring.at + STAGES - 1) % STAGES)); };
  auto multiply_stage = [&](int depth, bool adds) {
    u64 a = describe(room.stage(ring.at) + warp / 4 * PART_BYTES / 2, 16), b = describe(room.stage(ring.at) + PART_BYTES, B_BY_ROWS ? PART_BYTES / 2 : 16);
    await(room.full(ring.at), ring.parity);
    begin_products();
    UNROLL(k, 4) if (16 * k < depth) multiply<256, B_BY_ROWS>(sums, a + 2 * k, b + (B_BY_ROWS ? 128 : 2) * k, adds || k > 0);
    end_products();
    if (adds) await_products<1>(), release_last();
    ring.advance();
  };
  auto multiply_stages = [&](int count) { _Pragma("unroll 1") for (int i = 0; i < count; i++) multiply_stage(64, true); };

  // A warp sends its 16 rows in four parts. Those that find no box wait in registers until the next tile is under way.
  constexpr int HELD = 4 - BOXES;
  unsigned held[HELD + 1][16], parity = 0;
  int2 at;
  auto send = [&](int i, const unsigned (&pairs)[16]) {
    send_rows<BOXES>(p.c, at.x + i / 2 * SECOND_HALF + i % 2 * 64, at.y + 16 * warp, room.box(warp * BOXES + i % BOXES), pairs);
  };
  auto send_held = [&] { UNROLL(i, HELD) send(4 - HELD + i, held[i + 1]); };
  auto hand_over = [&] {
    if (lane == 0) {
      await_deliveries();
      if (FINISHES) await(room.taken(), parity ^ 1), arrive(room.sent());
    }
    __syncwarp();
    parity ^= 1;
  };

  bool is_holding = false;
  for (Tiles tiles(p.rows); tiles.remain(); tiles.advance()) {
    multiply_stage(64, false);
    multiply_stages(1);
    if (is_holding) send_held();
    multiply_stages(FEWEST_STEPS - 2);
    if (is_holding) hand_over();
    at = tiles.corner(), is_holding = !tiles.is_piece();
    multiply_stages(tiles.steps() - FEWEST_STEPS);
    UNROLL(term, TERMS) if (term > 0 && is_holding && has_term(term, at.x))
      UNROLL(i, (term_depth(term) + 63) / 64) multiply_stage(term_depth(term) - 64 * i, true);
    await_products<0>();
    pin(sums);
    release_last();
    if (tiles.is_piece()) {
      pass_on(sums, p.scratch, slot_of(tiles.piece(), warp));
    } else if (tiles.is_last()) {
      _Pragma("unroll 1") for (int i = 0; i < tiles.pieces; i++) take_over(sums, p.scratch, slot_of(tiles.piece() + i * tiles.last, warp));
    }
    UNROLL(i, 4) {
      unsigned (&pairs)[16] = held[i < 4 - HELD ? 0 : i - (3 - HELD)];
      UNROLL(j, 16) pairs[j] = pack(sums[32 * i + 2 * j], sums[32 * i + 2 * j + 1]);
      if (i < 4 - HELD && is_holding) send(i, pairs);
    }
  }
  if (is_holding) send_held(), hand_over();
}

INLINE void finish_tiles(const Problem& p, const Room& room, unsigned thread) {
  constexpr int STEP = 32 * FINISHERS / LANES, AHEAD = 4;
  unsigned parity = 0;
  for (Tiles tiles(p.rows); tiles.remain() && !tiles.is_piece(); tiles.advance(), parity ^= 1) {
    int2 at = tiles.corner();
    unsigned row = at.y + thread / LANES, bottom = lesser(at.y + 128u, (unsigned)p.rows), t = at.x / 8 + thread % LANES;
    Fetched next;
    UNROLL(i, AHEAD) if (row + i * STEP < bottom) call_for(p.of, row + i * STEP, t, next);
    await(room.sent(), parity);
    __syncwarp();
    if (thread % 32 == 0) arrive(room.taken());
    if (row < bottom) fetch_row(p.of, row, t, next);
    _Pragma("unroll 1") for (; row < bottom; row += STEP) {
      Fetched now = next;
      if (row + STEP < bottom) fetch_row(p.of, row + STEP, t, next);
      if (row + AHEAD * STEP < bottom) call_for(p.of, row + AHEAD * STEP, t, next);
      finish_row(p.of, row, t, now);
    }
    __syncwarp();
  }
}

INLINE void product(const Problem& p) {
  Room room;
  int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    UNROLL(i, STAGES) start_gate(room.full(i), 1), start_gate(room.empty(i), 2 * MULTIPLIERS);
    start_gate(room.sent(), MULTIPLIERS), start_gate(room.taken(), FINISHERS);
    fence_shared();
  }
  __syncwarp();
  sync_cluster();
  take_turn();
  if (warp < MULTIPLIERS) {
    take_registers<FINISHES ? 184 : 216>();
    multiply_tiles(p, room, warp);
  } else {
    give_registers<FINISHES ? 136 : 72>();
    if (warp < MULTIPLIERS + FINISHERS) {
      if (FINISHES) finish_tiles(p, room, threadIdx.x - 32 * MULTIPLIERS);
    } else if (threadIdx.x % 32 == 0) {
      fetch_tiles(p, room);
    }
  }
}
