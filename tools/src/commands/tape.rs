//! `hipc tape`: what a program lowers to, and how that differs from another tape. No device is needed.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hipc_arch::Model;
use hipc_dispatch::{Compiler, nvrtc};
use hipc_ir::lower::FEW_ROWS;
use hipc_ir::tape::{Key, Target, VERSION, Verified};
use serde::{Deserialize, Serialize};
use serde_json::json;
use similar::{Algorithm, DiffTag, capture_diff_slices};

use crate::draft::DraftArgs;
use crate::load::{self, Loaded, LoweringArgs, ModelArgs, RandomArgs, count};
use crate::output::{print, print_json};

/// Far above the JSON of any tape.
const LARGEST_SAVED: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Rows in a step
    #[arg(long, value_name = "R", default_value_t = 1, value_parser = count(1..=8192))]
    rows: usize,
    /// How many of the rows want logits. Default: all of up to 16 rows, and of more only one, as in a prefill
    #[arg(long, value_name = "N", conflicts_with = "family_hash", value_parser = count(1..=8192))]
    logit_rows: Option<usize>,
    /// `cpu`, or a GPU such as `sm_90`
    #[arg(long, default_value = "cpu")]
    target: Target,
    /// Print only the tape's hash
    #[arg(long, group = "print")]
    hash: bool,
    /// Print only the hash of all the tapes that a run may use, which `run --json` reports
    #[arg(long, group = "print", conflicts_with = "rows")]
    family_hash: bool,
    /// Print only the hash, and exit with 1 unless it is this one
    #[arg(long, value_name = "H", conflicts_with_all = ["compile", "diff", "dot"])]
    expect_hash: Option<String>,
    /// Compare with a tape that `--json` saved, or with another program, and exit with 1 if they differ
    #[arg(long, value_name = "OTHER", group = "print")]
    diff: Option<String>,
    /// Draw the flow of data, in Graphviz's language
    #[arg(long, group = "print", conflicts_with = "json")]
    dot: bool,
    /// Compile the tape's kernels with NVRTC, which needs no GPU, and list their registers, shared memory and spills
    #[arg(long, group = "print")]
    compile: bool,
    /// Keep what --compile finds in the kernel cache, and compile only the kernels that are new to it
    #[arg(long, requires = "compile")]
    cached: bool,
    /// Print one JSON object. For a whole tape, that is its saved form
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    random: RandomArgs,
    #[command(flatten)]
    lowering: LoweringArgs,
    #[command(flatten)]
    draft: DraftArgs,
    /// Show the drafter's pass, in place of the target's
    #[arg(long, requires = "draft")]
    draft_pass: bool,
}

/// A tape as it is saved and compared.
#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    hash: String,
    target: String,
    rows: usize,
    logit_rows: usize,
    scratch_bytes: u64,
    launches: Vec<SavedLaunch>,
}

#[derive(Serialize, Deserialize)]
struct SavedLaunch {
    hash: String,
    kernel: String,
    layer: Option<usize>,
    step: Option<String>,
    source: Option<String>,
    text: String,
}

impl Saved {
    fn new(model: &Model, tape: &Verified) -> Self {
        let graph = &model.graph;
        let launches = tape.launches.iter().zip(tape.launch_hashes(graph)).map(|(launch, hash)| SavedLaunch {
            hash,
            kernel: tape.kernels[launch.kernel].work.name().into(),
            layer: launch.layer,
            step: launch.subject(graph).map(|id| graph.step_of(id).step.clone()),
            source: launch.subject(graph).map(|id| graph.sources.place(graph.sites[graph[id].site].span)),
            text: tape.line(graph, launch),
        });
        let Key { rows, logit_rows, .. } = tape.key;
        let target = tape.target.to_string();
        Self {
            version: VERSION,
            hash: tape.hash(graph),
            target,
            rows,
            logit_rows,
            scratch_bytes: tape.arena_bytes,
            launches: launches.collect(),
        }
    }

    fn read(path: &Path) -> Result<Self> {
        let json: serde_json::Value = serde_json::from_str(&hipc_arch::read_text(path, LARGEST_SAVED)?)
            .with_context(|| path.display().to_string())?;
        ensure!(
            json["version"].as_u64() <= Some(VERSION.into()),
            "{}: a newer hipc saved it; this one reads version {VERSION}",
            path.display()
        );
        serde_json::from_value(json)
            .with_context(|| format!("{}: not a tape that `hipc tape --json` saved", path.display()))
    }
}

impl Args {
    fn with_drafter(&self, loaded: Loaded) -> Result<Model> {
        let linked = self.draft.link(&loaded)?;
        ensure!(linked.is_some() || !self.draft_pass, "`--draft ngram` has no tape");
        Ok(linked.unwrap_or(loaded.model))
    }

    fn lower(&self, model: &Model) -> Result<(Compiler, Verified)> {
        let compiler = Compiler::new(model.graph.clone(), &*model.weights, self.lowering.options(self.target));
        let rows = self.rows;
        let wanted = self.logit_rows.unwrap_or(if rows <= FEW_ROWS { rows } else { 1 });
        ensure!(wanted <= rows, "--logit-rows is {wanted}, but --rows is only {rows}");
        let key = Key::serving(rows, wanted, false);
        let tape = compiler.tape(Key { draft: self.draft_pass, ..key })?;
        Ok((compiler, tape))
    }
}

