// Causal attention on packed examples, after hopper.cu and examples.cu. Given: D, HEADS, GROUP, SCALE, KIND, and the sizes that
// packed.go writes.
//
// A block takes items of work until none is left. One thread fetches for two teams of four warps. Each team owns 64 rows, and a ring of
// stages streams the other side's tiles past both. By queries, the teams have two heads that share their keys. By keys, they have
// neighbouring keys. No sum is shared between blocks, so results repeat.

enum { FORWARD, BY_QUERIES, BY_KEYS };
constexpr int BOX = 64 * 128, TILE = D / 64 * BOX, SENT_BOX = 16 * 128, NOTES = 2 * 64 * 4, PAIRS = (GROUP + 1) / 2;
constexpr float SCALE2 = SCALE * 1.44269504f;

struct Problem {
  void* of[ADDRESSES];
  u64 rows;
  Map owned[OWNED], streamed[2], results[KIND == BY_KEYS ? 2 : 1];
};

struct Item {
  int top, head;    // the first row, or -1 after the last item; the number of a pair of heads, or by keys a key head
  int first, last;  // the rows at which the first and last streamed tiles start
};

// A desk holds an item, and the tiles that the teams own in it.
struct Room {
  unsigned first = (shared_address(dynamic_shared) + 1023) & ~1023;
  __device__ unsigned owned(int desk, int team, int i) const { return first + ((2 * desk + team) * OWNED + i) * TILE; }
  __device__ unsigned stage(int i) const { return owned(DESKS, 0, 0) + 2 * i * TILE; }
  __device__ unsigned box(int i) const { return stage(STAGES) + i * SENT_BOX; }
  __device__ unsigned notes(int i) const { return box(8 * BOXES) + i * NOTES; }
  __device__ unsigned item(int desk) const { return notes(KIND == BY_KEYS ? STAGES : 0) + desk * sizeof(Item); }
  // The gates of the desks come after those of the stages.
  __device__ unsigned full(int i) const { return item(DESKS) + 16 * i; }
  __device__ unsigned empty(int i) const { return full(i) + 8; }
  template <class T> __device__ T* at(unsigned address) const { return (T*)(dynamic_shared + (address - shared_address(dynamic_shared))); }
};

// With an odd group, both teams take its last head.
INLINE int head_of(int pair, int team) { return pair / PAIRS * GROUP + lesser(pair % PAIRS * 2 + team, GROUP - 1); }
INLINE float* notes_of(const Survey& s, int head, int top) { return s.notes + ((i64)(top / 64) * HEADS + head) * 128; }

INLINE void fetch_tile(unsigned to, const Map& map, int head, int top, unsigned gate) {
  UNROLL(i, D / 64) fetch_box(to + i * BOX, map, {head * D + 64 * i, top}, gate);
}

