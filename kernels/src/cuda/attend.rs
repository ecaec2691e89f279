//! Specializes `attend.cuh`.

use hipc_ir::primitive::attend::Attend;
use hipc_ir::tape::{CacheShape, Encoding, Kernel};

use super::backend::ATTENTION_KEYS;
use super::code::{KernelCode, THREADS, address};
use super::constants::{Constants, float};
use super::shared::{Element, Shared};

/// How the queries that share a KV head are cut up among blocks.
struct Tiling {
    /// The queries that a block has room for.
    slots: usize,
    /// A block takes so many heads of each of its rows.
    slice: usize,
    slices: usize,
    rows: usize,
}

impl Tiling {
    /// `group` is the heads of queries for each KV head.
    fn new(attend: &Attend, cache: CacheShape, group: usize) -> Self {
        let serves_one_row = attend.split.is_some() || attend.only.is_some();
        let widest = cache.padded_key_width().max(cache.padded_value_width());
        // As many queries as keep their sums in 64 registers.
        let slots = if serves_one_row { 16 } else { (16 * 1024 / widest / 16 * 16).clamp(16, 64) };
        let slice = group.min(slots);
        Self { slots, slice, slices: group.div_ceil(slice), rows: if serves_one_row { 1 } else { slots / slice } }
    }
}

fn shared(slots: usize, cache: CacheShape) -> Shared {
    // These pitches spread the rows that a warp reads together over the banks.
    Shared::default()
        .field(Element::U16, "queries", &[slots, cache.padded_key_width() | 32])
        .field(Element::U16, "weights", &[slots, ATTENTION_KEYS + 32])
        .field(Element::F32, "scores", &[slots, ATTENTION_KEYS + 8])
        .field(Element::F32, "largest", &[slots])
        .field(Element::F32, "total", &[slots])
        .field(Element::F32, "shrink", &[slots])
        .field(Element::U32, "begin", &[slots])
        .field(Element::U32, "end", &[slots])
        .field(Element::U32, "arrived", &[4])
}

/// The function that stores one element of a query's result.
fn store(kernel: &Kernel, attend: &Attend) -> String {
    let heads = kernel.ty(attend.queries).vectors;
    let width = kernel.ty(attend.cache).value_width;
    let output = kernel.ty(attend.output);
    let is_rounded = output.encoding == Encoding::Bf16;
    let element = if is_rounded { "u16" } else { "float" };
    let stored = if is_rounded { "to_bf16(value)" } else { "value" };
    let row = format!("({} + query / {heads} * {})", address(attend.output), output.row_bytes());
    let body = format!("(({element}*){row})[query % {heads} * {width} + column] = {stored};");
    format!("DEVICE static void store(const Args& args, u64 query, u32 column, float value) {{ {body} }}")
}

pub(super) fn code(kernel: &Kernel, attend: &Attend) -> KernelCode {
    let cache = kernel.ty(attend.cache);
    let queries = kernel.ty(attend.queries);
    let group = queries.vectors / cache.heads;
    let Tiling { slots, slice, slices, rows } = Tiling::new(attend, cache, group);
    let splits = attend.split.map_or(1, |split| split.blocks);
    // An operand that the kernel lacks is never used, so any address will do in its place.
    let unused = address(attend.queries);
    let partials = attend.split.map_or(unused.clone(), |split| address(split.partials));
    let counters = attend.split.map_or(unused.clone(), |split| address(split.counters));
    let chosen = attend.only.map_or(unused, address);
    let spec = Constants::new("Spec")
        .numbers(&[("GROUP", group), ("SLOTS", slots), ("SLICE", slice), ("SLICES", slices), ("TILE_ROWS", rows)])
        .numbers(&[("SPLITS", splits), ("CHUNK", ATTENTION_KEYS), ("PITCH", queries.pitch())])
        .numbers(&[("WINDOW", attend.window.unwrap_or(u32::MAX as usize)), ("AHEAD", attend.ahead.into())])
        .numbers(&[("LIST", attend.only.map_or(0, |only| kernel.ty(only).width))])
        .line(format!("using Cache = Cache{};", attend.cache.param))
        .getter("const float* chosen", format!("(const float*){chosen}"))
        .getter("u32 rows", "row_count(args)")
        .getter("u8* queries", address(attend.queries))
        .getter("u8* cache", address(attend.cache))
        .getter("float* partials", format!("(float*){partials}"))
        .getter("u32* counters", format!("(u32*){counters}"))
        .line(format!("DEVICE static float scale() {{ return {}; }}", float(attend.scale.get())))
        .line(store(kernel, attend))
        .end();
    KernelCode {
        text: [include_str!("attend.cuh"), &spec, "KERNEL(THREADS, 1) { Attend<Spec>(args).run(); }\n"].concat(),
        shared: shared(slots, cache),
        grid: [splits, cache.heads * slices, kernel.rows.div_ceil(rows)],
        threads: THREADS,
    }
}
