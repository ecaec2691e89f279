//! `hipc run`: one reply, or a chat on a terminal.

use std::io::{self, BufRead, IsTerminal};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use hipc_dispatch::{Capacity, Finish, Generated, Request, Round, Sampling, Scheduler, Settings};
use hipc_ir::limits::TENTATIVE;
use hipc_text::{Prompt, Tokenizer};

use crate::draft::{DraftArgs, Service, Tally};
use crate::load::{DeviceArgs, Loaded, ModelArgs, SelfCheckArgs, TokenList};
use crate::output::{print, print_json};
use crate::prompt::{self, Conversation};
use crate::sampling::SamplingArgs;

/// New tokens to make room for when no limit is given.
const ROOM: usize = 8192;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The prompt. Without one it is read from stdin, or on a terminal a chat starts
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(short = 'f', long, value_name = "FILE", group = "input")]
    prompt_file: Option<PathBuf>,
    /// The prompt as token ids, such as 1,2,3. No tokenizer is needed
    #[arg(long, value_name = "IDS", group = "input", allow_hyphen_values = true)]
    tokens: Option<TokenList>,
    /// Skip the chat template
    #[arg(long)]
    raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "tokens"], allow_hyphen_values = true)]
    system: Option<String>,
    /// The most new tokens [default: 8192]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Print one JSON object in place of streamed text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    self_check: SelfCheckArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    draft: DraftArgs,
}

struct Runner<'a> {
    args: &'a Args,
    loaded: &'a Loaded,
    tokenizer: Option<&'a Tokenizer>,
    sampling: Sampling,
    stop_tokens: Vec<u32>,
}

pub fn main(args: &Args) -> Result<()> {
    let started = Instant::now();
    let loaded = args.model.load(None)?;
    let tokenizer = match prompt::tokenizer(&loaded.checkpoint) {
        Err(error) if args.tokens.is_some() && args.stop.is_empty() => {
            tracing::warn!("printing token ids: {error}");
            None
        }
        found => found?,
    };
    let no_tokenizer =
        || format!("{}: it has no tokenizer, which text needs; --tokens works without one", args.model.weights);
    anyhow::ensure!(args.stop.is_empty() || tokenizer.is_some(), no_tokenizer());
    let defaults = prompt::defaults(&loaded.checkpoint)?;
    let stop_tokens = [&defaults.stop_tokens[..], tokenizer.as_ref().map_or(&[], Tokenizer::stop_tokens)].concat();
    let runner = Runner {
        args,
        loaded: &loaded,
        tokenizer: tokenizer.as_ref(),
        sampling: args.sampling.over(&defaults),
        stop_tokens,
    };
    if let Some(ids) = &args.tokens {
        return runner.once(&loaded.given_tokens(&ids.0)?, started);
    }
    let mut conversation =
        Conversation::new(tokenizer.as_ref().with_context(no_tokenizer)?, args.raw, args.system.as_deref())?;
    match (&args.prompt, &args.prompt_file) {
        (Some(text), _) => conversation.add("user", text),
        (None, None) if io::stdin().is_terminal() && !args.json => return runner.chat(conversation),
        (None, file) => conversation.add("user", &prompt::read(file.as_deref())?),
    }
    runner.once(&conversation.tokens()?, started)
}

