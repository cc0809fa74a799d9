// A grouped product of narrow floats for sm_90. Given: B_DENSE, whether B's depth is dense; STEP, the depth of one of the STAGES;
// BLOCKS, in a cluster; BUFFERS, for each warp; and multiply, which is a wgmma of 64 by TILE_N by 16.
//
// A cluster stays on its multiprocessors and takes tile after tile. In each block one warp finds the tiles, one has the copy engine
// fetch their operands, and two warpgroups each multiply 64 rows. The blocks fetch a part of B each, for all of them.
//
// A box must end where its group does. So the map of an array whose rows the groups share has the dimensions [column, FAR, row, FAR + 1].
// The middle two have the stride of a row, and the last 2^34 less that. As addresses wrap around, the box at [column, FAR - n, row + n, FAR]
// starts at row, and after n rows it leaves the array: the engine reads zeros, and writes nothing. Other maps are [column, row, group].

constexpr int FAR = 1 << 30;

// Corner is where a box starts, but for the last FAR.
struct Corner {
  int x, y, z;
};

INLINE Corner of_rows(int column, int row, int rows) { return Corner{column, FAR - rows, row + rows}; }

struct __align__(64) Map {
  u64 words[16];
};

struct Problem {
  const void *left, *right, *result, *sizes;
  Work* work;
  Map a, b, c;
};

// A square is 64 rows of A or columns of B by STEP, in swizzled lines of 128 bytes. A buffer is 16 such lines of the result.
constexpr int SQUARE = 128 * STEP, SQUARES = TILE_N / 64, STAGE = (2 + SQUARES) * SQUARE, BUFFER = 2048;
constexpr int TICKETS = 16;  // no warp of a cluster is ever more than STAGES + 2 tiles ahead of another

struct Signals {
  u64 full[STAGES], empty[STAGES];
  u64 wanted, found[TICKETS];
  u64 tickets[TICKETS];  // from the first block: an ordinal, and then the number of that tile
  Tile tiles[TICKETS];
};

// Ring is a place in the cycle of stages.
struct Ring {
  int stage, phase;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

INLINE int block_rank() { return blockIdx.x % BLOCKS; }

INLINE unsigned in_block(const void* p, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(p)), "r"(rank));
  return address;
}

INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

INLINE void await(const u64* barrier, int phase) {
  for (int done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(shared_address(barrier)), "r"(phase) : "memory");
  }
}

// Tells every block that this warp has read a stage.
INLINE void release(const u64* empty) {
  int lane = threadIdx.x % 32;
  if (lane < BLOCKS) asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(empty, lane)) : "memory");
}

#define FETCH(rank, corner, cast, blocks) \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" cast " [%0], [%1, {" corner "}], [%6]" blocks ";" \
               ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(FAR), "r"(shared_address(full)), "h"((short)((1 << BLOCKS) - 1)) : "memory")

template <bool SHARED, bool FOR_ALL> INLINE void fetch(unsigned to, const Map& map, Corner at, const u64* full) {
  if constexpr (SHARED && FOR_ALL) FETCH("4d", "%2, %3, %4, %5", ".multicast::cluster", ", %7");
  else if constexpr (SHARED) FETCH("4d", "%2, %3, %4, %5", "", "");
  else if constexpr (FOR_ALL) FETCH("3d", "%2, %3, %4", ".multicast::cluster", ", %7");
  else FETCH("3d", "%2, %3, %4", "", "");
}

#define DELIVER(verb, rank, corner, how) \
  asm volatile(verb ".async.bulk.tensor." rank ".global.shared::cta" how ".bulk_group [%0, {" corner "}], [%5]; cp.async.bulk.commit_group;" \
               ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(FAR), "r"(buffer) : "memory")

// Each element gets one term, so the order of the additions does not matter.
INLINE void deliver(const Map& map, Corner at, unsigned buffer) {
  if constexpr (BY_DEPTH && ACCUMULATE) DELIVER("cp.reduce", "3d", "%1, %2, %3", ".add");
  else if constexpr (BY_DEPTH) DELIVER("cp", "3d", "%1, %2, %3", "");
  else if constexpr (ACCUMULATE) DELIVER("cp.reduce", "4d", "%1, %2, %3, %4", ".add");
  else DELIVER("cp", "4d", "%1, %2, %3, %4", "");
}

// The rows of a tile go round the blocks, so that a short one keeps them equally busy.
INLINE int top_of(int warpgroup) { return 64 * (warpgroup * BLOCKS + block_rank()); }

