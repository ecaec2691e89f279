//! `hipc bench`: prefill and decode speed, held against the arithmetic and the bandwidth that the same device
//! reaches in the same run.

mod drafts;
mod timing;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use hipc_dispatch::{Capacity, Engine, Sampling, Scheduler, size};
use hipc_ir::limits;
use hipc_runtime::Loaded;

use self::timing::{Decode, Prefill};
use crate::args::sampling::{self, SamplingArgs};
use crate::args::{DeviceArgs, DraftArgs, ModelArgs, RandomArgs, count};
use crate::output::{print, print_json};

/// The arguments of `hipc bench`.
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

/// What `hipc bench` reports. A figure is the median of its timed runs, and is absent if it was not measured.
struct Report {
    device: String,
    load_seconds: f64,
    prefill_tokens_s: Option<f64>,
    peak_ops_s: Option<f64>,
    ops_share: Option<f64>,
    /// The operations of the whole prefill: with weights, and with cached keys and values.
    weight_ops: Option<u64>,
    attention_ops: Option<u64>,
    total_ops_share: Option<f64>,
    decode_tokens_s: Option<f64>,
    /// The bytes of weights that decoding one token reads.
    bytes_per_token: u64,
    /// The bytes of one sequence's caches and states that it moves, as a mean over the timed tokens.
    cache_bytes_per_token: Option<u64>,
    bandwidth: Option<f64>,
    bandwidth_share: Option<f64>,
    total_bandwidth_share: Option<f64>,
    verify_cost: Option<f64>,
    peak_memory: Option<u64>,
}

pub fn main(args: &Args) -> Result<()> {
    let started = Instant::now();
    let loaded = args.model.load(args.random.random, &args.device)?;
    let sampling = args.sampling.measured(&loaded.checkpoint)?;
    if args.draft.draft.is_some() {
        return drafts::main(args, &loaded, &sampling);
    }
    let mut scheduler = args.scheduler(&loaded)?;
    let load_seconds = started.elapsed().as_secs_f64();
    let report = measure(args, &loaded, &mut scheduler, &sampling, load_seconds)?;
    if args.json { print_json(&report.json(args, &sampling)) } else { Ok(print(report.text(args, &sampling))?) }
}

impl Args {
    /// The length of the longest sequence that any of the measurements has.
    fn longest_sequence(&self) -> usize {
        let prefilled = self.prompt_depth + self.prompt;
        let decoded = self.depth + 1 + self.generate.max(self.verify.unwrap_or(0));
        prefilled.max(decoded)
    }

    fn scheduler(&self, loaded: &Loaded) -> Result<Scheduler> {
        // The first sequence decodes a token in each batch that the others' prompts take, and needs room for those.
        let others = self.sequences - 1;
        let spare = others * (self.depth / 64 + 2);
        let context = loaded.context(self.device.context, self.longest_sequence(), spare)?;
        let capacity = Capacity { running: self.sequences, prefixes: 0 };
        self.draft.options().scheduler(loaded, &self.device.settings(context), capacity)
    }
}

fn measure(
    args: &Args,
    loaded: &Loaded,
    scheduler: &mut Scheduler,
    sampling: &Sampling,
    load_seconds: f64,
) -> Result<Report> {
    let tokens = loaded.random_tokens(args.longest_sequence());
    let prefills = loaded.blame(timed_prefills(args, scheduler.engine(), sampling, &tokens))?;
    let decodes = loaded.blame(timed_decodes(args, scheduler, sampling, &tokens))?;
    let engine = scheduler.engine();
    let verify_cost = match args.verify {
        Some(rows) => {
            let tokens = &tokens[..=args.depth + rows];
            loaded.blame(timing::verify(engine, sampling, tokens, rows, 8 * args.repeat))?
        }
        None => None,
    };
    let bytes_per_token = engine.compiler().bytes_per_token()?;
    // The token at the depth itself is the last of the untimed prompt.
    let timed = args.depth + 1..args.depth + 1 + args.generate;
    let cache_bytes = engine.compiler().cache_bytes_per_token(timed)?;
    // A batch reads the weights once for all of its sequences, and the cache of each.
    let total_batch_bytes = bytes_per_token + args.sequences as u64 * cache_bytes;
    let bandwidth_share = |batch_bytes: u64| {
        let share = |run: &Decode| {
            let batches_s = run.tokens_s / args.sequences as f64;
            run.bandwidth.map(|bandwidth| batches_s * batch_bytes as f64 / bandwidth)
        };
        median(decodes.iter().filter_map(share))
    };
    let work = prefills.first().and_then(|run| run.work);
    Ok(Report {
        device: engine.name().to_owned(),
        load_seconds,
        prefill_tokens_s: median(prefills.iter().map(|run| run.tokens_s)),
        peak_ops_s: median(prefills.iter().filter_map(|run| run.work).map(|work| work.peak_per_second)),
        ops_share: median(prefills.iter().filter_map(|run| run.ops_share)),
        weight_ops: work.map(|work| work.operations),
        attention_ops: work.map(|work| work.attention_operations),
        total_ops_share: median(prefills.iter().filter_map(|run| run.total_ops_share)),
        decode_tokens_s: median(decodes.iter().map(|run| run.tokens_s)),
        bytes_per_token,
        cache_bytes_per_token: (args.generate > 0).then_some(cache_bytes),
        bandwidth: median(decodes.iter().filter_map(|run| run.bandwidth)),
        bandwidth_share: bandwidth_share(bytes_per_token),
        total_bandwidth_share: bandwidth_share(total_batch_bytes),
        verify_cost,
        peak_memory: peak_memory(),
    })
}

