//! Generates CUDA for a row program.
//!
//! No intermediate array goes to memory. Each element is computed where it is used, as straight-line code on its index, and
//! only what needs the whole block, such as a norm's sum, goes through shared memory.
//!
//! With few rows, a program's time is that of its waits for memory, one after another. So it asks for its inputs together,
//! and keeps in registers what a later pass would read or compute again.

mod elements;
mod generator;
mod passes;
mod stores;

use std::fmt::Write;

pub(super) use elements::elementwise;
pub(super) use generator::Generator;
use generator::Sharing;
use hipc_ir::primitive::program::{RowProgram, Source};
use hipc_ir::tape::{Kernel, RowType};

use super::backend::FEW_ROWS;
use super::code::{KernelCode, THREADS, address, entry};
use super::shared::{Element, Shared};

/// What the code of any row program may call.
pub(super) const HEADER: &str = include_str!("../rows.cuh");
/// The most blocks that slicing makes, for all rows together.
const SLICED_BLOCKS: usize = 128;
/// The most bytes of a row's inputs that are brought into the first-level cache ahead of their use.
const MOST_WARMED_BYTES: usize = 90 << 10;

pub(super) fn code(kernel: &Kernel, program: &RowProgram) -> KernelCode {
    let slices = slices(kernel, program);
    let RowFunction { text, scratch_floats } = function("row_program", kernel, program, None, slices);
    // With many rows, other blocks run while one waits.
    let warm = if kernel.rows <= FEW_ROWS { warm(kernel, program, "block_x()") } else { String::new() };
    let call = "if (block_x() < rows) row_program(args, block_x(), block_shared().scratch, true, nullptr);";
    let shared = Shared::default().field(Element::F32, "scratch", &[scratch_floats]);
    KernelCode {
        text: [HEADER, &text, &entry(&format!("const u32 rows = row_count(args);\n  {warm}\n  {call}"))].concat(),
        shared: shared.field(Element::U32, "unread", &[]),
        grid: [kernel.rows, slices, 1],
        threads: THREADS,
    }
}

/// A statement that brings a row's inputs into the first-level cache, the shortest first. The kernel's shared memory must
/// have a word `unread`.
pub(super) fn warm(kernel: &Kernel, program: &RowProgram, row: &str) -> String {
    /// A run of floats in global memory.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    struct Input {
        bytes: usize,
        address: String,
    }
    let mut inputs = Vec::new();
    for value in &program.values {
        let address = match value.source {
            Source::Constant(constant) => address(constant),
            Source::Load(rows) | Source::LoadPart(rows) => {
                format!("{} + u64({row}) * {}", address(rows), kernel.ty(rows).row_bytes())
            }
            _ => continue,
        };
        inputs.push(Input { bytes: 4 * value.len, address });
    }
    inputs.sort();

    let mut touched = String::from("touch<sizeof(Header) + sizeof(Row)>((const u8*)args.table)");
    let mut total = 0;
    for Input { bytes, address } in inputs {
        total += bytes;
        if total <= MOST_WARMED_BYTES {
            _ = write!(touched, " ^ touch<{bytes}>({address})");
        }
    }
    format!("keep_loads({touched}, block_shared().unread);")
}

/// The blocks that share one row's stores. A few long rows get several each, all of which repeat the row's folds.
fn slices(kernel: &Kernel, program: &RowProgram) -> usize {
    if kernel.rows > FEW_ROWS {
        return 1;
    }
    let longest = program.values.iter().map(|value| value.len).max().unwrap_or(0);
    let stored = program.stores.iter().flat_map(|store| store.values());
    let longest_stored = stored.map(|value| program.values[value].len).max().unwrap_or(0);
    let most = (SLICED_BLOCKS / kernel.rows).min(64);
    (longest / (4 * THREADS)).min(longest_stored / THREADS).clamp(1, most)
}

/// The C++ function of a row program.
pub(super) struct RowFunction {
    pub text: String,
    /// The shared memory that it must be given.
    pub scratch_floats: usize,
}

/// The function does the program's stores if its argument `stores` is set. In any case it writes the value `result`, in
/// the given type, to its argument of that name.
pub(super) fn function(
    name: &str,
    kernel: &Kernel,
    program: &RowProgram,
    result: Option<(usize, RowType)>,
    slices: usize,
) -> RowFunction {
    let mut generator = Generator::new(kernel, program);
    generator.sharing = Sharing::among(slices);
    generator.find_pages();
    generator.hold_inputs();
    (0..program.values.len()).for_each(|value| generator.stage(value));
    if let Some((value, ty)) = result {
        generator.store(value, ty, "result");
    }
    generator.code += "if (!stores) return;\n";
    generator.all_stores();
    let text = format!(
        "DEVICE void {name}(const Args& args, u32 row, float* shared, bool stores, u8* result) {{\n{}}}\n",
        generator.code
    );
    RowFunction { text, scratch_floats: generator.shared_floats }
}
