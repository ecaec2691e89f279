// recurrence: one row after another, with the matrix in registers.
//
// Launch    x is some columns of the matrix; see recurrence_run.cuh. S::PARTS lanes hold one column.
// Numerics  This is the recurrence itself, so a row has the same bits in any batch.
// Shape     A decay by value has no form as products of matrices, so its prefill is this scan too. It then loads a chunk of
//           S::AHEAD rows at once, and waits for memory once for all of them.
// Oracle    The reference executor.

template <class S> struct Recurrence {
  using Run = RecurrenceRun<S>;
  static constexpr u32 K = Run::K, V = Run::V, PARTS = S::PARTS, OWN = divide_up(K, PARTS), DECAYS = S::BY_KEY ? OWN : 1;

  // One thread's part of a row's inputs.
  struct Loaded {
    float query[OWN], key[OWN], log_decay[DECAYS], value, beta;
  };

  const Run run;
  const u32 part = thread_id() % PARTS, column = block_x() * (THREADS / PARTS) + thread_id() / PARTS;
  // Lanes past the last column repeat it, and store nothing.
  const u32 read_column = lesser(column, V - 1);
  float matrix[OWN], rate[OWN];

  DEVICE Recurrence(const Args& args, u32 nth) : run(args, nth) {}

  DEVICE u32 element(u32 own) const { return own * PARTS + part; }
  DEVICE bool exists(u32 own) const { return K % PARTS == 0 || element(own) < K; }

  DEVICE static float over_parts(float value) {
#pragma unroll
    for (u32 mask = PARTS / 2; mask; mask /= 2) value += across(value, mask);
    return value;
  }

  DEVICE Loaded load(u32 position) const {
    const auto inputs = run.inputs(position);
    Loaded loaded;
    loaded.value = inputs.value[read_column];
    loaded.beta = S::CORRECTS ? *inputs.beta : 1;
    if constexpr (!S::BY_KEY) loaded.log_decay[0] = inputs.log_decay[S::BY_VALUE ? read_column : 0];
#pragma unroll
    for (u32 own = 0; own < OWN; own++) {
      loaded.key[own] = exists(own) ? inputs.key[element(own)] : 0;
      loaded.query[own] = exists(own) ? inputs.query[element(own)] : 0;
      if constexpr (S::BY_KEY) loaded.log_decay[own] = exists(own) ? inputs.log_decay[element(own)] : 0;
    }
    return loaded;
  }

  DEVICE void log(u32 position, const Loaded& loaded) const {
    float *const entry = run.log_entry(position), *const log_decay = entry + Run::DECAY_AT;
    if (part == 0) entry[K + column] = loaded.value;
    if (part == 0 && !S::BY_KEY && (S::BY_VALUE || column == 0)) log_decay[S::BY_VALUE ? column : 0] = loaded.log_decay[0];
    if (column > 0) return;
#pragma unroll
    for (u32 own = 0; own < OWN; own++) {
      if (exists(own)) entry[element(own)] = loaded.key[own];
      if (exists(own) && S::BY_KEY) log_decay[element(own)] = loaded.log_decay[own % DECAYS];
    }
    if (part == 0) entry[Run::BETA_AT] = loaded.beta;
  }

  DEVICE void take_row(u32 position, const Loaded& loaded) {
    float known = 0, result = 0;
#pragma unroll
    for (u32 own = 0; own < OWN; own++) {
      const float log_decay = loaded.log_decay[own % DECAYS];
      matrix[own] *= expf(S::RATES ? log_decay * rate[own] : log_decay);
      known = fmaf(loaded.key[own], matrix[own], known);
    }
    float change = loaded.value;
    if constexpr (S::CORRECTS) change = loaded.beta * (loaded.value - over_parts(known));
#pragma unroll
    for (u32 own = 0; own < OWN; own++) {
      matrix[own] = fmaf(loaded.key[own], change, matrix[own]);
      result = fmaf(loaded.query[own], matrix[own], result);
    }
    result = over_parts(result);
    if (column >= V) return;
    if (position >= run.fresh && part == 0) run.output(position)[column] = result;
    if (run.must_log(position)) log(position, loaded);
    if (position + 1 != run.kept) return;
#pragma unroll
    for (u32 own = 0; own < OWN; own++)
      if (exists(own)) run.matrix[element(own) * V + column] = matrix[own];
  }

  DEVICE void take_rows() {
#pragma unroll
    for (u32 own = 0; own < OWN; own++) {
      matrix[own] = exists(own) && column < V && run.begin > 0 ? run.matrix[element(own) * V + column] : 0;
      if constexpr (S::RATES) rate[own] = exists(own) ? S::rates(run.args)[(block_y() * K + element(own)) * V + read_column] : 0;
    }
    for (u32 first = run.begin; first < run.end; first += S::AHEAD) {
      Loaded chunk[S::AHEAD];
#pragma unroll
      for (u32 nth = 0; nth < S::AHEAD; nth++) chunk[nth] = load(lesser(first + nth, run.end - 1));
#pragma unroll
      for (u32 nth = 0; nth < S::AHEAD; nth++)
        if (first + nth < run.end) take_row(first + nth, chunk[nth]);
    }
  }
};
