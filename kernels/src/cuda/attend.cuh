// attend: softmax(scale * q . keys) . values, for one item of attend_plan.cuh at a time. merge.cuh ends the work.
//
// Buffers   Queries are padded to a strip. Every key comes from the paged cache, the forward's own too. The results
//           are partials, as `Partials` in ir/src/primitive/merge.rs lays them out.
// Launch    x is a KV head and a slice of its group; y shares out the items. 128 threads.
// Numerics  A query's sums follow from its own keys and their splits. A key that it does not see adds an exact zero,
//           so they do not depend on its tile, nor on the size of a team. But a value that is not finite spoils every
//           row of a tile that has it, as it does on the CPU.
// Wide      With a cache of f16 or f32, every operand is the sum of two bf16. Three products then stand for one: all but
//           that of the two smaller terms.
// Shape     Keys and values stream through a ring in shared memory, once for all of a tile's queries. Each 16 queries
//           have a team of warps. A team of one keeps its scores in registers, as FlashAttention-2 does. A larger team
//           shares out the keys for the scores and the columns for the result, and passes the scores round between.
// Oracle    The reference executor.

// The queries of one item, as this block has them. A slot is one query: a row of the tile, and a head of the slice.
template <class S> struct Slots {
  static constexpr u32 COUNT = 16 * WARPS / S::TEAM;

  const typename AttentionPlan<S>::Item item;
  // A run's last tile has the most keys, and goes first.
  const u32 first_index = (item.run.tiles() - 1 - item.nth / item.splits) * S::TILE_ROWS, split = item.nth % item.splits;
  const u32 rows = lesser(item.run.length - first_index, u32(S::TILE_ROWS));

  DEVICE static u32 kv_head() { return block_x() / S::SLICES; }
  DEVICE static u32 place_in_group(u32 slot) { return block_x() % S::SLICES * S::SLICE + slot % S::SLICE; }

  // Spare slots repeat the last row and head.
  DEVICE bool is_spare(u32 slot) const { return slot / S::SLICE >= rows || place_in_group(slot) >= S::GROUP; }
  DEVICE u32 index_of(u32 slot) const { return first_index + lesser(slot / S::SLICE, rows - 1); }
  DEVICE u32 row_of(u32 slot) const { return item.run.row(index_of(slot)); }
  DEVICE static u32 head_of(u32 slot) { return block_shared().heads[slot]; }

  // A slot's head is the same in every item. Left to the compiler, it would take a register from the sums throughout.
  DEVICE static void list_heads() {
    const u32 slot = thread_id();
    if (slot < COUNT) block_shared().heads[slot] = kv_head() * S::GROUP + lesser(place_in_group(slot), S::GROUP - 1);
    __syncthreads();
  }
};

// The sums need every register, so what a block needs only after an item's keys waits in shared memory.
template <class S> struct Parked {
  typename AttentionPlan<S>::Item item;
  // The block's next item, and its plan's quota.
  u32 next, quota;

  DEVICE static Parked& get() {
    static_assert(sizeof(Parked) <= sizeof(Shared::parked));
    return *(Parked*)block_shared().parked;
  }
};

