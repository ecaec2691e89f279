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

/// What a search tries its tunings on.
pub trait Trials {
    /// Whether the two give any of the timed launches another kernel or another grid.
    fn differ(&self, first: Tuning, second: Tuning) -> bool;
    fn time(&mut self, tuning: Tuning) -> Result<Timing>;
}

/// The tunings that a search looks at, beside the defaults.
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

/// A search that is under way.
struct Search<'a> {
    trials: &'a mut dyn Trials,
    defaults: Tuning,
    /// What the defaults have given.
    bits: String,
    best: Tuning,
    best_seconds: Vec<f64>,
}

impl Search<'_> {
    fn seconds_of(&mut self, tuning: Tuning) -> Result<Vec<f64>> {
        let timing = self.trials.time(tuning)?;
        if timing.bits != self.bits {
            let turned = turned_knobs(tuning, self.defaults);
            return Err(Error::Device(format!("{turned} gives other logits, so a kernel or the GPU is at fault")));
        }
        Ok(timing.seconds)
    }

    /// Keeps the value only if it wins twice, since a card's clock drifts as it warms. A value that changes no timed launch
    /// could win only by chance, and is not tried.
    fn try_value(&mut self, knob: Knob, value: usize) -> Result<Option<Tried>> {
        let candidate = knob.turn(self.best, value).expect("the value is the knob's own");
        if !self.trials.differ(candidate, self.best) {
            return Ok(None);
        }
        let first_ratios = ratios(&self.seconds_of(candidate)?, &self.best_seconds);
        if !is_better(&first_ratios) {
            return Ok(Some(Tried { knob, value, ratios: first_ratios, is_kept: false }));
        }
        self.best_seconds = self.seconds_of(self.best)?;
        let seconds = self.seconds_of(candidate)?;
        let ratios = ratios(&seconds, &self.best_seconds);
        let is_kept = is_better(&ratios);
        if is_kept {
            self.best = candidate;
            self.best_seconds = seconds;
        }
        Ok(Some(Tried { knob, value, ratios, is_kept }))
    }
}

/// `progress` is called after each of the [`candidates`]. It fails if any tuning changes a bit.
pub fn search(defaults: Tuning, trials: &mut dyn Trials, mut progress: impl FnMut()) -> Result<Tuned> {
    let Timing { seconds, bits } = trials.time(defaults)?;
    let mut search = Search { trials, defaults, bits, best: defaults, best_seconds: seconds };
    let mut tried = Vec::new();
    for knob in Knob::ALL {
        for &value in knob.values.iter().filter(|&&value| value != knob.of(defaults)) {
            tried.extend(search.try_value(knob, value)?);
            progress();
        }
    }
    let tuning = search.best;
    let default_seconds = search.seconds_of(defaults)?;
    let tuned_seconds = if tuning == defaults { default_seconds.clone() } else { search.seconds_of(tuning)? };
    Ok(Tuned { tuning, tried, default_seconds, tuned_seconds })
}
