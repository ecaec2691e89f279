//! CUDA source for each kernel of a tape, specialized to its shapes and formats.
//!
//! A source is the fixed headers that it needs, constants, and generated code for its row programs. It defines
//! `run(Args)`, where `Args` is the address of the row table and then of each parameter.

mod constants;
mod matmul;
mod recurrent;
mod rows;

use std::fmt::Write;

use constants::Constants;
use hipc_ir::table::{Header, NO_SLOT, NOT_FINITE, Row};
use hipc_ir::tape::{Attend, Build, Domain, Encoding, Geometry, Kernel, STRIP, Type, Work, digest};

const THREADS: usize = 256;
const TYPES: &str = "using u8 = unsigned char;\nusing u16 = unsigned short;\nusing u32 = unsigned int;\nusing u64 = unsigned long long;\nusing f32 = float;\n";
const WEIGHTS: &str = include_str!("weights.cuh");
const ROWS: &str = include_str!("rows.cuh");

/// Which compiler a source is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Cuda,
    /// C++ that runs one thread of the kernel on the CPU.
    Host,
}

pub struct Specialized {
    /// All but the dialect's header.
    body: String,
    pub geometry: Geometry,
}

impl Specialized {
    pub fn source(&self, dialect: Dialect) -> String {
        [TYPES, if dialect == Dialect::Cuda { include_str!("ptx.cuh") } else { include_str!("host.h") }, &self.body]
            .concat()
    }
}

pub(crate) fn build(kernel: &Kernel) -> Build {
    match specialize(kernel) {
        Some(code) => Build {
            source: digest(&crate::without_comments(&code.source(Dialect::Cuda))),
            geometry: Some(code.geometry),
        },
        None => Build { source: "cublas".into(), geometry: None },
    }
}

/// Gives nothing for a kernel that a library or the host runs.
pub fn specialize(kernel: &Kernel) -> Option<Specialized> {
    let mut body = String::new();
    for (name, fields) in [("Header", Header::FIELDS), ("Row", Row::FIELDS)] {
        _ = writeln!(
            body,
            "struct {name} {{{} }};",
            String::from_iter(fields.iter().map(|(field, ty)| format!(" {ty} {field};")))
        );
    }
    _ = writeln!(body, "struct Args {{ const u32* table; u8* p[{}]; }};", kernel.params.len());
    _ = writeln!(body, "constexpr u32 NO_SLOT = {NO_SLOT}u, NOT_FINITE = {NOT_FINITE}u;");
    let early = kernel.params.iter().map(|param| format!("{}, ", matches!(param.ty, Type::Matrix(_))));
    _ = writeln!(body, "constexpr bool IS_CONSTANT[] = {{{}}};", String::from_iter(early));
    body += include_str!("common.cuh");
    if kernel.params.iter().any(|param| matches!(param.ty, Type::Matrix(_))) {
        body += WEIGHTS;
    }
    if kernel.params.iter().any(|param| matches!(param.ty, Type::Cache(_))) {
        body += include_str!("cache.cuh");
    }
    for (at, param) in kernel.params.iter().enumerate() {
        body += &constants::of_param(at, param.ty);
    }
    _ = writeln!(
        body,
        "DEVICE u32 row_count(const Args& args) {{ return header(args).{}; }}",
        if kernel.domain == Domain::All { "rows" } else { "wanted" }
    );
    let (code, geometry) = match &kernel.work {
        _ if kernel.on_host => return None,
        Work::Gemm { .. } | Work::Transfer { .. } => return None,
        Work::Rows(program) => rows::kernel(kernel, program),
        Work::Matmul(matmul) => matmul::kernel(kernel, matmul),
        Work::Attend(work) => attend(kernel, work),
        &Work::ChooseKeys { queries, cache, output, group, count } => {
            let form = kernel.form(queries);
            let width = kernel.cache(cache).padded_key_width();
            let call = format!(
                "if (block_x() < row_count(args)) choose_keys<Cache{cache}, {}, {}, {group}, {count}>(args, args.p[{queries}], args.p[{cache}], (float*)args.p[{output}]);",
                form.vectors,
                form.pitch()
            );
            let shared_bytes = 8 * (2 * count + THREADS) + 4 * form.vectors * width;
            (
                include_str!("choose.cuh").to_owned() + &entry(THREADS, &call),
                Geometry { grid: [kernel.rows, 1, 1], threads: THREADS, shared_bytes },
            )
        }
        &Work::Conv { input, weights, state, output } => recurrent::conv(kernel, [input, weights, state, output]),
        &Work::DeltaRule { inputs, state, output, chunk } => {
            recurrent::delta_rule(kernel, inputs, [state, output], chunk)
        }
        &Work::Expand { weight, output } => expand(kernel, weight, output),
        &Work::Group { ids, output, experts, batch } => {
            let chosen = kernel.form(ids).width;
            let tasks = Work::most_tasks(kernel.rows * chosen, experts, batch);
            let call = format!(
                "group<{experts}, {batch}, {tasks}>((const float*)args.p[{ids}], row_count(args) * {chosen}, (u32*)args.p[{output}]);"
            );
            (
                include_str!("group.cuh").to_owned() + &entry(THREADS, &call),
                Geometry { grid: [1; 3], threads: THREADS, shared_bytes: 4 * experts },
            )
        }
        &Work::Sample { logits, ids, vocabulary, tokens } => {
            let width = kernel.form(logits).width;
            let row = |param: usize| format!("(const float*)args.p[{param}] + u64(block_x()) * {width}");
            let call = format!(
                "if (block_x() >= row_count(args)) return;
  const Row& row = row_at(args, block_x());
  const u32 token = Sampler<{width}, {vocabulary}, {}>(args, {}, {}, row).run();
  if (thread_id() == 0) ((u32*)args.p[{tokens}])[block_x()] = ((u32*)args.table)[row.sample_at] = token;",
                ids.is_some(),
                row(logits),
                row(ids.unwrap_or(logits))
            );
            (
                include_str!("sample.cuh").to_owned() + &entry(1024, &call),
                Geometry { grid: [kernel.rows, 1, 1], threads: 1024, shared_bytes: 8 * (256 + 32 + 2) },
            )
        }
    };
    Some(Specialized { body: body + &code, geometry })
}

