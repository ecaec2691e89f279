//! `hipc diff`: whether two runs agree and, if not, where they first part.

mod blame;
mod calls;
mod comparison;
mod forms;
mod landmark;
mod limits;
mod shadow;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hipc_dispatch::{DeviceKind, Picture, Settings};
use hipc_ir::encoder::Encodes;
use hipc_runtime::{Conversation, Loaded, Loader, Sort, Text};
use hipc_text::Length;
use wildmatch::WildMatch;

use crate::analysis::tensor_file::Reader;
use crate::analysis::verdict::Outcome;
use crate::args::{BindArgs, DEVICES, DeviceArgs, ModelArgs, RandomArgs, TokenList, between, count};
use crate::output::{print, print_json};

const USUAL_LENGTH: usize = 48;
const USUAL_PATCHES: usize = 128;

/// The arguments of `hipc diff`.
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
    /// Rows in each batch [default: a prefill, a few rows, and then single ones]
    #[arg(long, value_name = "R", value_parser = count(1..=8192))]
    rows: Option<usize>,
    /// The largest relative error that agrees, in place of the limits that follow from the dtypes
    #[arg(long, value_name = "E", value_parser = between(0.0, 1e6))]
    tolerance: Option<f32>,
    /// Leave out the values whose names match, such as '*.queries'; may be repeated
    #[arg(long, value_name = "GLOB")]
    ignore: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    random: RandomArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

/// What `--against` names.
enum Against {
    Executor(DeviceKind),
    /// The same device, without captured graphs.
    Direct,
    /// The same device, with launches that do not overlap.
    Serial,
    /// The same device, with this many rows in each batch.
    Rows(usize),
    /// Other weights, or another program.
    Model(Box<Loaded>),
    /// The values that some other run recorded in a file.
    Dump(Reader),
}

impl Args {
    fn ignores(&self, name: &str) -> bool {
        self.ignore.iter().any(|pattern| WildMatch::new(pattern).matches(name))
    }

    fn against(&self) -> Result<Against> {
        let text = self.against.as_str();
        if let Some(&(_, device)) = DEVICES.iter().find(|(name, _)| *name == text) {
            return Ok(Against::Executor(device));
        }
        if let Some(rows) = text.strip_prefix("rows=") {
            let Ok(rows @ 1..=8192) = rows.parse::<usize>() else {
                bail!("--against {text}: R is from 1 to 8192");
            };
            return Ok(Against::Rows(rows));
        }
        let path = Path::new(text);
        match text {
            "direct" => Ok(Against::Direct),
            "serial" => Ok(Against::Serial),
            _ if text.ends_with(".ron") => self.other_model(text, &self.model.name.weights, &self.model.binding),
            _ if Reader::is_record(path)? => Ok(Against::Dump(Reader::open(path)?)),
            _ if !path.exists() && !text.contains(['/', '.']) => {
                bail!("--against {text}: expected reference, cpu, cuda, emulated, direct, serial, rows=R, or a path")
            }
            _ => self.other_model(&self.model.name.program, text, &self.model.binding.for_reference()),
        }
    }

    fn other_model(&self, program: &str, weights: &str, binding: &BindArgs) -> Result<Against> {
        ensure!(self.random.random.is_none(), "--random goes with an executor, `direct`, `serial` or `rows=R`");
        let loaded = Loader { sort: Sort::Any, ..binding.loader(self.device.context) }.open(program, weights)?;
        ensure!(loaded.checkpoint.has_weights(), "{weights}: there is a config, but no weights");
        Ok(Against::Model(loaded.into()))
    }

    /// The tokens to run: a dump's own, or those given, or else random ones.
    fn tokens(&self, loaded: &Loaded, against: &Against) -> Result<Vec<u32>> {
        if let Some(Encodes::Image(tower)) = &loaded.model.graph.encodes {
            let has_tokens = self.tokens.is_some() || self.prompt.is_some() || matches!(against, Against::Dump(_));
            ensure!(!has_tokens, "a tower has no tokens: it is compared on a picture of noise, of about -n patches");
            let picture = Picture::of_noise(tower, self.length.unwrap_or(USUAL_PATCHES));
            return Ok(vec![0; picture.patches(tower)]);
        }
        let given = self.given_tokens(loaded)?;
        if let Against::Dump(dump) = against {
            return self.dump_tokens(loaded, dump, given);
        }
        if let Some(given) = given {
            return Ok(given);
        }
        let length = match self.length {
            Some(length) => length,
            None => loaded.context(None, 0, USUAL_LENGTH)?,
        };
        Ok(loaded.random_tokens(length))
    }

