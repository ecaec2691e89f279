//! Specializes `attend.cuh`, with its plan and its stages.

use std::f32::consts::LOG2_E;

use hipc_ir::primitive::attend::{Attend, Output, Split};
use hipc_ir::tape::{CacheShape, Kernel, Kv, STRIP};

use super::backend::{ATTENTION_KEYS, FEW_ROWS, LEAST_BLOCKS};
use super::code::{KernelCode, address, entry};
use super::constants::{float, terms};
use super::merge::{PARTIALS, partials_spec};
use super::score;
use super::shared::{Element, Shared};
use super::tuning::{Card, Tuning};

const WARPS: usize = 4;
/// The queries of one tensor-core operand, which one team of warps serves.
const TEAM_SLOTS: usize = 16;
/// The widest part of a head whose sums one warp can keep in registers.
const WARP_COLUMNS: usize = 256;
/// Past few rows, keys are split until the launch has about this many items. The order of sums follows from it.
const ITEMS: usize = 512;
/// A stage of the ring has a chunk's keys, by as many columns.
const STAGE_ELEMENTS: usize = ATTENTION_KEYS * ATTENTION_KEYS;
/// With fewer stages, only one is on its way while another is read.
const LEAST_DEPTH: usize = 3;

/// How the queries that share a KV head are cut up among blocks.
struct Tiling {
    /// The warps that serve the same queries.
    team: usize,
    /// The queries that a block has room for.
    slots: usize,
    /// A block takes so many heads of each of its rows.
    slice: usize,
    slices: usize,
    rows: usize,
}

impl Tiling {
    /// `group` is the heads of queries for each KV head.
    fn new(kernel: &Kernel, attend: &Attend, cache: CacheShape, group: usize, card: Card) -> Self {
        let has_list = attend.only.is_some();
        // A small batch is mostly of sequences that decode, and so have few queries each.
        let has_few_queries = has_list || kernel.rows <= 2 * FEW_ROWS;
        // With two terms, a column takes twice the shared memory, and leaves fewer registers for sums.
        let terms = terms(cache.kv.is_wide());
        let widest = terms * cache.padded_key_width().max(cache.padded_read_width());
        // A block of four teams needs more shared memory than one of two. Alone on its multiprocessor, it would leave the
        // tensor cores idle at each softmax and each barrier.
        let query_bytes = 2 * terms * TEAM_SLOTS * WARPS * cache.padded_key_width();
        let least_bytes = query_bytes + LEAST_DEPTH * STAGE_ELEMENTS * cache.kv.float().bytes();
        let least_team = if least_bytes < card.shared_bytes_for(2) { 1 } else { 2 };
        let wide_team = widest.div_ceil(WARP_COLUMNS).next_power_of_two().clamp(least_team, WARPS);
        let team = if has_few_queries { WARPS } else { wide_team };
        let slots = TEAM_SLOTS * WARPS / team;
        let slice = group.min(slots);
        let rows = if has_list { 1 } else { (slots / slice).min(kernel.rows) };
        Self { team, slots, slice, slices: group.div_ceil(slice), rows }
    }

    /// All of a block's shared memory but its ring.
    fn shared(&self, cache: CacheShape) -> Shared {
        let passed_round = if self.team > 1 { self.slots * ATTENTION_KEYS } else { 1 };
        let queries = self.slots * terms(cache.kv.is_wide()) * cache.padded_key_width();
        Shared::default()
            .field(Element::U16, "queries", &[queries])
            .field(Element::F32, "scores", &[passed_round])
            .field(Element::U32, "parked", &[9])
            .field(Element::U32, "heads", &[self.slots])
            .field(Element::U32, "seen", &[self.slots, 2])
    }
}

/// The stages in shared memory through which keys and values stream.
struct Ring {
    /// Whether it has an 8-bit cache's codes. One more stage, of bf16, then follows it.
    holds_codes: bool,
    stage_bytes: usize,
    depth: usize,
    bytes: usize,
}

