// A grouped product of narrow floats for sm_90, over hopper.cu. Given: A_DENSE and B_DENSE, whether an operand's depth is dense; STEP, the depth
// of one of the STAGES; BLOCKS, in a cluster; BUFFERS, for each warp; and PARTIAL, the depth of the tensor cores' own sums, or zero for all of it.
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

struct Problem {
  const void *left, *right, *result, *sizes;
  Work* work;
  Scales scales;
  Map a, b, c;
};

// A square is 64 rows of A or columns of B by STEP, in swizzled lines of 128 bytes. A buffer is 16 such lines of the result.
constexpr int SQUARE = 128 * 64, SQUARES = TILE_N / 64, STAGE = (2 + SQUARES) * SQUARE, BUFFER = 2048;
constexpr int TICKETS = 16;  // no warp of a cluster is ever more than STAGES + 2 tiles ahead of another

struct Signals {
  u64 full[STAGES], empty[STAGES];
  u64 wanted, found[TICKETS];
  u64 tickets[TICKETS];  // from the first block: an ordinal, and then the number of that tile
  Tile tiles[TICKETS];
};

INLINE int block_rank() { return blockIdx.x % BLOCKS; }

INLINE unsigned gate(const u64& signal) { return shared_address(&signal); }

// Tells every block that this warp has read a stage.
INLINE void release(const u64& empty) {
  if (threadIdx.x % 32 < BLOCKS) arrive_in(threadIdx.x % 32, gate(empty));
}

template <bool SHARED, int FOR_BLOCKS> INLINE void fetch(unsigned to, const Map& map, Corner at, unsigned full) {
  fetch_box<SHARED ? 4 : 3, FOR_BLOCKS>(to, map, {at.x, at.y, at.z, FAR}, full);
}

// The rows of a tile go round the blocks, so that a short one keeps them equally busy.
INLINE int top_of(int warpgroup) { return 64 * (warpgroup * BLOCKS + block_rank()); }

// Chooses one thread of a warp. The compiler then knows that it is alone, and needs no loop round what only a warp can do.
INLINE bool is_chosen() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

INLINE Tile uniform(const Tile& t) {
  return Tile{uniform(t.group), uniform(t.row), uniform(t.rows), uniform(t.column), uniform(t.first), uniform(t.depth)};
}

// The first block draws the number of each tile when it is wanted, and tells the others.
INLINE void find_tiles(Work* work, Signals& signals) {
  for (unsigned ordinal = 0;; ordinal++) {
    u64 ticket, *slot = &signals.tickets[ordinal % TICKETS];
    if (block_rank() == 0) {
      await(gate(signals.wanted), ordinal + 1 & 1);
      ticket = ordinal + 1ull << 32 | atomicAdd(&work->next, 1);
      UNROLL(other, BLOCKS - 1)
        asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; st.relaxed.cluster.shared::cluster.u64 [there], %2; }"
                     ::"r"(shared_address(slot)), "r"(other + 1), "l"(ticket) : "memory");
    } else {
      do {
        __nanosleep(100);
        asm volatile("ld.relaxed.cluster.shared::cta.u64 %0, [%1];" : "=l"(ticket) : "r"(shared_address(slot)) : "memory");
      } while (ticket >> 32 != ordinal + 1);
    }
    Tile tile = signals.tiles[ordinal % TICKETS] = find_tile(work, (int)ticket);
    arrive(gate(signals.found[ordinal % TICKETS]));
    if (tile.rows == 0) return;
  }
}

