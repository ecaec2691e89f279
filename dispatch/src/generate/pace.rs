//! Chooses how many drafts a round has: the count that gives the most tokens a second, by what has been measured.

use std::collections::HashMap;

use hipc_ir::limits::TENTATIVE;

/// Few enough that a GPU captures few graphs.
const LENGTHS: [usize; 8] = [0, 1, 2, 3, 5, 7, 11, 15];
/// What one more draft is taken to add to a round that has never been timed. It is low, so that a promising length is tried.
const HOPED_COST: f64 = 0.04;
/// Each round multiplies the weight of all earlier ones by this.
const MEMORY: f64 = 0.92;
/// Rounds between two trials of another length. The wait doubles with each trial that changes nothing.
const WAITS: std::ops::RangeInclusive<usize> = 8..=128;

/// The seconds of a round with each count of drafts, where one has been timed.
type Costs = [Option<f64>; TENTATIVE];

/// What is known of the cost and the acceptance of drafts. Now and then it runs a *trial* of a length next to the best
/// one, so that this knowledge does not go stale.
pub(super) struct Pace {
    /// By the power of two that covers a round's sequences.
    costs: HashMap<usize, Costs>,
    /// Drafts that were accepted, with older rounds counting for less.
    accepted: f64,
    /// Likewise, drafts that were judged: those up to the first that was refused.
    judged: f64,
    /// The place in `LENGTHS` of the length that was last found to be the fastest.
    best: usize,
    /// Rounds since the last trial.
    calm: usize,
    /// Rounds from the last trial to the next.
    wait: usize,
    /// Whether the next trial is of a longer length.
    upwards: bool,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            costs: HashMap::new(),
            accepted: 1.0,
            judged: 2.0,
            best: 0,
            calm: 0,
            wait: *WAITS.start(),
            upwards: true,
        }
    }

    /// The drafts for the next round of so many sequences, up to `most`.
    pub fn choose(&mut self, sequences: usize, most: usize) -> usize {
        let lengths = &LENGTHS[..LENGTHS.partition_point(|&length| length <= most)];
        let best = self.fastest(sequences, lengths);
        let starts_or_stops_drafting = (best == 0) != (self.best == 0);
        if starts_or_stops_drafting {
            self.calm = 0;
            self.wait = *WAITS.start();
        }
        self.best = best;
        self.calm += 1;
        if self.calm <= self.wait {
            return lengths[best];
        }

        let tried = if self.upwards || best == 0 { (best + 1).min(lengths.len() - 1) } else { best - 1 };
        // A trial has two rounds, since the first pays for a drafter that has fallen behind.
        if self.calm == self.wait + 2 {
            self.calm = 0;
            self.wait = (2 * self.wait).min(*WAITS.end());
            self.upwards = !self.upwards;
        }
        lengths[tried]
    }

    /// The place in `lengths` of the one that promises the most tokens a second.
    fn fastest(&self, sequences: usize, lengths: &[usize]) -> usize {
        let Some(costs) = self.costs.get(&sequences.next_power_of_two()) else { return 0 };
        // A length is at most two places above the last, so a wrong hope costs little.
        let candidates = lengths.iter().enumerate().take(self.best + 3);
        let speeds = candidates.filter_map(|(at, &length)| Some((at, self.speed(costs, length)?)));
        speeds.max_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(0, |(at, _)| at)
    }

    /// The tokens a second that a length promises. Its cost is reckoned from the longest timed length that is no longer,
    /// and there is no answer without one.
    fn speed(&self, costs: &Costs, length: usize) -> Option<f64> {
        let (timed, cost) = (0..=length).rev().find_map(|timed| Some((timed, costs[timed]?)))?;
        let seconds = cost * (1.0 + HOPED_COST * (length - timed) as f64);
        // A round gives one token for sure, and each draft counts if it and all before it are accepted.
        let rate = self.accepted / self.judged;
        let tokens: f64 = (0..=length as i32).map(|power| rate.powi(power)).sum();
        Some(tokens / seconds)
    }

    /// Notes a round's time. Noise only ever adds time, so a lower cost is believed at once and a higher one slowly.
    pub fn timed(&mut self, sequences: usize, length: usize, seconds: f64) {
        let costs = self.costs.entry(sequences.next_power_of_two()).or_default();
        let believed = match costs[length] {
            Some(known) => seconds.min(known + 0.1 * (seconds - known)),
            None => seconds,
        };
        costs[length] = Some(believed);
    }

    /// Notes how many of a sequence's drafts were accepted in a round.
    pub fn judged(&mut self, drafted: usize, accepted: usize) {
        if drafted > 0 {
            self.accepted = MEMORY * self.accepted + accepted as f64;
            self.judged = MEMORY * self.judged + drafted.min(accepted + 1) as f64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens for each unit of time, where a plain round takes one unit and each draft `per_draft` more.
    fn simulate(pace: &mut Pace, acceptance: f64, per_draft: f64) -> f64 {
        let mut random = fastrand::Rng::with_seed(1);
        let mut tokens = 0;
        let mut time = 0.0;
        for _ in 0..2000 {
            let length = pace.choose(1, 15);
            let accepted = (0..length).take_while(|_| random.f64() < acceptance).count();
            let cost = 1.0 + per_draft * length as f64;
            pace.timed(1, length, cost * (1.0 + 0.1 * random.f64()));
            pace.judged(length, accepted);
            tokens += accepted + 1;
            time += cost;
        }
        tokens as f64 / time
    }

    #[test]
    fn it_comes_near_the_best_fixed_length_as_acceptance_changes() {
        for per_draft in [0.02, 0.15, 0.5] {
            let mut pace = Pace::new();
            for (acceptance, least) in [(0.0, 0.97), (0.9, 0.82), (0.0, 0.93), (0.6, 0.82)] {
                let speed = |length: i32| {
                    (0..=length).map(|power| f64::powi(acceptance, power)).sum::<f64>()
                        / (1.0 + per_draft * f64::from(length))
                };
                let found = simulate(&mut pace, acceptance, per_draft);
                let best = (0..16).map(speed).fold(0.0, f64::max);
                assert!(found >= least * best, "{found} of {best}, at {acceptance} and {per_draft}");
            }
        }
    }
}
