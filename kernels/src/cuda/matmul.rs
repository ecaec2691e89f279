//! Specializes `matmul.cuh`: its geometry, and the row programs before it and after it.

use hipc_ir::format::Format;
use hipc_ir::primitive::linear::{Input, Matmul, Sequel};
use hipc_ir::tape::{Encoding, Kernel, RowType};

use super::code::{KernelCode, THREADS, WARPS, address};
use super::products::{self, Products};
use super::rows::{self, RowFunction};
use super::shared::{Element, Shared};
use super::tuning::Tuning;
use crate::layout::{Layout, TILE};

/// The bytes that a warp copies at a time, at the least. Each stage costs some 50 instructions beside its products.
const STAGE_BYTES: usize = 2048;

/// The columns of a tile that one warp sums. The order of sums follows from it, so only the layout may decide it.
struct Segment {
    /// It has so many stages, each of so many blocks of the tile.
    stages: usize,
    stage_blocks: usize,
}

impl Segment {
    fn new(layout: Layout) -> Self {
        let stage_blocks = STAGE_BYTES.div_ceil(layout.block_bytes).min(layout.blocks.div_ceil(WARPS));
        Self { stages: layout.blocks.div_ceil(WARPS * stage_blocks), stage_blocks }
    }
}

/// How many blocks of a stage the loop over them unrolls, for a sweep of so many vectors.
///
/// The compiler loads the inputs and factors of all those blocks at once, and spills what the registers have no room for.
fn unrolled_blocks(layout: Layout, stage_blocks: usize, sweep: usize) -> usize {
    const WIDE_BLOCK_COLUMNS: usize = 128;
    const FRAGMENT_VECTORS: usize = 8;
    let has_bias = matches!(layout.matrix.format, Format::Quantized(format) if format.bias);
    if layout.block_columns >= WIDE_BLOCK_COLUMNS {
        1
    } else if has_bias && sweep > FRAGMENT_VECTORS {
        stage_blocks.min(2)
    } else {
        stage_blocks
    }
}

/// The blocks that share one task's tiles, which they take in turn. That spreads a prologue's cost.
fn blocks(products: &Products, tuning: &Tuning) -> usize {
    // No multiprocessor then has more than one tile above another's.
    let for_the_card = tuning.matmul_blocks * tuning.card.multiprocessors;
    if products.tasks == 1 {
        return products.tiles.min(for_the_card);
    }
    let for_a_task = if products.has_task_for_each_choice() {
        // Each further wave would wait for the routes and for its first weights again.
        (for_the_card / products.tasks).max(1)
    } else {
        // Some tasks may be empty, so these go in several waves of equal blocks, which the card shares out as they end.
        (4 * for_the_card).div_ceil(products.tasks)
    };
    let tiles_each = products.tiles.div_ceil(for_a_task);
    products.tiles.div_ceil(tiles_each)
}

/// Runs a statement for each of `rows`, of which there is at least one. Out of a real loop the compiler would lift all that
/// the rows have in common, and spill it.
fn each_row(kernel: &Kernel, statement: &str) -> String {
    let head = format!("for (u32 row = 0; row < {}; row++)", kernel.rows);
    format!("\n#pragma unroll\n{head} if (row == 0 || row < rows) {{ {statement} __syncthreads(); }}\n")
}

/// The code around a matmul's own, as it is gathered.
struct Surroundings {
    /// The functions of the row programs.
    functions: String,
    /// What brings a prologue's inputs into the cache.
    warm: String,
    shared: Shared,
}

