//! `hipc eval`: perplexity on a text, and the distance from a reference's predictions.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use hipc_dispatch::{Engine, Feed, Sampling, Sequence, Want};
use hipc_runtime::Loaded;
use rayon::prelude::*;
use serde_json::json;

use super::logits::{FORMAT, VERSION};
use crate::analysis::corpus::{Corpus, CorpusArgs};
use crate::analysis::stats::{Estimate, Mean, Quantiles, Softmax};
use crate::analysis::tensor_file::{self, Entry, Reader};
use crate::args::{DeviceArgs, ModelArgs, between};
use crate::output::{OutputFile, print, print_json, token_progress};

/// The arguments of `hipc eval`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    corpus: CorpusArgs,
    /// Reference weights, or logits that `--save-logits` or `hipc logits` stored
    #[arg(long, value_name = "X")]
    against: Option<String>,
    /// Store the logits, for a later `--against`. They take 4 bytes for each token of the text and of the vocabulary
    #[arg(long, value_name = "FILE")]
    save_logits: Option<PathBuf>,
    /// Exit with 1 if the mean KL is above this
    #[arg(long, value_name = "X", requires = "against", value_parser = between(0.0, 1e6))]
    max_kl: Option<f32>,
    /// Exit with 1 if the perplexity is above this
    #[arg(long, value_name = "X", value_parser = between(0.0, f32::MAX))]
    max_perplexity: Option<f32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

/// Gives the logits of a text's windows, a batch at a time.
enum Predictor<'a> {
    /// Runs a model. `sequence` is that of the current window.
    Model { loaded: &'a Loaded, engine: Box<Engine>, sequence: Option<Sequence> },
    /// Reads a file. `next` is its first row that has not been given yet.
    Stored { file: Box<Reader>, next: usize, vocabulary: usize },
}

impl<'a> Predictor<'a> {
    fn model(loaded: &'a Loaded, corpus: &Corpus, args: &Args) -> Result<Self> {
        let engine = loaded.engine(&corpus.settings(loaded, &args.device)?)?;
        Ok(Self::Model { loaded, engine: Box::new(engine), sequence: None })
    }

    /// Refuses logits of another model, text or window.
    fn stored(path: &Path, corpus: &Corpus, vocabulary: usize) -> Result<Self> {
        let file = Reader::open(path)?;
        let name = path.display();
        let note = |key: &str| file.header.metadata().as_ref()?.get(key)?.parse::<usize>().ok();
        ensure!(
            note("version").is_none_or(|version| version <= VERSION as usize),
            "{name}: a newer hipc wrote it; this one reads version {VERSION}"
        );
        let (rows, width) = file.table("logits", corpus.tokens)?;
        let tokens = file.elements("tokens")?;
        ensure!(
            width == vocabulary,
            "{name} is of another model: it has logits for {width} tokens, and this one for {vocabulary}"
        );
        ensure!(
            rows == corpus.tokens && tokens == corpus.tokens,
            "{name} is of another length: it has {rows} rows, and {} has {} tokens",
            corpus.name,
            corpus.tokens
        );
        let window = note("window").unwrap_or(rows);
        ensure!(
            window.min(rows) == corpus.window.min(rows),
            "{name} was made with `--window {window}`, not {}",
            corpus.window
        );
        let mut at = 0;
        corpus.each_window(|window| {
            let stored = file.integers("tokens", at..at + window.len())?;
            let same = stored.into_iter().eq(window.iter().map(|&token| i128::from(token)));
            ensure!(same, "{name} is of another text: its tokens differ in the window from token {at}");
            at += window.len();
            Ok(())
        })?;
        Ok(Self::Stored { file: file.into(), next: 0, vocabulary })
    }

    /// The logits of the next batch. One that starts a `new_window` runs from an empty cache.
    fn logits(&mut self, tokens: &[u32], new_window: bool) -> Result<Vec<f32>> {
        match self {
            Self::Model { loaded, engine, sequence } => {
                if new_window && let Some(ended) = sequence.take() {
                    engine.close(ended);
                }
                let open = match sequence.take() {
                    Some(open) => open,
                    None => engine.open(Sampling::GREEDY)?,
                };
                let feed = Feed { sequence: sequence.insert(open), tokens, want: Want::All };
                loaded.blame(engine.run_batch(&[feed], false))?;
                Ok(engine.logits()?)
            }
            Self::Stored { file, next, vocabulary } => {
                let end = *next + tokens.len();
                let logits = file.floats("logits", *next * *vocabulary..end * *vocabulary)?;
                let finite = logits.iter().all(|logit| logit.is_finite());
                ensure!(finite, "{}: a logit from row {next} on is not finite", file.path.display());
                *next = end;
                Ok(logits)
            }
        }
    }
}

