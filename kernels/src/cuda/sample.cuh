// sample: one row's token. cpu/sample.rs has the definition.
//
// Launch    One warp for each group of logits; y is the row. 512 threads.
// Numerics  Thresholds come from a radix search with integer sums, so no result depends on the order of atomics.
// Shape     From the survey, each block knows the best logit and a bound on the k-th. It adds to the row's candidates
//           those of its own tokens that the filters may keep, and the last block to arrive chooses among them. If they
//           overflow their room, that block goes through all the logits in their place.

// Adds to a 64-bit sum in two words. Shared memory has no 64-bit atomic addition, and a loop would stand in for it.
DEVICE void add_wide(u32* words, u64 more) {
  const u32 low = u32(more), before = atomicAdd(words, low), high = u32(more >> 32) + (before + low < before);
  if (high > 0) atomicAdd(words + 1, high);
}

template <class S> struct Sampler {
  using L = Logits<S>;
  // A token this far below the best has no mass, and no noise could lift it.
  static constexpr float REACH = -22;
  // The words of a row's counters.
  static constexpr u32 ARRIVED = 0, COUNT = 1, MASS = 2;
  // The candidates that a thread of the last block loads before it looks at any.
  static constexpr u32 IN_FLIGHT = 4;

  const Args& args;
  const L logits;
  const Row& row = logits.row;
  Shared& shared = block_shared();
  u32* const counters = S::counters(args) + block_y() * S::COUNTERS;
  u64* const candidates = S::candidates(args) + u64(block_y()) * S::ROOM;
  const float temperature = row.temperature;
  const bool has_top_k = row.top_k > 0 && row.top_k < S::SCORED, has_top_p = row.top_p < 1;
  float best = 0;
  // For the last block: the count of candidates, and the one that this thread comes to first.
  u32 count = 0;
  u64 first_candidate = 0;

  DEVICE Sampler(const Args& args) : args(args), logits(args) {}

  DEVICE float scaled(float logit) const { return (logit - best) / temperature; }
  DEVICE bool is_in_reach(float logit, u32 floor) const { return rank(logit) >= floor && scaled(logit) > REACH; }
  DEVICE u64 mass(float logit) const { return u64(expf(scaled(logit)) * 4294967296.0f); }
  DEVICE bool passes_min_p(float logit) const { return expf(scaled(logit)) >= row.min_p; }

  DEVICE static u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
  // The token's place in the draw, by its logit and its Gumbel noise.
  DEVICE u64 drawn(float logit, u32 token) const {
    const u64 seed = mix((u64(row.seed_high) << 32 | row.seed_low) + 0x9e3779b97f4a7c15);
    const float uniform = (float(mix(seed ^ mix(u64(row.noise_position) << 32 | token)) >> 41) + 0.5f) / 8388608;
    return ranked(scaled(logit) + -logf(-logf(uniform)), token);
  }

  // Finds the highest bin at which the bins from the top down reach `needed`, or else bin 0. One warp runs it.
  DEVICE void choose_bin(u64 needed) const {
    const u32 top_bin = 255 - thread_id() * 8;
    auto bin_at = [&](u32 bin) { return u64(shared.bins[bin][1]) << 32 | shared.bins[bin][0]; };
    u64 own = 0;
#pragma unroll
    for (u32 nth = 0; nth < 8; nth++) own += bin_at(top_bin - nth);
    u64 above = warp_scan(own).before;
    if (above >= needed || (above + own < needed && thread_id() < 31)) return;
    u32 bin = top_bin;
    for (; bin > top_bin - 7 && above + bin_at(bin) < needed; bin--) above += bin_at(bin);
    shared.bin = bin;
    shared.needed = needed - above;
  }

  // The highest rank at which the weights from the top down reach `needed`, to so many bytes and rounded down.
  // `each` gives its argument every rank that counts, with its weight.
  template <u32 BYTES, class Each> DEVICE u32 threshold(u64 needed, Each each) const {
    u32 found = 0;
#pragma unroll 1
    for (u32 byte = 0; byte < BYTES; byte++) {
      const u32 shift = 24 - 8 * byte;
      static_assert(THREADS == 2 * 256);
      shared.bins[thread_id() / 2][thread_id() % 2] = 0;
      __syncthreads();
      each([&](u32 rank, u64 weight) {
        if ((rank ^ found) >> shift >> 8 == 0) add_wide(shared.bins[rank >> shift & 255], weight);
      });
      __syncthreads();
      if (thread_id() < 32) choose_bin(needed);
      __syncthreads();
      found |= shared.bin << shift;
      needed = shared.needed;
    }
    return found;
  }

  // The k-th best token is no worse than the k-th best top.
  DEVICE u32 bound_top_k() const {
    if (!has_top_k || row.top_k > L::GROUPS) return 0;
    return threshold<2>(row.top_k, [&](auto add) {
      for (u32 group = thread_id(); group < L::GROUPS; group += THREADS) add(u32(logits.tops[group] >> 32), 1);
    });
  }

  // One thread's tokens, with a bit for each of them that is still kept.
  struct Own {
    float logits[L::OWN];
    u32 tokens[L::OWN], kept = 0;
    DEVICE bool keeps(u32 nth) const { return kept >> nth & 1; }
  };

  // For top-p alone. Adds the block's mass to the row's, and drops tokens so light that all such together have less
  // than top-p leaves out: its cut comes before them.
  DEVICE void drop_light(Own& own) const {
    const u64 light = u64((1 - row.top_p) * (2147483648.0f / S::SCORED));
    u64 total = 0;
#pragma unroll
    for (u32 nth = 0; nth < L::OWN; nth++) {
      if (!own.keeps(nth)) continue;
      total += mass(own.logits[nth]);
      if (mass(own.logits[nth]) < light || !passes_min_p(own.logits[nth])) own.kept ^= 1 << nth;
    }
    total = block_fold(total, shared.scratch, Sum());
    if (thread_id() == 0) add_wide(counters + MASS, total);
  }

  // With neither top-k nor top-p, no token but the block's winner can win.
  DEVICE void drop_losers(Own& own) const {
    u64 winner = 0;
    u32 kept = 0;
#pragma unroll
    for (u32 nth = 0; nth < L::OWN; nth++) {
      if (!own.keeps(nth) || !passes_min_p(own.logits[nth])) continue;
      if (const u64 place = drawn(own.logits[nth], own.tokens[nth]); place > winner) winner = place, kept = 1 << nth;
    }
    own.kept = block_fold(winner, shared.scratch, Most()) == winner ? kept : 0;
  }

  // Adds this block's candidates to the row's.
  DEVICE void gather(u32 floor) const {
    Own own;
    logits.load_own(own.logits, own.tokens);
#pragma unroll
    for (u32 nth = 0; nth < L::OWN; nth++) own.kept |= (L::own_place(nth) < S::SCORED && is_in_reach(own.logits[nth], floor)) << nth;
    if (!has_top_k) has_top_p ? drop_light(own) : drop_losers(own);

    u32 own_count = 0;
#pragma unroll
    for (u32 nth = 0; nth < L::OWN; nth++) own_count += own.keeps(nth);
    if (thread_id() == 0) shared.count = 0;
    __syncthreads();
    u32 place = own_count > 0 ? atomicAdd(&shared.count, own_count) : 0;
    __syncthreads();
    if (thread_id() == 0) shared.count = atomicAdd(counters + COUNT, shared.count);
    __syncthreads();
    place += shared.count;
#pragma unroll
    for (u32 nth = 0; nth < L::OWN; nth++)
      if (own.keeps(nth) && place < S::ROOM) candidates[place++] = ranked(own.logits[nth], own.tokens[nth]);
  }

  // Visits the logit and the token of each candidate whose rank is at least `floor`.
  template <class Visit> DEVICE void each_candidate(u32 floor, Visit visit) const {
    const bool has_overflowed = count > S::ROOM;
    const u32 end = has_overflowed ? S::SCORED : count;
#pragma unroll 1
    for (u32 first = thread_id(); first < end; first += IN_FLIGHT * THREADS) {
      u64 some[IN_FLIGHT];
#pragma unroll
      for (u32 nth = 0; nth < IN_FLIGHT; nth++) {
        const u32 at = first + nth * THREADS;
        if (at >= end) break;
        if (has_overflowed) some[nth] = ranked(logits.logit_at(at), logits.token_at(at));
        else some[nth] = at < THREADS ? first_candidate : load_fresh(candidates + at);
      }
#pragma unroll
      for (u32 nth = 0; nth < IN_FLIGHT; nth++) {
        if (first + nth * THREADS >= end) break;
        if (is_in_reach(value_of_ranked(some[nth]), floor)) visit(value_of_ranked(some[nth]), ~u32(some[nth]));
      }
    }
  }

  // Applies the filters to the candidates, and draws. It leaves the counters at zero.
  DEVICE u32 choose(u32 floor) {
    count = load_fresh(counters + COUNT);
    u64 total = load_fresh((const u64*)(counters + MASS));
    if (thread_id() < lesser(count, u32(S::ROOM))) first_candidate = load_fresh(candidates + thread_id());
    __syncthreads();
    if (thread_id() < S::COUNTERS) counters[thread_id()] = 0;

    if (has_top_k) {
      auto counted = [&](auto add) { each_candidate(floor, [&](float logit, u32) { add(rank(logit), 1); }); };
      floor = greater(floor, threshold<4>(row.top_k, counted));
    }
    if (has_top_k && has_top_p) {
      each_candidate(floor, [&](float logit, u32) { total += mass(logit); });
      total = block_fold(total, shared.scratch, Sum());
    }
    if (has_top_p) {
      auto weighed = [&](auto add) { each_candidate(floor, [&](float logit, u32) { add(rank(logit), mass(logit)); }); };
      floor = greater(floor, threshold<4>(greater(u64(double(total) * double(row.top_p)), 1ull), weighed));
    }
    u64 winner = 0;
    each_candidate(floor, [&](float logit, u32 token) {
      if (passes_min_p(logit)) winner = greater(winner, drawn(logit, token));
    });
    return ~u32(block_fold(winner, shared.scratch, Most()));
  }

  DEVICE void post(u32 token) const {
    if (thread_id() == 0) S::tokens(args)[block_y()] = ((u32*)args.table)[row.sample_at] = token;
  }

  DEVICE void run() {
    u64 top = 0;
    for (u32 group = thread_id(); group < L::GROUPS; group += THREADS) top = greater(top, logits.tops[group]);
    top = block_fold(top, shared.scratch, Most());
    best = value_of_ranked(top);
    const bool is_finite = top != L::BROKEN && fabsf(best) < infinity();
    if (!is_finite || temperature == 0) {
      if (block_x() == 0) post(is_finite ? ~u32(top) : NOT_FINITE);
      return;
    }
    const u32 floor = bound_top_k();
    gather(floor);
    if (block_arrives_last(counters + ARRIVED, S::GRID, shared.arrived)) post(choose(floor));
  }
};