impl Ring {
    fn new(attend: &Attend, cache: CacheShape, other_bytes: usize, tuning: &Tuning) -> Self {
        let elements = STAGE_ELEMENTS;
        let holds_codes = cache.kv == Kv::Q8 && attend.only.is_none();
        let stage_bytes =
            if holds_codes { elements + 2 * elements / STRIP } else { cache.kv.float().bytes() * elements };
        let wanted = match attend.only {
            // A list is gathered with plain loads, which a longer ring would not hide.
            Some(_) => 2,
            None => tuning.attention_depth * 2 * elements / stage_bytes,
        };
        let widened_bytes = if holds_codes { 2 * elements } else { 0 };
        let depth = tuning.card.stages(other_bytes + widened_bytes, stage_bytes, LEAST_DEPTH).min(wanted).max(2);
        Self { holds_codes, stage_bytes, depth, bytes: depth * stage_bytes + widened_bytes }
    }
}

pub(super) fn code(kernel: &Kernel, attend: &Attend, tuning: &Tuning) -> KernelCode {
    let Output::Split(Split { partials, layout, keeps_bits }) = attend.output else {
        unreachable!("a GPU's attention is always split")
    };
    let cache = kernel.ty(attend.cache);
    let queries = kernel.ty(attend.queries);
    let group = queries.vectors / cache.heads;
    let tiling = Tiling::new(kernel, attend, cache, group, tuning.card);
    let mut shared = tiling.shared(cache);
    if attend.score.is_some() {
        shared = shared.field(Element::U32, "rows", &[tiling.slots]);
    }
    let ring = Ring::new(attend, cache, shared.bytes(), tuning);
    let Tiling { team, slice, slices, rows, .. } = tiling;

    let head_blocks = cache.heads * slices;
    let items = ITEMS.div_ceil(head_blocks);
    // A block takes further items in turn, so the grid need only have enough for the card, and for a prompt's tiles.
    let for_the_card = (tuning.attention_blocks * tuning.card.multiprocessors).div_ceil(head_blocks);
    let wanted_blocks = kernel.rows.div_ceil(rows) + for_the_card;
    let blocks = wanted_blocks.min(kernel.rows * layout.most).min(LEAST_BLOCKS.grid[1]);

    // With no list this is never used, so any address will do.
    let chosen = address(attend.only.unwrap_or(attend.queries));
    let mut spec = partials_spec(partials, layout).numbers(&[("FORMULA", attend.score.is_some().into())]);
    if let Some(score) = &attend.score {
        spec = spec
            .line(score::function(kernel, score))
            .line("DEVICE static u32* slot_rows() { return block_shared().rows; }");
    }
    // Without a formula, one product takes a score straight to a power of two.
    let scale = attend.scale.get() * if attend.score.is_some() { 1.0 } else { LOG2_E };
    let spec = spec
        .line(format!("using Cache = Cache{};", attend.cache.param))
        .numbers(&[("ROWS", kernel.rows), ("GROUP", group), ("PITCH", queries.pitch()), ("CHUNK", ATTENTION_KEYS)])
        .numbers(&[("TEAM", team), ("SLICE", slice), ("SLICES", slices), ("TILE_ROWS", rows)])
        .numbers(&[("KEEPS_BITS", keeps_bits.into()), ("SPLITS", layout.most), ("ITEMS", items)])
        .numbers(&[("SPARE", layout.room - layout.rows), ("GRID", blocks)])
        .numbers(&[("CODES", ring.holds_codes.into()), ("DEPTH", ring.depth), ("STAGE_BYTES", ring.stage_bytes)])
        .numbers(&[("WINDOW", attend.window.unwrap_or(u32::MAX as usize)), ("AHEAD", attend.most_ahead())])
        .numbers(&[("LIST", attend.only.map_or(0, |only| kernel.ty(only).width / attend.lists))])
        .numbers(&[("LISTS", attend.lists.max(1))])
        .getter("float scale", float(scale))
        .getter("const float* chosen", format!("(const float*){chosen}"))
        .getter("u8* queries", address(attend.queries))
        .getter("u8* cache", address(attend.cache))
        .end();
    let headers =
        [PARTIALS, include_str!("attend_plan.cuh"), include_str!("attend_stage.cuh"), include_str!("attend.cuh")];
    KernelCode {
        text: [&headers.concat(), &spec, &entry("attend<Spec>(args);")].map(String::as_str).concat(),
        shared: shared.field(Element::U8, "ring", &[ring.bytes]),
        grid: [head_blocks, blocks, 1],
        threads: 32 * WARPS,
    }
}
