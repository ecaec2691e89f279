//! `hipc logits`: every position's logits, and optionally every layer's residual, as safetensors.

use std::path::PathBuf;

use anyhow::Result;
use hipc_dispatch::{Feed, Sampling, Settings, Want};
use safetensors::Dtype;

use crate::analysis::tensor_file;
use crate::load::{DeviceArgs, ModelArgs, TokenList, count};
use crate::output::OutputFile;

/// In the notes of every file of logits.
pub const FORMAT: &str = "hipc-logits";
pub const VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", allow_hyphen_values = true)]
    tokens: TokenList,
    /// The safetensors file to write, with `tokens`, and `logits` as F32 [tokens, vocabulary]
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Rows in each step [default: as one prefill]
    #[arg(long, value_name = "R", value_parser = count(1..=8192))]
    rows: Option<usize>,
    /// Add `hidden.<i>`, the residual after each layer
    #[arg(long)]
    hidden: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn main(args: &Args) -> Result<()> {
    let loaded = args.model.load(None)?;
    let tokens = loaded.given_tokens(&args.tokens.0)?;
    let graph = &loaded.model.graph;
    let mut file = OutputFile::create(&args.out)?;
    let settings = args.device.settings(loaded.context(args.device.context, tokens.len(), 0)?);
    let mut engine = loaded.engine(&Settings { batch_rows: args.rows, ..settings })?;
    let sequence = engine.open(Sampling::GREEDY)?;
    let layers = if args.hidden { &graph.hidden[..] } else { &[] };
    let mut tensors = vec![
        ("tokens".into(), Dtype::I64, vec![tokens.len()]),
        ("logits".into(), Dtype::F32, vec![tokens.len(), graph.vocabulary()]),
    ];
    tensors.extend(
        layers
            .iter()
            .enumerate()
            .map(|(layer, &node)| (format!("hidden.{layer}"), Dtype::F32, vec![tokens.len(), graph[node].len])),
    );
    file.write(&tensor_file::header(tensors, tensor_file::notes(FORMAT, VERSION))?)?;
    file.write_integers(tokens.iter().map(|&token| token.into()))?;
    let mut hidden = vec![Vec::new(); layers.len()];
    for chunk in tokens.chunks(engine.batch_rows()) {
        loaded.blame(engine.run_batch(&[Feed { sequence: &sequence, tokens: chunk, want: Want::All }], args.hidden))?;
        file.write_floats(&engine.logits()?)?;
        for (layer, values) in hidden.iter_mut().enumerate() {
            values.extend(engine.hidden(layer)?);
        }
    }
    hidden.iter().try_for_each(|values| file.write_floats(values))?;
    file.finish()
}
