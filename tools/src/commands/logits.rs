//! `hipc logits`: every position's logits, and optionally every layer's residual, as safetensors.

use std::path::PathBuf;

use anyhow::Result;
use hipc_dispatch::{Feed, Sampling, Want};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::load::{DeviceArgs, ModelArgs, TokenList, count};
use crate::output::OutputFile;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", allow_hyphen_values = true)]
    tokens: TokenList,
    /// The safetensors file to write, with `logits` as F32 [tokens, vocabulary]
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
    let (tokens, file) = (loaded.tokens(&args.tokens.0)?, OutputFile::create(&args.out)?);
    let mut settings = args.device.settings(loaded.context(args.device.context, tokens.len(), 0)?);
    settings.step_rows = args.rows;
    let mut engine = loaded.engine(&settings)?;
    let sequence = engine.open(Sampling::GREEDY)?;
    let layers = if args.hidden { loaded.model.graph.hidden.len() } else { 0 };
    let mut tensors = Vec::from_iter(
        ["logits".into()]
            .into_iter()
            .chain((0..layers).map(|layer| format!("hidden.{layer}")))
            .map(|name| (name, Vec::new())),
    );
    for chunk in tokens.chunks(engine.step_rows()) {
        loaded.blame(engine.step(&[Feed { sequence: &sequence, tokens: chunk, want: Want::All }], args.hidden))?;
        for (at, (_, bytes)) in tensors.iter_mut().enumerate() {
            let values = if at == 0 { engine.logits()? } else { engine.hidden(at - 1)? };
            bytes.extend(values.into_iter().flat_map(f32::to_le_bytes));
        }
    }
    drop(engine);
    let views = tensors.iter().map(|(name, bytes)| {
        Ok((name, TensorView::new(Dtype::F32, vec![tokens.len(), bytes.len() / 4 / tokens.len()], bytes)?))
    });
    file.finish(&safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)
}
