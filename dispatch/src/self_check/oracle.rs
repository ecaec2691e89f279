//! What a GPU's launch should have written, computed on the CPU from the very bytes that it read.
//!
//! The CPU's own kernels run row programs, attention, recurrences and sampling. Products are plain sums over dequantized
//! rows, since the CPU's matmul would round its input to 8 bits.

use std::collections::BTreeMap;
use std::sync::Arc;

use hipc_ir::format::{Row, Weights};
use hipc_ir::op::index;
use hipc_ir::primitive::attend::{Attend, Output, result_len};
use hipc_ir::primitive::linear::{Input, Matmul};
use hipc_ir::primitive::program::{Source, Store};
use hipc_ir::table::Table;
use hipc_ir::tape::{
    Access, CacheShape, Encoding, Kernel, Kv, Matrix, Operand, Param, Place, RowType, STRIP, Type, Work,
};
use hipc_kernels::layout::Order;
use hipc_kernels::{codec, kv};
use rayon::prelude::*;

use super::partials;
use crate::device::{Bound, Cpu, Device, Memory};
use crate::executor::dot;
use crate::{Result, Settings};

/// One launch of a GPU, with the bytes of each argument as the launch found them. Scratch that it only writes has none.
pub(super) struct Call<'a> {
    pub kernel: &'a Kernel,
    /// The order within its device's cache pages.
    pub order: Order,
    pub places: Vec<Place>,
    /// As in [`hipc_ir::tape::Launch`].
    pub starts: &'a [usize],
    pub inputs: Vec<Vec<u8>>,
    pub table: Table<'a>,
}

impl Call<'_> {
    pub fn rows(&self) -> usize {
        self.kernel.domain.count(self.table.header())
    }
}

/// A launch's argument in the host's memory, in the form that the CPU's kernels take.
pub(super) struct Argument {
    pub param: Param,
    place: Place,
    start: usize,
    memory: Box<dyn Memory>,
    length: usize,
}

impl Argument {
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.memory.in_place().expect("the CPU allocated it")[..self.length]
    }

    /// Each vector of a buffer of rows.
    fn vectors(&mut self) -> Vec<Vec<f32>> {
        let Type::Rows(ty) = self.param.ty else { unreachable!("the verifier has matched it to rows") };
        codec::decode_rows(RowType { vectors: 1, ..ty }, self.bytes())
    }
}

/// The CPU, with the model's weights.
pub(super) struct Oracle {
    cpu: Cpu,
    weights: Arc<dyn Weights>,
}

/// The CPU's cache for the same keys and values. What an 8-bit cache gives back is exact in bf16.
fn host_cache(cache: CacheShape) -> CacheShape {
    if cache.kv == Kv::Q8 { CacheShape { kv: Kv::Bf16, ..cache } } else { cache }
}

/// The same keys and values in the CPU's layout.
fn host_pages(cache: &CacheShape, order: Order, pages: &[u8], out: &mut [u8]) {
    let host = host_cache(*cache);
    out.par_chunks_mut(host.page_bytes()).zip(pages.par_chunks(cache.page_bytes())).for_each(|(out, page)| {
        for slot in 0..cache.page {
            let both = kv::read(cache, order, page, slot);
            let (keys, values) = both.split_at(cache.heads * cache.key_width);
            // SAFETY: `out` is a whole page, which this task has alone.
            unsafe { kv::write(&host, Order::Tiles, out.as_mut_ptr(), slot, keys, values) };
        }
    });
}

impl Oracle {
    pub fn new(settings: &Settings, weights: Arc<dyn Weights>) -> Self {
        Self { cpu: Cpu::new(settings, weights.clone()), weights }
    }

