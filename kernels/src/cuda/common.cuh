// What every kernel uses. `Header`, `Row`, `Args` and `THREADS` are generated above it.
//
// Launches overlap, so every kernel follows two rules. Each block waits for the previous launch before it touches
// anything but constant weights, and before it exits. No pointer is `__restrict__`, which would let a load move
// above that wait.

constexpr u32 WARPS = THREADS / 32, TILE = 16, STRIP = 32;

template <class T> DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T greater(T a, T b) { return a > b ? a : b; }
DEVICE constexpr u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

DEVICE const Header& header(const Args& args) { return *(const Header*)args.table; }
DEVICE const Row& row_at(const Args& args, u32 row) { return ((const Row*)(&header(args) + 1))[row]; }

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE u16 to_bf16(float value) { return u16(to_bf16x2(value, 0)); }
DEVICE float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }
// Rounds to the nearest, ties to even. Adding 0.5 leaves a subnormal's bits at the bottom of a float.
DEVICE u16 to_f16(float value) {
  const u32 sign = __float_as_uint(value) >> 16 & 0x8000, size = __float_as_uint(value) & 0x7fffffff;
  if (size >= 0x47800000) return u16(sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00));
  if (size < 0x38800000) return u16(sign | (__float_as_uint(__uint_as_float(size) + 0.5f) - 0x3f000000));
  return u16(sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13);
}
// Stores one element of a vector whose every element is the sum of two bf16, as `Encoding::Bf16x2` lays them out.
DEVICE void store_two_terms(u16* vector, u32 at, float value) {
  const u16 larger = to_bf16(value);
  u16* const strip = vector + at / STRIP * 2 * STRIP;
  strip[at % STRIP] = larger;
  strip[STRIP + at % STRIP] = to_bf16(value - from_bf16(larger));
}
DEVICE float4 to_float4(const float (&four)[4]) { return {four[0], four[1], four[2], four[3]}; }
DEVICE void from_float4(float (&four)[4], float4 from) { four[0] = from.x, four[1] = from.y, four[2] = from.z, four[3] = from.w; }

// One strip of a product in which each lane has eight consecutive columns of two rows of A, and of one column of B.
DEVICE void mma_strip(float (&sums)[4], uint4 upper, uint4 lower, uint4 b) {
  mma(sums, upper.x, lower.x, upper.y, lower.y, b.x, b.y);
  mma(sums, upper.z, lower.z, upper.w, lower.w, b.z, b.w);
}

// An index held in a float, kept below `count` whatever the value.
DEVICE u32 to_index(float value, u32 count) { return value > 0 ? u32(lesser(value, float(count - 1))) : 0; }

// An integer that orders as the float does. Zeros are equal, and NaN is largest.
DEVICE u32 rank(float value) {
  const u32 bits = value == 0 ? 0 : __float_as_uint(value);
  return value != value ? ~0u : bits ^ (u32(int(bits) >> 31) | 0x80000000);
}
// Orders by value, and then by the lower index.
DEVICE u64 ranked(float value, u32 at) { return u64(rank(value)) << 32 | ~at; }
DEVICE float value_of_ranked(u64 key) { return __uint_as_float(key >> 63 ? u32(key >> 32) ^ 0x80000000 : ~u32(key >> 32)); }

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

// The value of the one lane that has it.
DEVICE u32 from_lane(bool has_it, u32 value) { return warp_fold(has_it ? value : 0, Sum()); }

// The sum over the lanes before this one, and over all.
template <class T> struct Scan {
  T before, total;
};
template <class T> DEVICE Scan<T> warp_scan(T value) {
  Scan<T> scan{0, value};
#pragma unroll
  for (u32 mask = 1; mask < 32; mask *= 2) {
    const T others = across(scan.total, mask);
    if (thread_id() & mask) scan.before += others;
    scan.total += others;
  }
  return scan;
}

// Every thread gets the result. `scratch` has room for one value a warp, and is free again on return.
template <class T, class Join> DEVICE T block_fold(T value, T* scratch, Join join) {
  value = warp_fold(value, join);
  if (thread_id() % 32 == 0) scratch[thread_id() / 32] = value;
  __syncthreads();
  value = scratch[0];
#pragma unroll
  for (u32 warp = 1; warp < WARPS; warp++) value = join(value, scratch[warp]);
  __syncthreads();
  return value;
}

// Counts an arrival at a counter, which the last of `count` sets back to zero. The fence covers the stores of every
// thread that has passed a barrier with this one.
DEVICE bool is_last_arrival(u32* counter, u32 count) {
  fence();
  const bool is_last = atomicAdd(counter, 1u) + 1 == count;
  if (is_last) *counter = 0, fence();
  return is_last;
}
// Whether this block is the last of `count` to come here. It may then `load_fresh` all that the others have stored.
DEVICE bool block_arrives_last(u32* counter, u32 count, u32& shared_flag) {
  __syncthreads();
  if (thread_id() == 0) shared_flag = is_last_arrival(counter, count);
  __syncthreads();
  if (shared_flag) fence();
  return shared_flag;
}
// The same for a warp.
DEVICE bool warp_arrives_last(u32* counter, u32 count) {
  __syncwarp();
  const bool leads = thread_id() % 32 == 0, is_last = from_lane(leads, leads && is_last_arrival(counter, count));
  __syncwarp();
  if (is_last) fence();
  return is_last;
}

// The table's row for a place in a row's run.
DEVICE u32 in_run(const Row& row, u32 index) { return index + 1 == row.run_length ? row.run_last : row.run_first + index; }
