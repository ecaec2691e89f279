// Reads packed weights, in the layout that layout.rs describes. F has a matrix's constants.

enum Kind { BF16, F16, F32, INTEGER, TABLE, E4M3, BOOK };
enum ScaleKind { SCALE_BF16, SCALE_F16, SCALE_F32, SCALE_E4M3, SCALE_E8M0, SCALE_NESTED, SCALE_NESTED_ODD };

template <u32 KIND> DEVICE float float_at(const u8* all, u64 at) {
  if constexpr (KIND == F32) return ((const float*)all)[at];
  else if constexpr (KIND == F16) return from_f16(((const u16*)all)[at]);
  else return from_bf16(((const u16*)all)[at]);
}

// Moved into an f16, an E4M3 code is 256 times too small, subnormals included.
DEVICE float from_e4m3(u32 code) {
  return (code & 127) == 127 ? infinity() * 0 : from_f16(u16((code & 128) << 8 | (code & 127) << 7)) * 256;
}

// Eight floats from the one at `first` on, as so many terms of bf16 that add up to them. Each rounds what is left.
template <u32 KIND, u32 TERMS> DEVICE void bf16_terms(const u8* all, u32 first, uint4 (&terms)[TERMS]) {
  float rest[8];
  if constexpr (KIND == F32) {
#pragma unroll
    for (u32 half = 0; half < 2; half++) from_float4(*(float(*)[4])(rest + 4 * half), ((const float4*)all)[first / 4 + half]);
  } else {
    terms[0] = ((const uint4*)all)[first / 8];
    if constexpr (KIND == BF16) return;
    const u32 words[] = {terms[0].x, terms[0].y, terms[0].z, terms[0].w};
#pragma unroll
    for (u32 i = 0; i < 8; i++) rest[i] = from_f16(u16(words[i / 2] >> i % 2 * 16));
  }
  auto take_pair = [&](u32 at) {
    const u32 pair = to_bf16x2(rest[at], rest[at + 1]);
    rest[at] -= from_bf16(pair);
    rest[at + 1] -= from_bf16(pair >> 16);
    return pair;
  };
#pragma unroll
  for (u32 term = 0; term < TERMS; term++) terms[term] = {take_pair(0), take_pair(2), take_pair(4), take_pair(6)};
}

// A nested factor is packed as 128 more than itself, and becomes a float by being placed under the exponent of 32768.
constexpr float NESTED_LIFT = 32768 + 128;

// The nth two of a run of factors, in one load. Nested ones are still lifted.
template <u32 SCALE> DEVICE void two_factors(const u8* all, u32 nth, float (&factors)[2]) {
  if constexpr (SCALE == SCALE_F32) {
    const float2 both = ((const float2*)all)[nth];
    factors[0] = both.x, factors[1] = both.y;
  } else {
    constexpr u32 BITS = SCALE <= SCALE_F16 ? 16 : 8;
    const u32 both = BITS == 16 ? ((const u32*)all)[nth] : ((const u16*)all)[nth];
#pragma unroll
    for (u32 which = 0; which < 2; which++) {
      const u32 bits = both >> which * BITS & (1 << BITS) - 1;
      if constexpr (SCALE == SCALE_BF16) factors[which] = from_bf16(bits);
      else if constexpr (SCALE == SCALE_F16) factors[which] = from_f16(u16(bits));
      else if constexpr (SCALE == SCALE_E4M3) factors[which] = from_e4m3(bits);
      else if constexpr (SCALE == SCALE_E8M0) factors[which] = __uint_as_float(greater(bits << 23, 1u << 22));
      else factors[which] = __uint_as_float(__byte_perm(both, __float_as_uint(32768.0f), 0x7404 | which << 4));
    }
  }
}

// The odd factors that one group has for the rows `2 * pair` and the next, lifted likewise.
DEVICE void two_odd_factors(const u8* all, u32 group, u32 pair, float (&factors)[2]) {
  const u32 nibbles = ((const u16*)all)[group / 2 * (TILE / 2) + pair] >> group % 2 * 4;
  const u32 both = nibbles << 1 & 0x1e1e | 0x8181;
#pragma unroll
  for (u32 which = 0; which < 2; which++) factors[which] = __uint_as_float(__byte_perm(both, __float_as_uint(32768.0f), 0x7404 | which << 4));
}

