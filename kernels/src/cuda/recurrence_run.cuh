// What both kernels of the recurrence know of one head of one run: where its rows, its matrix and its log are.
//
// Buffers   Inputs and output are f32 [rows, heads, width]. Each sequence's head has a matrix [key, value] and then a
//           ring of the rows that it has not taken in: key, value, log decay and beta. S::SHARING heads have
//           the same query and key. Beta is read only if the recurrence corrects, and is otherwise logged as 1.
// Launch    y is a head. z is a run, and takes further runs in turn.

template <class S> struct RecurrenceRun {
  static constexpr u32 K = S::KEY_WIDTH, V = S::VALUE_WIDTH, ENTRY = S::ENTRY, DECAY_AT = K + V, BETA_AT = DECAY_AT + S::DECAYS;

  // One position's inputs. Those from before the forward are in the log, which has no query.
  struct Inputs {
    const float *query, *key, *value, *beta, *log_decay;
  };

  const Args& args;
  const Row& first;
  // It works through the positions from `begin` to before `end`, and keeps the matrix as it is before `kept`.
  const u32 begin = first.taken_before, kept = first.taken_after, fresh = first.position, end = fresh + first.run_length;
  const u32 first_row = first.run_first, last_row = first.run_last;
  float* const matrix = S::states(args) + (u64(first.sequence) * S::HEADS + block_y()) * (K * V + S::RING * ENTRY);

  DEVICE RecurrenceRun(const Args& args, u32 nth) : args(args), first(row_at(args, row_at(args, nth).nth_run)) {}

  // `row * heads + head`, for a position of this forward.
  DEVICE u64 at(u32 position) const { return u64(position + 1 == end ? last_row : first_row + position - fresh) * S::HEADS + block_y(); }
  DEVICE float* log_entry(u32 position) const { return matrix + K * V + position % S::RING * ENTRY; }
  DEVICE bool must_log(u32 position) const { return position >= fresh && position >= kept; }
  DEVICE float* output(u32 position) const { return S::output(args) + at(position) * V; }

  DEVICE Inputs inputs(u32 position) const {
    const float* const entry = log_entry(position);
    if (position < fresh) return {entry, entry, entry + K, entry + BETA_AT, entry + DECAY_AT};
    const u64 own = at(position), key_at = own / S::SHARING * K;
    return {S::queries(args) + key_at, S::keys(args) + key_at, S::values(args) + own * V, S::betas(args) + own, S::log_decays(args) + own * S::DECAYS};
  }
};
