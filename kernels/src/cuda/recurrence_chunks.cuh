// recurrence: a decay by head or by key, 16 rows at a time, on tensor cores.
//
// Launch    x is 64 columns of the matrix; see recurrence_run.cuh. 128 threads.
// Numerics  With S the matrix before a chunk, and D(i, j) the decay over the rows after j up to i, row i changes it by
//             u_i = beta_i (v_i - D(i, -1) k_i S) - sum over j < i of beta_i D(i, j) (k_i . k_j) u_j
//           and gives D(i, -1) q_i S + sum over j <= i of D(i, j) (q_i . k_j) u_j. The first line is a triangular system,
//           which its inverse turns into a product. Each f32 goes to the tensor core as two bf16, which keeps 16 bits.
//           Without beta, u_i is v_i. With a decay by key, D stands inside each product of a key, so it goes into the operands:
//           always as a product of decays, none of which is divided by another.
// Shape     Each warp holds 16 columns of S, transposed, as sums of the tensor core. Those have the layout of its A
//           operand, so S and the changes never leave their registers. The next chunk is loaded while one is multiplied.
// Oracle    The reference executor.

// Two floats, each as the sum of two bf16.
struct Halves {
  u32 high, low;
  DEVICE Halves(float first, float second) : high(to_bf16x2(first, second)), low(to_bf16x2(first - from_bf16(high), second - from_bf16(high >> 16))) {}
};

// A lane's part of a B operand: its two high words, and then its two low ones.
DEVICE uint4 operand_of(Halves first, Halves second) { return {first.high, second.high, first.low, second.low}; }

// A lane's part of an A operand, as that of a B operand for each of its two rows.
struct WideOperand {
  uint4 upper, lower;

  // From two fragments of sums, side by side.
  DEVICE static WideOperand of(const float (&sums)[2][4]) {
    return {operand_of({sums[0][0], sums[0][1]}, {sums[1][0], sums[1][1]}), operand_of({sums[0][2], sums[0][3]}, {sums[1][2], sums[1][3]})};
  }
  DEVICE void add_product(float (&sums)[4], uint4 b) const {
    mma(sums, upper.z, lower.z, upper.w, lower.w, b.x, b.y);
    mma(sums, upper.x, lower.x, upper.y, lower.y, b.z, b.w);
    mma(sums, upper.x, lower.x, upper.y, lower.y, b.x, b.y);
  }
};

