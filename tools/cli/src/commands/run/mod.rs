//! `hipc run`: one reply, or a chat on a terminal.

mod chat;
mod editor;
mod saved;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use hipc_dispatch::{Engine, Finish, Generated, Picture, Round, Sampling};
use hipc_runtime::{
    Ask, Conversation, Event, Image, Loaded, Loader, Purpose, Runtime, Text, USUAL_NEW_TOKENS, Vision, blindness,
};
use hipc_text::Prompt;
use serde_json::json;

use crate::args::sampling::SamplingArgs;
use crate::args::{DeviceArgs, DraftArgs, ModelArgs, SelfCheckArgs, TokenList, TowerArgs};
use crate::input::{STDIN, has_piped_text, read_image, read_prompt};
use crate::output::{print, print_json};
use crate::tally::Tally;

/// The arguments of `hipc run`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The prompt. Without one it is read from stdin, or on a terminal a chat starts
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file, or from stdin if that is `-`. With -p, the file's text follows that text
    #[arg(short = 'f', long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// The prompt as token ids, such as 1,2,3. No tokenizer is needed
    #[arg(long, value_name = "IDS", conflicts_with_all = ["prompt", "prompt_file"], allow_hyphen_values = true)]
    tokens: Option<TokenList>,
    /// Show the model an image, before the prompt or a chat's first message; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "tokens"])]
    image: Vec<PathBuf>,
    /// In a chat, take no images, and so download no tower
    #[arg(long, conflicts_with_all = ["image", "mmproj", "tower_program"])]
    no_images: bool,
    /// Skip the chat template
    #[arg(long)]
    raw: bool,
    /// A Jinja chat template to use in place of the checkpoint's
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "tokens"])]
    chat_template: Option<PathBuf>,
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
    tower: TowerArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    self_check: SelfCheckArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    draft: DraftArgs,
}

/// A model that has been opened, with the settings that all its replies share.
struct Runner<'a> {
    args: &'a Args,
    loaded: &'a Loaded,
    text: &'a Text,
    sampling: Sampling,
}

/// A reply that has ended.
struct Reply {
    generated: Generated,
    /// Without a tokenizer, the ids between commas.
    text: String,
}

pub fn main(args: &Args) -> Result<()> {
    let started = Instant::now();
    let is_chat = args.reads_stdin_unasked() && io::stdin().is_terminal() && !args.json;
    let sees = (is_chat && !args.no_images) || !args.image.is_empty();
    let loader = Loader { sees, tower: args.tower.choices(), ..args.model.loader(&args.device) };
    let loaded = &args.model.load_with(&loader, None)?;
    let tokenizer = match Text::tokenizer_of(&loaded.checkpoint) {
        Err(error) if args.tokens.is_some() && args.stop.is_empty() => {
            tracing::warn!("printing token ids: {error}");
            None
        }
        found => found?,
    };
    // A chat forgets its oldest turns to make room, so it needs the length of any prompt.
    let limit = if is_chat { usize::MAX } else { args.device.context.unwrap_or(loaded.own_context()) };
    let tokenizer = tokenizer.map(|tokenizer| tokenizer.with_limit(limit));
    let no_tokenizer =
        || format!("{}: it has no tokenizer, which text needs; --tokens works without one", args.model.name.weights);
    ensure!(args.stop.is_empty() || tokenizer.is_some(), no_tokenizer());
    let defaults = Text::defaults_of(&loaded.checkpoint)?;
    let text = &Text { tokenizer, defaults }.with_template(args.chat_template.as_deref())?;
    let runner = Runner { args, loaded, text, sampling: args.sampling.choices().over(&text.defaults) };
    if let Some(ids) = &args.tokens {
        return runner.once(Prompt::raw(loaded.given_tokens(&ids.0)?), Vec::new(), started);
    }
    let tokenizer = text.tokenizer.as_ref().with_context(no_tokenizer)?;
    let mut conversation = Conversation::new(tokenizer, args.raw, args.system.as_deref())?;
    let images = args.image.iter().map(|path| runner.image(path)).collect::<Result<Vec<_>>>()?;
    if is_chat {
        return chat::Chat::start(&runner, conversation, images)?.run();
    }
    let prompt = args.prompt_text()?;
    tokenizer.admit(&prompt)?;
    conversation.add_with_images("user", &prompt, images);
    runner.once(conversation.prompt()?, conversation.pictures(), started)
}

impl Args {
    /// Whether no flag gives a prompt.
    fn reads_stdin_unasked(&self) -> bool {
        self.prompt.is_none() && self.prompt_file.is_none() && self.tokens.is_none()
    }

    fn prompt_text(&self) -> Result<String> {
        match (&self.prompt, &self.prompt_file) {
            (Some(text), None) => Ok(text.clone()),
            (Some(text), Some(file)) => Ok(format!("{text}\n\n{}", read_prompt(file)?)),
            (None, Some(file)) => read_prompt(file),
            (None, None) => read_prompt(Path::new(STDIN)),
        }
    }
}

/// Warns once of text on stdin. Stdin has none left if it has been read for the prompt.
#[derive(Default)]
struct PipedText {
    has_warned: bool,
}

impl PipedText {
    fn warn_if_unread(&mut self) {
        if !self.has_warned && has_piped_text() {
            tracing::warn!("the text on stdin is not read; `-p TEXT -f -` joins it to the prompt");
            self.has_warned = true;
        }
    }
}