fn timed_prefills(
    args: &Args,
    engine: &mut Engine,
    sampling: &Sampling,
    tokens: &[u32],
) -> hipc_dispatch::Result<Vec<Prefill>> {
    if args.prompt == 0 {
        return Ok(Vec::new());
    }
    let (before, prompt) = tokens[..args.prompt_depth + args.prompt].split_at(args.prompt_depth);
    // A warm-up, which saves time by starting from an empty cache.
    timing::prefill(engine, sampling, &[], prompt)?;
    (0..args.repeat).map(|_| timing::prefill(engine, sampling, before, prompt)).collect()
}

fn timed_decodes(
    args: &Args,
    scheduler: &mut Scheduler,
    sampling: &Sampling,
    tokens: &[u32],
) -> hipc_dispatch::Result<Vec<Decode>> {
    if args.generate == 0 {
        return Ok(Vec::new());
    }
    let prompt = &tokens[..=args.depth];
    let mut decode = || timing::decode(scheduler, sampling, prompt, args.sequences, args.generate);
    // A warm-up.
    decode()?;
    (0..args.repeat).map(|_| decode()).collect()
}

/// The most bytes of the host's memory that this process has held.
#[cfg(unix)]
fn peak_memory() -> Option<u64> {
    // SAFETY: `rusage` is plain integers, for which zeros are valid.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: `getrusage` only fills `usage`.
    let status = unsafe { libc::getrusage(libc::RUSAGE_SELF, &mut usage) };
    // Apple's systems count bytes, and the others KiB.
    let unit = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    (status == 0).then_some(usage.ru_maxrss as u64 * unit)
}

#[cfg(not(unix))]
fn peak_memory() -> Option<u64> {
    None
}

impl Report {
    fn total_ops(&self) -> Option<u64> {
        Some(self.weight_ops? + self.attention_ops?)
    }

    fn total_bytes_per_token(&self) -> Option<u64> {
        Some(self.bytes_per_token + self.cache_bytes_per_token?)
    }

    fn json(&self, args: &Args, sampling: &Sampling) -> serde_json::Value {
        serde_json::json!({
            "device": self.device,
            "prompt": args.prompt,
            "prompt_depth": args.prompt_depth,
            "generate": args.generate,
            "depth": args.depth,
            "sampling": sampling::to_json(sampling),
            "sequences": args.sequences,
            "verify": args.verify,
            "verify_cost": self.verify_cost,
            "prefill_tok_s": self.prefill_tokens_s,
            "decode_tok_s": self.decode_tokens_s,
            "peak_ops_s": self.peak_ops_s,
            "prefill_ops_share": self.ops_share,
            "prefill_attention_ops": self.attention_ops,
            "prefill_total_ops": self.total_ops(),
            "prefill_total_ops_share": self.total_ops_share,
            "bytes_per_token": self.bytes_per_token,
            "cache_bytes_per_token": self.cache_bytes_per_token,
            "total_bytes_per_token": self.total_bytes_per_token(),
            "bandwidth_bytes_s": self.bandwidth,
            "bandwidth_share": self.bandwidth_share,
            "total_bandwidth_share": self.total_bandwidth_share,
            "load_s": self.load_seconds,
            "peak_memory_bytes": self.peak_memory,
        })
    }

    fn text(&self, args: &Args, sampling: &Sampling) -> String {
        let mut text = format!("device       {}\n", self.device);
        text += &format!("sampling     {}\n", sampling::summary(sampling));
        if let Some(speed) = self.prefill_tokens_s {
            text +=
                &format!("prefill      {speed:.1} tokens/s ({} tokens at depth {})\n", args.prompt, args.prompt_depth);
        }
        if let Some(speed) = self.decode_tokens_s {
            let each = match args.sequences {
                1 => String::new(),
                sequences => format!(", for each of {sequences} sequences"),
            };
            text +=
                &format!("decode       {speed:.1} tokens/s ({} tokens at depth {}{each})\n", args.generate, args.depth);
        }
        if let Some((rows, cost)) = args.verify.zip(self.verify_cost) {
            text += &format!("verify       {rows} rows cost {cost:.2} times one\n");
        }
        if let Some((share, peak)) = self.ops_share.zip(self.peak_ops_s) {
            let percent = 100.0 * share;
            let billions = peak / 1e9;
            text += &format!("arithmetic   {percent:.0}% of the measured {billions:.1} billion operations/s\n");
        }
        if let Some((share, total)) = self.total_ops_share.zip(self.total_ops()) {
            let percent = 100.0 * share;
            let billions = total as f64 / 1e9;
            text += &format!("             with attention: {billions:.1} billion operations, {percent:.0}%\n");
        }
        if let Some((share, bandwidth)) = self.bandwidth_share.zip(self.bandwidth) {
            let bytes = size(self.bytes_per_token);
            let percent = 100.0 * share;
            let measured = size(bandwidth as u64);
            text += &format!("bandwidth    {bytes} a token, {percent:.0}% of the measured {measured}/s\n");
        }
        if let Some((share, total)) = self.total_bandwidth_share.zip(self.total_bytes_per_token()) {
            let bytes = size(total);
            let percent = 100.0 * share;
            text += &format!("             with the cache: {bytes} a token, {percent:.0}%\n");
        }
        text += &format!("load         {:.2} s\n", self.load_seconds);
        if let Some(peak) = self.peak_memory {
            text += &format!("peak memory  {} on the host\n", size(peak));
        }
        text
    }
}
