// matmul: the products of up to S::SWEEP input vectors with one or more matrices, streamed once.
//
// Buffers   Inputs are bf16, padded with zeros to a strip. S::finish writes each product, through an epilogue if there is one.
// Launch    x shares out the tiles; y is a sweep of rows, or a task of one expert. 256 threads.
// Numerics  Weights are the tensor core's A operand and vectors its N, and codes go through it exactly. Each warp sums
//           one of eight segments that follow from the columns and the format alone, and those are added in order. So a
//           product has the same bits in any batch, grid or merge.
// Shape     Each warp copies its segments through a ring in shared memory, which it fills before it waits for the
//           previous launch: memory stays busy while the small launches between matmuls run.
// Oracle    The reference executor.

template <class S> struct Matmul {
  using F = typename S::Format;
  static constexpr u32 N = S::SWEEP / 8, SEGMENT = (F::BLOCKS + WARPS - 1) / WARPS;
  static constexpr u32 STAGES = (SEGMENT + S::STAGE_BLOCKS - 1) / S::STAGE_BLOCKS;
  static constexpr u32 STAGE_BYTES = S::STAGE_BLOCKS * F::BLOCK_BYTES;
  // With an epilogue, a block takes the same tile of every part in turn. Without, the parts' tiles form one list.
  static constexpr u32 TURNS = S::EPILOGUE ? S::PARTS : 1;
  static constexpr bool FLOATS = F::KIND <= F32;

  const Args& args;
  const u32 warp = thread_id() / 32, lane = thread_id() % 32, group = lane / 4, quad = lane % 4;
  const u32 first_block = warp * SEGMENT, end_block = lesser(first_block + SEGMENT, u32(F::BLOCKS));
  const u32 items = (S::TILES - block_x() + S::GRID - 1) / S::GRID * TURNS;
  u8* const ring = block_shared().rings + warp * S::DEPTH * STAGE_BYTES;
  u32 expert = 0, first_pair = 0, pairs = 0;
  const u32* sorted = nullptr;

  DEVICE Matmul(const Args& args) : args(args) {}

  struct Item { u32 part, tile; };
  DEVICE Item item(u32 nth) const {
    Item found{nth % TURNS, block_x() + nth / TURNS * S::GRID};
#pragma unroll
    for (u32 part = 0; !S::EPILOGUE && part + 1 < S::PARTS; part++)
      if (found.part == part && found.tile >= S::tiles(part)) found = {part + 1, found.tile - S::tiles(part)};
    return found;
  }
  DEVICE const u8* tile_at(Item at) const {
    return S::weights(args, at.part) + (u64(expert) * S::tiles(at.part) + at.tile) * F::TILE_BYTES;
  }
  DEVICE u32 pair(u32 slot) const { return S::GROUPED ? sorted[first_pair + slot] : first_pair + slot; }

  // Starts the copy of this warp's nth stage, counted through all items.
  DEVICE void fetch(u32 nth) const {
    const u32 from = first_block + nth % STAGES * S::STAGE_BLOCKS;
    if (nth < items * STAGES && from < end_block) {
      const u8* tile = tile_at(item(nth / STAGES));
      u8* to = ring + nth % S::DEPTH * STAGE_BYTES;
#pragma unroll
      for (u32 at = lane * 16; at < lane * 16 + STAGE_BYTES; at += 32 * 16) {
        if (at >= lesser(end_block - from, u32(S::STAGE_BLOCKS)) * F::BLOCK_BYTES) break;
        if constexpr (FLOATS) {
          constexpr u32 RUN = F::BLOCK_BYTES / TILE;
          const u32 row = at % F::BLOCK_BYTES / RUN, block = from + at / F::BLOCK_BYTES;
          copy16_async(to + at, tile + u64(row) * (F::TILE_BYTES / TILE) + block * RUN + at % RUN);
        } else {
          copy16_async(to + at, tile + F::BLOCKS_AT + from * F::BLOCK_BYTES + at);
        }
      }
    }
    commit_copies();
  }

  // A lane has eight columns of rows `group` and `group + 8`. An f16 is the exact sum of two bf16, and an f32 of three.
  DEVICE void multiply_floats(const u8* block, const u16* const (&x)[N], u32 column, float (&sums)[N][4]) const {
    uint4 v[N];
#pragma unroll
    for (u32 n = 0; n < N; n++) v[n] = *(const uint4*)(x[n] + column + quad * 8);
    auto add = [&](const uint4& upper, const uint4& lower) {
#pragma unroll
      for (u32 n = 0; n < N; n++) {
        mma(sums[n], upper.x, lower.x, upper.y, lower.y, v[n].x, v[n].y);
        mma(sums[n], upper.z, lower.z, upper.w, lower.w, v[n].z, v[n].w);
      }
    };
    if constexpr (F::KIND == BF16) {
      add(((const uint4*)block)[lane], ((const uint4*)block)[32 + lane]);
    } else {
      float rest[16];
#pragma unroll
      for (u32 i = 0; i < 16; i++) rest[i] = float_at<F::KIND>(block, (i / 8 * 32 + lane) * 8 + i % 8);
#pragma unroll
      for (u32 term = 0; term < (F::KIND == F16 ? 2 : 3); term++) {
        u32 w[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
          w[i] = to_bf16x2(rest[2 * i], rest[2 * i + 1]);
          rest[2 * i] -= from_bf16(w[i]), rest[2 * i + 1] -= from_bf16(w[i] >> 16);
        }
        add({w[0], w[1], w[2], w[3]}, {w[4], w[5], w[6], w[7]});
      }
    }
  }

  // A lane has four columns from each half of a strip, of rows `2 * group` and the next. Scales multiply the f32 result.
  DEVICE void multiply_codes(const u8* block, const u16* const (&x)[N], u32 column, float (&sums)[N][4]) const {
    constexpr u32 ONES = 0x3f803f80;
    float dots[N][4] = {}, totals[N][4] = {};
#pragma unroll
    for (u32 half = 0; half < F::BLOCK_COLUMNS / 16; half++) {
      const u8* strip = block + F::CODES_AT + half / 2 * F::STRIP_BYTES;
      const u32 j = half % 2 * 4 + quad, upper = four_codes<F>(strip, j, 2 * group), lower = four_codes<F>(strip, j, 2 * group + 1);
      const u32 a[] = {two_values<F>(upper, 0), two_values<F>(lower, 0), two_values<F>(upper, 1), two_values<F>(lower, 1)};
      // The last block of a grid that rounds up reaches past the input's padding.
      const bool inside = F::COLUMNS % F::BLOCK_COLUMNS == 0 || column + half * 16 < F::COLUMNS;
#pragma unroll
      for (u32 n = 0; n < N; n++) {
        const uint2 v = inside ? *(const uint2*)(x[n] + column + half * 16 + quad * 4) : uint2{0, 0};
        mma(dots[n], a[0], a[1], a[2], a[3], v.x, v.y);
        if constexpr (F::BIAS) mma(totals[n], ONES, ONES, ONES, ONES, v.x, v.y);
      }
      if ((half + 1) * 16 % F::GROUP != 0) continue;
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        const u32 nth = half * 16 / F::GROUP, row = 2 * group + i / 2;
#pragma unroll
        for (u32 n = 0; n < N; n++) {
          sums[n][i] = fmaf(factor<F, false>(block, nth, row) * F::FACTOR, dots[n][i], sums[n][i]);
          if constexpr (F::BIAS) sums[n][i] = fmaf(factor<F, true>(block, nth, row), totals[n][i], sums[n][i]);
          dots[n][i] = totals[n][i] = 0;
        }
      }
    }
  }

  // Which pairs of a row and a choice this block serves, and from which expert.
  DEVICE void find_task() {
    const u32 task = block_y(), all = S::rows(args) * S::CHOSEN;
    if constexpr (S::GROUPED) {
      const u32* tasks = S::routes(args);
      sorted = tasks + 1 + 3 * S::TASKS;
      if (task < tasks[0]) expert = tasks[1 + 3 * task], first_pair = tasks[2 + 3 * task], pairs = tasks[3 + 3 * task];
    } else if constexpr (S::ROUTED) {
      if (task < all) expert = to_index(__uint_as_float(S::routes(args)[task]), S::EXPERTS), first_pair = task, pairs = 1;
    } else {
      first_pair = task * S::SWEEP;
      if (first_pair < all) pairs = lesser(all - first_pair, u32(S::SWEEP));
    }
  }

  DEVICE void run() {
    let_next_launch_start();
    for (u32 nth = 0; !S::ROUTED && nth < S::DEPTH; nth++) fetch(nth);
    wait_for_previous_launch();
    find_task();
    if (pairs == 0) return wait_for_copies<0>();
    for (u32 nth = 0; S::ROUTED && nth < S::DEPTH; nth++) fetch(nth);

    const u8* const input = S::input(args, block_shared(), pairs);
    const u16* x[N];
#pragma unroll
    for (u32 n = 0; n < N; n++)
      x[n] = (const u16*)(input + u64(pair(lesser(n * 8 + group, pairs - 1)) / S::PAIRS_PER_VECTOR) * S::PITCH);

    constexpr u32 OWN = (S::SWEEP * TILE + THREADS - 1) / THREADS;
    float products[OWN][TURNS] = {};
    for (u32 nth = 0; nth < items; nth++) {
      float sums[N][4] = {};
      for (u32 stage = 0; stage < STAGES; stage++) {
        wait_for_copies<S::DEPTH - 1>();
        __syncwarp();
#pragma unroll
        for (u32 at = 0; at < S::STAGE_BLOCKS; at++) {
          const u32 block = first_block + stage * S::STAGE_BLOCKS + at;
          const u8* bytes = ring + (nth * STAGES + stage) % S::DEPTH * STAGE_BYTES + at * F::BLOCK_BYTES;
          if (block >= end_block) break;
          if constexpr (FLOATS) multiply_floats(bytes, x, block * STRIP, sums);
          else multiply_codes(bytes, x, block * F::BLOCK_COLUMNS, sums);
        }
        __syncwarp();
        fetch(nth * STAGES + stage + S::DEPTH);
      }

      // Two sets of partial sums take turns, so one barrier an item is enough.
      float* const set = block_shared().partials + nth % 2 * WARPS * S::SWEEP * TILE;
#pragma unroll
      for (u32 i = 0; i < N * 4; i++) {
        const u32 slot = i / 4 * 8 + quad * 2 + i % 2, second = i % 4 / 2;
        set[(warp * S::SWEEP + slot) * TILE + (FLOATS ? group + 8 * second : 2 * group + second)] = sums[i / 4][i % 4];
      }
      __syncthreads();
      const Item at = item(nth);
#pragma unroll
      for (u32 own = 0; own < OWN; own++) {
        const u32 slot = (own * THREADS + thread_id()) / TILE, row = thread_id() % TILE;
        if (slot >= pairs) break;
        float total = 0;
#pragma unroll
        for (u32 from = 0; from < WARPS; from++) total += set[(from * S::SWEEP + slot) * TILE + row];
        if constexpr (F::ROW_SCALE) total *= ((const float*)tile_at(at))[row];
#pragma unroll
        for (u32 turn = 0; turn < TURNS; turn++) products[own][turn] = turn + 1 < TURNS ? products[own][(turn + 1) % TURNS] : total;
        if (nth % TURNS == TURNS - 1) S::finish(args, at.part, pair(slot), at.tile * TILE + row, products[own]);
      }
    }
  }
};
