//! `hipc logits`: every position's logits, and optionally every layer's residual, as safetensors.

use std::path::PathBuf;

use anyhow::Result;
use hipc_dispatch::{Feed, Sampling, Settings, Want};
use hipc_ir::NodeId;
use hipc_ir::graph::Graph;

use crate::analysis::tensor_file::{self, Entry};
use crate::args::{DeviceArgs, ModelArgs, TokenList, count};
use crate::output::OutputFile;

/// In the notes of every file of logits.
pub const FORMAT: &str = "hipc-logits";
pub const VERSION: u32 = 1;

/// The arguments of `hipc logits`.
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
    /// Rows in each batch [default: as one prefill]
    #[arg(long, value_name = "R", value_parser = count(1..=8192))]
    rows: Option<usize>,
    /// Add `hidden.<i>`, the residual after each layer
    #[arg(long)]
    hidden: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn main(args: &Args) -> Result<()> {
    let loaded = args.model.load(None, &args.device)?;
    let tokens = loaded.given_tokens(&args.tokens.0)?;
    let graph = &loaded.model.graph;
    let mut file = OutputFile::create(&args.out)?;
    let context = loaded.context(args.device.context, tokens.len(), 0)?;
    let settings = args.device.settings(context);
    let mut engine = loaded.engine(&Settings { batch_rows: args.rows, ..settings })?;
    let sequence = engine.open(Sampling::GREEDY)?;
    let layers = if args.hidden { &graph.hidden[..] } else { &[] };
    file.write(&header(graph, layers, tokens.len())?)?;
    file.write_integers(tokens.iter().map(|&token| token.into()))?;

    // Logits are written as they come. Each layer's residuals follow them in the file, and so have to wait.
    let mut hidden: Vec<Vec<f32>> = vec![Vec::new(); layers.len()];
    for batch in tokens.chunks(engine.batch_rows()) {
        let feed = Feed { sequence: &sequence, tokens: batch, want: Want::All };
        loaded.blame(engine.run_batch(&[feed], args.hidden))?;
        file.write_floats(&engine.logits()?)?;
        for (layer, values) in hidden.iter_mut().enumerate() {
            values.extend(engine.hidden(layer)?);
        }
    }
    for values in &hidden {
        file.write_floats(values)?;
    }
    file.finish()
}

/// Lists the tokens, the logits, and then the residuals of these `layers`.
fn header(graph: &Graph, layers: &[NodeId], rows: usize) -> Result<Vec<u8>> {
    let mut tensors = vec![Entry::integers("tokens", &[rows]), Entry::floats("logits", &[rows, graph.vocabulary()])];
    for (layer, &node) in layers.iter().enumerate() {
        tensors.push(Entry::floats(&format!("hidden.{layer}"), &[rows, graph[node].len]));
    }
    tensor_file::header(tensors, tensor_file::notes(FORMAT, VERSION))
}
