// The terms of a weight's gradient as filters.cu takes them, over halo.cu. A block sums over tiles for 64 inputs by 64 outputs, with a warpgroup for
// each row of taps. One or two rows of a tile are the depth of a product, whose right operand has the three taps side by side, a pixel apart.
// Given: INPUTS, OUTPUTS, and the PARTS that share the tiles.

constexpr int INPUT_SLABS = (INPUTS + 63) / 64, PAIRS = INPUT_SLABS * ((OUTPUTS + 63) / 64), TILE = ROWS * COLS * PIXEL;
constexpr int DEEP = 16 / COLS;  // the rows in one product
static_assert(DEEP * COLS == 16 && DEEP <= 2 && ROWS % DEEP == 0);

// What moves a description's second eight pixels from behind the first to the next row.
constexpr u64 NEXT_ROW = (u64)((DEEP - 1) * (PITCH - 8) * PIXEL / 16) << 32;

INLINE void put_terms(float* terms, int input, int output, const float (&sums)[96]) {
  input += threadIdx.x % 4 * 2, output += threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  float* corner = terms + ((i64)output * TAPS + threadIdx.x / 128 * 3) * INPUTS + input;
  UNROLL(j, 24) UNROLL(i, 2) if ((OUTPUTS % 64 == 0 || output + 8 * i < OUTPUTS) && (INPUTS % 64 == 0 || input + j % 8 * 8 < INPUTS))
    *(float2*)(corner + (8 * i * TAPS + j / 8) * INPUTS + j % 8 * 8) = {sums[4 * j + 2 * i], sums[4 * j + 2 * i + 1]};
}

INLINE void convolve(const Problem& p) {
  __shared__ Signals signals;
  const unsigned stages = begin(signals, WARPS);
  const int warp = uniform(threadIdx.x / 32), tiles = p.batch * DOWN * ACROSS;
  const int parts = min(max((int)gridDim.x / PAIRS, 1), PARTS);  // on a small card, the other parts are zeros
  if (threadIdx.x > 32 * WARPS) return;
  Ring<STAGES> ring;
  _Pragma("unroll 1") for (int job = blockIdx.x; job < PAIRS * PARTS; job += gridDim.x) {
    const int part = job / PAIRS, input = job % INPUT_SLABS * 64, output = job % PAIRS / INPUT_SLABS * 64, first = part < parts ? part : tiles;
    if (warp == WARPS) {
      for (int tile = first; tile < tiles; tile += parts, ring.advance()) {
        const unsigned stage = stages + ring.at * STAGE, full = gate(signals.full[ring.at]);
        await(gate(signals.empty[ring.at]), ring.parity ^ 1);
        expect(full, TILE + HALO);
        fetch_box<4>(stage, p.tiles, Tile(tile).corner(output), full);
        fetch_box<4>(stage + TILE, p.halos, Tile(tile).halo(input), full);
      }
      continue;
    }
    float sums[96] = {};
    _Pragma("unroll 1") for (int tile = first; tile < tiles; tile += parts, ring.advance()) {
      const unsigned stage = stages + ring.at * STAGE;
      const u64 a = describe(stage, 1024), b = describe(stage + TILE + warp / 4 * PITCH * PIXEL, PIXEL) + NEXT_ROW;
      await(gate(signals.full[ring.at]), ring.parity);
      begin_products();
      UNROLL(i, ROWS / DEEP) multiply<192, 1, 1>(sums, a + i * PIXEL, b + i * DEEP * PITCH * PIXEL / 16);
      // The other warpgroups keep the tensor cores busy meanwhile.
      end_products(), await_products<0>(), pin(sums);
      arrive_once(signals.empty[ring.at]);
    }
    put_terms((float*)p.result + (i64)part * OUTPUTS * TAPS * INPUTS, input, output, sums);
  }
}
