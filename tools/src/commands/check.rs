//! `hipc check`: types and the tensor contract, from headers alone.

use anyhow::Result;
use hipc_dispatch::{Compiler, size};
use hipc_ir::limits;

use hipc_ir::tape::Target;

use crate::draft::DraftArgs;
use crate::load::{self, BindArgs, LoweringArgs, count};
use crate::output::{print, print_json};

const USUAL_CONTEXT: usize = 8192;

#[derive(clap::Args)]
pub struct Args {
    /// A `.ron` file, a built-in program's name, or `auto`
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

pub fn main(args: &Args) -> Result<()> {
    let Some(weights) = &args.weights else {
        hipc_arch::programs::load(&args.program)?;
        let verdict = format!("ok: {} is well formed; give weights or a config to check its shapes\n", args.program);
        return if args.json { print_json(&serde_json::json!({"program": args.program})) } else { Ok(print(verdict)?) };
    };
    let loaded = load::bind(&args.program, weights, &args.binding)?;
    loaded.warn_of_unknown_formats(None);
    let model = &loaded.model;
    let context = loaded.context(args.context, 0, USUAL_CONTEXT)?;
    let linked = args.draft.link(&loaded)?;
    let whole = linked.as_ref().unwrap_or(model);
    let compiler = Compiler::new(whole.graph.clone(), &*whole.weights, args.lowering.options(args.target));
    let memory = compiler.footprint(context)?;
    if args.json {
        return print_json(&serde_json::json!({
            "program": loaded.program,
            "container": loaded.checkpoint.kind.name(),
            "layers": model.graph.hidden.len(),
            "tensors": model.summary,
            "drafter_tensors": linked.as_ref().map(|linked| &linked.summary),
            "memory": {"target": args.target, "context": context, "weights": memory.weights, "caches": memory.caches, "scratch": memory.scratch},
        }));
    }
    print(format!(
        "ok: {} fits {weights} ({}, {} layers)\n",
        loaded.program,
        loaded.checkpoint.kind,
        model.graph.hidden.len()
    ))?;
    match &model.summary {
        None => print(format!(
            "{} tensors are required; with a config alone, none was checked\n",
            model.graph.tensors.len()
        ))?,
        Some(summary) => {
            print(format!("{summary}\nformats in the files:\n"))?;
            let total: u64 = summary.formats.iter().map(|share| share.bytes).sum();
            for share in &summary.formats {
                let percent = 100.0 * share.bytes as f64 / total as f64;
                print(format!(
                    "  {:<22} {:>5} tensors {:>10} {percent:>5.1}%\n",
                    share.format,
                    share.tensors,
                    size(share.bytes)
                ))?;
            }
        }
    }
    if let Some(linked) = &linked {
        let tensors = linked.graph.tensors.len() - model.graph.tensors.len();
        print(format!("the drafter fits it, with {tensors} tensors\n"))?;
    }
    Ok(print(format!("memory on {} at a context of {context}: {memory}\n", args.target))?)
}