template <class S> struct RecurrenceChunks {
  using Run = RecurrenceRun<S>;
  static constexpr u32 K = Run::K, V = Run::V, CHUNK = 16, COLUMNS = 16 * WARPS;
  // A key has so many steps of 16 elements. In each, a lane has four in a row.
  static constexpr u32 STEPS = divide_up(K, 16);
  // So many threads load each row, four floats at a time.
  static constexpr u32 PARTS = THREADS / CHUNK, KEY_FOURS = divide_up(4 * STEPS, PARTS), VALUE_FOURS = COLUMNS / 4 / PARTS;

  // One thread's part of a chunk's inputs. Rows past the chunk's end are zeros, which change nothing.
  struct Loaded {
    float4 queries[KEY_FOURS], keys[KEY_FOURS], values[VALUE_FOURS], key_log_decays[S::BY_KEY ? KEY_FOURS : 1];
    // These two are of the row that has the thread's own number.
    float beta, log_decay;
  };

  const Run run;
  Shared& shared = block_shared();
  const u32 warp = thread_id() / 32, group = thread_id() % 32 / 4, quad = thread_id() % 4;
  const u32 own_row = thread_id() / PARTS, part = thread_id() % PARTS, first_column = block_x() * COLUMNS;
  float matrix[STEPS][2][4];

  DEVICE RecurrenceChunks(const Args& args, u32 nth) : run(args, nth) {}

  // A chunk ends where the matrix is to be kept.
  DEVICE u32 rows_from(u32 position) const { return lesser((position < run.kept ? run.kept : run.end) - position, u32(CHUNK)); }

  template <u32 WIDTH> DEVICE static float4 load_four(const float* from, u32 first) {
    if constexpr (K % 4 == 0 && V % 4 == 0) {
      if (first >= WIDTH) return {0, 0, 0, 0};
      const float2 left = *(const float2*)(from + first), right = *((const float2*)(from + first) + 1);
      return {left.x, left.y, right.x, right.y};
    }
    auto one = [&](u32 nth) { return first + nth < WIDTH ? from[first + nth] : 0.0f; };
    return {one(0), one(1), one(2), one(3)};
  }
  template <u32 WIDTH> DEVICE static void store_four(float* to, u32 first, float4 four) {
    float each[4];
    from_float4(each, four);
#pragma unroll
    for (u32 nth = 0; nth < 4; nth++)
      if (first + nth < WIDTH) (to + first)[nth] = each[nth];
  }
  DEVICE u32 own_element(u32 four) const { return (four * PARTS + part) * 4; }

  DEVICE Loaded load(u32 position) const {
    Loaded loaded{};
    if (thread_id() < rows_from(position)) {
      loaded.beta = S::CORRECTS ? *run.inputs(position + thread_id()).beta : 1;
      loaded.log_decay = *run.inputs(position + thread_id()).log_decay;
    }
    if (own_row >= rows_from(position)) return loaded;
    const auto inputs = run.inputs(position + own_row);
#pragma unroll
    for (u32 four = 0; four < KEY_FOURS; four++) {
      loaded.queries[four] = load_four<K>(inputs.query, own_element(four));
      loaded.keys[four] = load_four<K>(inputs.key, own_element(four));
      if constexpr (S::BY_KEY) loaded.key_log_decays[four] = load_four<K>(inputs.log_decay, own_element(four));
    }
#pragma unroll
    for (u32 four = 0; four < VALUE_FOURS; four++) loaded.values[four] = load_four<V>(inputs.value, first_column + own_element(four));
    return loaded;
  }

  DEVICE void log(u32 position, const Loaded& loaded) const {
    auto must_log = [&](u32 row) { return row < rows_from(position) && run.must_log(position + row); };
    if (block_x() == 0 && must_log(thread_id())) {
      run.log_entry(position + thread_id())[Run::BETA_AT] = loaded.beta;
      if (!S::BY_KEY) run.log_entry(position + thread_id())[Run::DECAY_AT] = loaded.log_decay;
    }
    if (!must_log(own_row)) return;
    float* const entry = run.log_entry(position + own_row);
#pragma unroll
    for (u32 four = 0; four < VALUE_FOURS; four++) store_four<V>(entry + K, first_column + own_element(four), loaded.values[four]);
    if (block_x() > 0) return;
#pragma unroll
    for (u32 four = 0; four < KEY_FOURS; four++) {
      store_four<K>(entry, own_element(four), loaded.keys[four]);
      if constexpr (S::BY_KEY) store_four<K>(entry + Run::DECAY_AT, own_element(four), loaded.key_log_decays[four]);
    }
  }

  // The B operands of a row's step, and those of the keys transposed, in which one element's rows are a column.
  DEVICE static uint4& operand_at(u32* row, u32 step, u32 quad) { return ((uint4*)row + quad)[4 * step]; }
  // The element is the thread's own, plus a constant that leaves it in the same four of its step.
  DEVICE u16* transposed_at(u32 own_element, u32 more, u32 quad) const {
    return shared.transposed[own_element] + (quad ^ own_element / 4 % 4) * 8 + more * 2 * CHUNK;
  }

  // The thread's nth four of its row: of the query and the key that meet S, and of the key that adds to it.
  DEVICE void stage_operands(u32 four, float4 query, float4 key, float4 adding) const {
    const Halves pairs[] = {{adding.x, adding.y}, {adding.z, adding.w}};
    operand_at(shared.queries[own_row], four * PARTS / 4, part) = operand_of({query.x, query.y}, {query.z, query.w});
    operand_at(shared.keys[own_row], four * PARTS / 4, part) = operand_of({key.x, key.y}, {key.z, key.w});
#pragma unroll
    for (u32 nth = 0; nth < 4; nth++) {
      u16* const to = transposed_at(own_element(0), four * PARTS * 4 + nth, own_row % 8 / 2) + own_row / 8 * 2 + own_row % 2;
      to[0] = u16(pairs[nth / 2].high >> nth % 2 * 16);
      to[4] = u16(pairs[nth / 2].low >> nth % 2 * 16);
    }
  }

  // With a decay by key, a chunk's inputs first wait in shared memory as floats. One more row has the whole chunk's decay.
  enum Plain : u32 { QUERIES, KEYS, DECAYS, WHOLE_DECAY };
  DEVICE static float* plain_row(Plain of, u32 row) { return S::plain() + (of * CHUNK + row) * 16 * STEPS; }
  DEVICE float4& plain(Plain of, u32 row, u32 four) const { return *(float4*)(plain_row(of, row) + own_element(four)); }
  DEVICE static float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
  DEVICE static float add_dot(float sum, float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum)))); }

  DEVICE void stage(const Loaded& loaded) const {
#pragma unroll
    for (u32 four = 0; four < KEY_FOURS; four++) {
      if (own_element(four) >= 16 * STEPS) break;
      if constexpr (S::BY_KEY) {
        const float4 logs = loaded.key_log_decays[four];
        plain(QUERIES, own_row, four) = loaded.queries[four];
        plain(KEYS, own_row, four) = loaded.keys[four];
        plain(DECAYS, own_row, four) = {expf(logs.x), expf(logs.y), expf(logs.z), expf(logs.w)};
      } else {
        stage_operands(four, loaded.queries[four], loaded.keys[four], loaded.keys[four]);
      }
    }
#pragma unroll
    for (u32 four = 0; four < VALUE_FOURS; four++) *(float4*)&shared.values[own_row][own_element(four)] = loaded.values[four];
    if (S::BY_KEY && thread_id() < CHUNK) shared.beta[thread_id()] = loaded.beta;
    if (!S::BY_KEY && warp == 0) stage_decays(loaded);
  }

  // As `relate`, for a decay by key. The threads of a row carry its key on through the later rows, which see it as it is then.
  DEVICE void relate_by_key() const {
    float4 from_start[KEY_FOURS], carried[KEY_FOURS];
    auto each_four = [&](auto visit) {
#pragma unroll
      for (u32 four = 0; four < KEY_FOURS; four++)
        if (own_element(four) < 16 * STEPS) visit(four);
    };
    each_four([&](u32 four) { from_start[four] = {1, 1, 1, 1}, carried[four] = plain(KEYS, own_row, four); });
#pragma unroll 1
    for (u32 i = 0; i < CHUNK; i++) {
      float by_key = 0, by_query = 0;
      each_four([&](u32 four) {
        if (i <= own_row) from_start[four] = times(from_start[four], plain(DECAYS, i, four));
        else carried[four] = times(carried[four], plain(DECAYS, i, four));
        by_key = add_dot(by_key, plain(KEYS, i, four), carried[four]);
        by_query = add_dot(by_query, plain(QUERIES, i, four), carried[four]);
      });
#pragma unroll
      for (u32 mask = 1; mask < PARTS; mask *= 2) by_key += across(by_key, mask), by_query += across(by_query, mask);
      if (part > 0) continue;
      shared.mix[i][own_row] = own_row <= i ? shared.beta[i] * by_key : 0;
      shared.read[i][own_row] = own_row <= i ? by_query : 0;
    }
    each_four([&](u32 four) {
      const float4 decay = from_start[four];
      stage_operands(four, times(plain(QUERIES, own_row, four), decay), times(plain(KEYS, own_row, four), decay), carried[four]);
      if (own_row == CHUNK - 1) plain(WHOLE_DECAY, 0, four) = decay;
    });
  }

  // Sums the log decays from each row to each later one. A difference of running sums would lose a small decay that follows
  // a huge one. One warp runs it.
  DEVICE void stage_decays(const Loaded& loaded) const {
    const u32 first = thread_id();
    if (first < CHUNK) shared.beta[first] = loaded.beta, shared.log_decay[first] = loaded.log_decay;
    __syncwarp();
    float sum = 0;
#pragma unroll
    for (u32 last = 0; last < CHUNK; last++) {
      if (last >= first) sum += shared.log_decay[last];
      shared.decays[last][first] = sum;
    }
  }
  // Of the rows from `first` to `last`.
  DEVICE float decay_over(u32 first, u32 last) const { return expf(shared.decays[last][first]); }

  // How each row of the chunk sees the earlier ones. Two warps take the keys' products, and two the queries'.
  DEVICE void relate() const {
    const bool of_keys = warp < 2;
    auto* const rows = of_keys ? shared.keys : shared.queries;
    const u32 first_seen = warp % 2 * 8;
    // Two chains of sums, so that neither waits so long.
    float dots[2][4] = {};
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      const WideOperand seeing{operand_at(rows[group], step, quad), operand_at(rows[group + 8], step, quad)};
      seeing.add_product(dots[step % 2], operand_at(shared.keys[first_seen + group], step, quad));
    }
