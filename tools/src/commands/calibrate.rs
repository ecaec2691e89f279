//! `hipc calibrate`: what each linear reads on a text, for quantizers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hipc_dispatch::{Feed, Sampling, Want};
use hipc_ir::TensorId;
use hipc_ir::syntax::ContainerKind;
use rayon::prelude::*;
use safetensors::Dtype;

use crate::analysis::corpus::{Corpus, CorpusArgs};
use crate::analysis::hessians::{self, Input, Sum};
use crate::analysis::{imatrix, tensor_file};
use crate::load::{DeviceArgs, Loaded, ModelArgs, count};
use crate::output::{OutputFile, print, print_json, token_progress};

const FORMAT: &str = "hipc-calibration";
const VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    corpus: CorpusArgs,
    /// The safetensors file to write, with a Hessian and a row count under each weight's name
    #[arg(long, value_name = "FILE", required_unless_present = "imatrix")]
    out: Option<PathBuf>,
    /// Keep only each Hessian's diagonal
    #[arg(long)]
    diagonal: bool,
    /// Write the diagonals as an importance matrix for GGML's quantizer
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// The most memory for Hessians in one pass over the text, in MiB
    #[arg(long, value_name = "MIB", default_value_t = 4096, value_parser = count(0..=1 << 30))]
    memory: usize,
    /// Exit with 1 if an expert was never reached
    #[arg(long)]
    require_coverage: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

/// The checkpoint's names for a matrix: one, or one for each expert.
fn stored(loaded: &Loaded, tensor: TensorId) -> &[String] {
    loaded.model.summary.as_ref().map_or(&[], |summary| &summary.stored_names[tensor.0])
}

/// All matrices, and then all row counts. A linear that shares another's input has a note that names the other.
fn header(loaded: &Loaded, inputs: &[Input], whole: bool) -> Result<Vec<u8>> {
    let mut matrices = Vec::new();
    let mut counts = Vec::new();
    let mut shared = BTreeMap::new();
    let mut taken = BTreeSet::new();
    for input in inputs {
        let owners = stored(loaded, input.tensors[0]);
        let stacked = Vec::from_iter((input.ids.is_some() && owners.len() == 1).then_some(input.experts));
        for owner in owners {
            ensure!(taken.insert(owner), "`{owner}` multiplies two different inputs, so it has no one Hessian");
            matrices.push((
                owner.clone(),
                Dtype::F32,
                [stacked.clone(), vec![input.width; 1 + usize::from(whole)]].concat(),
            ));
            counts.push((format!("{owner}.rows"), Dtype::I64, vec![input.experts / owners.len()]));
        }
        let others = input.tensors.iter().flat_map(|&tensor| stored(loaded, tensor).iter().zip(owners));
        shared.extend(others.filter(|(name, owner)| name != owner));
    }
    let notes =
        tensor_file::notes(FORMAT, VERSION).into_iter().chain([("shared".into(), serde_json::to_string(&shared)?)]);
    tensor_file::header([matrices, counts].concat(), notes.collect())
}

/// One pass over the text, with taps on just these sums' inputs.
fn gather(args: &Args, loaded: &Loaded, corpus: &Corpus, sums: &mut [Sum], bar: &indicatif::ProgressBar) -> Result<()> {
    let taps = Vec::from_iter(BTreeSet::from_iter(
        sums.iter().flat_map(|sum| sum.input.ids.into_iter().chain([sum.input.node])),
    ));
    let mut engine = loaded
        .engine_for(Arc::new(loaded.model.graph.tapping(taps.clone())), &corpus.settings(loaded, &args.device)?)?;
    corpus.each_window(|window| {
        let sequence = engine.open(Sampling::GREEDY)?;
        for tokens in window.chunks(corpus.rows) {
            loaded.blame(engine.run_batch(&[Feed { sequence: &sequence, tokens, want: Want::Last }], true))?;
            let values =
                (0..taps.len()).map(|tap| Ok((taps[tap], engine.hidden(tap)?))).collect::<Result<BTreeMap<_, _>>>()?;
            sums.par_iter_mut()
                .for_each(|sum| sum.add(&values[&sum.input.node], sum.input.ids.map(|ids| &values[&ids][..])));
            bar.inc(tokens.len() as u64);
        }
        engine.close(sequence);
        Ok(())
    })
}

