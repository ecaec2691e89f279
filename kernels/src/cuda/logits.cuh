// One row's logits, as the sampler and its survey see them: after biases, penalties and bans. The grid's y is the row.

template <class S> struct Logits {
  // Each warp of a launch has one group of logits, of which each lane has so many.
  static constexpr u32 OWN = S::GROUP / 32, GROUPS = divide_up(S::SCORED, S::GROUP);
  // A group's top is its best token, `ranked`, or this if any of its logits is not finite.
  static constexpr u64 BROKEN = ~0ull;

  const Row& row;
  const u32* const table;
  const float *const raw, *const ids;
  u64* const tops;
  const u32 banned = row.banned;
  const bool penalized = row.penalty != 1 || row.presence != 0 || row.frequency != 0 || row.biases != 0;

  DEVICE Logits(const Args& args)
      : row(row_at(args, block_y())), table(args.table), raw(S::logits(args) + u64(block_y()) * S::SCORED),
        ids(S::ids(args) + u64(block_y()) * S::SCORED), tops(S::tops(args) + block_y() * GROUPS) {}

  DEVICE static u32 own_group() { return block_x() * WARPS + thread_id() / 32; }
  // The place of the lane's nth logit, which may be past the last.
  DEVICE static u32 own_place(u32 nth) { return own_group() * S::GROUP + nth * 32 + thread_id() % 32; }

  DEVICE u32 token_at(u32 at) const { return S::HAS_IDS ? to_index(ids[at], S::VOCABULARY) : at; }
  DEVICE bool is_in(u32 set, u32 token) const { return table[set + token / 32] >> token % 32 & 1; }

  DEVICE float unpenalized(u32 at) const {
    const float value = raw[at];
    return is_in(banned, token_at(at)) ? -infinity() : value;
  }

  // A binary search of the row's biases.
  DEVICE float biased(u32 token, float value) const {
    if (row.biases == 0) return value;
    const u32* const pairs = table + row.biases + 1;
    u32 low = 0, high = table[row.biases];
#pragma unroll 1
    while (high - low > 1) {
      const u32 middle = (low + high) / 2;
      if (pairs[2 * middle] <= token) low = middle;
      else high = middle;
    }
    return pairs[2 * low] == token ? value + __uint_as_float(pairs[2 * low + 1]) : value;
  }

  DEVICE float penalize(u32 token, float unbiased) const {
    const float value = biased(token, unbiased);
    u32 count = 0;
#pragma unroll 1
    for (u32 i = 0; i < row.tentative_count; i++) count += table[row.tentative_at + i] == token;
    if (count == 0 && !is_in(row.seen, token)) return value;
    count += table[row.counts + token / 2] >> token % 2 * 16 & 0xffff;
    const float lowered = value > 0 ? value / row.penalty : value * row.penalty;
    return count > 0 ? lowered - (row.presence + row.frequency * float(count)) : lowered;
  }

  DEVICE float logit_at(u32 at) const { return penalized ? penalize(token_at(at), unpenalized(at)) : unpenalized(at); }

  // Past the last logit, a place repeats it. Every load is on its way before any penalty branches.
  DEVICE void load_own(float (&logits)[OWN], u32 (&tokens)[OWN]) const {
#pragma unroll
    for (u32 nth = 0; nth < OWN; nth++) {
      const u32 at = lesser(own_place(nth), S::SCORED - 1);
      tokens[nth] = token_at(at);
      logits[nth] = unpenalized(at);
    }
    if (!penalized) return;
#pragma unroll
    for (u32 nth = 0; nth < OWN; nth++) logits[nth] = penalize(tokens[nth], logits[nth]);
  }
};
