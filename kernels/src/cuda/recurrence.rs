//! Specializes `recurrence.cuh` for one row after another, or `recurrence_chunks.cuh` for a prefill on tensor cores.

use hipc_ir::primitive::recurrence::{Decay, Matrices, Recurrence};
use hipc_ir::tape::Kernel;

use super::code::{KernelCode, THREADS, address, entry};
use super::constants::Constants;
use super::shared::{Element, Shared};

/// Sequences that a launch serves side by side. A block takes further ones in turn.
const RUNS: usize = 32;
const CHUNK_WARPS: usize = 4;
/// The widest key that can decay by key on tensor cores. A wider one would need more shared memory than some cards have.
const WIDEST_DECAYING_KEY: usize = 128;
/// The elements of keys that a thread of a scan loads at once.
const SCAN_ELEMENTS: usize = 16;

/// What differs between the two kernels.
struct Form {
    header: &'static str,
    /// The C++ template in it.
    name: &'static str,
    threads: usize,
    /// Of a head's matrix, in one block.
    columns: usize,
    shared: Shared,
    /// What it adds to the `Spec` of both.
    spec: Constants,
}

impl Form {
    fn new(matrices: Matrices, chunk: usize) -> Self {
        let has_products = match matrices.decay {
            Decay::ByHead => true,
            Decay::ByKey => matrices.key_width <= WIDEST_DECAYING_KEY,
            Decay::ByValue => false,
        };
        if chunk > 1 && has_products { Self::on_tensor_cores(matrices, chunk) } else { Self::scan(matrices, chunk) }
    }

    fn scan(matrices: Matrices, chunk: usize) -> Self {
        let parts = matrices.key_width.next_power_of_two().min(8);
        let ahead = (SCAN_ELEMENTS / matrices.key_width.div_ceil(parts)).clamp(1, chunk);
        Self {
            header: include_str!("recurrence.cuh"),
            name: "Recurrence",
            threads: THREADS,
            columns: THREADS / parts,
            shared: Shared::default(),
            spec: Constants::new("Spec").numbers(&[("PARTS", parts), ("AHEAD", ahead)]),
        }
    }

    fn on_tensor_cores(matrices: Matrices, chunk: usize) -> Self {
        let columns = 16 * CHUNK_WARPS;
        let elements = matrices.key_width.next_multiple_of(16);
        // These pitches spread the rows that a warp reads together over the banks.
        let key_pitch = elements | 16;
        let square_pitch = chunk + 8;
        let mut shared = Shared::default()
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
        let mut spec = Constants::new("Spec");
        if matrices.decay == Decay::ByKey {
            shared = shared.field(Element::F32, "plain", &[(3 * chunk + 1) * elements]);
            spec = spec.line("DEVICE static float* plain() { return block_shared().plain; }");
        }
        let header = include_str!("recurrence_chunks.cuh");
        Self { header, name: "RecurrenceChunks", threads: 32 * CHUNK_WARPS, columns, shared, spec }
    }
}

pub(super) fn code(kernel: &Kernel, work: &Recurrence) -> KernelCode {
    let Recurrence { inputs, chunk, .. } = *work;
    let matrices @ Matrices { heads, key_heads, key_width, value_width, decay, corrects } = work.matrices;
    let Form { header, name, threads, columns, shared, spec } = Form::new(matrices, chunk);
    let runs = kernel.rows.min(RUNS);
    let floats = |address: String| format!("(float*){address}");
    // An operand that it lacks is never used, so any address will do.
    let spec = spec
        .numbers(&[("HEADS", heads), ("KEY_WIDTH", key_width), ("VALUE_WIDTH", value_width)])
        .numbers(&[("RING", Matrices::LOG_ROWS), ("ENTRY", matrices.entry_floats()), ("SHARING", heads / key_heads)])
        .numbers(&[("BY_KEY", (decay == Decay::ByKey).into()), ("BY_VALUE", (decay == Decay::ByValue).into())])
        .numbers(&[("DECAYS", matrices.decay_width()), ("CORRECTS", corrects.into())])
        .numbers(&[("RATES", inputs.rate.is_some().into())])
        .getter("float* queries", floats(address(inputs.queries)))
        .getter("float* keys", floats(address(inputs.keys)))
        .getter("float* values", floats(address(inputs.values)))
        .getter("float* betas", floats(address(inputs.beta.unwrap_or(inputs.values))))
        .getter("float* rates", floats(inputs.rate.map_or(address(inputs.values), address)))
        .getter("float* log_decays", floats(address(inputs.log_decay)))
        .getter("float* states", floats(address(work.state)))
        .getter("float* output", floats(address(work.output)))
        .end();
    let each_run = format!(
        "for (u32 nth = block_z(); nth < header(args).runs; nth += {runs}) {name}<Spec>(args, nth).take_rows();"
    );
    KernelCode {
        text: [include_str!("recurrence_run.cuh"), header, &spec, &entry(&each_run)].concat(),
        shared,
        grid: [value_width.div_ceil(columns), heads, runs],
        threads,
    }
}
