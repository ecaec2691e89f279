//! Specializes `matmul.cuh`: its geometry, and the code for its input and its products.

use hipc_ir::primitive::linear::{Input, Matmul, TaskList};
use hipc_ir::tape::{Kernel, RowType};

use super::backend::FULL_GRID;
use super::code::{KernelCode, THREADS, WARPS, address};
use super::constants::Constants;
use super::rows::{self, Generator, RowFunction};
use super::shared::{Element, Shared};
use crate::layout::{Layout, Order, TILE};

/// Bytes that a warp copies at a time, and that it keeps in flight.
const STAGE_BYTES: usize = 1024;
const RING_BYTES: usize = 4608;

/// How a launch is cut into blocks, and how each streams its weights.
struct Plan {
    /// Sweeps over the weights: one for each run of rows, or each task of an expert.
    tasks: usize,
    tiles: usize,
    /// The blocks that share one task's tiles. A block takes several tiles, which spreads its prologue's cost.
    blocks: usize,
    /// A warp's ring has `depth` stages, each of so many blocks of a tile.
    stage_blocks: usize,
    depth: usize,
}

impl Plan {
    fn new(kernel: &Kernel, matmul: &Matmul, layouts: &[Layout]) -> Self {
        let first = layouts[0];
        let pairs = kernel.rows * matmul.chosen();
        let tasks = match matmul.routing.map(|routing| routing.tasks) {
            Some(Some(_)) => TaskList { pairs, experts: first.matrix.experts, sweep: matmul.sweep }.most_tasks(),
            Some(None) => pairs,
            None => kernel.rows.div_ceil(matmul.sweep),
        };
        let tiles =
            if matmul.epilogue.is_some() { first.tiles } else { layouts.iter().map(|layout| layout.tiles).sum() };
        let wanted_blocks = if tasks == 1 { FULL_GRID } else { (4 * FULL_GRID).div_ceil(tasks) };
        let blocks = tiles.div_ceil(tiles.div_ceil(wanted_blocks));
        let stage_blocks = STAGE_BYTES.div_ceil(first.block_bytes).min(first.blocks.div_ceil(WARPS));
        let depth = (RING_BYTES / (stage_blocks * first.block_bytes)).clamp(2, 4);
        Self { tasks, tiles, blocks, stage_blocks, depth }
    }
}

/// How a block comes by its input vectors.
struct Vectors {
    ty: RowType,
    /// The function of a prologue, or nothing.
    prologue: String,
    /// The body of a function that gives the first vector's address.
    getter: String,
    /// The kernel's, with whatever a prologue adds.
    shared: Shared,
}

impl Vectors {
    fn new(kernel: &Kernel, input: &Input, columns: usize, shared: Shared) -> Self {
        match *input {
            Input::Stored(input) => Self {
                ty: kernel.ty(input),
                prologue: String::new(),
                getter: format!("return {};", address(input)),
                shared,
            },
            Input::Prologue { ref program, value } => {
                let ty = RowType::bf16(columns);
                let RowFunction { text, scratch_floats } = rows::function(kernel, program, Some((value, ty)), 1);
                let pitch = ty.pitch();
                let shared = shared.field(Element::U8, "vectors", &[kernel.rows * pitch]).field(
                    Element::F32,
                    "scratch",
                    &[scratch_floats],
                );
                let each =
                    format!("row_program(args, row, shared.scratch, block_x() == 0, shared.vectors + row * {pitch});");
                let getter = format!(
                    "for (u32 row = 0; row < rows; row++) {{ {each} __syncthreads(); }} return shared.vectors;"
                );
                Self { ty, prologue: text, getter, shared }
            }
        }
    }
}

/// A C++ expression for the entry of `values` that `part` picks.
fn by_part(values: impl DoubleEndedIterator<Item = String> + ExactSizeIterator) -> String {
    values.enumerate().rev().fold(String::new(), |rest, (at, value)| {
        if rest.is_empty() { value } else { format!("part == {at} ? {value} : {rest}") }
    })
}

