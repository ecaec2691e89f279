//! The timed runs of `hipc bench`: one prefill, one decode, and the cost of verifying drafts.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::time::Instant;

use hipc_dispatch::{Arithmetic, Engine, Feed, Request, RequestId, Result, Sampling, Scheduler, Sequence, Want};

use super::median;

/// Decode batches between two looks at the bandwidth. On a shared machine it changes within seconds.
const BATCHES_PER_LOOK: usize = 8;

/// The speed of one prefill.
pub(super) struct Prefill {
    pub tokens_s: f64,
    /// Its operations and the device's peak, if that can measure it.
    pub work: Option<Arithmetic>,
    /// The share of that peak which its products with weights reached.
    pub ops_share: Option<f64>,
    /// The same with attention's products too.
    pub total_ops_share: Option<f64>,
}

/// The speed of one decode.
pub(super) struct Decode {
    /// Of all sequences together.
    pub tokens_s: f64,
    /// The device's median bytes a second meanwhile, if it can measure that.
    pub bandwidth: Option<f64>,
}

/// One prefill of `tokens` after `before`.
pub(super) fn prefill(engine: &mut Engine, sampling: &Sampling, before: &[u32], tokens: &[u32]) -> Result<Prefill> {
    let sequence = engine.open(sampling.clone())?;
    if !before.is_empty() {
        engine.feed(&sequence, before)?;
    }
    let started = Instant::now();
    engine.feed(&sequence, tokens)?;
    let seconds = started.elapsed().as_secs_f64();
    engine.close(sequence);
    let arithmetic = engine.arithmetic(before.len()..before.len() + tokens.len())?;
    Ok(Prefill {
        tokens_s: tokens.len() as f64 / seconds,
        work: arithmetic,
        ops_share: arithmetic.map(|work| work.operations as f64 / seconds / work.peak_per_second),
        total_ops_share: arithmetic.map(|work| work.least_seconds / seconds),
    })
}

/// Times `sequences` that each decode `count` tokens after `tokens`. The clock runs only once all of them decode.
pub(super) fn decode(
    scheduler: &mut Scheduler,
    sampling: &Sampling,
    tokens: &[u32],
    sequences: usize,
    count: usize,
) -> Result<Decode> {
    let ids = submit(scheduler, sampling, tokens, sequences, count)?;
    let mut decoding = HashSet::new();
    let mut timed_tokens = 0;
    let mut timed_batches: usize = 0;
    let mut seconds = 0.0;
    let mut bandwidths = Vec::new();
    while timed_tokens < sequences * count && !scheduler.is_idle() {
        let all_decode = decoding.len() == sequences;
        if all_decode
            && timed_batches.is_multiple_of(BATCHES_PER_LOOK)
            && let Some(bandwidth) = scheduler.engine().bandwidth()?
        {
            bandwidths.push(bandwidth);
        }
        let mut new_tokens = 0;
        let clock = Instant::now();
        let ended = scheduler.advance(&mut |id, _| {
            decoding.insert(id);
            new_tokens += 1;
            ControlFlow::Continue(())
        });
        if all_decode {
            seconds += clock.elapsed().as_secs_f64();
            timed_tokens += new_tokens;
            timed_batches += 1;
        }
        for (_, outcome) in ended {
            outcome?;
        }
    }
    for id in ids {
        scheduler.cancel(id);
    }
    Ok(Decode { tokens_s: timed_tokens as f64 / seconds, bandwidth: median(bandwidths.into_iter()) })
}

/// Submits the requests of a decode. Each has another first token, so that no two sequences are the same.
fn submit(
    scheduler: &mut Scheduler,
    sampling: &Sampling,
    tokens: &[u32],
    sequences: usize,
    count: usize,
) -> Result<Vec<RequestId>> {
    let graph = scheduler.engine().compiler().graph.clone();
    let token_limit = graph.token_limit() as u32;
    let mut sampling = sampling.clone();
    sampling.banned.extend(token_limit..graph.vocabulary() as u32);
    // Those that start first decode on while the others prefill. So several have no limit, and `decode` ends them.
    let new_tokens = if sequences == 1 { count + 1 } else { usize::MAX };
    let mut ids = Vec::new();
    for nth in 0..sequences {
        let mut prompt = tokens.to_vec();
        prompt[0] = (prompt[0] + nth as u32) % token_limit;
        ids.push(scheduler.submit(Request::new(prompt, sampling.clone(), new_tokens))?);
    }
    Ok(ids)
}

/// The time of a batch of the last `rows` tokens as tentative rows, over that of a batch of one. The two alternate, and
/// the result is the median of `pairs` such ratios.
pub(super) fn verify(
    engine: &mut Engine,
    sampling: &Sampling,
    tokens: &[u32],
    rows: usize,
    pairs: usize,
) -> Result<Option<f64>> {
    let sequence = engine.open(sampling.clone())?;
    let (known, drafts) = tokens.split_at(tokens.len() - rows);
    engine.feed(&sequence, known)?;
    let mut ratios = Vec::new();
    for _ in 0..=pairs {
        let all_rows = tentative_seconds(engine, &sequence, drafts)?;
        let one_row = tentative_seconds(engine, &sequence, &drafts[..1])?;
        ratios.push(all_rows / one_row);
    }
    engine.close(sequence);
    // The first pair is a warm-up.
    Ok(median(ratios.into_iter().skip(1)))
}

/// The time to run tentative rows and then keep none of them.
fn tentative_seconds(engine: &mut Engine, sequence: &Sequence, tokens: &[u32]) -> Result<f64> {
    let started = Instant::now();
    engine.run_tentative(&[Feed { sequence, tokens, want: Want::All }])?;
    engine.commit(sequence, 0)?;
    Ok(started.elapsed().as_secs_f64())
}
