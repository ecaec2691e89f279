//! Measures how much each matrix's rounding moves the logits.
//!
//! A *probe* is a few short windows in which one matrix is rounded and all others are not. It leaves the original stream at that
//! matrix, and then shares each stage's loaded weights with every other probe.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use hipc_arch::{Conversion, Draft, GgmlType};
use hipc_ir::TensorId;
use hipc_ir::format::{Float, Format, Row, Weights};
use hipc_ir::graph::{Graph, Stage};

use super::judge::Tally;
use super::stream::{Runner, Setup, StagesByInput, Stream, Window};
use crate::output::step_progress;

/// A probe's error is this many times the real one, which lifts its effect clear of the executor's own rounding.
const GAIN: f32 = 3.0;

/// The original weights, but for one matrix, which has [`GAIN`] times the error that it has in a draft.
struct Disturbed {
    graph: Arc<Graph>,
    originals: Arc<dyn Weights>,
    draft: Arc<Draft>,
    matrix: TensorId,
}

impl Weights for Disturbed {
    fn format(&self, tensor: TensorId) -> Format {
        if tensor == self.matrix { Format::BF16 } else { self.originals.format(tensor) }
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        if tensor != self.matrix {
            return self.originals.read(tensor, row, out);
        }
        let width = self.graph.tensors[tensor].columns();
        let mut values = vec![0.0; width];
        let mut rounded = vec![0.0; width];
        self.originals.dequantize(tensor, row, out, &mut values);
        self.draft.dequantize(tensor, row, out, &mut rounded);
        values.iter_mut().zip(rounded).for_each(|(value, rounded)| *value += GAIN * (rounded - *value));
        out.clear();
        out.codes = GgmlType::Float(Float::Bf16).round(&values, width, None);
    }

    fn release(&self, tensor: TensorId, rows: Range<usize>) {
        self.originals.release(tensor, rows);
    }
}

/// The probes that have left the original stream so far.
struct Probes<'a> {
    conversion: &'a Conversion,
    draft: &'a Arc<Draft>,
    setup: Setup<'a>,
    original: Stream<'a>,
    streams: BTreeMap<TensorId, Stream<'a>>,
}

impl<'a> Probes<'a> {
    /// Starts a probe for each matrix that the stage is the first to use. It then shows each probe to `visit`, with a runner
    /// that has the probe's weights.
    fn each(
        &mut self,
        stage: &Stage,
        shared: &mut Runner,
        mut visit: impl FnMut(TensorId, &mut Runner, &mut Stream<'a>) -> Result<()>,
    ) -> Result<()> {
        let is_rounded = |matrix: &&TensorId| self.draft.type_of(**matrix).is_some_and(|kind| kind.group().is_some());
        for &matrix in stage.matrices.iter().filter(is_rounded) {
            self.streams.entry(matrix).or_insert_with(|| self.original.clone());
        }
        let model = &self.conversion.model;
        for (&matrix, stream) in &mut self.streams {
            if stage.matrices.contains(&matrix) {
                let weights = Disturbed {
                    graph: model.graph.clone(),
                    originals: model.weights.clone(),
                    draft: self.draft.clone(),
                    matrix,
                };
                visit(matrix, &mut Runner::new(stage, Arc::new(weights), self.setup)?, stream)?;
            } else {
                visit(matrix, shared, stream)?;
            }
        }
        Ok(())
    }
}

/// For each matrix that `draft` has rounded, the mean KL divergence that it causes alone.
pub fn measure(
    conversion: &Conversion,
    draft: &Arc<Draft>,
    windows: &[Window],
    setup: Setup,
) -> Result<BTreeMap<TensorId, f64>> {
    let model = &conversion.model;
    let mut probes = Probes { conversion, draft, setup, original: Stream::new(windows), streams: BTreeMap::new() };
    let mut stages = StagesByInput::new(&model.graph, setup);
    let bar = step_progress("measuring each matrix", stages.len());
    while let Some((stage, _)) = stages.next_input() {
        let mut shared = Runner::new(&stage, model.weights.clone(), setup)?;
        probes.each(&stage, &mut shared, |_, runner, stream| runner.advance(stream))?;
        shared.advance(&mut probes.original)?;
        bar.inc(1);
    }

    let head = stages.last();
    let mut shared = Runner::new(&head, model.weights.clone(), setup)?;
    let expected =
        (0..windows.len()).map(|window| shared.window(&probes.original, window)).collect::<Result<Vec<_>>>()?;
    let mut divergences = BTreeMap::new();
    probes.each(&head, &mut shared, |matrix, runner, stream| {
        let mut tally = Tally::default();
        for (window, expected) in expected.iter().enumerate() {
            tally.add(&expected[0], &runner.window(stream, window)?[0], model.graph.vocabulary())?;
        }
        divergences.insert(matrix, tally.distance().kl_mean.value / f64::from(GAIN * GAIN));
        Ok(())
    })?;
    Ok(divergences)
}