INLINE void fetch_items(const Problem& p, const Room& room, const Survey& s) {
  constexpr unsigned SIDE = KIND == BY_KEYS ? HEADS / GROUP : HEADS / GROUP * PAIRS, IN_TILE = KIND == BY_KEYS ? SIDE : 2 * SIDE;
  int rows = p.rows;
  Ring<STAGES> ring;
  Ring<DESKS> desk;
  auto stream = [&](int head, int top) {
    unsigned full = room.full(ring.at);
    await(room.empty(ring.at), ring.parity ^ 1);
    expect(full, 2 * TILE + (KIND == BY_KEYS ? NOTES : 0));
    UNROLL(i, 2) fetch_tile(room.stage(ring.at) + i * TILE, p.streamed[i], head, top, full);
    if (KIND == BY_KEYS) fetch_bytes(room.notes(ring.at), notes_of(s, head, top), NOTES, full);
    ring.advance();
  };
  for (unsigned n = blockIdx.x; n < (rows + 127) / 128 * IN_TILE; n = gridDim.x + atomicAdd(s.counters + (KIND == BY_KEYS), 1)) {
    Item item = {int(128 * s.order[n / IN_TILE] + n % IN_TILE / SIDE * 64), int(n % SIDE)};
    if (item.top >= rows) continue;
    if (KIND == BY_KEYS) item.first = item.top, item.last = (s.reach[lesser(item.top + 127, rows - 1)].y - 1) & ~63;
    else item.first = s.reach[item.top].x & ~63, item.last = item.top;
    unsigned own = room.full(STAGES + desk.at);
    await(room.empty(STAGES + desk.at), desk.parity ^ 1);
    *room.at<Item>(room.item(desk.at)) = item;
    expect(own, 2 * OWNED * TILE);
    UNROLL(team, 2) UNROLL(i, OWNED) {
      if (KIND == BY_KEYS) fetch_tile(room.owned(desk.at, team, i), p.owned[i], item.head, item.top + 64 * team, own);
      else fetch_tile(room.owned(desk.at, team, i), p.owned[i], head_of(item.head, team), item.top, own);
    }
    desk.advance();
    for (int top = item.last; top >= item.first; top -= 64) {
      if (KIND == BY_KEYS) _Pragma("unroll 1") for (int i = 0; i < GROUP; i++) stream(item.head * GROUP + i, top);
      else stream(item.head / PAIRS, top);
    }
  }
  await(room.empty(STAGES + desk.at), desk.parity ^ 1);
  room.at<Item>(room.item(desk.at))->top = -1;
  arrive(room.full(STAGES + desk.at));
}

// A thread has two rows of a team's tile, 8 apart. Element i of its sums is in row i / 2 % 2 of them.
struct Team {
  const Problem& p;
  const Room& room;
  const Survey& survey;
  int warp, lane = threadIdx.x % 32, team = warp / 4, row = warp % 4 * 16 + lane / 4;
  Ring<STAGES> ring;
  Ring<DESKS> desk;
  unsigned sent = 0;
  Item item;

  __device__ __forceinline__ bool begin() {
    await(room.full(STAGES + desk.at), desk.parity);
    item = *room.at<Item>(room.item(desk.at));
    item.top = uniform(item.top), item.first = uniform(item.first), item.last = uniform(item.last);
    return item.top >= 0;
  }

  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    if (lane == 0) arrive(room.empty(stage));
  }

  __device__ __forceinline__ unsigned next_stage() const {
    await(room.full(ring.at), ring.parity);
    return room.stage(ring.at);
  }

  __device__ __forceinline__ void end_stage() { release(ring.at), ring.advance(); }
  __device__ __forceinline__ void end_item() { release(STAGES + desk.at), desk.advance(); }
  __device__ __forceinline__ unsigned owned(int i) const { return room.owned(desk.at, team, i); }

  // Hides the scores of each row outside a range of columns.
  __device__ __forceinline__ void hide(float (&s)[32], int first0, int end0, int first1, int end1) const {
    if (greater(first0, first1) <= 0 && lesser(end0, end1) >= 64) return;
    UNROLL(i, 32) {
      int first = i & 2 ? first1 : first0, end = i & 2 ? end1 : end0;
      if ((unsigned)(i / 4 * 8 + i % 2 + lane % 4 * 2 - first) >= (unsigned)(end - first)) s[i] = -INFINITE;
    }
  }

  __device__ __forceinline__ void send(const Map& map, int head, int top, const float (&sums)[D / 2], float factor0, float factor1) {
    UNROLL(i, D / 64) {
      unsigned pairs[16];
      UNROLL(j, 16) pairs[j] = pack(sums[32 * i + 2 * j] * (j % 2 ? factor1 : factor0), sums[32 * i + 2 * j + 1] * (j % 2 ? factor1 : factor0));
      send_rows<BOXES>(map, head * D + 64 * i, top + warp % 4 * 16, room.box(BOXES * warp + sent++ % BOXES), pairs);
    }
  }
};

