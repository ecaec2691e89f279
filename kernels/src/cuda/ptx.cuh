// Everything that is not plain C++. It includes nothing, so NVRTC needs no toolkit headers.
// host.h gives the same functions on the CPU.

#define DEVICE __device__ __forceinline__
// Lanes read a table at scattered places. The first-level cache serves those together, where constant memory would take turns.
#define DEVICE_TABLE static __device__ const
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void run(const Args args)

DEVICE u32 thread_id() { return threadIdx.x; }
DEVICE u32 block_x() { return blockIdx.x; }
DEVICE u32 block_y() { return blockIdx.y; }
DEVICE u32 block_z() { return blockIdx.z; }

DEVICE u8* shared_memory() {
  extern __shared__ __align__(16) u8 bytes[];
  return bytes;
}

#if __CUDA_ARCH__ >= 900
DEVICE void let_next_launch_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_launch() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
#ifdef STALL  // The next launch has long started by the time this one writes.
  asm volatile("nanosleep.u32 100000;" ::: "memory");
#endif
}
#else  // Older GPUs run launches strictly in order.
DEVICE void let_next_launch_start() {}
DEVICE void wait_for_previous_launch() {}
#endif

DEVICE void copy16_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(shared)),
               "l"(global) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// c[16, 8] += a[16, 16] * b[16, 8] across one warp; each word holds two bf16 values.
DEVICE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

DEVICE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }

// Orders a thread's accesses around an arrival at a counter. `__threadfence` orders more than that needs, and takes longer.
DEVICE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Reads what another block of this launch has written.
template <class T> DEVICE T load_fresh(const T* from) { return *(const volatile T*)from; }
DEVICE float4 load_four_fresh(const float* from) {
  float4 four;
  asm volatile("ld.volatile.global.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w) : "l"(from) : "memory");
  return four;
}

// One instruction, within two units in the last place. It is exactly 1 at 0.
DEVICE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

DEVICE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
DEVICE u32 to_bf16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE float from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
