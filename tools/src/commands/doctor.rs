//! `hipc doctor`: what this machine has, and how to get what it lacks.

use std::path::{Path, PathBuf};

use anyhow::Result;
use hipc_dispatch::{DeviceKind, Isa, Settings, health, size};
use serde_json::{Map, json};

use crate::load::kernel_cache;
use crate::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Links are not followed, so nothing counts twice.
fn bytes_under(folder: &Path) -> u64 {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let bytes = |entry: std::fs::DirEntry| {
        entry.metadata().map(|found| if found.is_dir() { bytes_under(&entry.path()) } else { found.len() })
    };
    entries.flat_map(bytes).sum()
}

/// `advice` says how to choose another folder.
fn cache(folder: Option<PathBuf>, advice: &str) -> Result<String, String> {
    let folder = folder.ok_or(format!("there is no home folder: {advice}"))?;
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    match tempfile::tempfile_in(existing) {
        Ok(_) => Ok(format!("{}, which holds {}", folder.display(), size(bytes_under(&folder)))),
        Err(error) => Err(format!("{} cannot be written ({}): {advice}", folder.display(), error.kind())),
    }
}

pub fn main(args: &Args) -> Result<()> {
    let threads = Settings::new(DeviceKind::Cpu, 1).threads;
    let sets = Isa::available().into_iter().map(Isa::name);
    let cpu = format!(
        "{}, {threads} threads by default; instruction sets, best first: {}",
        std::env::consts::ARCH,
        Vec::from_iter(sets).join(", ")
    );
    let [gpu, nvrtc, cublas, compiler] = [health::gpu, health::nvrtc, health::cublas, health::host_compiler]
        .map(|look| look().map_err(|error| error.to_string()));
    let device = if gpu.is_ok() && nvrtc.is_ok() { "cuda" } else { "cpu" };
    let findings = [
        ("cpu", Ok(cpu)),
        ("memory", Ok(health::memory())),
        ("gpu", gpu),
        ("nvrtc", nvrtc),
        ("cublas", cublas),
        ("c++", compiler),
        ("kernel_cache", cache(kernel_cache(), "set XDG_CACHE_HOME, or a GPU compiles its kernels in every run")),
        #[cfg(feature = "hub")]
        ("model_cache", cache(Some(hf_hub::resolve_cache_dir()), "set HF_HOME")),
    ];
    if args.json {
        let entry = |(name, found): (&str, Result<String, String>)| {
            (name.to_owned(), json!({"ok": found.is_ok(), "text": found.unwrap_or_else(|advice| advice)}))
        };
        let checks = Map::from_iter(findings.map(entry));
        return print_json(&json!({"version": env!("CARGO_PKG_VERSION"), "device": device, "checks": checks}));
    }
    print(format!("hipc {}, which runs on `{device}` by default\n", env!("CARGO_PKG_VERSION")))?;
    for (name, found) in findings {
        let (mark, text) = found.map_or_else(|advice| ("missing", advice), |text| ("ok", text));
        print(format!("{mark:<8} {:<13} {text}\n", name.replace('_', " ")))?;
    }
    Ok(())
}