    /// Gives every argument as the launch should leave it, with rows that it writes in f32. A split attention's partials
    /// become its whole result. Anything else that a launch prepares for another, such as an expanded matrix, is left empty.
    ///
    /// # Safety
    /// The kernel is a verified tape's, and each input has the whole length that the table's rows, pages and sequences need.
    pub unsafe fn expect(&mut self, call: &Call) -> Result<Vec<Argument>> {
        let arguments = (0..call.kernel.params.len()).map(|param| self.argument(call, param));
        let mut arguments = arguments.collect::<Result<Vec<_>>>()?;
        // SAFETY: each work is the verified kernel's, on arguments that differ from its own only as the CPU needs.
        unsafe {
            match &call.kernel.work {
                Work::Matmul(matmul) => self.matmul(call, matmul, &mut arguments)?,
                Work::Gemm(gemm) => {
                    let vectors = arguments[gemm.input.param].vectors();
                    let pairs = Vec::from_iter(vectors.iter().map(|vector| (0, &vector[..])));
                    let products = self.products(call, gemm.weight.param(), gemm.weight.matrix(call.kernel), &pairs);
                    arguments[gemm.output.param].bytes().copy_from_slice(bytemuck::cast_slice(&products));
                }
                Work::Attend(attend @ Attend { output: Output::Split(split), .. }) => {
                    let whole = Operand::new(split.partials.param);
                    let ty = RowType::f32(result_len(split.layout.heads, split.layout.width, attend.gives_lse));
                    arguments[whole.param] = self.rows_to_write(ty, call.rows())?;
                    self.run(
                        call,
                        Work::Attend(Attend { output: Output::Whole(whole), ..attend.clone() }),
                        &arguments,
                    )?;
                }
                Work::Merge(merge) => {
                    let rows = partials::merged(
                        merge.layout,
                        merge.gives_lse,
                        &call.inputs[merge.partials.param],
                        call.rows(),
                    );
                    arguments[merge.output.param].bytes().copy_from_slice(bytemuck::cast_slice(&rows.concat()));
                }
                // A wrong survey shows in the sampler's token.
                Work::Expand(_) | Work::Group(_) | Work::Survey(_) | Work::Transfer(_) | Work::Collective(_) => {}
                // Every other kind has a CPU kernel, which takes no notice of how a GPU cuts the work up.
                work => self.run(call, work.clone(), &arguments)?,
            }
        }
        Ok(arguments)
    }

    fn allocate(&mut self, param: Param, length: usize) -> Result<Argument> {
        Ok(Argument { param, place: Place::Arena(0), start: 0, memory: self.cpu.allocate(length)?, length })
    }

    fn rows_to_write(&mut self, ty: RowType, rows: usize) -> Result<Argument> {
        self.allocate(Param { ty: Type::Rows(ty), access: Access::Write }, rows * ty.row_bytes())
    }

    fn argument(&mut self, call: &Call, at: usize) -> Result<Argument> {
        let param = call.kernel.params[at];
        let input = &call.inputs[at];
        let argument = match (param.ty, param.access) {
            (Type::Rows(ty), Access::Write) if ty.encoding == Encoding::U32 => self.rows_to_write(ty, call.rows())?,
            (Type::Rows(ty), Access::Write) => self.rows_to_write(RowType::f32(ty.elements()), call.rows())?,
            (Type::Rows(ty), access) if ty.encoding == Encoding::Bf16x2 => {
                let floats = codec::decode_rows(ty, input).concat();
                let ty = Type::Rows(RowType { encoding: Encoding::F32, ..ty });
                let mut argument = self.allocate(Param { ty, access }, 4 * floats.len())?;
                argument.bytes().copy_from_slice(bytemuck::cast_slice(&floats));
                argument
            }
            (Type::Cache(cache), access) => {
                let host = host_cache(cache);
                let pages = input.len() / cache.page_bytes();
                let mut argument = self.allocate(Param { ty: Type::Cache(host), access }, pages * host.page_bytes())?;
                if access == Access::Read {
                    host_pages(&cache, call.order, input, argument.bytes());
                }
                argument
            }
            (Type::Matrix(_) | Type::Expanded(_) | Type::Words(_), _) => self.allocate(param, 0)?,
            (Type::Rows(_) | Type::Constant(_) | Type::State(_), _) => {
                let mut argument = self.allocate(param, input.len())?;
                argument.bytes().copy_from_slice(input);
                argument
            }
        };
        Ok(Argument { place: call.places[at], start: call.starts[at], ..argument })
    }