// Starts to fetch this block's squares for a step of a tile, given the depth that is done.
INLINE void fetch_squares(const Problem& p, const Tile& tile, int done, unsigned stage, unsigned full) {
  int slab = first_slab(tile.group, tile.first) + done / SLAB;
  UNROLL(half, 2) if (tile.rows > top_of(half)) {
    int top = tile.row + top_of(half);
    Corner at = BY_DEPTH ? of_rows(top, tile.first + done, tile.depth - done) : of_rows(done, top, tile.rows - top_of(half));
    fetch<!A_SLABS, 1>(stage + half * SQUARE, p.a, A_SLABS ? Corner{0, top, slab} : at, full);
  }
  UNROLL(round, (SQUARES + BLOCKS - 1) / BLOCKS) {
    int square = round * BLOCKS + block_rank(), left = tile.column + 64 * square;
    if (SQUARES % BLOCKS && square >= SQUARES) break;
    Corner at = BY_DEPTH ? of_rows(left, tile.first + done, tile.depth - done) : Corner{B_DENSE ? done : left, B_DENSE ? left : done, tile.group};
    fetch<BY_DEPTH && !B_SLABS, BLOCKS>(stage + (2 + square) * SQUARE, p.b, B_SLABS ? Corner{0, left, slab} : at, full);
  }
}

// A tile without depth takes one stage that brings nothing, and so does the end.
INLINE void fetch_tiles(const Problem& p, Signals& signals, unsigned stages) {
  Ring<STAGES> ring;
  for (unsigned ordinal = 0;; ordinal++) {
    await(gate(signals.found[ordinal % TICKETS]), ordinal / TICKETS & 1);
    Tile tile = uniform(signals.tiles[ordinal % TICKETS]);
    int bytes = tile.depth ? ((tile.rows > top_of(0)) + (tile.rows > top_of(1)) + SQUARES) * SQUARE : 0;
    int steps = max((tile.depth + STEP - 1) / STEP, 1);
    _Pragma("unroll 1") for (int step = 0; step < steps; step++, ring.advance()) {
      unsigned full = gate(signals.full[ring.at]);
      await(gate(signals.empty[ring.at]), ring.parity ^ 1);
      if (is_chosen()) {
        expect(full, bytes);
        if (bytes) fetch_squares(p, tile, step * STEP, stages + ring.at * STAGE, full);
        // To ask sooner would keep a tile from a block that is free.
        if (step == max(steps - 4, 0)) arrive(gate(signals.wanted));
      }
    }
    if (tile.rows == 0) return;
  }
}

