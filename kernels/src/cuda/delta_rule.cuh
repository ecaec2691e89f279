// delta: the gated delta rule, CHUNK rows at a time.
//
// Buffers   Inputs and output are f32 [rows, heads, width]. Each sequence's head has a matrix [key, value] and then a
//           ring of the rows that it has not taken in: key, value, beta and log decay.
// Launch    x is 32 columns of the matrix, y a head, z a run. Eight lanes hold one column in registers.
// Numerics  With G the running sum of log decays in a chunk and S the matrix before it, row i changes the matrix by
//             u_i = beta_i (v_i - e^G_i k_i S) - sum over j < i of beta_i e^(G_i - G_j) (k_i . k_j) u_j
//           and gives e^G_i q_i S + sum over j <= i of e^(G_i - G_j) (q_i . k_j) u_j. No product with S waits for
//           another, so a chunk's latency is one row's. A chunk of 1 is the recurrence itself, with the same bits in any strip.
// Oracle    The reference executor.

template <class S> struct Delta {
  static constexpr u32 C = S::CHUNK, K = S::KEY_WIDTH, V = S::VALUE_WIDTH, OWN = S::OWN, ENTRY = K + V + 2;

  const Args& args;
  Shared& shared = block_shared();
  const u32 head = block_y(), part = thread_id() % 8, column = block_x() * 32 + thread_id() / 8;
  float matrix[OWN];

  DEVICE Delta(const Args& args) : args(args) {}

  DEVICE u64 at(const Row& first, u32 position) const { return u64(in_run(first, position - first.position)) * S::HEADS + head; }

  // Rows before the forward come from the log, and tentative rows go to it. Rows past `count` are zeros, which change nothing.
  DEVICE void load(const Row& first, float* log, u32 from, u32 count) {
    auto take = [&](u32 row, bool inside, const float* fresh, u32 width, u32 element, u32 place, bool logs) {
      if (row >= count || !inside) return 0.0f;
      float* const entry = log + (from + row) % S::RING * ENTRY + place + element;
      if (from + row < first.position) return *entry;
      const float value = fresh[at(first, from + row) * width + element];
      if (logs && from + row >= first.taken_after) *entry = value;
      return value;
    };
    for (u32 i = thread_id(); i < C * 8 * OWN; i += THREADS) {
      const u32 row = i / (8 * OWN), element = i % (8 * OWN);
      shared.keys[row][element] = take(row, element < K, S::keys(args), K, element, 0, block_x() == 0);
      shared.queries[row][element] = take(row, element < K, S::queries(args), K, element, 0, false);
    }
    for (u32 i = thread_id(); i < C * 32; i += THREADS) {
      const u32 element = block_x() * 32 + i % 32;
      shared.values[i / 32][i % 32] = take(i / 32, element < V, S::values(args), V, element, K, true);
    }
    if (const u32 row = thread_id(); row < C) {
      shared.beta[row] = take(row, true, S::betas(args), 1, 0, K + V, block_x() == 0);
      shared.log_decay[row] = take(row, true, S::log_decays(args), 1, 0, K + V + 1, block_x() == 0);
    }
  }

  DEVICE static float over_parts(float value) {
#pragma unroll
    for (u32 mask = 4; mask; mask /= 2) value += across(value, mask);
    return value;
  }

  // How each row of the chunk sees the earlier ones. Eight lanes share a pair of rows.
  DEVICE void relate() {
    for (u32 base = 0; base < C * C; base += THREADS / 8) {
      const u32 pair = base + thread_id() / 8, i = pair / C % C, j = pair % C;
      float keys = 0, queries = 0, decay = 0;
#pragma unroll
      for (u32 e = 0; e < OWN; e++) {
        keys = fmaf(shared.keys[i][e * 8 + part], shared.keys[j][e * 8 + part], keys);
        queries = fmaf(shared.queries[i][e * 8 + part], shared.keys[j][e * 8 + part], queries);
      }
      keys = over_parts(keys), queries = over_parts(queries);
      for (u32 between = j + 1; between <= i; between++) decay += shared.log_decay[between];
      if (part == 0 && pair < C * C) shared.mix[i][j] = shared.beta[i] * expf(decay) * keys, shared.read[i][j] = expf(decay) * queries;
    }
  }

  DEVICE void advance(const Row& first, u32 from, u32 count) {
    float change[C], decay = 0;
#pragma unroll
    for (u32 i = 0; i < C; i++) {
      float known = 0, result = 0;
#pragma unroll
      for (u32 e = 0; e < OWN; e++) {
        known = fmaf(shared.keys[i][e * 8 + part], matrix[e], known);
        result = fmaf(shared.queries[i][e * 8 + part], matrix[e], result);
      }
      decay += shared.log_decay[i];
      change[i] = shared.beta[i] * (shared.values[i][thread_id() / 8] - expf(decay) * over_parts(known));
      result = expf(decay) * over_parts(result);
#pragma unroll
      for (u32 j = 0; j < i; j++) change[i] = fmaf(-shared.mix[i][j], change[j], change[i]);
#pragma unroll
      for (u32 j = 0; j <= i; j++) result = fmaf(shared.read[i][j], change[j], result);
      if (part == 0 && column < V && i < count && from + i >= first.position) S::output(args)[at(first, from + i) * V + column] = result;
    }
    float later = 0;
#pragma unroll
    for (u32 e = 0; e < OWN; e++) matrix[e] *= expf(decay);
#pragma unroll
    for (u32 back = 0; back < C; back++) {
      const u32 i = C - 1 - back;
#pragma unroll
      for (u32 e = 0; e < OWN; e++) matrix[e] = fmaf(shared.keys[i][e * 8 + part], expf(later) * change[i], matrix[e]);
      later += shared.log_decay[i];
    }
  }

  DEVICE void run() {
    for (u32 nth = block_z(); nth < header(args).runs; nth += S::RUNS) {
      const Row& first = row_at(args, row_at(args, nth).nth_run);
      float* const kept = S::states(args) + (u64(first.sequence) * S::HEADS + head) * (K * V + S::RING * ENTRY);
      auto inside = [&](u32 e) { return e * 8 + part < K && column < V; };
#pragma unroll
      for (u32 e = 0; e < OWN; e++) matrix[e] = inside(e) && first.taken_before > 0 ? kept[(e * 8 + part) * V + column] : 0;
      for (u32 from = first.taken_before, end = first.position + first.run_length; from < end;) {
        // A chunk ends where the matrix is to be kept.
        const u32 count = lesser((from < first.taken_after ? first.taken_after : end) - from, u32(C));
        load(first, kept + K * V, from, count);
        __syncthreads();
        relate();
        __syncthreads();
        advance(first, from, count);
        __syncthreads();
        from += count;
#pragma unroll
        for (u32 e = 0; e < OWN; e++)
          if (from == first.taken_after && inside(e)) kept[(e * 8 + part) * V + column] = matrix[e];
      }
    }
  }
};
