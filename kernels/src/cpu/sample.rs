//! Picks a token: filters first, then the largest of logit plus Gumbel noise, with ties to the lowest id.
//!
//! The noise is a function of seed, position and token alone, so the choice at a position does not depend on how the
//! positions were batched. `cuda/sample.cuh` makes the same choice.

use std::cell::RefCell;
use std::cmp::Reverse;

use hipc_ir::op::{index, rank};
use hipc_ir::primitive::logits::Sample;
use hipc_ir::table::{NO_BIASES, NOT_FINITE, Row, Table};
use hipc_ir::tape::Kernel;

use super::{Call, math};

/// Probabilities are summed as integers in units of 2^-32 of the largest, so that their order cannot matter.
const UNIT: f32 = 4_294_967_296.0;
/// A token this far below the best has less than one unit, and no noise could lift it.
const REACH: f32 = -22.0;

/// Scrambles bits, as the last stage of SplitMix64 does.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// The token with the largest sum of its score and its noise.
fn draw(row: &Row, scores: impl Iterator<Item = (f32, u32)>) -> u32 {
    let seed = mix((u64::from(row.seed_high) << 32 | u64::from(row.seed_low)).wrapping_add(0x9e37_79b9_7f4a_7c15));
    let mut best_sum = f32::NEG_INFINITY;
    let mut best_token = NOT_FINITE;
    for (score, token) in scores {
        let bits = mix(seed ^ mix(u64::from(row.noise_position) << 32 | u64::from(token)));
        // The noise is below -ln(1 - uniform), which the leading ones bound. Few tokens need their logarithms.
        if score + 0.7 * (bits.leading_ones() + 1) as f32 + 0.01 < best_sum {
            continue;
        }
        // 23 bits and a half are exact in f32, and strictly inside (0, 1).
        let uniform = ((bits >> 41) as f32 + 0.5) / 8_388_608.0;
        let noisy = score + -libm::logf(-libm::logf(uniform));
        if noisy > best_sum || (noisy == best_sum && token < best_token) {
            best_sum = noisy;
            best_token = token;
        }
    }
    best_token
}

/// A token that the filters have not ruled out.
#[derive(Clone, Copy)]
struct Candidate {
    logit: f32,
    token: u32,
}

/// The vectors that a thread uses again for each row.
#[derive(Default)]
struct Scratch {
    logits: Vec<f32>,
    kept: Vec<Candidate>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// The tokens in a bit set, in order. The set has a bit for each of `tokens`, 32 to a word.
fn members(set: &[u32], tokens: usize) -> impl Iterator<Item = usize> {
    let words = set[..tokens.div_ceil(32)].iter().enumerate();
    let occupied = words.filter(|&(_, &word)| word != 0);
    occupied.flat_map(|(at, &word)| {
        let bits = (0..32usize).filter(move |bit| word >> bit & 1 == 1);
        bits.map(move |bit| 32 * at + bit)
    })
}

/// Applies the penalties of the tokens that the sequence has.
fn penalize(logits: &mut [f32], table: Table, row: &Row) {
    if (row.penalty, row.presence, row.frequency) == (1.0, 0.0, 0.0) {
        return;
    }
    let seen = &table.0[row.seen as usize..];
    let recent = &table.0[row.tentative_at as usize..][..row.tentative_count as usize];
    let is_new = |&(at, &token): &(usize, &u32)| {
        (token as usize) < logits.len()
            && seen[token as usize / 32] >> (token % 32) & 1 == 0
            && !recent[..at].contains(&token)
    };
    let new = Vec::from_iter(recent.iter().enumerate().filter(is_new).map(|(_, &token)| token as usize));
    for token in members(seen, logits.len()).chain(new) {
        let counted = table.0[row.counts as usize + token / 2] >> (token % 2 * 16) & 0xffff;
        let count = counted + recent.iter().filter(|&&other| other as usize == token).count() as u32;
        let logit = if logits[token] > 0.0 { logits[token] / row.penalty } else { logits[token] * row.penalty };
        logits[token] = if count > 0 { logit - (row.presence + row.frequency * count as f32) } else { logit };
    }
}

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, work: &Sample, call: &Call, rows: usize) {
    let width = kernel.ty(work.logits).width;
    call.threads.run(rows, &|row| {
        // SAFETY: the logits and the ids have this row.
        let floats = |operand| unsafe { call.floats(operand, row * width, width) };
        let token =
            sample(floats(work.logits), work.ids.map(floats), work.vocabulary, call.table, &call.table.row(row));
        // SAFETY: the tokens have a word for this row, which only this task writes.
        unsafe { *call.address(work.tokens).cast::<u32>().add(row) = token };
    });
}

