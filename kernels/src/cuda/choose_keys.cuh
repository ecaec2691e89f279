// choose_keys: the COUNT candidates that score best for a row, as a list of entries. `Rules` in
// ir/src/primitive/choose_keys.rs says what a candidate is, and how it scores.
//
// Buffers   out: f32 [rows, choices, LIST]: how many entries there are, those in order, and then zeros.
// Launch    One block for each row and choice. In a round each thread has one candidate, and a warp scores its 32 on tensor cores.
// Shape     Candidates that may yet be chosen wait in shared memory, in their order, so no buffer grows with the context. When
//           that is full, the best COUNT stay, and from then on only a candidate that beats the worst of those comes in.
// Oracle    The reference executor.

template <class S> struct ChooseKeys {
  using C = typename S::Cache;
  static constexpr u32 STRIPS = C::KEY_PITCH / STRIP;

  const Args& args;
  Shared& shared = block_shared();
  const u32 lane = thread_id() % 32, group = lane / 4, quad = lane % 4;
  const u32 pages = row_at(args, block_x()).pages, keys = row_at(args, block_x()).keys_end / C::EVERY;
  const u32 candidates = S::COMPETES ? divide_up(keys, S::GROUP) : keys / S::GROUP;
  const u64 own_list = u64(block_x()) * S::CHOICES + block_y();

  DEVICE void load_queries() const {
    constexpr u32 PIECES = C::KEY_PITCH / 8;
    for (u32 i = thread_id(); i < S::HEADS * PIECES; i += THREADS)
      ((uint4*)shared.queries)[i] = ((const uint4*)(S::queries(args) + (own_list * S::HEADS + i / PIECES) * S::PITCH))[i % PIECES];
    __syncthreads();
  }

  // What one head's product adds to a key's score. Heads past the last fill up the tensor core's operand, and add nothing.
  DEVICE float share(u32 head, float dot) const {
    if (head >= S::HEADS) return 0;
    return (S::WEIGHTS ? S::weights(args)[own_list * S::HEADS + head] : 1) * fmaxf(dot, S::RECTIFIES ? 0 : -infinity());
  }

  // The score of the key `within` each thread's own candidate. The warp's candidates start at `first`.
  DEVICE float score(u32 first, u32 within) const {
    float* const scores = shared.scores + thread_id() / 32 * 32;
#pragma unroll 2
    for (u32 eight = 0; eight < 32; eight += 8) {
      const u32 entry = lesser((first + eight + group) * S::GROUP + within, keys - 1);
      const u8* const page = cache_page<C>(args, S::cache(args), pages, entry, block_y() % C::HEADS);
      const uint4* const key = (const uint4*)((const u16*)page + entry % C::PAGE * C::KEY_PITCH) + quad;
      float totals[2] = {};
      for (u32 head = group; head < divide_up(S::HEADS, 16) * 16; head += 16) {
        auto query = [&](u32 own) { return (const uint4*)(shared.queries + lesser(own, S::HEADS - 1) * C::KEY_PITCH) + quad; };
        float dots[4] = {};
#pragma unroll 4
        for (u32 strip = 0; strip < STRIPS; strip++) mma_strip(dots, query(head)[4 * strip], query(head + 8)[4 * strip], key[4 * strip]);
#pragma unroll
        for (u32 i = 0; i < 4; i++) totals[i % 2] += share(head + i / 2 * 8, dots[i]);
      }
#pragma unroll
      for (u32 mask = 4; mask < 32; mask *= 2) totals[0] += across(totals[0], mask), totals[1] += across(totals[1], mask);
      if (group == 0) *(float2*)(scores + eight + 2 * quad) = {totals[0], totals[1]};
    }
    __syncwarp();
    const float own = scores[lane];
    __syncwarp();
    return own;
  }

  DEVICE bool is_among(u32 entry) const {
    const float* const list = S::among(args) + u64(block_x()) * S::AMONG;
    u32 low = 1, high = 1 + to_index(list[0], S::AMONG);
    while (low < high) {
      const u32 middle = (low + high) / 2;
      if (list[middle] == float(entry)) return true;
      if (list[middle] < float(entry)) low = middle + 1;
      else high = middle;
    }
    return false;
  }

  // Orders the candidates of a round: by score, and then the earlier first. The whole warp calls it.
  DEVICE u64 standing(u32 nth) const {
    u32 best = 0;
    for (u32 within = S::BY_BEST ? 0 : S::GROUP - 1; within < S::GROUP; within++) {
      const float own = score(nth - lane, within);
      if (nth * S::GROUP + within < keys) best = greater(best, rank(own));
      else if (!S::BY_BEST) best = rank(0);
    }
    if (S::AMONG && !is_among(nth * S::GROUP)) best = 0;
    if (nth + 1 <= S::FIRST || nth + S::LAST >= candidates) best = ~0u;
    return u64(best) << 32 | ~nth;
  }

  // Stores the standings that stay from the place `at` on, in the order of their threads. Gives the place after them.
  DEVICE u32 append(u32 at, bool stays, u64 standing) const {
    const Scan<u32> in_warp = warp_scan(u32(stays));
    if (lane == 0) shared.counts[thread_id() / 32] = in_warp.total;
    __syncthreads();
    u32 own = at + in_warp.before;
#pragma unroll
    for (u32 warp = 0; warp < WARPS; warp++) {
      if (warp < thread_id() / 32) own += shared.counts[warp];
      at += shared.counts[warp];
    }
    if (stays) shared.best[own] = standing;
    __syncthreads();
    return at;
  }

  // Keeps the best COUNT of so many that wait. Gives a standing that only those reach, which it finds bit by bit.
  DEVICE u64 thin_out(u32 waiting) const {
    u64 bar = 0;
#pragma unroll 1
    for (u64 bit = u64(1) << 63; bit; bit /= 2) {
      u32 reach = 0;
      for (u32 i = thread_id(); i < waiting; i += THREADS) reach += shared.best[i] >= (bar | bit);
      reach = block_fold(reach, shared.counts, Sum());
      if (reach >= S::COUNT) bar |= bit;
      if (reach == S::COUNT) break;
    }
    for (u32 base = 0, kept = 0; base < waiting; base += THREADS) {
      const u64 own = shared.best[lesser(base + thread_id(), waiting - 1)];
      kept = append(kept, base + thread_id() < waiting && own >= bar, own);
    }
    return bar;
  }

  // Leaves the chosen candidates in `best`.
  DEVICE void choose() const {
    load_queries();
    u64 bar = 0;
    u32 waiting = 0;
#pragma unroll 1
    for (u32 base = 0; base < candidates; base += THREADS) {
      const u64 own = standing(base + thread_id());
      waiting = append(waiting, base + thread_id() < candidates && own >= bar, own);
      const bool is_last = base + THREADS >= candidates;
      if (waiting > S::COUNT && (is_last || waiting + THREADS > S::ROOM)) bar = thin_out(waiting), waiting = S::COUNT;
    }
  }

  DEVICE void run() const {
    const bool takes_all = candidates <= S::COUNT;
    if (!takes_all) choose();
    // An unfinished group that is no candidate follows those that were chosen.
    auto group_at = [&](u32 place) { return takes_all ? place : place < S::COUNT ? ~u32(shared.best[place]) : candidates; };
    const u32 last_place = S::COMPETES ? S::COUNT - 1 : S::COUNT;
    const u32 length = takes_all ? keys : last_place * S::GROUP + lesser(keys - group_at(last_place) * S::GROUP, u32(S::GROUP));
    float* const out = S::output(args) + own_list * S::LIST;
    for (u32 i = thread_id(); i + 1 < S::LIST; i += THREADS) out[1 + i] = i < length ? float(group_at(i / S::GROUP) * S::GROUP + i % S::GROUP) : 0;
    if (thread_id() == 0) out[0] = float(length);
  }
};
