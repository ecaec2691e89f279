//! `hipc tape`: what a program lowers to, and how that differs from another tape. No device is needed.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hipc_arch::Model;
use hipc_dispatch::FEW_ROWS;
use hipc_dispatch::Target;
use hipc_dispatch::{Compiler, nvrtc};
use hipc_ir::graph::Graph;
use hipc_ir::tape::{Key, VERSION, Verified};
use hipc_runtime::{Loaded, kernel_cache};
use serde::{Deserialize, Serialize};
use serde_json::json;
use similar::{Algorithm, DiffTag, capture_diff_slices};

use super::check::USUAL_CONTEXT;
use crate::args::{DraftArgs, LoweringArgs, ModelArgs, RandomArgs, count};
use crate::output::{print, print_json};

/// Far above the JSON of any tape.
const LARGEST_SAVED: u64 = 256 << 20;

/// The arguments of `hipc tape`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Rows in a batch
    #[arg(long, value_name = "R", default_value_t = 1, value_parser = count(1..=8192))]
    rows: usize,
    /// How many of the rows want logits. Default: all of up to 16 rows, and of more only one, as in a prefill
    #[arg(long, value_name = "N", conflicts_with = "family_hash", value_parser = count(1..=8192))]
    logit_rows: Option<usize>,
    /// `cpu`, or a GPU such as `sm_90`
    #[arg(long, default_value = "cpu")]
    target: Target,
    /// The context of a run, for a model whose RoPE depends on that
    #[arg(long, value_name = "N", value_parser = count(1..=hipc_ir::limits::CONTEXT))]
    context: Option<usize>,
    /// Print only the tape's hash
    #[arg(long, group = "print")]
    hash: bool,
    /// Print only the hash of all the tapes that a run may use, which `run --json` reports
    #[arg(long, group = "print", conflicts_with = "rows")]
    family_hash: bool,
    /// Print only the hash, and exit with 1 unless it is this one
    #[arg(long, value_name = "H", conflicts_with_all = ["compile", "diff", "dot", "graph"])]
    expect_hash: Option<String>,
    /// Compare with a tape that `--json` saved, or with another program, and exit with 1 if they differ
    #[arg(long, value_name = "OTHER", group = "print")]
    diff: Option<String>,
    /// Draw the flow of data, in Graphviz's language
    #[arg(long, group = "print", conflicts_with = "json")]
    dot: bool,
    /// Print the graph of primitives that the program expands to. With --tensor-parallel, the one that each rank runs
    #[arg(long, group = "print", conflicts_with_all = ["json", "draft_pass"])]
    graph: bool,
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
    /// Show the drafter's tape, in place of the target's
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

/// One launch of a saved tape, with the place in the program that it comes from.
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
    fn new(graph: &Graph, tape: &Verified) -> Self {
        let launches = tape.launches.iter().zip(tape.launch_hashes(graph)).map(|(launch, hash)| SavedLaunch {
            hash,
            kernel: tape.kernels[launch.kernel].work.name().into(),
            layer: launch.layer,
            step: launch.subject(graph).map(|id| graph.step_of(id).step.clone()),
            source: launch.subject(graph).map(|id| graph.sources.place(graph.sites[graph[id].site].span)),
            text: tape.line(graph, launch),
        });
        let Key { rows, logit_rows, .. } = tape.key;
        let target = tape.target().to_owned();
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
        let text = hipc_arch::read_text(path, LARGEST_SAVED)?;
        let json: serde_json::Value = serde_json::from_str(&text).with_context(|| path.display().to_string())?;
        ensure!(
            json["version"].as_u64().is_none_or(|version| version <= u64::from(VERSION)),
            "{}: a newer hipc saved it; this one reads version {VERSION}",
            path.display()
        );
        serde_json::from_value(json)
            .with_context(|| format!("{}: not a tape that `hipc tape --json` saved", path.display()))
    }
}

impl SavedLaunch {
    /// Its layer and its step, in words.
    fn place(&self) -> String {
        let layer = match self.layer {
            Some(layer) => format!("layer {layer}"),
            None => "outside the layers".to_owned(),
        };
        match &self.step {
            Some(step) => format!("{layer}, {step}"),
            None => layer,
        }
    }
}

