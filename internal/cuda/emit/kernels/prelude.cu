// What generated kernels need in place of CUDA's headers.

#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define INLINE static __device__ __forceinline__
#define UNROLL(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
#define INFINITE __uint_as_float(0x7f800000u)

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned short bf16;
typedef short f16;  // signed only so that overloads tell it from bf16
typedef unsigned char flag;
template <int EXPONENT> struct fp8 { unsigned char bits; };
typedef fp8<4> e4m3;
typedef fp8<5> e5m2;

extern __shared__ __align__(16) char dynamic_shared[];

INLINE unsigned pack(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE unsigned pack_f16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float widen_f16(f16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// These need sm_89. A pair's first is in its low byte, and packing saturates.
template <int E> INLINE unsigned short pack_fp8(float low, float high) {
  unsigned short pair;
  if constexpr (E == 4) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

template <int E> INLINE float widen_fp8(unsigned short pair, int which) {
  unsigned halves = __byte_perm(pair, 0, 0x1404);  // e5m2 is the high byte of a float16
  if constexpr (E == 4) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return widen_f16(halves >> which * 16);
}

INLINE float greater(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float lesser(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// It is sqrtf, bit for bit, without the branch for numbers that are tiny, infinite or negative.
INLINE float moderate_root(float x) {
  float inverse;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  float root = __fmul_rn(x, inverse);
  return fmaf(fmaf(-root, root, x), __fmul_rn(inverse, 0.5f), root);
}

INLINE float quick_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Waits for the kernel before, so that this one's launch can overlap its end. It must precede every access.
INLINE void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void barrier(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

INLINE unsigned shared_address(const void* p) { return (unsigned)__cvta_generic_to_shared(p); }

// Starts to copy 16 bytes to shared memory, or to clear them.
INLINE void start_copy(void* to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0)
               : "memory");
}

INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Orders this thread's accesses with those of the copy engine and the tensor cores, from sm_90 on.
INLINE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void load_matrices(unsigned (&r)[4], const bf16* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

INLINE void load_matrices_transposed(unsigned (&r)[4], const bf16* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

INLINE void multiply_16x8x16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }

// Integers wrap around.
INLINE float plus(float a, float b) { return a + b; }
INLINE double plus(double a, double b) { return a + b; }
INLINE int plus(int a, int b) { return (unsigned)a + b; }
INLINE i64 plus(i64 a, i64 b) { return (u64)a + b; }
INLINE bool plus(bool a, bool b) { return a | b; }
template <class T> INLINE T negate(T a) { return T(0 - (u64)a); }
template <class T> INLINE T quotient(T a, T b) { return b == 0 ? 0 : b == -1 ? negate(a) : a / b; }

template <class T> INLINE T whole_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 factor = base; exponent > 0; exponent >>= 1, factor *= factor)
    if (exponent & 1) result *= factor;
  return T(result);
}

// powf is off by a few units, even where float holds the result. A template is compiled only where it is used.
template <class T> static __device__ __noinline__ T wide_power(T x, T y) { return pow((double)x, (double)y); }
template <class T> INLINE T power(T x, T y) { return y == 2 ? __fmul_rn(x, x) : wide_power(x, y); }

// These saturate.
INLINE int to_int(float x) { return __float2int_rz(x); }
INLINE i64 to_i64(float x) { return x == x ? __float2ll_rz(x) : 0; }

INLINE float round_bf16(float x) { return __uint_as_float(pack(0, x)); }
INLINE float round_f16(float x) { return widen_f16(pack_f16(x, 0)); }
template <int E = 4> INLINE float round_e4m3(float x) { return widen_fp8<E>(pack_fp8<E>(x, 0), 0); }
template <int E = 5> INLINE float round_e5m2(float x) { return round_e4m3<E>(x); }
INLINE float quick_exp(float x) { return quick_exp2(x * 1.44269504f); }

// The relative error is below 4e-6.
INLINE float quick_tanh(float x) {
  float far = 1 - 2 * quick_reciprocal(1 + quick_exp2(x * 2.88539008f));
  return fabsf(x) < 0.06f ? x * (1 - 0.33333333f * x * x) : far;
}

INLINE int hash_bits(unsigned x, unsigned key) {
  x ^= key;
  x = (x ^ x >> 16) * HASH_FACTOR_1;
  x = (x ^ x >> 15) * HASH_FACTOR_2;
  return x ^ x >> 15;
}

template <class T> INLINE T get(const T* p) { return *p; }
INLINE float get(const bf16* p) { return __uint_as_float((unsigned)*p << 16); }
INLINE float get(const f16* p) { return widen_f16(*p); }
template <int E> INLINE float get(const fp8<E>* p) { return widen_fp8<E>(p->bits, 0); }
INLINE bool get(const flag* p) { return *p != 0; }
template <class T, class V> INLINE void put(T* p, V x) { *p = x; }
INLINE void put(bf16* p, float x) { *p = pack(x, 0); }
INLINE void put(f16* p, float x) { *p = pack_f16(x, 0); }
template <int E> INLINE void put(fp8<E>* p, float x) { p->bits = pack_fp8<E>(x, 0); }

// Element j of a run of words, and word i of a run of elements. The pointer only selects the type.
INLINE float element(const float*, const unsigned* w, int j) { return __uint_as_float(w[j]); }
INLINE int element(const int*, const unsigned* w, int j) { return w[j]; }
INLINE i64 element(const i64*, const unsigned* w, int j) { return w[2 * j] | (u64)w[2 * j + 1] << 32; }
INLINE bool element(const flag*, const unsigned* w, int j) { return w[j / 4] >> j % 4 * 8 & 0xff; }
INLINE float element(const bf16*, const unsigned* w, int j) {
  return __uint_as_float(j % 2 ? w[j / 2] & 0xffff0000u : w[j / 2] << 16);
}
INLINE float element(const f16*, const unsigned* w, int j) { return widen_f16(w[j / 2] >> j % 2 * 16); }
template <int E> INLINE float element(const fp8<E>*, const unsigned* w, int j) { return widen_fp8<E>(w[j / 4] >> j % 4 / 2 * 16, j % 2); }
INLINE unsigned word(float*, const float* x, int i) { return __float_as_uint(x[i]); }
INLINE unsigned word(int*, const int* x, int i) { return x[i]; }
INLINE unsigned word(i64*, const i64* x, int i) { return (u64)x[i / 2] >> i % 2 * 32; }
INLINE unsigned word(bf16*, const float* x, int i) { return pack(x[2 * i], x[2 * i + 1]); }
INLINE unsigned word(f16*, const float* x, int i) { return pack_f16(x[2 * i], x[2 * i + 1]); }
template <int E> INLINE unsigned word(fp8<E>*, const float* x, int i) {
  return pack_fp8<E>(x[4 * i], x[4 * i + 1]) | (unsigned)pack_fp8<E>(x[4 * i + 2], x[4 * i + 3]) << 16;
}
INLINE unsigned word(flag*, const bool* x, int i) {
  return x[4 * i] | x[4 * i + 1] << 8 | x[4 * i + 2] << 16 | x[4 * i + 3] << 24;
}

// The cache gives up the lines of a passing access first.
INLINE uint2 load_passing(const uint2* p) {
  uint2 r;
  asm volatile("ld.global.cs.v2.u32 {%0,%1}, [%2];" : "=r"(r.x), "=r"(r.y) : "l"(p) : "memory");
  return r;
}

INLINE uint4 load_passing(const uint4* p) {
  uint4 r;
  asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(p) : "memory");
  return r;
}

INLINE void store_passing(uint4* p, uint4 x) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(p), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

INLINE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// Loads W elements in the widest accesses that their size allows. They fill one word at least.
template <bool PASSING = false, int W, class V, class T> INLINE void load(V (&x)[W], const T* p) {
  constexpr int WORDS = W * sizeof(T) / 4;
  unsigned w[WORDS];
  if constexpr (WORDS == 1) {
    w[0] = *(const unsigned*)p;
  } else if constexpr (WORDS == 2) {
    uint2 r = PASSING ? load_passing((const uint2*)p) : *(const uint2*)p;
    w[0] = r.x, w[1] = r.y;
  } else {
    UNROLL(i, WORDS / 4) {
      // Two accesses share their lines, which must then stay.
      uint4 r = PASSING && WORDS == 4 ? load_passing((const uint4*)p) : ((const uint4*)p)[i];
      w[4 * i] = r.x, w[4 * i + 1] = r.y, w[4 * i + 2] = r.z, w[4 * i + 3] = r.w;
    }
  }
  UNROLL(j, W) x[j] = element(p, w, j);
}

template <bool PASSING = false, int W, class V, class T> INLINE void store(T* p, const V (&x)[W]) {
  constexpr int WORDS = W * sizeof(T) / 4;
  if constexpr (WORDS == 1) {
    *(unsigned*)p = word(p, x, 0);
  } else if constexpr (WORDS == 2) {
    *(uint2*)p = uint2{word(p, x, 0), word(p, x, 1)};
  } else {
    UNROLL(i, WORDS / 4) {
      uint4 w{word(p, x, 4 * i), word(p, x, 4 * i + 1), word(p, x, 4 * i + 2), word(p, x, 4 * i + 3)};
      if constexpr (PASSING) store_passing((uint4*)p + i, w);
      else ((uint4*)p)[i] = w;
    }
  }
}

// Adds to memory that other threads may be adding to.
template <int W> INLINE void add_to(float* p, const float (&x)[W]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (W == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(p), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
    return;
  }
#endif
  UNROLL(j, W) atomicAdd(p + j, x[j]);
}

// Its absolute error is below 1e-6. It is 7.1.26 of Abramowitz and Stegun.
INLINE float coarse_erf(float x) {
  float t = quick_reciprocal(1 + 0.3275911f * fabsf(x));
  float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return copysignf(1 - tail * quick_exp2(x * x * -1.44269504f), x);
}

// Its relative error is below 2e-6.
INLINE float quick_erf(float x) {
  float square = x * x, far = coarse_erf(x);
  return fabsf(x) < 0.2f ? x * (1.128379167f + square * (-0.376126389f + square * 0.1117f)) : far;
}

struct Sum {
  template <class T> INLINE T of(T a, T b) { return plus(a, b); }
};
struct Peak {
  template <class T> INLINE T of(T a, T b) { return greater(a, b); }
};

// Combines x over each aligned run of LANES lanes, a power of two.
template <class Op, int LANES, class T> INLINE T across_lanes(T x) {
  unsigned mask = ~0u;
  if constexpr (LANES < 32) mask = (1u << LANES) - 1 << (threadIdx.x & (32 - LANES));
  _Pragma("unroll") for (int d = 1; d < LANES; d *= 2) x = Op::of(x, (T)__shfl_xor_sync(mask, x, d));
  return x;
}

// Combines the values that each aligned run of WARPS warps left in parts.
template <class Op, int WARPS, class T> INLINE T across_warps(const T* parts, T identity) {
  parts += threadIdx.x / (32 * WARPS) * WARPS;
  if constexpr (WARPS > 4) {
    return across_lanes<Op, 32>(threadIdx.x % 32 < WARPS ? parts[threadIdx.x % 32] : identity);
  } else {
    T x = parts[0];
    UNROLL(i, WARPS - 1) x = Op::of(x, parts[i + 1]);
    return x;
  }
}

// Each of ROWS runs of LANES threads holds partial results for the same columns. This combines them, and writes the
// first count.
template <class Op, int ROWS, int LANES, int W, class T, class Out>
INLINE void fold_columns(Out* out, i64 count, const T (&part)[W]) {
  T* parts = (T*)dynamic_shared;
  __syncthreads();
  UNROLL(j, W) parts[threadIdx.x * W + j] = part[j];
  __syncthreads();
  for (int c = threadIdx.x; c < LANES * W && c < count; c += ROWS * LANES) {
    T x = parts[c];
    _Pragma("unroll 8") for (int r = 1; r < ROWS; r++) x = Op::of(x, parts[r * LANES * W + c]);
    put(out + c, x);
  }
}
