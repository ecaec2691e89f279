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
    else total = block_fold<WARPS>(total, scratch, join);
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