impl Surroundings {
    /// Gives the body of a function that returns the first input vector's address.
    fn input(&mut self, kernel: &Kernel, input: &Input, ty: RowType) -> String {
        let (program, value) = match input {
            Input::Stored(input) => return format!("return {};", address(*input)),
            Input::Prologue { program, value } => (program, *value),
        };
        let RowFunction { text, scratch_floats } = rows::function("prologue", kernel, program, Some((value, ty)), 1);
        let pitch = ty.pitch();
        self.functions += &text;
        self.shared.add(Element::U8, "vectors", &[kernel.rows * pitch]);
        self.shared.add(Element::F32, "prologue", &[scratch_floats]);
        self.shared.add(Element::U32, "unread", &[]);
        self.warm = format!("for (u32 row = 0; row < {}; row++) {}", kernel.rows, rows::warm(kernel, program, "row"));
        // The last block has the fewest tiles, so it does the prologue's stores.
        let each =
            format!("prologue(args, row, shared.prologue, block_x() == GRID - 1, shared.vectors + row * {pitch});");
        format!("{} return shared.vectors;", each_row(kernel, &each))
    }

    /// Gives the body of the function that each block calls as it ends.
    fn sequel(&mut self, kernel: &Kernel, sequel: &Sequel) -> String {
        let RowFunction { text, scratch_floats } = rows::function("last", kernel, &sequel.program, None, 1);
        self.functions += &text;
        self.shared.add(Element::F32, "sequel", &[scratch_floats]);
        self.shared.add(Element::U32, "arrived", &[]);
        let is_last = format!("block_arrives_last((u32*){}, GRID, shared.arrived)", address(sequel.counter));
        let each = "last(args, row, shared.sequel, true, nullptr);";
        format!("if ({is_last}) {{ {} }}", each_row(kernel, each))
    }
}

pub(super) fn code(kernel: &Kernel, matmul: &Matmul, tuning: &Tuning) -> KernelCode {
    let products = Products::new(kernel, matmul);
    let layout = products.layout;
    let input_type = match matmul.input {
        Input::Stored(input) => kernel.ty(input),
        Input::Prologue { .. } => {
            let encoding = if layout.matrix.format.is_wide() { Encoding::Bf16x2 } else { Encoding::Bf16 };
            RowType { encoding, vectors: 1, width: layout.matrix.columns }
        }
    };
    // The most that a block has. A row may choose one expert twice.
    let vectors = if products.has_task_for_each_choice() { 1 } else { matmul.sweep.min(kernel.rows * matmul.chosen()) };

    // The fields are flat. With a second axis, NVRTC allots registers otherwise, and some kernels spill.
    let shared = Shared::default().field(Element::F32, "partials", &[2 * WARPS * vectors * TILE]);
    let mut around = Surroundings { functions: String::new(), warm: String::new(), shared };
    let input = around.input(kernel, &matmul.input, input_type);
    let sequel = matmul.sequel.as_ref().map(|sequel| around.sequel(kernel, sequel)).unwrap_or_default();
    let Surroundings { functions, warm, shared } = around;

    let Segment { stages, stage_blocks } = Segment::new(layout);
    let stage_bytes = WARPS * stage_blocks * layout.block_bytes;
    let depth = tuning.card.stages(shared.bytes(), stage_bytes, 1).min(tuning.matmul_depth).max(1);
    let blocks = blocks(&products, tuning);
    let spec = products
        .spec(input_type)
        .numbers(&[("VECTORS", vectors), ("TILES", products.tiles), ("GRID", blocks)])
        .numbers(&[("STAGES", stages), ("STAGE_BLOCKS", stage_blocks), ("DEPTH", depth)])
        .numbers(&[("UNROLLED_BLOCKS", unrolled_blocks(layout, stage_blocks, matmul.sweep))])
        .line(format!("DEVICE static void warm(const Args& args) {{ {warm} }}"))
        .line(format!("DEVICE static const u8* input(const Args& args, Shared& shared, u32 rows) {{ {input} }}"))
        .line(format!("DEVICE static void sequel(const Args& args, Shared& shared, u32 rows) {{ {sequel} }}"))
        .end();
    let entry = "KERNEL(THREADS, 2) { Matmul<Spec>(args).run(); }\n";
    KernelCode {
        text: [rows::HEADER, &functions, products::HEADER, include_str!("matmul.cuh"), &spec, entry].concat(),
        shared: shared.field(Element::U8, "rings", &[depth * stage_bytes]),
        grid: [blocks, products.tasks, 1],
        threads: THREADS,
    }
}
