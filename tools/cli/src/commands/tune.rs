//! `hipc tune`: times a GPU's settings that change no bit, and keeps the best for this card and this model.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hipc_dispatch::tune::{self, Batch, Stopwatch, Tuned};
use hipc_dispatch::{DeviceKind, Engine, FEW_ROWS, Knob, Settings, Tuning};
use hipc_ir::limits;
use serde_json::{Map, Value, json};

use crate::args::{DeviceArgs, ModelArgs, RandomArgs, count};
use crate::output::{print, print_json, settings_progress};

const USUAL_DEPTH: usize = 4096;
const USUAL_PROMPT: usize = 2048;
/// Rows that take the tiled matmul, as a short turn or many decoding sequences do.
const SHORT_TURN: usize = 2 * FEW_ROWS;

/// The arguments of `hipc tune`.
#[derive(clap::Args)]
#[command(after_help = "It needs a GPU that can run the model, and never falls back to the CPU.")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Tokens in the cache before each timed batch [default: 4096, or half of a shorter context]
    #[arg(long, value_name = "N", value_parser = count(1..=limits::CONTEXT))]
    depth: Option<usize>,
    /// Rows of the timed prefill, up to one batch [default: 2048, or what a shorter context has left]
    #[arg(long, value_name = "N", value_parser = count(1..=limits::CONTEXT))]
    prompt: Option<usize>,
    /// Timed runs of each batch; the fastest counts
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count(1..=1000))]
    repeat: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    random: RandomArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

/// What `hipc tune` reports.
struct Report {
    device: String,
    depth: usize,
    batches: Vec<Batch>,
    defaults: Tuning,
    tuned: Tuned,
    file: PathBuf,
}

pub fn main(args: &Args) -> Result<()> {
    let mut settings = Settings { sequences: 2, ..args.device.settings(1) };
    let is_gpu = !matches!(settings.device, DeviceKind::Cpu | DeviceKind::Reference);
    ensure!(is_gpu, "only a GPU has settings to tune: use `--device cuda`");
    // Falling back to the CPU would leave nothing to tune.
    if settings.device == DeviceKind::Best {
        settings.device = DeviceKind::Cuda;
    }

    let loaded = args.model.load(args.random.random, &args.device)?;
    let room =
        loaded.context(args.device.context, 2, args.depth.unwrap_or(0) + args.prompt.unwrap_or(0) + 2 * USUAL_DEPTH)?;
    let left_by = |taken: usize| room.saturating_sub(taken).max(1);
    let depth = args.depth.unwrap_or(USUAL_DEPTH.min(args.prompt.map_or(room / 2, left_by)));
    let prompt = args.prompt.unwrap_or(USUAL_PROMPT.min(left_by(depth)));
    settings.context = loaded.context(args.device.context, depth + prompt, 0)?;
    let mut engine = loaded.engine(&settings)?;
    let tokens = loaded.random_tokens(depth + prompt);
    let (past, tokens) = tokens.split_at(depth);
    let report = measure(args, &mut engine, past, tokens)?;
    if args.json { print_json(&report.json()) } else { Ok(print(report.text())?) }
}

fn measure(args: &Args, engine: &mut Engine, past: &[u32], tokens: &[u32]) -> Result<Report> {
    let current = engine.tuning().context("this device has no settings to tune")?;
    // A folder that cannot be written must fail before the search, and not after it.
    engine.keep_tuning(current)?;
    let defaults = Tuning::default_for(current.card);
    let most_rows = tokens.len().min(engine.batch_rows());
    let batches = [("decode", 1), ("short turn", SHORT_TURN), ("prefill", most_rows)];
    let mut batches = Vec::from(batches.map(|(name, rows)| Batch { name, rows: rows.min(most_rows) }));
    batches.dedup_by_key(|batch| batch.rows);

    let mut stopwatch = Stopwatch::new(engine, past, tokens, &batches, args.repeat)?;
    let bar = settings_progress("tuning", tune::candidates());
    let tuned = tune::search(defaults, &mut stopwatch, || bar.inc(1))?;
    let file = engine.keep_tuning(tuned.tuning)?;
    Ok(Report { device: engine.name().to_owned(), depth: past.len(), batches, defaults, tuned, file })
}

impl Report {
    fn json(&self) -> Value {
        let Tuned { tuning, tried, default_seconds, tuned_seconds } = &self.tuned;
        let knobs = |tuning: Tuning| Map::from_iter(Knob::ALL.map(|knob| (knob.name.into(), knob.of(tuning).into())));
        let batches = self.batches.iter().enumerate().map(|(nth, Batch { name, rows })| {
            json!({ "name": name, "rows": rows, "default_s": default_seconds[nth], "tuned_s": tuned_seconds[nth] })
        });
        let tried = tried.iter().map(|tried| {
            json!({ "setting": tried.knob.name, "value": tried.value, "ratios": tried.ratios, "kept": tried.is_kept })
        });
        json!({
            "device": self.device,
            "multiprocessors": tuning.card.multiprocessors,
            "depth": self.depth,
            "batches": Vec::from_iter(batches),
            "defaults": knobs(self.defaults),
            "settings": knobs(*tuning),
            "tried": Vec::from_iter(tried),
            "file": self.file.display().to_string(),
        })
    }

    fn text(&self) -> String {
        let Tuned { tuning, default_seconds, tuned_seconds, .. } = &self.tuned;
        let mut text = format!("{}, with {} multiprocessors\n", self.device, tuning.card.multiprocessors);
        _ = writeln!(text, "\n{:24}{:>10}{:>10}", "setting", "default", "kept");
        for knob in Knob::ALL {
            _ = writeln!(text, "{:24}{:>10}{:>10}", knob.name, knob.of(self.defaults), knob.of(*tuning));
        }
        _ = writeln!(text, "\n{:24}{:>10}{:>10}", format!("ms at depth {}", self.depth), "default", "kept");
        for (nth, Batch { name, rows }) in self.batches.iter().enumerate() {
            let batch = if *rows == 1 { name.to_string() } else { format!("{name} of {rows}") };
            _ = writeln!(text, "{batch:24}{:>10.2}{:>10.2}", 1e3 * default_seconds[nth], 1e3 * tuned_seconds[nth]);
        }
        _ = writeln!(text, "\nkept in {}", self.file.display());
        text
    }
}
