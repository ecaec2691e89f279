// survey: the top of each group of a row's logits, from which every block of the sampler knows the whole row.
//
// Launch    One warp for each group; y is the row.

template <class S> DEVICE void survey(const Args& args) {
  using L = Logits<S>;
  if (block_y() >= row_count(args) || L::own_group() >= L::GROUPS) return;
  const L row(args);
  float logits[L::OWN];
  u32 tokens[L::OWN];
  row.load_own(logits, tokens);
  u64 top = 0;
#pragma unroll
  for (u32 nth = 0; nth < L::OWN; nth++) {
    const bool is_finite = fabsf(row.raw[lesser(L::own_place(nth), S::SCORED - 1)]) < infinity();
    top = greater(top, is_finite ? ranked(logits[nth], tokens[nth]) : u64(L::BROKEN));
  }
  top = warp_fold(top, Most());
  if (thread_id() % 32 == 0) row.tops[L::own_group()] = top;
}
