//! `hipc profile`: where one batch's time and bytes go.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use hipc_dispatch::FEW_ROWS;
use hipc_dispatch::{DeviceKind, Engine, Feed, Probe, Sampling, Settings, Span, Want, size};
use hipc_ir::limits;
use hipc_ir::tape::{Domain, Key};
use hipc_runtime::Loaded;
use serde::Serialize;
use serde_json::json;

use crate::args::sampling::{self, SamplingArgs};
use crate::args::{DeviceArgs, ModelArgs, RandomArgs, count};
use crate::output::{OutputFile, print, print_json};

/// The arguments of `hipc profile`.
#[derive(clap::Args)]
#[command(after_help = sampling::MEASURED_HELP)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Rows in the batch: 1 is decode, and more than 16 a prefill
    #[arg(long, value_name = "R", default_value_t = 1, value_parser = count(1..=8192))]
    rows: usize,
    /// Tokens in the cache before the batch
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count(0..=limits::CONTEXT))]
    depth: usize,
    /// Timed batches; each launch's median is reported
    #[arg(long, value_name = "N", default_value_t = 9, value_parser = count(1..=10_000))]
    repeat: usize,
    /// The slowest launches to list; 0 lists all, in order
    #[arg(long, value_name = "N", default_value_t = 12)]
    top: usize,
    /// Write the launches as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print one JSON object, with every launch
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    random: RandomArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

impl Args {
    /// Whether the batch is like a decode or a verification, and not like a prefill.
    fn few_rows(&self) -> bool {
        self.rows <= FEW_ROWS
    }

    /// A warm-up, and then `--repeat` times a batch whose launches are timed and a batch that is timed as a whole.
    fn batches(&self) -> usize {
        2 * self.repeat + 1
    }
}

/// What the batches after the warm-up took.
#[derive(Default)]
struct Timings {
    /// The seconds of each batch that ran as users run it.
    whole: Vec<f64>,
    /// For each batch that ran launch by launch, the span of each launch.
    spans: Vec<Vec<Span>>,
    /// The device's bytes a second, measured before each batch.
    bandwidths: Vec<f64>,
}

/// The time and the bytes of one launch, or the sum of several.
#[derive(Clone, Default, Serialize)]
struct Cost {
    name: String,
    launches: usize,
    seconds: f64,
    /// Idle time before each launch.
    gap_seconds: f64,
    bytes: u64,
    bandwidth_share: f64,
}

/// One launch of the tape: its cost, and the place in the program that it comes from.
#[derive(Serialize)]
struct Launch {
    #[serde(flatten)]
    cost: Cost,
    kernel: &'static str,
    step: String,
    layer: Option<usize>,
    source: Option<String>,
}

/// Every launch's cost, and the sums that are reported.
struct Profile {
    device: String,
    /// The device's bytes a second.
    bandwidth: f64,
    /// The time of a batch that runs as users run it.
    batch_seconds: f64,
    launches: Vec<Launch>,
    total: Cost,
    by_kernel: Vec<Cost>,
    by_step: Vec<Cost>,
    by_layer: Vec<Cost>,
}

pub fn main(args: &Args) -> Result<()> {
    let loaded = args.model.load(args.random.random, &args.device)?;
    let sampling = args.sampling.measured(&loaded.checkpoint)?;
    let trace_file = args.trace.as_deref().map(OutputFile::create).transpose()?;
    let mut engine = load_engine(args, &loaded)?;
    let timings = measure(args, &loaded, &mut engine, &sampling)?;
    let profile = Profile::new(args, &engine, &timings)?;
    if let Some(mut file) = trace_file {
        file.write(&serde_json::to_vec(&trace(&profile.launches))?)?;
        file.finish()?;
    }
    if args.json { print_json(&profile.json(args, &sampling)) } else { Ok(print(profile.text(args))?) }
}

fn load_engine(args: &Args, loaded: &Loaded) -> Result<Engine> {
    // Batches of few rows go on from each other, which spares a prefill for each of them but takes more room.
    let spare = if args.few_rows() { args.rows * args.batches() } else { 0 };
    let context = loaded.context(args.device.context, args.depth + args.rows, spare)?;
    let settings = args.device.settings(context);
    ensure!(settings.device != DeviceKind::Reference, "`reference` has no launches to profile");
    loaded.engine(&Settings { batch_rows: Some(args.rows.max(512)), ..settings })
}

