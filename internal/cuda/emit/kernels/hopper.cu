// The instructions of sm_90 that move and multiply whole tiles. Addresses in shared memory are 32-bit numbers here.
// hopper.go adds multiply.

struct alignas(64) Map { u64 words[16]; };

INLINE void start_gate(unsigned gate, int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(gate), "r"(arrivals) : "memory"); }
INLINE void arrive(unsigned gate) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(gate) : "memory"); }

INLINE void arrive_in(unsigned block, unsigned gate) {
  asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
               ::"r"(gate), "r"(block) : "memory");
}

// Arrives, and keeps the gate shut until copies have brought that many bytes.
INLINE void expect(unsigned gate, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(gate), "r"(bytes) : "memory");
}

// Waits for a gate's even or odd opening. A new gate counts as having had an odd one.
INLINE void await(unsigned gate, unsigned parity) {
  asm volatile("{ .reg .pred open; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1; @!open bra AGAIN; }"
               ::"r"(gate), "r"(parity) : "memory");
}

// A place in a ring of stages, and the parity of its gates' next opening.
template <int STAGES> struct Ring {
  unsigned at = 0, parity = 0;
  __device__ void advance() { if (++at == STAGES) at = 0, parity ^= 1; }
};

// Tells the compiler that a warp's threads all have the same number.
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }

INLINE void fetch_bytes(unsigned to, const void* from, int bytes, unsigned gate) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(gate) : "memory");
}

#define FETCH(rank, corner, cast, blocks) \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" cast " [%0], [%1, {" corner "}], [%6]" blocks ";" \
               ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(gate), "h"((short)((1 << BLOCKS) - 1)) : "memory")

// Starts to fetch the box at a corner of a map of 3 or 4 dimensions. So many BLOCKS of a cluster get it, and each its own gate's share.
template <int RANK = 3, int BLOCKS = 1> INLINE void fetch_box(unsigned to, const Map& map, int4 at, unsigned gate) {
  if constexpr (RANK == 4 && BLOCKS > 1) FETCH("4d", "%2, %3, %4, %5", ".multicast::cluster", ", %7");
  else if constexpr (RANK == 4) FETCH("4d", "%2, %3, %4, %5", "", "");
  else if constexpr (BLOCKS > 1) FETCH("3d", "%2, %3, %4", ".multicast::cluster", ", %7");
  else FETCH("3d", "%2, %3, %4", "", "");
}

#define SEND(verb, rank, corner, how) \
  asm volatile(verb ".async.bulk.tensor." rank ".global.shared::cta" how ".bulk_group [%0, {" corner "}], [%5]; cp.async.bulk.commit_group;" \
               ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from) : "memory")

// Starts to write a box, or to add it to what is there.
template <int RANK = 3, bool ADDS = false> INLINE void send_box(const Map& map, int4 at, unsigned from) {
  if constexpr (RANK == 4 && ADDS) SEND("cp.reduce", "4d", "%1, %2, %3, %4", ".add");
  else if constexpr (RANK == 4) SEND("cp", "4d", "%1, %2, %3, %4", "");
  else if constexpr (ADDS) SEND("cp.reduce", "3d", "%1, %2, %3", ".add");
  else SEND("cp", "3d", "%1, %2, %3", "");
}

// Waits until all but the last LEFT boxes that this thread sent have left shared memory.
template <int LEFT> INLINE void await_departures() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(LEFT) : "memory"); }
INLINE void await_deliveries() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

INLINE void store_matrices(unsigned row, const unsigned* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

INLINE void load_matrices_at(unsigned row, unsigned* r) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
}

INLINE float2 load_pair(unsigned from) {
  float2 r;
  asm volatile("ld.shared.v2.f32 {%0,%1}, [%2];" : "=f"(r.x), "=f"(r.y) : "r"(from) : "memory");
  return r;
}

// What a thread gives store_matrices and load_matrices_at for the i-th 16 columns of a box's first 16 rows.
INLINE unsigned matrix_row(int i) { return threadIdx.x % 16 * 128 + ((2 * i + threadIdx.x / 16 % 2) ^ threadIdx.x % 8) * 16; }

// A warp sends 16 rows of 64 columns through one of its BOXES boxes, which it must use in turn.
template <int BOXES> INLINE void send_rows(const Map& map, int x, int y, unsigned box, const unsigned (&pairs)[16]) {
  if (threadIdx.x % 32 == 0) await_departures<BOXES - 1>();
  __syncwarp();
  UNROLL(i, 4) store_matrices(box + matrix_row(i), pairs + 4 * i);
  fence_shared();
  __syncwarp();
  if (threadIdx.x % 32 == 0) send_box(map, {x, y}, box);
}

template <int N> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> INLINE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }

// Describes boxes of 64 columns, as a Map leaves them, to the tensor cores. Adding 1 moves it by 16 bytes.
INLINE u64 describe(unsigned first, int box_bytes) { return 0x4000004000000000ull | (u64)(box_bytes / 16) << 16 | (first & 0x3ffff) >> 4; }
// The same for a panel of fragments.cu.
INLINE u64 describe(const bf16* panel) { return describe(shared_address(panel), 1024); }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT> INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory"); }

// Keeps the compiler from moving uses of some sums past this point.
template <int N> INLINE void pin(float (&c)[N]) { UNROLL(i, N) asm volatile("" : "+f"(c[i])::"memory"); }
template <int N> INLINE void pin(unsigned (&c)[N]) { UNROLL(i, N) asm volatile("" : "+r"(c[i])::"memory"); }
template <int N> INLINE void pin(float (&c)[N][4]) { UNROLL(i, N) pin(c[i]); }

// Waits for all products. Their other results need only pin.
template <int N> INLINE void finish(float (&c)[N][4]) { await_products<0>(), pin(c); }

// Loads past the multiprocessor's own cache, which knows nothing of what the copy engine writes.
INLINE uint4 load_fresh(const void* p) {
  uint4 r;
  asm volatile("ld.global.cg.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(p) : "memory");
  return r;
}
