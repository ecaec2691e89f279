//! `hipc calibrate`: what each linear reads on a text, for quantizers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hipc_dispatch::{Feed, Sampling, Want};
use hipc_ir::syntax::{ContainerKind, Rule};
use hipc_runtime::Loaded;
use indicatif::ProgressBar;
use rayon::prelude::*;

use crate::analysis::corpus::{Corpus, CorpusArgs};
use crate::analysis::hessians::{self, FORMAT, Input, Sum, VERSION};
use crate::analysis::imatrix;
use crate::analysis::tensor_file::{self, Entry};
use crate::args::{DeviceArgs, ModelArgs, count};
use crate::output::{OutputFile, destination, print, print_json, token_progress};

/// The arguments of `hipc calibrate`.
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
    /// The most memory for Hessians at one time, in MiB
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

impl Args {
    /// Whether whole Hessians are summed, and not only their diagonals.
    fn whole(&self) -> bool {
        self.out.is_some() && !self.diagonal
    }
}

/// Which Hessian: that of one expert of one input.
#[derive(Clone, Copy)]
struct Matrix {
    /// A place in the list of inputs.
    input: usize,
    expert: usize,
}

/// What stays in memory of an input's Hessians, expert after expert.
#[derive(Clone, Default)]
struct Totals {
    diagonals: Vec<f32>,
    /// How many vectors each expert read.
    rows: Vec<i64>,
}

/// The file of `--imatrix`, and the rules that give weights their GGUF names.
struct Importance<'a> {
    file: OutputFile<'a>,
    rules: &'a [Rule],
}

/// How much of the model the text reached. Each expert counts as a linear of its own.
#[derive(Default)]
struct Coverage<'a> {
    linears: usize,
    covered: usize,
    /// By module, the experts that read nothing.
    unreached: BTreeMap<&'a str, Vec<usize>>,
}

pub fn main(args: &Args) -> Result<()> {
    ensure!(
        args.out.as_deref().map(destination) != args.imatrix.as_deref().map(destination),
        "--out and --imatrix must be different files"
    );
    let loaded = args.model.load(None, &args.device)?;
    ensure!(
        !loaded.model.is_amended(),
        "{}: Hessians are for a checkpoint's matrices as it stores them, so not with --lora, nor with act-order weights",
        args.model.name.weights
    );
    let corpus = Corpus::open(&args.corpus, &loaded, &args.device)?;
    ensure!(corpus.tokens > 0, "{}: it has no tokens", corpus.name);
    let inputs = hessians::inputs(&loaded.model.graph);
    let importance = args.imatrix.as_deref().map(|path| Importance::create(path, &loaded)).transpose()?;
    let mut out = args.out.as_deref().map(OutputFile::create).transpose()?;
    if let Some(file) = &mut out {
        file.write(&header(&loaded, &inputs, args.whole())?)?;
    }

    let readings = plan_readings(args, &inputs);
    let totals = measure(args, &loaded, &corpus, &inputs, &readings, &mut out)?;
    if let Some(mut file) = out {
        file.write_integers(row_counts(&totals))?;
        file.finish()?;
    }
    if let Some(importance) = importance {
        importance.write(&loaded, &corpus, &inputs, &totals)?;
    }
    report(args, &corpus, &Coverage::new(&loaded, &inputs, &totals), &totals, readings.len())
}

/// Lists all matrices, and then all row counts. Linears that read one input have one Hessian, which is stored under the
/// name of the first, its owner. A note names the owner of each of the others.
fn header(loaded: &Loaded, inputs: &[Input], whole: bool) -> Result<Vec<u8>> {
    let mut matrices = Vec::new();
    let mut counts = Vec::new();
    let mut shared = BTreeMap::new();
    let names = hessians::names_in_the_file(loaded, inputs);
    for input in inputs {
        let owners = &names[&input.tensors[0]];
        let mut shape = if whole { vec![input.width, input.width] } else { vec![input.width] };
        // Where the checkpoint stacks its experts in one tensor, their Hessians are stacked too.
        if input.has_experts() && owners.len() == 1 {
            shape.insert(0, input.experts);
        }
        for owner in owners {
            matrices.push(Entry::floats(owner, &shape));
            counts.push(Entry::integers(&format!("{owner}.rows"), &[input.experts / owners.len()]));
        }
        for &tensor in &input.tensors {
            for (name, owner) in names[&tensor].iter().zip(owners) {
                if name != owner {
                    shared.insert(name, owner);
                }
            }
        }
    }
    let mut notes = tensor_file::notes(FORMAT, VERSION);
    notes.insert("shared".into(), serde_json::to_string(&shared)?);
    tensor_file::header(matrices.into_iter().chain(counts).collect(), notes)
}

/// Divides the Hessians, in order, among readings of the text, so that those of one reading fit `--memory`. A matrix
/// that is larger than the whole allowance gets a reading to itself.
fn plan_readings(args: &Args, inputs: &[Input]) -> Vec<Vec<Matrix>> {
    let mut readings: Vec<Vec<Matrix>> = Vec::new();
    let mut room: usize = 0;
    for (at, input) in inputs.iter().enumerate() {
        let bytes = if args.whole() { size_of::<f32>() * input.width.pow(2) } else { 0 };
        for expert in 0..input.experts {
            let matrix = Matrix { input: at, expert };
            match readings.last_mut() {
                Some(reading) if bytes <= room => reading.push(matrix),
                _ => {
                    readings.push(vec![matrix]);
                    room = args.memory << 20;
                }
            }
            room = room.saturating_sub(bytes);
        }
    }
    readings
}

