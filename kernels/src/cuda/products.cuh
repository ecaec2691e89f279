// What matmul.cuh and tiled.cuh have in common: whose vectors a block serves, and the product with one block of weights.
//
// Weights are the tensor core's A operand, and vectors its N. Codes go through it exactly, and their scales multiply the
// f32 result, unless the weights are ROUNDED to bf16 first.

// The pairs of a row and a choice that a block serves, and from which expert. The grid's y says which task it is.
template <class S> struct Task {
  u32 expert = 0, first_pair = 0, pairs = 0;
  const u32* sorted = nullptr;

  DEVICE void find(const Args& args) {
    const u32 task = block_y(), all = row_count(args) * S::CHOSEN;
    if constexpr (S::GROUPED) {
      const u32* tasks = S::routes(args);
      sorted = tasks + 1 + 3 * S::TASKS;
      if (task < tasks[0]) expert = tasks[1 + 3 * task], first_pair = tasks[2 + 3 * task], pairs = tasks[3 + 3 * task];
    } else if constexpr (S::ROUTED) {
      if (task < all) expert = to_index(__uint_as_float(S::routes(args)[task]), S::EXPERTS), first_pair = task, pairs = 1;
    } else {
      first_pair = task * S::SWEEP;
      if (first_pair < all) pairs = lesser(all - first_pair, u32(S::SWEEP));
    }
  }

  DEVICE u32 pair(u32 slot) const { return S::GROUPED ? sorted[first_pair + slot] : first_pair + slot; }
  DEVICE u64 vector_offset(u32 slot) const { return u64(pair(slot) / S::PAIRS_PER_VECTOR) * S::PITCH; }
};

// A tile of one of the matrices. With an epilogue, the same tile of every part goes to one thread, in S::TURNS turns.
// Without, the parts' tiles form one list.
template <class S> struct Tile {
  u32 part, nth;

  DEVICE Tile(u32 listed, u32 turn) : part(turn), nth(listed) {
#pragma unroll
    for (u32 earlier = 0; S::TURNS == 1 && earlier + 1 < S::PARTS; earlier++)
      if (part == earlier && nth >= S::tiles(earlier)) part++, nth -= S::tiles(earlier);
  }
  DEVICE const u8* bytes(const Args& args, u32 expert) const {
    return S::weights(args, part) + (u64(expert) * S::tiles(part) + nth) * S::Format::TILE_BYTES;
  }
};

// Consecutive blocks of a tile are staged in shared memory as they lie, or for floats, each as [row][column]. These two
// add up to the place in the tile of the staged byte `at`.
template <class F> DEVICE u32 first_block_offset(u32 block) {
  if constexpr (F::KIND <= F32) return block * (F::BLOCK_BYTES / TILE);
  else return F::BLOCKS_AT + block * F::BLOCK_BYTES;
}
template <class F> DEVICE u32 staged_offset(u32 at) {
  constexpr u32 RUN = F::BLOCK_BYTES / TILE;
  return F::KIND <= F32 ? at % F::BLOCK_BYTES / RUN * (F::TILE_BYTES / TILE) + at / F::BLOCK_BYTES * RUN + at % RUN : at;
}

// The row of a tile that one of a lane's four sums is for. Its vector is `2 * quad + nth % 2`.
template <class F> DEVICE u32 row_of_sum(u32 nth) {
  const u32 group = thread_id() % 32 / 4;
  return F::KIND <= F32 ? group + nth / 2 * 8 : 2 * group + nth / 2;
}

// An A operand that is all -128. The compiler would build a constant anew for each product, in four instructions. So each
// word has an aligned address's low bits added, which it cannot know to be zero.
template <class F> DEVICE uint4 minus_128s(const Args& args) {
  const u32 two = 0xc300c300 + (u32(u64(args.p[0])) & thread_id() % 4);
  if constexpr (F::KIND <= F32) return {};
  else return F::BIAS ? uint4{across(two, 1), across(two, 2), across(two, 4), across(two, 8)} : uint4{};
}

