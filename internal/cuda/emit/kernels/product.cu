// C is a sum of bfloat16 products, and a loop follows each tile of it. It comes after hopper.cu. Given: the sizes that product.go
// writes, and the stages of the loop, which work on one thread's part of a row.
//
// Two blocks form a cluster. Each makes tiles of 128 rows by two halves of 128 columns, and fetches one half of B for both.
// A block has three kinds of warps. One fetches. Eight multiply, and send their tiles to memory. Three read those back from the cache
// and run the loop, whose traffic so hides behind the next tile's arithmetic.

constexpr int PART_BYTES = 128 * 128, STAGE_BYTES = 3 * PART_BYTES, BOX_BYTES = 16 * 128;
constexpr int STAGES = 4, BOXES = 2, MULTIPLIERS = 8, FINISHERS = 3;

struct Problem {
  void* of[ADDRESSES];
  u64 rows;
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

// Tiles go down a band of rows and then to the right, so that those in work at once share their operands in the cache.
struct Tiles {
  unsigned number = blockIdx.x / 2, tall, band;
  __device__ Tiles(unsigned rows) : tall((rows + 255) / 256) {
    unsigned bands = (tall + BAND - 1) / BAND;
    band = (tall + bands - 1) / bands;
  }
  __device__ bool remain() const { return number < tall * WIDE; }
  __device__ void advance() { number += gridDim.x / 2; }

  // The first column and row.
  __device__ int2 corner() const {
    unsigned top = number / (band * WIDE) * band, within = number - top * WIDE, height = lesser(band, tall - top);
    return {int(within / height * TILE_COLS), int((top + within % height) * 256 + blockIdx.x % 2 * 128)};
  }
};

INLINE bool has_term(int term, int left) {
  auto overlaps = [&](int from) { return from < term_end(term) && from + 128 > term_first(term); };
  return overlaps(left) || overlaps(left + SECOND_HALF);
}

INLINE void fetch_tiles(const Problem& p, const Room& room) {
  Ring<STAGES> ring;
  int half = blockIdx.x % 2;
  for (Tiles tiles(p.rows); tiles.remain(); tiles.advance()) {
    int2 at = tiles.corner();
    UNROLL(term, TERMS) if (term == 0 || has_term(term, at.x)) {
      int column = at.x + half * SECOND_HALF - term_first(term);
      _Pragma("unroll 1") for (int k = 0; k < term_depth(term); k += 64, ring.advance()) {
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

  bool is_first = true;
  for (Tiles tiles(p.rows); tiles.remain(); tiles.advance(), is_first = false) {
    multiply_stage(64, false);
    multiply_stages(1);
    if (!is_first) send_held();
    multiply_stages(4);
    if (!is_first) hand_over();
    at = tiles.corner();
    multiply_stages((term_depth(0) + 63) / 64 - 6);
    UNROLL(term, TERMS) if (term > 0 && has_term(term, at.x)) UNROLL(i, (term_depth(term) + 63) / 64) multiply_stage(term_depth(term) - 64 * i, true);
    await_products<0>();
    pin(sums);
    release_last();
    UNROLL(i, 4) {
      unsigned (&pairs)[16] = held[i < 4 - HELD ? 0 : i - (3 - HELD)];
      UNROLL(j, 16) pairs[j] = pack(sums[32 * i + 2 * j], sums[32 * i + 2 * j + 1]);
      if (i < 4 - HELD) send(i, pairs);
    }
  }
  send_held();
  hand_over();
}

INLINE void finish_tiles(const Problem& p, const Room& room, unsigned thread) {
  constexpr int STEP = 32 * FINISHERS / LANES, AHEAD = 4;
  unsigned parity = 0;
  for (Tiles tiles(p.rows); tiles.remain(); tiles.advance(), parity ^= 1) {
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
    take_registers<184>();
    multiply_tiles(p, room, warp);
  } else {
    give_registers<136>();
    if (warp < MULTIPLIERS + FINISHERS) {
      if (FINISHES) finish_tiles(p, room, threadIdx.x - 32 * MULTIPLIERS);
    } else if (threadIdx.x % 32 == 0) {
      fetch_tiles(p, room);
    }
  }
}