    /// The tokens of `--tokens` or `--prompt`.
    fn given_tokens(&self, loaded: &Loaded) -> Result<Option<Vec<u32>>> {
        if let Some(ids) = &self.tokens {
            return Ok(Some(loaded.given_tokens(&ids.0)?));
        }
        let Some(text) = &self.prompt else { return Ok(None) };
        let tokenizer = Text::tokenizer_of(&loaded.checkpoint)?
            .with_context(|| format!("{}: it has no tokenizer", self.model.name.weights))?;
        if loaded.model.graph.encodes.is_some() {
            return Ok(Some(tokenizer.encode_input(text, None, Length { most: usize::MAX, cuts: false })?.tokens));
        }
        let mut conversation = Conversation::new(&tokenizer, true, None)?;
        conversation.add("user", text);
        let tokens = conversation.tokens()?;
        Ok(Some(tokens))
    }

    /// A dump's tokens, which must match whatever the flags say of them.
    fn dump_tokens(&self, loaded: &Loaded, dump: &Reader, given: Option<Vec<u32>>) -> Result<Vec<u32>> {
        let ids = dump.integers("tokens", 0..dump.elements("tokens")?)?;
        let own = loaded.tokens(&ids, &dump.path)?;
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

    /// Cuts tokens into batches that between them reach the prefill, few-row and decode kernels. An encoder's stay whole.
    fn batches<'t>(&self, loaded: &Loaded, tokens: &'t [u32]) -> Vec<&'t [u32]> {
        const PREFILL_ROWS: usize = 512;
        const FEW: usize = 4;
        const SINGLES: usize = 3;
        if loaded.model.graph.encodes.is_some() {
            return vec![tokens];
        }
        if let Some(rows) = self.rows {
            return tokens.chunks(rows).collect();
        }
        let (prefill, rest) = tokens.split_at(tokens.len().saturating_sub(FEW + SINGLES));
        let (few, singles) = rest.split_at(rest.len().saturating_sub(SINGLES));
        prefill.chunks(PREFILL_ROWS).chain(few.chunks(FEW)).chain(singles.chunks(1)).collect()
    }

    fn settings(&self, loaded: &Loaded, length: usize) -> Result<Settings> {
        Ok(self.device.settings(loaded.context(self.device.context, length, 0)?))
    }
}

/// A misspelt `--ignore` would leave the user wondering why a value is still judged.
fn warn_of_idle_patterns(args: &Args, loaded: &Loaded, against: &Against) {
    if args.ignore.is_empty() {
        return;
    }
    let mut names = Vec::from_iter(landmark::all_landmarks(loaded).into_iter().map(|landmark| landmark.name));
    if let Against::Dump(dump) = against {
        names.extend(dump.header.tensors().into_keys());
    }
    for pattern in &args.ignore {
        if !names.iter().any(|name| WildMatch::new(pattern).matches(name)) {
            tracing::warn!("--ignore {pattern} matches no value");
        }
    }
}

pub fn main(args: &Args) -> Result<()> {
    let loader = Loader { sort: Sort::Any, ..args.model.loader(&args.device) };
    let loaded = args.model.load_with(&loader, args.random.random)?;
    let against = args.against()?;
    let cuts_rows = args.rows.is_some() || matches!(against, Against::Rows(_));
    ensure!(
        !cuts_rows || loaded.model.graph.encodes.is_none(),
        "an encoder's input runs whole, so its rows cannot be chosen"
    );
    if let Against::Model(other) = &against {
        let is_alike = other.model.graph.pooling() == loaded.model.graph.pooling();
        ensure!(
            is_alike,
            "--against {}: one model pools its rows otherwise than the other, or not at all",
            args.against
        );
    }
    let tokens = args.tokens(&loaded, &against)?;
    warn_of_idle_patterns(args, &loaded, &against);
    let verdict = match &against {
        Against::Executor(device) => shadow::compare(args, &loaded, &tokens, *device)?,
        Against::Direct => landmark::direct(args, &loaded, &tokens)?,
        Against::Serial => landmark::serial(args, &loaded, &tokens)?,
        Against::Rows(rows) => landmark::rows(args, &loaded, &tokens, *rows)?,
        Against::Model(other) => landmark::model(args, &loaded, &tokens, other)?,
        Against::Dump(dump) => landmark::dump(args, &loaded, &tokens, dump)?,
    };
    let printed = if args.json { print_json(&verdict) } else { print(verdict.text()).map_err(Into::into) };
    super::concluded(verdict.outcome() == Outcome::Agrees, printed)
}
