//! Weight layouts, CPU kernels and CUDA sources. It knows nothing of programs or checkpoints.

pub mod codec;
pub mod cpu;
pub mod cuda;
pub mod kv;
pub mod layout;

use hipc_ir::tape::{Build, Kernel, Target, Work};

/// What this crate makes of a kernel, for the tape and its hash.
pub fn build(target: Target, kernel: &Kernel) -> Build {
    match target.side(kernel.on_host) {
        _ if matches!(kernel.work, Work::Transfer { .. }) => Build { source: "transfer".into(), geometry: None },
        Target::Cpu => cpu::build(),
        Target::Cuda(_) => cuda::build(kernel),
    }
}

/// Rust or CUDA source as the tape hash sees it. Neither has `//` inside a string here.
fn without_comments(source: &str) -> String {
    source.lines().flat_map(|line| line.split("//").next()).flat_map(str::split_whitespace).collect()
}
