// attend: softmax(scale * q . keys) . values, for one item of attend_plan.cuh at a time. merge.cuh ends the work.
//
// Buffers   Queries are bf16, padded to a strip. Every key comes from the paged cache, the forward's own too. The results
//           are partials, as `Partials` in ir/src/primitive/merge.rs lays them out.
// Launch    x is a KV head and a slice of its group; y shares out the items. 128 threads.
// Numerics  A query's sums follow from its own keys and their splits. A key that it does not see adds an exact zero,
//           so they do not depend on its tile, nor on the size of a team. But a value that is not finite spoils every
//           row of a tile that has it, as it does on the CPU.
// Shape     Keys and values stream through a ring in shared memory, once for all of a tile's queries. Each 16 queries
//           have a team of warps. A team of one keeps its scores in registers, as FlashAttention-2 does. A larger team
//           shares out the keys for the scores and the columns for the result, and passes the scores round between.
// Oracle    The reference executor.

template <class S> struct Attend {
  using C = typename S::Cache;
  using Plan = AttentionPlan<S>;
  using Stage = AttentionStage<S>;
  static constexpr u32 SIDE = Stage::SIDE, STAGES = Stage::KEY_STAGES + Stage::VALUE_STAGES, SLOTS = 16 * WARPS / S::TEAM;
  // A product with a stage has eight fragments, of eight keys or eight columns. A warp has so many of them.
  static constexpr u32 FRAGMENTS = SIDE / 8, OWN = FRAGMENTS / S::TEAM;

  const Args& args;
  const Plan& plan;
  const typename Plan::Item item;
  Shared& shared = block_shared();
  const u32 lane = thread_id() % 32, group = lane / 4, quad = lane % 4;
  const u32 team = thread_id() / 32 / S::TEAM, first_fragment = thread_id() / 32 % S::TEAM * OWN;
  const u32 head = block_x() / S::SLICES, first_query = block_x() % S::SLICES * S::SLICE;
  // A run's last tile has the most keys, and goes first.
  const u32 first_index = (item.run.tiles() - 1 - item.nth / item.splits) * S::TILE_ROWS, split = item.nth % item.splits;
  const u32 rows = lesser(item.run.length - first_index, u32(S::TILE_ROWS));
  const typename Stage::Source source{args, row_of(0), head, plan.keys_of(row_of(0), row_of(SLOTS - 1))};
  const bool has_queries = team * 16 < rows * S::SLICE;

  // The ring's stage that is read next, and the one that is filled next.
  u32 reading = 0, filling = 0;
  // A lane has two of its team's slots: `group`, and the one eight further on. `total` is of the lane's own keys.
  Keys seen[2];
  float largest[2] = {-3e38f, -3e38f}, total[2] = {}, sums[Stage::VALUE_STAGES][OWN][4] = {};

  DEVICE Attend(const Args& args, const Plan& plan, typename Plan::Item item) : args(args), plan(plan), item(item) {}

  // A slot is one query: a row of the tile, and a head of the slice. Spare slots repeat the last row and head.
  DEVICE u32 index_of(u32 slot) const { return first_index + lesser(slot / S::SLICE, rows - 1); }
  DEVICE u32 row_of(u32 slot) const { return item.run.row(index_of(slot)); }
  DEVICE u32 head_of(u32 slot) const { return head * S::GROUP + lesser(first_query + slot % S::SLICE, S::GROUP - 1); }
  DEVICE bool is_spare(u32 slot) const { return slot / S::SLICE >= rows || first_query + slot % S::SLICE >= S::GROUP; }
  DEVICE u32 own_slot(u32 which) const { return team * 16 + group + which * 8; }

  DEVICE void fetch_queries() const {
    constexpr u32 PIECES = C::KEY_PITCH / 8;
#pragma unroll 1
    for (u32 at = thread_id(); at < divide_up(rows * S::SLICE, 16) * 16 * PIECES; at += THREADS) {
      const u32 slot = at / PIECES, column = at % PIECES * 8;
      const u64 query = u64(row_of(slot)) * (C::HEADS * S::GROUP) + head_of(slot);
      copy16_async(&shared.queries[slot][column], S::queries(args) + query * S::PITCH + 2 * column);
    }
  }

  DEVICE static Stage take_turn(u32& place) {
    const Stage stage{block_shared().ring + place};
    place = place == (S::DEPTH - 1) * S::STAGE_BYTES ? 0 : place + S::STAGE_BYTES;
    return stage;
  }

  // Starts the copy of the nth stage, counted from the chunk at `base` on through the later ones of this split.
  DEVICE void fetch(u32 base, u32 nth) {
    const u32 own_base = base + nth / STAGES * item.splits * SIDE;
    const Stage stage = take_turn(filling);
    if (own_base < source.keys.end) stage.fetch(source, own_base, nth % STAGES);
    commit_copies();
  }

  // Waits for a chunk's nth stage. Past the barrier, every warp is done with the stage before, so that is filled again.
  DEVICE Stage await(u32 base, u32 nth) {
    const Stage stage = take_turn(reading);
    wait_for_copies<S::DEPTH - 2>();
    if (nth >= Stage::KEY_STAGES) stage.clear_unseen_values(source.keys, base);
    __syncthreads();
    fetch(base, nth + S::DEPTH - 1);
    return stage;
  }

  // The key of a column of a fragment of scores. This order leaves each lane with eight consecutive keys of each strip,
  // which is how it loads the values.
  DEVICE static u32 key_of(u32 fragment, u32 column) { return fragment / 4 * STRIP + column / 2 * 8 + fragment % 4 * 2 + column % 2; }

  DEVICE void score(Stage stage, u32 nth, float (&dots)[OWN][4]) const {
#pragma unroll
    for (u32 strip = 0; strip < SIDE && nth * SIDE + strip < C::KEY_PITCH; strip += STRIP) {
      const u32 column = strip + quad * 8;
      const uint4 upper = *(const uint4*)&shared.queries[own_slot(0)][nth * SIDE + column];
      const uint4 lower = *(const uint4*)&shared.queries[own_slot(1)][nth * SIDE + column];
#pragma unroll
      for (u32 own = 0; own < OWN; own++)
        mma_strip(dots[own], upper, lower, stage.template eight<true>(key_of(first_fragment + own, group), column));
    }
  }

  DEVICE float4& passed_round(u32 fragment) const { return ((float4*)shared.scores)[(team * FRAGMENTS + fragment) * 32 + lane]; }

  // Takes a chunk into one slot's softmax, in powers of two. Gives the weights as bf16, two for each fragment.
  DEVICE void weigh(u32 base, u32 which, const float (&dots)[FRAGMENTS][4], u32 (&weights)[FRAGMENTS]) {
    float scores[FRAGMENTS][2], best = largest[which];
#pragma unroll
    for (u32 i = 0; i < 2 * FRAGMENTS; i++) {
      const u32 key = base + key_of(i / 2, 2 * quad + i % 2);
      const bool is_seen = key >= seen[which].begin && key < seen[which].end;
      scores[i / 2][i % 2] = is_seen ? dots[i / 2][2 * which + i % 2] * S::scale(args) : -infinity();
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
      weights[fragment] = to_bf16x2(power_of_two(scores[fragment][0] - best), power_of_two(scores[fragment][1] - best));
      total[which] += from_bf16(weights[fragment]) + from_bf16(weights[fragment] >> 16);
    }
#pragma unroll
    for (u32 i = 0; i < Stage::VALUE_STAGES * OWN * 2; i++) sums[i / 2 / OWN][i / 2 % OWN][2 * which + i % 2] *= shrink;
  }

  // Columns past the value's end are computed from stale memory, and never stored.
  DEVICE void add_values(Stage stage, u32 nth, const u32 (&weights)[2][FRAGMENTS]) {
#pragma unroll
    for (u32 strip = 0; strip < SIDE / STRIP; strip++) {
      auto four = [&](const u32* all) { return uint4{all[4 * strip], all[4 * strip + 1], all[4 * strip + 2], all[4 * strip + 3]}; };
#pragma unroll
      for (u32 own = 0; own < OWN; own++) {
        const uint4 values = stage.template eight<false>((first_fragment + own) * 8 + group, strip * STRIP + quad * 8);
        mma_strip(sums[nth][own], four(weights[0]), four(weights[1]), values);
      }
    }
  }

  DEVICE void take_chunk(u32 base) {
    float own_dots[OWN][4] = {};
#pragma unroll
    for (u32 nth = 0; nth < Stage::KEY_STAGES; nth++) {
      const Stage stage = await(base, nth);
      if (has_queries) score(stage, nth, own_dots);
    }
#pragma unroll
    for (u32 own = 0; S::TEAM > 1 && own < OWN; own++) passed_round(first_fragment + own) = to_float4(own_dots[own]);

    u32 weights[2][FRAGMENTS];
#pragma unroll
    for (u32 nth = 0; nth < Stage::VALUE_STAGES; nth++) {
      const Stage stage = await(base, Stage::KEY_STAGES + nth);
      if (!has_queries) continue;
      if (nth == 0) {
        float dots[FRAGMENTS][4];
#pragma unroll
        for (u32 fragment = 0; fragment < FRAGMENTS; fragment++)
          from_float4(dots[fragment], S::TEAM > 1 ? passed_round(fragment) : to_float4(own_dots[fragment % OWN]));
        weigh(base, 0, dots, weights[0]);
        weigh(base, 1, dots, weights[1]);
      }
      add_values(stage, nth, weights);
    }
  }

  // A row's partials are in the order of its own chunks, wherever its tile's keys begin.
  DEVICE void store(u32 which) const {
    const u32 slot = own_slot(which);
    float whole = total[which] + across(total[which], 1);
    whole += across(whole, 2);
    if (is_spare(slot)) return;
    const u32 first_partial = item.first_partial + index_of(slot) * item.splits;
    const u32 count = lesser(Plan::chunks(seen[which]), item.splits);
    const bool leads = first_fragment == 0 && quad == 0;
    if (leads && split == 0 && head_of(slot) == 0) ((uint2*)S::partials(args))[row_of(slot)] = {first_partial, count};

    const u32 skipped = (Plan::first_chunk(seen[which]) - Plan::first_chunk(source.keys)) % item.splits;
    const u32 nth = (split + item.splits - skipped) % item.splits;
    if (nth >= count) return;
    float* const out = partial_at<S>(args, first_partial + nth, head_of(slot));
    if (leads) *(float2*)(out + S::LARGEST_AT) = {largest[which], whole};
#pragma unroll
    for (u32 i = 0; i < Stage::VALUE_STAGES * OWN; i++) {
      const u32 column = i / OWN * SIDE + (first_fragment + i % OWN) * 8 + quad * 2;
      const float(&four)[4] = sums[i / OWN][i % OWN];
      if (C::VALUE_PITCH % SIDE == 0 || column < C::VALUE_PITCH) *(float2*)(out + column) = {four[2 * which], four[2 * which + 1]};
    }
  }

  DEVICE void run() {
    if (split > 0 && split >= Plan::chunks(source.keys)) return;
    const u32 first_base = (Plan::first_chunk(source.keys) + split) * SIDE;
    fetch_queries();
#pragma unroll
    for (u32 nth = 0; nth + 1 < S::DEPTH; nth++) fetch(first_base, nth);
    seen[0] = plan.keys_of(row_of(own_slot(0)));
    seen[1] = plan.keys_of(row_of(own_slot(1)));
#pragma unroll 1
    for (u32 base = first_base; base < source.keys.end; base += item.splits * SIDE) take_chunk(base);
    wait_for_copies<0>();
    store(0);
    store(1);
    __syncthreads();
  }
};

template <class S> DEVICE void attend(const Args& args) {
  const AttentionPlan<S> plan(args);
#pragma unroll 1
  for (u32 nth = block_y();; nth += S::GRID) {
    const auto item = plan.item_at(nth);
    if (item.run.length == 0) return;
    Attend<S>(args, plan, item).run();
  }
}
