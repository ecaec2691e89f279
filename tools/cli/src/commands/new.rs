//! `hipc new`: a starting program for a checkpoint.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use hipc_arch::{Checkpoint, Survey};
use hipc_ir::syntax::ContainerKind;
use hipc_runtime::Need;

use crate::args::BindArgs;
use crate::output::{OutputFile, print};

/// The arguments of `hipc new`.
#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint, or a bare `config.json`
    weights: String,
    /// The file to write, which must not exist [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn main(args: &Args) -> Result<()> {
    if let Some(out) = &args.out {
        ensure!(!out.exists(), "{}: it exists already", out.display());
    }
    let checkpoint = BindArgs::default().loader(None).locate(&args.weights, Need::Headers)?.open()?;
    let survey = Survey::nearest(&checkpoint)?;
    let lines = report(&survey);
    let mut text = String::new();
    for line in &lines {
        text += &format!("// {line}\n");
    }
    text += &variant(survey.program, &checkpoint);

    let Some(out) = &args.out else { return Ok(print(text)?) };
    let mut file = OutputFile::create(out)?;
    file.write(text.as_bytes())?;
    file.finish()?;
    Ok(print(format!("wrote {}\n{}\n", out.display(), lines.join("\n")))?)
}

/// A program that extends a built-in one, and so far differs from it only in its model type.
fn variant(parent: &str, checkpoint: &Checkpoint) -> String {
    let model_type = checkpoint.model_types.first().map(|own| format!("{own:?}"));
    let doc = model_type.as_deref().unwrap_or("\"\"");
    let types = model_type.as_deref().unwrap_or("");
    // A program's `mlx` follows from its `safetensors`.
    let kind = if checkpoint.kind == ContainerKind::Mlx { ContainerKind::Safetensors } else { checkpoint.kind };
    format!(
        "Program(
    version: 1,
    doc: {doc},
    extends: {parent:?}, // `hipc programs {parent}` prints it
    replace: {{}},

    {kind}: (
        model_types: [{types}],
        config: {{}},
    ),
)
"
    )
}

/// The lines that say what is left to do.
fn report(survey: &Survey) -> Vec<String> {
    let refusal = survey.refusal.as_deref().unwrap_or_default();
    let errors: Vec<String> =
        refusal.lines().filter_map(|line| line.strip_prefix("error: ")).map(str::to_owned).collect();
    let sections = [
        ("It cannot be expanded yet, so tensors were not compared; `hipc check` shows where:", errors),
        ("Its requirements that the config does not meet:", survey.requirements.clone()),
        ("Tensors that no step uses:", folded(&survey.unexpected)),
        ("Tensors that the steps need:", folded(&survey.unmet)),
        ("Config keys that it does not read:", survey.keys.clone()),
    ];
    let mut lines = vec![format!("Started from the built-in `{}`.", survey.program)];
    for (title, entries) in sections {
        if entries.is_empty() {
            continue;
        }
        lines.push(title.into());
        for entry in entries {
            // A name from the checkpoint must not end the comment that it stands in.
            lines.push(format!("  {}", entry.replace(char::is_control, " ")));
        }
    }
    lines.push(
        "Names and shapes cannot show a difference in the mathematics: check the result with `hipc diff`.".into(),
    );
    lines
}

/// Lines that differ only in a layer's or an expert's number, as one.
fn folded(lines: &[String]) -> Vec<String> {
    let mut counts = BTreeMap::<String, usize>::new();
    for line in lines {
        let segments: Vec<&str> =
            line.split('.').map(|segment| if segment.parse::<usize>().is_ok() { "*" } else { segment }).collect();
        *counts.entry(segments.join(".")).or_default() += 1;
    }
    counts.into_iter().map(|(line, count)| if count > 1 { format!("{line} (x{count})") } else { line }).collect()
}