    /// # Safety
    /// The CPU's kernel for this work accepts these arguments, and the table fits them.
    unsafe fn run(&mut self, call: &Call, work: Work, arguments: &[Argument]) -> Result<()> {
        let params = arguments.iter().map(|argument| argument.param).collect();
        let kernel = Kernel { work, params, domain: call.kernel.domain, rows: call.kernel.rows };
        let addresses = arguments.iter().map(|argument| argument.memory.address() + 4 * argument.start as u64);
        let launch = Bound {
            module: self.cpu.compile(&[&kernel])?.remove(0),
            args: std::iter::once(0).chain(addresses).collect(),
            places: arguments.iter().map(|argument| argument.place).collect(),
            overlaps: false,
        };
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.cpu.launch(&launch, call.table) }
    }

    /// Takes a fused matmul apart: its prologue, its epilogue and its sequel run as row kernels, with new arguments between them.
    ///
    /// # Safety
    /// As for [`Self::expect`], whose arguments these are.
    unsafe fn matmul(&mut self, call: &Call, matmul: &Matmul, arguments: &mut Vec<Argument>) -> Result<()> {
        let first = call.kernel.ty(matmul.parts[0].weight);
        let input = match &matmul.input {
            Input::Stored(input) => input.param,
            Input::Prologue { program, value } => {
                let encoding = if first.format.is_wide() { Encoding::F32 } else { Encoding::Bf16 };
                let ty = RowType { encoding, vectors: 1, width: first.columns };
                let mut program = program.clone();
                program.stores.push(Store::Value { value: *value, to: Operand::new(arguments.len()) });
                arguments.push(self.rows_to_write(ty, call.rows())?);
                // SAFETY: the verifier has accepted the program, and matched the value to the matrix's columns.
                unsafe { self.run(call, Work::Rows(program), arguments)? };
                arguments.len() - 1
            }
        };
        let vectors = arguments[input].vectors();
        let chosen = matmul.chosen();
        let experts = match matmul.routing {
            Some(routing) => {
                arguments[routing.ids.param].vectors().concat().iter().map(|&id| index(id, first.experts)).collect()
            }
            None => vec![0; call.rows()],
        };
        // A row has one vector for all its experts, or one for each.
        let vector_of = |pair: usize| &vectors[pair * vectors.len() / experts.len()][..];
        let pairs = Vec::from_iter(experts.iter().enumerate().map(|(pair, &expert)| (expert, vector_of(pair))));

        let first_product = arguments.len();
        for part in &matmul.parts {
            let output = match part.output {
                Some(output) => output.param,
                None => {
                    let ty = RowType::f32(chosen * call.kernel.ty(part.weight).rows);
                    arguments.push(self.rows_to_write(ty, call.rows())?);
                    arguments.len() - 1
                }
            };
            let products = self.products(call, part.weight.param, call.kernel.ty(part.weight), &pairs);
            arguments[output].bytes().copy_from_slice(bytemuck::cast_slice(&products));
        }
        let sequel = matmul.sequel.as_ref().map(|sequel| &sequel.program);
        for mut program in matmul.epilogue.iter().chain(sequel).cloned() {
            for value in &mut program.values {
                match value.source {
                    Source::Product(part) => value.source = Source::Load(Operand::new(first_product + part)),
                    Source::Reload(stored) => value.source = Source::Load(stored),
                    _ => {}
                }
            }
            // SAFETY: the verifier has accepted the program, with products and stored rows of these lengths.
            unsafe { self.run(call, Work::Rows(program), arguments)? };
        }
        arguments.truncate(call.kernel.params.len());
        Ok(())
    }

    /// For each pair of an expert and a vector in turn, their product with the matrix in the parameter `weight`.
    fn products(&self, call: &Call, weight: usize, matrix: Matrix, pairs: &[(usize, &[f32])]) -> Vec<f32> {
        let outputs = matrix.rows;
        let mut by_expert = BTreeMap::<usize, Vec<usize>>::new();
        for (pair, &(expert, _)) in pairs.iter().enumerate() {
            by_expert.entry(expert).or_default().push(pair);
        }
        let weights = &*self.weights;
        let mut products = vec![0.0; pairs.len() * outputs];
        for (expert, served) in by_expert {
            let with_row = |output: usize| {
                let row = weight_row(weights, call, weight, matrix.columns, expert * outputs + output);
                Vec::from_iter(served.iter().map(|&pair| dot(&row, pairs[pair].1)))
            };
            let channels: Vec<_> = (0..outputs).into_par_iter().with_min_len(64).map(with_row).collect();
            for (output, channel) in channels.iter().enumerate() {
                for (&pair, &product) in served.iter().zip(channel) {
                    products[pair * outputs + output] = product;
                }
            }
            if let Place::Weight(tensor) = call.places[weight] {
                weights.release(tensor, expert * outputs..(expert + 1) * outputs);
            }
        }
        products
    }

    pub fn weights(&self) -> &dyn Weights {
        &*self.weights
    }
}

/// One row of a matrix: from the checkpoint, or from what an earlier launch has expanded.
pub(super) fn weight_row(weights: &dyn Weights, call: &Call, param: usize, columns: usize, row: usize) -> Vec<f32> {
    let Place::Weight(tensor) = call.places[param] else { return expanded_row(&call.inputs[param], columns, row) };
    let mut values = vec![0.0; columns];
    weights.dequantize(tensor, row, &mut Row::default(), &mut values);
    values
}

/// One row of a [`Type::Expanded`].
pub(super) fn expanded_row(matrix: &[u8], columns: usize, row: usize) -> Vec<f32> {
    let halves = &matrix.as_chunks().0[row * columns.next_multiple_of(STRIP)..][..columns];
    halves.iter().map(|&half| codec::from_bf16(u16::from_ne_bytes(half))).collect()
}
