//! `hipc eval`: perplexity on a text, and the distance from a reference's predictions.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hipc_dispatch::{Engine, Feed, Sampling, Sequence, Want};
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::json;

use super::logits::{FORMAT, VERSION};
use crate::analysis::corpus::{Corpus, CorpusArgs};
use crate::analysis::stats::{Estimate, Mean, Quantiles, Softmax};
use crate::analysis::tensor_file::{self, Reader};
use crate::load::{self, DeviceArgs, Loaded, ModelArgs};
use crate::output::{OutputFile, print, print_json, token_progress};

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
    #[arg(long, value_name = "X", requires = "against", value_parser = load::between(0.0, 1e6))]
    max_kl: Option<f32>,
    /// Exit with 1 if the perplexity is above this
    #[arg(long, value_name = "X", value_parser = load::between(0.0, f32::MAX))]
    max_perplexity: Option<f32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

/// Gives the logits of a text's windows, a step at a time.
enum Predictor<'a> {
    Model { loaded: &'a Loaded, engine: Box<Engine>, sequence: Option<Sequence> },
    Stored { file: Box<Reader>, next: usize, vocabulary: usize },
}

impl<'a> Predictor<'a> {
    fn model(loaded: &'a Loaded, corpus: &Corpus, args: &Args) -> Result<Self> {
        Ok(Self::Model {
            loaded,
            engine: loaded.engine(&corpus.settings(loaded, &args.device)?)?.into(),
            sequence: None,
        })
    }

    /// Refuses logits of another model, text or window.
    fn stored(path: &Path, corpus: &Corpus, vocabulary: usize) -> Result<Self> {
        let file = Reader::open(path)?;
        let name = path.display();
        let note = |key: &str| file.header.metadata().as_ref()?.get(key)?.parse::<usize>().ok();
        ensure!(
            note("version") <= Some(VERSION as usize),
            "{name}: a newer hipc wrote it; this one reads version {VERSION}"
        );
        let (rows, width) = file.table("logits", corpus.tokens)?;
        let tokens = file.elements("tokens")?;
        ensure!(
            width == vocabulary,
            "{name} is of another model: it has logits for {width} tokens, and this one for {vocabulary}"
        );
        ensure!(
            [rows, tokens] == [corpus.tokens; 2],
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
            let same = file
                .integers("tokens", at..at + window.len())?
                .into_iter()
                .eq(window.iter().map(|&token| token.into()));
            ensure!(same, "{name} is of another text: its tokens differ in the window from token {at}");
            at += window.len();
            Ok(())
        })?;
        Ok(Self::Stored { file: file.into(), next: 0, vocabulary })
    }

    fn logits(&mut self, tokens: &[u32], new_window: bool) -> Result<Vec<f32>> {
        match self {
            Self::Model { loaded, engine, sequence } => {
                sequence.take_if(|_| new_window).into_iter().for_each(|ended| engine.close(ended));
                let open = sequence.take().map_or_else(|| engine.open(Sampling::GREEDY), Ok)?;
                loaded.blame(
                    engine.run_batch(&[Feed { sequence: sequence.insert(open), tokens, want: Want::All }], false),
                )?;
                Ok(engine.logits()?)
            }
            Self::Stored { file, next, vocabulary } => {
                let logits = file.floats("logits", *next * *vocabulary..(*next + tokens.len()) * *vocabulary)?;
                ensure!(
                    logits.iter().all(|logit| logit.is_finite()),
                    "{}: a logit from row {next} on is not finite",
                    file.path.display()
                );
                *next += tokens.len();
                Ok(logits)
            }
        }
    }
}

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
        let score = |(row, &token): (usize, &u32)| {
            let [own, other] = [Some(logits), reference]
                .map(|all| all.map(|all| Softmax::new(&all[row * vocabulary..][..vocabulary])));
            let loss = |softmax: &Softmax| -softmax.log_probability(token as usize);
            own.map(|own| (loss(&own), other.map(|other| (loss(&other), other.kl(&own), other.best == own.best))))
        };
        for (loss, against) in next.par_iter().enumerate().filter_map(score).collect::<Vec<_>>() {
            self.loss.add(loss);
            if let Some((loss, kl, same)) = against {
                self.reference_loss.add(loss);
                self.kl.add(kl);
                self.kls.add(kl);
                self.same_best.add(same.into());
            }
        }
    }
}

fn perplexity(loss: &Mean) -> Estimate {
    let Estimate { value, error } = loss.estimate();
    Estimate { value: value.exp(), error: value.exp() * error }
}

