// conv: a causal depthwise convolution, which keeps each sequence's newest inputs in a ring by position.
//
// Buffers   x, out: f32 [rows, WIDTH]; weights: f32 [TAPS, WIDTH]; rings: f32 [sequences, RING, WIDTH].
// Launch    One thread for each channel and row.
// Shape     A run's first thread serves all the rows that reach into the ring, and then writes it: no thread can
//           overwrite what another has yet to read.

template <u32 WIDTH, u32 TAPS, u32 DILATION, u32 RING>
DEVICE void conv(const Args& args, const float* x, const float* weights, float* rings, float* out) {
  constexpr u32 EARLY = TAPS > 1 ? (TAPS - 1) * DILATION : 1;
  const u32 channel = block_x() * THREADS + thread_id();
  const Row& row = row_at(args, block_y());
  if (channel >= WIDTH || (row.run_index > 0 && row.run_index < EARLY)) return;
  const u32 start = row.position - row.run_index, end = row.run_index > 0 ? row.run_index + 1 : lesser(row.run_length, EARLY);
  float* const ring = rings + u64(row.sequence) * RING * WIDTH + channel;
  auto at = [&](u32 index) { return u64(in_run(row, index)) * WIDTH + channel; };
  for (u32 index = row.run_index; index < end; index++) {
    float sum = 0;
#pragma unroll
    for (u32 tap = 0; tap < TAPS; tap++) {
      const u32 back = (TAPS - 1 - tap) * DILATION;
      if (back <= start + index)
        sum += weights[tap * WIDTH + channel] * (back <= index ? x[at(index - back)] : ring[(start + index - back) % RING * WIDTH]);
    }
    out[at(index)] = sum;
  }
  if (row.run_index > 0) return;
  for (u32 index = row.run_length - lesser(row.run_length, RING); index < row.run_length; index++)
    ring[(start + index) % RING * WIDTH] = x[at(index)];
}
