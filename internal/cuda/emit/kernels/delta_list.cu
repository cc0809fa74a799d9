// One block lists the examples and their chunks. A thread takes the examples that start in its stretch of the tokens.
// The order of the lists decides only when each entry is worked on.

// Visits the tokens from low up to high that start an example, the last one first.
template <class Visit> INLINE void each_start(const Problem& p, int low, int high, Visit visit) {
  for (int top = high, positions = p.positions; top > low; top -= 32) {
    int bottom = greater(top - 32, low), t = bottom % positions;
    unsigned found = 0;
    _Pragma("unroll 8") for (int i = 0; i < top - bottom; i++, t = t + 1 == positions ? 0 : t + 1)
      found |= (unsigned)((STARTS && p.starts[bottom + i]) | (t == 0)) << i;
    for (int i; found; found ^= 1u << i) i = 31 - __clz(found), visit(bottom + i);
  }
}

INLINE void list(const Problem& p) {
  __shared__ int next_starts[THREADS / 32], by_length[32], chunks;
  int tokens = tokens_of(p), positions = p.positions, stretch = (tokens + THREADS - 1) / THREADS;
  int low = lesser<i64>((i64)threadIdx.x * stretch, tokens), high = lesser<i64>((i64)low + stretch, tokens);
  if (threadIdx.x < 32) by_length[threadIdx.x] = chunks = 0;

  int earliest = tokens;
  each_start(p, low, high, [&](int first) { earliest = first; });
  UNROLL(i, 5) earliest = lesser(earliest, __shfl_sync(~0u, earliest, lesser(lane() + (1 << i), 31)));
  int later = __shfl_sync(~0u, earliest, (lane() + 1) % 32);
  if (lane() == 0) next_starts[threadIdx.x / 32] = earliest;
  else if (lane() == 31) later = tokens;
  __syncthreads();
  for (int i = threadIdx.x / 32 + 1; i < THREADS / 32; i++) later = lesser(later, next_starts[i]);

  int end = later;
  each_start(p, low, high, [&](int first) { atomicAdd(&by_length[__clz(end - first)], 1), end = first; });
  __syncthreads();
  if (threadIdx.x < 32) {
    int own = by_length[lane()], total = own;
    UNROLL(i, 5) {
      int other = __shfl_sync(~0u, total, (lane() - (1 << i)) & 31);
      if (lane() >= 1 << i) total += other;
    }
    by_length[lane()] = total - own;
    if (lane() == 31) p.work.counts->examples = total;
  }
  __syncthreads();

  end = later;
  each_start(p, low, high, [&](int first) {
    int row = tokens / CHUNK + 1 + first / positions, count = (end - first + CHUNK - 1) / CHUNK;
    Run example = {first, end - first, STATE && first % positions == 0 ? row : -1, STATE && end % positions == 0 ? row : -1};
    p.work.examples[atomicAdd(&by_length[__clz(end - first)], 1)] = example;
    Run* own = p.work.chunks + atomicAdd(&chunks, count);
    for (int i = 0; i < count; i++) own[i] = chunk_of(example, i);
    end = first;
  });
  __syncthreads();
  if (threadIdx.x == 0) p.work.counts->chunks = chunks;
}
