//! `hipc tape`: what a program lowers to. No device is needed.

use anyhow::{Result, ensure};
use hipc_dispatch::{Compiler, nvrtc};
use hipc_ir::lower::{FEW_ROWS, Options};
use hipc_ir::tape::{Key, Target, VERSION};
use serde_json::json;

use crate::load::{ModelArgs, RandomArgs, count};
use crate::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Rows in a step. Up to 16 all want logits, as in verify; of more, only one does, as in prefill
    #[arg(long, value_name = "R", default_value_t = 1, value_parser = count(1..=8192))]
    rows: usize,
    /// `cpu`, or a GPU such as `sm_90`
    #[arg(long, default_value = "cpu")]
    target: Target,
    /// Lower as `run --exact` does
    #[arg(long)]
    exact: bool,
    /// Print only the tape's hash
    #[arg(long, group = "print")]
    hash: bool,
    /// Print only the hash of all the tapes that a run may use, which `run --json` reports
    #[arg(long, group = "print", conflicts_with = "rows")]
    family_hash: bool,
    /// Compile the tape's kernels with NVRTC, which needs no GPU
    #[arg(long, group = "print")]
    compile: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    random: RandomArgs,
}

pub fn main(args: &Args) -> Result<()> {
    let model = args.model.describe(args.random.random)?.model;
    let compiler =
        Compiler::new(model.graph.clone(), &*model.weights, Options { exact: args.exact, ..Options::new(args.target) });
    let tape = compiler.tape(Key::serving(args.rows, if args.rows <= FEW_ROWS { args.rows } else { 1 }, false))?;
    let hash = if args.family_hash { compiler.family_hash()? } else { tape.hash(&model.graph) };
    if args.compile {
        ensure!(args.target.is_gpu(), "--compile needs a GPU's --target, such as sm_90");
        let kernels = nvrtc::check(&tape.kernels, args.target)?;
        let text = format!("compiled {kernels} kernels for {}\n", args.target);
        return if args.json { print_json(&json!({"hash": hash, "compiled": kernels})) } else { Ok(print(text)?) };
    }
    match (args.hash || args.family_hash, args.json) {
        (true, true) => print_json(&json!({"hash": hash})),
        (true, false) => Ok(print(hash + "\n")?),
        (false, false) => Ok(print(format!("{}hash {hash}\n", tape.text(&model.graph)))?),
        (false, true) => {
            let tensors: Vec<_> = model.graph.tensors.iter().map(|tensor| &tensor.name).collect();
            let mut object = json!({"version": VERSION, "hash": hash, "tensors": tensors});
            if let (Some(object), serde_json::Value::Object(tape)) =
                (object.as_object_mut(), serde_json::to_value(&*tape)?)
            {
                object.extend(tape);
            }
            print_json(&object)
        }
    }
}