template <class S> struct Attend {
  using C = typename S::Cache;
  using Plan = AttentionPlan<S>;
  // A stage as it is copied, and as it is multiplied.
  using Copied = AttentionStage<S, S::CODES>;
  using Stage = AttentionStage<S, false>;
  static constexpr u32 SIDE = Stage::SIDE, STAGES = Stage::KEY_STAGES + Stage::VALUE_STAGES, SLOTS = Slots<S>::COUNT;
  // A product with a stage has eight fragments, of eight keys or eight columns. A warp has so many of them.
  static constexpr u32 FRAGMENTS = SIDE / 8, OWN = FRAGMENTS / S::TEAM, STRIPS = C::KEY_PITCH / STRIP;
  // The nth product has the left operand's term `n / 2`, and the right one's term `n % 2`.
  static constexpr u32 TERMS = C::TERMS, PRODUCTS = 2 * TERMS - 1;
  // A slot's weights in one chunk: two for each term and fragment.
  using Weights = u32[TERMS][FRAGMENTS];

  const Args& args;
  Shared& shared = block_shared();
  const u32 lane = thread_id() % 32, group = lane / 4, quad = lane % 4;
  const u32 team = thread_id() / 32 / S::TEAM, member = thread_id() / 32 % S::TEAM, first_fragment = member * OWN;
  const typename Copied::Source source;
  // The keys from one of this split's chunks to its next.
  const u32 stride;

  // Where the ring is filled next. Once it is full, the stage after that one is read next.
  u32 filling = 0;
  typename Copied::Chunk fetched{};
  // A lane has two of its team's slots: `group`, and the one eight further on. `total` is of the lane's own keys.
  float largest[2] = {-3e38f, -3e38f}, total[2] = {}, sums[Stage::VALUE_STAGES][OWN][4] = {};

  DEVICE Attend(const Args& args, const Plan& plan, const Slots<S>& slots)
      : args(args), source{args, slots.row_of(0), slots.kv_head(), plan.keys_of(slots.row_of(0), slots.row_of(SLOTS - 1))},
        stride(slots.item.splits * SIDE) {}

  DEVICE u32 own_slot(u32 which) const { return team * 16 + group + which * 8; }
  DEVICE Keys seen(u32 which) const { return ((const Keys*)shared.seen)[own_slot(which)]; }

  // A lane's A operand for one half of a strip of a team's queries.
  DEVICE uint4& queries_at(u32 strip, u32 term, u32 half) const {
    return ((uint4*)shared.queries)[(((team * STRIPS + strip) * TERMS + term) * 2 + half) * 32 + lane];
  }

  // A team lays its queries out as the tensor core takes them, so that each operand is then one load.
  DEVICE void load_queries(const Slots<S>& slots) const {
    auto query = [&](u32 slot) {
      return (const uint4*)(S::queries(args) + (u64(slots.row_of(slot)) * S::QUERY_HEADS + slots.head_of(slot)) * S::PITCH) + quad;
    };
    const uint4 *const uppers = query(own_slot(0)), *const lowers = query(own_slot(1));
#pragma unroll 8
    for (u32 first = 0; first < STRIPS; first += S::TEAM) {
      const u32 strip = lesser(first + member, STRIPS - 1);
#pragma unroll
      for (u32 term = 0; term < TERMS; term++) {
        const uint4 upper = uppers[4 * (strip * TERMS + term)], lower = lowers[4 * (strip * TERMS + term)];
        if (first + member >= STRIPS) continue;
        queries_at(strip, term, 0) = {upper.x, lower.x, upper.y, lower.y};
        queries_at(strip, term, 1) = {upper.z, lower.z, upper.w, lower.w};
      }
    }
  }

  DEVICE static u32 after(u32 place) { return place == (S::DEPTH - 1) * S::STAGE_BYTES ? 0 : place + S::STAGE_BYTES; }

  // Starts the copy of the nth stage, counted from the chunk at `base` on through the later ones of this split.
  DEVICE void fetch(u32 base, u32 nth) {
    if (nth % STAGES == 0) fetched.move_to(source, base + nth / STAGES * stride);
    const Copied stage{shared.ring + filling};
    filling = after(filling);
    if (fetched.base < source.keys.end) stage.fetch(source, fetched, nth % STAGES);
    commit_copies();
  }

  // Waits for a chunk's nth stage. Past the barrier, every warp is done with the stage before, so that is filled again.
  DEVICE Stage await(u32 base, u32 nth) {
    const Copied stage{shared.ring + after(filling)};
    wait_for_copies<S::DEPTH - 2>();
    if (nth >= Stage::KEY_STAGES) stage.clear_unseen_values(source.keys, base);
    __syncthreads();
    fetch(base, nth + S::DEPTH - 1);
    if constexpr (S::CODES) {
      const Stage wide{shared.ring + S::DEPTH * S::STAGE_BYTES};
      stage.widen(wide, nth >= Stage::KEY_STAGES);
      __syncthreads();
      return wide;
    } else {
      return stage;
    }
  }

  // The key of a column of a fragment of scores. This order leaves each lane with eight consecutive keys of each strip,
  // which is how it loads the values.
  DEVICE static u32 key_of(u32 fragment, u32 column) { return fragment / 4 * STRIP + column / 2 * 8 + fragment % 4 * 2 + column % 2; }

  DEVICE void score(Stage stage, u32 nth, float (&dots)[OWN][4]) const {
#pragma unroll
    for (u32 strip = 0; strip < SIDE / STRIP && nth * SIDE + strip * STRIP < C::KEY_PITCH; strip++) {
      uint4 queries[TERMS][2];
#pragma unroll
      for (u32 i = 0; i < 2 * TERMS; i++) queries[i / 2][i % 2] = queries_at(nth * SIDE / STRIP + strip, i / 2, i % 2);
#pragma unroll
      for (u32 own = 0; own < OWN; own++) {
        uint4 keys[TERMS];
        stage.eight(key_of(first_fragment, group), key_of(own, 0), strip, keys);
#pragma unroll
        for (u32 n = 0; n < PRODUCTS; n++) {
          const uint4 first = queries[n / 2][0], second = queries[n / 2][1];
          mma(dots[own], first.x, first.y, first.z, first.w, keys[n % 2].x, keys[n % 2].y);
          mma(dots[own], second.x, second.y, second.z, second.w, keys[n % 2].z, keys[n % 2].w);
        }
      }
    }
  }

  DEVICE float4& passed_round(u32 fragment) const { return ((float4*)shared.scores)[(team * FRAGMENTS + fragment) * 32 + lane]; }

  DEVICE u32 count_seen(u32 which) const {
    if constexpr (S::LISTS > 1) return to_index(list_of<S>(args, source.row, source.head)[0], S::LIST);
    return seen(which).end - seen(which).begin;
  }

  // A slot's score for a key, as a power of two.
  DEVICE float exponent(u32 which, u32 key, float dot) const {
    if constexpr (S::FORMULA) {
      const u32 slot = own_slot(which), entry = S::LIST ? source.position(key) : key;
      return S::formula(args, S::slot_rows()[slot], Slots<S>::head_of(slot), entry, dot * S::scale(args)) * LOG2_E;
    } else {
      return dot * S::scale(args);
    }
  }

  // Takes a chunk into one slot's softmax, in powers of two.
  DEVICE void weigh(u32 base, u32 which, const float (&dots)[FRAGMENTS][4], Weights& weights) {
    // A key before the first one that is seen wraps round, to far past the last.
    const u32 first_key = base + key_of(0, 2 * quad) - seen(which).begin, keys = count_seen(which);
    float scores[FRAGMENTS][2], best = largest[which];
#pragma unroll
    for (u32 i = 0; i < 2 * FRAGMENTS; i++) {
      const bool is_seen = first_key + key_of(i / 2, i % 2) < keys;
      scores[i / 2][i % 2] = is_seen ? exponent(which, base + key_of(0, 2 * quad) + key_of(i / 2, i % 2), dots[i / 2][2 * which + i % 2]) : -infinity();
      // A NaN is passed over here, and comes back as a weight.
      best = fmaxf(best, scores[i / 2][i % 2]);
    }
    best = fmaxf(best, across(best, 1));
    best = fmaxf(best, across(best, 2));
    const float shrink = power_of_two(largest[which] - best);
    largest[which] = best;
    total[which] *= shrink;
#pragma unroll
    for (u32 fragment = 0; fragment < FRAGMENTS; fragment++) {
      float first = power_of_two(scores[fragment][0] - best), second = power_of_two(scores[fragment][1] - best);
#pragma unroll
      for (u32 term = 0; term < TERMS; term++) {
        const u32 two = weights[term][fragment] = to_bf16x2(first, second);
        total[which] += from_bf16(two) + from_bf16(two >> 16);
        first -= from_bf16(two), second -= from_bf16(two >> 16);
      }
    }
    // At depth, few chunks have a new largest score.
    if (shrink == 1) return;
#pragma unroll
    for (u32 i = 0; i < Stage::VALUE_STAGES * OWN * 2; i++) sums[i / 2 / OWN][i / 2 % OWN][2 * which + i % 2] *= shrink;
  }

  // Columns past the value's end are computed from stale memory, and never stored.
  DEVICE void add_values(Stage stage, u32 nth, const Weights (&weights)[2]) {
#pragma unroll
    for (u32 strip = 0; strip < SIDE / STRIP; strip++) {
      auto four = [&](const u32* all) { return uint4{all[4 * strip], all[4 * strip + 1], all[4 * strip + 2], all[4 * strip + 3]}; };
      // Of a latent cache, two fragments take the even and the odd ones of their 16 columns.
      uint4 values[2][TERMS];
#pragma unroll
      for (u32 own = 0; own < OWN; own++) {
        if constexpr (!C::LATENT) stage.eight(first_fragment * 8 + group, own * 8, strip, values[own % 2]);
        else if (own % 2 == 0) stage.latent_eights((first_fragment + own) * 8 + 2 * group, strip, values);
#pragma unroll
        for (u32 n = 0; n < PRODUCTS; n++) mma_strip(sums[nth][own], four(weights[0][n / 2]), four(weights[1][n / 2]), values[own % 2][n % 2]);
      }
    }
  }

  DEVICE void take_chunk(u32 base) {
    float own_dots[OWN][4] = {};
#pragma unroll
    for (u32 nth = 0; nth < Stage::KEY_STAGES; nth++) score(await(base, nth), nth, own_dots);

    Weights weights[2];
    auto weigh_both = [&](const float (&dots)[FRAGMENTS][4]) {
      weigh(base, 0, dots, weights[0]);
      weigh(base, 1, dots, weights[1]);
    };
    if constexpr (S::TEAM == 1) weigh_both(own_dots);
#pragma unroll
    for (u32 own = 0; S::TEAM > 1 && own < OWN; own++) passed_round(first_fragment + own) = to_float4(own_dots[own]);

#pragma unroll
    for (u32 nth = 0; nth < Stage::VALUE_STAGES; nth++) {
      const Stage stage = await(base, Stage::KEY_STAGES + nth);
      // Past that barrier, the whole team's scores are there.
      if (S::TEAM > 1 && nth == 0) {
        float dots[FRAGMENTS][4];
#pragma unroll
        for (u32 fragment = 0; fragment < FRAGMENTS; fragment++) from_float4(dots[fragment], passed_round(fragment));
        weigh_both(dots);
      }
      add_values(stage, nth, weights);
    }
  }

  // A row's partials are in the order of its own chunks, wherever its tile's keys begin.
  DEVICE void store(const Slots<S>& slots, u32 which) const {
    const auto& item = slots.item;
    const u32 slot = own_slot(which);
    float whole = total[which] + across(total[which], 1);
    whole += across(whole, 2);
    if (slots.is_spare(slot)) return;
    const u32 first_partial = item.first_partial + slots.index_of(slot) * item.splits;
    const u32 count = lesser(Plan::chunks(seen(which)), item.splits);
    const bool leads = first_fragment == 0 && quad == 0;
    if (leads && slots.split == 0 && slots.head_of(slot) == 0) ((uint2*)S::partials(args))[slots.row_of(slot)] = {first_partial, count};

    const u32 skipped = (Plan::first_chunk(seen(which)) - Plan::first_chunk(source.keys)) % item.splits;
    const u32 nth = (slots.split + item.splits - skipped) % item.splits;
    if (nth >= count) return;
    float* const out = partial_at<S>(args, first_partial + nth, slots.head_of(slot));
    if (leads) *(float2*)(out + S::LARGEST_AT) = {largest[which], whole};
#pragma unroll
    for (u32 i = 0; i < Stage::VALUE_STAGES * OWN; i++) {
      const u32 own = i % OWN, even = own / 2 * 2;
      const auto& all = sums[i / OWN];
      const u32 column = i / OWN * SIDE + (C::LATENT ? (first_fragment + even) * 8 + quad * 4 + own % 2 * 2 : (first_fragment + own) * 8 + quad * 2);
      const float2 two = C::LATENT ? float2{all[even][2 * which + own % 2], all[even + 1][2 * which + own % 2]} : float2{all[own][2 * which], all[own][2 * which + 1]};
      if (C::READ_PITCH % SIDE == 0 || column < C::READ_PITCH) *(float2*)(out + column) = two;
    }
  }

  DEVICE void run(const Plan& plan, const Slots<S>& slots) {
    if (slots.split > 0 && slots.split >= Plan::chunks(source.keys)) return;
    const u32 first_base = (Plan::first_chunk(source.keys) + slots.split) * SIDE;
#pragma unroll
    for (u32 nth = 0; nth + 1 < S::DEPTH; nth++) fetch(first_base, nth);
    load_queries(slots);
    if (thread_id() < SLOTS) ((Keys*)shared.seen)[thread_id()] = plan.keys_of(slots.row_of(thread_id()));
    if constexpr (S::FORMULA)
      if (thread_id() < SLOTS) S::slot_rows()[thread_id()] = slots.row_of(thread_id());
#pragma unroll 1
    for (u32 base = first_base; base < source.keys.end; base += stride) take_chunk(base);
    wait_for_copies<0>();
    __syncthreads();
    const Slots<S> again{Parked<S>::get().item};
    store(again, 0);
    store(again, 1);
  }
};

template <class S> DEVICE void attend(const Args& args) {
  Slots<S>::list_heads();
  u32 nth = block_y(), quota = AttentionPlan<S>{args}.find_quota();
#pragma unroll 1
  for (;;) {
    const AttentionPlan<S> plan{args, quota};
    const auto item = plan.item_at(nth);
    if (item.run.length == 0) return;
    if (thread_id() == 0) Parked<S>::get() = {item, nth + S::GRID, quota};
    const Slots<S> slots{item};
    Attend<S>(args, plan, slots).run(plan, slots);
    __syncthreads();
    nth = Parked<S>::get().next, quota = Parked<S>::get().quota;
    __syncthreads();
  }
}
