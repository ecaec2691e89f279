// One stage of attention's ring in shared memory: a chunk's 64 keys by 64 columns, or 64 columns of its 64 values.
//
// Layout    64 lines of 64 elements, as the cache has them. The 16-byte pieces of a line are swapped about, so that the
//           lanes of a warp read different banks. An 8-bit stage ends with its scales, as [strip][key].
// Chosen    A list's keys lie apart, so they are gathered with plain loads, and staged as bf16.

template <class S> struct AttentionStage {
  using C = typename S::Cache;
  static constexpr u32 SIDE = S::CHUNK, KEY_STAGES = divide_up(C::KEY_PITCH, SIDE), VALUE_STAGES = divide_up(C::VALUE_PITCH, SIDE);
  static constexpr bool CODES = C::Q8 && !S::LIST;
  static constexpr u32 ELEMENT_BYTES = CODES ? 1 : 2, LINE_BYTES = SIDE * ELEMENT_BYTES, SCALES_AT = SIDE * LINE_BYTES;
  // Each thread copies the same piece of several lines.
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
      return S::LIST ? to_index(S::chosen(args)[u64(row) * S::LIST + 1 + seen], row_at(args, row).keys_end) : seen;
    }
    DEVICE const u8* page(u32 position) const { return cache_page<C>(args, S::cache(args), pages, position, head); }
  };

  u8* const bytes;

  DEVICE u8* piece_at(u32 line, u32 piece) const {
    const u32 swap = CODES ? (line / 2 ^ line / 8) % 2 * 2 : line % 2 * 4;
    return bytes + line * LINE_BYTES + (piece ^ swap) * 16;
  }
  DEVICE u16* scale_at(u32 strip, u32 key) const { return (u16*)(bytes + SCALES_AT) + strip * SIDE + key; }

  // Starts to fill it with the nth stage of the chunk whose first key is `base`. The keys' stages come first.
  DEVICE void fetch(const Source& source, u32 base, u32 nth) const {
    const bool of_keys = nth < KEY_STAGES;
    // As in cache.cuh, columns are counted through the key and on through the value.
    const u32 first_column = of_keys ? nth * SIDE : C::KEY_PITCH + (nth - KEY_STAGES) * SIDE;
    const u32 columns = lesser(C::KEY_PITCH + (of_keys ? 0 : C::VALUE_PITCH) - first_column, u32(SIDE));
    const u8* const early_page = S::LIST ? nullptr : source.page(source.position(base));
    const u8* const late_page = S::LIST || C::PAGE >= SIDE ? early_page : source.page(source.position(base + STRIP));
    auto page_of = [&](u32 key) { return key < STRIP ? early_page : late_page; };
    auto slot_of = [&](u32 key) { return base % C::PAGE + key % C::PAGE; };

    const u32 piece = thread_id() % PIECES;
#pragma unroll
    for (u32 first_line = 0; first_line < SIDE; first_line += LINES_AT_ONCE) {
      const u32 line = first_line + thread_id() / PIECES % LINES_AT_ONCE;
      const u32 key = of_keys ? line : piece * PIECE, column = of_keys ? piece * PIECE : line;
      if (column >= columns) continue;
      if constexpr (S::LIST > 0) {
        *(uint4*)piece_at(line, piece) = gather(source, base + key, first_column + column, of_keys);
      } else {
        copy16_async(piece_at(line, piece), page_of(key) + cache_place<C>(slot_of(key), first_column + column) * ELEMENT_BYTES);
      }
    }
    if (const u32 strip = thread_id() / 8, key = thread_id() % 8 * 8; CODES && strip * STRIP < columns)
      copy16_async(scale_at(strip, key), cache_scale<C>(page_of(key), slot_of(key), first_column + strip * STRIP));
  }

  // Eight columns of a chosen key, or one column of eight chosen values.
  DEVICE static uint4 gather(const Source& source, u32 key, u32 column, bool of_keys) {
    auto one = [&](u32 nth) {
      const u32 position = source.position(key + nth);
      return cache_one<C>(source.page(position), position % C::PAGE, column);
    };
    if (!of_keys) return {one(0) | one(1) << 16, one(2) | one(3) << 16, one(4) | one(5) << 16, one(6) | one(7) << 16};
    const u32 position = source.position(key);
    return cache_eight_of_key<C>(source.page(position), position % C::PAGE, column);
  }

  // A value that is not seen may be anything, and a weight of 0 would not hide a NaN. So each thread clears such values
  // in the pieces that it has copied, or their scales.
  DEVICE void clear_unseen_values(Keys keys, u32 base) const {
    if (base >= keys.begin && base + SIDE <= keys.end) return;
    const u32 key = thread_id() % 8 * 8;
    auto is_seen = [&](u32 nth) { return base + key + nth >= keys.begin && base + key + nth < keys.end; };
    auto mask = [&](u32 nth) { return (is_seen(nth) ? 0xffffu : 0) | (is_seen(nth + 1) ? 0xffff0000u : 0); };
    auto clear = [&](uint4& eight) { eight = {eight.x & mask(0), eight.y & mask(2), eight.z & mask(4), eight.w & mask(6)}; };
    if constexpr (CODES) {
      if (thread_id() < 8 * SIDE / STRIP) clear(*(uint4*)scale_at(thread_id() / 8, key));
    } else {
#pragma unroll 1
      for (u32 line = thread_id() / PIECES; line < SIDE; line += LINES_AT_ONCE) clear(*(uint4*)piece_at(line, key / 8));
    }
  }

  // Eight elements of a line as bf16, from the element `first` on.
  template <bool OF_KEYS> DEVICE uint4 eight(u32 line, u32 first) const {
    const u8* const from = piece_at(line, first / PIECE) + first % PIECE * ELEMENT_BYTES;
    if constexpr (!CODES) return *(const uint4*)from;
    else if constexpr (OF_KEYS) return scaled_eight(*(const uint2*)from, same_scale(*scale_at(first / STRIP, line)));
    else return scaled_eight(*(const uint2*)from, *(const uint4*)scale_at(line / STRIP, first));
  }
};
