//! `hipc diff`: whether two runs agree and, if not, where they first part.

mod landmark;
mod shadow;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hipc_dispatch::{DeviceKind, Settings};

use crate::analysis::tensor_file::Reader;
use crate::load::{self, BindArgs, DEVICES, DeviceArgs, Loaded, ModelArgs, RandomArgs, TokenList, count};
use crate::output::{print, print_json};
use crate::prompt::{self, Conversation};

const USUAL_LENGTH: usize = 48;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// An executor; `direct`; `serial`; `rows=R`; other weights; another program's `.ron` file; or a dump, `F.safetensors`
    #[arg(long, value_name = "X", default_value = "reference")]
    against: String,
    /// Token ids to run [default: a dump's own, or else random ones]
    #[arg(long, value_name = "IDS", group = "input", allow_hyphen_values = true)]
    tokens: Option<TokenList>,
    /// Text to run, without a chat template
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// How many random tokens to run. A window matters only past its own length [default: 48]
    #[arg(short = 'n', long, value_name = "N", group = "input", value_parser = count(1..=1 << 20))]
    length: Option<usize>,
    /// Rows in each step [default: a prefill, a few rows, and then single ones]
    #[arg(long, value_name = "R", value_parser = count(1..=8192))]
    rows: Option<usize>,
    /// The largest relative error that agrees, in place of the limits that follow from the dtypes
    #[arg(long, value_name = "E", value_parser = load::between(0.0, 1e6))]
    tolerance: Option<f32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    random: RandomArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

enum Against {
    Executor(DeviceKind),
    Direct,
    Serial,
    Rows(usize),
    /// Other weights, or another program.
    Model(Box<Loaded>),
    Dump(Reader),
}

impl Args {
    fn against(&self) -> Result<Against> {
        let text = self.against.as_str();
        let path = Path::new(&self.against);
        let other = |program: &str, weights: &str, binding: &BindArgs| -> Result<Against> {
            ensure!(self.random.random.is_none(), "--random goes with an executor, `direct`, `serial` or `rows=R`");
            let loaded = load::bind(program, weights, binding)?;
            ensure!(loaded.checkpoint.has_weights(), "{weights}: there is a config, but no weights");
            Ok(Against::Model(loaded.into()))
        };
        match (DEVICES.iter().find(|device| device.0 == text), text.strip_prefix("rows=")) {
            (Some(device), _) => Ok(Against::Executor(device.1)),
            (_, Some(rows)) => rows
                .parse()
                .ok()
                .filter(|rows| (1..=8192).contains(rows))
                .map(Against::Rows)
                .with_context(|| format!("--against {text}: R is from 1 to 8192")),
            _ if text == "direct" => Ok(Against::Direct),
            _ if text == "serial" => Ok(Against::Serial),
            _ if text.ends_with(".ron") => other(text, &self.model.weights, &self.model.binding),
            _ if Reader::is_record(path)? => Ok(Against::Dump(Reader::open(path)?)),
            _ if !path.exists() && !text.contains(['/', '.']) => {
                anyhow::bail!(
                    "--against {text}: expected reference, cpu, cuda, emulated, direct, serial, rows=R, or a path"
                )
            }
            _ => other(&self.model.program, text, &self.model.binding.unquantized()),
        }
    }

    fn tokens(&self, loaded: &Loaded, against: &Against) -> Result<Vec<u32>> {
        let given = match (&self.tokens, &self.prompt) {
            (Some(ids), _) => Some(loaded.given_tokens(&ids.0)?),
            (_, Some(text)) => {
                let tokenizer = prompt::tokenizer(&loaded.checkpoint)?
                    .with_context(|| format!("{}: it has no tokenizer", self.model.weights))?;
                let mut conversation = Conversation::new(&tokenizer, true, None)?;
                conversation.add("user", text);
                Some(conversation.tokens()?)
            }
            _ => None,
        };
        let Against::Dump(dump) = against else {
            return given.map_or_else(
                || Ok(loaded.random_tokens(self.length.map_or_else(|| loaded.context(None, 0, USUAL_LENGTH), Ok)?)),
                Ok,
            );
        };
        let own = loaded.tokens(&dump.integers("tokens", 0..dump.elements("tokens")?)?, &dump.path)?;
        let path = dump.path.display();
        let asked = given.as_ref().map(Vec::len).or(self.length).unwrap_or(own.len());
        ensure!(!own.is_empty(), "{path}: it has no tokens");
        ensure!(
            asked == own.len(),
            "{path} is of another length: it has {} tokens, and {asked} were asked for",
            own.len()
        );
        ensure!(given.is_none_or(|given| given == own), "{path} is of other tokens than those given");
        Ok(own)
    }

    /// Cuts tokens into steps that between them reach the prefill, few-row and decode kernels.
    fn steps<'t>(&self, tokens: &'t [u32]) -> Vec<&'t [u32]> {
        if let Some(rows) = self.rows {
            return tokens.chunks(rows).collect();
        }
        let (prefill, rest) = tokens.split_at(tokens.len().saturating_sub(7));
        let (few, singles) = rest.split_at(rest.len().saturating_sub(3));
        prefill.chunks(512).chain(few.chunks(4)).chain(singles.chunks(1)).collect()
    }

    fn settings(&self, loaded: &Loaded, length: usize) -> Result<Settings> {
        Ok(self.device.settings(loaded.context(self.device.context, length, 0)?))
    }
}

pub fn main(args: &Args) -> Result<()> {
    let loaded = args.model.load(args.random.random)?;
    let against = args.against()?;
    let tokens = args.tokens(&loaded, &against)?;
    let verdict = match &against {
        Against::Executor(device) => shadow::compare(args, &loaded, &tokens, *device)?,
        Against::Direct => landmark::direct(args, &loaded, &tokens)?,
        Against::Serial => landmark::serial(args, &loaded, &tokens)?,
        Against::Rows(rows) => landmark::rows(args, &loaded, &tokens, *rows)?,
        Against::Model(other) => landmark::model(args, &loaded, &tokens, other)?,
        Against::Dump(dump) => landmark::dump(args, &loaded, &tokens, dump)?,
    };
    super::concluded(
        verdict.agree,
        if args.json { print_json(&verdict) } else { print(verdict.text()).map_err(Into::into) },
    )
}