INLINE void arrive(const u64* barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory"); }

// Chooses one thread of a warp. The compiler then knows that it is alone, and needs no loop round what only a warp can do.
INLINE bool is_chosen() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

INLINE Tile uniform(const Tile& t) {
  return Tile{uniform(t.group), uniform(t.row), uniform(t.rows), uniform(t.column), uniform(t.first), uniform(t.depth)};
}

// The first block draws the number of each tile when it is wanted, and tells the others.
INLINE void find_tiles(Work* work, Signals& signals) {
  for (unsigned ordinal = 0;; ordinal++) {
    u64 ticket, *slot = &signals.tickets[ordinal % TICKETS];
    if (block_rank() == 0) {
      await(&signals.wanted, ordinal + 1 & 1);
      ticket = ordinal + 1ull << 32 | atomicAdd(&work->next, 1);
      UNROLL(other, BLOCKS - 1) asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(in_block(slot, other + 1)), "l"(ticket) : "memory");
    } else {
      do {
        __nanosleep(100);
        asm volatile("ld.relaxed.cluster.shared::cta.u64 %0, [%1];" : "=l"(ticket) : "r"(shared_address(slot)) : "memory");
      } while (ticket >> 32 != ordinal + 1);
    }
    Tile tile = signals.tiles[ordinal % TICKETS] = find_tile(work, (int)ticket);
    arrive(&signals.found[ordinal % TICKETS]);
    if (tile.rows == 0) return;
  }
}

// Starts to fetch this block's squares for a step of a tile, given the depth that is done.
INLINE void fetch_squares(const Problem& p, const Tile& tile, int done, unsigned stage, const u64* full) {
  UNROLL(half, 2) if (tile.rows > top_of(half)) {
    int top = tile.row + top_of(half);
    Corner at = BY_DEPTH ? of_rows(top, tile.first + done, tile.depth - done) : of_rows(done, top, tile.rows - top_of(half));
    fetch<true, false>(stage + half * SQUARE, p.a, at, full);
  }
  UNROLL(round, (SQUARES + BLOCKS - 1) / BLOCKS) {
    int square = round * BLOCKS + block_rank(), left = tile.column + 64 * square;
    if (SQUARES % BLOCKS && square >= SQUARES) break;
    Corner at = BY_DEPTH ? of_rows(left, tile.first + done, tile.depth - done) : Corner{B_DENSE ? done : left, B_DENSE ? left : done, tile.group};
    fetch<BY_DEPTH, (BLOCKS > 1)>(stage + (2 + square) * SQUARE, p.b, at, full);
  }
}

// A tile without depth takes one stage that brings nothing, and so does the end.
INLINE void fetch_tiles(const Problem& p, Signals& signals, unsigned stages) {
  Ring ring{0, 1};
  for (unsigned ordinal = 0;; ordinal++) {
    await(&signals.found[ordinal % TICKETS], ordinal / TICKETS & 1);
    Tile tile = uniform(signals.tiles[ordinal % TICKETS]);
    int bytes = tile.depth ? ((tile.rows > top_of(0)) + (tile.rows > top_of(1)) + SQUARES) * SQUARE : 0;
    int steps = max((tile.depth + STEP - 1) / STEP, 1);
    _Pragma("unroll 1") for (int step = 0; step < steps; step++, ring.advance()) {
      const u64* full = &signals.full[ring.stage];
      await(&signals.empty[ring.stage], ring.phase);
      if (is_chosen()) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(full)), "r"(bytes) : "memory");
        if (bytes) fetch_squares(p, tile, step * STEP, stages + ring.stage * STAGE, full);
        // To ask sooner would keep a tile from a block that is free.
        if (step == max(steps - 4, 0)) arrive(&signals.wanted);
      }
    }
    if (tile.rows == 0) return;
  }
}

// Describes to wgmma the 16 of the depth from 16 k on, in squares that start at an address.
template <bool DENSE> INLINE u64 describe(unsigned address, int k) {
  constexpr u64 SWIZZLED = 1ull << 62, EIGHT_LINES = 1024ull / 16 << 32, NEXT_SQUARE = (DENSE ? 1 : SQUARE / 16) << 16;
  return SWIZZLED | EIGHT_LINES | NEXT_SQUARE + (address & 0x3ffff) / 16 + k * (DENSE ? 2 : 128);
}

// Outbox sends a warp's 16 rows of a tile, in pieces of one buffer. It holds the last few in registers, and sends those during the
// next tile's products.
struct Outbox {
  static constexpr int WIDTH = 128 / sizeof(Out), PIECES = TILE_N / WIDTH, HELD = PIECES < 4 ? PIECES : 4, FIRST_HELD = PIECES - HELD;
  const Map& map;
  unsigned buffers, used = 0;
  Corner at;
  int next = PIECES;
  unsigned held[HELD][16];

