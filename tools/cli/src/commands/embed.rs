//! `hipc embed`: the vectors of texts, the scores of documents for a query, or the rows that a tower makes of images.

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use hipc_dispatch::Input;
use hipc_runtime::{Embedder, Loader, Sort, Text, Vision};
use serde::Serialize;

use crate::args::{DeviceArgs, ModelArgs, SelfCheckArgs, TowerArgs};
use crate::input::{name_of, read_image, read_lines};
use crate::output::{print, print_json, step_progress};

/// The arguments of `hipc embed`.
#[derive(clap::Args)]
#[command(group = ArgGroup::new("inputs").args(["prompt", "prompt_file", "image"]).required(true).multiple(true))]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// A text; may be repeated
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// A file with a text on each line, or `-` for stdin. They follow those of -p
    #[arg(short = 'f', long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// Give each text's score for this query, in place of its vector
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    query: Option<String>,
    /// Cut a text that is too long, in place of refusing it
    #[arg(long)]
    truncate: bool,
    /// Put this one of the checkpoint's prompts before each text, such as `query` [default: the checkpoint's own]
    #[arg(long, value_name = "NAME", conflicts_with = "query")]
    prompt_name: Option<String>,
    /// Give the rows that the model's tower makes of an image; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_file", "query", "truncate", "prompt_name"])]
    image: Vec<PathBuf>,
    /// Print one JSON object in place of a line for each vector
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    tower: TowerArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    self_check: SelfCheckArgs,
}

/// What `--json` prints.
#[derive(Default, Serialize)]
struct Report {
    #[serde(skip_serializing_if = "Option::is_none")]
    embeddings: Option<Vec<Vec<f32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scores: Option<Vec<f32>>,
    /// The height and the width of each picture that the images have become.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tiles: Vec<[usize; 2]>,
    /// The tokens of the texts, or those that the images take in a prompt.
    tokens: usize,
    timings: Timings,
}

/// In seconds. The second includes tokenizing, or decoding images.
#[derive(Default, Serialize)]
struct Timings {
    load_s: f64,
    embed_s: f64,
}

pub fn main(args: &Args) -> Result<()> {
    let report = if args.image.is_empty() { args.of_texts()? } else { args.of_images()? };
    if args.json {
        return print_json(&report);
    }
    let scores = report.scores.iter().flat_map(|scores| scores.chunks(1));
    let mut lines = String::new();
    for numbers in report.embeddings.iter().flatten().map(Vec::as_slice).chain(scores) {
        _ = writeln!(lines, "{}", Vec::from_iter(numbers.iter().map(f32::to_string)).join(" "));
    }
    Ok(print(lines)?)
}

impl Args {
    fn loader(&self, sort: Sort) -> Loader {
        Loader { sort, tower: self.tower.choices(), ..self.model.loader(&self.device) }
    }

    /// An empty line between texts is one too, so that each line keeps its place among the results.
    fn texts(&self) -> Result<Vec<String>> {
        let from_file = self.prompt_file.as_deref().map(read_lines).transpose()?;
        Ok(self.prompt.iter().cloned().chain(from_file.unwrap_or_default()).collect())
    }

    /// What a message calls one of those.
    fn text_name(&self, index: usize) -> String {
        match (index.checked_sub(self.prompt.len()), &self.prompt_file) {
            (Some(line), Some(file)) => format!("{}: line {}", name_of(file), line + 1),
            _ => format!("text {}", index + 1),
        }
    }

    fn of_texts(&self) -> Result<Report> {
        ensure!(self.tower.choices() == Default::default(), "the flags of a tower go with --image");
        let texts = self.texts()?;
        let started = Instant::now();
        let weights = &self.model.name.weights;
        let loaded = self.model.load_with(&self.loader(Sort::Encoder), None)?;
        let tokenizer =
            Text::tokenizer_of(&loaded.checkpoint)?.with_context(|| format!("{weights}: it has no tokenizer"))?;
        let context = Embedder::context(&loaded, self.device.context)?;
        let mut embedder = Embedder::start(&loaded, &self.self_check.over(self.device.settings(context)))?;
        let rules = embedder.rules.clone();
        let load = started.elapsed();

        let inputs = match &self.query {
            Some(query) => rules.ranking(&tokenizer, query, &texts, self.truncate),
            None => {
                ensure!(
                    !rules.is_reranker,
                    "{weights}: it scores pairs of texts, and has no embeddings; give it a --query"
                );
                rules.inputs(&tokenizer, rules.prompt(self.prompt_name.as_deref())?, &texts, self.truncate)
            }
        };
        let inputs = inputs.map_err(|bad| bad.explained(|index| self.text_name(index), "--truncate"))?;
        let bar = step_progress("embedding", inputs.len());
        let vectors = embedder.encode(&inputs, |done| {
            bar.set_position(done as u64);
            true
        })?;
        let report = Report {
            tokens: inputs.iter().map(|input| input.tokens.len()).sum(),
            timings: Timings { load_s: load.as_secs_f64(), embed_s: (started.elapsed() - load).as_secs_f64() },
            ..Report::default()
        };
        Ok(match self.query {
            Some(_) => Report { scores: Some(rules.scores(&vectors)), ..report },
            None => Report { embeddings: Some(vectors), ..report },
        })
    }

    fn of_images(&self) -> Result<Report> {
        let started = Instant::now();
        let vision = Vision::new(self.model.load_with(&self.loader(Sort::Tower), None)?);
        let mut encoder = vision.encoder(&self.self_check.over(self.device.settings(1)))?;
        let load = started.elapsed();

        let mut report = Report::default();
        let mut rows = Vec::new();
        for path in &self.image {
            let pictures = read_image(&vision, path)?.pictures;
            report.tiles.extend(pictures.iter().map(|picture| [picture.height, picture.width]));
            let inputs = Vec::from_iter(pictures.iter().map(|picture| Input::Picture(picture)));
            let floats = encoder.encode(&inputs)?.concat();
            rows.extend(floats.chunks(encoder.width()).map(<[f32]>::to_vec));
        }
        let timings = Timings { load_s: load.as_secs_f64(), embed_s: (started.elapsed() - load).as_secs_f64() };
        Ok(Report { tokens: rows.len(), embeddings: Some(rows), timings, ..report })
    }
}
