//! The `hipc` command. Results go to stdout, and progress and logs to stderr. It exits with 0 on success, 1 on a fault in
//! the input or a failed comparison, and 2 on wrong usage.

mod analysis;
mod args;
mod commands;
mod input;
mod output;
mod quantize;
#[cfg(feature = "server")]
mod served;
mod signals;
mod tally;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;

const EXAMPLES: &str = "\
Examples:
  hipc run HuggingFaceTB/SmolLM2-135M-Instruct    Download a model, and chat with it
  hipc run model.gguf -p 'Why is the sky blue?'   Ask one question
  hipc serve model.gguf                           Serve agents and a chat page, at http://127.0.0.1:8000
  hipc batch model.gguf -f in.jsonl --out out.jsonl
  hipc check mine.ron checkpoint/                 Check a program of your own against its weights";

/// Compiles a language model's step program against its checkpoint, and runs it.
#[derive(Parser)]
#[command(name = "hipc", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log what is loaded and compiled
    #[arg(short, long, global = true)]
    verbose: bool,
}

/// Its subcommands.
#[derive(Subcommand)]
enum Command {
    /// Chat with a model, or ask it one question
    Run(commands::run::Args),
    /// Serve OpenAI's and Anthropic's APIs, and a chat page
    #[cfg(feature = "server")]
    Serve(commands::serve::Args),
    /// Answer a file of requests, and go on where an earlier run ended
    #[cfg(feature = "server")]
    Batch(commands::batch::Args),
    /// Print the embeddings of texts, or their scores for a query
    Embed(commands::embed::Args),
    /// Write the logits of given tokens
    Logits(commands::logits::Args),
    /// Check a program's types, and its tensor contract against a checkpoint's headers
    Check(commands::check::Args),
    /// Print a lowered tape, or its hash
    Tape(commands::tape::Args),
    /// Measure prefill and decode speed
    Bench(commands::bench::Args),
    /// Find the fastest settings of this GPU for a model, and keep them
    Tune(commands::tune::Args),
    /// Say whether two runs agree and, if not, where they first part
    Diff(commands::diff::Args),
    /// Show where one batch's time and bytes go
    Profile(commands::profile::Args),
    /// Measure perplexity on a text, and KL against a reference
    Eval(commands::eval::Args),
    /// Collect each linear's Hessian on a text
    Calibrate(commands::calibrate::Args),
    /// Write a model as a GGUF file, rounded against what its matrices read
    Quantize(commands::quantize::Args),
    /// Write a starting program for a checkpoint, from the nearest built-in one
    New(commands::new::Args),
    /// Download a model from the Hugging Face Hub
    #[cfg(feature = "hub")]
    Pull(commands::cache::PullArgs),
    /// List the downloaded models
    #[cfg(feature = "hub")]
    List(commands::cache::ListArgs),
    /// Remove downloaded models
    #[cfg(feature = "hub")]
    Rm(commands::cache::RemoveArgs),
    /// List the built-in programs and libraries, or print one
    Programs(commands::programs::Args),
    /// Report what this machine has, and how to get what it lacks
    Doctor(commands::doctor::Args),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// A server finishes its requests when it is interrupted.
    fn handles_interrupts(&self) -> bool {
        match self {
            #[cfg(feature = "server")]
            Self::Serve(_) => true,
            _ => false,
        }
    }
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "hipc", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

/// Exits on wrong usage, with that of the subcommand.
fn parse(words: impl IntoIterator<Item = OsString>) -> Cli {
    let mut command = Cli::command();
    let matches = command.try_get_matches_from_mut(words).unwrap_or_else(|error| error.exit());
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| {
        let subcommand = matches.subcommand_name().and_then(|name| command.find_subcommand_mut(name));
        error.format(subcommand.expect("only a subcommand's arguments can be at fault by now")).exit()
    })
}

/// Runs the command with these words, of which the first is its name, and gives its exit code. It must be the first thing
/// that its process does.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    // A library's error takes a lock for its backtrace, which a process that is forked meanwhile would wait on for ever.
    // SAFETY: no other thread has been started yet.
    unsafe { std::env::set_var("RUST_LIB_BACKTRACE", "0") };
    let cli = parse(words);
    let ours = Targets::new().with_target("hipc", if cli.verbose { Level::INFO } else { Level::WARN });
    let log = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false)
        .without_time();
    tracing_subscriber::registry().with(log).with(ours).init();
    signals::explain_bus_errors();
    if !cli.command.handles_interrupts() {
        signals::clean_up_when_interrupted();
    }
    let result = match cli.command {
        Command::Run(args) => commands::run::main(&args),
        #[cfg(feature = "server")]
        Command::Serve(args) => commands::serve::main(&args),
        #[cfg(feature = "server")]
        Command::Batch(args) => commands::batch::main(&args),
        Command::Embed(args) => commands::embed::main(&args),
        Command::Logits(args) => commands::logits::main(&args),
        Command::Check(args) => commands::check::main(&args),
        Command::Tape(args) => commands::tape::main(&args),
        Command::Bench(args) => commands::bench::main(&args),
        Command::Tune(args) => commands::tune::main(&args),
        Command::Diff(args) => commands::diff::main(&args),
        Command::Profile(args) => commands::profile::main(&args),
        Command::Eval(args) => commands::eval::main(&args),
        Command::Calibrate(args) => commands::calibrate::main(&args),
        Command::Quantize(args) => commands::quantize::main(&args),
        Command::New(args) => commands::new::main(&args),
        #[cfg(feature = "hub")]
        Command::Pull(args) => commands::cache::pull(&args),
        #[cfg(feature = "hub")]
        Command::List(args) => commands::cache::list(&args),
        #[cfg(feature = "hub")]
        Command::Rm(args) => commands::cache::remove(&args),
        Command::Programs(args) => commands::programs::main(&args),
        Command::Doctor(args) => commands::doctor::main(&args),
        Command::Completions { shell } => completions(shell),
    };
    match result {
        Ok(()) => SUCCESS,
        Err(error) if error.is::<commands::Disagreement>() => FAILURE,
        // Whoever reads our output has seen enough.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            SUCCESS
        }
        Err(error) => {
            let message = format!("{error:#}");
            _ = writeln!(std::io::stderr(), "error: {}", message.strip_prefix("error: ").unwrap_or(&message));
            FAILURE
        }
    }
}