// The scale and the bias of one group of a block, for the rows `2 * pair` and the next.
template <class F> struct Factors {
  float scale[2], bias[2] = {};

  // The bias comes multiplied by `bias_times`.
  DEVICE Factors(const u8* block, u32 group, u32 pair, float bias_times = 1) {
    read(block + F::SCALES_AT, block, group, pair, F::FACTOR, scale);
    if constexpr (F::BIAS) read(block + F::BIASES_AT, block + 2 * TILE, group, pair, bias_times, bias);
  }

  DEVICE static void read(const u8* all, const u8* all_outer, u32 group, u32 pair, float times, float (&factors)[2]) {
    if constexpr (F::SCALE == SCALE_NESTED_ODD) two_odd_factors(all, group, pair, factors);
    else two_factors<F::SCALE>(all, group * (TILE / 2) + pair, factors);
    float outer[2];
    if constexpr (F::SCALE >= SCALE_NESTED) two_factors<SCALE_F16>(all_outer, pair, outer);
#pragma unroll
    for (u32 which = 0; which < 2; which++) {
      // An f16 times the lift is exact, so taking the lift off in the same instruction loses nothing.
      if constexpr (F::SCALE >= SCALE_NESTED) factors[which] = fmaf(factors[which], outer[which] * times, outer[which] * times * -NESTED_LIFT);
      else factors[which] *= times;
    }
  }
};

// Four codes of four bits, one in each byte, through the format's table.
template <class F> DEVICE u32 through_table(u32 codes) {
  const u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x20), select = nibbles & 0x7777;
  const u32 low = __byte_perm(F::TABLE0, F::TABLE1, select), high = __byte_perm(F::TABLE2, F::TABLE3, select);
  return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

// Columns 4j to 4j + 3 of a row, as bytes, from its word of each plane. A table's codes have been through the table.
template <class F> DEVICE u32 four_codes(u32 low_word, u32 high_word, u32 j) {
  constexpr u32 LOW = F::LOW_BITS, HIGH = F::HIGH_BITS;
  u32 codes = low_word >> (j / LOW * LOW) & ((1u << LOW) - 1) * 0x01010101;
  if constexpr (HIGH > 0) codes |= (high_word >> (j / HIGH * HIGH) & ((1u << HIGH) - 1) * 0x01010101) << LOW;
  return F::KIND == TABLE ? through_table<F>(codes) : codes;
}

// The same from a strip of indices into a book, for the rows `2 * pair` and the next.
template <class F> DEVICE uint2 four_entries_of_two_rows(const u8* strip, u32 j, u32 pair) {
  const u32 nth = j / F::ENTRY_QUADS;
  const uint2 low = ((const uint2*)strip)[nth / 4 * (TILE / 2) + pair];
  uint2 signs{0, 0};
  if constexpr (F::SIGNED) signs = ((const uint2*)(strip + F::SIGNS_AT))[pair];
  u32 high = 0;
  if constexpr (F::HIGH_BYTES == 1) high = ((const u16*)(strip + F::HIGH_AT))[pair];
  if constexpr (F::HIGH_BYTES == 2) high = ((const u32*)(strip + F::HIGH_AT))[pair];
  auto of_row = [&](u32 low_bytes, u32 high_bits, u32 sign_bits) {
    const u32 high_part = high_bits >> nth * F::INDEX_HIGH_BITS & (1u << F::INDEX_HIGH_BITS) - 1;
    const u32 entry = F::entry(high_part << 8 | low_bytes >> nth % 4 * 8 & 255);
    const u32 digits = entry >> j % F::ENTRY_QUADS * 4 & 0x0f0f0f0f;
    return through_table<F>(digits | (sign_bits >> (j / 2 + j % 2 * 4) & 0x01010101) << 3);
  };
  return {of_row(low.x, high, signs.x), of_row(low.y, high >> 8 * F::HIGH_BYTES, signs.y)};
}

// The same from a strip of any format.
template <class F> DEVICE uint2 four_codes_of_two_rows(const u8* strip, u32 j, u32 pair) {
  if constexpr (F::KIND == BOOK) return four_entries_of_two_rows<F>(strip, j, pair);
  const uint2* const words = (const uint2*)strip + pair;
  const uint2 low = words[j % F::LOW_BITS * (TILE / 2)];
  uint2 high{0, 0};
  if constexpr (F::HIGH_BITS > 0) high = words[(F::LOW_BITS + j % F::HIGH_BITS) * (TILE / 2)];
  return {four_codes<F>(low.x, high.x, j), four_codes<F>(low.y, high.y, j)};
}

