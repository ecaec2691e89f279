// Cuts attention into items, from the row table alone. An item is one tile of a run's rows, and one split of their keys.
//
// Keys go in chunks, aligned to absolute position, and a tile's splits take its chunks in turn. Where bits are kept, a
// run has a split for each chunk, up to S::SPLITS, so a row's splits do not depend on what runs beside it. Otherwise
// there are only as many as fill the card: each has about one quota of chunks, whichever run it is of.
// Every warp works all of this out for itself.

// Keys from `begin` to before `end`. With a list of chosen keys, they are places in that list.
struct alignas(8) Keys {
  u32 begin, end;
};

// The keys that were chosen for a KV head of a row: how many, and then their entries in the cache.
template <class S> DEVICE const float* list_of(const Args& args, u32 row, u32 head) {
  return S::chosen(args) + (u64(row) * S::LISTS + head % S::LISTS) * S::LIST;
}

template <class S> struct AttentionPlan {
  // The rows of one sequence that this launch serves. They follow each other from `first`, but for the last.
  struct Run {
    u32 first, last, length, chunks;
    DEVICE u32 row(u32 index) const { return index + 1 == length ? last : first + index; }
    DEVICE u32 tiles() const { return divide_up(length, S::TILE_ROWS); }
  };
  struct Item {
    Run run;
    u32 splits, first_partial;
    // Its place among the run's items.
    u32 nth;
  };

  const Args& args;
  // What `find_quota` has given.
  const u32 quota = 1;
  const u32 lane = thread_id() % 32, rows = row_count(args), runs = S::ROWS == 1 ? 1 : header(args).runs;

  DEVICE static u32 first_chunk(Keys keys) { return keys.begin / S::CHUNK; }
  DEVICE static u32 chunks(Keys keys) { return divide_up(keys.end, S::CHUNK) - first_chunk(keys); }

  DEVICE Keys keys_of(u32 row) const {
    const Row& entry = row_at(args, row);
    if (S::LIST) {
      // The heads of a row share their splits, so all go as far as its longest list.
      u32 longest = 0;
      for (u32 head = 0; head < S::LISTS; head++) longest = greater(longest, to_index(list_of<S>(args, row, head)[0], S::LIST));
      return {0, longest};
    }
    if (S::Cache::EVERY > 1) return {entry.keys_start / S::Cache::EVERY, entry.keys_end / S::Cache::EVERY};
    const u32 window_begin = entry.keys_end - lesser(entry.keys_end, u32(S::WINDOW));
    const u32 ahead = S::AHEAD ? lesser(entry.ahead, u32(S::AHEAD)) : 0;
    return {greater(window_begin, entry.keys_start), entry.keys_end + ahead};
  }
  // All that the rows of a run see, from one of them to a later one.
  DEVICE Keys keys_of(u32 first_row, u32 last_row) const { return {keys_of(first_row).begin, keys_of(last_row).end}; }

  // A launch for logits has all of a run's rows, its last, or none.
  DEVICE Run run_at(u32 nth) const {
    Run run{0, 0, 0, 0};
    if (S::ROWS == 1) {
      run.length = rows;
    } else if (nth < runs) {
      const Row& first = row_at(args, row_at(args, nth).nth_run);
      if (first.run_first < rows) run = {first.run_first, first.run_last, first.run_length, 0};
      else if (first.run_last < rows) run = {first.run_last, first.run_last, 1, 0};
    }
    if (run.length == 0) return run;
    // Each row has a list of its own, and the last one's may not be the longest.
    const Keys longest_list{0, lesser(row_at(args, run.last).keys_end / S::Cache::EVERY, u32(S::LIST))};
    run.chunks = chunks(S::LIST ? longest_list : keys_of(run.first, run.last));
    return run;
  }

  // The second bound keeps the partials within their room.
  DEVICE u32 find_quota() const {
    if (S::KEEPS_BITS) return 1;
    u32 tile_chunks = 0, row_chunks = 0;
    for (u32 nth = lane; nth < runs; nth += 32) {
      const Run run = run_at(nth);
      tile_chunks += run.tiles() * run.chunks;
      row_chunks += run.length * run.chunks;
    }
    const u32 for_the_card = divide_up(warp_fold(tile_chunks, Sum()), S::ITEMS);
    const u32 for_the_room = divide_up(warp_fold(row_chunks, Sum()), greater(u32(S::SPARE), 1u));
    return greater(greater(for_the_card, for_the_room), 1u);
  }

  DEVICE u32 splits_of(const Run& run) const { return lesser(greater(run.chunks / (S::KEEPS_BITS ? 1 : quota), 1u), u32(S::SPLITS)); }

  // Past the last item, it gives a run with no rows.
  DEVICE Item item_at(u32 nth) const {
    if constexpr (S::ROWS == 1) {
      const Run run = run_at(0);
      return nth < splits_of(run) ? Item{run, splits_of(run), 0, nth} : Item{};
    }
    for (u32 base = 0, partials_before = 0; base < runs; base += 32) {
      const Run own = run_at(base + lane);
      const u32 own_items = own.tiles() * splits_of(own);
      const Scan<u32> items = warp_scan(own_items), partials = warp_scan(own.length * splits_of(own));
      if (nth < items.total) {
        const bool has_it = nth - items.before < own_items;
        const Run run = run_at(base + from_lane(has_it, lane));
        return {run, splits_of(run), partials_before + from_lane(has_it, partials.before), from_lane(has_it, nth - items.before)};
      }
      nth -= items.total;
      partials_before += partials.total;
    }
    return {};
  }
};
