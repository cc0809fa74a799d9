// An image from another of few channels, over halo.cu. A block keeps the filters of 64 of the result's channels in shared memory, as the products' left operand. The
// right one is N pixels in a run, of which those in the border give results that are dropped. Two warpgroups take tiles in turn.
// Given: the result's HEIGHT, WIDTH and CHANNELS; the DEPTH of the other image; and whether the filters are TRANSPOSED.

constexpr int BANDS = (CHANNELS + 63) / 64, SLABS = (DEPTH + 63) / 64, SQUARE = 64 * PIXEL, FILTERS = SLABS * TAPS * SQUARE;

// Lays out a square for each slab and tap. Its rows have the order that leaves each thread with four neighbouring channels of a pixel.
INLINE void take_filters(const bf16* weight, unsigned filters, int first) {
  if constexpr (DEPTH % 16 != 0) {
    for (int at = 16 * threadIdx.x; at < FILTERS; at += 16 * 32 * WARPS) asm volatile("st.shared.v4.b32 [%0], {0,0,0,0};" ::"r"(filters + at) : "memory");
    barrier(1, 32 * WARPS);
  }
  // A thread has all taps of 8 places along the depth, and so writes whole words.
  _Pragma("unroll 2") for (int i = threadIdx.x; i < 64 * DEPTH / 8; i += 32 * WARPS) {
    const int channel = TRANSPOSED ? i % 64 : i / (DEPTH / 8), eighth = TRANSPOSED ? i / 64 : i % (DEPTH / 8);
    if (CHANNELS % 64 != 0 && first + channel >= CHANNELS) continue;
    unsigned x[8 * TAPS];
    if constexpr (TRANSPOSED) {
      UNROLL(d, 8) UNROLL(tap, TAPS) x[d * TAPS + TAPS - 1 - tap] = weight[((8 * eighth + d) * CHANNELS + first + channel) * TAPS + tap];
    } else {
      UNROLL(n, TAPS) {
        const uint4 w = ((const uint4*)weight)[(first * DEPTH / 8 + i) * TAPS + n];
        const unsigned words[4] = {w.x, w.y, w.z, w.w};
        UNROLL(j, 8) x[8 * n + j] = words[j / 2] >> j % 2 * 16 & 0xffff;
      }
    }
    const int row = channel / 16 * 16 + channel % 16 / 4 * 2 + channel % 2 + (channel & 2) * 4;
    UNROLL(tap, TAPS) {
      auto pair = [&](int d) { return x[d * TAPS + tap] | x[(d + 1) * TAPS + tap] << 16; };
      asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(filters + (eighth / 8 * TAPS + tap) * SQUARE + row * PIXEL + (eighth % 8 ^ row % 8) * 16),
                   "r"(pair(0)), "r"(pair(2)), "r"(pair(4)), "r"(pair(6)) : "memory");
    }
  }
  fence_shared();
  barrier(1, 32 * WARPS);
}

INLINE unsigned transposed(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

INLINE void put_tile(bf16* result, Tile tile, int first, const float (&sums)[N / 2]) {
  const int lane = threadIdx.x % 32, channel = first + threadIdx.x / 32 % 4 * 16 + lane % 4 * 4;
  const int rows = min(HEIGHT - tile.top, ROWS), cols = channel < CHANNELS ? min(WIDTH - tile.left, COLS) : 0;
  bf16* corner = result + (((i64)tile.image * HEIGHT + tile.top) * WIDTH + tile.left) * CHANNELS + channel;
  int row = 0, col = lane / 4;
  asm volatile("" : "+r"(col));  // or the places of all the pixels would be kept from tile to tile, in registers that there are not
  UNROLL(j, N / 8) {
    const uint2 four = {transposed(pack(sums[4 * j], sums[4 * j + 1])), transposed(pack(sums[4 * j + 2], sums[4 * j + 3]))};
    if (row < rows && col < cols) *(uint2*)(corner + (row * WIDTH + col) * CHANNELS) = four;
    col += 8;
    if (col >= PITCH) col -= PITCH, row++;
  }
}

INLINE void convolve(const Problem& p) {
  __shared__ Signals signals;
  const unsigned filters = begin(signals, 4), stages = filters + FILTERS;
  const int warp = uniform(threadIdx.x / 32), tiles = p.batch * DOWN * ACROSS, group = warp / 4;
  const int first = blockIdx.x % BANDS * 64, worker = blockIdx.x / BANDS, workers = gridDim.x / BANDS;
  if (worker == workers) return;
  Ring<STAGES> ring;
  if (warp == WARPS) {
    if (threadIdx.x % 32 > 0) return;
    for (int tile = worker; tile < tiles; tile += workers) {
      for (int slab = 0; slab < SLABS; slab++, ring.advance()) {
        await(gate(signals.empty[ring.at]), ring.parity ^ 1);
        expect(gate(signals.full[ring.at]), HALO);
        fetch_box<4>(stages + ring.at * STAGE, p.halos, Tile(tile).halo(64 * slab), gate(signals.full[ring.at]));
      }
    }
    return;
  }
  take_filters(p.second, filters, first);
  UNROLL(slab, SLABS) if (group == 1) ring.advance();
  unsigned turn = group ^ 1;
  _Pragma("unroll 1") for (int tile = worker + group * workers; tile < tiles; tile += 2 * workers, turn ^= 1) {
    float sums[N / 2];
    // This also keeps a warpgroup from mistaking an earlier opening of a stage for its own.
    await(gate(signals.turns[group]), turn);
    UNROLL(slab, SLABS) {
      await(gate(signals.full[ring.at]), ring.parity);
      const u64 a = describe(filters + slab * TAPS * SQUARE, 16), b = describe(stages + ring.at * STAGE, 16);
      begin_products();
      UNROLL(tap, TAPS) UNROLL(k, 4) if (64 * slab + 16 * k < DEPTH)
        multiply<N, 0>(sums, a + tap * SQUARE / 16 + 2 * k, b + (tap / 3 * PITCH + tap % 3) * PIXEL / 16 + 2 * k, slab + tap + k > 0);
      end_products();
      if (slab == SLABS - 1) arrive_once(signals.turns[group ^ 1]);
      await_products<0>(), pin(sums);
      arrive_once(signals.empty[ring.at]);
      ring.advance();
    }
    UNROLL(slab, SLABS) ring.advance();
    put_tile((bf16*)p.result, tile, first, sums);
  }
}