/// How well one row predicted the token after it.
struct RowScore {
    loss: f64,
    against: Option<AgainstReference>,
}

/// How one row compares with the reference's row.
struct AgainstReference {
    reference_loss: f64,
    kl: f64,
    same_best: bool,
}

impl RowScore {
    fn new(logits: &[f32], reference: Option<&[f32]>, token: usize) -> Self {
        let own = Softmax::new(logits);
        let against = reference.map(Softmax::new).map(|other| AgainstReference {
            reference_loss: -other.log_probability(token),
            kl: other.kl(&own),
            same_best: other.best == own.best,
        });
        Self { loss: -own.log_probability(token), against }
    }
}

/// The statistics of all the rows so far. Without a reference, only `loss` has any.
#[derive(Default)]
struct Scores {
    loss: Mean,
    reference_loss: Mean,
    kl: Mean,
    kls: Quantiles,
    same_best: Mean,
}

impl Scores {
    /// `next` has the token that each row predicts, which the last row of a window lacks.
    fn add(&mut self, logits: &[f32], reference: Option<&[f32]>, next: &[u32], vocabulary: usize) {
        let score_row = |(row, &token): (usize, &u32)| {
            let start = row * vocabulary;
            let own = &logits[start..][..vocabulary];
            let other = reference.map(|all| &all[start..][..vocabulary]);
            RowScore::new(own, other, token as usize)
        };
        // Rows are scored in parallel but added in order, so that the sums do not depend on the threads.
        let rows: Vec<RowScore> = next.par_iter().enumerate().map(score_row).collect();
        for row in rows {
            self.loss.add(row.loss);
            if let Some(against) = row.against {
                self.reference_loss.add(against.reference_loss);
                self.kl.add(against.kl);
                self.kls.add(against.kl);
                self.same_best.add(against.same_best.into());
            }
        }
    }
}

/// One line of the report.
struct Figure {
    /// Its name in JSON.
    key: &'static str,
    /// Its name for people.
    label: &'static str,
    estimate: Estimate,
}

pub fn main(args: &Args) -> Result<()> {
    let loaded = args.model.load(None, &args.device)?;
    let corpus = Corpus::open(&args.corpus, &loaded, &args.device)?;
    let vocabulary = loaded.model.graph.vocabulary();
    let scored = corpus.tokens - corpus.windows;
    ensure!(
        scored > 0,
        "{}: there is no token to score, since a window's first one has nothing before it",
        corpus.name
    );
    let other;
    let reference = match args.against.as_deref() {
        Some(path) if Reader::is_record(Path::new(path))? => {
            Some(Predictor::stored(Path::new(path), &corpus, vocabulary)?)
        }
        Some(weights) => {
            other = load_reference(args, weights, vocabulary)?;
            Some(Predictor::model(&other, &corpus, args)?)
        }
        None => None,
    };
    let mut saved = match &args.save_logits {
        Some(path) => Some(start_logits_file(path, &corpus, vocabulary)?),
        None => None,
    };
    let own = Predictor::model(&loaded, &corpus, args)?;
    let scores = measure(&corpus, vocabulary, own, reference, &mut saved)?;
    if let Some(file) = saved {
        file.finish()?;
    }
    report(args, &corpus, scored, &scores)
}

fn load_reference(args: &Args, weights: &str, vocabulary: usize) -> Result<Loaded> {
    let other =
        args.model.binding.for_reference().loader(args.device.context).open(&args.model.name.program, weights)?;
    ensure!(other.checkpoint.has_weights(), "{weights}: there is a config, but no weights");
    let its = other.model.graph.vocabulary();
    ensure!(its == vocabulary, "{weights} is another model: it has {its} tokens, and this one {vocabulary}");
    Ok(other)
}