/// After a warm-up, batches whose launches are timed one by one take turns with batches as users run them.
fn measure(args: &Args, loaded: &Loaded, engine: &mut Engine, sampling: &Sampling) -> Result<Timings> {
    let tokens = loaded.random_tokens(args.depth + args.rows);
    let (before, tokens) = tokens.split_at(args.depth);
    let want = if args.few_rows() { Want::All } else { Want::Last };
    let mut timings = Timings::default();
    let mut sequence = engine.open(sampling.clone())?;
    for nth in 0..args.batches() {
        let warm_up = nth == 0;
        let by_launch = nth % 2 == 1;
        let starts_over = warm_up || !args.few_rows() || engine.length(&sequence) + args.rows > engine.context();
        if starts_over {
            engine.close(sequence);
            sequence = engine.open(sampling.clone())?;
            if !before.is_empty() {
                loaded.blame(engine.feed(&sequence, before))?;
            }
        }
        if let Some(bandwidth) = engine.bandwidth()? {
            timings.bandwidths.push(bandwidth);
        }
        let mut spans = Vec::<Span>::new();
        let started = Instant::now();
        let probe = if by_launch { Probe::Times(&mut spans) } else { Probe::None };
        loaded.blame(engine.run_probed(&[Feed { sequence: &sequence, tokens, want }], false, probe))?;
        if by_launch {
            timings.spans.push(spans);
        } else if !warm_up {
            timings.whole.push(started.elapsed().as_secs_f64());
        }
    }
    Ok(timings)
}

/// NaN if there is no value.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    super::bench::median(values).unwrap_or(f64::NAN)
}

impl Timings {
    /// The median time of the tape's launch `at`.
    fn seconds(&self, at: usize) -> f64 {
        median(self.spans.iter().map(|spans| spans[at].end - spans[at].start))
    }

    /// The median idle time before the tape's launch `at`. The first launch has none.
    fn gap_seconds(&self, at: usize) -> f64 {
        if at == 0 {
            return 0.0;
        }
        median(self.spans.iter().map(|spans| spans[at].start - spans[at - 1].end))
    }
}

/// Joins each launch of the batch's tape with its times, its bytes and its source.
fn launches(args: &Args, engine: &Engine, timings: &Timings, bandwidth: f64) -> Result<Vec<Launch>> {
    let compiler = engine.compiler();
    let graph = compiler.tape_graph();
    let logit_rows = if args.few_rows() { args.rows } else { 1 };
    let tape = compiler.tape(Key::serving(args.rows, logit_rows, false))?;
    let mut launches = Vec::new();
    for (at, launch) in tape.launches.iter().enumerate() {
        let kernel = &tape.kernels[launch.kernel];
        let rows = if kernel.domain == Domain::All { args.rows } else { logit_rows };
        let bytes = compiler.traffic(&tape, launch, rows, args.depth + args.rows);
        let seconds = timings.seconds(at);
        let cost = Cost {
            name: format!("{at} {}", tape.line(graph, launch)),
            launches: 1,
            seconds,
            gap_seconds: timings.gap_seconds(at),
            bytes,
            bandwidth_share: bytes as f64 / seconds / bandwidth,
        };
        let subject = launch.subject(graph);
        let step = match subject {
            Some(id) => graph.step_of(id).step.clone(),
            None => format!("({})", kernel.work.name()),
        };
        let source = subject.map(|id| graph.sources.place(graph.sites[graph[id].site].span));
        launches.push(Launch { cost, kernel: kernel.work.name(), step, layer: launch.layer, source });
    }
    Ok(launches)
}

