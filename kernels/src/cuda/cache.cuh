// Reads and writes a paged KV cache, as kv.rs does on the host. C has the cache's constants.
//
// Layout    One head's part of a page has keys as [slot][width], and then values as [width][slot]. With C::Q8 these are
//           signed bytes, and bf16 scales follow as [strip][slot], the keys' strips first. Of f32, the upper halves come in
//           that order, and then the lower halves as a second plane. A latent cache has keys alone.

template <class C> DEVICE u8* cache_page(const Args& args, u8* cache, u32 pages, u32 position, u32 head) {
  const u64 page = args.table[pages + position / C::PAGE * C::POOLS + C::POOL];
  return cache + (page * C::HEADS + head) * C::HEAD_BYTES;
}

// Columns are counted through the key and on through the value.
template <class C> DEVICE u32 cache_place(u32 slot, u32 column) {
  return column < C::KEY_PITCH ? slot * C::KEY_PITCH + column : column * C::PAGE + slot;
}
template <class C> DEVICE constexpr u32 cache_plane_bytes() { return C::HEAD_BYTES / C::PLANES; }
template <class C> DEVICE u16* cache_scale(const u8* page, u32 slot, u32 column) {
  return (u16*)(page + C::PAGE * (C::KEY_PITCH + C::VALUE_PITCH)) + column / STRIP * C::PAGE + slot;
}

// A warp stores one strip of a vector, with zeros for its padding.
template <class C> DEVICE void cache_store(u8* page, u32 slot, u32 column, float value) {
  if constexpr (C::Q8) {
    const u16 scale = to_bf16(warp_fold(fabsf(value), Most()) / 127);
    const float code = scale ? floorf(value / from_bf16(scale) + 0.5f) : 0;
    page[cache_place<C>(slot, column)] = u8(int(lesser(greater(code, -127.0f), 127.0f)));
    if (column % STRIP == 0) *cache_scale<C>(page, slot, column) = scale;
  } else if constexpr (C::KIND == F32) {
    ((u16*)page)[cache_place<C>(slot, column)] = u16(__float_as_uint(value) >> 16);
    ((u16*)(page + cache_plane_bytes<C>()))[cache_place<C>(slot, column)] = u16(__float_as_uint(value));
  } else {
    ((u16*)page)[cache_place<C>(slot, column)] = C::KIND == F16 ? to_f16(value) : to_bf16(value);
  }
}

// Two of four signed bytes, times their scales. A byte is 128 plus its low bits, less 128 or 256.
DEVICE u32 scaled_pair(u32 codes, u32 pair, u32 scales) {
  const u32 select = pair ? 0x4342 : 0x4140;
  const u32 lifted = __byte_perm(codes & 0x7f7f7f7f, 0x43434343, select), offsets = __byte_perm(codes & 0x80808080, 0xc3c3c3c3, select);
  return fma_bf16x2(fma_bf16x2(lifted, 0x3f803f80, offsets), scales, 0x80008000);
}

// Eight signed bytes times eight scales, as bf16.
DEVICE uint4 scaled_eight(uint2 codes, uint4 by) {
  return {scaled_pair(codes.x, 0, by.x), scaled_pair(codes.x, 1, by.y), scaled_pair(codes.y, 0, by.z), scaled_pair(codes.y, 1, by.w)};
}
DEVICE uint4 same_scale(u32 scale) {
  const u32 two = scale * 0x10001;
  return {two, two, two, two};
}

// Eight columns of a key, or one element of a key or a value, as one plane has them. Codes become bf16.
template <class C> DEVICE uint4 cache_eight_of_key(const u8* page, u32 slot, u32 column) {
  const u32 place = slot * C::KEY_PITCH + column;
  if constexpr (C::Q8) return scaled_eight(*(const uint2*)(page + place), same_scale(*cache_scale<C>(page, slot, column)));
  else return *(const uint4*)((const u16*)page + place);
}
template <class C> DEVICE u32 cache_one(const u8* page, u32 slot, u32 column) {
  if constexpr (C::Q8) return scaled_pair(page[cache_place<C>(slot, column)], 0, *cache_scale<C>(page, slot, column)) & 0xffff;
  else return ((const u16*)page)[cache_place<C>(slot, column)];
}
