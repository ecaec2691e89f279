//! `hipc serve`: models over HTTP.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use hipc_server::{Access, Models, Origin, Port};

use crate::args::{count, gigabytes};
use crate::served::ServedArgs;

/// A model besides the first.
#[derive(Clone)]
struct Further {
    id: String,
    weights: String,
}

/// The arguments of `hipc serve`.
#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 takes connections from other machines
    #[arg(long, value_name = "H", default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, value_name = "P", default_value_t = 8000)]
    port: u16,
    /// The model's id in the API [default: <WEIGHTS> as typed]
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    model_id: Option<String>,
    /// Another name for the model, such as 'claude-*'; may be repeated
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    alias: Vec<String>,
    /// A further model, which is loaded when a request names it; may be repeated
    #[arg(long = "model", value_name = "[ID=]WEIGHTS", value_parser = further)]
    further: Vec<Further>,
    /// Models that may be loaded at once [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    max_loaded: Option<usize>,
    /// A site whose pages may call the server, such as http://localhost:5173, or '*'; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    cors: Vec<Origin>,
    /// The key that requests to the API must bear
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// Read the key from a file, which keeps it out of the list of processes
    #[arg(long, value_name = "FILE", conflicts_with = "api_key")]
    api_key_file: Option<PathBuf>,
    /// A name under which web pages may reach a server that has no key, such as '*.example.org'; may be repeated
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    allow_host: Vec<String>,
    /// Further requests that may wait; the rest get 429
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(0..=65_536))]
    queue: usize,
    /// A folder in which saved prefixes outlast a restart
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Keep at most this many gigabytes in that folder
    #[arg(long, value_name = "GB", default_value = "10", requires = "cache_dir", value_parser = gigabytes)]
    cache_size: u64,
    #[command(flatten)]
    served: ServedArgs,
}

pub fn main(args: &Args) -> Result<()> {
    let api_key = api_key(args)?;
    let port = Port::bind(&args.host, args.port)?;
    if api_key.is_none() && !port.is_local() {
        tracing::warn!("anyone who can reach {} may use this server; --api-key prevents that", args.host);
    }
    let mut served = args.served.clone();
    if let Some(path) = &args.cache_dir {
        served = served.keeping_prefixes_in(path, args.cache_size)?;
    }
    let mut sources = vec![served.source(args.model_id.as_ref())];
    for Further { id, weights } in &args.further {
        ensure!(
            sources.iter().all(|source| source.id != *id),
            "two models have the id `{id}`; give one as --model ID={weights}"
        );
        sources.push(served.further_source(id, weights)?);
    }
    let models = Models { sources, aliases: args.alias.clone(), most_loaded: args.max_loaded.unwrap_or(usize::MAX) };
    let hosts = [&args.allow_host[..], std::slice::from_ref(&args.host)].concat();
    let access = Access { api_key, hosts, origins: args.cors.clone() };
    hipc_server::serve(port, models, access, served.parallel + args.queue)
}

/// What stands before the first `=` is an id, unless the whole is a path or an address.
fn further(text: &str) -> Result<Further, String> {
    let is_whole = hipc_files::is_present(Path::new(text)) || text.starts_with("https://");
    let (id, weights) = match text.split_once('=') {
        Some(halves) if !is_whole => halves,
        _ => (text, text),
    };
    if id.is_empty() || weights.is_empty() {
        return Err("neither the id nor the weights may be empty".into());
    }
    Ok(Further { id: id.to_owned(), weights: weights.to_owned() })
}

fn api_key(args: &Args) -> Result<Option<String>> {
    let (source, key) = match (&args.api_key, &args.api_key_file) {
        (Some(key), _) => ("--api-key".into(), key.clone()),
        (None, Some(path)) => {
            let name = path.display().to_string();
            (name.clone(), hipc_files::open_stream(path).and_then(std::io::read_to_string).context(name)?)
        }
        (None, None) => return Ok(None),
    };
    let key = key.trim_start_matches('\u{feff}').trim();
    ensure!(
        !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()),
        "{source}: an API key is one word of printable ASCII"
    );
    Ok(Some(key.to_owned()))
}
