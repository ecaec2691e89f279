//! `hipc bench`: prefill and decode speed, held against the bandwidth that the same device reaches in the same run.

use std::time::Instant;

use anyhow::Result;
use hipc_dispatch::{Engine, Sampling, size};
use hipc_ir::limits;

use crate::load::{DeviceArgs, ModelArgs, RandomArgs, count};
use crate::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Tokens to prefill, from an empty cache
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count(0..=limits::CONTEXT))]
    prompt: usize,
    /// Tokens to decode. Stop tokens are ignored
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(0..=limits::CONTEXT))]
    generate: usize,
    /// Tokens in the cache before decode is timed
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count(0..=limits::CONTEXT))]
    depth: usize,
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
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Decode steps between two looks at the bandwidth. On a shared machine it changes within seconds.
const STEPS_PER_LOOK: usize = 8;

/// The tokens a second of one prefill.
fn prefill(engine: &mut Engine, tokens: &[u32]) -> hipc_dispatch::Result<f64> {
    let (sequence, started) = (engine.open(Sampling::GREEDY)?, Instant::now());
    engine.feed(&sequence, tokens)?;
    let seconds = started.elapsed().as_secs_f64();
    engine.close(sequence);
    Ok(tokens.len() as f64 / seconds)
}

/// The tokens a second of decoding from the last of `tokens`, and the median bandwidth meanwhile.
fn decode(engine: &mut Engine, tokens: &[u32], count: usize) -> hipc_dispatch::Result<(f64, Option<f64>)> {
    let (sequence, limit, (before, last)) = (
        engine.open(Sampling::GREEDY)?,
        engine.compiler().graph.token_limit() as u32,
        tokens.split_at(tokens.len() - 1),
    );
    if !before.is_empty() {
        engine.feed(&sequence, before)?;
    }
    let (mut token, mut seconds, mut looks) = (last[0], 0.0, Vec::new());
    for step in 0..count {
        looks.extend(if step.is_multiple_of(STEPS_PER_LOOK) { engine.bandwidth()? } else { None });
        let started = Instant::now();
        token = engine.feed(&sequence, &[token % limit])?;
        seconds += started.elapsed().as_secs_f64();
    }
    engine.close(sequence);
    Ok((count as f64 / seconds, median(looks.into_iter())))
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
    let settings =
        args.device.settings(loaded.context(args.device.context, args.prompt.max(args.depth + args.generate), 0)?);
    let mut engine = loaded.engine(&settings)?;
    let (load, tokens) = (started.elapsed().as_secs_f64(), loaded.random_tokens(args.prompt.max(args.depth) + 1));

    // The first run of each is a warm-up.
    let runs = |tokens: usize| 0..if tokens > 0 { args.repeat + 1 } else { 0 };
    let prefills: Vec<_> =
        loaded.blame(runs(args.prompt).map(|_| prefill(&mut engine, &tokens[..args.prompt])).collect())?;
    let decodes: Vec<_> = loaded
        .blame(runs(args.generate).map(|_| decode(&mut engine, &tokens[..=args.depth], args.generate)).collect())?;
    let (bytes, device, peak) = (engine.compiler().bytes_per_token()?, engine.name(), peak_memory());
    let (prefill, decodes) = (median(prefills.into_iter().skip(1)), || decodes.iter().skip(1));
    let (decode, bandwidth) = (median(decodes().map(|run| run.0)), median(decodes().filter_map(|run| run.1)));
    let share = median(decodes().filter_map(|&(speed, bandwidth)| Some(speed * bytes as f64 / bandwidth?)));

    if args.json {
        return print_json(&serde_json::json!({
            "device": device, "prompt": args.prompt, "generate": args.generate, "depth": args.depth,
            "prefill_tok_s": prefill, "decode_tok_s": decode,
            "bytes_per_token": bytes, "bandwidth_bytes_s": bandwidth, "bandwidth_share": share,
            "load_s": load, "peak_memory_bytes": peak,
        }));
    }
    let lines = [
        Some(format!("device       {device}")),
        prefill.map(|prefill| format!("prefill      {prefill:.1} tokens/s ({} tokens)", args.prompt)),
        decode.map(|decode| {
            format!("decode       {decode:.1} tokens/s ({} tokens at depth {})", args.generate, args.depth)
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