/// Makes every reading, and writes each one's Hessians to `out` before the next begins. Gives each input's totals.
fn measure(
    args: &Args,
    loaded: &Loaded,
    corpus: &Corpus,
    inputs: &[Input],
    readings: &[Vec<Matrix>],
    out: &mut Option<OutputFile>,
) -> Result<Vec<Totals>> {
    let whole = args.whole();
    let mut totals = vec![Totals::default(); inputs.len()];
    let bar = token_progress("calibrating", readings.len() * corpus.tokens);
    for reading in readings {
        let mut sums: Vec<_> =
            reading.iter().map(|matrix| Sum::new(&inputs[matrix.input], matrix.expert, whole)).collect();
        gather(args, loaded, corpus, &mut sums, &bar)?;
        for (matrix, sum) in reading.iter().zip(sums) {
            let diagonal: Vec<f32> = sum.diagonal.iter().map(|&value| value as f32).collect();
            if let Some(file) = out.as_mut() {
                file.write_floats(if whole { &sum.values } else { &diagonal })?;
            }
            totals[matrix.input].diagonals.extend(diagonal);
            totals[matrix.input].rows.push(sum.rows);
        }
    }
    Ok(totals)
}

/// One reading of the text, with taps on just these sums' inputs.
fn gather(args: &Args, loaded: &Loaded, corpus: &Corpus, sums: &mut [Sum], bar: &ProgressBar) -> Result<()> {
    let mut taps = BTreeSet::new();
    for used in sums.iter().flat_map(|sum| &sum.input.uses) {
        taps.insert(used.node);
        taps.extend(used.ids);
    }
    let graph = Arc::new(loaded.model.graph.tapping(taps.iter().copied().collect()));
    let mut engine = loaded.engine_for(graph, &corpus.settings(loaded, &args.device)?)?;
    corpus.each_window(|window| {
        let sequence = engine.open(Sampling::GREEDY)?;
        for tokens in window.chunks(corpus.rows) {
            loaded.blame(engine.run_batch(&[Feed { sequence: &sequence, tokens, want: Want::Last }], true))?;
            let mut values = BTreeMap::new();
            for (tap, &node) in taps.iter().enumerate() {
                values.insert(node, engine.hidden(tap)?);
            }
            sums.par_iter_mut().for_each(|sum| {
                for used in &sum.input.uses {
                    sum.add(&values[&used.node], used.ids.map(|ids| &values[&ids][..]));
                }
            });
            bar.inc(tokens.len() as u64);
        }
        engine.close(sequence);
        Ok(())
    })
}

/// How many vectors each Hessian is the sum of, in the order of the file.
fn row_counts(totals: &[Totals]) -> Vec<i64> {
    totals.iter().flat_map(|input| input.rows.iter().copied()).collect()
}

impl<'a> Importance<'a> {
    fn create(path: &'a Path, loaded: &'a Loaded) -> Result<Self> {
        let file = OutputFile::create(path)?;
        let gguf = loaded.definition.containers.get(&ContainerKind::Gguf);
        let gguf = gguf.context("--imatrix takes its names from the program's `gguf` container, and it has none")?;
        Ok(Self { file, rules: &gguf.rules })
    }

    fn write(mut self, loaded: &Loaded, corpus: &Corpus, inputs: &[Input], totals: &[Totals]) -> Result<()> {
        let mut entries = Vec::new();
        for (input, own) in inputs.iter().zip(totals) {
            let mut names = BTreeSet::new();
            for &tensor in &input.tensors {
                names.extend(hipc_arch::names::in_any_file(self.rules, &loaded.model.graph.tensors[tensor].name));
            }
            for name in names {
                entries.push(imatrix::Entry { name, squares: &own.diagonals, rows: &own.rows });
            }
        }
        self.file.write(&imatrix::file(&entries, &corpus.name, corpus.windows, corpus.window))?;
        self.file.finish()
    }
}

impl<'a> Coverage<'a> {
    fn new(loaded: &'a Loaded, inputs: &[Input], totals: &[Totals]) -> Self {
        let mut coverage = Self::default();
        for (input, own) in inputs.iter().zip(totals) {
            let idle: Vec<usize> = (0..input.experts).filter(|&expert| own.rows[expert] == 0).collect();
            coverage.linears += input.tensors.len() * input.experts;
            coverage.covered += input.tensors.len() * (input.experts - idle.len());
            if !idle.is_empty() {
                let name = loaded.model.graph.tensors[input.tensors[0]].name.as_str();
                let module = name.rsplit_once('.').map_or(name, |(module, _)| module);
                coverage.unreached.insert(module, idle);
            }
        }
        coverage
    }
}

fn report(args: &Args, corpus: &Corpus, coverage: &Coverage, totals: &[Totals], readings: usize) -> Result<()> {
    let Coverage { linears, covered, unreached } = coverage;
    let rows = row_counts(totals);
    let matrices = rows.len();
    let fewest = rows.into_iter().min().unwrap_or(0);
    let printed = if args.json {
        print_json(&serde_json::json!({
            "tokens": corpus.tokens,
            "passes": readings,
            "linears": linears,
            "covered": covered,
            "matrices": matrices,
            "fewest_rows": fewest,
            "unreached": unreached,
        }))
    } else {
        let mut text =
            format!("{covered} of {linears} linears covered, by {matrices} matrices of at least {fewest} rows");
        text += &format!("; {} tokens, {readings} pass(es)\n", corpus.tokens);
        for (name, experts) in unreached {
            text += &format!("no token reached {name} {experts:?}\n");
        }
        print(text).map_err(Into::into)
    };
    super::concluded(covered == linears || !args.require_coverage, printed)
}
