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

/// The median tokens a second of `timed`, which gets a fresh sequence that holds `before`. The first run is a warm-up.
fn speed(
    engine: &mut Engine,
    before: &[u32],
    tokens: usize,
    repeat: usize,
    timed: impl Fn(&mut Engine, &hipc_dispatch::Sequence) -> hipc_dispatch::Result<()>,
) -> hipc_dispatch::Result<Option<f64>> {
    if tokens == 0 {
        return Ok(None);
    }
    let mut seconds = Vec::new();
    for _ in 0..=repeat {
        let sequence = engine.open(Sampling::GREEDY)?;
        if !before.is_empty() {
            engine.feed(&sequence, before)?;
        }
        let started = Instant::now();
        timed(engine, &sequence)?;
        seconds.push(started.elapsed().as_secs_f64());
        engine.close(sequence);
    }
    seconds[1..].sort_by(f64::total_cmp);
    Ok(Some(tokens as f64 / seconds[1 + repeat / 2]))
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
    let (load, limit) = (started.elapsed().as_secs_f64(), loaded.model.graph.token_limit() as u32);
    let tokens = loaded.random_tokens(args.prompt.max(args.depth) + 1);

    let prefill = speed(&mut engine, &[], args.prompt, args.repeat, |engine, sequence| {
        engine.feed(sequence, &tokens[..args.prompt]).map(drop)
    });
    let decode = speed(&mut engine, &tokens[..args.depth], args.generate, args.repeat, |engine, sequence| {
        (0..args.generate).try_fold(tokens[args.depth], |token, _| engine.feed(sequence, &[token % limit])).map(drop)
    });
    let (prefill, decode) = (loaded.blame(prefill)?, loaded.blame(decode)?);
    let (bytes, device, peak) = (engine.compiler().bytes_per_token()?, engine.name().to_owned(), peak_memory());
    // The probe's buffer takes the model's place.
    drop(engine);
    let bandwidth = hipc_dispatch::bandwidth(&settings, bytes)?;
    let share = decode.map(|decode| decode * bytes as f64 / bandwidth);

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
        share.map(|share| {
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
