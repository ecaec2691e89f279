// ptx.cuh for the CPU: with it, a C++ compiler runs a kernel's own source.
//
// A block's threads are fibers that switch only at barriers and warp operations. That finds wrong indices, fragment
// layouts, tails, missing barriers and missing waits for copies. Until a thread has waited for the previous launch, it has
// the addresses of constant weights alone, and it traps if it ends without waiting. Nothing here says anything of speed.

#define DEVICE inline
#define DEVICE_TABLE static const
#define KERNEL(threads, blocks)                                                             \
  static void run(const Args& args);                                                        \
  extern "C" void run_thread(const Fiber* fiber) {                                          \
    Args early{};                                                                           \
    for (u32 i = 0; i < sizeof IS_CONSTANT; i++)                                            \
      if (IS_CONSTANT[i]) early.p[i] = ((const Args*)fiber->args)->p[i];                    \
    Thread thread;                                                                          \
    thread.fiber = *fiber, thread.early = &early, thread.hidden_bytes = sizeof early;       \
    self = &thread;                                                                         \
    run(early);                                                                             \
    if (thread.hidden_bytes) __builtin_trap();                                              \
  }                                                                                         \
  static void run(const Args& args)

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

// What the emulator tells each thread. It has a twin in Rust.
struct Fiber {
  const void* args;
  u8* shared;
  u32* mail;  // two sets of 8 words for each thread
  const void* scheduler;
  void (*wait)(const void* scheduler, u32 whole_block);
  u32 thread, block[3];
};

struct Thread {
  Fiber fiber;
  void* early;
  u32 hidden_bytes, exchanges = 0, issued = 0, landed = 0, group = 0;
  struct { void* to; const void* from; u32 group; } copies[128];
};
static thread_local Thread* self;

inline void barrier(u32 whole_block) {
  Thread* const me = self;
  me->fiber.wait(me->fiber.scheduler, whole_block);
  self = me;
}
inline void __syncthreads() { barrier(1); }
inline void __syncwarp() { barrier(0); }
inline void fence() {}

inline u32 thread_id() { return self->fiber.thread; }
inline u32 block_x() { return self->fiber.block[0]; }
inline u32 block_y() { return self->fiber.block[1]; }
inline u32 block_z() { return self->fiber.block[2]; }
inline u8* shared_memory() { return self->fiber.shared; }
inline void let_next_launch_start() {}
inline void wait_for_previous_launch() { __builtin_memcpy(self->early, self->fiber.args, self->hidden_bytes), self->hidden_bytes = 0; }
template <class T> T load_fresh(const T* from) { return *from; }
inline float4 load_four_fresh(const float* from) { return *(const float4*)from; }

inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
template <class T> T atomicAdd(T* to, T more) { return (*to += more) - more; }
inline u32 __byte_perm(u32 low, u32 high, u32 select) {
  u32 result = 0;
  for (int at = 0; at < 4; at++) result |= u32((u64(high) << 32 | low) >> (select >> 4 * at & 7) * 8 & 255) << 8 * at;
  return result;
}
extern "C" {
float expf(float), logf(float), log1pf(float), sinf(float), cosf(float), tanhf(float), erff(float), sqrtf(float);
float fabsf(float), floorf(float), powf(float, float), fmaxf(float, float), fmaf(float, float, float), exp2f(float);
}
inline float power_of_two(float exponent) { return exponent < -126 ? 0 : exp2f(exponent); }

// A copy spoils its target at once, and lands as late as the hardware allows.
inline void copy16_async(void* shared, const void* global) {
  if (self->issued - self->landed == 128 || (u64(shared) | u64(global)) % 16) __builtin_trap();
  __builtin_memset(shared, 0xff, 16);
  self->copies[self->issued++ % 128] = {shared, global, self->group};
}
inline void commit_copies() { self->group++; }
template <int PENDING> void wait_for_copies() {
  for (Thread& me = *self; me.landed < me.issued && me.copies[me.landed % 128].group + PENDING < me.group; me.landed++)
    __builtin_memcpy(me.copies[me.landed % 128].to, me.copies[me.landed % 128].from, 16);
}

// Posts words to the warp, and gives its mail: 8 words for each lane. Two sets take turns, so one barrier is enough.
template <int N> const u32* exchange(const u32 (&words)[N]) {
  u32* const mail = self->fiber.mail + (thread_id() / 32 * 2 + self->exchanges++ % 2) * 256;
  __builtin_memcpy(mail + thread_id() % 32 * 8, words, sizeof words);
  __syncwarp();
  return mail;
}
inline u32 shuffle_xor(u32 value, u32 mask) { return exchange({value})[(thread_id() % 32 ^ mask) * 8]; }

inline float bf16_half(u32 pair, u32 half) { return __uint_as_float(pair >> 16 * half << 16); }

inline void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const u32 *mail = exchange({a0, a1, a2, a3, b0, b1}), group = thread_id() % 32 / 4, quad = thread_id() % 4;
  for (u32 i = 0; i < 4; i++)
    for (u32 pair = 0; pair < 8; pair++) {
      const u32 a = mail[(group * 4 + pair % 4) * 8 + i / 2 + pair / 4 * 2];
      const u32 b = mail[((quad * 2 + i % 2) * 4 + pair % 4) * 8 + 4 + pair / 4];
      c[i] += bf16_half(a, 0) * bf16_half(b, 0) + bf16_half(a, 1) * bf16_half(b, 1);
    }
}

inline u32 to_bf16x2(float low, float high) {
  auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}
inline u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  return to_bf16x2(bf16_half(a, 0) * bf16_half(b, 0) + bf16_half(c, 0), bf16_half(a, 1) * bf16_half(b, 1) + bf16_half(c, 1));
}
inline float from_f16(u16 bits) {
  const u32 sign = u32(bits & 0x8000) << 16, rest = u32(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | rest | 0x7f800000);
  return __uint_as_float(sign | rest) * 0x1p112f;
}