#pragma unroll
    for (u32 nth = 0; nth < 4; nth++) {
      const u32 i = group + nth / 2 * 8, j = first_seen + 2 * quad + nth % 2;
      const float seen = j <= i ? decay_over(j + 1, i) * (dots[0][nth] + dots[1][nth]) : 0;
      if (of_keys) shared.mix[i][j] = shared.beta[i] * seen;
      else shared.read[i][j] = seen;
    }
    if (const u32 row = thread_id() % CHUNK; thread_id() < CHUNK) shared.from_start[row] = decay_over(0, row);
    else if (thread_id() / CHUNK == 2) shared.to_end[row] = decay_over(row + 1, CHUNK - 1);
  }

  // The inverse of the identity plus what `mix` has below its diagonal. Each warp makes its own, a column in each lane.
  DEVICE void invert() const {
    const u32 column = thread_id() % CHUNK;
    float own[CHUNK];
#pragma unroll
    for (u32 i = 0; i < CHUNK; i++) {
      own[i] = i == column;
#pragma unroll
      for (u32 j = 0; j < i; j++) own[i] = fmaf(-shared.mix[i][j], own[j], own[i]);
      if (thread_id() % 32 < CHUNK) shared.inverse[warp][i][column] = own[i];
    }
    __syncwarp();
  }

  // A row of a chunk's square matrix, as a B operand.
  DEVICE uint4 operand_in(const float* row) const {
    const float2 left = *(const float2*)(row + 2 * quad), right = *(const float2*)(row + 2 * quad + 8);
    return operand_of({left.x, left.y}, {right.x, right.y});
  }

  // In two fragments of sums for the warp's columns, the chunk's row and the block's column of the nth of a lane's eight.
  DEVICE u32 row_of(u32 nth) const { return nth / 4 * 8 + 2 * quad + nth % 2; }
  DEVICE u32 column_of(u32 nth) const { return warp * 16 + group + nth % 4 / 2 * 8; }

  DEVICE void advance(u32 position) {
    float known[2][4] = {}, results[2][4] = {};
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      const WideOperand before = WideOperand::of(matrix[step]);
#pragma unroll
      for (u32 half = 0; half < 2; half++) {
        if constexpr (S::CORRECTS) before.add_product(known[half], operand_at(shared.keys[8 * half + group], step, quad));
        before.add_product(results[half], operand_at(shared.queries[8 * half + group], step, quad));
      }
    }

    float errors[2][4], changes[2][4] = {};