// One warp's product of a staged block from each of M tiles with N fragments of eight vectors.
template <class F, u32 M, u32 N, bool ROUNDED> struct BlockProduct {
  // The first tile's block, and the bytes from one tile's to the next.
  const u8* block;
  u32 stride;
  // The lane's vector in each fragment, and where this block's columns are in it.
  const u16* const (&x)[N];
  u32 x_column;
  // The block's first column in the matrix.
  u32 column;
  // Fragments past this many vectors may be left out.
  u32 vectors;
  uint4 minus_128s;

  DEVICE static u32 quad() { return thread_id() % 4; }
  DEVICE static u32 group() { return thread_id() % 32 / 4; }

  // A lane has eight columns of rows `group` and `group + 8`. An f16 is the exact sum of two bf16, and an f32 of three.
  // Their inputs are sums of two. The input's smaller term meets only the weight's largest, which leaves out less than it has lost.
  DEVICE void add_floats(float (&sums)[M][N][4]) const {
    constexpr u32 TERMS = F::KIND == BF16 ? 1 : F::KIND == F16 ? 2 : 3;
    const u32 lane = thread_id() % 32;
    uint4 upper[M][TERMS], lower[M][TERMS];
#pragma unroll
    for (u32 m = 0; m < M; m++) {
      bf16_terms<F::KIND>(block + m * stride, lane * 8, upper[m]);
      bf16_terms<F::KIND>(block + m * stride, (32 + lane) * 8, lower[m]);
    }
#pragma unroll
    for (u32 n = 0; n < N; n++) {
      if (n % 2 == 0 && n * 8 >= vectors) break;
      const u16* const strip = x[n] + F::INPUT_TERMS * x_column + quad() * 8;
      const uint4 v = *(const uint4*)strip;
#pragma unroll
      for (u32 i = 0; i < M * TERMS; i++) mma_strip(sums[i / TERMS][n], upper[i / TERMS][i % TERMS], lower[i / TERMS][i % TERMS], v);
      if constexpr (F::INPUT_TERMS > 1) {
        const uint4 smaller = *(const uint4*)(strip + STRIP);
#pragma unroll
        for (u32 m = 0; m < M; m++) mma_strip(sums[m][n], upper[m][0], lower[m][0], smaller);
      }
    }
  }

  // With codes, a lane has four columns from each half of a strip, of rows `2 * group` and the next.
  DEVICE uint2 codes(u32 m, u32 half) const {
    return four_codes_of_two_rows<F>(block + m * stride + F::CODES_AT + half / 2 * F::STRIP_BYTES, half % 2 * 4 + quad(), group());
  }
  DEVICE uint2 inputs(u32 n, u32 half) const {
    // The last block of a grid that rounds up reaches past the input's padding.
    const bool inside = F::COLUMNS % F::BLOCK_COLUMNS == 0 || column + half * 16 < F::COLUMNS;
    return inside ? *(const uint2*)(x[n] + x_column + half * 16 + quad() * 4) : uint2{0, 0};
  }

  DEVICE void add_rounded(float (&sums)[M][N][4]) const {
#pragma unroll
    for (u32 strip = 0; strip < F::BLOCK_COLUMNS / STRIP; strip++) {
      uint2 upper[2][M], lower[2][M];
#pragma unroll
      for (u32 i = 0; i < 2 * M; i++) {
        const u32 half = 2 * strip + i / M, m = i % M;
        const Scaling<F> scaling(block + m * stride, half * 16 / F::GROUP, group());
        upper[i / M][m] = scaling.four_weights(codes(m, half).x, 0);
        lower[i / M][m] = scaling.four_weights(codes(m, half).y, 1);
      }
#pragma unroll
      for (u32 n = 0; n < N; n++) {
        if (n % 2 == 0 && n * 8 >= vectors) break;
        const uint2 v[] = {inputs(n, 2 * strip), inputs(n, 2 * strip + 1)};
#pragma unroll
        for (u32 i = 0; i < 2 * M; i++) {
          const u32 half = i / M, m = i % M;
          mma(sums[m][n], upper[half][m].x, lower[half][m].x, upper[half][m].y, lower[half][m].y, v[half].x, v[half].y);
        }
      }
    }
  }

  // A bias needs the total of a group's inputs. With that at hand, a code can keep the 128 that making it a bf16 adds:
  // its products then start from -128 times the total.
  DEVICE void add_codes(float (&sums)[M][N][4]) const {
    constexpr bool LIFTED = F::BIAS && F::KIND == INTEGER && !F::WIDE && F::ZERO == 0;
    constexpr u32 HALVES = F::GROUP / 16;
    auto values = [](u32 four, u32 pair) { return LIFTED ? two_lifted(four, pair) : two_values<F>(four, pair); };
    // The compiler loads the inputs of all unrolled groups at once, and the registers have room for so many.
    // A book's indices and entries take as many again.
    constexpr u32 UNROLLED = greater(8 * STRIP / (N * F::GROUP) / (F::KIND == BOOK ? 2 : 1), 1u);
#pragma unroll UNROLLED
    for (u32 nth = 0; nth < F::BLOCK_COLUMNS / F::GROUP; nth++) {
      uint2 v[HALVES][N];
      float offsets[N][4] = {};
#pragma unroll
      for (u32 i = 0; i < HALVES * N; i++) {
        const uint2 own = v[i / N][i % N] = inputs(i % N, nth * HALVES + i / N);
        if constexpr (F::BIAS) mma(offsets[i % N], minus_128s.x, minus_128s.y, minus_128s.z, minus_128s.w, own.x, own.y);
      }
#pragma unroll
      for (u32 m = 0; m < M; m++) {
        float dots[N][4];
#pragma unroll
        for (u32 i = 0; i < N * 4; i++) dots[i / 4][i % 4] = LIFTED ? offsets[i / 4][i % 4] : 0;
#pragma unroll
        for (u32 half = 0; half < HALVES; half++) {
          const uint2 rows = codes(m, nth * HALVES + half);
          const u32 a[] = {values(rows.x, 0), values(rows.y, 0), values(rows.x, 1), values(rows.y, 1)};
#pragma unroll
          for (u32 n = 0; n < N; n++) mma(dots[n], a[0], a[1], a[2], a[3], v[half][n].x, v[half][n].y);
        }
        const Factors<F> factors(block + m * stride, nth, group(), -1.0f / 128);
#pragma unroll
        for (u32 i = 0; i < N * 4; i++) {
          float& sum = sums[m][i / 4][i % 4];
          sum = fmaf(factors.scale[i % 4 / 2], dots[i / 4][i % 4], sum);
          if constexpr (F::BIAS) sum = fmaf(factors.bias[i % 4 / 2], offsets[i / 4][i % 4], sum);
        }
      }
    }
  }

  // The sums still lack the scale of each row.
  DEVICE void add_to(float (&sums)[M][N][4]) const {
    if constexpr (F::KIND <= F32) add_floats(sums);
    else if constexpr (ROUNDED) add_rounded(sums);
    else add_codes(sums);
  }
};
