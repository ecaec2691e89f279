//! `hipc bench --draft`: replies to real prompts, with the drafter and without, in turn.

use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use hipc_dispatch::{Capacity, Generated, Request, Sampling, Scheduler};
use hipc_ir::limits::TENTATIVE;
use hipc_runtime::{Conversation, Draft, Loaded, Text};
use hipc_text::Tokenizer;
use serde_json::json;

use super::{Args, median};
use crate::args::sampling;
use crate::input::read_prompt;
use crate::output::{print, print_json};
use crate::tally::Tally;

/// The names of the prompts in `prompts.txt`, in its order.
const NAMES: [&str; 3] = ["explain", "code", "edit"];

/// A text that was put in the chat template, and its name in the report.
struct Prompt {
    name: String,
    tokens: Vec<u32>,
}

/// The same reply, generated without the drafter and then with it.
struct Pair {
    plain: Generated,
    drafted: Generated,
}

/// What the drafter did for one prompt. Each rate is the median of the timed pairs.
struct Outcome {
    prompt: String,
    /// The reply's length.
    tokens: usize,
    plain_tokens_s: f64,
    drafted_tokens_s: f64,
    speedup: f64,
    tally: Tally,
}

pub(super) fn main(args: &Args, loaded: &Loaded, sampling: &Sampling) -> Result<()> {
    ensure!(args.generate > 1, "--draft needs a --generate of 2 or more");
    let no_tokenizer =
        || format!("{}: acceptance depends on real text, and it has no tokenizer", args.model.name.weights);
    let text = Text::of(&loaded.checkpoint)?;
    let prompts = prompts(args, text.tokenizer.as_ref().with_context(no_tokenizer)?)?;
    let longest = prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
    let context = loaded.context(args.device.context, longest + args.generate, TENTATIVE)?;
    let settings = args.device.settings(context);
    let mut drafting = args.draft.options().scheduler(loaded, &settings, Capacity::ONE)?;
    let mut plain = Draft::default().scheduler(loaded, &settings, Capacity::ONE)?;
    ensure!(
        drafting.engine().name() == plain.engine().name(),
        "this loads the model twice, and the GPU has no room for both: give --gpu-layers"
    );
    let stop_tokens = text.stop_tokens();

    let mut outcomes = Vec::new();
    for prompt in &prompts {
        let reply = |scheduler: &mut Scheduler| {
            let mut request = Request::new(prompt.tokens.clone(), sampling.clone(), args.generate);
            request.stop_tokens.clone_from(&stop_tokens);
            loaded.blame(scheduler.generate(request, |_| ControlFlow::Continue(())))
        };
        // One more than are timed, for a warm-up.
        let mut pairs = Vec::new();
        for _ in 0..=args.repeat {
            pairs.push(Pair { plain: reply(&mut plain)?, drafted: reply(&mut drafting)? });
        }
        outcomes.push(Outcome::new(&prompt.name, &pairs)?);
    }
    report(args, drafting.engine().name(), sampling, &outcomes)
}

/// The prompts of `--prompt-file`, or else the built-in ones.
fn prompts(args: &Args, tokenizer: &Tokenizer) -> Result<Vec<Prompt>> {
    let mut texts: Vec<(String, String)> = Vec::new();
    for path in &args.prompt_file {
        texts.push((path.display().to_string(), read_prompt(path)?));
    }
    if texts.is_empty() {
        for (name, text) in NAMES.into_iter().zip(include_str!("prompts.txt").split("----")) {
            texts.push((name.to_owned(), text.trim().to_owned()));
        }
    }
    let mut prompts = Vec::new();
    for (name, text) in texts {
        let mut conversation = Conversation::new(tokenizer, false, None)?;
        conversation.add("user", &text);
        prompts.push(Prompt { name, tokens: conversation.tokens()? });
    }
    Ok(prompts)
}

/// Tokens a second. The first token comes from the prefill, and does not count.
fn decode_rate(reply: &Generated) -> f64 {
    (reply.tokens.len() - 1) as f64 / reply.decode.as_secs_f64()
}

impl Outcome {
    /// The first of the `pairs` is a warm-up: its reply is checked, but its times are left out.
    fn new(name: &str, pairs: &[Pair]) -> Result<Self> {
        let unchanged = pairs.iter().all(|pair| pair.plain.tokens == pair.drafted.tokens);
        ensure!(unchanged, "{name}: speculation changed the reply");
        let timed = &pairs[1..];
        let median_of = |value: fn(&Pair) -> f64| median(timed.iter().map(value)).unwrap_or(f64::NAN);
        let rounds: Vec<_> = timed.iter().flat_map(|pair| pair.drafted.rounds.clone()).collect();
        Ok(Self {
            prompt: name.to_owned(),
            tokens: pairs[0].plain.tokens.len(),
            plain_tokens_s: median_of(|pair| decode_rate(&pair.plain)),
            drafted_tokens_s: median_of(|pair| decode_rate(&pair.drafted)),
            speedup: median_of(|pair| decode_rate(&pair.drafted) / decode_rate(&pair.plain)),
            tally: Tally::of(&rounds),
        })
    }

    fn json(&self) -> serde_json::Value {
        json!({
            "prompt": self.prompt,
            "tokens": self.tokens,
            "plain_tok_s": self.plain_tokens_s,
            "decode_tok_s": self.drafted_tokens_s,
            "speedup": self.speedup,
            "acceptance": self.tally.acceptance(),
            "tokens_per_round": self.tally.tokens_per_round(),
        })
    }

    fn line(&self) -> String {
        let Self { prompt, plain_tokens_s, drafted_tokens_s, speedup, tally, .. } = self;
        format!("{prompt:<12} {plain_tokens_s:.1} to {drafted_tokens_s:.1} tokens/s, {speedup:.2} times; {tally}\n")
    }
}

fn report(args: &Args, device: &str, sampling: &Sampling, outcomes: &[Outcome]) -> Result<()> {
    if args.json {
        let prompts: Vec<_> = outcomes.iter().map(Outcome::json).collect();
        return print_json(&json!({"device": device, "sampling": sampling::to_json(sampling), "prompts": prompts}));
    }
    let lines: String = outcomes.iter().map(Outcome::line).collect();
    Ok(print(format!("device       {device}\n{lines}"))?)
}
