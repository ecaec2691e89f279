// expand: a quantized matrix as row-major bf16, for cuBLAS.
//
// Buffers   out: bf16 [ROWS, columns padded to a strip]. The padding is finite, and meets the input's zeros.
// Launch    One warp for each tile and run of S::STRIPS strips. A lane has eight columns of two rows in each strip.
// Shape     A lane loads all its codes before it stores, and every store is 16 bytes.

template <class F> DEVICE void eight_of_two_rows(const u8* tile, u32 strip, uint4 (&rows)[2]) {
  const u32 group = thread_id() % 32 / 4, quad = thread_id() % 4;
  constexpr u32 STRIPS = F::BLOCK_COLUMNS / STRIP;
  const u8* const block = tile + F::BLOCKS_AT + strip / STRIPS * F::BLOCK_BYTES;
  const u8* const codes = block + F::CODES_AT + strip % STRIPS * F::STRIP_BYTES;
  Scaling<F> scaling(block, (strip % STRIPS * STRIP + quad * 8) / F::GROUP, group);
  if constexpr (F::ROW_SCALE) scaling.times(((const float2*)tile)[group]);
  const uint2 left = four_codes_of_two_rows<F>(codes, 2 * quad, group), right = four_codes_of_two_rows<F>(codes, 2 * quad + 1, group);
  auto joined = [](uint2 first, uint2 second) { return uint4{first.x, first.y, second.x, second.y}; };
  rows[0] = joined(scaling.four_weights(left.x, 0), scaling.four_weights(right.x, 0));
  rows[1] = joined(scaling.four_weights(left.y, 1), scaling.four_weights(right.y, 1));
}

template <class S> DEVICE void expand(const Args& args) {
  using F = typename S::Format;
  constexpr u32 ALL_STRIPS = divide_up(F::COLUMNS, STRIP);
  const u32 nth = block_x() * WARPS + thread_id() / 32, tile = nth / S::RUNS, first_strip = nth % S::RUNS * S::STRIPS;
  const u32 row = tile * TILE + thread_id() % 32 / 4 * 2;
  if (row >= S::ROWS) return;
  auto exists = [&](u32 strip) { return ALL_STRIPS % S::STRIPS == 0 || first_strip + strip < ALL_STRIPS; };
  uint4 weights[S::STRIPS][2];
#pragma unroll
  for (u32 strip = 0; strip < S::STRIPS; strip++)
    if (exists(strip)) eight_of_two_rows<F>(S::weights(args) + u64(tile) * F::TILE_BYTES, first_strip + strip, weights[strip]);
  uint4* const out = (uint4*)S::output(args) + (u64(row) * ALL_STRIPS + first_strip) * 4 + thread_id() % 4;
#pragma unroll
  for (u32 i = 0; i < 2 * S::STRIPS; i++) {
    const u32 which = i / S::STRIPS, strip = i % S::STRIPS;
    if (exists(strip) && (S::ROWS % 2 == 0 || row + which < S::ROWS)) out[(which * ALL_STRIPS + strip) * 4] = weights[strip][which];
  }
}