impl Runner<'_> {
    fn new_tokens(&self) -> usize {
        self.args.max_tokens.unwrap_or(ROOM)
    }

    fn once(&self, prompt: &[u32], started: Instant) -> Result<()> {
        // A round's drafts may reach past the last token.
        let spare = self.new_tokens().saturating_add(if self.args.draft.draft.is_some() { TENTATIVE } else { 0 });
        let context = self.loaded.context(self.args.device.context, prompt.len(), spare)?;
        let service = Service { only_prompt: Some(prompt.len()), ..self.args.self_check.service(Capacity::ONE) };
        let mut scheduler =
            self.loaded.ready_scheduler(&self.args.draft, &self.args.device.settings(context), service)?;
        let load = started.elapsed();
        let (generated, text) = self.reply(&mut scheduler, Prompt { tokens: prompt.to_vec(), settled: 0 })?;
        let engine = scheduler.engine();
        let tally = self.args.draft.draft.as_ref().map(|_| Tally::of(&generated.rounds));
        let rate = |tokens: usize, seconds: f64| (tokens > 0).then(|| tokens as f64 / seconds);
        let prefill = generated.prefill.as_secs_f64();
        let decode = generated.decode.as_secs_f64();
        let prefill_rate = rate(prompt.len(), prefill);
        let decode_rate = rate(generated.tokens.len().saturating_sub(1), decode);
        if !self.args.json {
            if let Some((prefill, decode)) = prefill_rate.zip(decode_rate).filter(|_| io::stderr().is_terminal()) {
                eprintln!("[{}: prefill {prefill:.0} tokens/s, decode {decode:.1} tokens/s]", engine.name());
            }
            tally.into_iter().for_each(|tally| eprintln!("[{tally}]"));
            return Ok(());
        }
        let mut report = serde_json::json!({
            "tokens": generated.tokens,
            "text": self.tokenizer.map(|_| text),
            "finish_reason": if generated.finish == Finish::Stop { "stop" } else { "length" },
            "prompt_tokens": prompt,
            "seed": self.sampling.seed,
            "tape_hash": engine.compiler().family_hash()?,
            "timings": {"load_s": load.as_secs_f64(), "prefill_s": prefill, "decode_s": decode, "prefill_tok_s": prefill_rate, "decode_tok_s": decode_rate},
        });
        if let Some(tally) = tally {
            let round = |round: &Round| serde_json::json!({"drafted": round.drafted, "accepted": round.accepted});
            report["rounds"] = generated.rounds.iter().map(round).collect();
            (report["acceptance"], report["tokens_per_round"]) =
                (tally.acceptance().into(), tally.tokens_per_round().into());
        }
        print_json(&report)
    }

    /// Continues a prompt, and streams the text unless JSON is wanted.
    fn reply(&self, scheduler: &mut Scheduler, prompt: Prompt) -> Result<(Generated, String)> {
        let mut stream = self.tokenizer.map(|tokenizer| tokenizer.stream(&prompt.tokens, &self.args.stop));
        let mut text = String::new();
        let mut fault = None;
        let mut show = |piece: String| -> Result<()> {
            let piece =
                if self.tokenizer.is_none() && text.is_empty() { piece.trim_start_matches(',') } else { &piece };
            text += piece;
            Ok(if self.args.json { Ok(()) } else { print(piece) }?)
        };
        let request = Request::new(prompt.tokens, self.sampling.clone(), self.new_tokens());
        let request = Request { settled: prompt.settled, stop_tokens: self.stop_tokens.clone(), ..request };
        let generated = scheduler.generate(request, |token| {
            let piece = stream.as_mut().map_or(Ok(format!(",{}", token.id)), |stream| stream.push(token.id));
            fault = piece.map_err(anyhow::Error::from).and_then(&mut show).err();
            if fault.is_some() || stream.as_ref().is_some_and(|stream| stream.stopped()) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        fault.map_or(Ok(()), Err)?;
        let generated = self.loaded.blame(generated)?;
        show(stream.map(|stream| stream.finish()).unwrap_or_default())?;
        if !self.args.json {
            print("\n")?;
        }
        if generated.finish == Finish::Length && generated.tokens.len() < self.new_tokens() {
            tracing::warn!("the context of {} tokens is full", scheduler.engine().context());
        }
        Ok((generated, text))
    }

    fn chat(&self, mut conversation: Conversation) -> Result<()> {
        let context = self.loaded.context(self.args.device.context, 0, 2 * ROOM)?;
        let settings = Settings { cache_tokens: Some(context), ..self.args.device.settings(context) };
        let service = self.args.self_check.service(Capacity::CHAT);
        let mut scheduler = self.loaded.ready_scheduler(&self.args.draft, &settings, service)?;
        eprint!("Chatting on {}. Ctrl-D ends it.\n> ", scheduler.engine().name());
        for line in io::stdin().lock().split(b'\n') {
            // Erasing half of a character leaves such bytes in a terminal's line.
            let line = String::from_utf8_lossy(&line.context("stdin")?).trim_end_matches('\r').to_owned();
            conversation.add("user", &line);
            let mut prompt = if line.trim().is_empty() { Vec::new() } else { conversation.tokens()? };
            while prompt.len() > context * 3 / 4 && conversation.forget() {
                eprintln!("[the context is nearly full, so the oldest turn is forgotten]");
                prompt = conversation.tokens()?;
            }
            if prompt.is_empty() || prompt.len() > context {
                conversation.take_back();
                if prompt.len() > context {
                    eprintln!("That makes {} tokens, past the context of {context}.", prompt.len());
                }
            } else {
                let (generated, text) = self.reply(&mut scheduler, conversation.prompt()?)?;
                tracing::info!("{} of the prompt's {} tokens were cached", generated.cached, prompt.len());
                conversation.add("assistant", &text);
            }
            eprint!("> ");
        }
        eprintln!();
        Ok(())
    }
}
