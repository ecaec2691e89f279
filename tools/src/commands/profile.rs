//! `hipc profile`: where one step's time and bytes go.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use hipc_dispatch::{DeviceKind, Feed, Probe, Settings, Span, Want, size};
use hipc_ir::limits;
use hipc_ir::lower::FEW_ROWS;
use hipc_ir::tape::{Domain, Key};
use serde::Serialize;
use serde_json::json;

use crate::load::{DeviceArgs, ModelArgs, RandomArgs, count};
use crate::output::{OutputFile, print, print_json};
use crate::sampling::{self, SamplingArgs};

#[derive(clap::Args)]
#[command(after_help = sampling::MEASURED_HELP)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Rows in the step: 1 is decode, and more than 16 a prefill
    #[arg(long, value_name = "R", default_value_t = 1, value_parser = count(1..=8192))]
    rows: usize,
    /// Tokens in the cache before the step
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count(0..=limits::CONTEXT))]
    depth: usize,
    /// Timed steps; each launch's median is reported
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

/// One launch, or the sum of several.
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

#[derive(Serialize)]
struct Launch {
    #[serde(flatten)]
    cost: Cost,
    kernel: &'static str,
    step: String,
    layer: Option<usize>,
    source: Option<String>,
}

/// Of at least one value.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    super::bench::median(values).unwrap_or(f64::NAN)
}

/// Sums launches under their names, in the order of first appearance.
fn grouped(launches: &[Launch], bandwidth: f64, name: impl Fn(&Launch) -> String) -> Vec<Cost> {
    let mut groups = Vec::<Cost>::new();
    for (name, Cost { seconds, gap_seconds, bytes, .. }) in launches.iter().map(|launch| (name(launch), &launch.cost)) {
        let at = groups.iter().position(|group| group.name == name).unwrap_or(groups.len());
        groups.resize(groups.len().max(at + 1), Cost { name, ..Cost::default() });
        let sum = &mut groups[at];
        (sum.launches, sum.seconds, sum.gap_seconds, sum.bytes) =
            (sum.launches + 1, sum.seconds + seconds, sum.gap_seconds + gap_seconds, sum.bytes + bytes);
        sum.bandwidth_share = sum.bytes as f64 / sum.seconds / bandwidth;
    }
    groups
}

fn table<'a>(title: &str, costs: impl IntoIterator<Item = &'a Cost>, total: f64) -> String {
    let line = |cost: &Cost| {
        let time = 1e6 * cost.seconds;
        let gap = 1e6 * cost.gap_seconds;
        let bytes = size(cost.bytes);
        format!(
            "{time:>11.1} {:>5.1}% {gap:>8.1} {bytes:>9} {:>8.0}% {:>8}  {}\n",
            100.0 * cost.seconds / total,
            100.0 * cost.bandwidth_share,
            cost.launches,
            cost.name
        )
    };
    format!(
        "\n{:>11} {:>6} {:>8} {:>9} {:>9} {:>8}  {title}\n",
        "µs", "time", "gap µs", "bytes", "bandwidth", "launches"
    ) + &String::from_iter(costs.into_iter().map(line))
}

/// Chrome's trace format, with the median times laid end to end.
fn trace(launches: &[Launch]) -> serde_json::Value {
    let mut now = 0.0;
    let events = launches.iter().map(|launch| {
        let start = now + launch.cost.gap_seconds;
        now = start + launch.cost.seconds;
        let name = format!("{} {}", launch.kernel, launch.step);
        json!({"name": name, "cat": launch.kernel, "ph": "X", "pid": 1, "tid": 1, "ts": 1e6 * start, "dur": 1e6 * launch.cost.seconds, "args": launch})
    });
    json!({"traceEvents": events.collect::<Vec<_>>(), "displayTimeUnit": "ns"})
}

