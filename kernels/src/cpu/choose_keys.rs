//! Chooses the groups of keys that each row attends to.

use std::cell::RefCell;
use std::cmp::Reverse;

use hipc_ir::op::rank;
use hipc_ir::primitive::choose_keys::{ChooseKeys, Rules};
use hipc_ir::tape::Kernel;

use super::floats::Pairs;
use super::panel::Panel;
use super::{Call, widen};
use crate::layout::TILE;

/// A candidate. The best sorts first, and of equals the earliest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    score: Reverse<u32>,
    nth: usize,
}

/// What a thread keeps from one row to the next, so that it allocates nothing.
#[derive(Default)]
struct Scratch {
    widened: Vec<f32>,
    /// For each head, its products with one page of keys.
    dots: Vec<f32>,
    /// That page's scores.
    scores: Vec<f32>,
    groups: Vec<Group>,
    inputs: Vec<*const u8>,
    outputs: Vec<*mut f32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, choose: &ChooseKeys, call: &Call, rows: usize) {
    let choices = choose.rules.choices;
    call.threads.run(rows * choices, &|task| {
        let row = task / choices;
        let keys = call.table.row(row).keys(kernel.ty(choose.cache).every, None, 0).end;
        let task = Task { kernel, choose, call, row, choice: task % choices, keys };
        // SAFETY: the caller's promises hold, and no other task has this choice of this row.
        SCRATCH.with_borrow_mut(|scratch| unsafe { task.run(scratch) })
    });
}

/// One choice of one row. Its unsafe methods need the promises of [`run`].
#[derive(Clone, Copy)]
struct Task<'a> {
    kernel: &'a Kernel,
    choose: &'a ChooseKeys,
    call: &'a Call<'a>,
    row: usize,
    choice: usize,
    /// How many the row sees.
    keys: usize,
}

impl Task<'_> {
    unsafe fn run(self, scratch: &mut Scratch) {
        let rules @ Rules { group, count, .. } = self.choose.rules;
        let candidates = rules.candidates(self.keys);
        scratch.groups.clear();
        scratch.groups.extend((0..candidates).map(|nth| Group { score: Reverse(0), nth }));
        if candidates > count {
            // SAFETY: the caller's promises hold.
            unsafe {
                self.score(scratch);
                self.overrule(&mut scratch.groups);
            }
            scratch.groups.select_nth_unstable(count);
            scratch.groups.truncate(count);
            scratch.groups.sort_unstable_by_key(|chosen| chosen.nth);
        }
        let chosen =
            scratch.groups.iter().flat_map(|chosen| chosen.nth * group..self.keys.min((chosen.nth + 1) * group));
        let entries = chosen.chain(candidates * group..self.keys);
        let list = [entries.clone().count()].into_iter().chain(entries).chain(std::iter::repeat(0));
        let len = rules.list_len();
        // SAFETY: the output has this list, and only this task writes it.
        let output =
            unsafe { self.call.floats_mut(self.choose.output, (self.row * rules.choices + self.choice) * len, len) };
        output.iter_mut().zip(list).for_each(|(out, number)| *out = number as f32);
    }

    /// Scores each candidate, a page of keys at a time.
    unsafe fn score(self, scratch: &mut Scratch) {
        let Task { kernel, choose, call, row, choice, keys } = self;
        let Rules { group, by_best, choices, .. } = choose.rules;
        let queries = kernel.ty(choose.queries);
        let heads = queries.vectors / choices;
        let own = call.address(choose.queries).wrapping_add((row * choices + choice) * heads * queries.pitch());
        // SAFETY: the buffer has this choice's queries.
        let (first, pitch) = unsafe { widen::for_pairs(call.isa, own, heads, queries.pitch(), &mut scratch.widened) };
        scratch.inputs.clear();
        scratch.inputs.extend((0..heads).map(|head| first.wrapping_add(head * pitch)));

        let page = kernel.ty(choose.cache).page;
        let mut open_page = None;
        for nth in 0..scratch.groups.len() {
            let end = (nth + 1) * group;
            let counted = if by_best { nth * group } else { end - 1 }..end.min(keys);
            let mut best = if counted.is_empty() { rank(0.0) } else { 0 };
            for entry in counted {
                if open_page.replace(entry / page) != Some(entry / page) {
                    // SAFETY: the row sees a key of this page.
                    unsafe { self.score_page(entry / page, scratch) };
                }
                best = best.max(rank(scratch.scores[entry % page]));
            }
            scratch.groups[nth].score = Reverse(best);
        }
    }

    /// Scores every slot of the sequence's nth page, with the queries that the scratch has.
    unsafe fn score_page(self, nth: usize, scratch: &mut Scratch) {
        let Task { kernel, choose, call, row, choice, .. } = self;
        let Scratch { dots, scores, inputs, outputs, .. } = scratch;
        let cache = kernel.ty(choose.cache);
        let heads = inputs.len();
        dots.resize(heads * cache.page, 0.0);
        outputs.clear();
        outputs.extend(dots.chunks_mut(cache.page).map(<[f32]>::as_mut_ptr));
        let found = call.table.page(&call.table.row(row), nth, cache.pool, cache.pools);
        let offset = found * cache.page_bytes() + choice % cache.heads * cache.head_bytes();
        let panel = Panel {
            weights: call.address(choose.cache).wrapping_add(offset),
            next: None,
            tile_bytes: 2 * TILE * cache.padded_key_width(),
            tiles: 0..cache.page / TILE,
            inputs,
            outputs,
            width: cache.page,
            accumulate: false,
        };
        // SAFETY: the page has its keys as tiles, and each head has a page of dots.
        unsafe { call.isa.run((Pairs(cache.key_width.div_ceil(2)), &panel)) };

        let first_head = (row * choose.rules.choices + choice) * heads;
        // SAFETY: the buffer has a weight for each head of each row.
        let weights = choose.weights.map(|weights| unsafe { call.floats(weights, first_head, heads) });
        let least = if choose.rules.rectifies { 0.0 } else { f32::NEG_INFINITY };
        scores.clear();
        scores.resize(cache.page, 0.0);
        for (head, dots) in dots.chunks(cache.page).enumerate() {
            let weight = weights.map_or(1.0, |weights| weights[head]);
            scores.iter_mut().zip(dots).for_each(|(score, dot)| *score += weight * dot.max(least));
        }
    }

    /// Puts the candidates that an earlier choice left out last, and the forced ones first.
    unsafe fn overrule(self, groups: &mut [Group]) {
        let Rules { group, first, last, .. } = self.choose.rules;
        if let Some(among) = self.choose.among {
            let len = self.kernel.ty(among).width;
            // SAFETY: the buffer has a list for each row: a count, and then entries.
            let list = unsafe { self.call.floats(among, self.row * len, len) };
            let list = &list[1..=(list[0] as usize).min(len - 1)];
            for candidate in groups.iter_mut() {
                if list.binary_search_by(|entry| entry.total_cmp(&((candidate.nth * group) as f32))).is_err() {
                    candidate.score = Reverse(0);
                }
            }
        }
        let newest = groups.len() - last;
        for nth in (0..first).chain(newest..groups.len()) {
            groups[nth].score = Reverse(u32::MAX);
        }
    }
}