// Describes to wgmma the k-th quarter of a step, in squares that start at an address.
template <bool DENSE> INLINE u64 describe_step(unsigned first, int k) { return describe(first, DENSE ? 16 : SQUARE) + k * (DENSE ? 2 : 128); }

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
    await_departures<BUFFERS - 1>();
    __syncwarp();
    fill(buffer);
    fence_shared();
    __syncwarp();
    // Each element gets one term, so the order of the additions does not matter.
    if (is_chosen()) send_box<BY_DEPTH ? 3 : 4, ACCUMULATE>(map, {at.x + next * WIDTH, at.y, at.z, FAR}, buffer);
    next++;
  }

  INLINE void put_piece(unsigned buffer, const unsigned (&words)[16]) {
    int lane = threadIdx.x % 32;
    UNROLL(j, 4) {
      const unsigned* w = words + 4 * j;
      if constexpr (sizeof(Out) == 2) {
        store_matrices(buffer + matrix_row(j), w);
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

// Factors are the scales of a thread's two rows, and of every 32nd column, which it shares with its warp.
struct Factors {
  float rows[2], columns[TILE_N / 32];

  __device__ __forceinline__ void load(const Scales& scales, const Tile& tile, int top) {
    UNROLL(i, 2) rows[i] = scales.of_row(tile, top + threadIdx.x % 32 / 4 + 8 * i);
    UNROLL(i, TILE_N / 32) columns[i] = scales.of_column(tile, 32 * i + threadIdx.x % 32);
  }

  __device__ __forceinline__ void apply(float (&sums)[TILE_N / 2]) const {
    UNROLL(j, TILE_N / 8) UNROLL(e, 2) {
      float column = Scales::BY_COLUMN ? __shfl_sync(~0u, columns[j / 4], j % 4 * 8 + threadIdx.x % 4 * 2 + e) : columns[0];
      UNROLL(i, 2) sums[4 * j + 2 * i + e] *= rows[i] * column;
    }
  }
};

INLINE void multiply_tiles(const Problem& p, Signals& signals, unsigned stages, int warp) {
  int half = warp / 4, top = top_of(half) + warp % 4 * 16;
  Outbox outbox{p.c, stages + STAGES * STAGE + warp * BUFFERS * BUFFER};
  Ring<STAGES> ring;
  for (unsigned ordinal = 0;; ordinal++) {
    await(gate(signals.full[ring.at]), ring.parity);
    const Tile& tile = signals.tiles[ordinal % TICKETS];
    int rows = uniform(tile.rows), depth = uniform(tile.depth);
    if (rows == 0) break;
    float sums[TILE_N / 2] = {};
    if (depth == 0 || rows <= top_of(half)) {
      _Pragma("unroll 1") for (int done = 0; done < max(depth, 1); done += STEP, ring.advance()) {
        await(gate(signals.full[ring.at]), ring.parity);
        __syncwarp();
        release(signals.empty[ring.at]);
      }
    } else {
      // Sets c to the sum of some more terms.
      auto sum_up = [&](float (&c)[TILE_N / 2], int terms) {
        int previous = 0;
        _Pragma("unroll 1") for (int done = 0; done < terms; done += STEP, ring.advance()) {
          await(gate(signals.full[ring.at]), ring.parity);
          unsigned stage = stages + ring.at * STAGE;
          begin_products();
          UNROLL(k, 4) multiply<TILE_N, !B_DENSE, !A_DENSE>(c, describe_step<!BY_DEPTH || A_SLABS>(stage + half * SQUARE, k),
                                                            describe_step<B_DENSE>(stage + 2 * SQUARE, k), !PARTIAL || done > 0 || k > 0);
          end_products(), await_products<1>();
          if (done > 0) release(signals.empty[previous]);
          previous = ring.at;
          if (outbox.next < Outbox::PIECES) outbox.send_held();
        }
        await_products<0>(), pin(c);
        release(signals.empty[previous]);
      };
      Factors factors;
      if constexpr (Scales::APPLY) factors.load(p.scales, tile, top);
      if constexpr (PARTIAL == 0) {
        sum_up(sums, depth);
      } else {
        float partial[TILE_N / 2] = {};
        _Pragma("unroll 1") for (int done = 0; done < depth; done += PARTIAL) {
          sum_up(partial, min(PARTIAL, depth - done));
          UNROLL(i, TILE_N / 2) sums[i] += partial[i];
        }
      }
      if constexpr (Scales::APPLY) factors.apply(sums);
    }
    outbox.flush();
    if (top < rows) outbox.take(sums, uniform(tile), top);
  }
  outbox.flush();
  await_deliveries();
}

INLINE void product(const Problem& p) {
  __shared__ Signals signals;
  unsigned stages = uniform((shared_address(dynamic_shared) + 1023) / 1024 * 1024);
  int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    UNROLL(i, TICKETS) signals.tickets[i] = 0, start_gate(gate(signals.found[i]), 1);
    UNROLL(i, STAGES) start_gate(gate(signals.full[i]), 1), start_gate(gate(signals.empty[i]), 8 * BLOCKS);
    start_gate(gate(signals.wanted), 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp(), sync_cluster();
  take_turn();
  // No block may end while another can still signal it.
  if (warp >= 8) {
    give_registers<40>();
    if (warp == 8) fetch_tiles(p, signals, stages);
    if (threadIdx.x == 9 * 32) find_tiles(p.work, signals);
    __syncwarp(), sync_cluster();
  } else {
    take_registers<232>();
    multiply_tiles(p, signals, stages, warp);
    __syncwarp(), sync_cluster();
  }
}
