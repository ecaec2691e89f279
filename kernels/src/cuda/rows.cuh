// The parts of a row program that need the whole block. Generated code gives each an element as a function of its index.
//
// Numerics  The order of a fold follows from its width alone, so it is the same in a kernel of its own and in a prologue.

DEVICE float inverse_root(float squares, float width, float eps) {
  const float inverse = 1 / sqrtf(squares / width + eps);
  return inverse == 0 ? infinity() * 0 : inverse;  // squares that overflow must not turn a row into zeros in silence
}

// out[group] = finish(the fold of its WIDTH items). `scratch` has a float for each warp.
template <u32 GROUPS, u32 WIDTH, class Join, class Item, class Finish>
DEVICE void fold_groups(float* out, float* scratch, float neutral, Join join, Item item, Finish finish) {
  constexpr u32 LANES = WIDTH > 512 ? THREADS : 32;
  const u32 lane = thread_id() % LANES;
  for (u32 group = thread_id() / LANES; group < GROUPS; group += THREADS / LANES) {
    float total = neutral;
#pragma unroll 8
    for (u32 at = lane; at < WIDTH; at += LANES) total = join(total, item(group * WIDTH + at));
    if constexpr (LANES == 32) total = warp_fold(total, join);
    else total = block_fold(total, scratch, join);
    if (lane == 0) out[group] = finish(total);
  }
  __syncthreads();
}

// The indices of each group's COUNT largest items: largest first, ties to the lowest.
template <u32 GROUPS, u32 WIDTH, u32 COUNT, class Item> DEVICE void top_k(float* out, Item item) {
  for (u32 group = thread_id() / 32; group < GROUPS; group += WARPS) {
    u64 previous = 0;
    for (u32 nth = 0; nth < COUNT; nth++) {
      u64 best = 0;
      for (u32 at = thread_id() % 32; at < WIDTH; at += 32) {
        const u64 key = ranked(item(group * WIDTH + at), at);
        if (nth == 0 || key < previous) best = greater(best, key);
      }
      previous = warp_fold(best, Most());
      if (thread_id() % 32 == 0) out[group * COUNT + nth] = float(~u32(previous));
    }
  }
  __syncthreads();
}

// The same for one group, by the whole block: an item's place is the count of those above it. Of more items than threads,
// only those are counted that reach the COUNT-th of the threads' best. `keys` has room for a key of each thread, for
// two more, and for all the items of COUNT threads.
template <u32 WIDTH, u32 COUNT, class Item> DEVICE void top_k_by_counting(float* out, u64* keys, Item item) {
  auto count_above = [](const u64* all, u32 count, u64 key) {
    u32 above = 0;
#pragma unroll 8
    for (u32 at = 0; at < count; at++) above += all[at] > key;
    return above;
  };
  u64 own = 0;
#pragma unroll 8
  for (u32 at = thread_id(); at < WIDTH; at += THREADS) own = greater(own, ranked(item(at), at));
  keys[thread_id()] = own;
  __syncthreads();
  const u32 place = thread_id() < WIDTH ? count_above(keys, lesser(WIDTH, THREADS), own) : COUNT;
  if constexpr (WIDTH <= THREADS) {
    if (place < COUNT) out[place] = float(~u32(own));
  } else {
    u64 &floor = keys[THREADS], *const candidates = keys + THREADS + 2;
    u32& count = *(u32*)(keys + THREADS + 1);
    if (place == COUNT - 1) floor = own, count = 0;
    __syncthreads();
    for (u32 at = thread_id(); place < COUNT && at < WIDTH; at += THREADS)
      if (const u64 key = ranked(item(at), at); key >= floor) candidates[atomicAdd(&count, 1u)] = key;
    __syncthreads();
    for (u32 at = thread_id(); at < count; at += THREADS)
      if (const u32 above = count_above(candidates, count, candidates[at]); above < COUNT) out[above] = float(~u32(candidates[at]));
  }
  __syncthreads();
}