// Two of those bytes, each below 128, as bf16. Under this exponent, each is 128 plus the byte.
DEVICE u32 two_lifted(u32 codes, u32 pair) { return __byte_perm(codes, 0x43434343, pair ? 0x4342 : 0x4140); }

// Two of those bytes as bf16, exactly: the integer less its zero, or the E4M3 value.
template <class F> DEVICE u32 two_values(u32 codes, u32 pair) {
  constexpr u32 ONE = 0x3f803f80;
  const u32 bytes = __byte_perm(codes, 0, pair ? 0x4342 : 0x4140), low = bytes & 0x007f007f, top = bytes & 0x00800080;
  if constexpr (F::KIND == E4M3) {
    const u32 invalid = ((low + 0x00010001) & 0x00800080) * 255;
    return fma_bf16x2(low << 4 | top << 8 | invalid, 0x7b807b80, 0x80008000);  // times 2^120
  } else if constexpr (F::WIDE) {
    // 128 + low, less 128 or 256 as the top bit says, is the byte less 128.
    const u32 centred = fma_bf16x2(low | 0x43004300, ONE, top ^ 0xc380c380);
    return F::ZERO == 128 ? centred : fma_bf16x2(centred, ONE, to_bf16x2(128.0f - F::ZERO, 128.0f - F::ZERO));
  } else {
    return fma_bf16x2(two_lifted(codes, pair), ONE, (0xc300 + F::ZERO) * 0x10001);
  }
}

// Turns the codes of one group into weights, which are computed in f32 and rounded once to bf16.
template <class F> struct Scaling : Factors<F> {
  // One instruction makes a byte a float, by placing it under the exponent of this number.
  static constexpr float LIFT = F::WIDE ? 32768 : 128;
  using Factors<F>::Factors;

  DEVICE void times(float2 row_scales) {
    this->scale[0] *= row_scales.x, this->bias[0] *= row_scales.x;
    this->scale[1] *= row_scales.y, this->bias[1] *= row_scales.y;
  }

  // `which` says of which of the two rows the codes are.
  DEVICE uint2 four_weights(u32 codes, u32 which) const {
    const float scale = this->scale[which], bias = this->bias[which];
    auto weight = [&](u32 nth) {
      if constexpr (F::KIND == E4M3) return fmaf(from_bf16(two_values<F>(codes, nth / 2) >> nth % 2 * 16), scale, bias);
      const u32 lifted = __byte_perm(codes, __float_as_uint(LIFT), F::WIDE ? 0x7404 | nth << 4 : 0x7044 | nth << 8);
      return fmaf(__uint_as_float(lifted), scale, fmaf(-LIFT - F::ZERO, scale, bias));
    };
    return {to_bf16x2(weight(0), weight(1)), to_bf16x2(weight(2), weight(3))};
  }
};

// One weight of a matrix without experts.
template <class F> DEVICE float weight_at(const u8* matrix, u32 row, u32 column) {
  if constexpr (F::KIND <= F32) {
    return float_at<F::KIND>(matrix, u64(row) * (F::BLOCKS * STRIP) + column);
  } else {
    const u8* tile = matrix + u64(row / TILE) * F::TILE_BYTES;
    const u8* block = tile + F::BLOCKS_AT + column / F::BLOCK_COLUMNS * F::BLOCK_BYTES;
    const u32 lane = row % TILE, within = column % F::BLOCK_COLUMNS;
    const u8* strip = block + F::CODES_AT + within / STRIP * F::STRIP_BYTES;
    const uint2 codes = four_codes_of_two_rows<F>(strip, within % STRIP / 4, lane / 2);
    const Factors<F> factors(block, within / F::GROUP, lane / 2);
    const bool is_second = lane % 2;
    const u32 code = (is_second ? codes.y : codes.x) >> column % 4 * 8 & 255;
    const float level = F::KIND == E4M3 ? from_e4m3(code) : float(code) - F::ZERO;
    float value = (is_second ? factors.scale[1] : factors.scale[0]) * level;
    if constexpr (F::BIAS) value += is_second ? factors.bias[1] : factors.bias[0];
    return F::ROW_SCALE ? value * ((const float*)tile)[lane] : value;
  }
}
