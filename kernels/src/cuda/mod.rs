//! CUDA source for each kernel of a tape, specialized to its shapes and formats.
//!
//! A source is the fixed headers that it needs, constants, and generated code for its row programs. It defines
//! `run(Args)`, where `Args` is the address of the row table and then of each parameter. Each kind of kernel has a module
//! here, which specializes the `.cuh` file of the same name.

mod attend;
mod backend;
mod choose_keys;
mod code;
mod constants;
mod conv;
mod expand;
mod group;
mod matmul;
mod merge;
mod pool;
mod products;
mod recurrence;
mod rows;
mod sample;
mod score;
mod shared;
mod tiled;
mod tuning;

use std::fmt::Write;

pub(crate) use backend::backend;
pub use backend::{FEW_ROWS, LEAST_BLOCKS, MOST_SPLITS, OLDEST, Thresholds};
use code::KernelCode;
use hipc_ir::backend::{Build, Geometry};
use hipc_ir::table::{Header, NO_SLOT, NOT_FINITE, Row};
use hipc_ir::tape::{Domain, Kernel, Type, Work, digest};
pub use tuning::{Card, Knob, Tuning};

const TYPES: &str = "using u8 = unsigned char;\nusing u16 = unsigned short;\nusing u32 = unsigned int;\nusing u64 = unsigned long long;\nusing f32 = float;\n";

/// Which compiler a source is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Cuda,
    /// C++ that runs one thread of the kernel on the CPU.
    Host,
}

/// A kernel's source, with the shape of its launch.
#[derive(PartialEq, Eq)]
pub struct Specialized {
    /// All but the dialect's header.
    body: String,
    pub geometry: Geometry,
}

impl Specialized {
    pub fn source(&self, dialect: Dialect) -> String {
        let header = match dialect {
            Dialect::Cuda => include_str!("ptx.cuh"),
            Dialect::Host => include_str!("host.h"),
        };
        [TYPES, header, &self.body].concat()
    }
}

/// Gives nothing for a kernel that a library or the executor runs.
pub fn specialize(kernel: &Kernel, tuning: &Tuning) -> Option<Specialized> {
    let KernelCode { text, shared, grid, threads } = match &kernel.work {
        Work::Gemm(_) | Work::Transfer(_) | Work::Collective(_) => return None,
        Work::Rows(work) => rows::code(kernel, work),
        Work::Matmul(work) => match work.tiled {
            Some(tiles) => tiled::code(kernel, work, tiles, tuning),
            None => matmul::code(kernel, work, tuning),
        },
        Work::Expand(work) => expand::code(kernel, work),
        Work::Group(work) => group::code(kernel, work),
        Work::Attend(work) => attend::code(kernel, work, tuning),
        Work::Merge(work) => merge::code(kernel, work),
        Work::ChooseKeys(work) => choose_keys::code(kernel, work),
        Work::Conv(work) => conv::code(kernel, work),
        Work::Recurrence(work) => recurrence::code(kernel, work),
        Work::Pool(work) => pool::code(kernel, work),
        Work::Survey(work) => sample::survey_code(kernel, work),
        Work::Sample(work) => sample::code(kernel, work),
    };
    let body = [preamble(kernel, threads), shared.declaration(), text].concat();
    Some(Specialized { body, geometry: Geometry { grid, threads, shared_bytes: shared.bytes() } })
}

/// The row table's layout, the kernel's parameters, and the headers that those need.
fn preamble(kernel: &Kernel, threads: usize) -> String {
    let mut code = String::new();
    for (name, fields) in [("Header", Header::FIELDS), ("Row", Row::FIELDS)] {
        let fields = String::from_iter(fields.iter().map(|(field, ty)| format!(" {ty} {field};")));
        _ = writeln!(code, "struct {name} {{{fields} }};");
    }
    _ = writeln!(code, "struct Args {{ const u32* table; u8* p[{}]; }};", kernel.params.len());
    _ = writeln!(code, "constexpr u32 THREADS = {threads}u, NO_SLOT = {NO_SLOT}u, NOT_FINITE = {NOT_FINITE}u;");
    let are_matrices = Vec::from_iter(kernel.params.iter().map(|param| matches!(param.ty, Type::Matrix(_))));
    let early = String::from_iter(are_matrices.iter().map(|is_matrix| format!("{is_matrix}, ")));
    _ = writeln!(code, "constexpr bool IS_CONSTANT[] = {{{early}}};");
    code += include_str!("common.cuh");
    let has_cache = kernel.params.iter().any(|param| matches!(param.ty, Type::Cache(_)));
    // A cache's floats are read as a matrix's are.
    if are_matrices.contains(&true) || has_cache {
        code += include_str!("weights.cuh");
    }
    if has_cache {
        code += include_str!("cache.cuh");
    }
    code += &constants::books(kernel.params.iter().map(|param| param.ty));
    for (at, param) in kernel.params.iter().enumerate() {
        code += &constants::of_param(at, param.ty);
    }
    let rows = match kernel.domain {
        Domain::All => "rows",
        Domain::Wanted => "wanted",
    };
    _ = writeln!(code, "DEVICE u32 row_count(const Args& args) {{ return header(args).{rows}; }}");
    code
}

/// It is made for the target's typical card, so that a tape is the same on every card and under any tuning.
pub(crate) fn build(backend: String, capability: u32, kernel: &Kernel) -> Build {
    let Some(code) = specialize(kernel, &Tuning::typical(capability)) else {
        return Build { backend, source: "cublas".into(), geometry: None };
    };
    let source = digest(&without_comments(&code.source(Dialect::Cuda)));
    Build { backend, source, geometry: Some(code.geometry) }
}

/// Source as the tape's hash sees it. None of ours has `//` inside a string.
fn without_comments(source: &str) -> String {
    source.lines().flat_map(|line| line.split("//").next()).flat_map(str::split_whitespace).collect()
}
