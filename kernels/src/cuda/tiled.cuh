// The tiled matmul: the products of up to S::SWEEP input vectors with one or more packed matrices, for many rows.
//
// Buffers   As in matmul.cuh.
// Launch    x is a run of channels; y a sweep of rows, or a task of one expert; z a split of the columns.
// Numerics  A warp sums its columns in order, and the splits are added in order. Neither depends on the card.
// Shape     Weights and inputs stream through a ring in shared memory. Each warp has S::M tiles of its own, and all
//           share the inputs, so a block loads an input once for 128 channels or more, and a weight once for a sweep.
// Oracle    The reference executor.

// Some columns of a long block of codes, staged with only their own factors, as if they were a block.
template <class F, u32 COLUMNS> struct Slice : F {
  static constexpr u32 BLOCK_COLUMNS = COLUMNS, GROUP = lesser(F::GROUP, COLUMNS), SLICES = F::BLOCK_COLUMNS / COLUMNS;
  static constexpr u32 GROUP_BYTES = (F::BIASES_AT - F::SCALES_AT) / (F::BLOCK_COLUMNS / F::GROUP);
  static constexpr u32 FACTOR_BYTES = COLUMNS / GROUP * GROUP_BYTES, CODE_BYTES = COLUMNS / STRIP * F::STRIP_BYTES;
  static constexpr u32 BIASES_AT = F::SCALES_AT + FACTOR_BYTES, CODES_AT = BIASES_AT + F::BIAS * FACTOR_BYTES;
  static constexpr u32 BLOCK_BYTES = CODES_AT + CODE_BYTES;

  // The place in the tile of the nth slice's staged byte `at`.
  DEVICE static u32 offset(u32 nth, u32 at) {
    const u32 block = first_block_offset<F>(nth / SLICES), skipped_factors = nth % SLICES * COLUMNS / F::GROUP * GROUP_BYTES;
    if (at >= CODES_AT) return block + F::CODES_AT + nth % SLICES * CODE_BYTES + (at - CODES_AT);
    if (at >= BIASES_AT) return block + F::BIASES_AT + skipped_factors + (at - BIASES_AT);
    return block + (at >= F::SCALES_AT ? skipped_factors : 0) + at;
  }
};