// Starts to multiply a team's rows by the transpose of a tile. The rows stay in shared memory: CUDA 13.0's assembler lets a later
// product of the same shape overwrite an operand that a loop keeps in registers.
INLINE void compare(float (&s)[32], unsigned own, unsigned tile) {
  UNROLL(k, D / 16) multiply<64, 0>(s, describe(own, 16) + k / 4 * (BOX / 16) + k % 4 * 2, describe(tile, 16) + k / 4 * (BOX / 16) + k % 4 * 2, k > 0);
  end_products();
}

struct Weights {
  unsigned pairs[16];
  __device__ __forceinline__ Weights(const float (&s)[32]) {
    UNROLL(j, 16) pairs[j] = pack(s[2 * j], s[2 * j + 1]);
    pin(pairs);
  }
};

INLINE void add_weighted(float (&sums)[D / 2], const Weights& w, unsigned tile) {
  pin(sums);
  begin_products();
  UNROLL(k, 4) multiply<D, 1>(sums, w.pairs + 4 * k, describe(tile, BOX) + 128 * k);
  end_products();
}

INLINE void forward(Team& t) {
  int head = head_of(t.item.head, t.team), query = t.item.top + t.row;
  int firsts[2] = {t.survey.reach[query].x, t.survey.reach[query + 8].x};
  float out[D / 2] = {}, peak[2] = {-INFINITE, -INFINITE}, total[2] = {};
  _Pragma("unroll 1") for (int left = t.item.last; left >= t.item.first; left -= 64) {
    unsigned keys = t.next_stage();
    float s[32];
    begin_products();
    compare(s, t.owned(0), keys);
    await_products<0>(), pin(s);
    t.hide(s, firsts[0] - left, query + 1 - left, firsts[1] - left, query + 9 - left);
    // The first tile has each query's own key.
    float top[2] = {peak[0], peak[1]}, shrink[2];
    UNROLL(i, 32) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], s[i]);
    UNROLL(h, 2) {
      top[h] = across_lanes<Peak, 4>(top[h]);
      shrink[h] = quick_exp2((peak[h] - top[h]) * SCALE2);
      peak[h] = top[h], total[h] *= shrink[h];
    }
    UNROLL(i, 32) s[i] = quick_exp2(s[i] * SCALE2 - top[i / 2 % 2] * SCALE2), total[i / 2 % 2] += s[i];
    UNROLL(i, D / 2) out[i] *= shrink[i / 2 % 2];
    add_weighted(out, s, keys + TILE);
    await_products<0>(), pin(out);
    t.end_stage();
  }
  t.end_item();
  UNROLL(h, 2) {
    total[h] = across_lanes<Sum, 4>(total[h]);
    if (t.lane % 4 == 0 && query + 8 * h < t.p.rows) ((float*)t.p.of[STATS])[(i64)(query + 8 * h) * HEADS + head] = peak[h] * SCALE + __logf(total[h]);
  }
  t.send(t.p.results[0], head, t.item.top, out, quick_reciprocal(total[0]), quick_reciprocal(total[1]));
}

INLINE void by_queries(Team& t) {
  int head = head_of(t.item.head, t.team), query = t.item.top + t.row;
  int firsts[2] = {t.survey.reach[query].x, t.survey.reach[query + 8].x};
  float stats[2], dot[2] = {};
  UNROLL(h, 2) stats[h] = query + 8 * h < t.p.rows ? ((float*)t.p.of[STATS])[(i64)(query + 8 * h) * HEADS + head] * 1.44269504f : 0;
  UNROLL(k, D / 16) {
    unsigned dout[4], out[4], place = k / 4 * BOX + t.warp % 4 * SENT_BOX + matrix_row(k % 4);
    load_matrices_at(t.owned(1) + place, dout), load_matrices_at(t.owned(2) + place, out);
    UNROLL(i, 8) dot[i / 2 % 2] += element((bf16*)0, dout, i) * element((bf16*)0, out, i);
  }
  UNROLL(h, 2) {
    dot[h] = across_lanes<Sum, 4>(dot[h]);
    if (t.lane % 4 < 2) notes_of(t.survey, head, t.item.top)[t.lane % 2 * 64 + t.row + 8 * h] = t.lane % 2 ? dot[h] : stats[h];
  }
  float dq[D / 2] = {};
  _Pragma("unroll 1") for (int left = t.item.last; left >= t.item.first; left -= 64) {
    unsigned keys = t.next_stage();
    float s[32], slope[32];
    begin_products();
    compare(s, t.owned(0), keys), compare(slope, t.owned(1), keys + TILE);
    await_products<1>(), pin(s);
    t.hide(s, firsts[0] - left, query + 1 - left, firsts[1] - left, query + 9 - left);
    UNROLL(i, 32) s[i] = quick_exp2(s[i] * SCALE2 - stats[i / 2 % 2]);
    await_products<0>(), pin(slope);
    UNROLL(i, 32) s[i] *= slope[i] - dot[i / 2 % 2];
    add_weighted(dq, s, keys);
    await_products<0>(), pin(dq);
    t.end_stage();
  }
  t.end_item();
  t.send(t.p.results[0], head, t.item.top, dq, SCALE, SCALE);
}

