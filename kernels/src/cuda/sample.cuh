// sample: one row's token. cpu/sample.rs has the definition.
//
// Launch    One warp for each group of logits; y is the row. 1024 threads.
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
      if (thread_id() < 512) shared.bins[thread_id() / 2][thread_id() % 2] = 0;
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

  // Adds this block's candidates to the row's. With top-p alone, it adds all its tokens' mass too.
  DEVICE void gather(u32 floor) const {
    float own[L::OWN];
    u32 tokens[L::OWN];
    logits.load_own(own, tokens);
    // All the tokens that are lighter than this have less mass than top-p leaves out, so its cut comes before them.
    const u64 light = u64((1 - row.top_p) * (2147483648.0f / S::SCORED));
    // A bit for each of the thread's tokens.
    u32 kept = 0;
    u64 total = 0, winner = 0;
#pragma unroll
    for (u32 nth = 0; nth < L::OWN; nth++) {
      if (L::own_place(nth) >= S::SCORED || !is_in_reach(own[nth], floor)) continue;
      if (has_top_k) {
        kept |= 1 << nth;
      } else if (has_top_p) {
        total += mass(own[nth]);
        if (mass(own[nth]) >= light && passes_min_p(own[nth])) kept |= 1 << nth;
      } else if (const u64 place = drawn(own[nth], tokens[nth]); place > winner && passes_min_p(own[nth])) {
        winner = place;
        kept = 1 << nth;
      }
    }
    if (thread_id() == 0) shared.count = 0;
    if (has_top_k) __syncthreads();
    else if (has_top_p) total = block_fold(total, shared.scratch, Sum());
    // With neither filter, only the block's winner can win.
    else if (block_fold(winner, shared.scratch, Most()) != winner) kept = 0;

    u32 own_count = 0;
#pragma unroll
    for (u32 nth = 0; nth < L::OWN; nth++) own_count += kept >> nth & 1;
    u32 place = kept ? atomicAdd(&shared.count, own_count) : 0;
    __syncthreads();
    if (thread_id() == 0) {
      shared.count = atomicAdd(counters + COUNT, shared.count);
      if (total > 0) add_wide(counters + MASS, total);
    }
    __syncthreads();
    place += shared.count;
#pragma unroll
    for (u32 nth = 0; nth < L::OWN; nth++)
      if (kept >> nth & 1 && place < S::ROOM) candidates[place++] = ranked(own[nth], tokens[nth]);
  }

  // Visits the logit and the token of each candidate whose rank is at least `floor`.
  template <class Visit> DEVICE void each_candidate(u32 floor, Visit visit) const {
    const bool has_overflowed = count > S::ROOM;
#pragma unroll 1
    for (u32 at = thread_id(); at < (has_overflowed ? S::SCORED : count); at += THREADS) {
      u64 candidate = first_candidate;
      if (has_overflowed) candidate = ranked(logits.logit_at(at), logits.token_at(at));
      else if (at >= THREADS) candidate = load_fresh(candidates + at);
      if (is_in_reach(value_of_ranked(candidate), floor)) visit(value_of_ranked(candidate), ~u32(candidate));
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
