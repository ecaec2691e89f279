// group: sorts the pairs of a row and a choice by expert, into tasks of at most SWEEP pairs.
//
// Buffers   out: the count of tasks; (expert, first, length) for each of TASKS; then the sorted pairs.
// Launch    One block. Shared memory has a word for each expert.
// Numerics  The order within an expert varies from run to run, and changes no product.

template <u32 EXPERTS, u32 SWEEP, u32 TASKS> DEVICE void group(const float* ids, u32 pairs, u32* out) {
  u32* const next = block_shared().next;
  for (u32 expert = thread_id(); expert < EXPERTS; expert += THREADS) next[expert] = 0;
  __syncthreads();
#pragma unroll 4
  for (u32 pair = thread_id(); pair < pairs; pair += THREADS) atomicAdd(next + to_index(ids[pair], EXPERTS), 1u);
  __syncthreads();
  if (thread_id() < 32) {
    u32 tasks_before = 0, pairs_before = 0;
    for (u32 base = 0; base < EXPERTS; base += 32) {
      const u32 expert = base + thread_id(), own = expert < EXPERTS ? next[expert] : 0;
      const Scan<u32> sorted = warp_scan(own), tasks = warp_scan(divide_up(own, SWEEP));
      const u32 first = pairs_before + sorted.before;
      if (expert < EXPERTS) next[expert] = first;
      u32* task = out + 1 + 3 * (tasks_before + tasks.before);
      for (u32 done = 0; done < own; done += SWEEP, task += 3) task[0] = expert, task[1] = first + done, task[2] = lesser(own - done, SWEEP);
      tasks_before += tasks.total;
      pairs_before += sorted.total;
    }
    if (thread_id() == 0) out[0] = tasks_before;
  }
  __syncthreads();
#pragma unroll 4
  for (u32 pair = thread_id(); pair < pairs; pair += THREADS)
    out[1 + 3 * TASKS + atomicAdd(next + to_index(ids[pair], EXPERTS), 1u)] = pair;
}
