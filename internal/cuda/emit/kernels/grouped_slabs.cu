// Copies an operand of a grouped product to slabs, after grouped.cu and transpose.cu. Each group has a greatest of its own.

INLINE void copy_to_slabs(const Code* source, Code* slabs, const float* terms, const float* greatest, const Work* work) {
  const int slab = blockIdx.x / SQUARES_ACROSS;
  take_turn();
  int group = 0, rows = FIXED;
  i64 top;
  if constexpr (BY_DEPTH) {
    for (int count = GROUPS; count > 1; count -= count / 2)
      if (int other = group + count / 2; first_slab(other, work->runs[other].x) <= slab) group = other;
    top = work->runs[group].x, rows = work->runs[group].y;
  } else {
    group = slab / first_slab(1, 0), top = (i64)group * FIXED;
  }
  const int done = (slab - first_slab(group, top)) * SLAB;
  top += done;
  if (done < rows) transpose_square(source + top * COLS, slabs + slab * COLS * SLAB, terms + top, greatest + group, rows - done);
}
