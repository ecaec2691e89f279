// The partial results of split attention, as `Partials` in ir/src/primitive/merge.rs lays them out.

constexpr float LOG2_E = 1.44269504f;

template <class S> DEVICE float* partial_at(const Args& args, u32 partial, u32 head) {
  return (float*)S::partials(args) + S::FIRST_AT + (u64(partial) * S::QUERY_HEADS + head) * S::HEAD_WORDS;
}