/// Tokens a second, if there were any.
fn rate(tokens: usize, time: Duration) -> Option<f64> {
    (tokens > 0).then(|| tokens as f64 / time.as_secs_f64())
}

/// The first token comes from the prefill, and does not count.
fn decode_rate(generated: &Generated) -> Option<f64> {
    rate(generated.tokens.len().saturating_sub(1), generated.decode)
}

impl Runner<'_> {
    fn new_tokens(&self) -> usize {
        self.args.max_tokens.unwrap_or(USUAL_NEW_TOKENS)
    }

    fn start(&self, purpose: Purpose) -> Result<Runtime> {
        let Args { device, self_check, draft, .. } = self.args;
        let draft = draft.options();
        let context = purpose.context(self.loaded, device.context, &draft)?;
        Runtime::start(self.loaded, purpose, &self_check.over(device.settings(context)), &draft)
    }

    fn vision(&self) -> Result<&Vision> {
        self.loaded.vision.as_deref().map_err(|cause| anyhow!(blindness(cause)))
    }

    fn image(&self, path: &Path) -> Result<Image> {
        read_image(self.vision()?, path)
    }

    fn ask(&self, prompt: Prompt, pictures: Vec<Arc<Picture>>) -> Ask {
        Ask { pictures, ..Ask::new(prompt, self.sampling.clone(), self.new_tokens(), self.args.stop.clone()) }
    }

    fn tally(&self, generated: &Generated) -> Option<Tally> {
        self.args.draft.draft.is_some().then(|| Tally::of(&generated.rounds))
    }

    /// `started` is when the command began to load.
    fn once(&self, prompt: Prompt, pictures: Vec<Arc<Picture>>, started: Instant) -> Result<()> {
        let ask = self.ask(Prompt { settled: 0, ..prompt.clone() }, pictures);
        let prompt = &prompt.tokens;
        let mut runtime =
            self.start(Purpose::OneReply { prompt_tokens: prompt.len(), new_tokens: self.new_tokens() })?;
        let load = started.elapsed();
        // What writes to the pipe may be slower than the load, so it is asked about again after the reply.
        let mut piped = PipedText::default();
        piped.warn_if_unread();
        let reply = self.reply(&mut runtime, ask)?;
        piped.warn_if_unread();
        if self.args.json {
            return print_json(&self.report(runtime.engine(), prompt, &reply, load)?);
        }
        let generated = &reply.generated;
        if io::stderr().is_terminal()
            && let Some((prefill, decode)) = rate(prompt.len(), generated.prefill).zip(decode_rate(generated))
        {
            eprintln!("[{}: prefill {prefill:.0} tokens/s, decode {decode:.1} tokens/s]", runtime.engine().name());
        }
        if let Some(tally) = self.tally(generated) {
            eprintln!("[{tally}]");
        }
        Ok(())
    }

    fn report(&self, engine: &Engine, prompt: &[u32], reply: &Reply, load: Duration) -> Result<serde_json::Value> {
        let Reply { generated, text } = reply;
        let mut report = json!({
            "tokens": generated.tokens,
            "text": self.text.tokenizer.is_some().then_some(text),
            "finish_reason": if generated.finish == Finish::Stop { "stop" } else { "length" },
            "prompt_tokens": prompt,
            "seed": self.sampling.seed,
            "tape_hash": engine.compiler().family_hash()?,
            "timings": {
                "load_s": load.as_secs_f64(),
                "prefill_s": generated.prefill.as_secs_f64(),
                "decode_s": generated.decode.as_secs_f64(),
                "prefill_tok_s": rate(prompt.len(), generated.prefill),
                "decode_tok_s": decode_rate(generated),
            },
        });
        if let Some(tally) = self.tally(generated) {
            let round = |round: &Round| json!({"drafted": round.drafted, "accepted": round.accepted});
            report["rounds"] = generated.rounds.iter().map(round).collect();
            report["acceptance"] = tally.acceptance().into();
            report["tokens_per_round"] = tally.tokens_per_round().into();
        }
        Ok(report)
    }

    /// Prints a part of a reply, unless JSON is wanted.
    fn show(&self, text: &str) -> io::Result<()> {
        if self.args.json { Ok(()) } else { print(text) }
    }

    /// Continues a prompt, and shows the reply as it comes.
    fn reply(&self, runtime: &mut Runtime, ask: Ask) -> Result<Reply> {
        let mut whole = String::new();
        let mut ended = None;
        for event in runtime.stream(self.text, ask)? {
            let text = match event? {
                Event::Token { said, .. } if self.text.tokenizer.is_some() => said.content,
                Event::Token { id, .. } if whole.is_empty() => id.to_string(),
                Event::Token { id, .. } => format!(",{id}"),
                Event::End { said, generated } => {
                    ended = Some(generated);
                    said.content
                }
            };
            self.show(&text)?;
            whole += &text;
        }
        self.show("\n")?;
        let generated = ended.expect("a stream that has not failed gives its end");
        self.warn_if_full(runtime, &generated);
        Ok(Reply { generated, text: whole })
    }

    fn warn_if_full(&self, runtime: &mut Runtime, generated: &Generated) {
        if generated.finish == Finish::Length && generated.tokens.len() < self.new_tokens() {
            tracing::warn!("the context of {} tokens is full", runtime.engine().context());
        }
    }
}
