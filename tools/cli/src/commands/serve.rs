//! `hipc serve`: the OpenAI API over HTTP.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use hipc_dispatch::Capacity;
use hipc_runtime::{Purpose, Runtime, Text};
use hipc_server::{Access, Model, Port};

use crate::args::{DeviceArgs, DraftArgs, ModelArgs, SelfCheckArgs, count};

/// The prefixes that the cache is sized for, unless a flag gives their number. More are kept if there is room.
const LEAST_PREFIXES: usize = 16;

/// The arguments of `hipc serve`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The address to listen on; 0.0.0.0 takes connections from other machines
    #[arg(long, value_name = "H", default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, value_name = "P", default_value_t = 8000)]
    port: u16,
    /// The model's id in the API [default: <WEIGHTS> as typed]
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    model_id: Option<String>,
    /// The key that requests to /v1 must bear
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// Read the key from a file, which keeps it out of the list of processes
    #[arg(long, value_name = "FILE", conflicts_with = "api_key")]
    api_key_file: Option<PathBuf>,
    /// A name under which web pages may reach a server that has no key, such as '*.example.org'; may be repeated
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    allow_host: Vec<String>,
    /// Requests that run at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count(1..=256))]
    parallel: usize,
    /// Further requests that may wait; the rest get 429
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(0..=65_536))]
    queue: usize,
    /// Prompts that are kept for later ones to start from [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = count(0..=512))]
    prefixes: Option<usize>,
    /// Positions in the cache, for all requests together [default: as many as fit, up to a whole context each]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 30))]
    cache_tokens: Option<usize>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    self_check: SelfCheckArgs,
    #[command(flatten)]
    draft: DraftArgs,
}

pub fn main(args: &Args) -> Result<()> {
    let api_key = api_key(args)?;
    let port = Port::bind(&args.host, args.port)?;
    if api_key.is_none() && !port.is_local() {
        tracing::warn!("anyone who can reach {} may use this server; --api-key prevents that", args.host);
    }
    let loaded = args.model.load(None, &args.device)?;
    let text = Text::of(&loaded.checkpoint)?;
    ensure!(text.tokenizer.is_some(), "{}: it has no tokenizer, which a server needs", args.model.weights);
    let prefixes = args.prefixes.unwrap_or(LEAST_PREFIXES);
    let purpose = Purpose::Serve(Capacity { running: args.parallel, prefixes });
    let draft = args.draft.options();
    let context = purpose.context(&loaded, args.device.context, &draft)?;
    let mut settings = args.self_check.over(args.device.settings(context));
    settings.cache_tokens = args.cache_tokens;
    settings.spare_sequences = args.prefixes.is_none();
    let mut runtime = Runtime::start(&loaded, purpose, &settings, &draft)?;

    let id = args.model_id.as_ref().unwrap_or(&args.model.weights).clone();
    let model = Model::new(id, text, runtime.engine());
    let hosts = [&args.allow_host[..], std::slice::from_ref(&args.host)].concat();
    hipc_server::serve(port, model, runtime, Access { api_key, hosts }, args.parallel + args.queue)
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