/// The body of the function that is given one channel's products.
fn finish(kernel: &Kernel, matmul: &Matmul, layouts: &[Layout]) -> String {
    if let Some(program) = &matmul.epilogue {
        return Generator::new(kernel, program).epilogue(layouts[0].matrix.rows, matmul.chosen());
    }
    let width = by_part(layouts.iter().map(|layout| layout.matrix.rows.to_string()));
    let output = by_part(matmul.parts.iter().map(|part| part.output.map(address).unwrap_or_default()));
    format!(
        "const u32 width = {width};\n    if (channel < width) ((float*)({output}))[u64(pair) * width + channel] = products[0];"
    )
}

pub(super) fn code(kernel: &Kernel, matmul: &Matmul) -> KernelCode {
    let layouts = Vec::from_iter(matmul.parts.iter().map(|part| Layout::new(kernel.ty(part.weight), Order::Rows)));
    let first = layouts[0];
    let Plan { tasks, tiles, blocks, stage_blocks, depth } = Plan::new(kernel, matmul, &layouts);
    // The fields are flat. With a second axis, NVRTC allots registers otherwise, and some kernels spill.
    let shared = Shared::default()
        .field(Element::U8, "rings", &[WARPS * depth * stage_blocks * first.block_bytes])
        .field(Element::F32, "partials", &[2 * WARPS * matmul.sweep * TILE]);
    let vectors = Vectors::new(kernel, &matmul.input, first.matrix.columns, shared);

    let chosen = matmul.chosen();
    let task_list = matmul.routing.and_then(|routing| routing.tasks);
    // With no routing this is never used, so any address will do.
    let unrouted = address(matmul.parts[0].weight);
    let routes = task_list.map(address).or(matmul.routing.map(|routing| address(routing.ids))).unwrap_or(unrouted);
    let tiles_of_part = by_part(layouts.iter().map(|layout| layout.tiles.to_string()));
    let weights_of_part = by_part(matmul.parts.iter().map(|part| address(part.weight)));
    let finish = finish(kernel, matmul, &layouts);
    let finish_head =
        "DEVICE static void finish(const Args& args, u32 part, u32 pair, u32 channel, const float* products)";
    let spec = Constants::new("Spec")
        .line(format!("using Format = Matrix{};", matmul.parts[0].weight.param))
        .numbers(&[("PARTS", layouts.len()), ("EPILOGUE", matmul.epilogue.is_some().into()), ("SWEEP", matmul.sweep)])
        .numbers(&[("TILES", tiles), ("GRID", blocks), ("STAGE_BLOCKS", stage_blocks), ("DEPTH", depth)])
        .numbers(&[("PITCH", vectors.ty.pitch()), ("PAIRS_PER_VECTOR", chosen / vectors.ty.vectors)])
        .numbers(&[("ROUTED", matmul.routing.is_some().into()), ("GROUPED", task_list.is_some().into())])
        .numbers(&[("TASKS", task_list.map_or(0, |_| tasks)), ("CHOSEN", chosen), ("EXPERTS", first.matrix.experts)])
        .getter("u32 rows", "row_count(args)")
        .getter("const u32* routes", format!("(const u32*){routes}"))
        .line(format!("DEVICE static u32 tiles(u32 part) {{ return {tiles_of_part}; }}"))
        .line(format!("DEVICE static const u8* weights(const Args& args, u32 part) {{ return {weights_of_part}; }}"))
        .line(format!(
            "DEVICE static const u8* input(const Args& args, Shared& shared, u32 rows) {{ {} }}",
            vectors.getter
        ))
        .line(format!("{finish_head} {{\n    {finish}\n  }}"))
        .end();
    let entry = "KERNEL(THREADS, 2) { Matmul<Spec>(args).run(); }\n";
    let text = [rows::HEADER, &vectors.prologue, include_str!("matmul.cuh"), &spec, entry].concat();
    KernelCode { text, shared: vectors.shared, grid: [blocks, tasks, 1], threads: THREADS }
}
