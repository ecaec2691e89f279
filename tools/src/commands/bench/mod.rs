//! `hipc bench`: prefill and decode speed, held against the arithmetic and the bandwidth that the same device
//! reaches in the same run.

mod drafts;

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use hipc_dispatch::{Capacity, Engine, Feed, Request, Sampling, Scheduler, Want, size};
use hipc_ir::limits;

use crate::draft::DraftArgs;
use crate::load::{DeviceArgs, ModelArgs, RandomArgs, count};
use crate::output::{print, print_json};
use crate::sampling::{self, SamplingArgs};

#[derive(clap::Args)]
#[command(after_help = sampling::MEASURED_HELP)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Tokens to prefill
    #[arg(long, value_name = "N", default_value_t = 512, conflicts_with = "draft", value_parser = count(0..=limits::CONTEXT))]
    prompt: usize,
    /// Tokens in the cache before prefill is timed
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "draft", value_parser = count(0..=limits::CONTEXT))]
    prompt_depth: usize,
    /// Tokens to decode. Stop tokens are ignored
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(0..=limits::CONTEXT))]
    generate: usize,
    /// Tokens in the cache before decode is timed
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "draft", value_parser = count(0..=limits::CONTEXT))]
    depth: usize,
    /// Sequences that decode together; the rate is their total
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "draft", value_parser = count(1..=256))]
    sequences: usize,
    /// Also time verifying R rows at that depth, against one row
    #[arg(long, value_name = "R", conflicts_with = "draft", value_parser = count(2..=limits::TENTATIVE))]
    verify: Option<usize>,
    /// With --draft: a prompt, in place of the built-in ones; may be repeated
    #[arg(short = 'f', long, value_name = "FILE", requires = "draft")]
    prompt_file: Vec<PathBuf>,
    /// Timed runs after the warm-up; the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count(1..=1000))]
    repeat: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    random: RandomArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    draft: DraftArgs,
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Decode steps between two looks at the bandwidth. On a shared machine it changes within seconds.
const STEPS_PER_LOOK: usize = 8;

struct Prefill {
    tokens_s: f64,
    /// The device's peak operations a second, and the share of them that the prefill reached.
    peak: Option<(f64, f64)>,
}

/// One prefill of `tokens` after `before`.
fn prefill(engine: &mut Engine, sampling: &Sampling, before: &[u32], tokens: &[u32]) -> hipc_dispatch::Result<Prefill> {
    let sequence = engine.open(sampling.clone())?;
    if !before.is_empty() {
        engine.feed(&sequence, before)?;
    }
    let started = Instant::now();
    engine.feed(&sequence, tokens)?;
    let seconds = started.elapsed().as_secs_f64();
    engine.close(sequence);
    let peak = engine.arithmetic(tokens.len())?.map(|(operations, peak)| (peak, operations as f64 / seconds / peak));
    Ok(Prefill { tokens_s: tokens.len() as f64 / seconds, peak })
}

/// The tokens a second of `sequences` that each decode `count` after `tokens`, and the median bandwidth meanwhile.
fn decode(
    scheduler: &mut Scheduler,
    sampling: &Sampling,
    tokens: &[u32],
    sequences: usize,
    count: usize,
) -> hipc_dispatch::Result<(f64, Option<f64>)> {
    let graph = scheduler.engine().compiler().graph.clone();
    let mut sampling = sampling.clone();
    sampling.banned.extend(graph.token_limit() as u32..graph.vocabulary() as u32);
    // Those that start first decode on while the others prefill, so they are ended from here.
    let requests = (0..sequences).map(|nth| {
        let mut prompt = tokens.to_vec();
        let new_tokens = if sequences == 1 { count + 1 } else { usize::MAX };
        prompt[0] = (prompt[0] + nth as u32) % graph.token_limit() as u32;
        scheduler.submit(Request::new(prompt, sampling.clone(), new_tokens))
    });
    let ids = requests.collect::<Result<Vec<_>, _>>()?;
    let mut started = HashSet::new();
    let mut timed = 0;
    let mut seconds = 0.0;
    let mut steps = 0;
    let mut looks = Vec::new();
    while timed < sequences * count && !scheduler.is_idle() {
        let all_decode = started.len() == sequences;
        looks.extend(if all_decode && steps % STEPS_PER_LOOK == 0 { scheduler.engine().bandwidth()? } else { None });
        let mut new = 0;
        let clock = Instant::now();
        let ended = scheduler.advance(&mut |id, _| {
            started.insert(id);
            new += 1;
            ControlFlow::Continue(())
        });
        if all_decode {
            (timed, seconds, steps) = (timed + new, seconds + clock.elapsed().as_secs_f64(), steps + 1);
        }
        ended.into_iter().try_for_each(|ended| ended.1.map(drop))?;
    }
    ids.into_iter().for_each(|id| scheduler.cancel(id));
    Ok((timed as f64 / seconds, median(looks.into_iter())))
}

/// The median time of a step of `rows` tentative rows after `tokens`, over that of one row. The two alternate.
fn verify(
    engine: &mut Engine,
    sampling: &Sampling,
    tokens: &[u32],
    rows: usize,
    pairs: usize,
) -> hipc_dispatch::Result<Option<f64>> {
    let sequence = engine.open(sampling.clone())?;
    let (known, drafts) = tokens.split_at(tokens.len() - rows);
    engine.feed(&sequence, known)?;
    let mut time = |tokens: &[u32]| {
        let started = Instant::now();
        engine.run_tentative(&[Feed { sequence: &sequence, tokens, want: Want::All }])?;
        engine.commit(&sequence, 0).map(|()| started.elapsed().as_secs_f64())
    };
    let ratios =
        (0..=pairs).map(|_| Ok(time(drafts)? / time(&drafts[..1])?)).collect::<hipc_dispatch::Result<Vec<_>>>()?;
    engine.close(sequence);
    Ok(median(ratios.into_iter().skip(1)))
}

