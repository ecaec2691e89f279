//! The bytes that a tape's launches must move and the operations that they must do, against which times are judged.

use hipc_ir::primitive::program::Source;
use hipc_ir::tape::{Access, Constant, Domain, Kernel, Key, Launch, Matrix, Param, Tape, Type, Work};
use hipc_kernels::layout::{Layout, TILE};

use crate::{Compiler, Result};

/// Multiplications and additions with weights, by the kind of instruction that does them.
#[derive(Default)]
pub(crate) struct Operations {
    pub with_floats: u64,
    pub with_integers: u64,
}

/// The operations of a prefill, against what the device could do.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub operations: u64,
    /// What its instructions reach just now, on that mix of int8 and floats.
    pub peak_per_second: f64,
}

impl Compiler {
    /// The bytes of weights that decoding one token reads: the chosen experts only, and one row of each table.
    pub fn bytes_per_token(&self) -> Result<u64> {
        let tape = self.tape(Key::serving(1, 1, false))?;
        Ok(tape.launches.iter().map(|launch| self.weight_bytes(&tape, launch, 1) as u64).sum())
    }

    /// Two for each product of a weight in a prefill: with floats, and with integer codes. What feeds only the logits
    /// counts for the last token alone.
    pub(crate) fn operations(&self, tokens: usize, batch_rows: usize) -> Result<Operations> {
        let tape = self.tape(Key::serving(tokens.min(batch_rows), 1, false))?;
        let mut counts = Operations::default();
        for kernel in tape.launches.iter().map(|launch| &tape.kernels[launch.kernel]) {
            let Work::Matmul(matmul) = &kernel.work else { continue };
            let rows = if kernel.domain == Domain::All { tokens } else { 1 };
            let vectors = (rows * matmul.chosen()) as u64;
            for matrix in matmul.parts.iter().map(|part| kernel.ty(part.weight)) {
                let count =
                    if matrix.format.is_integer() { &mut counts.with_integers } else { &mut counts.with_floats };
                *count += 2 * vectors * (matrix.rows * matrix.columns) as u64;
            }
        }
        Ok(counts)
    }

    /// Every row is taken to choose other experts, as long as there are any.
    fn weight_bytes(&self, tape: &Tape, launch: &Launch, rows: usize) -> usize {
        let kernel = &tape.kernels[launch.kernel];
        let order = self.targets()[launch.device.0].order();
        let layout = |matrix: Matrix| Layout::new(matrix, order);
        let mut bytes = match &kernel.work {
            Work::Matmul(matmul) => {
                let matrices = matmul.parts.iter().map(|part| kernel.ty(part.weight));
                let pairs = rows * matmul.chosen();
                matrices.map(|matrix| pairs.min(matrix.experts) * layout(matrix).expert_bytes()).sum()
            }
            Work::Gemm(gemm) => layout(gemm.weight.matrix(kernel)).bytes(),
            Work::Expand(expand) => {
                layout(kernel.ty(expand.weight)).bytes() + layout(kernel.ty(expand.output).matrix()).bytes()
            }
            // Only the kernels of `Linear` multiply by a matrix.
            _ => 0,
        };
        for value in kernel.work.programs().flat_map(|program| &program.values) {
            if let Source::Lookup(table) = value.source {
                let table = kernel.ty(table);
                bytes += rows * layout(table).tile_bytes / TILE * value.len / table.columns;
            }
        }
        bytes
    }

    /// The bytes that a launch must move, each counted once, for `rows` of one sequence that then has `length` tokens.
    pub fn traffic(&self, tape: &Tape, launch: &Launch, rows: usize, length: usize) -> u64 {
        let kernel = &tape.kernels[launch.kernel];
        let others: usize = kernel.params.iter().map(|&param| other_bytes(kernel, param, rows, length)).sum();
        (self.weight_bytes(tape, launch, rows) + others) as u64
    }
}

/// The traffic of a parameter, unless it is a matrix.
fn other_bytes(kernel: &Kernel, param: Param, rows: usize, length: usize) -> usize {
    if matches!(param.access, Access::Scratch | Access::ReadPart) {
        return 0;
    }
    match param.ty {
        Type::Matrix(_) | Type::Expanded(_) => 0,
        // What one launch hands to the next comes of how the work was cut up, and is no part of the work.
        Type::Words(_) => 0,
        Type::Rows(ty) => rows * ty.row_bytes(),
        Type::Constant(Constant(words)) => 4 * words,
        Type::State(state) => 4 * state.moved_floats,
        Type::Cache(cache) => {
            let read = kernel.traits().keys_read.map_or(length, |keys| length.min(keys + rows - 1));
            let positions = if param.access == Access::Write { rows } else { read };
            positions * cache.page_bytes() / cache.page
        }
    }
}
