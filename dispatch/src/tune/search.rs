//! Finds a good tuning, one knob at a time. It runs nothing itself.

use hipc_kernels::cuda::{Knob, Tuning};

use crate::{Error, Result};

/// A time must differ by more than this share to count as another.
const MARGIN: f64 = 0.02;

/// What a tuning has done on each of some batches.
#[derive(Clone, Debug)]
pub struct Timing {
    pub seconds: Vec<f64>,
    /// Stands for the bits of all their logits.
    pub bits: String,
}

/// One value of one knob, as it did against the best tuning until then.
#[derive(Clone, Debug)]
pub struct Tried {
    pub knob: Knob,
    pub value: usize,
    /// Its time over the other's, for each batch.
    pub ratios: Vec<f64>,
    pub is_kept: bool,
}

/// The end of a search.
#[derive(Clone, Debug)]
pub struct Tuned {
    pub tuning: Tuning,
    pub tried: Vec<Tried>,
    /// The defaults' time for each batch, and the tuning's, from one more run of each.
    pub default_seconds: Vec<f64>,
    pub tuned_seconds: Vec<f64>,
}

/// The tunings that a search tries, beside the defaults.
pub fn candidates() -> usize {
    Knob::ALL.iter().map(|knob| knob.values.len() - 1).sum()
}

fn ratios(seconds: &[f64], others: &[f64]) -> Vec<f64> {
    Vec::from_iter(seconds.iter().zip(others).map(|(own, other)| own / other))
}

/// Whether some batch is faster, and none is slower.
fn is_better(ratios: &[f64]) -> bool {
    ratios.iter().any(|&ratio| ratio < 1.0 - MARGIN) && ratios.iter().all(|&ratio| ratio <= 1.0 + MARGIN)
}

/// The knobs that differ from the defaults, in words.
fn turned_knobs(tuning: Tuning, defaults: Tuning) -> String {
    let turned = Knob::ALL.into_iter().filter(|knob| knob.of(tuning) != knob.of(defaults));
    let words = Vec::from_iter(turned.map(|knob| format!("{} {}", knob.name, knob.of(tuning))));
    if words.is_empty() { "a second run of the defaults".into() } else { words.join(", ") }
}

/// Keeps a value only if it wins twice, since a card's clock drifts as it warms. `on_tried` is told of each value.
/// It fails if any tuning changes a bit.
pub fn search(
    defaults: Tuning,
    mut time: impl FnMut(Tuning) -> Result<Timing>,
    mut on_tried: impl FnMut(&Tried),
) -> Result<Tuned> {
    let Timing { seconds: mut best_seconds, bits } = time(defaults)?;
    let mut seconds_of = |tuning: Tuning| {
        let timing = time(tuning)?;
        if timing.bits != bits {
            let turned = turned_knobs(tuning, defaults);
            return Err(Error::Device(format!("{turned} gives other logits, so a kernel or the GPU is at fault")));
        }
        Ok(timing.seconds)
    };

    let mut best = defaults;
    let mut tried = Vec::new();
    for knob in Knob::ALL {
        for &value in knob.values.iter().filter(|&&value| value != knob.of(defaults)) {
            let candidate = knob.turn(best, value).expect("the value is the knob's own");
            let mut found =
                Tried { knob, value, ratios: ratios(&seconds_of(candidate)?, &best_seconds), is_kept: false };
            if is_better(&found.ratios) {
                best_seconds = seconds_of(best)?;
                let seconds = seconds_of(candidate)?;
                found.ratios = ratios(&seconds, &best_seconds);
                found.is_kept = is_better(&found.ratios);
                if found.is_kept {
                    best = candidate;
                    best_seconds = seconds;
                }
            }
            on_tried(&found);
            tried.push(found);
        }
    }
    let default_seconds = seconds_of(defaults)?;
    let tuned_seconds = if best == defaults { default_seconds.clone() } else { seconds_of(best)? };
    Ok(Tuned { tuning: best, tried, default_seconds, tuned_seconds })
}
