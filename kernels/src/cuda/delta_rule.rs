//! Specializes `delta_rule.cuh`.

use hipc_ir::primitive::delta_rule::{DeltaRule, Matrices};
use hipc_ir::tape::Kernel;

use super::code::{KernelCode, THREADS, address, entry};
use super::constants::Constants;
use super::shared::{Element, Shared};

/// Sequences that a launch serves side by side. A block takes further ones in turn.
const RUNS: usize = 16;
/// The columns of a head's matrix that one block has, and the threads that share each.
const COLUMNS: usize = 32;
const PARTS: usize = THREADS / COLUMNS;

pub(super) fn code(kernel: &Kernel, delta: &DeltaRule) -> KernelCode {
    let DeltaRule { inputs, chunk, .. } = *delta;
    let Matrices { heads, key_width, value_width } = delta.matrices;
    let runs = kernel.rows.min(RUNS);
    // The elements of a column that each thread keeps.
    let own = key_width.div_ceil(PARTS);
    // An odd pitch spreads the rows over the banks.
    let key_pitch = PARTS * own + 1;
    let shared = Shared::default()
        .field(Element::F32, "keys", &[chunk, key_pitch])
        .field(Element::F32, "queries", &[chunk, key_pitch])
        .field(Element::F32, "values", &[chunk, COLUMNS])
        .field(Element::F32, "beta", &[chunk])
        .field(Element::F32, "log_decay", &[chunk])
        .field(Element::F32, "mix", &[chunk, chunk])
        .field(Element::F32, "read", &[chunk, chunk]);
    let floats = |address: String| format!("(float*){address}");
    let spec = Constants::new("Spec")
        .numbers(&[("HEADS", heads), ("KEY_WIDTH", key_width), ("VALUE_WIDTH", value_width), ("OWN", own)])
        .numbers(&[("RING", Matrices::LOG_ROWS), ("CHUNK", chunk), ("RUNS", runs)])
        .getter("float* queries", floats(address(inputs.queries)))
        .getter("float* keys", floats(address(inputs.keys)))
        .getter("float* values", floats(address(inputs.values)))
        .getter("float* betas", floats(address(inputs.beta)))
        .getter("float* log_decays", floats(address(inputs.log_decay)))
        .getter("float* states", floats(address(delta.state)))
        .getter("float* output", floats(address(delta.output)))
        .end();
    KernelCode {
        text: [include_str!("delta_rule.cuh"), &spec, &entry(THREADS, "Delta<Spec>(args).run();")].concat(),
        shared,
        grid: [value_width.div_ceil(COLUMNS), heads, runs],
        threads: THREADS,
    }
}
