//! The tokens that a model is calibrated on, and others that it is judged on: from a file, or written by the model itself.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use hipc_arch::{Model, Quantization};
use hipc_dispatch::{Engine, Feed, Sampling, Settings, Want, warn};
use hipc_runtime::Loaded;
use hipc_text::{Chat, Message, Tokenizer};
use serde::Deserialize;

use super::stream::Window;
use crate::analysis::corpus::Corpus;
use crate::output::token_progress;

/// The windows that are written together, as the rows of one batch.
const WRITTEN_TOGETHER: usize = 40;
/// One window in so many is a chat, if the model has a template.
const CHAT_PERIOD: usize = 4;
/// Any higher, and a small model drifts into noise. Any lower, and it repeats itself.
const TEMPERATURE: f32 = 0.85;

/// The starts of the texts that a model writes. They are of many kinds, so that no one kind decides the rounding.
#[derive(Deserialize)]
struct Starts {
    texts: Vec<String>,
    questions: Vec<String>,
}

static STARTS: LazyLock<Starts> =
    LazyLock::new(|| serde_json::from_str(include_str!("starts.json")).expect("starts.json fits its schema"));

/// How many windows are wanted, and of what length.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub window: usize,
    pub calibration: usize,
    pub held_out: usize,
}

/// Two sets of windows that have none in common.
#[derive(Default)]
pub struct Texts {
    pub calibration: Vec<Window>,
    pub held_out: Vec<Window>,
}

/// Whether `nth` is one of `some` places that are spread evenly among `all`.
fn is_among(nth: usize, some: usize, all: usize) -> bool {
    (nth + 1) * some / all > nth * some / all
}

impl Texts {
    /// Takes windows from all through the file. A short one is shared out in the proportion that was wanted.
    pub fn of_file(path: &Path, loaded: &Loaded, wanted: Wanted) -> Result<Self> {
        let corpus = Corpus::of_file(path, loaded, wanted.window)?;
        let least = if wanted.calibration > 0 { 2 } else { 1 };
        ensure!(
            corpus.windows >= least,
            "{}: it has {} tokens, and needs more than {}, so that some can be kept from calibration",
            corpus.name,
            corpus.tokens,
            (least - 1) * wanted.window
        );
        let taken = corpus.windows.min(wanted.calibration + wanted.held_out);
        let mut windows = Vec::new();
        let mut nth = 0;
        corpus.each_window(|window| {
            if is_among(nth, taken, corpus.windows) {
                windows.push(window.to_vec());
            }
            nth += 1;
            Ok(())
        })?;
        let texts = Self::shared_out(windows, wanted);
        if texts.calibration.len() < wanted.calibration {
            let tokens: usize = texts.calibration.iter().map(Vec::len).sum();
            let asked = wanted.calibration * wanted.window;
            warn(format_args!("{}: it leaves {tokens} tokens to calibrate on, and {asked} would be used", corpus.name));
        }
        Ok(texts)
    }

    fn shared_out(windows: Vec<Window>, wanted: Wanted) -> Self {
        let all = windows.len();
        let in_proportion = (all * wanted.held_out).div_ceil(wanted.calibration + wanted.held_out);
        let held_out = if wanted.calibration > 0 { in_proportion.min(all - 1) } else { all };
        let mut texts = Self::default();
        for (nth, window) in windows.into_iter().enumerate() {
            if is_among(nth, held_out, all) {
                texts.held_out.push(window);
            } else {
                texts.calibration.push(window);
            }
        }
        texts
    }

    /// Each token needs the whole model, so that is loaded, with its floats quantized to four bits.
    pub fn written_by(
        loaded: &Loaded,
        tokenizer: Option<&Tokenizer>,
        wanted: Wanted,
        settings: &Settings,
        seed: u64,
    ) -> Result<Self> {
        let count = wanted.calibration + wanted.held_out;
        let mut model =
            Model { graph: loaded.model.graph.clone(), weights: loaded.model.weights.clone(), summary: None };
        Quantization::Q4_0.apply(&mut model);
        let limit = model.graph.token_limit() as u32;
        let banned = Vec::from_iter(limit..model.graph.vocabulary() as u32);
        let settings = Settings { sequences: count.min(WRITTEN_TOGETHER), ..settings.clone() };
        let mut engine = loaded
            .engine_of(&model, &settings)
            .context("cannot load the model to write a text, which -f would spare")?;

        let mut random = fastrand::Rng::with_seed(seed);
        let mut windows = Vec::new();
        for nth in 0..count {
            let mut start = tokenizer.and_then(|tokenizer| start(tokenizer, nth)).unwrap_or_default();
            start.retain(|&token| token < limit);
            start.truncate(wanted.window / 2);
            windows.push(if start.is_empty() { vec![random.u32(..limit)] } else { start });
        }
        let bar = token_progress("writing a text to calibrate on", count * wanted.window);
        for windows in windows.chunks_mut(settings.sequences) {
            let mut sampling = || Sampling {
                temperature: TEMPERATURE,
                seed: random.u64(..),
                banned: banned.clone(),
                ..Sampling::GREEDY
            };
            loaded
                .blame(go_on(&mut engine, windows, wanted.window, &mut sampling, &|tokens| bar.inc(tokens as u64)))?;
        }
        Ok(Self::shared_out(windows, wanted))
    }
}

/// The start of the `nth` window.
fn start(tokenizer: &Tokenizer, nth: usize) -> Option<Vec<u32>> {
    let Starts { texts, questions } = &*STARTS;
    let chats_before = nth / CHAT_PERIOD;
    if nth % CHAT_PERIOD == CHAT_PERIOD - 1 {
        let question = &questions[chats_before % questions.len()];
        let chat = Chat { messages: vec![Message::new("user", question)], ..Chat::default() };
        return tokenizer.encode_chat(&chat).map(|prompt| prompt.tokens).or_else(|_| tokenizer.encode(question)).ok();
    }
    tokenizer.encode(&texts[(nth - chats_before) % texts.len()]).ok()
}

/// Samples each window up to `length` tokens. A stop token ends nothing: the model goes on to its next turn or document.
fn go_on(
    engine: &mut Engine,
    windows: &mut [Window],
    length: usize,
    sampling: &mut dyn FnMut() -> Sampling,
    report: &dyn Fn(usize),
) -> hipc_dispatch::Result<()> {
    let mut sequences = Vec::new();
    for window in windows.iter_mut() {
        let sequence = engine.open(sampling())?;
        window.push(engine.feed(&sequence, window)?);
        report(window.len());
        sequences.push(sequence);
    }
    loop {
        let open = Vec::from_iter((0..windows.len()).filter(|&nth| windows[nth].len() < length));
        if open.is_empty() {
            sequences.into_iter().for_each(|sequence| engine.close(sequence));
            return Ok(());
        }
        let feed = |&nth: &usize| Feed {
            sequence: &sequences[nth],
            tokens: &windows[nth][windows[nth].len() - 1..],
            want: Want::Last,
        };
        let sampled = engine.run_batch(&Vec::from_iter(open.iter().map(feed)), false)?.to_vec();
        open.iter().zip(sampled).for_each(|(&nth, token)| windows[nth].push(token));
        report(open.len());
    }
}