/// A stretch of launches that only the old tape has, and those that the new tape has in their place.
struct Change {
    removed: Range<usize>,
    added: Range<usize>,
}

impl Args {
    fn with_drafter(&self, loaded: Loaded) -> Result<Model> {
        let linked = self.draft.options().link(&loaded)?;
        ensure!(linked.is_some() || !self.draft_pass, "`--draft ngram` has no tape");
        Ok(linked.unwrap_or(loaded.model))
    }

    /// Layers are dealt out as `hipc check` does.
    fn compiler(&self, model: &Model) -> Result<Compiler> {
        let usual_context = model.graph.context.unwrap_or(USUAL_CONTEXT).min(USUAL_CONTEXT);
        self.lowering.compiler(model, self.target, self.context.unwrap_or(usual_context))
    }

    fn lower(&self, model: &Model) -> Result<(Compiler, Verified)> {
        let compiler = self.compiler(model)?;
        let rows = self.rows;
        let wanted = self.logit_rows.unwrap_or(if rows <= FEW_ROWS { rows } else { 1 });
        ensure!(wanted <= rows, "--logit-rows is {wanted}, but --rows is only {rows}");
        let key = Key::serving(rows, wanted, false);
        let tape = compiler.tape(Key { draft: self.draft_pass, ..key })?;
        Ok((compiler, tape))
    }

    /// The tape that `--diff` names: a saved one, or that of another program for the same weights and flags.
    fn other_tape(&self, other: &str) -> Result<Saved> {
        let path = Path::new(other);
        let is_saved = other.ends_with(".json") || (path.is_file() && !other.ends_with(".ron"));
        if is_saved {
            return Saved::read(path);
        }
        let loaded = self.model.binding.header_loader(self.context).open(other, &self.model.name.weights)?;
        let model = self.with_drafter(loaded.randomized(self.random.random))?;
        let (compiler, tape) = self.lower(&model)?;
        Ok(Saved::new(compiler.tape_graph(), &tape))
    }

    /// Prints whichever form was asked for.
    fn show(&self, text: &str, json: &serde_json::Value) -> Result<()> {
        if self.json { print_json(json) } else { Ok(print(text)?) }
    }
}

pub fn main(args: &Args) -> Result<()> {
    let model = args.with_drafter(args.model.describe(args.random.random, args.context)?)?;
    if args.graph {
        return Ok(print(args.compiler(&model)?.tape_graph().text())?);
    }
    let (compiler, tape) = args.lower(&model)?;
    let graph = compiler.tape_graph();
    let hash = if args.family_hash { compiler.family_hash()? } else { tape.hash(graph) };
    if let Some(other) = &args.diff {
        show_diff(args, &args.other_tape(other)?, &Saved::new(graph, &tape))
    } else if args.compile {
        show_compiled(args, &tape, &hash)
    } else if args.hash || args.family_hash || args.expect_hash.is_some() {
        show_hash(args, &hash)
    } else if args.dot {
        Ok(print(tape.dot(graph))?)
    } else {
        let text = format!("{}hash {hash}\n", tape.text(graph));
        args.show(&text, &json!(Saved::new(graph, &tape)))
    }
}

/// A hash other than `--expect-hash` is an error, even if nobody reads what is printed.
fn show_hash(args: &Args, hash: &str) -> Result<()> {
    let printed = args.show(&format!("{hash}\n"), &json!({"hash": hash}));
    if let Some(expected) = args.expect_hash.as_deref().map(str::trim) {
        ensure!(
            expected.eq_ignore_ascii_case(hash),
            "the tape has changed: its hash is {hash}, not {expected}; `--diff` shows how"
        );
    }
    printed
}