pub fn main(args: &Args) -> Result<()> {
    let loaded = args.model.load(None)?;
    let corpus = Corpus::open(&args.corpus, &loaded, &args.device)?;
    let vocabulary = loaded.model.graph.vocabulary();
    let scored = corpus.tokens - corpus.windows;
    ensure!(
        scored > 0,
        "{}: there is no token to score, since a window's first one has nothing before it",
        corpus.name
    );
    let other;
    let mut reference = match args.against.as_deref() {
        Some(path) if Reader::is_record(Path::new(path))? => {
            Some(Predictor::stored(Path::new(path), &corpus, vocabulary)?)
        }
        Some(weights) => {
            other = load::bind(&args.model.program, weights, &args.model.binding.unquantized())?;
            ensure!(other.checkpoint.has_weights(), "{weights}: there is a config, but no weights");
            ensure!(
                other.model.graph.vocabulary() == vocabulary,
                "{weights} is another model: it has {} tokens, and this one {vocabulary}",
                other.model.graph.vocabulary()
            );
            Some(Predictor::model(&other, &corpus, args)?)
        }
        None => None,
    };
    let mut saved = args.save_logits.as_deref().map(OutputFile::create).transpose()?;
    if let Some(file) = &mut saved {
        let tensors = vec![
            ("tokens".into(), Dtype::I64, vec![corpus.tokens]),
            ("logits".into(), Dtype::F32, vec![corpus.tokens, vocabulary]),
        ];
        let notes =
            tensor_file::notes(FORMAT, VERSION).into_iter().chain([("window".into(), corpus.window.to_string())]);
        file.write(&tensor_file::header(tensors, notes.collect())?)?;
        corpus.each_window(|window| file.write_integers(window.iter().map(|&token| token.into())))?;
    }

    let mut own = Predictor::model(&loaded, &corpus, args)?;
    let mut scores = Scores::default();
    let bar = token_progress("scoring", corpus.tokens);
    corpus.each_window(|window| {
        let outside = window.iter().find(|&&token| token as usize >= vocabulary);
        ensure!(
            outside.is_none(),
            "{}: token {} is outside the vocabulary of {vocabulary}",
            corpus.name,
            outside.unwrap_or(&0)
        );
        for (start, tokens) in (0..).step_by(corpus.rows).zip(window.chunks(corpus.rows)) {
            let logits = own.logits(tokens, start == 0)?;
            let expected = reference.as_mut().map(|reference| reference.logits(tokens, start == 0)).transpose()?;
            scores.add(
                &logits,
                expected.as_deref(),
                &window[start + 1..window.len().min(start + 1 + tokens.len())],
                vocabulary,
            );
            saved.iter_mut().try_for_each(|file| file.write_floats(&logits))?;
            bar.inc(tokens.len() as u64);
        }
        Ok(())
    })?;
    drop(bar);
    saved.map(OutputFile::finish).transpose()?;
    report(args, &corpus, scored, &scores)
}

fn report(args: &Args, corpus: &Corpus, scored: usize, scores: &Scores) -> Result<()> {
    let mut figures = vec![("perplexity", "perplexity", perplexity(&scores.loss))];
    if args.against.is_some() {
        figures.extend([
            ("reference_perplexity", "  of the reference", perplexity(&scores.reference_loss)),
            ("kl_mean", "KL, mean", scores.kl.estimate()),
            ("kl_median", "KL, median", scores.kls.estimate(0.5)),
            ("kl_p99", "KL, 99th percentile", scores.kls.estimate(0.99)),
            ("top1_agreement", "top-1 agreement", scores.same_best.estimate()),
        ]);
    }
    let limits =
        [("perplexity", args.max_perplexity, figures[0].2.value), ("mean KL", args.max_kl, scores.kl.estimate().value)];
    let over = Vec::from_iter(limits.into_iter().filter_map(|(name, limit, value)| {
        Some(format!("the {name} is above {}\n", limit.filter(|&limit| value > f64::from(limit))?))
    }));
    let printed = if args.json {
        let counts = [
            ("scored_tokens", json!(scored)),
            ("windows", json!(corpus.windows)),
            ("window", json!(corpus.window)),
            ("within_limits", json!(over.is_empty())),
        ];
        let fields = counts.into_iter().chain(figures.iter().map(|figure| (figure.0, json!(figure.2))));
        print_json(&serde_json::Map::from_iter(fields.map(|(name, value)| (name.to_owned(), value))))
    } else {
        let lines = String::from_iter(figures.iter().map(|(_, name, estimate)| format!("{name:<20} {estimate}\n")));
        print(format!(
            "{scored} tokens scored, in {} windows of up to {}\n{lines}{}",
            corpus.windows,
            corpus.window,
            over.concat()
        ))
        .map_err(Into::into)
    };
    super::concluded(over.is_empty(), printed)
}