pub fn main(args: &Args) -> Result<()> {
    let loaded = args.model.load(args.random.random)?;
    let sampling = args.sampling.measured(&loaded.checkpoint)?;
    let file = args.trace.as_deref().map(OutputFile::create).transpose()?;
    // Few rows go on from each other, which spares a prefill for each of them.
    let few = args.rows <= FEW_ROWS;
    let steps = 2 * args.repeat + 1;
    let settings = args.device.settings(loaded.context(
        args.device.context,
        args.depth + args.rows,
        if few { args.rows * steps } else { 0 },
    )?);
    ensure!(settings.device != DeviceKind::Reference, "`reference` has no launches to profile");
    let mut engine = loaded.engine(&Settings { batch_rows: Some(args.rows.max(512)), ..settings.clone() })?;
    let tokens = loaded.random_tokens(args.depth + args.rows);
    let (before, tokens) = tokens.split_at(args.depth);
    let want = if few { Want::All } else { Want::Last };

    // After a warm-up, steps as users run them take turns with timed ones.
    let mut sequence = engine.open(sampling.clone())?;
    let mut whole = Vec::new();
    let mut timed = Vec::new();
    let mut looks = Vec::new();
    for nth in 0..steps {
        if nth == 0 || !few || engine.length(&sequence) + args.rows > engine.context() {
            engine.close(sequence);
            sequence = engine.open(sampling.clone())?;
            before.first().map(|_| loaded.blame(engine.feed(&sequence, before))).transpose()?;
        }
        looks.extend(engine.bandwidth()?);
        let mut spans = Vec::<Span>::new();
        let started = Instant::now();
        let probe = if nth % 2 == 1 { Probe::Times(&mut spans) } else { Probe::None };
        loaded.blame(engine.run_probed(&[Feed { sequence: &sequence, tokens, want }], false, probe))?;
        whole.extend((nth > 0 && nth % 2 == 0).then(|| started.elapsed().as_secs_f64()));
        timed.extend((nth % 2 == 1).then_some(spans));
    }
    let compiler = engine.compiler().clone();
    let device = engine.name().to_owned();
    let wanted = if few { args.rows } else { 1 };

    let tape = compiler.tape(Key::serving(args.rows, wanted, false))?;
    let graph = &loaded.model.graph;
    let bandwidth = median(looks.into_iter());

    let launches = Vec::from_iter(tape.launches.iter().enumerate().map(|(at, launch)| {
        let kernel = &tape.kernels[launch.kernel];
        let subject = launch.subject(graph);
        let seconds = median(timed.iter().map(|spans| spans[at].end - spans[at].start));
        let gap_seconds =
            median(timed.iter().map(|spans| {
                spans[at].start - at.checked_sub(1).map_or(spans[0].start, |previous| spans[previous].end)
            }));
        let bytes = compiler.traffic(
            kernel,
            if kernel.domain == Domain::All { args.rows } else { wanted },
            args.depth + args.rows,
        );
        let name = format!("{at} {}", tape.line(graph, launch));
        let cost = Cost {
            name,
            launches: 1,
            seconds,
            gap_seconds,
            bytes,
            bandwidth_share: bytes as f64 / seconds / bandwidth,
        };
        let step = subject.map_or(format!("({})", kernel.work.name()), |id| graph.step_of(id).step.clone());
        Launch {
            cost,
            kernel: kernel.work.name(),
            step,
            layer: launch.layer,
            source: subject.map(|id| graph.sources.place(graph.sites[graph[id].site].span)),
        }
    }));
    if let Some(mut file) = file {
        file.write(&serde_json::to_vec(&trace(&launches))?)?;
        file.finish()?;
    }
    let total = grouped(&launches, bandwidth, |_| "total".into()).remove(0);
    let whole = median(whole.into_iter());
    let by_kernel = grouped(&launches, bandwidth, |launch| launch.kernel.into());
    let by_step = grouped(&launches, bandwidth, |launch| launch.step.clone());
    let by_layer =
        grouped(&launches, bandwidth, |launch| launch.layer.map_or("outside".into(), |layer| layer.to_string()));
    if args.json {
        return print_json(&json!({
            "device": device, "rows": args.rows, "depth": args.depth, "bandwidth_bytes_s": bandwidth, "step_seconds": whole,
            "sampling": sampling::to_json(&sampling), "total": total, "kernels": by_kernel, "steps": by_step, "layers": by_layer, "launches": launches,
        }));
    }
    let mut listed: Vec<_> = launches.iter().map(|launch| &launch.cost).collect();
    if args.top > 0 {
        listed.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        listed.truncate(args.top);
    }
    let heading = format!(
        "{} row(s) at depth {} on {device}: {:.1} µs a step; the measured bandwidth is {}/s\n",
        args.rows,
        args.depth,
        1e6 * whole,
        size(bandwidth as u64)
    );
    let tables = [
        table("kernel", by_kernel.iter().chain([&total]), total.seconds),
        table("step", &by_step, total.seconds),
        table("layer", &by_layer, total.seconds),
        table("launch", listed, total.seconds),
    ];
    Ok(print(heading + &tables.concat())?)
}
