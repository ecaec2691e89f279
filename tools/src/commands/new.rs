//! `hipc new`: a starting program for a checkpoint.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hipc_arch::{Checkpoint, Survey, programs};

use crate::load::locate;
use crate::output::{OutputFile, print};

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint, or a bare `config.json`
    weights: String,
    /// The file to write, which must not exist [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
}

/// Lines that differ only in a layer's or an expert's number, as one.
fn folded(lines: &[String]) -> Vec<String> {
    let mut counts = BTreeMap::<String, usize>::new();
    for line in lines {
        let segments = line.split('.').map(|segment| if segment.parse::<usize>().is_ok() { "*" } else { segment });
        *counts.entry(Vec::from_iter(segments).join(".")).or_default() += 1;
    }
    counts.into_iter().map(|(line, count)| if count > 1 { format!("{line} (x{count})") } else { line }).collect()
}

fn report(survey: &Survey) -> Vec<String> {
    let refusal = Vec::from_iter(
        survey
            .refusal
            .iter()
            .flat_map(|report| report.lines().filter_map(|line| line.strip_prefix("error: ")).map(str::to_owned)),
    );
    let sections = [
        ("It cannot be expanded yet, so tensors were not compared; `hipc check` shows where:", refusal),
        ("Tensors that no step uses:", folded(&survey.unexpected)),
        ("Tensors that the steps need:", folded(&survey.unmet)),
        ("Config keys that it does not read:", survey.keys.clone()),
    ];
    let mut lines = vec![format!("Started from the built-in `{}`.", survey.program)];
    for (title, entries) in sections.into_iter().filter(|section| !section.1.is_empty()) {
        lines.push(title.into());
        // A name from the checkpoint must not end the comment that it stands in.
        lines.extend(entries.iter().map(|entry| format!("  {}", entry.replace(char::is_control, " "))));
    }
    lines.push(
        "Names and shapes cannot show a difference in the mathematics: check the result with `hipc diff`.".into(),
    );
    lines
}

pub fn main(args: &Args) -> Result<()> {
    args.out.iter().try_for_each(|out| {
        ensure!(!out.exists(), "{}: it exists already", out.display());
        Ok(())
    })?;
    let checkpoint = Checkpoint::open(&locate(&args.weights)?)?;
    let survey = Survey::nearest(&checkpoint)?;
    let program = programs::load(survey.program)?;
    let lines = report(&survey);
    let mut text =
        hipc_programs::file(&format!("{}.ron", survey.program)).context("a built-in program has a file")?.to_owned();
    let own_type = checkpoint.model_types.first().map(|name| format!("{name:?}")).unwrap_or_default();
    text.replace_range(program.containers[&checkpoint.kind].types_range(), &format!("[{own_type}]"));
    let text = text.replacen(&format!("{:?}", program.doc), if own_type.is_empty() { "\"\"" } else { &own_type }, 1);
    let text = String::from_iter(lines.iter().map(|line| format!("// {line}\n"))) + &text;
    let Some(out) = &args.out else { return Ok(print(text)?) };
    let mut file = OutputFile::create(out)?;
    file.write(text.as_bytes())?;
    file.finish()?;
    Ok(print(format!("wrote {}\n{}\n", out.display(), lines.join("\n")))?)
}