/// Sums launches under their names, in the order of first appearance.
fn grouped(launches: &[Launch], bandwidth: f64, name_of: impl Fn(&Launch) -> String) -> Vec<Cost> {
    let mut groups = Vec::<Cost>::new();
    for launch in launches {
        let name = name_of(launch);
        let at = match groups.iter().position(|group| group.name == name) {
            Some(at) => at,
            None => {
                groups.push(Cost { name, ..Cost::default() });
                groups.len() - 1
            }
        };
        let sum = &mut groups[at];
        sum.launches += 1;
        sum.seconds += launch.cost.seconds;
        sum.gap_seconds += launch.cost.gap_seconds;
        sum.bytes += launch.cost.bytes;
        sum.bandwidth_share = sum.bytes as f64 / sum.seconds / bandwidth;
    }
    groups
}

impl Profile {
    fn new(args: &Args, engine: &Engine, timings: &Timings) -> Result<Self> {
        let bandwidth = median(timings.bandwidths.iter().copied());
        let launches = launches(args, engine, timings, bandwidth)?;
        let layer_name = |launch: &Launch| match launch.layer {
            Some(layer) => layer.to_string(),
            None => "outside".to_owned(),
        };
        Ok(Self {
            device: engine.name().to_owned(),
            bandwidth,
            batch_seconds: median(timings.whole.iter().copied()),
            total: grouped(&launches, bandwidth, |_| "total".into()).remove(0),
            by_kernel: grouped(&launches, bandwidth, |launch| launch.kernel.into()),
            by_step: grouped(&launches, bandwidth, |launch| launch.step.clone()),
            by_layer: grouped(&launches, bandwidth, layer_name),
            launches,
        })
    }

    fn json(&self, args: &Args, sampling: &Sampling) -> serde_json::Value {
        json!({
            "device": self.device,
            "rows": args.rows,
            "depth": args.depth,
            "bandwidth_bytes_s": self.bandwidth,
            "step_seconds": self.batch_seconds,
            "sampling": sampling::to_json(sampling),
            "total": self.total,
            "kernels": self.by_kernel,
            "steps": self.by_step,
            "layers": self.by_layer,
            "launches": self.launches,
        })
    }

    fn text(&self, args: &Args) -> String {
        let mut listed: Vec<_> = self.launches.iter().map(|launch| &launch.cost).collect();
        if args.top > 0 {
            listed.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
            listed.truncate(args.top);
        }
        let mut text = format!(
            "{} row(s) at depth {} on {}: {:.1} µs a batch; the measured bandwidth is {}/s\n",
            args.rows,
            args.depth,
            self.device,
            1e6 * self.batch_seconds,
            size(self.bandwidth as u64)
        );
        let total = self.total.seconds;
        text += &table("kernel", self.by_kernel.iter().chain([&self.total]), total);
        text += &table("step", &self.by_step, total);
        text += &table("layer", &self.by_layer, total);
        text += &table("launch", listed, total);
        text
    }
}

/// A line for each cost, with its share of the `total` seconds.
fn table<'a>(title: &str, costs: impl IntoIterator<Item = &'a Cost>, total: f64) -> String {
    let mut text = format!(
        "\n{:>11} {:>6} {:>8} {:>9} {:>9} {:>8}  {title}\n",
        "µs", "time", "gap µs", "bytes", "bandwidth", "launches"
    );
    for cost in costs {
        let Cost { name, launches, .. } = cost;
        let time = 1e6 * cost.seconds;
        let percent = 100.0 * cost.seconds / total;
        let gap = 1e6 * cost.gap_seconds;
        let bytes = size(cost.bytes);
        let bandwidth = 100.0 * cost.bandwidth_share;
        text +=
            &format!("{time:>11.1} {percent:>5.1}% {gap:>8.1} {bytes:>9} {bandwidth:>8.0}% {launches:>8}  {name}\n");
    }
    text
}

/// Chrome's trace format, with the median times laid end to end.
fn trace(launches: &[Launch]) -> serde_json::Value {
    let mut events = Vec::new();
    let mut end: f64 = 0.0;
    for launch in launches {
        let start = end + launch.cost.gap_seconds;
        end = start + launch.cost.seconds;
        events.push(json!({
            "name": format!("{} {}", launch.kernel, launch.step),
            "cat": launch.kernel,
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": 1e6 * start,
            "dur": 1e6 * launch.cost.seconds,
            "args": launch,
        }));
    }
    json!({"traceEvents": events, "displayTimeUnit": "ns"})
}
