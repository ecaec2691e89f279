//! Chooses the groups of keys that each row attends to.

use std::cell::RefCell;
use std::cmp::Reverse;

use hipc_ir::op::rank;
use hipc_ir::tape::Kernel;

use super::floats::Pairs;
use super::panel::Panel;
use super::{Call, widen};
use crate::layout::TILE;

#[derive(Default)]
struct Scratch {
    widened: Vec<f32>,
    dots: Vec<f32>,
    /// Each group's score and number.
    groups: Vec<(Reverse<u32>, usize)>,
    inputs: Vec<*const u8>,
    outputs: Vec<*mut f32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(
    kernel: &Kernel,
    [queries, keys, output]: [usize; 3],
    group: usize,
    count: usize,
    call: &Call,
    rows: usize,
) {
    let form = kernel.form(queries);
    let cache = kernel.cache(keys);
    let len = kernel.form(output).width;
    let choose = |row: usize, Scratch { widened, dots, groups, inputs, outputs }: &mut Scratch| {
        let entry = call.table.row(row);
        let page = cache.page;
        let end = entry.keys_end as usize;
        let whole = entry.keys_end as usize / group;
        groups.clear();
        groups.extend((0..whole).map(|nth| (Reverse(0), nth)));
        if whole > count {
            dots.resize(form.vectors * page, 0.0);
            inputs.clear();
            let own = call.args[queries].wrapping_add(row * form.row_bytes());
            // SAFETY: the buffer has this row's queries.
            let (first, pitch) = unsafe { widen::for_pairs(call.isa, own, form.vectors, form.pitch(), widened) };
            inputs.extend((0..form.vectors).map(|head| first.wrapping_add(head * pitch)));
            let key = |nth: usize| nth * group + group - 1;
            for in_page in groups.chunk_by_mut(|a, b| key(a.1) / page == key(b.1) / page) {
                outputs.clear();
                outputs.extend(dots.chunks_mut(page).map(<[f32]>::as_mut_ptr));
                let weights = call.args[keys].wrapping_add(
                    call.table.page(&entry, key(in_page[0].1) / page, cache.pool, cache.pools) * cache.page_bytes(),
                );
                let tile_bytes = 2 * TILE * cache.padded_key_width();
                let tiles = 0..page / TILE;
                let panel = Panel { weights, tile_bytes, tiles, inputs, outputs, width: page, accumulate: false };
                // SAFETY: the page has its keys as tiles, and each head has a page of dots.
                unsafe { call.isa.run((Pairs(cache.key_width.div_ceil(2)), &panel)) };
                for (score, nth) in in_page {
                    *score =
                        Reverse(rank(dots.iter().skip(key(*nth) % page).step_by(page).map(|dot| dot.max(0.0)).sum()));
                }
            }
            groups.select_nth_unstable(count);
            groups.truncate(count);
            groups.sort_unstable_by_key(|chosen| chosen.1);
        }
        let positions =
            groups.iter().flat_map(|chosen| chosen.1 * group..(chosen.1 + 1) * group).chain(whole * group..end);
        let list = std::iter::once(groups.len() * group + end % group).chain(positions).chain(std::iter::repeat(0));
        // SAFETY: the output has this row, and only this task writes it.
        let output = unsafe { std::slice::from_raw_parts_mut(call.args[output].cast::<f32>().add(row * len), len) };
        output.iter_mut().zip(list).for_each(|(out, number)| *out = number as f32);
    };
    call.threads.run(rows, &|row| SCRATCH.with_borrow_mut(|scratch| choose(row, scratch)));
}
