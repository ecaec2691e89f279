// choose_keys: the COUNT groups of keys that score best for a row, and its unfinished group, as a list of positions.
//
// Buffers   out: f32 [rows, (COUNT + 1) * GROUP]: how many positions there are, those in order, and then zeros.
// Launch    One block for each row. Each thread scores one group at a time.
// Shape     The best groups so far stay in shared memory and are merged with each round of new ones by counting, so no buffer
//           grows with the context. Ties go to the earlier group.

template <class C, u32 HEADS, u32 PITCH, u32 GROUP, u32 COUNT>
DEVICE void choose_keys(const Args& args, const u8* all_queries, u8* cache, float* out) {
  u64 *const best = block_shared().best, *const next = block_shared().next;
  float* const queries = block_shared().queries;
  const Row& row = row_at(args, block_x());
  const u32 whole = row.keys_end / GROUP, chosen = lesser(whole, COUNT), tail = row.keys_end % GROUP;
  out += u64(block_x()) * (COUNT + 1) * GROUP;
  for (u32 i = thread_id(); i < HEADS * C::KEY_PITCH; i += THREADS)
    queries[i] = from_bf16(((const u16*)(all_queries + (u64(block_x()) * HEADS + i / C::KEY_PITCH) * PITCH))[i % C::KEY_PITCH]);
  __syncthreads();

  auto score = [&](u32 nth) {
    const u32 position = nth * GROUP + GROUP - 1;
    const u32* key = (const u32*)cache_page<C>(args, cache, row.pages, position, 0) + position % C::PAGE * C::KEY_PITCH / 2;
    float total = 0;
    for (u32 head = 0; head < HEADS; head++) {
      const float* query = queries + head * C::KEY_PITCH;
      float dot = 0;
#pragma unroll 16
      for (u32 i = 0; i < C::KEY_PITCH / 2; i++) dot = fmaf(query[2 * i + 1], from_bf16(key[i] >> 16), fmaf(query[2 * i], from_bf16(key[i]), dot));
      total += fmaxf(dot, 0);
    }
    return total;
  };
  for (u32 base = 0, kept = 0; base < whole && whole > COUNT; base += THREADS) {
    const u32 count = kept + lesser(whole - base, THREADS);
    if (base + thread_id() < whole) best[kept + thread_id()] = ranked(score(base + thread_id()), base + thread_id());
    __syncthreads();
    kept = lesser(count, COUNT);
    if (count == kept) continue;
    for (u32 i = thread_id(); i < count; i += THREADS) {
      u32 above = 0;
      for (u32 j = 0; j < count; j++) above += best[j] > best[i];
      if (above < COUNT) next[above] = best[i];
    }
    __syncthreads();
    for (u32 i = thread_id(); i < COUNT; i += THREADS) best[i] = next[i];
    __syncthreads();
  }

  for (u32 i = thread_id(); i < chosen; i += THREADS) {
    u32 nth = i, before = i;
    if (whole > COUNT) {
      nth = ~u32(best[i]), before = 0;
      for (u32 j = 0; j < COUNT; j++) before += ~u32(best[j]) < nth;
    }
    for (u32 within = 0; within < GROUP; within++) out[1 + before * GROUP + within] = float(nth * GROUP + within);
  }
  for (u32 i = thread_id(); 1 + chosen * GROUP + i < (COUNT + 1) * GROUP; i += THREADS)
    out[1 + chosen * GROUP + i] = i < tail ? float(whole * GROUP + i) : 0;
  if (thread_id() == 0) out[0] = float(chosen * GROUP + tail);
}