template <class S> struct Tiled {
  using F = typename S::Format;
  // The format in shared memory: `F`, or a `Slice` of it.
  using B = typename S::Staged;
  static constexpr u32 M = S::M, N = S::SWEEP / 8;
  static constexpr u32 BLOCKS = divide_up(F::COLUMNS, B::BLOCK_COLUMNS), STAGE_BLOCKS = S::STAGE_COLUMNS / B::BLOCK_COLUMNS;
  static constexpr u32 STAGES = divide_up(BLOCKS, STAGE_BLOCKS);
  // A stage has each warp's tiles, and then the inputs.
  static constexpr u32 TILE_BYTES = STAGE_BLOCKS * B::BLOCK_BYTES, INPUTS_AT = WARPS * M * TILE_BYTES;
  static_assert(S::STAGE_BYTES == INPUTS_AT + S::SWEEP * S::INPUT_BYTES);
  // The bf16 of one input in a stage.
  static constexpr u32 STAGE_TERMS = F::INPUT_TERMS * S::STAGE_COLUMNS;
  // So many lanes copy each tile, and so many threads each input.
  static constexpr u32 TILE_LANES = 32 / M, INPUT_THREADS = STAGE_TERMS / 8, INPUTS_AT_ONCE = THREADS / INPUT_THREADS;
  static constexpr u32 OWN_INPUTS = divide_up(S::SWEEP, INPUTS_AT_ONCE);

  const Args& args;
  u8* const ring = block_shared().ring;
  const u32 warp = thread_id() / 32, lane = thread_id() % 32;
  // The warp's place among all of the grid's. With turns it has one tile of each part, and otherwise two in a row.
  const u32 unit = block_x() * WARPS + warp;
  const bool has_tiles = unit < S::UNITS;
  const u32 first_stage = block_z() * STAGES / S::SPLITS, end_stage = (block_z() + 1) * STAGES / S::SPLITS;
  const uint4 offsets = S::ROUNDED ? uint4{} : minus_128s<F>(args);
  Task<S> task;
  // What this thread copies from.
  const u8 *own_tile, *own_inputs[OWN_INPUTS];

  DEVICE Tiled(const Args& args) : args(args) {}

  DEVICE Tile<S> tile_of(u32 m) const { return S::TURNS > 1 ? Tile<S>(unit, m) : Tile<S>(unit * M + m, 0); }
  DEVICE static u32 next(u32 place) { return place == (S::DEPTH - 1) * S::STAGE_BYTES ? 0 : place + S::STAGE_BYTES; }

  DEVICE void fetch_weights(u32 stage, u32 place) const {
    if (!has_tiles || stage >= end_stage || lane >= M * TILE_LANES) return;
    u8* const to = ring + place + (warp * M + lane / TILE_LANES) * TILE_BYTES;
#pragma unroll
    for (u32 first = 0; first < TILE_BYTES; first += TILE_LANES * 16) {
      const u32 at = first + lane % TILE_LANES * 16;
      const bool exists = BLOCKS % STAGE_BLOCKS == 0 || stage * STAGE_BLOCKS + at / B::BLOCK_BYTES < BLOCKS;
      if (at >= TILE_BYTES || !exists) continue;
      if constexpr (B::BLOCK_COLUMNS < F::BLOCK_COLUMNS) copy16_async(to + at, own_tile + B::offset(stage, at));
      else copy16_async(to + at, own_tile + first_block_offset<F>(stage * STAGE_BLOCKS) + staged_offset<F>(at));
    }
  }

  // Vectors past the task's own are left stale. Their sums are never stored.
  DEVICE void fetch_inputs(u32 stage, u32 place) const {
    const u32 within = thread_id() % INPUT_THREADS * 8, term = stage * STAGE_TERMS + within;
    if (stage >= end_stage || term >= F::INPUT_TERMS * divide_up(F::COLUMNS, STRIP) * STRIP) return;
#pragma unroll
    for (u32 own = 0; own < OWN_INPUTS; own++) {
      const u32 slot = own * INPUTS_AT_ONCE + thread_id() / INPUT_THREADS;
      if (slot < task.pairs) copy16_async(ring + place + INPUTS_AT + slot * S::INPUT_BYTES + 2 * within, own_inputs[own] + 2 * term);
    }
  }

  DEVICE void fetch_first_weights() {
    own_tile = tile_of(lesser(lane / TILE_LANES, M - 1)).bytes(args, task.expert);
#pragma unroll 1
    for (u32 nth = 0; nth + 1 < S::DEPTH; nth++) fetch_weights(first_stage + nth, nth * S::STAGE_BYTES);
  }

  // The first group of copies has the weights of all these stages too.
  DEVICE void fetch_first_inputs() {
#pragma unroll
    for (u32 own = 0; own < OWN_INPUTS; own++) {
      const u32 slot = lesser(own * INPUTS_AT_ONCE + thread_id() / INPUT_THREADS, task.pairs - 1);
      own_inputs[own] = S::input(args) + task.vector_offset(slot);
    }
#pragma unroll 1
    for (u32 nth = 0; nth + 1 < S::DEPTH; nth++) {
      fetch_inputs(first_stage + nth, nth * S::STAGE_BYTES);
      commit_copies();
    }
  }

  DEVICE void multiply(u32 stage, u32 place, float (&sums)[M][N][4]) const {
    const u16* x[N];
#pragma unroll
    for (u32 n = 0; n < N; n++) x[n] = (const u16*)(ring + place + INPUTS_AT + (n * 8 + lane / 4) * S::INPUT_BYTES);
#pragma unroll
    for (u32 nth = 0; nth < STAGE_BLOCKS; nth++) {
      const u32 block = stage * STAGE_BLOCKS + nth;
      if (BLOCKS % STAGE_BLOCKS != 0 && block >= BLOCKS) break;
      const u8* const bytes = ring + place + warp * M * TILE_BYTES + nth * B::BLOCK_BYTES;
      // An expert's last task is often short.
      const u32 vectors = S::ROUTED ? task.pairs : S::SWEEP;
      BlockProduct<B, M, N, S::ROUNDED>{bytes, TILE_BYTES, x, nth * B::BLOCK_COLUMNS, block * B::BLOCK_COLUMNS, vectors, offsets}.add_to(sums);
    }
  }

  // When the ring is done with, each warp lays its sums out in it, so that its lanes can store consecutive channels.
  DEVICE float& laid_out(u32 slot, u32 channel) const { return ((float*)ring)[(warp * S::SWEEP + slot) * S::SUMS_PITCH + channel]; }

  // Adds the other splits' sums to those that are laid out, and says whether it has: only the last warp to arrive does.
  DEVICE bool gather_splits() const {
    constexpr u32 FOURS = M * TILE / 4;
    auto partial = [&](u32 at, u32 split) {
      return S::partials(args) + ((u64(task.pair(at / FOURS)) * S::SPLITS + split) * S::UNITS + unit) * (M * TILE) + at % FOURS * 4;
    };
    auto own = [&](u32 at) -> float4& { return *(float4*)&laid_out(at / FOURS, at % FOURS * 4); };
    for (u32 at = lane; at < task.pairs * FOURS; at += 32) *(float4*)partial(at, block_z()) = own(at);
    if (!warp_arrives_last(S::counters(args) + block_y() * S::UNITS + unit, S::SPLITS)) return false;
#pragma unroll 2
    for (u32 at = lane; at < task.pairs * FOURS; at += 32) {
      float4 total{0, 0, 0, 0};
#pragma unroll
      for (u32 split = 0; split < S::SPLITS; split++) {
        const float4 more = load_four_fresh(partial(at, split));
        total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
      }
      own(at) = total;
    }
    __syncwarp();
    return true;
  }

  DEVICE void finish() const {
    constexpr u32 CHANNELS = M * TILE / S::TURNS;
    const u32 channel = lane % CHANNELS, row = channel % TILE;
    float row_scales[S::TURNS];
#pragma unroll
    for (u32 turn = 0; F::ROW_SCALE && turn < S::TURNS; turn++)
      row_scales[turn] = ((const float*)tile_of(channel / TILE + turn).bytes(args, task.expert))[row];
    const Tile<S> tile = tile_of(channel / TILE);
#pragma unroll 2
    for (u32 slot = lane / CHANNELS; slot < task.pairs; slot += 32 / CHANNELS) {
      float products[S::TURNS];
#pragma unroll
      for (u32 turn = 0; turn < S::TURNS; turn++) products[turn] = laid_out(slot, channel + turn * TILE) * (F::ROW_SCALE ? row_scales[turn] : 1);
      S::finish(args, tile.part, task.pair(slot), tile.nth * TILE + row, products);
    }
  }

  DEVICE void run() {
    let_next_launch_start();
    if constexpr (!S::ROUTED) fetch_first_weights();
    wait_for_previous_launch();
    task.find(args);
    if (task.pairs == 0) return commit_copies(), wait_for_copies<0>();
    if constexpr (S::ROUTED) fetch_first_weights();
    fetch_first_inputs();

    float sums[M][N][4] = {};
    u32 reading = 0, filling = (S::DEPTH - 1) * S::STAGE_BYTES;
#pragma unroll 1
    for (u32 stage = first_stage; stage < end_stage; stage++) {
      // Past the barrier, every warp is done with the stage before, so that is filled again.
      wait_for_copies<S::DEPTH - 2>();
      __syncthreads();
      fetch_weights(stage + S::DEPTH - 1, filling);
      fetch_inputs(stage + S::DEPTH - 1, filling);
      commit_copies();
      if (has_tiles) multiply(stage, reading, sums);
      filling = reading;
      reading = next(reading);
    }
    wait_for_copies<0>();
    __syncthreads();
    if (!has_tiles) return;

#pragma unroll
    for (u32 i = 0; i < M * N * 4; i++) {
      const u32 m = i / 4 / N, n = i / 4 % N;
      laid_out(n * 8 + lane % 4 * 2 + i % 2, m * TILE + row_of_sum<F>(i % 4)) = sums[m][n][i % 4];
    }
    __syncwarp();
    if (S::SPLITS == 1 || gather_splits()) finish();
  }
};
