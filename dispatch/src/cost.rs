//! The bytes that a tape's launches must move and the operations that they must do, against which times are judged.

use std::ops::Range;

use hipc_ir::primitive::program::Source;
use hipc_ir::tape::{Access, CacheShape, Constant, Domain, Kernel, Key, Launch, Matrix, Param, Tape, Type, Work};
use hipc_kernels::layout::{Layout, TILE};

use crate::{Compiler, Result};

/// Multiplications and additions: with weights, by the kind of instruction that does them, and with cached entries.
#[derive(Default)]
pub(crate) struct Operations {
    pub with_floats: u64,
    pub with_integers: u64,
    /// These are always on floats.
    pub in_attention: u64,
}

/// The operations of a prefill, against what the device could do.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    /// Those with weights.
    pub operations: u64,
    /// What its instructions reach just now, on that mix of int8 and floats.
    pub peak_per_second: f64,
    pub attention_operations: u64,
    /// The time of both kinds together, if each ran at the peak of its own instructions.
    pub least_seconds: f64,
}

impl Compiler {
    /// The bytes of weights that decoding one token reads: the chosen experts only, and one row of each table.
    pub fn bytes_per_token(&self) -> Result<u64> {
        let tape = self.tape(Key::serving(1, 1, false))?;
        Ok(tape.launches.iter().map(|launch| self.weight_bytes(&tape, launch, 1) as u64).sum())
    }

    /// The bytes of caches and states that decoding one token reads and writes, as a mean over these positions.
    pub fn cache_bytes_per_token(&self, positions: Range<usize>) -> Result<u64> {
        let tape = self.tape(Key::serving(1, 1, false))?;
        let mut bytes = 0;
        for kernel in tape.launches.iter().map(|launch| &tape.kernels[launch.kernel]) {
            for &param in kernel.params.iter().filter(|param| matches!(param.ty, Type::Cache(_) | Type::State(_))) {
                bytes +=
                    positions.clone().map(|position| other_bytes(kernel, param, 1, position + 1) as u64).sum::<u64>();
            }
        }
        Ok(bytes / positions.len().max(1) as u64)
    }

    /// Two for each product in a prefill of these positions. What feeds only the logits counts for the last token alone.
    pub(crate) fn operations(&self, positions: Range<usize>, batch_rows: usize) -> Result<Operations> {
        let tokens = positions.len();
        let tape = self.tape(Key::serving(tokens.min(batch_rows), 1, false))?;
        let mut counts = Operations::default();
        for kernel in tape.launches.iter().map(|launch| &tape.kernels[launch.kernel]) {
            let rows = if kernel.domain == Domain::All { tokens } else { tokens.min(1) };
            counts.in_attention += 2 * attention_products(kernel, positions.end - rows..positions.end);
            let Work::Matmul(matmul) = &kernel.work else { continue };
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

/// The products of a kernel's queries with cached keys, and of its weights with cached values, for rows at these positions.
fn attention_products(kernel: &Kernel, positions: Range<usize>) -> u64 {
    let (cache, for_each_key) = match &kernel.work {
        Work::Attend(attend) => {
            let cache = kernel.ty(attend.cache);
            (cache, kernel.ty(attend.queries).vectors * (cache.key_width + cache.read_width()))
        }
        Work::ChooseKeys(choose) => (kernel.ty(choose.cache), kernel.ty(choose.queries).elements()),
        _ => return 0,
    };
    let keys: u64 = positions.map(|position| entries_read(kernel, cache, 1, position + 1) as u64).sum();
    keys * for_each_key as u64
}

/// The entries of a cache that the last `rows` of `length` tokens read, within their window or their chosen keys.
fn entries_read(kernel: &Kernel, cache: CacheShape, rows: usize, length: usize) -> usize {
    let entries = length / cache.every;
    kernel.traits().keys_read.map_or(entries, |keys| entries.min(keys + rows - 1))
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
            let written = length / cache.every - length.saturating_sub(rows) / cache.every;
            let entries =
                if param.access == Access::Write { written } else { entries_read(kernel, cache, rows, length) };
            entries * cache.page_bytes() / cache.page
        }
    }
}