pub fn main(args: &Args) -> Result<()> {
    ensure!(args.out != args.imatrix, "--out and --imatrix must be different files");
    let loaded = args.model.load(None)?;
    let corpus = Corpus::open(&args.corpus, &loaded, &args.device)?;
    let graph = &loaded.model.graph;
    ensure!(corpus.tokens > 0, "{}: it has no tokens", corpus.name);
    let inputs = hessians::inputs(graph);
    let whole = args.out.is_some() && !args.diagonal;
    let gguf = loaded
        .definition
        .containers
        .get(&ContainerKind::Gguf)
        .context("--imatrix takes its names from the program's `gguf` container, and it has none");
    let importance = args
        .imatrix
        .as_deref()
        .map(|path| Ok::<_, anyhow::Error>((OutputFile::create(path)?, &gguf?.rules)))
        .transpose()?;
    let mut out = args.out.as_deref().map(OutputFile::create).transpose()?;
    out.iter_mut().try_for_each(|file| file.write(&header(&loaded, &inputs, whole)?))?;

    // A matrix that is larger than the whole allowance gets a pass to itself.
    let mut passes = Vec::<Vec<_>>::new();
    let mut room = 0;
    for (at, expert) in
        inputs.iter().enumerate().flat_map(|(at, input)| (0..input.experts).map(move |expert| (at, expert)))
    {
        let bytes = if whole { 4 * inputs[at].width.pow(2) } else { 0 };
        match passes.last_mut().filter(|_| bytes <= room) {
            Some(pass) => pass.push((at, expert)),
            None => {
                passes.push(vec![(at, expert)]);
                room = args.memory << 20;
            }
        }
        room = room.saturating_sub(bytes);
    }
    let mut squares = vec![Vec::new(); inputs.len()];
    let mut rows = vec![Vec::new(); inputs.len()];
    let bar = token_progress("calibrating", passes.len() * corpus.tokens);
    for pass in &passes {
        let mut sums: Vec<_> = pass.iter().map(|&(at, expert)| Sum::new(&inputs[at], expert, whole)).collect();
        gather(args, &loaded, &corpus, &mut sums, &bar)?;
        for (&(at, _), sum) in pass.iter().zip(sums) {
            let diagonal = Vec::from_iter(sum.diagonal.iter().map(|&value| value as f32));
            out.iter_mut().try_for_each(|file| file.write_floats(if whole { &sum.values } else { &diagonal }))?;
            squares[at].extend(diagonal);
            rows[at].push(sum.rows);
        }
    }
    drop(bar);
    if let Some(mut file) = out {
        file.write_integers(rows.concat())?;
        file.finish()?;
    }
    if let Some((mut file, rules)) = importance {
        let mut entries = Vec::new();
        for (at, input) in inputs.iter().enumerate() {
            let names = input
                .tensors
                .iter()
                .flat_map(|&tensor| hipc_arch::names::in_any_file(rules, &graph.tensors[tensor].name));
            entries.extend(BTreeSet::from_iter(names).into_iter().map(|name| imatrix::Entry {
                name,
                squares: &squares[at],
                rows: &rows[at],
            }));
        }
        file.write(&imatrix::file(&entries, &corpus.name, corpus.windows, corpus.window))?;
        file.finish()?;
    }
    report(args, &loaded, &corpus, &inputs, &rows, passes.len())
}

fn report(
    args: &Args,
    loaded: &Loaded,
    corpus: &Corpus,
    inputs: &[Input],
    rows: &[Vec<i64>],
    passes: usize,
) -> Result<()> {
    let mut linears = 0;
    let mut covered = 0;
    let mut unreached = BTreeMap::new();
    for (input, rows) in inputs.iter().zip(rows) {
        let idle = Vec::from_iter((0..input.experts).filter(|&expert| rows[expert] == 0));
        linears += input.tensors.len() * input.experts;
        covered += input.tensors.len() * (input.experts - idle.len());
        let name = &loaded.model.graph.tensors[input.tensors[0]].name;
        unreached
            .extend((!idle.is_empty()).then(|| (name.rsplit_once('.').map_or(name.as_str(), |parts| parts.0), idle)));
    }
    let matrices = rows.concat().len();
    let fewest = rows.concat().into_iter().min().unwrap_or(0);
    let printed = if args.json {
        print_json(&serde_json::json!({
            "tokens": corpus.tokens, "passes": passes, "linears": linears, "covered": covered,
            "matrices": matrices, "fewest_rows": fewest, "unreached": unreached,
        }))
    } else {
        let idle =
            String::from_iter(unreached.iter().map(|(name, experts)| format!("no token reached {name} {experts:?}\n")));
        let summary =
            format!("{covered} of {linears} linears covered, by {matrices} matrices of at least {fewest} rows");
        print(format!("{summary}; {} tokens, {passes} pass(es)\n{idle}", corpus.tokens)).map_err(Into::into)
    };
    super::concluded(covered == linears || !args.require_coverage, printed)
}
