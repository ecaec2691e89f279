//! Compares the logits of two models, each of which runs a stage at a time.

use anyhow::{Result, ensure};
use hipc_arch::Model;
use hipc_dispatch::noise;
use hipc_ir::graph::Stage;
use rayon::prelude::*;
use serde::Serialize;

use super::stream::{Runner, Setup, StagesByInput, Stream, Window};
use crate::analysis::stats::{Estimate, Mean, Softmax};
use crate::output::step_progress;

/// How far a model is from the one that it was made of.
#[derive(Serialize)]
pub struct Distance {
    pub tokens: usize,
    pub kl_mean: Estimate,
    /// The share of positions at which both have the same best token.
    pub top1_agreement: f64,
    /// The largest relative L2 distance between two rows of logits.
    #[serde(skip)]
    pub worst_error: f64,
}

/// The distances of rows of logits, as they are added up.
#[derive(Default)]
pub struct Tally {
    kl: Mean,
    top1_agreement: Mean,
    tokens: usize,
    worst_error: f64,
}

impl Tally {
    pub fn add(&mut self, originals: &[f32], others: &[f32], vocabulary: usize) -> Result<()> {
        ensure!(originals.iter().chain(others).all(|logit| logit.is_finite()), "a logit is not finite");
        let compare = |(original, other): (&[f32], &[f32])| {
            let (expected, found) = (Softmax::new(original), Softmax::new(other));
            let error = noise::Distance::new(other, original).error(0.0);
            (expected.kl(&found), expected.best == found.best, error)
        };
        let rows: Vec<_> = originals.par_chunks(vocabulary).zip(others.par_chunks(vocabulary)).map(compare).collect();
        for (kl, is_same, error) in rows {
            self.kl.add(kl);
            self.top1_agreement.add(f64::from(is_same));
            self.worst_error = self.worst_error.max(error);
            self.tokens += 1;
        }
        Ok(())
    }

    pub fn distance(&self) -> Distance {
        let Self { tokens, worst_error, .. } = *self;
        Distance {
            tokens,
            kl_mean: self.kl.estimate(),
            top1_agreement: self.top1_agreement.estimate().value,
            worst_error,
        }
    }
}

/// Runs all but the last stage, and gives that one.
fn up_to_the_head<'a>(
    model: &Model,
    windows: &'a [Window],
    setup: Setup,
    activity: &str,
) -> Result<(Stage, Stream<'a>)> {
    let mut stages = StagesByInput::new(&model.graph, setup);
    let bar = step_progress(activity, stages.len());
    let mut stream = Stream::new(windows);
    while let Some((stage, _)) = stages.next_input() {
        Runner::new(&stage, model.weights.clone(), setup)?.advance(&mut stream)?;
        bar.inc(1);
    }
    Ok((stages.last(), stream))
}

pub fn distance(original: &Model, other: &Model, windows: &[Window], setup: Setup, activity: &str) -> Result<Distance> {
    let (original_head, original_stream) = up_to_the_head(original, windows, setup, activity)?;
    let (other_head, other_stream) = up_to_the_head(other, windows, setup, activity)?;
    let mut original_runner = Runner::new(&original_head, original.weights.clone(), setup)?;
    let mut other_runner = Runner::new(&other_head, other.weights.clone(), setup)?;
    let mut tally = Tally::default();
    for window in 0..windows.len() {
        let expected = original_runner.window(&original_stream, window)?;
        let found = other_runner.window(&other_stream, window)?;
        tally.add(&expected[0], &found[0], original.graph.vocabulary())?;
    }
    Ok(tally.distance())
}
