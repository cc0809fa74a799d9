// The gated delta rule in chunks, on tensor cores, after delta.cu and fragments.cu. This file has what all its kernels
// share. Given: KEY and VALUE, the sizes of heads, and KEYS and VALUES, which pad them to panels; SCALE; STARTS, STATE and BACKWARD; and
// WIDE, whether rows start at multiples of 16 bytes.
//
// An example is cut into chunks from its own start, so no number of one, not even a NaN, meets another's. With S the state
// before a chunk, a row for each token, and the gates as diagonal matrices:
//
//   D[i,j] = what is left at token i of what token j wrote;   kept[i] = the same of S;   left[j] = D[last,j]
//   G = D K Kᵀ, below the diagonal;   N = (I + G beta)⁻¹ G;   P = SCALE D Q Kᵀ, down from the diagonal
//   R = V - kept K S;   L = R - N beta R, what the state lacks of each value;   U = beta L, what the tokens write
//   Out = SCALE kept Q S + P U;   S' = kept[last] S + Kᵀ left U
//
// Only the last two lines need the chunk before. Sums are float32, and so is the state as it is carried.

constexpr int CHUNK = 64, SQUARES = CHUNK / 16;
constexpr float LOG2_E = 1.44269504f, FORGOTTEN = -128;  // a binary logarithm whose power is flushed to zero

// Some columns of a chunk, in shared memory.
template <int COLUMNS> struct Held : Tile<COLUMNS, bf16, CHUNK> {
  __device__ __forceinline__ bf16* end() const { return this->start + CHUNK * COLUMNS; }
  __device__ __forceinline__ Held<64> panel(int n) const { return {{this->start + CHUNK * 64 * n}}; }
};

// Some tokens of one example. They are numbered through all rows.
struct __align__(16) Run {
  int first, count;
  int before, after;  // the slots of the state before them and of the gradient of that after them; negative for zeros
};

struct Counts { int examples, chunks; };

enum Gate { BETA, KEPT, LEFT, LOG_KEPT, GATES };

struct Workspace {
  Counts* counts;
  Run *examples, *chunks;  // the longest examples come first
  float* gates;            // [head, Gate, token]
  bf16* triangles;         // [head, token, 2, CHUNK]: Nᵀ and Pᵀ, without their squares of zeros
  bf16* lack;              // L, shaped as dv
  bf16 *states, *dstates;  // [slot, head, VALUES/16, KEYS/16]: the words of left operands, each for all lanes
};

typedef ProblemWith<Workspace> Problem;

INLINE int tokens_of(const Problem& p) { return p.batch * p.positions; }

// The chunks that follow another start at least CHUNK tokens apart, which bounds the slots however many examples there are.
// After those come the slots for the ends of rows.
INLINE Run chunk_of(const Run& example, int index) {
  int first = example.first + index * CHUNK, rest = example.count - index * CHUNK;
  return {first, lesser(rest, CHUNK), index ? first / CHUNK : example.before, rest > CHUNK ? first / CHUNK + 1 : example.after};
}

// Where one head's tensors have a run's first token.
struct Head {
  const Problem& p;
  int h, b, t, first;

  __device__ __forceinline__ Head(const Problem& p, int h, const Run& run)
      : p(p), h(h), b(run.first / (unsigned)p.positions), t(run.first - b * (int)p.positions), first(run.first) {}

  __device__ __forceinline__ i64 in(const Strides& s, int head) const { return b * s.batch + t * s.position + head * s.head; }
  __device__ __forceinline__ int key_head() const { return h / ((unsigned)p.heads / (unsigned)p.key_heads); }
  __device__ __forceinline__ const bf16* q() const { return p.q + in(p.at_q, key_head()); }
  __device__ __forceinline__ const bf16* k() const { return p.k + in(p.at_k, key_head()); }
  __device__ __forceinline__ const bf16* v() const { return p.v + in(p.at_v, h); }
  __device__ __forceinline__ bf16* out() const { return p.out + in(p.at_out, h); }
  __device__ __forceinline__ i64 dense(int token) const { return (first + token) * p.heads + h; }
  __device__ __forceinline__ float* gate(int which) const { return p.work.gates + (i64)(h * GATES + which) * tokens_of(p) + first; }
  __device__ __forceinline__ bf16* triangles() const { return p.work.triangles + ((i64)h * tokens_of(p) + first) * 2 * CHUNK; }
  __device__ __forceinline__ i64 slot(int n) const { return (n * p.heads + h) * VALUES * KEYS; }

  // Starts to fetch the gates of count tokens from one on, and zeros for the rest of a chunk.
  template <int THREADS> __device__ __forceinline__ void fetch_gates(float* to, int from, int count) const {
    UNROLL(n, (GATES * CHUNK + THREADS - 1) / THREADS) {
      unsigned i = n * THREADS + threadIdx.x;
      if (GATES * CHUNK % THREADS == 0 || i < GATES * CHUNK) start_word_copy(to + i, gate(i / CHUNK) + from + i % CHUNK, i % CHUNK < count);
    }
  }
};

// Each lane has two neighbours of a chunk's numbers. This returns the sum of those in the lanes before it, or after it.
template <bool AFTER> INLINE float sum_beyond(float pair) {
  auto from = [](float x, int distance) {
    int other = AFTER ? lane() + distance : lane() - distance;
    x = __shfl_sync(~0u, x, other & 31);
    return (unsigned)other < 32 ? x : 0;
  };
  UNROLL(i, 5) pair += from(pair, 1 << i);
  return from(pair, 1);
}
