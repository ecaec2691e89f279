//! The `hipc` command. Results go to stdout, and progress and logs to stderr. It exits with 0 on success, 1 on a fault in
//! the input or a failed comparison, and 2 on wrong usage.

mod analysis;
mod args;
mod commands;
mod input;
mod output;
mod quantize;
mod signals;
mod tally;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Compiles a language model's step program against its checkpoint, and runs it.
#[derive(Parser)]
#[command(name = "hipc", version)]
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
    /// Generate text
    Run(commands::run::Args),
    /// Serve the OpenAI API over HTTP
    #[cfg(feature = "server")]
    Serve(commands::serve::Args),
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

pub fn main() -> ExitCode {
    let cli = Cli::parse();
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
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<commands::Disagreement>() => ExitCode::FAILURE,
        // Whoever reads our output has seen enough.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let message = format!("{error:#}");
            _ = writeln!(std::io::stderr(), "error: {}", message.strip_prefix("error: ").unwrap_or(&message));
            ExitCode::FAILURE
        }
    }
}
