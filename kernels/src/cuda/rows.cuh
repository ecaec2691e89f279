// The parts of a row program that need the whole block. Generated code gives each an element as a function of its index.
//
// Numerics  The order of a fold follows from its width alone, so it is the same in a kernel of its own and in a prologue.
// Shape     Every thread takes the same steps through a loop, and repeats the last item where it has none. With no branch
//           between them, the loads of all the steps are on their way together.

// A loop goes in batches of so many steps, unless it is unrolled WHOLE so that its step can index an array in registers.
constexpr u32 BATCH = 8;

// A thread's item at one step of a loop over COUNT, of which it takes each STRIDE-th. Only the last step can lack one.
template <u32 COUNT, u32 STRIDE> struct Step {
  u32 start, step;

  DEVICE bool exists() const { return (step + 1) * STRIDE <= COUNT || start + step * STRIDE < COUNT; }
  DEVICE u32 index() const { return exists() ? start + step * STRIDE : COUNT - 1; }
};

DEVICE float inverse_root(float squares, float width, float eps) {
  const float inverse = 1 / sqrtf(squares / width + eps);
  return inverse == 0 ? infinity() * 0 : inverse;  // squares that overflow must not turn a row into zeros in silence
}

// Loads a word from each 32 bytes, all at once, which leaves them in the first-level cache. `keep_loads` takes the result.
template <u32 BYTES> DEVICE u32 touch(const u8* from) {
  u32 mixed = 0;
#pragma unroll
  for (u32 step = 0; step < divide_up(BYTES, THREADS * 32); step++)
    mixed ^= ((const u32*)from)[Step<BYTES / 4, THREADS * 8>{thread_id() * 8, step}.index()];
  return mixed;
}
// The compiler would drop loads whose results have no use. Nothing reads this word.
DEVICE void keep_loads(u32 mixed, u32& unread) {
  if (mixed == 0x7fc5a5a5) unread = 0;
}

// out[group] = finish(the fold of its WIDTH items). `scratch` has a float for each warp.
template <u32 GROUPS, u32 WIDTH, bool WHOLE, class Join, class Item, class Finish>
DEVICE void fold_groups(float* out, float* scratch, float neutral, Join join, Item item, Finish finish) {
  constexpr u32 LANES = WIDTH > 512 ? THREADS : 32, AT_ONCE = THREADS / LANES;
  constexpr u32 STEPS = divide_up(WIDTH, LANES), ROUNDS = divide_up(GROUPS, AT_ONCE);
  constexpr u32 UNROLLED_STEPS = WHOLE ? STEPS : lesser(STEPS, BATCH), UNROLLED_ROUNDS = greater(2 * BATCH / STEPS, 1u);
  const u32 lane = thread_id() % LANES;
#pragma unroll UNROLLED_ROUNDS
  for (u32 round = 0; round < ROUNDS; round++) {
    const u32 group = round * AT_ONCE + thread_id() / LANES, first = lesser(group, GROUPS - 1) * WIDTH;
    float total = neutral;
#pragma unroll UNROLLED_STEPS
    for (u32 step = 0; step < STEPS; step++) {
      const Step<WIDTH, LANES> at{lane, step};
      const float own = item(first + at.index(), step);
      if (at.exists()) total = join(total, own);
    }
    if constexpr (LANES == 32) total = warp_fold(total, join);
    else total = block_fold(total, scratch, join);
    const float result = finish(total);
    if (lane == 0 && group < GROUPS) out[group] = result;
  }
  __syncthreads();
}

// Stores each STRIDE-th of COUNT items. No load may pass a store, so a batch of items is computed before any is stored.
template <u32 COUNT, u32 STRIDE, bool WHOLE, class Item, class Store> DEVICE void store_each(u32 start, Item item, Store store) {
  constexpr u32 STEPS = divide_up(COUNT, STRIDE), AT_ONCE = WHOLE ? STEPS : lesser(STEPS, BATCH);
#pragma unroll 1
  for (u32 first = 0; first < STEPS; first += AT_ONCE) {
    float items[AT_ONCE];
#pragma unroll
    for (u32 nth = 0; nth < AT_ONCE; nth++) items[nth] = item(Step<COUNT, STRIDE>{start, first + nth}.index(), nth);
#pragma unroll
    for (u32 nth = 0; nth < AT_ONCE; nth++)
      if (const Step<COUNT, STRIDE> at{start, first + nth}; at.exists()) store(at.index(), items[nth]);
  }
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