#[cfg(unix)]
fn peak_memory() -> Option<u64> {
    // SAFETY: `rusage` is plain integers, for which zeros are valid, and `getrusage` only fills it.
    let (status, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_SELF, &mut usage), usage)
    };
    (status == 0).then_some(usage.ru_maxrss as u64 * if cfg!(target_vendor = "apple") { 1 } else { 1024 })
}

#[cfg(not(unix))]
fn peak_memory() -> Option<u64> {
    None
}

pub fn main(args: &Args) -> Result<()> {
    let started = Instant::now();
    let loaded = args.model.load(args.random.random)?;
    let sampling = args.sampling.measured(&loaded.checkpoint)?;
    if args.draft.draft.is_some() {
        return drafts::main(args, &loaded, &sampling);
    }
    let verified = args.verify.unwrap_or(0);
    let others = args.sequences - 1;
    let needed = (args.prompt_depth + args.prompt).max(args.depth + 1 + args.generate.max(verified));
    // The first sequence decodes a token in each step that the others' prompts take.
    let settings = args.device.settings(loaded.context(args.device.context, needed, others * (args.depth / 64 + 2))?);
    let mut scheduler = loaded.scheduler(&args.draft, &settings, Capacity { running: args.sequences, prefixes: 0 })?;
    let load = started.elapsed().as_secs_f64();
    let tokens = loaded.random_tokens(needed);

    // The first run of each is a warm-up.
    let runs = |tokens: usize| 0..if tokens > 0 { args.repeat + 1 } else { 0 };
    let (before, prompt) = tokens[..args.prompt_depth + args.prompt].split_at(args.prompt_depth);
    let prefills = runs(args.prompt)
        .map(|nth| prefill(scheduler.engine(), &sampling, if nth == 0 { &[] } else { before }, prompt));
    let prefills: Vec<_> = loaded.blame(prefills.collect())?;
    let decodes = runs(args.generate)
        .map(|_| decode(&mut scheduler, &sampling, &tokens[..=args.depth], args.sequences, args.generate));
    let (decodes, engine): (Vec<_>, _) = (loaded.blame(decodes.collect())?, scheduler.engine());
    let cost = args.verify.map(|rows| verify(engine, &sampling, &tokens[..=args.depth + rows], rows, 8 * args.repeat));
    let verify_cost = loaded.blame(cost.transpose())?.flatten();
    let bytes = engine.compiler().bytes_per_token()?;
    let device = engine.name();
    let peak = peak_memory();
    let prefills = || prefills.iter().skip(1);
    let decodes = || decodes.iter().skip(1);
    let prefill = median(prefills().map(|run| run.tokens_s));
    let peaks = || prefills().filter_map(|run| run.peak);
    let peak_ops = median(peaks().map(|peak| peak.0));
    let ops_share = median(peaks().map(|peak| peak.1));
    let decode = median(decodes().map(|run| run.0));
    let bandwidth = median(decodes().filter_map(|run| run.1));
    let share = median(
        decodes().filter_map(|&(speed, bandwidth)| Some(speed / args.sequences as f64 * bytes as f64 / bandwidth?)),
    );

    if args.json {
        return print_json(&serde_json::json!({
            "device": device, "prompt": args.prompt, "prompt_depth": args.prompt_depth,
            "generate": args.generate, "depth": args.depth, "sampling": sampling::to_json(&sampling),
            "sequences": args.sequences, "verify": args.verify, "verify_cost": verify_cost,
            "prefill_tok_s": prefill, "decode_tok_s": decode,
            "peak_ops_s": peak_ops, "prefill_ops_share": ops_share,
            "bytes_per_token": bytes, "bandwidth_bytes_s": bandwidth, "bandwidth_share": share,
            "load_s": load, "peak_memory_bytes": peak,
        }));
    }
    let lines = [
        Some(format!("device       {device}")),
        Some(format!("sampling     {}", sampling::summary(&sampling))),
        prefill.map(|prefill| {
            format!("prefill      {prefill:.1} tokens/s ({} tokens at depth {})", args.prompt, args.prompt_depth)
        }),
        decode.map(|decode| {
            let each = if others > 0 { format!(", for each of {} sequences", args.sequences) } else { String::new() };
            format!("decode       {decode:.1} tokens/s ({} tokens at depth {}{each})", args.generate, args.depth)
        }),
        verify_cost.map(|cost| format!("verify       {verified} rows cost {cost:.2} times one")),
        ops_share.zip(peak_ops).map(|(share, peak)| {
            format!("arithmetic   {:.0}% of the measured {:.1} billion operations/s", 100.0 * share, peak / 1e9)
        }),
        share.zip(bandwidth).map(|(share, bandwidth)| {
            format!(
                "bandwidth    {} a token, {:.0}% of the measured {}/s",
                size(bytes),
                100.0 * share,
                size(bandwidth as u64)
            )
        }),
        Some(format!("load         {load:.2} s")),
        peak.map(|peak| format!("peak memory  {} on the host", size(peak))),
    ];
    Ok(print(String::from_iter(lines.into_iter().flatten().map(|line| line + "\n")))?)
}