/// Compiles a tape's kernels, and says what each takes.
fn show_compiled(args: &Args, tape: &Verified, hash: &str) -> Result<()> {
    ensure!(!args.target.is_host(), "--compile needs a GPU's --target, such as sm_90");
    let cache = if args.cached { kernel_cache() } else { None };
    let resources = nvrtc::resources(tape, args.target, cache.as_deref())?;
    let mut table = "kernel        launches  threads  registers  shared bytes  spilled bytes\n".to_owned();
    let mut kernels = Vec::new();
    for (at, found) in resources.into_iter().enumerate() {
        let Some(nvrtc::Resources { registers, spilled_bytes, stack_bytes, threads, shared_bytes }) = found else {
            continue;
        };
        let name = tape.kernels[at].work.name();
        let launches = tape.launches.iter().filter(|launch| launch.kernel.0 == at).count();
        table +=
            &format!("{name:<12} {launches:>9} {threads:>8} {registers:>10} {shared_bytes:>13} {spilled_bytes:>14}\n");
        kernels.push(json!({
            "kernel": name,
            "launches": launches,
            "threads": threads,
            "registers": registers,
            "shared_bytes": shared_bytes,
            "spilled_bytes": spilled_bytes,
            "stack_bytes": stack_bytes,
        }));
    }
    let compiled = kernels.len();
    let launches = tape.launches.len();
    let text = format!("compiled {compiled} kernels for {}, in {launches} launches\n{table}", args.target);
    args.show(&text, &json!({"hash": hash, "compiled": compiled, "launches": launches, "kernels": kernels}))
}

/// Lists the launches that only the `old` tape has, and those that only the `new` one has. Fails if the tapes differ.
fn show_diff(args: &Args, old: &Saved, new: &Saved) -> Result<()> {
    let changes = changes(old, new);
    let mut text = format!("{}\n", diff_heading(old, new, &changes));
    let mut listed = Vec::new();
    for change in &changes {
        text += &change.text(old, new);
        listed.push(change.json(old, new));
    }
    let same = old.hash == new.hash;
    let json = json!({"same": same, "hash": new.hash, "other_hash": old.hash, "changes": listed});
    super::concluded(same, args.show(&text, &json))
}

fn changes(old: &Saved, new: &Saved) -> Vec<Change> {
    let old_hashes: Vec<_> = old.launches.iter().map(|launch| &launch.hash).collect();
    let new_hashes: Vec<_> = new.launches.iter().map(|launch| &launch.hash).collect();
    let mut changes = Vec::new();
    for op in capture_diff_slices(Algorithm::Myers, &old_hashes, &new_hashes) {
        let (tag, removed, added) = op.as_tag_tuple();
        if tag != DiffTag::Equal {
            changes.push(Change { removed, added });
        }
    }
    changes
}

/// The broadest way in which two tapes differ, in one line.
fn diff_heading(old: &Saved, new: &Saved, changes: &[Change]) -> String {
    if old.hash == new.hash {
        return format!("ok: the same {} launches, hash {}", new.launches.len(), new.hash);
    }
    if old.target != new.target || old.rows != new.rows {
        return format!(
            "the other tape is for {} at {} rows, and this one for {} at {}",
            old.target, old.rows, new.target, new.rows
        );
    }
    if old.logit_rows != new.logit_rows {
        return format!(
            "the other tape gives logits for {} of its rows, and this one for {}",
            old.logit_rows, new.logit_rows
        );
    }
    let Some(first) = changes.first() else {
        return "the tapes have the same launches, but pass other buffers between them".into();
    };
    let place = first.leading(old, new).place();
    format!("{place}: the tapes first differ here, of {} places (- is the other, + is this one)", changes.len())
}

impl Change {
    /// The launch that says where the change is: the first that was added, or else the first that was removed.
    fn leading<'a>(&self, old: &'a Saved, new: &'a Saved) -> &'a SavedLaunch {
        if self.added.is_empty() { &old.launches[self.removed.start] } else { &new.launches[self.added.start] }
    }

    fn text(&self, old: &Saved, new: &Saved) -> String {
        let leading = self.leading(old, new);
        let mut text = format!(" {} {}\n", leading.place(), leading.source.as_deref().unwrap_or_default());
        for (sign, tape, range) in [('-', old, self.removed.clone()), ('+', new, self.added.clone())] {
            for at in range {
                let launch = &tape.launches[at];
                text += &format!("{sign}{at:5}  {}  [{:.8}]\n", launch.text, launch.hash);
            }
        }
        text
    }

    fn json(&self, old: &Saved, new: &Saved) -> serde_json::Value {
        json!({
            "old_at": self.removed.start,
            "new_at": self.added.start,
            "removed": old.launches[self.removed.clone()],
            "added": new.launches[self.added.clone()],
        })
    }
}