  // Sends the next piece, which fill puts in a buffer.
  template <class F> __device__ __forceinline__ void send(F fill) {
    unsigned buffer = buffers + used++ % BUFFERS * BUFFER;
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(BUFFERS - 1) : "memory");
    __syncwarp();
    fill(buffer);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (is_chosen()) deliver(map, Corner{at.x + next * WIDTH, at.y, at.z}, buffer);
    next++;
  }

  INLINE void put_piece(unsigned buffer, const unsigned (&words)[16]) {
    int lane = threadIdx.x % 32;
    UNROLL(j, 4) {
      const unsigned* w = words + 4 * j;
      if constexpr (sizeof(Out) == 2) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                     ::"r"(buffer + lane % 16 * 128 + (2 * j + lane / 16 ^ lane % 8) * 16), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
      } else {
        UNROLL(half, 2) asm volatile("st.shared.v2.b32 [%0], {%1,%2};"
                                     ::"r"(buffer + (lane / 4 + 8 * half) * 128 + (2 * j + lane % 4 / 2 ^ lane / 4) * 16 + lane % 2 * 8),
                                     "r"(w[2 * half]), "r"(w[2 * half + 1]) : "memory");
      }
    }
  }

  // The cases end differently, or the compiler would merge them and index held, which would then be in memory.
  template <int I = 0> __device__ __forceinline__ void put_held(unsigned buffer) {
    if constexpr (I < HELD) {
      if (next != FIRST_HELD + I) return put_held<I + 1>(buffer);
      put_piece(buffer, held[I]);
      asm volatile("// %0" ::"n"(I));
    }
  }

  __device__ __forceinline__ void send_held() {
    send([&](unsigned buffer) { put_held(buffer); });
  }

  __device__ __forceinline__ void flush() {
    _Pragma("unroll 1") while (next < PIECES) send_held();
  }

  // Takes the rows from top on. It must be empty.
  __device__ __forceinline__ void take(const float (&sums)[TILE_N / 2], const Tile& tile, int top) {
    at = BY_DEPTH ? Corner{tile.column, tile.row + top, tile.group} : of_rows(tile.column, tile.row + top, tile.rows - top);
    next = 0;
    UNROLL(piece, PIECES) {
      unsigned words[16];
      UNROLL(i, 16) words[i] = word((Out*)nullptr, sums, 16 * piece + i);
      if (piece < FIRST_HELD) send([&](unsigned buffer) { put_piece(buffer, words); });
      else UNROLL(i, 16) held[piece - FIRST_HELD][i] = words[i];
    }
  }
};

INLINE void multiply_tiles(const Problem& p, Signals& signals, unsigned stages, int warp) {
  int half = warp / 4, top = top_of(half) + warp % 4 * 16;
  Outbox outbox{p.c, stages + STAGES * STAGE + warp * BUFFERS * BUFFER};
  Ring ring{0, 0};
  for (unsigned ordinal = 0;; ordinal++) {
    await(&signals.full[ring.stage], ring.phase);
    const Tile& tile = signals.tiles[ordinal % TICKETS];
    int rows = uniform(tile.rows), depth = uniform(tile.depth);
    if (rows == 0) break;
    float sums[TILE_N / 2] = {};
    if (depth == 0 || rows <= top_of(half)) {
      for (int done = 0; done < max(depth, 1); done += STEP, ring.advance()) {
        await(&signals.full[ring.stage], ring.phase);
        __syncwarp();
        release(&signals.empty[ring.stage]);
      }
    } else {
      int previous = 0;
      _Pragma("unroll 1") for (int done = 0; done < depth; done += STEP, ring.advance()) {
        await(&signals.full[ring.stage], ring.phase);
        unsigned stage = stages + ring.stage * STAGE;
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL(k, STEP / 16) multiply(sums, describe<!BY_DEPTH>(stage + half * SQUARE, k), describe<B_DENSE>(stage + 2 * SQUARE, k));
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (done > 0) release(&signals.empty[previous]);
        previous = ring.stage;
        if (outbox.next < Outbox::PIECES) outbox.send_held();
      }
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      UNROLL(i, TILE_N / 2) asm volatile("" : "+f"(sums[i])::"memory");
      release(&signals.empty[previous]);
    }
    outbox.flush();
    if (top < rows) outbox.take(sums, uniform(tile), top);
  }
  outbox.flush();
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

INLINE void start_barrier(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

INLINE void product(const Problem& p) {
  __shared__ Signals signals;
  unsigned stages = uniform((shared_address(dynamic_shared) + 1023) / 1024 * 1024);
  int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    UNROLL(i, TICKETS) signals.tickets[i] = 0, start_barrier(&signals.found[i], 1);
    UNROLL(i, STAGES) start_barrier(&signals.full[i], 1), start_barrier(&signals.empty[i], 8 * BLOCKS);
    start_barrier(&signals.wanted, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  meet_cluster();
  take_turn();
  // No block may end while another can still signal it.
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 8) fetch_tiles(p, signals, stages);
    if (threadIdx.x == 9 * 32) find_tiles(p.work, signals);
    __syncwarp();
    meet_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_tiles(p, signals, stages, warp);
    meet_cluster();
  }
}
