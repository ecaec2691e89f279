// sample: one row's token. cpu/sample.rs has the definition.
//
// Launch    One block of 1024 threads for each row.
// Numerics  Thresholds come from a radix search with integer sums, so no result depends on the order of atomics.

template <u32 SCORED, u32 VOCABULARY, bool HAS_IDS> struct Sampler {
  static constexpr u32 BLOCK_WARPS = 32, BLOCK = 32 * BLOCK_WARPS;
  static constexpr float REACH = -22;

  const Row row;
  const float *const raw, *const ids;
  const u32* const table;
  const bool penalized = row.penalty != 1 || row.presence != 0 || row.frequency != 0;
  Shared& shared = block_shared();
  float best = 0;

  DEVICE Sampler(const Args& args, const float* raw, const float* ids, const Row& row) : row(row), raw(raw), ids(ids), table(args.table) {}

  DEVICE u32 token_of(u32 at) const { return HAS_IDS ? to_index(ids[at], VOCABULARY) : at; }
  DEVICE bool is_in(u32 set, u32 token) const { return table[set + token / 32] >> token % 32 & 1; }

  DEVICE float logit(u32 at) const {
    const u32 token = token_of(at);
    const float value = is_in(row.banned, token) ? -infinity() : raw[at];
    if (!penalized) return value;
    u32 count = 0;
    for (u32 i = 0; i < row.tentative_count; i++) count += table[row.tentative_at + i] == token;
    if (count == 0 && !is_in(row.seen, token)) return value;
    count += table[row.counts + token / 2] >> token % 2 * 16 & 0xffff;
    const float lowered = value > 0 ? value / row.penalty : value * row.penalty;
    return count > 0 ? lowered - (row.presence + row.frequency * float(count)) : lowered;
  }
  DEVICE float scaled(float logit) const { return (logit - best) / row.temperature; }

  DEVICE static u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
  DEVICE float gumbel(u32 token) const {
    const u64 seed = mix((u64(row.seed_high) << 32 | row.seed_low) + 0x9e3779b97f4a7c15);
    return -logf(-logf((float(mix(seed ^ mix(u64(row.noise_position) << 32 | token)) >> 41) + 0.5f) / 8388608));
  }

  // Visits the tokens whose rank is at least `floor`, and that noise could lift to the top.
  template <class Visit> DEVICE void each(u32 floor, Visit visit) const {
#pragma unroll 4
    for (u32 at = thread_id(); at < SCORED; at += BLOCK)
      if (const float value = logit(at); rank(value) >= floor && scaled(value) > REACH) visit(token_of(at), value);
  }

  // The highest rank at which the weights of the tokens from the top down reach `needed`, or `floor` if they never do.
  template <class Weight> DEVICE u32 threshold(u32 floor, u64 needed, Weight weight) const {
    u64 prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (thread_id() < 256) shared.bins[thread_id()] = 0;
      __syncthreads();
      each(floor, [&](u32, float value) {
        if (u64(rank(value)) >> (shift + 8) == prefix) atomicAdd(shared.bins + (rank(value) >> shift & 255), weight(value));
      });
      __syncthreads();
      if (thread_id() == 0) {
        u32 bin = 255;
        for (; bin > 0 && shared.bins[bin] < needed; bin--) needed -= shared.bins[bin];
        shared.needed = needed, shared.prefix = prefix << 8 | bin;
      }
      __syncthreads();
      needed = shared.needed, prefix = shared.prefix;
    }
    return greater(u32(prefix), floor);
  }

  DEVICE u32 run() {
    u64 own = 0;
    bool finite = true;
#pragma unroll 8
    for (u32 at = thread_id(); at < SCORED; at += BLOCK)
      own = greater(own, ranked(logit(at), token_of(at))), finite &= fabsf(raw[at]) < infinity();
    const u64 top = block_fold<BLOCK_WARPS>(finite ? own : ~0ull, shared.scratch, Most());
    best = __uint_as_float(top >> 63 ? u32(top >> 32) ^ 0x80000000 : ~u32(top >> 32));  // the inverse of `rank`
    if (top == ~0ull || !(fabsf(best) < infinity())) return NOT_FINITE;
    if (row.temperature == 0) return ~u32(top);

    u32 floor = 0;
    if (row.top_k > 0) {
      // Each thread has a token as high as the least of their best ones, which rules out most of the vocabulary.
      if (row.top_k <= BLOCK) floor = u32(block_fold<BLOCK_WARPS>(own, shared.scratch, Least()) >> 32);
      floor = threshold(floor, row.top_k, [](float) { return 1ull; });
    }
    if (row.top_p < 1) {
      auto mass = [&](float value) { return u64(expf(scaled(value)) * 4294967296.0f); };
      u64 total = 0;
      each(floor, [&](u32, float value) { total += mass(value); });
      total = block_fold<BLOCK_WARPS>(total, shared.scratch, Sum());
      floor = threshold(floor, greater(u64(double(total) * double(row.top_p)), 1ull), mass);
    }
    own = 0;
    each(floor, [&](u32 token, float value) {
      if (expf(scaled(value)) >= row.min_p) own = greater(own, ranked(scaled(value) + gumbel(token), token));
    });
    return ~u32(block_fold<BLOCK_WARPS>(own, shared.scratch, Most()));
  }
};
