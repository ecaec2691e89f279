// Reads packed weights, in the layout that layout.rs describes. F has a matrix's constants.

enum Kind { BF16, F16, F32, INTEGER, TABLE, E4M3 };
enum Factor { SCALE_BF16, SCALE_F16, SCALE_F32, SCALE_E4M3, SCALE_E8M0, SCALE_NESTED };

template <u32 KIND> DEVICE float float_at(const u8* all, u64 at) {
  if constexpr (KIND == F32) return ((const float*)all)[at];
  else if constexpr (KIND == F16) return from_f16(((const u16*)all)[at]);
  else return from_bf16(((const u16*)all)[at]);
}

// Moved into an f16, an E4M3 code is 256 times too small, subnormals included.
DEVICE float from_e4m3(u32 code) {
  return (code & 127) == 127 ? infinity() * 0 : from_f16(u16((code & 128) << 8 | (code & 127) << 7)) * 256;
}

// The scale of a group of the block, or its bias.
template <class F, bool BIAS> DEVICE float factor(const u8* block, u32 group, u32 lane) {
  const u8* all = block + (BIAS ? F::BIASES_AT : F::SCALES_AT);
  const u32 at = group * TILE + lane;
  if constexpr (F::SCALE == SCALE_NESTED) return float_at<F16>(block, BIAS * TILE + lane) * float((signed char)all[at]);
  else if constexpr (F::SCALE == SCALE_E4M3) return from_e4m3(all[at]);
  else if constexpr (F::SCALE == SCALE_E8M0) return __uint_as_float(greater(u32(all[at]) << 23, 1u << 22));
  else return float_at<F::SCALE>(all, at);
}

// Columns 4j to 4j + 3 of one row of a strip, as bytes. A table's codes have been through the table.
template <class F> DEVICE u32 four_codes(const u8* strip, u32 j, u32 lane) {
  constexpr u32 LOW = F::LOW_BITS, HIGH = F::HIGH_BITS;
  const u32* words = (const u32*)strip + lane;
  u32 codes = words[j % LOW * TILE] >> (j / LOW * LOW) & ((1u << LOW) - 1) * 0x01010101;
  if constexpr (HIGH > 0)
    codes |= (words[(LOW + j % HIGH) * TILE] >> (j / HIGH * HIGH) & ((1u << HIGH) - 1) * 0x01010101) << LOW;
  if constexpr (F::KIND == TABLE) {
    const u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x20), select = nibbles & 0x7777;
    const u32 low = __byte_perm(F::TABLE0, F::TABLE1, select), high = __byte_perm(F::TABLE2, F::TABLE3, select);
    codes = __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
  }
  return codes;
}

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
    // A byte below 128 under this exponent is 128 plus the byte.
    return fma_bf16x2(__byte_perm(codes, 0x43434343, pair ? 0x4342 : 0x4140), ONE, (0xc300 + F::ZERO) * 0x10001);
  }
}

// One weight of a matrix without experts.
template <class F> DEVICE float weight_at(const u8* matrix, u32 row, u32 column) {
  if constexpr (F::KIND <= F32) {
    return float_at<F::KIND>(matrix, u64(row) * (F::BLOCKS * STRIP) + column);
  } else {
    const u8* tile = matrix + u64(row / TILE) * F::TILE_BYTES;
    const u8* block = tile + F::BLOCKS_AT + column / F::BLOCK_COLUMNS * F::BLOCK_BYTES;
    const u32 lane = row % TILE, within = column % F::BLOCK_COLUMNS;
    const u32 codes = four_codes<F>(block + F::CODES_AT + within / STRIP * F::STRIP_BYTES, within % STRIP / 4, lane);
    const u32 code = codes >> column % 4 * 8 & 255;
    const float level = F::KIND == E4M3 ? from_e4m3(code) : (float(code) - F::ZERO) * F::FACTOR;
    float value = factor<F, false>(block, within / F::GROUP, lane) * level;
    if constexpr (F::BIAS) value += factor<F, true>(block, within / F::GROUP, lane);
    return F::ROW_SCALE ? value * ((const float*)tile)[lane] : value;
  }
}