/// A kernel that has nothing to do before the previous launch ends.
fn entry(threads: usize, body: &str) -> String {
    format!("KERNEL({threads}, 1) {{\n  let_next_launch_start();\n  wait_for_previous_launch();\n  {body}\n}}\n")
}

/// Each thread writes eight columns.
fn expand(kernel: &Kernel, weight: usize, output: usize) -> (String, Geometry) {
    let matrix = kernel.matrix(weight);
    let runs = matrix.columns.next_multiple_of(STRIP) / 8;
    let columns = matrix.columns;
    let body = format!(
        "const u32 at = block_x() * THREADS + thread_id(), row = at / {runs}, first = at % {runs} * 8;
  if (row >= {}) return;
  auto value = [&](u32 i) {{ return first + i < {columns} ? weight_at<Matrix{weight}>(args.p[{weight}], row, first + i) : 0.0f; }};
  auto pair = [&](u32 i) {{ return to_bf16x2(value(i), value(i + 1)); }};
  ((uint4*)args.p[{output}])[at] = {{pair(0), pair(2), pair(4), pair(6)}};",
        matrix.rows
    );
    (
        entry(THREADS, &body),
        Geometry { grid: [(matrix.rows * runs).div_ceil(THREADS), 1, 1], threads: THREADS, shared_bytes: 0 },
    )
}

fn attend(kernel: &Kernel, attend: &Attend) -> (String, Geometry) {
    let cache = kernel.cache(attend.cache);
    let queries = kernel.form(attend.queries);
    let group = queries.vectors / cache.heads;
    let widest = cache.padded_key_width().max(cache.padded_value_width());
    let single = attend.partials.is_some() || attend.only.is_some();
    // As many queries as keep their sums in 64 registers.
    let slots = if single { 16 } else { (16 * 1024 / widest / 16 * 16).clamp(16, 64) };
    let slice = group.min(slots);
    let slices = group.div_ceil(slice);
    let tile_rows = if single { 1 } else { slots / slice };
    let shared_bytes = slots * (2 * ((cache.padded_key_width() | 32) + 96) + 4 * (72 + 5)) + 16;
    // With one split these are never used, and any parameter will do.
    let (partials, counters) = attend.partials.unwrap_or_default();
    let (element, stored) = if kernel.form(attend.output).encoding == Encoding::Bf16 {
        ("u16", "to_bf16(value)")
    } else {
        ("float", "value")
    };
    let heads = queries.vectors;
    let width = cache.value_width;
    let row = format!("(args.p[{}] + query / {heads} * {})", attend.output, kernel.form(attend.output).row_bytes());
    let spec = Constants::new("Spec")
        .numbers(&[("GROUP", group), ("SLOTS", slots), ("SLICE", slice), ("SLICES", slices), ("TILE_ROWS", tile_rows), ("SPLITS", attend.splits)])
        .numbers(&[("WINDOW", attend.window.unwrap_or(u32::MAX as usize)), ("PITCH", queries.pitch()), ("SHARED_BYTES", shared_bytes)])
        .line(format!("using Cache = Cache{};", attend.cache))
        .numbers(&[("LIST", attend.only.map_or(0, |only| kernel.form(only).width)), ("AHEAD", attend.ahead.into())])
        .getter("const float* chosen", format!("(const float*)args.p[{}]", attend.only.unwrap_or_default()))
        .getter("u32 rows", "row_count(args)")
        .getter("u8* queries", format!("args.p[{}]", attend.queries))
        .getter("u8* cache", format!("args.p[{}]", attend.cache))
        .getter("float* partials", format!("(float*)args.p[{partials}]"))
        .getter("u32* counters", format!("(u32*)args.p[{counters}]"))
        .line(format!("DEVICE static float scale() {{ return {}; }}", constants::float(attend.scale.get())))
        .line(format!("DEVICE static void store(const Args& args, u64 query, u32 column, float value) {{ (({element}*){row})[query % {heads} * {width} + column] = {stored}; }}"))
        .end();
    let grid = [attend.splits, cache.heads * slices, kernel.rows.div_ceil(tile_rows)];
    let code = [include_str!("attend.cuh"), &spec, "KERNEL(THREADS, 1) { Attend<Spec>(args).run(); }\n"].concat();
    (code, Geometry { grid, threads: THREADS, shared_bytes })
}
