// merge: adds up the partials of a split attention, and divides by the total weight.
//
// Buffers   out: f32 or bf16 [rows, heads * WIDTH]. With S::LSE, each row ends with the log-sum-exp of each head.
// Launch    One warp for each row, head and run of columns. A lane has four columns, of every S::WAYS-th partial.
// Numerics  The order of the sums follows from a row's count of partials, and from S::WAYS.
// Shape     A deep row has megabytes of partials. A launch of its own spreads them over the card, where the last block of
//           the attention would have to read them alone.

template <class S> DEVICE void store_merged(const Args& args, u32 row, u32 head, u32 column, const float (&values)[4]) {
  u8* const out = S::output(args) + u64(row) * S::ROW_BYTES;
  const u32 at = head * S::HEAD_PITCH + column;
  constexpr bool IS_ALIGNED = S::WIDTH % 4 == 0 && S::ROW_BYTES % 16 == 0;
  if constexpr (IS_ALIGNED && S::ROUNDS) {
    *(uint2*)((u16*)out + at) = {to_bf16x2(values[0], values[1]), to_bf16x2(values[2], values[3])};
  } else if constexpr (IS_ALIGNED) {
    *(float4*)((float*)out + at) = to_float4(values);
  } else {
#pragma unroll
    for (u32 i = 0; i < 4 && column + i < S::WIDTH; i++) {
      if constexpr (S::ROUNDS) ((u16*)out)[at + i] = to_bf16(values[i]);
      else ((float*)out)[at + i] = values[i];
    }
  }
}

template <class S> DEVICE void merge(const Args& args) {
  constexpr u32 LANES = 32 / S::WAYS;
  const u32 nth = block_x() * WARPS + thread_id() / 32, lane = thread_id() % 32;
  const u32 row = nth / S::RUNS / S::QUERY_HEADS, head = nth / S::RUNS % S::QUERY_HEADS;
  if (row >= row_count(args)) return;
  const u32 column = (nth % S::RUNS * LANES + lane % LANES) * 4;
  const uint2 place = ((const uint2*)S::partials(args))[row];
  // Whatever a faulty launch has left there, the self-check must see a wrong result and not a crash.
  const u32 count = lesser(place.y, u32(S::MOST)), first = lesser(place.x, S::ROOM - count);

  float largest = -infinity();
#pragma unroll 4
  for (u32 at = lane; at < count; at += 32) largest = fmaxf(largest, partial_at<S>(args, first + at, head)[S::LARGEST_AT]);
  largest = warp_fold(largest, Most());

  float sums[4] = {}, total = 0;
#pragma unroll 8
  for (u32 at = lane / LANES; at < count; at += S::WAYS) {
    const float* const partial = partial_at<S>(args, first + at, head);
    const float2 softmax = *(const float2*)(partial + S::LARGEST_AT);
    float own[4];
    from_float4(own, *(const float4*)(partial + lesser(column, S::LARGEST_AT - 4)));
    const float weight = power_of_two(softmax.x - largest);
    total = fmaf(weight, softmax.y, total);
#pragma unroll
    for (u32 i = 0; i < 4; i++) sums[i] = fmaf(weight, own[i], sums[i]);
  }
#pragma unroll
  for (u32 mask = LANES; mask < 32; mask *= 2) {
    total += across(total, mask);
#pragma unroll
    for (u32 i = 0; i < 4; i++) sums[i] += across(sums[i], mask);
  }
  const bool is_empty = S::MAY_BE_EMPTY && count == 0;
  if (is_empty) total = 1;
  if (S::LSE && lane == 0 && column == 0) {
    float* const log_sums = (float*)(S::output(args) + u64(row) * S::ROW_BYTES) + S::QUERY_HEADS * S::WIDTH;
    log_sums[head] = is_empty ? S::empty_lse(args) : largest / LOG2_E + logf(total);
  }
  const float values[] = {sums[0] / total, sums[1] / total, sums[2] / total, sums[3] / total};
  if (lane < LANES && column < S::WIDTH) store_merged<S>(args, row, head, column, values);
}