/// Writes the header and the tokens of `--save-logits`, so that only the logits are still to come.
fn start_logits_file<'p>(path: &'p Path, corpus: &Corpus, vocabulary: usize) -> Result<OutputFile<'p>> {
    let mut file = OutputFile::create(path)?;
    let tensors =
        vec![Entry::integers("tokens", &[corpus.tokens]), Entry::floats("logits", &[corpus.tokens, vocabulary])];
    let mut notes = tensor_file::notes(FORMAT, VERSION);
    notes.insert("window".into(), corpus.window.to_string());
    file.write(&tensor_file::header(tensors, notes)?)?;
    corpus.each_window(|window| file.write_integers(window.iter().map(|&token| i64::from(token))))?;
    Ok(file)
}

/// Scores every window, and adds our own logits to the `saved` ones on the way.
fn measure(
    corpus: &Corpus,
    vocabulary: usize,
    mut own: Predictor,
    mut reference: Option<Predictor>,
    saved: &mut Option<OutputFile>,
) -> Result<Scores> {
    let mut scores = Scores::default();
    let bar = token_progress("scoring", corpus.tokens);
    corpus.each_window(|window| {
        if let Some(token) = window.iter().find(|&&token| token as usize >= vocabulary) {
            bail!("{}: token {token} is outside the vocabulary of {vocabulary}", corpus.name);
        }
        for (nth, tokens) in window.chunks(corpus.rows).enumerate() {
            let new_window = nth == 0;
            let logits = own.logits(tokens, new_window)?;
            let expected = match &mut reference {
                Some(reference) => Some(reference.logits(tokens, new_window)?),
                None => None,
            };
            let following = &window[nth * corpus.rows + 1..];
            let next = &following[..following.len().min(tokens.len())];
            scores.add(&logits, expected.as_deref(), next, vocabulary);
            if let Some(file) = saved.as_mut() {
                file.write_floats(&logits)?;
            }
            bar.inc(tokens.len() as u64);
        }
        Ok(())
    })?;
    Ok(scores)
}

fn perplexity(loss: &Mean) -> Estimate {
    let Estimate { value, error } = loss.estimate();
    Estimate { value: value.exp(), error: value.exp() * error }
}

fn figures(args: &Args, scores: &Scores) -> Vec<Figure> {
    let figure = |key: &'static str, label: &'static str, estimate: Estimate| Figure { key, label, estimate };
    let mut figures = vec![figure("perplexity", "perplexity", perplexity(&scores.loss))];
    if args.against.is_some() {
        figures.extend([
            figure("reference_perplexity", "  of the reference", perplexity(&scores.reference_loss)),
            figure("kl_mean", "KL, mean", scores.kl.estimate()),
            figure("kl_median", "KL, median", scores.kls.estimate(0.5)),
            figure("kl_p99", "KL, 99th percentile", scores.kls.estimate(0.99)),
            figure("top1_agreement", "top-1 agreement", scores.same_best.estimate()),
        ]);
    }
    figures
}

/// A line for each figure that is above its limit.
fn broken_limits(args: &Args, scores: &Scores) -> Vec<String> {
    let limits = [
        ("perplexity", args.max_perplexity, perplexity(&scores.loss).value),
        ("mean KL", args.max_kl, scores.kl.estimate().value),
    ];
    let mut lines = Vec::new();
    for (name, limit, value) in limits {
        if let Some(limit) = limit
            && value > f64::from(limit)
        {
            lines.push(format!("the {name} is above {limit}\n"));
        }
    }
    lines
}

fn report(args: &Args, corpus: &Corpus, scored: usize, scores: &Scores) -> Result<()> {
    let figures = figures(args, scores);
    let broken = broken_limits(args, scores);
    let printed = if args.json {
        let mut object = json!({
            "scored_tokens": scored,
            "windows": corpus.windows,
            "window": corpus.window,
            "within_limits": broken.is_empty(),
        });
        for figure in &figures {
            object[figure.key] = json!(figure.estimate);
        }
        print_json(&object)
    } else {
        let mut text = format!("{scored} tokens scored, in {} windows of up to {}\n", corpus.windows, corpus.window);
        for figure in &figures {
            text += &format!("{:<20} {}\n", figure.label, figure.estimate);
        }
        text += &broken.concat();
        print(text).map_err(Into::into)
    };
    super::concluded(broken.is_empty(), printed)
}
