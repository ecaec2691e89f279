//! Picks a token: filters first, then the largest of logit plus Gumbel noise, with ties to the lowest id.
//!
//! The noise is a function of seed, position and token alone, so the choice at a position does not depend on how the
//! positions were batched. `cuda/sample.cuh` makes the same choice.

use std::cell::RefCell;
use std::cmp::Reverse;

use hipc_ir::op::{index, rank};
use hipc_ir::table::{NOT_FINITE, Row, Table};

use super::math;

/// Probabilities are summed as integers in units of 2^-32 of the largest, so that their order cannot matter.
const UNIT: f32 = 4_294_967_296.0;
/// A token this far below the best has less than one unit, and no noise could lift it.
const REACH: f32 = -22.0;

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// The token with the largest sum of its score and its noise.
fn draw(row: &Row, scores: impl Iterator<Item = (f32, u32)>) -> u32 {
    let seed = mix((u64::from(row.seed_high) << 32 | u64::from(row.seed_low)).wrapping_add(0x9e37_79b9_7f4a_7c15));
    let mut best = (f32::NEG_INFINITY, NOT_FINITE);
    for (score, token) in scores {
        let bits = mix(seed ^ mix(u64::from(row.draws) << 32 | u64::from(token)));
        // The noise is below -ln(1 - uniform), which the leading ones bound. Few tokens need their logarithms.
        if score + 0.7 * (bits.leading_ones() + 1) as f32 + 0.01 < best.0 {
            continue;
        }
        // 23 bits and a half are exact in f32, and strictly inside (0, 1).
        let uniform = ((bits >> 41) as f32 + 0.5) / 8_388_608.0;
        let noisy = score + -libm::logf(-libm::logf(uniform));
        if noisy > best.0 || (noisy == best.0 && token < best.1) {
            best = (noisy, token);
        }
    }
    best.1
}

#[derive(Default)]
struct Scratch {
    logits: Vec<f32>,
    kept: Vec<(f32, u32)>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

fn members(set: &[u32], tokens: usize) -> impl Iterator<Item = usize> {
    let words = set[..tokens.div_ceil(32)].iter().enumerate().filter(|word| *word.1 != 0);
    words.flat_map(|(at, word)| (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| 32 * at + bit))
}

/// Applies the penalties of the tokens that the sequence has.
fn penalize(logits: &mut [f32], table: Table, row: &Row) {
    if (row.penalty, row.presence, row.frequency) == (1.0, 0.0, 0.0) {
        return;
    }
    let seen = &table.0[row.seen as usize..];
    let recent = &table.0[row.recent as usize..][..row.recents as usize];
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

/// The token for one row of the table, or [`NOT_FINITE`]. With `ids`, only those tokens have a logit.
pub fn sample(raw: &[f32], ids: Option<&[f32]>, vocabulary: usize, table: Table, row: usize) -> u32 {
    if math::fold(raw, 0.0, |logit| logit * 0.0, |a, b| a + b).is_nan() {
        return NOT_FINITE;
    }
    let row = table.row(row);
    SCRATCH.with_borrow_mut(|Scratch { logits, kept }| {
        logits.clear();
        match ids {
            Some(ids) => {
                logits.resize(vocabulary, f32::NEG_INFINITY);
                ids.iter().zip(raw).for_each(|(&id, &logit)| logits[index(id, vocabulary)] = logit);
            }
            None => logits.extend(raw),
        }
        penalize(logits, table, &row);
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
        kept.extend(logits.iter().copied().zip(0..).filter(|entry| scaled(entry.0) > REACH));
        filter(kept, &row, |logit| math::exp(scaled(logit)));
        draw(&row, kept.iter().map(|&(logit, token)| (scaled(logit), token)))
    })
}

/// Top-k, top-p and min-p, in that order. Tokens that tie with the last one kept are kept too.
fn filter(kept: &mut Vec<(f32, u32)>, row: &Row, weight: impl Fn(f32) -> f32) {
    let order = |entry: &(f32, u32)| Reverse(rank(entry.0));
    if (1..kept.len()).contains(&(row.top_k as usize)) {
        let floor = kept.select_nth_unstable_by_key(row.top_k as usize - 1, order).1.0;
        kept.retain(|entry| entry.0 >= floor);
    }
    if row.top_p < 1.0 {
        let mass = |entry: &(f32, u32)| (weight(entry.0) * UNIT) as u64;
        let all = kept.iter().map(mass).sum::<u64>();
        let needed = (all as f64 * f64::from(row.top_p)) as u64;
        let mut reached = 0;
        // Tokens this light cannot make up the mass that is left out, so the cut comes before them.
        let light = (all - needed.min(all)) / kept.len() as u64;
        kept.retain(|entry| mass(entry) >= light.min(UNIT as u64));
        kept.sort_unstable_by_key(order);
        let last = kept.iter().find(|entry| {
            reached += mass(entry);
            reached >= needed
        });
        let floor = last.map_or(f32::NEG_INFINITY, |entry| entry.0);
        kept.retain(|entry| entry.0 >= floor);
    }
    if row.min_p > 0.0 {
        kept.retain(|entry| weight(entry.0) >= row.min_p);
    }
}