pub fn main(args: &Args) -> Result<()> {
    let model = args.with_drafter(args.model.describe(args.random.random)?)?;
    let (compiler, tape) = args.lower(&model)?;
    let hash = if args.family_hash { compiler.family_hash()? } else { tape.hash(&model.graph) };
    let show = |text: String, json: serde_json::Value| if args.json { print_json(&json) } else { Ok(print(text)?) };
    if let Some(other) = &args.diff {
        let is_saved = Path::new(other).is_file() && !other.ends_with(".ron") || other.ends_with(".json");
        let other = if is_saved {
            Saved::read(Path::new(other))?
        } else {
            let model = args.with_drafter(
                load::bind(other, &args.model.weights, &args.model.binding)?.randomized(args.random.random),
            )?;
            Saved::new(&model, &args.lower(&model)?.1)
        };
        let same = other.hash == hash;
        let (text, changes) = changes(&other, &Saved::new(&model, &tape));
        super::concluded(
            same,
            show(text, json!({"same": same, "hash": hash, "other_hash": other.hash, "changes": changes})),
        )
    } else if args.compile {
        ensure!(args.target.is_gpu(), "--compile needs a GPU's --target, such as sm_90");
        let cache = load::kernel_cache().filter(|_| args.cached);
        let (text, kernels) = compiled(&tape, cache.as_deref())?;
        let heading =
            format!("compiled {} kernels for {}, in {} launches\n", kernels.len(), args.target, tape.launches.len());
        show(
            heading + &text,
            json!({"hash": hash, "compiled": kernels.len(), "launches": tape.launches.len(), "kernels": kernels}),
        )
    } else if args.hash || args.family_hash || args.expect_hash.is_some() {
        let printed = show(format!("{hash}\n"), json!({"hash": hash}));
        let expected = args.expect_hash.as_deref().map_or(hash.as_str(), str::trim);
        ensure!(
            expected.eq_ignore_ascii_case(&hash),
            "the tape has changed: its hash is {hash}, not {expected}; `--diff` shows how"
        );
        printed
    } else if args.dot {
        Ok(print(tape.dot(&model.graph))?)
    } else {
        show(format!("{}hash {hash}\n", tape.text(&model.graph)), json!(Saved::new(&model, &tape)))
    }
}

/// Compiles a tape's kernels, and says what each takes, as text and as JSON.
fn compiled(tape: &Verified, cache: Option<&Path>) -> Result<(String, Vec<serde_json::Value>)> {
    let mut text = "kernel        launches  threads  registers  shared bytes  spilled bytes\n".to_owned();
    let mut kernels = Vec::new();
    let resources = nvrtc::resources(&tape.kernels, tape.target, cache)?;
    for (at, found) in resources.into_iter().enumerate() {
        let Some(nvrtc::Resources { registers, spilled_bytes, stack_bytes, threads, shared_bytes }) = found else {
            continue;
        };
        let name = tape.kernels[at].work.name();
        let launches = tape.launches.iter().filter(|launch| launch.kernel.0 == at).count();
        text +=
            &format!("{name:<12} {launches:>9} {threads:>8} {registers:>10} {shared_bytes:>13} {spilled_bytes:>14}\n");
        kernels.push(json!({
            "kernel": name, "launches": launches, "threads": threads, "registers": registers,
            "shared_bytes": shared_bytes, "spilled_bytes": spilled_bytes, "stack_bytes": stack_bytes,
        }));
    }
    Ok((text, kernels))
}

/// The launches that only the old tape has, and those that only the new one has, as text and as JSON.
fn changes(old: &Saved, new: &Saved) -> (String, Vec<serde_json::Value>) {
    let [old_hashes, new_hashes] =
        [old, new].map(|tape| Vec::from_iter(tape.launches.iter().map(|launch| &launch.hash)));
    let mut lines = String::new();
    let mut changes = Vec::new();
    let mut first = None;
    for (_, removed, added) in capture_diff_slices(Algorithm::Myers, &old_hashes, &new_hashes)
        .iter()
        .map(|op| op.as_tag_tuple())
        .filter(|op| op.0 != DiffTag::Equal)
    {
        let place = |launch: &SavedLaunch| {
            launch.layer.map_or("outside the layers".into(), |layer| format!("layer {layer}"))
                + &launch.step.as_ref().map_or(String::new(), |step| format!(", {step}"))
        };
        let leading = if added.is_empty() { &old.launches[removed.start] } else { &new.launches[added.start] };
        first = first.or(Some(place(leading)));
        lines += &format!("@@ {} {}\n", place(leading), leading.source.as_deref().unwrap_or_default());
        for (sign, tape, range) in [('-', old, removed.clone()), ('+', new, added.clone())] {
            lines.extend(
                range.map(|at| format!("{sign}{at:5}  {}  [{:.8}]\n", tape.launches[at].text, tape.launches[at].hash)),
            );
        }
        changes.push(json!({"old_at": removed.start, "new_at": added.start, "removed": old.launches[removed], "added": new.launches[added]}));
    }
    let heading = match first {
        _ if old.hash == new.hash => format!("ok: the same {} launches, hash {}", new.launches.len(), new.hash),
        _ if (&old.target, old.rows) != (&new.target, new.rows) => format!(
            "the other tape is for {} at {} rows, and this one for {} at {}",
            old.target, old.rows, new.target, new.rows
        ),
        _ if old.logit_rows != new.logit_rows => {
            format!(
                "the other tape gives logits for {} of its rows, and this one for {}",
                old.logit_rows, new.logit_rows
            )
        }
        Some(place) => {
            format!("{place}: the tapes first differ here, of {} places (- is the other, + is this one)", changes.len())
        }
        None => "the tapes have the same launches, but pass other buffers between them".into(),
    };
    (format!("{heading}\n{lines}"), changes)
}
