// pool: makes one row of an input's rows, or of each EVERY of them.
//
// Buffers   x: f32 [rows, WIDTH]; out: f32 [pooled rows, LEN]. LEN is WIDTH, or EVERY * WIDTH where rows are joined.
// Launch    One block for each pooled row and 32 elements. A warp reads 128 bytes of a row, and the warps take rows in turn.
// Numerics  A mean is summed in an order that follows from its count of rows alone.
// Oracle    cpu::pool.

enum class How { Mean, Max, First, Last, Join };

template <How HOW, u32 EVERY, u32 WIDTH, u32 LEN> DEVICE void pool(const Args& args, const float* x, float* out) {
  const u32 lane = thread_id() % 32, warp = thread_id() / 32;
  const u32 first = EVERY ? block_x() * EVERY : row_at(args, block_x()).nth_run;
  const u32 count = EVERY ? EVERY : row_at(args, first).run_length;
  const float* rows = x + u64(first) * WIDTH;
  out += u64(block_x()) * LEN;
  if constexpr (HOW == How::Mean || HOW == How::Max) {
    const u32 at = block_y() * 32 + lane;
    auto join = [](float a, float b) { return HOW == How::Mean ? a + b : Most()(a, b); };
    float folded = HOW == How::Mean ? 0.0f : -infinity();
    if (at < LEN) {
#pragma unroll 4
      for (u32 row = warp; row < count; row += WARPS) folded = join(folded, rows[u64(row) * WIDTH + at]);
    }
    block_shared().folded[warp][lane] = folded;
    __syncthreads();
    if (warp > 0 || at >= LEN) return;
#pragma unroll
    for (u32 other = 1; other < WARPS; other++) folded = join(folded, block_shared().folded[other][lane]);
    out[at] = HOW == How::Mean ? folded / float(count) : folded;
  } else {
    // A copy has no rows to share out, so its block takes one element for each thread.
    const u32 at = block_y() * THREADS + thread_id();
    if (at < LEN) out[at] = rows[u64(HOW == How::Last ? count - 1 : 0) * WIDTH + at];
  }
}
