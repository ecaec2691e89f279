//! Specializes `conv.cuh` and `delta.cuh`.

use hipc_ir::graph::State;
use hipc_ir::tape::{Geometry, Kernel};

use super::constants::Constants;
use super::{THREADS, entry};

/// Sequences that a delta rule serves side by side. A block takes further ones in turn.
const RUNS: usize = 16;

pub(super) fn conv(kernel: &Kernel, params: [usize; 4]) -> (String, Geometry) {
    let state @ State::History { width, taps, dilation } = kernel.state(params[2]) else {
        unreachable!("a convolution has a history")
    };
    let buffers = params.map(|param| format!("(float*)args.p[{param}]")).join(", ");
    let call = format!(
        "if (block_y() < row_count(args)) conv<{width}, {taps}, {dilation}, {}>(args, {buffers});",
        state.ring()
    );
    let geometry = Geometry { grid: [width.div_ceil(THREADS), kernel.rows, 1], threads: THREADS, shared_bytes: 0 };
    (include_str!("conv.cuh").to_owned() + &entry(THREADS, &call), geometry)
}

pub(super) fn delta_rule(
    kernel: &Kernel,
    inputs: [usize; 5],
    [states, output]: [usize; 2],
    chunk: usize,
) -> (String, Geometry) {
    let state @ State::Matrices { heads, key_width, value_width } = kernel.state(states) else {
        unreachable!("a delta rule has matrices")
    };
    let runs = kernel.rows.min(RUNS);
    let shared_bytes = 4 * chunk * (2 * (key_width.next_multiple_of(8) + 1) + 32 + 2 + 2 * chunk);
    let spec = Constants::new("Spec")
        .numbers(&[("HEADS", heads), ("KEY_WIDTH", key_width), ("VALUE_WIDTH", value_width), ("RING", state.ring())])
        .numbers(&[("CHUNK", chunk), ("RUNS", runs), ("SHARED_BYTES", shared_bytes)]);
    let names = ["queries", "keys", "values", "betas", "log_decays", "states", "output"];
    let buffers = names.into_iter().zip(inputs.into_iter().chain([states, output]));
    let spec = buffers
        .fold(spec, |spec, (name, param)| spec.getter(&format!("float* {name}"), format!("(float*)args.p[{param}]")))
        .end();
    let geometry = Geometry { grid: [value_width.div_ceil(32), heads, runs], threads: THREADS, shared_bytes };
    ([include_str!("delta.cuh"), &spec, &entry(THREADS, "Delta<Spec>(args).run();")].concat(), geometry)
}
