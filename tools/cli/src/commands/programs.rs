//! `hipc programs`: the built-in files.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, bail};
use hipc_ir::syntax::{ContainerKind, Program};
use hipc_programs::{file, libraries, names, path_of};

use crate::output::print;

/// The folders of programs, in the order in which they are shown, each with what it holds.
const FOLDERS: [(&str, &str); 8] = [
    ("classic", "Decoders with layer norms"),
    ("dense", "Dense decoders"),
    ("mixture", "Mixtures of experts"),
    ("latent", "Latent and sparse attention"),
    ("hybrid", "Recurrences and convolutions"),
    ("encoders", "Encoders, for embeddings and reranking"),
    ("towers", "Vision towers"),
    ("drafters", "Drafters, for speculation"),
];

const ABOUT_THE_MODELS: &str = "\
`hipc programs --models` writes this page from the programs. `auto` chooses a program by the `model_type` in a
checkpoint's `config.json`, or by the architecture of a GGUF file. Of a multimodal model, hipc runs the text decoder,
and for [images](images.md) its tower, if that is listed.
[Formats](formats.md) describes the containers, and [Authoring](authoring.md) says how to add a model.

`gguf` and `mlx` are listed only where a file from that format's own converter has been tried with the program. Any other
program takes an MLX file whose tensors are spelt as in `safetensors`, and refuses one that is spelt otherwise.";

/// The arguments of `hipc programs`.
#[derive(clap::Args)]
pub struct Args {
    /// A program's name or a library's path, to print that file
    name: Option<String>,
    /// Print the reference of primitives, steps and functions, as Markdown
    #[arg(long, conflicts_with = "name")]
    reference: bool,
    /// Print the model types that have a program, and what the others lack, as Markdown
    #[arg(long, conflicts_with_all = ["name", "reference"])]
    models: bool,
}

pub fn main(args: &Args) -> Result<()> {
    if args.reference {
        return Ok(print(hipc_arch::programs::reference()?)?);
    }
    if args.models {
        return Ok(print(models_page()?)?);
    }
    match &args.name {
        Some(name) => print_file(name),
        None => Ok(print(listing()?)?),
    }
}

/// The programs in one folder, by name.
fn programs_in(folder: &str) -> Result<BTreeMap<&'static str, Program>> {
    let prefix = format!("{folder}/");
    let mut programs = BTreeMap::new();
    for name in names() {
        if path_of(name).is_some_and(|path| path.starts_with(&prefix)) {
            programs.insert(name, hipc_arch::programs::load(name)?);
        }
    }
    Ok(programs)
}

/// Each list of model types that a program has, after the names of the containers that share it.
fn model_types<'a>(name: &str, program: &'a Program) -> Vec<(String, &'a [String])> {
    let tried_in_mlx: Vec<&str> =
        file("tried-in-mlx.json").and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let mut lists: Vec<(String, &[String])> = Vec::new();
    for (kind, container) in &program.containers {
        let is_only_written = *kind == ContainerKind::Gguf && container.model_types.is_empty();
        if is_only_written || (*kind == ContainerKind::Mlx && !tried_in_mlx.contains(&name)) {
            continue;
        }
        let types = container.model_types.as_slice();
        match lists.iter_mut().find(|list| list.1 == types) {
            Some((kinds, _)) => *kinds = format!("{kinds}, {kind}"),
            None => lists.push((kind.to_string(), types)),
        }
    }
    lists
}

fn print_file(name: &str) -> Result<()> {
    let Some(text) = file(name).or(file(&format!("{name}.ron"))) else {
        let known: Vec<_> = names().chain(libraries()).collect();
        bail!("there is no built-in `{name}`; there are {}", known.join(", "));
    };
    Ok(print(text)?)
}

fn listing() -> Result<String> {
    let width = names().map(str::len).max().unwrap_or(0);
    let mut text = String::new();
    for (folder, title) in FOLDERS {
        writeln!(text, "{title} ({folder}/)")?;
        for (name, program) in programs_in(folder)? {
            writeln!(text, "  {name:<width$} {}", program.doc)?;
            for (kinds, types) in model_types(name, &program) {
                writeln!(text, "  {:width$}   {kinds}: {}", "", types.join(", "))?;
            }
        }
        writeln!(text)?;
    }
    let paths: Vec<_> = libraries().collect();
    writeln!(text, "libraries: {}", paths.join(", "))?;
    Ok(text)
}

fn models_page() -> Result<String> {
    let mut page = format!("# Models\n\n{ABOUT_THE_MODELS}\n");
    for (folder, title) in FOLDERS {
        writeln!(page, "\n## {title}\n")?;
        writeln!(page, "| Program | Extends | Models | Containers and model types |\n|---|---|---|---|")?;
        for (name, program) in programs_in(folder)? {
            let link = format!("[{name}](../programs/{folder}/{name}.ron)");
            let parent = program.parent.as_deref().unwrap_or("");
            let mut lists = Vec::new();
            for (kinds, types) in model_types(name, &program) {
                lists.push(format!("{kinds}: `{}`", types.join("`, `")));
            }
            writeln!(page, "| {link} | {parent} | {} | {} |", program.doc, lists.join("<br>"))?;
        }
    }

    let unsupported = file("unsupported.json").context("the list of unsupported models is not built in")?;
    let unsupported: BTreeMap<String, String> = serde_json::from_str(unsupported)?;
    writeln!(page, "\n## Without a program\n")?;
    writeln!(page, "| Model type | What hipc lacks |\n|---|---|")?;
    for (model_type, lack) in unsupported {
        writeln!(page, "| `{model_type}` | {lack} |")?;
    }
    Ok(page)
}