INLINE void by_keys(Team& t) {
  constexpr bool OVERLAPS = D == 64;  // larger heads leave no registers to work beside a product
  int top = t.item.top + 64 * t.team, key = top + t.row;
  int ends[2] = {t.survey.reach[key].y, t.survey.reach[key + 8].y}, end = uniform(t.survey.reach[lesser(top + 63, (int)t.p.rows - 1)].y);
  float dk[D / 2] = {}, dv[D / 2] = {};
  _Pragma("unroll 1") for (int n = ((t.item.last - t.item.first) / 64 + 1) * GROUP - 1; n >= 0; n--, t.end_stage()) {
    int left = t.item.first + (unsigned)n / GROUP * 64;
    unsigned queries = t.next_stage();
    if (left < top || left >= end) continue;
    float2 notes[8];
    auto read_notes = [&](int first) { UNROLL(i, 8) notes[i] = load_pair(t.room.notes(t.ring.at) + 4 * (first + 8 * i + t.lane % 4 * 2)); };
    auto note = [&](int i) { return i % 2 ? notes[i / 4].y : notes[i / 4].x; };
    float s[32], slope[32];
    begin_products();
    compare(s, t.owned(0), queries), compare(slope, t.owned(1), queries + TILE);
    read_notes(0);
    await_products<1>(), pin(s);
    t.hide(s, key - left, ends[0] - left, key + 8 - left, ends[1] - left);
    UNROLL(i, 32) s[i] = quick_exp2(s[i] * SCALE2 - note(i));
    read_notes(64);
    await_products<0>(), pin(slope);
    if (OVERLAPS) add_weighted(dv, s, queries + TILE);
    UNROLL(i, 32) slope[i] = s[i] * (slope[i] - note(i));
    Weights slopes(slope);
    if (!OVERLAPS) add_weighted(dv, s, queries + TILE);
    add_weighted(dk, slopes, queries);
    await_products<0>(), pin(dk), pin(dv);
  }
  t.end_item();
  t.send(t.p.results[0], t.item.head, top, dk, SCALE, SCALE);
  t.send(t.p.results[KIND == BY_KEYS], t.item.head, top, dv, 1, 1);
}

INLINE void attend(const Problem& p) {
  Room room;
  Survey survey(p.of[ADDRESSES - 1], p.rows);
  int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    UNROLL(i, STAGES + DESKS) start_gate(room.full(i), 1), start_gate(room.empty(i), 8);
    fence_shared();
  }
  __syncthreads();
  take_turn();
  if (warp >= 8) {
    give_registers<BLOCKS == 1 ? 40 : 32>();
    if (threadIdx.x == 256) fetch_items(p, room, survey);
    return;
  }
  take_registers<BLOCKS == 1 ? 232 : 104>();
  Team t{p, room, survey, warp};
  while (t.begin()) {
    if constexpr (KIND == FORWARD) forward(t);
    else if constexpr (KIND == BY_QUERIES) by_queries(t);
    else by_keys(t);
  }
  if (t.lane == 0) await_deliveries();
}