#pragma unroll
    for (u32 nth = 0; nth < 8; nth++) {
      const u32 row = row_of(nth);
      const float value = shared.values[row][column_of(nth)], from_start = S::BY_KEY ? 1 : shared.from_start[row];
      if constexpr (S::CORRECTS) errors[nth / 4][nth % 4] = shared.beta[row] * (value - from_start * known[nth / 4][nth % 4]);
      else changes[nth / 4][nth % 4] = value;
      results[nth / 4][nth % 4] *= from_start;
    }
#pragma unroll
    for (u32 half = 0; S::CORRECTS && half < 2; half++) WideOperand::of(errors).add_product(changes[half], operand_in(shared.inverse[warp][8 * half + group]));
#pragma unroll
    for (u32 half = 0; half < 2; half++) WideOperand::of(changes).add_product(results[half], operand_in(shared.read[8 * half + group]));
#pragma unroll
    for (u32 nth = 0; nth < 8; nth++) {
      const u32 row = row_of(nth), column = first_column + column_of(nth);
      if (row < rows_from(position) && position + row >= run.fresh && column < V) run.output(position + row)[column] = results[nth / 4][nth % 4];
      if constexpr (!S::BY_KEY) changes[nth / 4][nth % 4] *= shared.to_end[row];
    }

    const WideOperand decayed = WideOperand::of(changes);
    const float decay = S::BY_KEY ? 1 : shared.from_start[CHUNK - 1];
