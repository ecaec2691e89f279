//! Chooses the groups of keys that each row attends to.

use std::cell::RefCell;
use std::cmp::Reverse;

use hipc_ir::op::rank;
use hipc_ir::primitive::choose_keys::ChooseKeys;
use hipc_ir::tape::Kernel;

use super::floats::Pairs;
use super::panel::Panel;
use super::{Call, widen};
use crate::layout::TILE;

/// A whole group of positions. The best sorts first, and of equals the earliest.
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
    groups: Vec<Group>,
    inputs: Vec<*const u8>,
    outputs: Vec<*mut f32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, choose: &ChooseKeys, call: &Call, rows: usize) {
    let ChooseKeys { group, count, .. } = *choose;
    let len = kernel.ty(choose.output).width;
    let one_row = |row: usize, scratch: &mut Scratch| {
        let end = call.table.row(row).keys_end as usize;
        let whole = end / group;
        scratch.groups.clear();
        scratch.groups.extend((0..whole).map(|nth| Group { score: Reverse(0), nth }));
        if whole > count {
            // SAFETY: the caller's promises hold, and this is one of the table's rows.
            unsafe { score(kernel, choose, call, row, scratch) };
            scratch.groups.select_nth_unstable(count);
            scratch.groups.truncate(count);
            scratch.groups.sort_unstable_by_key(|chosen| chosen.nth);
        }
        let groups = &scratch.groups;
        let positions = groups.iter().flat_map(|chosen| chosen.nth * group..(chosen.nth + 1) * group);
        let chosen = groups.len() * group + end % group;
        let list = [chosen].into_iter().chain(positions).chain(whole * group..end).chain(std::iter::repeat(0));
        // SAFETY: the output has this row, and only this task writes it.
        let output = unsafe { call.floats_mut(choose.output, row * len, len) };
        output.iter_mut().zip(list).for_each(|(out, number)| *out = number as f32);
    };
    call.threads.run(rows, &|row| SCRATCH.with_borrow_mut(|scratch| one_row(row, scratch)));
}

/// Scores each of the scratch's groups for one row, a page of keys at a time.
///
/// # Safety
/// As for [`run`], and the groups' keys are ones that the row sees.
unsafe fn score(kernel: &Kernel, choose: &ChooseKeys, call: &Call, row: usize, scratch: &mut Scratch) {
    let Scratch { widened, dots, groups, inputs, outputs } = scratch;
    let queries = kernel.ty(choose.queries);
    let cache = kernel.ty(choose.cache);
    let entry = call.table.row(row);
    let page = cache.page;
    let own = call.address(choose.queries).wrapping_add(row * queries.row_bytes());
    // SAFETY: the buffer has this row's queries.
    let (first, pitch) = unsafe { widen::for_pairs(call.isa, own, queries.vectors, queries.pitch(), widened) };
    inputs.clear();
    inputs.extend((0..queries.vectors).map(|head| first.wrapping_add(head * pitch)));
    dots.resize(queries.vectors * page, 0.0);
    let key = |group: &Group| (group.nth + 1) * choose.group - 1;
    for in_page in groups.chunk_by_mut(|a, b| key(a) / page == key(b) / page) {
        outputs.clear();
        outputs.extend(dots.chunks_mut(page).map(<[f32]>::as_mut_ptr));
        let found = call.table.page(&entry, key(&in_page[0]) / page, cache.pool, cache.pools);
        let panel = Panel {
            weights: call.address(choose.cache).wrapping_add(found * cache.page_bytes()),
            tile_bytes: 2 * TILE * cache.padded_key_width(),
            tiles: 0..page / TILE,
            inputs,
            outputs,
            width: page,
            accumulate: false,
        };
        // SAFETY: the page has its keys as tiles, and each head has a page of dots.
        unsafe { call.isa.run((Pairs(cache.key_width.div_ceil(2)), &panel)) };
        for group in in_page {
            let by_head = dots.iter().skip(key(group) % page).step_by(page);
            group.score = Reverse(rank(by_head.map(|dot| dot.max(0.0)).sum()));
        }
    }
}
