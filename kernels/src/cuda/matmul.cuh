// matmul: the products of up to S::SWEEP input vectors with one or more matrices, streamed once.
//
// Buffers   Inputs are bf16, or sums of two beside a wide matrix, padded with zeros to a strip.
//           S::finish writes each product, through an epilogue if there is one.
// Launch    x shares out the tiles; y is a sweep of rows, or a task of one expert. 256 threads.
// Numerics  Each warp sums one of eight segments that follow from the columns and the format alone, and those are added in
//           order. So a product has the same bits in any batch or grid, and beside any other parts.
// Shape     Each warp copies its segments through a ring in shared memory, which it fills before it waits for the
//           previous launch: memory stays busy while the small launches between matmuls run.
// Oracle    The reference executor.

template <class S> struct Matmul {
  using F = typename S::Format;
  static constexpr u32 N = S::SWEEP / 8, STAGES = S::STAGES, STAGE_BYTES = S::STAGE_BLOCKS * F::BLOCK_BYTES;
  static constexpr bool WHOLE_STAGES = F::BLOCKS % S::STAGE_BLOCKS == 0;

  const Args& args;
  Shared& shared = block_shared();
  const u32 warp = thread_id() / 32, lane = thread_id() % 32;
  // The last warps may have a short segment, or none.
  const u32 first_block = warp * STAGES * S::STAGE_BLOCKS, blocks = F::BLOCKS - lesser(first_block, u32(F::BLOCKS));
  // An item is one tile of one part.
  const u32 items = (S::TILES - block_x() + S::GRID - 1) / S::GRID * S::TURNS;
  u8* const ring = shared.rings + warp * S::DEPTH * STAGE_BYTES;
  const uint4 offsets = minus_128s<F>(args);
  Task<S> task;

  DEVICE Matmul(const Args& args) : args(args) {}

  DEVICE Tile<S> tile_of(u32 item) const { return {block_x() + item / S::TURNS * S::GRID, item % S::TURNS}; }

  // What is left to copy of one item's segment.
  struct Cursor {
    const u8* bytes;
    // It is 0 or less past the end of the matrix, and of the items.
    int blocks;
  };
  DEVICE Cursor segment_of(u32 item) const {
    const u8* const bytes = tile_of(item).bytes(args, task.expert) + first_block_offset<F>(first_block);
    return {bytes + staged_offset<F>(lane * 16), item < items ? int(blocks) : 0};
  }

  // Starts the copy of a stage, and moves the cursor past it.
  DEVICE void fetch(Cursor& from, u8* stage) const {
#pragma unroll
    for (u32 at = 0; at < STAGE_BYTES; at += 32 * 16) {
      const u32 own = at + lane * 16;
      const bool exists = int(WHOLE_STAGES ? 0 : own / F::BLOCK_BYTES) < from.blocks;
      if (exists && (at + 32 * 16 <= STAGE_BYTES || own < STAGE_BYTES)) copy16_async(stage + own, from.bytes + staged_offset<F>(at));
    }
    commit_copies();
    from = {from.bytes + first_block_offset<F>(S::STAGE_BLOCKS) - first_block_offset<F>(0), from.blocks - int(S::STAGE_BLOCKS)};
  }

  // Gives the cursor, which from then on stays S::DEPTH stages ahead of the products.
  DEVICE Cursor fill_ring() const {
    Cursor cursor;
#pragma unroll
    for (u32 nth = 0; nth < S::DEPTH; nth++) {
      if (nth % STAGES == 0) cursor = segment_of(nth / STAGES);
      fetch(cursor, ring + nth * STAGE_BYTES);
    }
    return cursor;
  }

  // Takes this warp's segment of an item through the ring, from the stage at `place` on.
  DEVICE void multiply(u32 item, const u16* const (&x)[N], Cursor& cursor, u32& place, float (&sums)[1][N][4]) const {
    // The cursor comes to the start of an item once in this loop.
    constexpr u32 TURNING_STAGE = (STAGES - S::DEPTH % STAGES) % STAGES;
    const Cursor next = segment_of(item + divide_up(S::DEPTH, STAGES));
#pragma unroll 1
    for (u32 first = 0; first < STAGES * S::STAGE_BLOCKS; first += S::STAGE_BLOCKS) {
      wait_for_copies<S::DEPTH - 1>();
      __syncwarp();
#pragma unroll S::UNROLLED_BLOCKS
      for (u32 nth = 0; nth < S::STAGE_BLOCKS; nth++) {
        if (first + (WHOLE_STAGES ? 0 : nth) >= blocks) break;
        const u32 column = (first_block + first + nth) * F::BLOCK_COLUMNS;
        BlockProduct<F, 1, N, false>{ring + place + nth * F::BLOCK_BYTES, 0, x, column, column, S::SWEEP, offsets}.add_to(sums);
      }
      __syncwarp();
      if (first == TURNING_STAGE * S::STAGE_BLOCKS) cursor = next;
      fetch(cursor, ring + place);
      place = place == (S::DEPTH - 1) * STAGE_BYTES ? 0 : place + STAGE_BYTES;
    }
  }

  DEVICE void run() {
    let_next_launch_start();
    Cursor cursor;
    if constexpr (!S::ROUTED) cursor = fill_ring();
    wait_for_previous_launch();
    task.find(args);
    S::warm(args);
    if (task.pairs == 0) return wait_for_copies<0>();
    if constexpr (S::ROUTED) cursor = fill_ring();

    const u8* const input = S::input(args, shared, task.pairs);
    const u16* x[N];
#pragma unroll
    for (u32 n = 0; n < N; n++) x[n] = (const u16*)(input + task.vector_offset(lesser(n * 8 + lane / 4, task.pairs - 1)));

    constexpr u32 OWN = divide_up(S::VECTORS * TILE, THREADS);
    float products[OWN][S::TURNS] = {};
    for (u32 item = 0, place = 0; item < items; item++) {
      float sums[1][N][4] = {};
      multiply(item, x, cursor, place, sums);

      // Two sets of partial sums take turns, so one barrier an item is enough.
      float* const set = shared.partials + item % 2 * WARPS * S::VECTORS * TILE;
#pragma unroll
      for (u32 i = 0; i < N * 4; i++) {
        const u32 slot = i / 4 * 8 + lane % 4 * 2 + i % 2;
        if (slot < S::VECTORS) set[(warp * S::VECTORS + slot) * TILE + row_of_sum<F>(i % 4)] = sums[0][i / 4][i % 4];
      }
      __syncthreads();
      const Tile<S> tile = tile_of(item);
#pragma unroll
      for (u32 own = 0; own < OWN; own++) {
        const u32 slot = (own * THREADS + thread_id()) / TILE, row = thread_id() % TILE;
        if (slot >= task.pairs) break;
        float total = 0;
#pragma unroll
        for (u32 from = 0; from < WARPS; from++) total += set[(from * S::VECTORS + slot) * TILE + row];
        if constexpr (F::ROW_SCALE) total *= ((const float*)tile.bytes(args, task.expert))[row];
#pragma unroll
        for (u32 turn = 0; turn < S::TURNS; turn++) products[own][turn] = turn + 1 < S::TURNS ? products[own][(turn + 1) % S::TURNS] : total;
        if (item % S::TURNS == S::TURNS - 1) S::finish(args, tile.part, task.pair(slot), tile.nth * TILE + row, products[own]);
      }
    }
    S::sequel(args, shared, task.pairs);
  }
};
