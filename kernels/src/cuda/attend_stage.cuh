// One stage of attention's ring in shared memory: a chunk's 64 keys by 64 columns, or 64 columns of its 64 values.
//
// Layout    64 lines of 64 elements, as the cache has them. In bf16, the halves of every other line are swapped, so that the
//           lanes of a warp read different banks. A stage of 8-bit codes ends with its scales, as [strip][key], and the
//           block widens it to bf16 before any product. A stage of f32 has both planes, each laid out as bf16 is.
// Chosen    A list's keys lie apart, so they are gathered with plain loads. Codes are then staged as bf16.
// Latent    A latent cache's values are staged as its keys are, with a line for each key. They are then read down the lines, so
//           each eight lines have their pieces in another order.

template <class S, bool CODES> struct AttentionStage {
  using C = typename S::Cache;
  static constexpr u32 SIDE = S::CHUNK, KEY_STAGES = divide_up(C::KEY_PITCH, SIDE), VALUE_STAGES = divide_up(C::READ_PITCH, SIDE);
  static constexpr u32 ELEMENT_BYTES = CODES ? 1 : 2, LINE_BYTES = SIDE * ELEMENT_BYTES, PLANE_BYTES = SIDE * LINE_BYTES, SCALES_AT = PLANE_BYTES;
  // Each thread copies the same 16-byte piece of several lines.
  static constexpr u32 PIECE = 16 / ELEMENT_BYTES, PIECES = SIDE / PIECE, LINES_AT_ONCE = THREADS / PIECES;

  // Whose keys and values are staged.
  struct Source {
    const Args& args;
    u32 row, head;
    Keys keys;
    u32 pages = row_at(args, row).pages;

    // A key that is not seen may have no page, so the nearest one that is seen stands for it.
    DEVICE u32 position(u32 key) const {
      const u32 seen = lesser(greater(key, keys.begin), keys.end - 1);
      return S::LIST ? to_index(list_of<S>(args, row, head)[1 + seen], row_at(args, row).keys_end / C::EVERY) : seen;
    }
    DEVICE const u8* page(u32 position) const { return cache_page<C>(args, S::cache(args), pages, position, head); }
  };

  DEVICE static u32 copied_line() { return thread_id() / PIECES % LINES_AT_ONCE; }
  DEVICE static u32 copied_piece() { return thread_id() % PIECES; }

  // The keys from `base` on, and the first piece that this thread copies of each part of them. Its other pieces are at
  // constant distances, which cost neither an instruction nor a register.
  struct Chunk {
    u32 base;
    // With pages of 32, the two strips of a chunk lie in two pages.
    const u8 *keys[SIDE / STRIP], *values;
    const u16* scales;

    DEVICE void move_to(const Source& source, u32 first_key) {
      base = first_key;
      if (S::LIST || base >= source.keys.end) return;
      const u8* const early_page = source.page(source.position(base));
      const u8* const late_page = C::PAGE >= SIDE ? early_page : source.page(source.position(base + STRIP));
      auto page_of = [&](u32 key) { return key < STRIP ? early_page : late_page; };
      auto slot_of = [&](u32 key) { return (C::PAGE > SIDE ? base % C::PAGE : 0) + key % C::PAGE; };
      const u32 line = copied_line(), along = copied_piece() * PIECE, scaled = thread_id() % 8 * 8;
      keys[0] = early_page + (slot_of(line) * C::KEY_PITCH + along) * ELEMENT_BYTES;
      keys[1] = late_page + (slot_of(line) * C::KEY_PITCH + along) * ELEMENT_BYTES;
      values = page_of(along) + (line * C::PAGE + slot_of(along)) * ELEMENT_BYTES;
      if constexpr (CODES) scales = cache_scale<C>(page_of(scaled), slot_of(scaled), thread_id() / 8 * STRIP);
    }
  };

  u8* const bytes;

  // The line is the thread's own plus an even constant. Kept apart, the constant costs no instruction.
  DEVICE u8* piece_at(u32 own_line, u32 more_lines, u32 piece) const {
    const u32 swap = CODES ? 0 : own_line % 2 * (PIECES / 2);
    return bytes + (own_line * LINE_BYTES + (piece ^ swap) * 16) + more_lines * LINE_BYTES;
  }
  DEVICE u8* latent_piece_at(u32 line, u32 piece) const { return bytes + line * LINE_BYTES + (piece ^ (CODES ? 0 : line / 8 % 4 * 2)) * 16; }
  // Where a thread copies its piece of a line to.
  DEVICE u8* copied_to(u32 more_lines, bool of_values) const {
    return C::LATENT && of_values ? latent_piece_at(copied_line() + more_lines, copied_piece()) : piece_at(copied_line(), more_lines, copied_piece());
  }
  DEVICE u16* scale_at(u32 strip, u32 key) const { return (u16*)(bytes + SCALES_AT) + strip * SIDE + key; }

  // Starts to fill it with a chunk's nth stage. The keys' stages come first.
  DEVICE void fetch(const Source& source, const Chunk& chunk, u32 nth) const {
    const bool of_values = nth >= KEY_STAGES, of_keys = C::LATENT || !of_values;
    // As in cache.cuh, columns are counted through the key and on through the value.
    const u32 first_column = of_values ? (of_keys ? 0 : C::KEY_PITCH) + (nth - KEY_STAGES) * SIDE : nth * SIDE;
    const u32 columns = lesser(C::KEY_PITCH + (of_keys ? 0 : C::VALUE_PITCH) - first_column, u32(SIDE));
    const u32 line = copied_line(), along = copied_piece() * PIECE;
#pragma unroll
    for (u32 more = 0; more < SIDE; more += LINES_AT_ONCE) {
      if ((of_keys ? along : more) >= columns) break;
#pragma unroll
      for (u32 plane = 0; plane < C::PLANES; plane++) {
        u8* const to = copied_to(more, of_values) + plane * PLANE_BYTES;
        const u32 skipped = plane * cache_plane_bytes<C>();
        if constexpr (S::LIST > 0) {
          const u32 key = of_keys ? line + more : along, column = of_keys ? along : line + more;
          *(uint4*)to = gather(source, chunk.base + key, first_column + column, of_keys, skipped);
        } else if (of_keys) {
          copy16_async(to, chunk.keys[more / C::PAGE] + skipped + cache_place<C>(more % C::PAGE, first_column) * ELEMENT_BYTES);
        } else {
          copy16_async(to, chunk.values + skipped + cache_place<C>(0, first_column + more) * ELEMENT_BYTES);
        }
      }
    }
    if (const u32 strip = thread_id() / 8; CODES && strip * STRIP < columns)
      copy16_async(scale_at(strip, thread_id() % 8 * 8), chunk.scales + first_column / STRIP * C::PAGE);
  }

  // Eight columns of a chosen key, or one column of eight chosen values. Their plane starts `skipped` bytes into a page.
  DEVICE static uint4 gather(const Source& source, u32 key, u32 column, bool of_keys, u32 skipped) {
    auto one = [&](u32 nth) {
      const u32 position = source.position(key + nth);
      return cache_one<C>(source.page(position) + skipped, position % C::PAGE, column);
    };
    if (!of_keys) return {one(0) | one(1) << 16, one(2) | one(3) << 16, one(4) | one(5) << 16, one(6) | one(7) << 16};
    const u32 position = source.position(key);
    return cache_eight_of_key<C>(source.page(position) + skipped, position % C::PAGE, column);
  }

  // A value that is not seen may be anything, and a weight of 0 would not hide a NaN. So each thread clears such values
  // in the pieces that it has copied, or their scales. An f32 whose upper half is zero is finite.
  DEVICE void clear_unseen_values(Keys keys, u32 base) const {
    if (base >= keys.begin && base + SIDE <= keys.end) return;
    if constexpr (C::LATENT && !CODES) {
#pragma unroll 1
      for (u32 more = 0; more < SIDE; more += LINES_AT_ONCE) {
        const u32 key = base + copied_line() + more;
        if (key < keys.begin || key >= keys.end) *(uint4*)copied_to(more, true) = {0, 0, 0, 0};
      }
      return;
    }
    const u32 first_key = thread_id() % 8 * 8;
#pragma unroll 1
    for (u32 nth = 0; nth < 8; nth++) {
      if (base + first_key + nth >= keys.begin && base + first_key + nth < keys.end) continue;
      if constexpr (CODES) {
        if (thread_id() < 8 * SIDE / STRIP) *scale_at(thread_id() / 8, first_key + nth) = 0;
      } else {
#pragma unroll
        for (u32 more = 0; more < SIDE; more += LINES_AT_ONCE) ((u16*)piece_at(copied_line(), more, copied_piece()))[nth] = 0;
      }
    }
  }

  // Writes a stage of codes out as bf16.
  DEVICE void widen(AttentionStage<S, false> wide, bool of_values) const {
    const bool of_keys = C::LATENT || !of_values;
    const u32 line = wide.copied_line(), along = wide.copied_piece() * 8;
#pragma unroll
    for (u32 more = 0; more < SIDE; more += wide.LINES_AT_ONCE) {
      const uint2 codes = *(const uint2*)(piece_at(line, more, 0) + along);
      const uint4 scales = of_keys ? same_scale(scale_at(along / STRIP, line)[more]) : *(const uint4*)scale_at(more / STRIP, along);
      *(uint4*)wide.copied_to(more, of_values) = scaled_eight(codes, scales);
    }
  }

  // A lane's eight elements of one strip of a line, as terms of bf16 that add up to them. The line is as for `piece_at`.
  DEVICE void eight(u32 own_line, u32 more_lines, u32 strip, uint4 (&terms)[C::TERMS]) const {
    const u8* const piece = piece_at(own_line, more_lines, strip * (STRIP / 8) + thread_id() % 4);
    to_terms(piece, piece + PLANE_BYTES, terms);
  }

  // The same of a latent cache's values, for an even `column` and the next.
  DEVICE void latent_eights(u32 column, u32 strip, uint4 (&terms)[2][C::TERMS]) const {
    uint4 planes[2][C::PLANES];
#pragma unroll
    for (u32 plane = 0; plane < C::PLANES; plane++) {
      const u8* const first = latent_piece_at(thread_id() % 4 * 8, column / 8) + strip * STRIP * LINE_BYTES + column % 8 * 2 + plane * PLANE_BYTES;
      u32 pairs[8];
#pragma unroll
      for (u32 key = 0; key < 8; key++) pairs[key] = *(const u32*)(first + key * LINE_BYTES);
#pragma unroll
      for (u32 which = 0; which < 2; which++) {
        auto two = [&](u32 key) { return __byte_perm(pairs[key], pairs[key + 1], which ? 0x7632 : 0x5410); };
        planes[which][plane] = {two(0), two(2), two(4), two(6)};
      }
    }
#pragma unroll
    for (u32 which = 0; which < 2; which++) to_terms((const u8*)planes[which], (const u8*)&planes[which][C::PLANES - 1], terms[which]);
  }

  // Only f32 has a second plane.
  DEVICE static void to_terms(const u8* piece, const u8* second_plane, uint4 (&terms)[C::TERMS]) {
    if constexpr (C::KIND == F32) {
      const uint4 upper = *(const uint4*)piece, lower = *(const uint4*)second_plane;
      auto rest = [](u32 uppers, u32 lowers) {
        const float first = __uint_as_float(uppers << 16 | (lowers & 0xffff)), second = __uint_as_float((uppers & 0xffff0000) | lowers >> 16);
        return to_bf16x2(first - from_bf16(uppers), second - from_bf16(uppers >> 16));
      };
      terms[0] = upper;
      terms[1] = {rest(upper.x, lower.x), rest(upper.y, lower.y), rest(upper.z, lower.z), rest(upper.w, lower.w)};
    } else {
      bf16_terms<C::KIND>(piece, 0, terms);
    }
  }
};