#pragma unroll
    for (u32 i = 0; i < 2 * STEPS; i++) {
      float(&sums)[4] = matrix[i / 2][i % 2];
#pragma unroll
      for (u32 nth = 0; nth < 4; nth++) {
        if constexpr (S::BY_KEY) sums[nth] *= plain_row(WHOLE_DECAY, 0)[element_of(i, 2 * quad + nth % 2)];
        else sums[nth] *= decay;
      }
      decayed.add_product(sums, *(const uint4*)transposed_at(element_of(0, group), element_of(i, 0), quad));
    }
  }

  // The key's element for a column of one fragment of the matrix.
  DEVICE static u32 element_of(u32 fragment, u32 column) { return fragment / 2 * 16 + column / 2 * 4 + fragment % 2 * 2 + column % 2; }

  // Visits each of the lane's entries of the matrix, with its place in the state.
  template <class Visit> DEVICE void each_entry(Visit visit) {
    float* const first = run.matrix + (element_of(0, 2 * quad) * V + first_column + column_of(0));
#pragma unroll
    for (u32 i = 0; i < 8 * STEPS; i++) {
      const u32 element = element_of(i / 4, 2 * quad + i % 2), column = first_column + column_of(i % 4);
      const bool exists = (K % 16 == 0 || element < K) && (V % COLUMNS == 0 || column < V);
      if (exists) visit(matrix[i / 8][i / 4 % 2][i % 4], first[element_of(i / 4, i % 2) * V + i % 4 / 2 * 8]);
    }
  }

  DEVICE void take_rows() {
#pragma unroll
    for (u32 i = 0; i < 8 * STEPS; i++) matrix[i / 8][i / 4 % 2][i % 4] = 0;
    if (run.begin > 0) each_entry([](float& own, float& kept) { own = kept; });
    Loaded loaded = load(run.begin);
#pragma unroll 1
    for (u32 position = run.begin; position < run.end;) {
      const u32 next = position + rows_from(position);
      log(position, loaded);
      stage(loaded);
      loaded = load(next);
      __syncthreads();
      if constexpr (S::BY_KEY) relate_by_key();
      else relate();
      __syncthreads();
      if constexpr (S::CORRECTS) invert();
      advance(position);
      __syncthreads();
      if (next == run.kept) each_entry([](float& own, float& kept) { kept = own; });
      position = next;
    }
  }
};
