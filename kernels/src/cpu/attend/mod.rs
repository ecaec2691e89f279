//! Attention, one page of keys at a time, with a running softmax.
//!
//! Keys are cut into *segments* of whole pages. Each has a softmax of its own, and a query's are merged in order. One task
//! takes all the segments of its queries, unless that would leave threads idle, as a long decode would. Then several tasks
//! each take some, and a second phase merges them.
//!
//! Pages and segments are aligned to absolute positions, and a key that a query does not see adds an exact zero, if
//! its value is finite. So a query's bits depend neither on the others in its tile nor on the threads.

mod page;
mod softmax;
mod task;

use std::cell::RefCell;
use std::ops::Range;

use hipc_ir::primitive::attend::Attend;
use hipc_ir::tape::{CacheShape, Kernel};

use self::softmax::Softmax;
use self::task::{Job, Kept, Scratch, Task};
use super::Call;
use super::aligned::Lanes;
use crate::layout::TILE;

/// Queries that share one read of the keys.
const TILE_QUERIES: usize = 96;
/// Keys in a segment, unless a page has more.
const SEGMENT_KEYS: usize = 512;
/// The tasks that each thread needs for all to end at about the same time.
const TASKS_FOR_A_THREAD: usize = 5;
/// The most that is kept between the two phases. A launch that would need more takes one phase.
const MOST_KEPT_BYTES: usize = 16 << 20;

/// What the calling thread keeps for the next launch, so that it allocates nothing.
#[derive(Default)]
struct Room {
    /// Tiles of queries, each as consecutive rows of one sequence.
    tiles: Vec<Range<usize>>,
    /// Each segment's results, between the two phases.
    kept: Vec<Lanes>,
}

thread_local! {
    static ROOM: RefCell<Room> = RefCell::default();
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// What all the tasks of a launch have in common.
#[derive(Clone, Copy)]
struct Launch<'a> {
    kernel: &'a Kernel,
    attend: &'a Attend,
    call: &'a Call<'a>,
    cache: CacheShape,
    /// Query heads.
    heads: usize,
    /// Whether the products take their vectors as bf16. Otherwise they take f32.
    takes_pairs: bool,
    /// The [`Lanes`] of one softmax, with its sums.
    softmax_len: usize,
}

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, attend: &Attend, call: &Call, rows: usize) {
    let cache = kernel.ty(attend.cache);
    let heads = kernel.ty(attend.queries).vectors;
    let takes_pairs = call.isa.takes_pairs() && !cache.kv.is_wide();
    let softmax_len = Softmax::SUMS_AT + cache.padded_read_width() / TILE;
    let launch = Launch { kernel, attend, call, cache, heads, takes_pairs, softmax_len };
    ROOM.with_borrow_mut(|Room { tiles, kept }| {
        launch.cut_into_tiles(rows, tiles);
        // SAFETY: the caller's promises hold, and these are rows of the table.
        let segments = (0..rows).map(|row| unsafe { launch.most_segments(row) }).max().unwrap_or(0);
        let threads = call.threads.count();
        let kept_len = rows * launch.heads * segments * softmax_len;
        let wanted_splits = (TASKS_FOR_A_THREAD * threads).div_ceil((tiles.len() * cache.heads).max(1));
        let splits = wanted_splits.min(segments);
        // SAFETY: the caller's promises hold. There is room to keep every segment of every query, and the first phase
        // has ended when the second starts.
        unsafe {
            if threads == 1 || splits <= 1 || kept_len * size_of::<Lanes>() > MOST_KEPT_BYTES {
                return launch.phase(tiles, 1, |_| Job::Whole);
            }
            Lanes::reserve(kept, kept_len);
            let kept = Kept { first: kept.as_mut_ptr(), segments };
            launch.phase(tiles, splits, |split| Job::Split { split, splits, kept });
            launch.phase(tiles, 1, |_| Job::Merge { kept });
        }
    });
}

impl<'a> Launch<'a> {
    /// Query heads for each KV head.
    #[inline(always)]
    fn group(&self) -> usize {
        self.heads / self.cache.heads
    }

    #[inline(always)]
    fn segment_keys(&self) -> usize {
        SEGMENT_KEYS.max(self.cache.page)
    }

