// Lists what the kernels of packed.cu need to know of some packed examples. A block takes a tile of 128 positions.

struct Survey {
  unsigned* counters;  // of the items that each of two kernels has begun
  int* order;          // of the tiles: those of long examples first, so that no long item starts late
  int2* reach;         // for each position, the first key that it sees and the end of the queries that see it
  float* notes;        // for each head and 64 queries, the binary logarithms of their sums, and then their dots
  __device__ Survey(void* workspace, int rows) {
    int tiles = (rows + 127) / 128;
    counters = (unsigned*)workspace, order = (int*)workspace + 4, reach = (int2*)(order + (tiles + 3) / 4 * 4);
    notes = (float*)(reach + 128 * tiles);
  }
};

INLINE int2 example_at(const int* offsets, int examples, int position) {
  int low = 0, high = examples;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    if (offsets[middle] <= position) low = middle;
    else high = middle;
  }
  return {offsets[low], offsets[high]};
}

INLINE void survey(const int* offsets, void* workspace, int rows, int examples, int window) {
  take_turn();
  Survey s(workspace, rows);
  int i = blockIdx.x * 128 + threadIdx.x;
  int2 mine = example_at(offsets, examples, i);
  s.reach[i] = i < rows ? int2{greater(mine.x, i - window + 1), lesser(mine.y, i + window)} : int2{i, i};
  auto longest = [&](int tile) {
    int2 a = example_at(offsets, examples, 128 * tile), b = example_at(offsets, examples, lesser(128 * tile + 127, rows - 1));
    return greater(a.y - a.x, b.y - b.x);
  };
  int own = longest(blockIdx.x), place = 0;
  for (int first = 0; first < gridDim.x; first += 128) {
    int tile = first + threadIdx.x, length = tile < gridDim.x ? longest(tile) : -1;
    place += __syncthreads_count(length > own || length == own && tile < blockIdx.x);
  }
  if (threadIdx.x == 0) s.order[place] = blockIdx.x;
  if (i < 2) s.counters[i] = 0;
}
