// What every kernel uses. `Header`, `Row` and `Args` are generated above it.
//
// Launches overlap, so every kernel follows two rules. Each block waits for the previous launch before it touches
// anything but constant weights, and before it exits. No pointer is `__restrict__`, which would let a load move
// above that wait.

constexpr u32 WARPS = 8, THREADS = 32 * WARPS, TILE = 16, STRIP = 32;

template <class T> DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T greater(T a, T b) { return a > b ? a : b; }

DEVICE const Header& header(const Args& args) { return *(const Header*)args.table; }
DEVICE const Row& row_at(const Args& args, u32 row) { return ((const Row*)(&header(args) + 1))[row]; }

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE u16 to_bf16(float value) { return u16(to_bf16x2(value, 0)); }
DEVICE float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }

// An index held in a float, kept below `count` whatever the value.
DEVICE u32 to_index(float value, u32 count) { return value > 0 ? u32(lesser(value, float(count - 1))) : 0; }

// An integer that orders as the float does. Zeros are equal, and NaN is largest.
DEVICE u32 rank(float value) {
  const u32 bits = value == 0 ? 0 : __float_as_uint(value);
  return value != value ? ~0u : bits ^ (u32(int(bits) >> 31) | 0x80000000);
}
// Orders by value, and then by the lower index.
DEVICE u64 ranked(float value, u32 at) { return u64(rank(value)) << 32 | ~at; }

DEVICE u32 across(u32 value, u32 mask) { return shuffle_xor(value, mask); }
DEVICE float across(float value, u32 mask) { return __uint_as_float(shuffle_xor(__float_as_uint(value), mask)); }
DEVICE u64 across(u64 value, u32 mask) {
  const u64 high = shuffle_xor(u32(value >> 32), mask);
  return high << 32 | shuffle_xor(u32(value), mask);
}

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
// These two pass a NaN on, so that it reaches the logits.
struct Most {
  template <class T> DEVICE T operator()(T a, T b) const { return a > b || a != a ? a : b; }
};
struct Least {
  template <class T> DEVICE T operator()(T a, T b) const { return a < b || a != a ? a : b; }
};

template <class T, class Join> DEVICE T warp_fold(T value, Join join) {
#pragma unroll
  for (u32 mask = 16; mask; mask /= 2) value = join(value, across(value, mask));
  return value;
}

// Every thread gets the result. `scratch` has room for one value a warp, and is free again on return.
template <u32 BLOCK_WARPS, class T, class Join> DEVICE T block_fold(T value, T* scratch, Join join) {
  value = warp_fold(value, join);
  if (thread_id() % 32 == 0) scratch[thread_id() / 32] = value;
  __syncthreads();
  value = scratch[0];
#pragma unroll
  for (u32 warp = 1; warp < BLOCK_WARPS; warp++) value = join(value, scratch[warp]);
  __syncthreads();
  return value;
}

// The table's row for a place in a row's run.
DEVICE u32 in_run(const Row& row, u32 index) { return index + 1 == row.run_length ? row.run_last : row.run_first + index; }
