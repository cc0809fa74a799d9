// The products of sm_90 on panels, after fragments.cu. Four warps multiply together, read shared memory once for all, and do not wait.

#define SUMS_4(x, n) "+f"(x[n][0]), "+f"(x[n][1]), "+f"(x[n][2]), "+f"(x[n][3])
#define SUMS_16(x, n) SUMS_4(x, n), SUMS_4(x, n + 1), SUMS_4(x, n + 2), SUMS_4(x, n + 3)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define MULTIPLY(columns) "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 "

// Describes a panel to the tensor cores: eight rows take 1024 bytes, and are shuffled in 128. Adding 1 moves it by 16 bytes.
INLINE u64 describe(const bf16* panel) { return 1ull << 62 | 64ull << 32 | 64 << 16 | shared_address(panel) >> 4 & 0x3fff; }

template <int ADDS, int N> INLINE void multiply_shared(float (&s)[N][4], u64 a, u64 b) {
  asm volatile("" ::: "memory");
  if constexpr (N == 4) asm volatile(MULTIPLY(32) "{" FIRST_16 "}, %16, %17, %18, 1, 1, 0, 0;" : SUMS_16(s, 0) : "l"(a), "l"(b), "n"(ADDS));
  if constexpr (N == 8) asm volatile(MULTIPLY(64) "{" FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;" : SUMS_16(s, 0), SUMS_16(s, 4) : "l"(a), "l"(b), "n"(ADDS));
  if constexpr (N == 16)
    asm volatile(MULTIPLY(128) "{" FIRST_64 "}, %64, %65, %66, 1, 1, 0, 0;"
                 : SUMS_16(s, 0), SUMS_16(s, 4), SUMS_16(s, 8), SUMS_16(s, 12) : "l"(a), "l"(b), "n"(ADDS));
}

// Adds a times 16 rows of a panel to 64 columns of x; or if TURNED, a times 16 of its columns, transposed.
template <bool TURNED, int N> INLINE void multiply_panel(float (&x)[N][4], int n, const Fragment& a, u64 b) {
  asm volatile(MULTIPLY(64) "{" FIRST_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, %37;"
               : SUMS_16(x, 8 * n), SUMS_16(x, 8 * n + 4) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TURNED ? 0 : 1));
}

INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// These keep the compiler from moving what writes or reads some registers past this point.
template <int N> INLINE void pin(float (&x)[N][4]) {
  UNROLL(n, N) asm volatile("" : SUMS_4(x, n)::"memory");
}
INLINE void pin(Fragment& a) { asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory"); }

template <int N> INLINE void finish(float (&x)[N][4]) { await_products(), pin(x); }
