// group: sorts the pairs of a row and a choice by expert, into tasks of at most SWEEP pairs.
//
// Buffers   out: the count of tasks; (expert, first, length) for each of TASKS; then the sorted pairs.
// Launch    One block. Shared memory has a word for each expert.
// Numerics  The order within an expert varies from run to run, and changes no product.

template <u32 EXPERTS, u32 SWEEP, u32 TASKS> DEVICE void group(const float* ids, u32 pairs, u32* out) {
  u32* const next = block_shared().next;
  for (u32 expert = thread_id(); expert < EXPERTS; expert += THREADS) next[expert] = 0;
  __syncthreads();
  for (u32 pair = thread_id(); pair < pairs; pair += THREADS) atomicAdd(next + to_index(ids[pair], EXPERTS), 1u);
  __syncthreads();
  if (thread_id() == 0) {
    u32 tasks = 0;
    for (u32 expert = 0, first = 0; expert < EXPERTS; expert++) {
      const u32 end = first + next[expert];
      next[expert] = first;
      for (; first < end; first = lesser(first + SWEEP, end), tasks++)
        out[1 + 3 * tasks] = expert, out[2 + 3 * tasks] = first, out[3 + 3 * tasks] = lesser(end - first, SWEEP);
    }
    out[0] = tasks;
  }
  __syncthreads();
  for (u32 pair = thread_id(); pair < pairs; pair += THREADS)
    out[1 + 3 * TASKS + atomicAdd(next + to_index(ids[pair], EXPERTS), 1u)] = pair;
}