/// The token for one row, or [`NOT_FINITE`]. With `ids`, only those tokens have a logit.
pub fn sample(raw: &[f32], ids: Option<&[f32]>, vocabulary: usize, table: Table, row: &Row) -> u32 {
    if math::fold(raw, 0.0, |logit| logit * 0.0, |a, b| a + b).is_nan() {
        return NOT_FINITE;
    }
    SCRATCH.with_borrow_mut(|Scratch { logits, kept }| {
        logits.clear();
        match ids {
            Some(ids) => {
                logits.resize(vocabulary, f32::NEG_INFINITY);
                ids.iter().zip(raw).for_each(|(&id, &logit)| logits[index(id, vocabulary)] = logit);
            }
            None => logits.extend(raw),
        }
        add_biases(logits, table, row);
        penalize(logits, table, row);
        members(&table.0[row.banned as usize..], vocabulary).for_each(|token| logits[token] = f32::NEG_INFINITY);
        let best = math::fold(logits, f32::NEG_INFINITY, |logit| logit, |a, b| if b > a { b } else { a });
        if !best.is_finite() {
            return NOT_FINITE;
        }
        if row.temperature == 0.0 {
            return logits.iter().position(|&logit| logit == best).map_or(NOT_FINITE, |token| token as u32);
        }
        let scaled = |logit: f32| (logit - best) / row.temperature;
        kept.clear();
        let candidates = logits.iter().zip(0..).map(|(&logit, token)| Candidate { logit, token });
        kept.extend(candidates.filter(|candidate| scaled(candidate.logit) > REACH));
        filter(kept, row, |logit| libm::expf(scaled(logit)));
        draw(row, kept.iter().map(|candidate| (scaled(candidate.logit), candidate.token)))
    })
}

fn add_biases(logits: &mut [f32], table: Table, row: &Row) {
    if row.biases == NO_BIASES {
        return;
    }
    let start = row.biases as usize;
    let count = table.0[start] as usize;
    let (pairs, _) = table.0[start + 1..][..2 * count].as_chunks::<2>();
    for &[token, bias] in pairs {
        logits[token as usize] += f32::from_bits(bias);
    }
}

/// Top-k, top-p and min-p, in that order. Tokens that tie with the last one kept are kept too. `weight` gives a logit's
/// probability as a share of the largest.
fn filter(kept: &mut Vec<Candidate>, row: &Row, weight: impl Fn(f32) -> f32) {
    let top_k = row.top_k as usize;
    if (1..kept.len()).contains(&top_k) {
        keep_top_k(kept, top_k);
    }
    if row.top_p < 1.0 {
        keep_top_p(kept, row.top_p, &weight);
    }
    if row.min_p > 0.0 {
        kept.retain(|candidate| weight(candidate.logit) >= row.min_p);
    }
}

/// The key that sorts the largest logit first.
fn best_first(candidate: &Candidate) -> Reverse<u32> {
    Reverse(rank(candidate.logit))
}

/// Keeps the `top_k` best candidates. There are more than that, and it is not 0.
fn keep_top_k(kept: &mut Vec<Candidate>, top_k: usize) {
    let (_, last, _) = kept.select_nth_unstable_by_key(top_k - 1, best_first);
    let floor = last.logit;
    kept.retain(|candidate| candidate.logit >= floor);
}

/// Keeps the fewest best candidates that have `top_p` of the mass of all.
fn keep_top_p(kept: &mut Vec<Candidate>, top_p: f32, weight: &impl Fn(f32) -> f32) {
    let mass = |candidate: &Candidate| (weight(candidate.logit) * UNIT) as u64;
    let all = kept.iter().map(mass).sum::<u64>();
    let needed = (all as f64 * f64::from(top_p)) as u64;
    // Tokens this light cannot make up the mass that is left out, so the cut comes before them.
    let light = (all - needed.min(all)) / kept.len() as u64;
    kept.retain(|candidate| mass(candidate) >= light.min(UNIT as u64));
    kept.sort_unstable_by_key(best_first);

    let mut floor = f32::NEG_INFINITY;
    let mut reached = 0;
    for candidate in kept.iter() {
        reached += mass(candidate);
        if reached >= needed {
            floor = candidate.logit;
            break;
        }
    }
    kept.retain(|candidate| candidate.logit >= floor);
}
