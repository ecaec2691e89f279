//! `hipc doctor`: what this machine has, and how to get what it lacks.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::Result;
use hipc_dispatch::{DeviceKind, Isa, Settings, health, size};
use hipc_runtime::kernel_cache;
use serde_json::{Map, json};

use crate::output::{print, print_json};

/// The arguments of `hipc doctor`.
#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// One thing that hipc can use, and whether this machine has it.
struct Check {
    name: String,
    ok: bool,
    /// What was found, or else how to get it.
    text: String,
}

impl Check {
    fn new(name: impl Into<String>, found: Result<String, impl Display>) -> Self {
        match found {
            Ok(text) => Self::found(name, text),
            Err(advice) => Self { name: name.into(), ok: false, text: advice.to_string() },
        }
    }

    fn found(name: impl Into<String>, text: String) -> Self {
        Self { name: name.into(), ok: true, text }
    }
}

pub fn main(args: &Args) -> Result<()> {
    let cpu = Check::found("cpu", describe_cpu());
    let gpu = Check::new("gpu", health::gpu(0));
    let further = Vec::from_iter(
        (1..health::gpus().unwrap_or(0)).map(|number| Check::new(format!("gpu_{number}"), health::gpu(number))),
    );
    // One GPU has no use for it.
    let nccl = (!further.is_empty()).then(|| Check::new("nccl", health::nccl()));
    let nvrtc = Check::new("nvrtc", health::nvrtc());
    let cublas = Check::new("cublas", health::cublas());
    let compiler = Check::new("c++", health::host_compiler());
    let device = if (gpu.ok || further.iter().any(|gpu| gpu.ok)) && nvrtc.ok { "cuda" } else { "cpu" };
    let without_kernel_cache = "set XDG_CACHE_HOME, or a GPU compiles its kernels in every run";
    let mut checks = vec![cpu, Check::found("memory", health::memory()), gpu];
    checks.extend(further);
    checks.extend([nvrtc, cublas].into_iter().chain(nccl));
    checks.extend([
        compiler,
        Check::new("kernel_cache", describe_cache(kernel_cache(), without_kernel_cache)),
        #[cfg(feature = "hub")]
        Check::new("model_cache", describe_cache(Some(hipc_runtime::hub::cache_folder()), "set HF_HOME")),
    ]);
    report(args, device, &checks)
}

fn describe_cpu() -> String {
    let threads = Settings::new(DeviceKind::Cpu, 1).threads;
    let sets: Vec<_> = Isa::available().into_iter().map(Isa::name).collect();
    let sets = sets.join(", ");
    format!("{}, {threads} threads by default; instruction sets, best first: {sets}", std::env::consts::ARCH)
}

/// The size of a cache, if its folder can be written. `advice` says how to choose another folder.
fn describe_cache(folder: Option<PathBuf>, advice: &str) -> Result<String, String> {
    let Some(folder) = folder else { return Err(format!("there is no home folder: {advice}")) };
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    match tempfile::tempfile_in(existing) {
        Ok(_) => Ok(format!("{}, which holds {}", folder.display(), size(bytes_under(&folder)))),
        Err(error) => Err(format!("{} cannot be written ({}): {advice}", folder.display(), error.kind())),
    }
}

/// What cannot be read counts as empty. Links are not followed, so nothing counts twice.
fn bytes_under(folder: &Path) -> u64 {
    let Ok(entries) = std::fs::read_dir(folder) else { return 0 };
    let mut bytes = 0;
    for entry in entries.flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        bytes += if metadata.is_dir() { bytes_under(&entry.path()) } else { metadata.len() };
    }
    bytes
}

fn report(args: &Args, device: &str, checks: &[Check]) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    if args.json {
        let mut by_name = Map::new();
        for check in checks {
            by_name.insert(check.name.clone(), json!({"ok": check.ok, "text": check.text}));
        }
        return print_json(&json!({"version": version, "device": device, "checks": by_name}));
    }
    print(format!("hipc {version}, which runs on `{device}` by default\n"))?;
    for check in checks {
        let mark = if check.ok { "ok" } else { "missing" };
        let name = check.name.replace('_', " ");
        print(format!("{mark:<8} {name:<13} {}\n", check.text))?;
    }
    Ok(())
}
