//! Specializes `delta_rule.cuh` for one row at a time, or `delta_chunks.cuh` for a prefill.

use hipc_ir::primitive::delta_rule::{DeltaRule, Matrices};
use hipc_ir::tape::Kernel;

use super::code::{KernelCode, THREADS, address, entry};
use super::constants::Constants;
use super::shared::{Element, Shared};

/// Sequences that a launch serves side by side. A block takes further ones in turn.
const RUNS: usize = 32;
const CHUNK_WARPS: usize = 4;

/// What differs between the two kernels.
struct Form {
    header: &'static str,
    /// The C++ template in it.
    name: &'static str,
    threads: usize,
    /// Of a head's matrix, in one block.
    columns: usize,
    shared: Shared,
}

impl Form {
    fn by_row() -> Self {
        let header = include_str!("delta_rule.cuh");
        Self { header, name: "DeltaRule", threads: THREADS, columns: THREADS / 8, shared: Shared::default() }
    }

    fn in_chunks(chunk: usize, key_width: usize) -> Self {
        let columns = 16 * CHUNK_WARPS;
        let elements = key_width.next_multiple_of(16);
        // These pitches spread the rows that a warp reads together over the banks.
        let key_pitch = elements | 16;
        let square_pitch = chunk + 8;
        let shared = Shared::default()
            .field(Element::U32, "keys", &[chunk, key_pitch])
            .field(Element::U32, "queries", &[chunk, key_pitch])
            .field(Element::U16, "transposed", &[elements, 2 * chunk])
            .field(Element::F32, "values", &[chunk, columns + 4])
            .field(Element::F32, "beta", &[chunk])
            .field(Element::F32, "log_decay", &[chunk])
            .field(Element::F32, "decays", &[chunk, 33])
            .field(Element::F32, "from_start", &[chunk])
            .field(Element::F32, "to_end", &[chunk])
            .field(Element::F32, "mix", &[chunk, square_pitch])
            .field(Element::F32, "read", &[chunk, square_pitch])
            .field(Element::F32, "inverse", &[CHUNK_WARPS, chunk, square_pitch]);
        let header = include_str!("delta_chunks.cuh");
        Self { header, name: "DeltaChunks", threads: 32 * CHUNK_WARPS, columns, shared }
    }
}

pub(super) fn code(kernel: &Kernel, delta: &DeltaRule) -> KernelCode {
    let DeltaRule { inputs, chunk, .. } = *delta;
    let Matrices { heads, key_width, value_width } = delta.matrices;
    let Form { header, name, threads, columns, shared } =
        if chunk == 1 { Form::by_row() } else { Form::in_chunks(chunk, key_width) };
    let runs = kernel.rows.min(RUNS);
    let floats = |address: String| format!("(float*){address}");
    let spec = Constants::new("Spec")
        .numbers(&[("HEADS", heads), ("KEY_WIDTH", key_width), ("VALUE_WIDTH", value_width)])
        .numbers(&[("RING", Matrices::LOG_ROWS)])
        .getter("float* queries", floats(address(inputs.queries)))
        .getter("float* keys", floats(address(inputs.keys)))
        .getter("float* values", floats(address(inputs.values)))
        .getter("float* betas", floats(address(inputs.beta)))
        .getter("float* log_decays", floats(address(inputs.log_decay)))
        .getter("float* states", floats(address(delta.state)))
        .getter("float* output", floats(address(delta.output)))
        .end();
    let each_run = format!(
        "for (u32 nth = block_z(); nth < header(args).runs; nth += {runs}) {name}<Spec>(args, nth).take_rows();"
    );
    KernelCode {
        text: [include_str!("delta_run.cuh"), header, &spec, &entry(&each_run)].concat(),
        shared,
        grid: [value_width.div_ceil(columns), heads, runs],
        threads,
    }
}
