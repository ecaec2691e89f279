//! Statistics in constant memory.

use std::collections::BTreeMap;

use serde::Serialize;

/// A number with its standard error, which takes tokens as independent.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub value: f64,
    pub error: f64,
}

impl std::fmt::Display for Estimate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let digits = f.precision().unwrap_or(6);
        write!(f, "{:.digits$} ± {:.digits$}", self.value, self.error)
    }
}

/// A running mean and variance, by Welford's method.
#[derive(Default)]
pub struct Mean {
    count: f64,
    mean: f64,
    /// The sum of squared distances from the mean.
    spread: f64,
}

impl Mean {
    pub fn add(&mut self, value: f64) {
        let distance = value - self.mean;
        self.count += 1.0;
        self.mean += distance / self.count;
        self.spread += distance * (value - self.mean);
    }

    pub fn estimate(&self) -> Estimate {
        let variance = self.spread / (self.count - 1.0).max(1.0);
        Estimate { value: self.mean, error: (variance / self.count).sqrt() }
    }
}

/// Counts of values that are not negative, cut to ten bits of mantissa: a quantile is right within 0.1%.
#[derive(Default)]
pub struct Quantiles {
    /// By the bits of an f32 that are kept. Those sort as the values do.
    counts: BTreeMap<u32, u64>,
}

impl Quantiles {
    /// Of the 23 in an f32's mantissa.
    const DROPPED_BITS: u32 = 13;

    pub fn add(&mut self, value: f64) {
        let bucket = (value as f32).abs().to_bits() >> Self::DROPPED_BITS;
        *self.counts.entry(bucket).or_default() += 1;
    }

    /// The value that this share of all values does not exceed. Its rank is uncertain by one binomial deviation, so
    /// the error is half the distance between the values that far to either side.
    pub fn estimate(&self, share: f64) -> Estimate {
        let count = self.counts.values().sum::<u64>() as f64;
        let at = |share: f64| self.at_rank(share.min(1.0) * count);
        let deviation = (share * (1.0 - share) / count).sqrt();
        Estimate { value: at(share), error: (at(share + deviation) - at(share - deviation)) / 2.0 }
    }

    /// NaN if there are not that many values.
    fn at_rank(&self, rank: f64) -> f64 {
        let mut seen = 0;
        for (&bucket, &count) in &self.counts {
            seen += count;
            if seen as f64 >= rank {
                return f64::from(f32::from_bits(bucket << Self::DROPPED_BITS));
            }
        }
        f64::NAN
    }
}

/// One row of logits as a distribution.
pub struct Softmax<'a> {
    logits: &'a [f32],
    log_total: f64,
    /// The lowest id among the best tokens.
    pub best: usize,
}

impl<'a> Softmax<'a> {
    pub fn new(logits: &'a [f32]) -> Self {
        let mut best = 0;
        for (token, &logit) in logits.iter().enumerate() {
            if logit > logits[best] {
                best = token;
            }
        }
        let peak = f64::from(logits[best]);
        let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - peak).exp()).sum();
        Self { logits, best, log_total: peak + total.ln() }
    }

    pub fn log_probability(&self, token: usize) -> f64 {
        f64::from(self.logits[token]) - self.log_total
    }

    /// KL(self ‖ other), in nats.
    pub fn kl(&self, other: &Softmax) -> f64 {
        let term = |token: usize| {
            let own = self.log_probability(token);
            own.exp() * (own - other.log_probability(token))
        };
        let sum: f64 = (0..self.logits.len()).map(term).sum();
        if sum < 0.0 { 0.0 } else { sum }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_match_their_formulas() {
        let mut mean = Mean::default();
        let mut quantiles = Quantiles::default();
        for value in (1..=10_000).map(f64::from) {
            mean.add(value);
            quantiles.add(value);
        }
        let near = |found: Estimate, value: f64, error: f64| {
            (found.value / value - 1.0).abs() < 1e-3 && (found.error / error - 1.0).abs() < 0.25
        };
        assert!(
            near(mean.estimate(), 5000.5, 28.87)
                && near(quantiles.estimate(0.5), 5000.0, 50.0)
                && near(quantiles.estimate(0.99), 9900.0, 9.95)
        );
        let p = [0.5f32, 0.5].map(f32::ln);
        let q = [0.9f32, 0.1].map(|share| share.ln() + 7.0);
        assert!((Softmax::new(&p).kl(&Softmax::new(&q)) - (5.0f64 / 3.0).ln()).abs() < 1e-6);
    }
}
