// Squares of 16 by 16 bfloat16s on tensor cores, and the tiles in shared memory that they come from.
//
// A warp holds a result of 16 rows as tensor cores do: in x[n][e], a lane has row lane/4 + e/2*8 and column
// 8n + lane%4*2 + e%2. A left operand is two such x[n] in pairs: word i has row lane/4 + i%2*8, in x[i/2].

typedef unsigned Fragment[4];

INLINE int lane() { return threadIdx.x % 32; }
// Through a shuffle the compiler learns that a warp's lanes agree on it, and branches cheaply.
INLINE int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
INLINE int column(int n, int e) { return 8 * n + lane() % 4 * 2 + e % 2; }
INLINE float half_of(unsigned pair, int e) { return __uint_as_float(e % 2 ? pair & 0xffff0000u : pair << 16); }
INLINE float element_of(const Fragment& a, int n, int e) { return half_of(a[n % 2 * 2 + e / 2], e); }

// Ends a group of copies. The other waits until at most PENDING groups are on their way.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

INLINE void start_word_copy(void* to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(present ? 4 : 0) : "memory");
}

INLINE unsigned transposed_8x8(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

INLINE char* room_for_panels() { return dynamic_shared + -shared_address(dynamic_shared) % 1024; }

// Rows of COLUMNS elements, padded so that eight in a row meet in no bank. With PANEL_ROWS they lie as Hopper's products want them
// instead: in panels of 64 columns, from a multiple of 1024 bytes on, with each row's pieces in an order of its own. Copies
// to those also ask less of the L2 cache.
template <int COLUMNS, class T = bf16, int PANEL_ROWS = 0> struct Tile {
  static constexpr int PER_COPY = 16 / sizeof(T), PITCH = COLUMNS + (PANEL_ROWS ? 0 : PER_COPY);
  T* start;

  __device__ __forceinline__ T* at(int row, int col) const {
    return PANEL_ROWS ? start + ((col >> 6) * PANEL_ROWS + row) * 64 + (col & 63 ^ (row & 7) * 8) : start + row * PITCH + col;
  }
  // The place of a lane's part of the first square, moved by whole blocks of 8 by 8 elements. Written so, most of it is constant.
  __device__ __forceinline__ T* moved(int row, int col, int down, int across) const {
    if (!PANEL_ROWS) return start + (row * PITCH + col) + 8 * (down * PITCH + across);
    return start + (row * 64 + (col ^ (row & 7) * 8) ^ (across & 7) * 8) + ((across >> 3) * PANEL_ROWS + 8 * down) * 64;
  }
  __device__ __forceinline__ T* down_first(int r, int c) const { return moved(lane() % 16, lane() / 16 * 8, 2 * r, 2 * c); }
  __device__ __forceinline__ T* across_first(int r, int c) const { return moved(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2 * 8, 2 * r, 2 * c); }
  __device__ __forceinline__ unsigned& pair(int r, int c) const { return *(unsigned*)moved(lane() / 4, lane() % 4 * 2, r, c); }

  // These read square (r, c) as an operand: as it is, or transposed.
  __device__ __forceinline__ void left(Fragment& a, int r, int c) const { load_matrices(a, down_first(r, c)); }
  __device__ __forceinline__ void left_turned(Fragment& a, int r, int c) const { load_matrices_transposed(a, across_first(r, c)); }
  __device__ __forceinline__ void right(Fragment& b, int r, int c) const { load_matrices_transposed(b, down_first(r, c)); }
  __device__ __forceinline__ void right_turned(Fragment& b, int r, int c) const { load_matrices(b, across_first(r, c)); }

  // These write a left operand as square (r, c).
  __device__ __forceinline__ void set(int r, int c, const Fragment& a) const {
    UNROLL(i, 4) pair(2 * r + i % 2, 2 * c + i / 2) = a[i];
  }
  __device__ __forceinline__ void set_turned(int r, int c, const Fragment& a) const {
    UNROLL(i, 4) pair(2 * r + i / 2, 2 * c + i % 2) = transposed_8x8(a[i]);
  }

  // Deals ROWS rows among THREADS threads, in pieces of 16 bytes if WIDE, and otherwise of one element. It calls
  // visit(row, column, place, offset), where the offset is in a matrix with this stride.
  template <int ROWS, int THREADS, bool WIDE, class Visit> __device__ __forceinline__ void each_piece(i64 stride, Visit visit) const {
    constexpr int UNIT = WIDE ? PER_COPY : 1, UNITS = COLUMNS / UNIT, AT_ONCE = THREADS / UNITS;
    if constexpr (WIDE && THREADS % UNITS == 0) {
      int r = threadIdx.x / UNITS, c = threadIdx.x % UNITS * UNIT;
      i64 offset = r * stride + c;
      UNROLL(i, (ROWS + AT_ONCE - 1) / AT_ONCE) {
        T* place = AT_ONCE % 8 ? at(r + i * AT_ONCE, c) : at(r, c) + i * AT_ONCE * (PANEL_ROWS ? 64 : PITCH);
        if (ROWS % AT_ONCE == 0 || r + i * AT_ONCE < ROWS) visit(r + i * AT_ONCE, c, place, offset);
        offset += AT_ONCE * stride;
      }
    } else {
      _Pragma("unroll 2") for (unsigned i = threadIdx.x; i < ROWS * UNITS; i += THREADS) {
        int r = i / UNITS, c = i % UNITS * UNIT;
        visit(r, c, at(r, c), r * stride + c);
      }
    }
  }

  // Starts to fetch the first rows and columns of a matrix. The rest of ROWS rows becomes zeros.
  template <int ROWS, int THREADS, bool WIDE> __device__ __forceinline__ void fetch(const T* from, i64 stride, int rows, int columns) const {
    each_piece<ROWS, THREADS, WIDE>(stride, [&](int r, int c, T* place, i64 offset) {
      bool present = r < rows && c < columns;
      if (WIDE) start_copy(place, from + offset, present);
      else *place = present ? from[offset] : 0;
    });
  }

  // Writes them. A thread has the pieces that it has in fetch, which may follow with no barrier.
  template <int ROWS, int THREADS, bool WIDE> __device__ __forceinline__ void drain(T* to, i64 stride, int rows, int columns) const {
    each_piece<ROWS, THREADS, WIDE>(stride, [&](int r, int c, T* place, i64 offset) {
      if (r >= rows || c >= columns) return;
      if (WIDE) *(uint4*)(to + offset) = *(const uint4*)place;
      else to[offset] = *place;
    });
  }
};

// Adds a product to square n of a result.
template <int N> INLINE void add_product(float (&x)[N][4], int n, const Fragment& a, const Fragment& b) {
  multiply_16x8x16(x[2 * n], a, b[0], b[1]);
  multiply_16x8x16(x[2 * n + 1], a, b[2], b[3]);
}

// Rounds square n of a result into a left operand.
template <int N> INLINE void round_square(Fragment& a, const float (&x)[N][4], int n) {
  UNROLL(i, 4) a[i] = pack(x[2 * n + i / 2][i % 2 * 2], x[2 * n + i / 2][i % 2 * 2 + 1]);
}
