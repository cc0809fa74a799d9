// What the kernels of a grouped product share. Given: T and Out; GROUPS; BY_DEPTH, whether they share out the depth or else
// the rows; N, and FIXED, which is the other of M and K; ACCUMULATE; and TILE_M and TILE_N, the size of a tile of the result.
//
// One small kernel turns the groups' sizes into a list of parts, and numbers their tiles. The product then works from that.
//
// Tensor cores multiply FP8 only where the depth is dense. Other operands (A_SLABS, B_SLABS) are first copied to slabs, in which each row of A or
// column of B has SLAB of the depth. A group's depth starts a slab, and ends with zeros.

// Part is a group's run of the shared dimension. One more, with the number GROUPS, has the rows that are in no group.
struct __align__(16) Part {
  int group, first, size, end;  // end is the number that follows its last tile
};

constexpr int PARTS = GROUPS + !BY_DEPTH, ACROSS = (N + TILE_N - 1) / TILE_N;

struct Work {
  int next;  // the first tile that no block has taken
  Part parts[PARTS];
  int2 runs[GROUPS];  // for A_SLABS: each one's first and size, in the groups' order
};

constexpr int SLAB = 128;

// Takes where the group's depth starts, if they share that. Then some slabs are unused.
INLINE int first_slab(int group, int first) { return BY_DEPTH ? first / SLAB + group : group * ((FIXED + SLAB - 1) / SLAB); }

// Tile is a block of the result, and the run of the depth that it sums, which may be empty.
struct Tile {
  int group, row, rows, column, first, depth;
};

// Scales multiply the sums of FP8; see ir.ScaledGrouped. Those of a row and a column are multiplied first, since either may be extreme.
struct Scales {
  static constexpr bool APPLY = sizeof(T) == 1, BY_COLUMN = !B_SLABS;
  const float *rows, *groups;

  // Past the tile's end they are those of its last.
  __device__ float of_row(const Tile& t, int row) const { return BY_DEPTH ? 1 : rows[t.row + min(row, t.rows - 1)]; }
  __device__ float of_column(const Tile& t, int column) const { return groups[BY_COLUMN ? (i64)t.group * N + min(t.column + column, N - 1) : t.group]; }
};

INLINE int tiles_down(int size) { return ((BY_DEPTH ? FIXED : size) + TILE_M - 1) / TILE_M; }

// Past the last tile, the result has no rows. Tiles go down bands of rows, so that those which run together share their operands.
INLINE Tile find_tile(const Work* work, int number) {
  constexpr int BAND = 2048 / TILE_M;
  int at = 0;
  for (int count = PARTS; count > 1; count -= count / 2)
    if (work->parts[at + count / 2 - 1].end <= number) at += count / 2;
  Part part = work->parts[at];
  if (number >= part.end) return Tile{};
  int down = tiles_down(part.size);
  number -= part.end - down * ACROSS;
  int above = number / (BAND * ACROSS) * BAND, within = number % (BAND * ACROSS), high = min(BAND, down - above);
  int top = (above + within % high) * TILE_M, column = within / high * TILE_N;
  if (BY_DEPTH) return Tile{part.group, top, min(TILE_M, FIXED - top), column, part.first, part.size};
  return Tile{part.group, part.first + top, min(TILE_M, part.size - top), column, 0, part.group < GROUPS ? FIXED : 0};
}

constexpr int LISTERS = 1024;

// Adds up x over the block's threads up to this one, after total, and then adds them all to total.
INLINE i64 running_sum(i64 x, i64& total) {
  __shared__ i64 of_warps[LISTERS / 32];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  UNROLL(level, 5) {
    i64 below = __shfl_up_sync(~0u, x, 1 << level);
    if (lane >= 1 << level) x += below;
  }
  __syncthreads();
  if (lane == 31) of_warps[warp] = x;
  __syncthreads();
  x += total + across_lanes<Sum, 32>(lane < warp ? of_warps[lane] : 0);
  total += across_lanes<Sum, 32>(of_warps[lane]);
  return x;
}

// A tile takes as long as its group is deep. So the deepest groups go first, and leave no long tail. They alternate with the
// shallowest, whose time goes to writing.
INLINE int place_by_depth(int group, int size) {
  __shared__ int sizes[LISTERS];
  sizes[group] = size;
  __syncthreads();
  int rank = 0;
  if (group < GROUPS)
    for (int other = 0; other < GROUPS; other++) rank += sizes[other] > size || sizes[other] == size && other < group;
  return 2 * rank < GROUPS ? 2 * rank : 2 * (GROUPS - rank) - 1;
}

INLINE void list_parts(const int* sizes, Work* work, i64 live) {
  take_turn();
  i64 rows = 0, tiles = 0;
  for (int group = threadIdx.x; group - (int)threadIdx.x < PARTS; group += LISTERS) {
    i64 wanted = group < GROUPS ? max(sizes[group], 0) : live, end = running_sum(wanted, rows);
    int first = lesser(end - wanted, live), size = lesser(end, live) - first, place = group;
    if (A_SLABS && group < GROUPS) work->runs[group] = int2{first, size};
    if constexpr (BY_DEPTH && GROUPS <= LISTERS) place = place_by_depth(group, size);
    if (group < PARTS) work->parts[place] = Part{group, first, size, size == 0 && ACCUMULATE ? 0 : tiles_down(size) * ACROSS};
  }
  __syncthreads();
  for (int at = threadIdx.x; at - (int)threadIdx.x < PARTS; at += LISTERS) {
    i64 end = running_sum(at < PARTS ? work->parts[at].end : 0, tiles);
    if (at < PARTS) work->parts[at].end = end;
  }
  if (threadIdx.x == 0) work->next = 0;
}
