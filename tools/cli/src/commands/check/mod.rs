//! `hipc check`: types and the tensor contract, from headers alone.

mod ranks;

use anyhow::{Result, bail};
use hipc_arch::{Model, Summary};
use hipc_dispatch::Target;
use hipc_dispatch::{Compiler, Footprint, size};
use hipc_ir::encoder::Encodes;
use hipc_ir::limits;
use hipc_runtime::Loaded;
use ranks::Ranks;
use serde_json::json;

use crate::args::{BindArgs, DraftArgs, LoweringArgs, count, names_weights};
use crate::output::{print, print_json};

pub(super) const USUAL_CONTEXT: usize = 8192;

/// The arguments of `hipc check`.
#[derive(clap::Args)]
pub struct Args {
    /// A `.ron` file, a built-in program's name, or `auto`. Alone, it may also be the weights
    program: String,
    /// A checkpoint or a bare `config.json`. Without it, only the program's own text is checked
    #[arg(required_if_eq("program", "auto"))]
    weights: Option<String>,
    #[command(flatten)]
    binding: BindArgs,
    /// The context to report the memory for [default: 8192, or the model's if that is less]
    #[arg(long, value_name = "N", value_parser = count(1..=limits::CONTEXT))]
    context: Option<usize>,
    /// The device to report the memory for: `cpu`, or a GPU such as `sm_90`
    #[arg(long, default_value = "cpu")]
    target: Target,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    lowering: LoweringArgs,
    #[command(flatten)]
    draft: DraftArgs,
}

/// A program that fits its checkpoint, and the memory that it would take.
struct Checked {
    loaded: Loaded,
    /// The model with its drafter in it, if the drafter is a program.
    linked: Option<Model>,
    context: usize,
    compiler: Compiler,
    /// For each card, or for any one rank.
    memory: Vec<Footprint>,
    ranks: Option<Ranks>,
}

pub fn main(args: &Args) -> Result<()> {
    let (program, weights) = match &args.weights {
        Some(_) if names_weights(&args.program) && hipc_files::is_present(args.program.as_ref()) => {
            bail!("{}: these are weights, and the first of two arguments is the program", args.program)
        }
        Some(weights) => (args.program.as_str(), weights),
        None if names_weights(&args.program) => ("auto", &args.program),
        None => return check_text(args),
    };
    let checked = Checked::new(args, program, weights)?;
    if args.json { print_json(&checked.json(args)) } else { Ok(print(checked.text(args, weights))?) }
}

/// Checks what can be checked without a config.
fn check_text(args: &Args) -> Result<()> {
    hipc_arch::programs::load(&args.program)?;
    if args.json {
        return print_json(&json!({"program": args.program}));
    }
    Ok(print(format!("ok: {} is well formed; give weights or a config to check its shapes\n", args.program))?)
}

impl Checked {
    fn new(args: &Args, program: &str, weights: &str) -> Result<Self> {
        let loaded = args.binding.header_loader(args.context).open(program, weights)?;
        loaded.warn_of_unknown_formats(None);
        let context = match &loaded.model.graph.encodes {
            Some(Encodes::Image(tower)) => tower.most_patches,
            _ => loaded.context(args.context, 0, USUAL_CONTEXT)?,
        };
        let linked = args.draft.options().link(&loaded)?;
        let whole = linked.as_ref().unwrap_or(&loaded.model);
        let compiler = args.lowering.compiler(whole, args.target, context)?;
        let memory = compiler.footprints(context)?;
        let ranks = Ranks::of(&compiler, whole, context)?;
        Ok(Self { loaded, linked, context, compiler, memory, ranks })
    }

    fn json(&self, args: &Args) -> serde_json::Value {
        let Self { loaded, linked, context, compiler, memory: cards, ranks } = self;
        let memory = cards[0];
        let of_card =
            |card: &Footprint| json!({"weights": card.weights, "caches": card.caches, "scratch": card.scratch});
        let mut report = json!({
            "program": loaded.program,
            "container": loaded.checkpoint.kind.name(),
            "layers": loaded.model.graph.hidden.len(),
            "tensors": loaded.model.summary,
            "drafter_tensors": linked.as_ref().map(|linked| &linked.summary),
            "memory": {
                "target": args.target.to_string(),
                "context": context,
                "weights": memory.weights,
                "caches": memory.caches,
                "scratch": memory.scratch,
            },
        });
        if cards.len() > 1 {
            report["cards"] = cards.iter().map(of_card).collect();
        }
        if let Some(ranks) = ranks {
            report["cards"] = vec![of_card(&memory); compiler.options.ranks].into();
            report["tensor_parallel"] = json!(ranks);
        }
        report
    }

    fn text(&self, args: &Args, weights: &str) -> String {
        let Self { loaded, linked, context, compiler, memory, ranks } = self;
        let layers = loaded.model.graph.hidden.len();
        let tensors = loaded.model.graph.tensors.len();
        let mut text = format!("ok: {} fits {weights} ({}, {layers} layers)\n", loaded.program, loaded.checkpoint.kind);
        match &loaded.model.summary {
            Some(summary) => text += &format!("{summary}\nformats in the files:\n{}", format_table(summary)),
            None => text += &format!("{tensors} tensors are required; with a config alone, none was checked\n"),
        }
        if let Some(linked) = linked {
            let added = linked.graph.tensors.len() - tensors;
            text += &format!("the drafter fits it, with {added} tensors\n");
        }
        let heading = format!("memory on {} at a context of {context}", args.target);
        match (ranks, &memory[..]) {
            (Some(ranks), [each]) => text += &format!("{heading}, for each of {} ranks: {each}\n{ranks}", ranks.ranks),
            (_, [only]) => text += &format!("{heading}: {only}\n"),
            _ => {
                text += &format!("{heading}, with {}:\n", compiler.placement());
                for (backend, footprint) in compiler.backends().iter().zip(memory) {
                    text += &format!("  {}: {footprint}\n", backend.called);
                }
            }
        }
        text
    }
}

/// A line for each weight format, with its share of the bytes.
fn format_table(summary: &Summary) -> String {
    let total: u64 = summary.formats.iter().map(|share| share.bytes).sum();
    let mut table = String::new();
    for share in &summary.formats {
        let bytes = size(share.bytes);
        let percent = 100.0 * share.bytes as f64 / total as f64;
        table += &format!("  {:<22} {:>5} tensors {bytes:>10} {percent:>5.1}%\n", share.format, share.tensors);
    }
    table
}
