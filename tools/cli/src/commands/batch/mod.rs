//! `hipc batch`: a file of requests, in the form of OpenAI's batches.

mod requests;
mod results;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use hipc_server::{Models, Order};
use results::Results;

use crate::output::step_progress;
use crate::served::ServedArgs;

/// The arguments of `hipc batch`.
#[derive(clap::Args)]
pub struct Args {
    /// The requests: on each line, a JSON object with `custom_id`, `url` and `body`
    #[arg(short = 'f', long, value_name = "FILE")]
    file: PathBuf,
    /// The results, a line for each request. Those that it has already are not run again
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    served: ServedArgs,
}

pub fn main(args: &Args) -> Result<()> {
    let mut requests = requests::read(&args.file)?;
    let total = requests.len();
    let source = args.served.source(None);
    let mut results = Results::open(&args.out, &requests, &source.id)?;
    requests.retain(|request| !results.has(request));
    if requests.len() < total {
        eprintln!("{} of the {total} requests have a result already.", total - requests.len());
    }
    if !requests.is_empty() {
        // A line may name any model, since the file may have been written for another.
        let models = Models { sources: vec![source], aliases: vec!["*".to_owned()], most_loaded: 1 };
        let count = requests.len();
        let orders =
            requests.into_iter().map(|request| Order { key: request.label, path: request.url, body: request.body });
        // It is drawn once the model has loaded, which has a bar of its own.
        let bar = std::cell::LazyCell::new(|| step_progress("answering", count));
        let orders = orders.inspect(|_| bar.tick());
        // Twice as many as run, so that the next is always prepared.
        hipc_server::answer_all(models, 2 * args.served.parallel, orders, |label, answer| {
            bar.inc(1);
            results.add(&label, answer)
        })?;
    }
    let failures = results.finish()?;
    eprintln!("{}: {} answered, {} failed", args.out.display(), total - failures.len(), failures.len());
    if let Some(first) = failures.first() {
        eprintln!("The first to fail was {first}\nTo run a request again, remove its line from the results.");
    }
    ensure!(failures.len() < total, "{}: every request has failed", args.file.display());
    Ok(())
}
