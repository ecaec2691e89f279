//! Specializes `matmul.cuh`: its geometry, and the code for its input and its products.

use hipc_ir::tape::{Encoding, Geometry, Input, Kernel, Matmul, RowType, Work};

use super::constants::Constants;
use super::rows::{self, Generator};
use super::{ROWS, THREADS};
use crate::layout::{Layout, TILE};

const WARPS: usize = THREADS / 32;
/// Bytes that a warp copies at a time, and that it keeps in flight.
const STAGE_BYTES: usize = 1024;
const RING_BYTES: usize = 4608;
/// Two blocks for each of a large GPU's multiprocessors. A block takes several tiles, which spreads its prologue's cost.
const BLOCKS: usize = 264;

/// A C++ expression for the entry of `values` that `part` picks.
fn by_part(values: impl DoubleEndedIterator<Item = String> + ExactSizeIterator) -> String {
    values.enumerate().rev().fold(String::new(), |rest, (at, value)| {
        if rest.is_empty() { value } else { format!("part == {at} ? {value} : {rest}") }
    })
}

pub(super) fn kernel(kernel: &Kernel, matmul: &Matmul) -> (String, Geometry) {
    let layouts: Vec<_> = matmul.parts.iter().map(|part| Layout::new(kernel.matrix(part.weight), true)).collect();
    let first = layouts[0];
    let batch = matmul.batch;
    let chosen = matmul.routing.map_or(1, |routing| routing.chosen);
    let grouped = matmul.routing.and_then(|routing| routing.tasks);
    let tasks = match matmul.routing {
        Some(_) if grouped.is_some() => Work::most_tasks(kernel.rows * chosen, first.matrix.experts, batch),
        Some(_) => kernel.rows * chosen,
        None => kernel.rows.div_ceil(batch),
    };
    let tiles = if matmul.epilogue.is_some() { first.tiles } else { layouts.iter().map(|layout| layout.tiles).sum() };
    let grid = tiles.div_ceil(tiles.div_ceil(if tasks == 1 { BLOCKS } else { (4 * BLOCKS).div_ceil(tasks) }));
    let stage_blocks = STAGE_BYTES.div_ceil(first.block_bytes).min(first.blocks.div_ceil(WARPS));
    let depth = (RING_BYTES / (stage_blocks * first.block_bytes)).clamp(2, 4);
    let mut shared_bytes = WARPS * (depth * stage_blocks * first.block_bytes + 2 * 4 * batch * TILE);

    let (form, prologue, input) = match &matmul.input {
        Input::Param(input) => (kernel.form(*input), String::new(), format!("return args.p[{input}];")),
        Input::Prologue { program, value } => {
            let form = RowType { encoding: Encoding::Bf16, vectors: 1, width: first.matrix.columns };
            let (code, scratch_bytes) = rows::function(kernel, program, Some((*value, form)), 1);
            let pitch = form.pitch();
            let all = kernel.rows * form.pitch();
            shared_bytes += all + scratch_bytes;
            let each =
                format!("row_program(args, row, (float*)(spare + {all}), block_x() == 0, spare + row * {pitch});");
            (form, code, format!("for (u32 row = 0; row < rows; row++) {{ {each} __syncthreads(); }} return spare;"))
        }
    };
    let finish = match &matmul.epilogue {
        Some(program) => Generator::new(kernel, program).epilogue(first.matrix.rows, chosen),
        None => {
            let width = by_part(layouts.iter().map(|layout| layout.matrix.rows.to_string()));
            let output =
                by_part(matmul.parts.iter().map(|part| format!("args.p[{}]", part.output.unwrap_or_default())));
            format!(
                "const u32 width = {width};\n    if (channel < width) ((float*)({output}))[u64(pair) * width + channel] = products[0];"
            )
        }
    };
    let spec = Constants::new("Spec")
        .line(format!("using Format = Matrix{};", matmul.parts[0].weight))
        .numbers(&[("PARTS", layouts.len()), ("EPILOGUE", matmul.epilogue.is_some().into()), ("TILES", tiles), ("GRID", grid), ("BATCH", batch)])
        .numbers(&[("STAGE_BLOCKS", stage_blocks), ("DEPTH", depth), ("PITCH", form.pitch()), ("PAIRS_PER_VECTOR", chosen / form.vectors)])
        .numbers(&[("ROUTED", matmul.routing.is_some().into()), ("GROUPED", grouped.is_some().into()), ("TASKS", grouped.map_or(0, |_| tasks))])
        .numbers(&[("CHOSEN", chosen), ("EXPERTS", first.matrix.experts)])
        .getter("u32 rows", "row_count(args)")
        .getter("const u32* routes", format!("(const u32*)args.p[{}]", grouped.or(matmul.routing.map(|routing| routing.ids)).unwrap_or_default()))
        .line(format!("DEVICE static u32 tiles(u32 part) {{ return {}; }}", by_part(layouts.iter().map(|layout| layout.tiles.to_string()))))
        .line(format!(
            "DEVICE static const u8* weights(const Args& args, u32 part) {{ return {}; }}",
            by_part(matmul.parts.iter().map(|part| format!("args.p[{}]", part.weight)))
        ))
        .line(format!("DEVICE static const u8* input(const Args& args, u8* spare, u32 rows) {{ {input} }}"))
        .line(format!("DEVICE static void finish(const Args& args, u32 part, u32 pair, u32 channel, const float* products) {{\n    {finish}\n  }}"))
        .end();
    let code =
        [ROWS, &prologue, include_str!("matmul.cuh"), &spec, "KERNEL(THREADS, 2) { Matmul<Spec>(args).run(); }\n"]
            .concat();
    (code, Geometry { grid: [grid, tasks, 1], threads: THREADS, shared_bytes })
}
