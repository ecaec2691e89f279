// attend: softmax(scale * q . keys) . values, for up to S::SLOTS queries that share a KV head.
//
// Buffers   Queries are bf16, padded to a strip. Every key comes from the paged cache, the forward's own too.
// Launch    x is a split of the keys; y a KV head and a slice of its group; z a tile of rows. 256 threads.
// Numerics  Keys go in chunks of 64, aligned to absolute position. With splits, a block serves one row and the last
//           block to arrive adds the splits in order, so a row's bits follow from its position alone.
// Shape     Both products run on tensor cores, with each key and value loaded once for all of the block's queries.
//           Warps share out the keys for the scores, and the columns for the result.
// Chosen    With a list of positions, a block serves one row, and a "key" below is a place in that list.
// Oracle    The reference executor.

template <class S> struct Attend {
  using C = typename S::Cache;
  static constexpr u32 CHUNK = S::CHUNK, M = S::SLOTS / 16, COLUMNS = (C::VALUE_PITCH / 8 + WARPS - 1) / WARPS;

  const Args& args;
  Shared& shared = block_shared();
  const u32 warp = thread_id() / 32, lane = thread_id() % 32, group = lane / 4, quad = lane % 4;
  const u32 head = block_y() / S::SLICES, first_query = block_y() % S::SLICES * S::SLICE;
  const u32 queries = lesser(S::GROUP - first_query, u32(S::SLICE));
  // The rows of one sequence that are being served, and the keys that any of them sees.
  u32 first_row, slots, pages, begin, end;
  float sums[M][COLUMNS][4];

  DEVICE Attend(const Args& args) : args(args) {}

  // `row * heads + head` of a slot.
  DEVICE u64 query_at(u32 slot) const {
    return u64(first_row + slot / queries) * (C::HEADS * S::GROUP) + head * S::GROUP + first_query + slot % queries;
  }

  DEVICE const float* list(u32 row) const { return S::chosen(args) + u64(row) * S::LIST; }
  DEVICE u32 keys_begin(u32 row) const {
    const Row& entry = row_at(args, row);
    return S::LIST ? 0 : greater(entry.keys_end - lesser(entry.keys_end, u32(S::WINDOW)), entry.keys_start);
  }
  DEVICE u32 keys_end(u32 row) const {
    const Row& entry = row_at(args, row);
    return S::LIST ? to_index(list(row)[0], S::LIST) : entry.keys_end + (S::AHEAD ? entry.run_length - entry.run_index - 1 : 0);
  }
  DEVICE u32 position(u32 key) const { return S::LIST ? to_index(list(first_row)[1 + key], row_at(args, first_row).keys_end) : key; }
  DEVICE const u8* page(u32 position) const { return cache_page<C>(args, S::cache(args), pages, position, head); }

  DEVICE void start() {
    for (u32 at = thread_id(); at < S::SLOTS * C::KEY_PITCH / 8; at += THREADS) {
      const u32 slot = at / (C::KEY_PITCH / 8), column = at % (C::KEY_PITCH / 8) * 8;
      *(uint4*)&shared.queries[slot][column] =
          slot < slots ? *(const uint4*)(S::queries(args) + query_at(slot) * S::PITCH + 2 * column) : uint4{0, 0, 0, 0};
    }
    if (const u32 slot = thread_id(); slot < slots) {
      shared.end[slot] = keys_end(first_row + slot / queries);
      shared.begin[slot] = keys_begin(first_row + slot / queries);
      shared.largest[slot] = -3e38f, shared.total[slot] = 0;
    }
#pragma unroll
    for (u32 i = 0; i < M * COLUMNS * 4; i++) sums[i / 4 / COLUMNS][i / 4 % COLUMNS][i % 4] = 0;
    __syncthreads();
  }

  DEVICE void score(u32 base) {
    const u32 key = base + warp * 8 + group;
    const bool seen = key >= begin && key < end;
    const u32 at = position(seen ? key : begin);
    const u8* const from = page(at);
    float dots[M][4] = {};
#pragma unroll 8
    for (u32 column = quad * 8; column < quad * 8 + C::KEY_PITCH; column += STRIP) {
      const uint4 k = seen ? cache_eight<C, true>(from, at % C::PAGE, column) : uint4{0, 0, 0, 0};
#pragma unroll
      for (u32 m = 0; m < M; m++) multiply(dots[m], shared.queries[m * 16 + group], shared.queries[m * 16 + group + 8], column, k);
    }
#pragma unroll
    for (u32 i = 0; i < M * 4; i++) shared.scores[i / 4 * 16 + group + i % 4 / 2 * 8][warp * 8 + quad * 2 + i % 2] = dots[i / 4][i % 4];
  }

  // One strip of a product in which each lane has eight consecutive columns of both operands.
  DEVICE static void multiply(float (&sum)[4], const u16* upper_row, const u16* lower_row, u32 column, uint4 b) {
    const uint4 upper = *(const uint4*)(upper_row + column), lower = *(const uint4*)(lower_row + column);
    mma(sum, upper.x, lower.x, upper.y, lower.y, b.x, b.y);
    mma(sum, upper.z, lower.z, upper.w, lower.w, b.z, b.w);
  }

  DEVICE void weigh(u32 base) {
    for (u32 slot = warp; slot < slots; slot += WARPS) {
      float score[2];
#pragma unroll
      for (u32 i = 0; i < 2; i++) {
        const u32 key = base + 2 * lane + i;
        score[i] = key >= shared.begin[slot] && key < shared.end[slot] ? shared.scores[slot][2 * lane + i] * S::scale() : -infinity();
      }
      // A NaN is passed over here, and comes back as a weight.
      const float before = shared.largest[slot], largest = warp_fold(fmaxf(before, fmaxf(score[0], score[1])), Most());
      const u32 weights = to_bf16x2(expf(score[0] - largest), expf(score[1] - largest));
      const float total = warp_fold(from_bf16(weights) + from_bf16(weights >> 16), Sum()), shrink = expf(before - largest);
      *(u32*)&shared.weights[slot][2 * lane] = weights;
      __syncwarp();
      if (lane == 0) shared.largest[slot] = largest, shared.shrink[slot] = shrink, shared.total[slot] = shared.total[slot] * shrink + total;
    }
  }

  // Slots past `slots` compute on stale shared memory, and are never stored.
  DEVICE void gather(u32 base) {
#pragma unroll
    for (u32 i = 0; i < M * COLUMNS * 4; i++) sums[i / 4 / COLUMNS][i / 4 % COLUMNS][i % 4] *= shared.shrink[i / 4 / COLUMNS * 16 + group + i % 4 / 2 * 8];
#pragma unroll
    for (u32 along = quad * 8; along < quad * 8 + CHUNK; along += STRIP) {
      const u32 key = base + along;
      const bool any = key + 8 > begin && key < end;
      // Eight keys lie side by side, unless they were chosen.
      const u8* from[S::LIST ? 8 : 1];
      u32 slot[S::LIST ? 8 : 1];
#pragma unroll
      for (u32 i = 0; i < (S::LIST ? 8 : 1); i++) {
        const u32 at = position(any && key + i < end ? key + i : begin);
        from[i] = page(at), slot[i] = at % C::PAGE;
      }
      // Slots past the end may hold anything, and a weight of 0 would not hide a NaN.
      auto mask = [&](u32 word) { return key + 2 * word + 1 < end ? ~0u : key + 2 * word < end ? 0xffffu : 0u; };
#pragma unroll
      for (u32 c = 0; c < COLUMNS; c++) {
        const u32 column = (c * WARPS + warp) * 8 + group;
        if (column >= C::VALUE_PITCH) break;
        uint4 v{0, 0, 0, 0};
        if constexpr (S::LIST > 0) {
          auto one = [&](u32 i) { return cache_one<C>(from[i], slot[i], C::KEY_PITCH + column); };
          auto pair = [&](u32 i) { return one(i) | one(i + 1) << 16; };
          v = {pair(0), pair(2), pair(4), pair(6)};
        } else if (any) {
          v = cache_eight<C, false>(from[0], slot[0], C::KEY_PITCH + column);
        }
        v = {v.x & mask(0), v.y & mask(1), v.z & mask(2), v.w & mask(3)};
#pragma unroll
        for (u32 m = 0; m < M; m++) multiply(sums[m][c], shared.weights[m * 16 + group], shared.weights[m * 16 + group + 8], along, v);
      }
    }
  }

  template <class Visit> DEVICE void each_sum(Visit visit) const {
#pragma unroll
    for (u32 i = 0; i < M * COLUMNS * 4; i++) {
      const u32 m = i / 4 / COLUMNS, c = i / 4 % COLUMNS;
      const u32 slot = m * 16 + group + i % 4 / 2 * 8, column = (c * WARPS + warp) * 8 + quad * 2 + i % 2;
      if (slot < slots && column < C::VALUE_WIDTH) visit(slot, column, sums[m][c][i % 4]);
    }
  }

  // A split's sums, then its largest score and its total weight.
  DEVICE float* partial(u32 slot, u32 split) const { return S::partials(args) + (query_at(slot) * S::SPLITS + split) * (C::VALUE_PITCH + 2); }

  DEVICE void combine(u32 splits) {
    each_sum([&](u32 slot, u32 column, float sum) { partial(slot, block_x())[column] = sum; });
    if (const u32 slot = thread_id(); slot < slots) {
      partial(slot, block_x())[C::VALUE_PITCH] = shared.largest[slot];
      partial(slot, block_x())[C::VALUE_PITCH + 1] = shared.total[slot];
    }
    __threadfence();
    __syncthreads();
    u32* const counter = S::counters(args) + query_at(0);
    if (thread_id() == 0) shared.arrived[0] = atomicAdd(counter, 1u) + 1;
    __syncthreads();
    if (shared.arrived[0] != splits) return;
    __threadfence();
    if (thread_id() == 0) *counter = 0;

    for (u32 slot = warp; slot < slots; slot += WARPS) {
      const float own = lane < splits ? load_fresh(partial(slot, lane) + C::VALUE_PITCH) : -infinity();
      const float weight = expf(own - warp_fold(own, Most()));
      const float total = warp_fold(lane < splits ? weight * load_fresh(partial(slot, lane) + C::VALUE_PITCH + 1) : 0, Sum());
      shared.scores[slot][lane] = weight / total;
    }
    __syncthreads();
    for (u32 at = thread_id(); at < slots * C::VALUE_WIDTH; at += THREADS) {
      const u32 slot = at / C::VALUE_WIDTH, column = at % C::VALUE_WIDTH;
      float sum = 0;
#pragma unroll 8
      for (u32 split = 0; split < splits; split++) sum = fmaf(shared.scores[slot][split], load_fresh(partial(slot, split) + column), sum);
      S::store(args, query_at(slot), column, sum);
    }
  }

  DEVICE void run() {
    let_next_launch_start();
    wait_for_previous_launch();
    const u32 end_row = lesser((block_z() + 1) * S::TILE_ROWS, S::rows(args));
    for (u32 row = block_z() * S::TILE_ROWS; row < end_row;) {
      first_row = row, pages = row_at(args, row).pages, begin = ~0u, end = 0;
      for (; row < end_row && row_at(args, row).pages == pages; row++)
        begin = lesser(begin, keys_begin(row)), end = greater(end, keys_end(row));
      slots = (row - first_row) * queries;
      const u32 first_chunk = begin / CHUNK, chunks = (end + CHUNK - 1) / CHUNK - first_chunk;
      const u32 splits = lesser(greater(chunks, 1u), u32(S::SPLITS));
      if (block_x() >= splits) return;
      start();
      for (u32 chunk = block_x(); chunk < chunks; chunk += S::SPLITS) {
        score((first_chunk + chunk) * CHUNK);
        __syncthreads();
        weigh((first_chunk + chunk) * CHUNK);
        __syncthreads();
        gather((first_chunk + chunk) * CHUNK);
      }
      if (splits > 1) combine(splits);
      else each_sum([&](u32 slot, u32 column, float sum) { S::store(args, query_at(slot), column, sum / shared.total[slot]); });
      __syncthreads();
    }
  }
};