    /// The segments that have any of these keys.
    #[inline(always)]
    fn segments(&self, keys: &Range<usize>) -> Range<usize> {
        if keys.is_empty() { 0..0 } else { keys.start / self.segment_keys()..keys.end.div_ceil(self.segment_keys()) }
    }

    /// The entries that a row sees, unless it has chosen some.
    #[inline(always)]
    fn visible(&self, row: usize) -> Range<usize> {
        self.call.table.row(row).keys(self.cache.every, self.attend.window, self.attend.most_ahead())
    }

    /// The most segments that any query of a row has.
    ///
    /// # Safety
    /// As for [`Self::chosen`].
    unsafe fn most_segments(&self, row: usize) -> usize {
        let visible = self.visible(row);
        // SAFETY: the caller's promises hold.
        let keys = |head| unsafe { self.chosen(row, head) }.map_or(visible.clone(), |chosen| 0..chosen.len());
        // Heads differ only in their lists of chosen keys.
        (0..self.attend.lists.max(1)).map(|head| self.segments(&keys(head)).len()).max().unwrap_or(0)
    }

    fn cut_into_tiles(&self, rows: usize, tiles: &mut Vec<Range<usize>>) {
        let most_rows = (TILE_QUERIES / self.group()).max(1);
        let sequence = |row: usize| self.call.table.row(row).pages;
        tiles.clear();
        for row in 0..rows {
            match tiles.last_mut() {
                Some(tile) if tile.len() < most_rows && sequence(tile.start) == sequence(row) => tile.end += 1,
                _ => tiles.push(row..row + 1),
            }
        }
    }

    /// Runs each of so many `splits` of the work, for every tile and KV head.
    ///
    /// # Safety
    /// As for [`run`], and the jobs' own conditions hold.
    unsafe fn phase(&self, tiles: &[Range<usize>], splits: usize, job: impl Fn(usize) -> Job + Sync) {
        let Launch { call, cache, .. } = *self;
        let group = self.group();
        let tasks = tiles.len() * cache.heads * splits;
        // With fewer tasks than threads, a group's queries are shared out too.
        let slices = call.threads.count().div_ceil(tasks.max(1)).min(group);
        call.threads.run(tasks * slices, &|task| {
            let slice = task % slices;
            let head = task / slices % cache.heads;
            let split = task / slices / cache.heads % splits;
            // Later rows see more keys, so they go first.
            let tile = &tiles[tiles.len() - 1 - task / slices / cache.heads / splits];
            let queries = head * group + slice * group / slices..head * group + (slice + 1) * group / slices;
            // SAFETY: the caller's promises hold, and these are rows of the table.
            let chosen_of = |row: usize| unsafe { self.chosen(row, head) };
            let mut first = tile.start;
            while first < tile.end {
                let chosen = chosen_of(first);
                let next_with_chosen = || (first..tile.end).find(|&row| chosen_of(row).is_some());
                let end = if chosen.is_some() { first + 1 } else { next_with_chosen().unwrap_or(tile.end) };
                SCRATCH.with_borrow_mut(|scratch| {
                    let rows = first..end;
                    let queries = queries.clone();
                    // SAFETY: the caller's promises hold, and no other task has this split of these rows and heads.
                    unsafe {
                        call.isa.run(Task { launch: *self, job: job(split), head, rows, chosen, queries, scratch })
                    }
                });
                first = end;
            }
        });
    }

    /// The entries that one KV head of a row sees, unless those are all that the row could see.
    ///
    /// # Safety
    /// As for [`run`], and the table has the row.
    unsafe fn chosen(&self, row: usize, head: usize) -> Option<&'a [f32]> {
        let Launch { kernel, attend, call, cache, .. } = *self;
        let only = attend.only?;
        let len = kernel.ty(only).width / attend.lists;
        // SAFETY: the buffer has these lists for each row. Each is a count, and then entries.
        let list = unsafe { call.floats(only, (row * attend.lists + head % attend.lists) * len, len) };
        let list = &list[1..=(list[0] as usize).min(len - 1)];
        let visible = call.table.row(row).keys(cache.every, None, 0);
        let list = &list[list.partition_point(|&entry| entry < visible.start as f32)..];
        (list.len() < visible.len()).then_some(list)
    }
}
