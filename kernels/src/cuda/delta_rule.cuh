// delta: the gated delta rule, one row at a time.
//
// Launch    x is 32 columns of the matrix; see delta_run.cuh. Eight lanes hold one column in registers.
// Numerics  This is the recurrence itself, so a row has the same bits in any batch.
// Oracle    The reference executor.

template <class S> struct DeltaRule {
  using Run = DeltaRun<S>;
  static constexpr u32 K = Run::K, V = Run::V, PARTS = 8, OWN = divide_up(K, PARTS);

  const Run run;
  const u32 part = thread_id() % PARTS, column = block_x() * (THREADS / PARTS) + thread_id() / PARTS;
  // Lanes past the last column repeat it, and store nothing.
  const u32 read_column = lesser(column, V - 1);
  float matrix[OWN];

  DEVICE DeltaRule(const Args& args, u32 nth) : run(args, nth) {}

  DEVICE u32 element(u32 own) const { return own * PARTS + part; }
  DEVICE bool exists(u32 own) const { return K % PARTS == 0 || element(own) < K; }

  DEVICE static float over_parts(float value) {
#pragma unroll
    for (u32 mask = PARTS / 2; mask; mask /= 2) value += across(value, mask);
    return value;
  }

  DEVICE void take_row(u32 position) {
    const auto inputs = run.inputs(position);
    const float value = inputs.value[read_column], beta = *inputs.beta, log_decay = *inputs.log_decay, decay = expf(log_decay);
    float key[OWN], query[OWN], known = 0, result = 0;
#pragma unroll
    for (u32 own = 0; own < OWN; own++) {
      key[own] = exists(own) ? inputs.key[element(own)] : 0;
      query[own] = exists(own) ? inputs.query[element(own)] : 0;
      matrix[own] *= decay;
      known = fmaf(key[own], matrix[own], known);
    }
    const float change = beta * (value - over_parts(known));
#pragma unroll
    for (u32 own = 0; own < OWN; own++) {
      matrix[own] = fmaf(key[own], change, matrix[own]);
      result = fmaf(query[own], matrix[own], result);
    }
    result = over_parts(result);
    if (position < run.fresh || column >= V) return;
    if (part == 0) run.output(position)[column] = result;

    if (!run.must_log(position)) return;
    float* const entry = run.log_entry(position);
    if (part == 0) entry[K + column] = value;
    if (column > 0) return;
#pragma unroll
    for (u32 own = 0; own < OWN; own++)
      if (exists(own)) entry[element(own)] = key[own];
    if (part == 0) entry[K + V] = beta, entry[K + V + 1] = log_decay;
  }

  DEVICE void take_rows() {
#pragma unroll
    for (u32 own = 0; own < OWN; own++) matrix[own] = exists(own) && column < V && run.begin > 0 ? run.matrix[element(own) * V + column] : 0;
    for (u32 position = run.begin; position < run.end; position++) {
      take_row(position);
      if (position + 1 != run.kept || column >= V) continue;
#pragma unroll
      for (u32 own = 0; own < OWN; own++)
        if (exists(own)) run.matrix[element(own) * V + column] = matrix[own];
    }
  }
};
