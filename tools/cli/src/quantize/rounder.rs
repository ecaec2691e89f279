//! Rounds every matrix of a model into a file, in the order in which the model multiplies by them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hipc_arch::{Conversion, Draft, Moments, Objective, Role};
use hipc_ir::TensorId;
use hipc_ir::format::Row;
use hipc_ir::op::index;
use rayon::prelude::*;

use super::stored::StoredHessians;
use super::stream::{Runner, Setup, StagesByInput, Stream, Window};
use crate::analysis::hessians::Input;
use crate::output::step_progress;

/// The rows that one thread rounds together.
const TILE_ROWS: usize = 256;
/// The vectors that are added to a Hessian at a time.
const BATCH_VECTORS: usize = 1024;
/// A head that is the embedding too is also read row by row, where an error that has been moved is as bad as any other.
const TIED_CAUTION: f32 = 16.0;

/// Where the Hessians come from.
#[derive(Clone, Copy)]
pub enum Calibration<'a> {
    /// Each group is rounded alone.
    None,
    /// What `hipc calibrate` has stored.
    Stored(&'a StoredHessians),
    /// These tokens, in the model as it was.
    Original(&'a [Window]),
    /// These tokens, in the model as it has been rounded so far. Each matrix also makes up for the errors before it.
    Sequential(&'a [Window]),
}

/// For the name of each matrix of experts, those that fewer tokens reached than it has columns, each with that count.
pub type Scarce = BTreeMap<String, BTreeMap<usize, usize>>;

/// A file that is being filled.
pub struct Rounder<'a> {
    conversion: &'a Conversion,
    draft: &'a Arc<Draft>,
    setup: Setup<'a>,
    /// The matrices that are in the file.
    finished: BTreeSet<TensorId>,
    scarce: Scarce,
}

/// The moments of one expert's inputs. With an `original`, they have the drift from it.
fn moments_of(
    input: &Input,
    expert: usize,
    ids: Option<&[f32]>,
    stream: &Stream,
    original: Option<&Stream>,
    vectors: usize,
) -> Result<Moments> {
    let node = input.first_use().node;
    let places = match ids {
        None => Vec::from_iter(0..vectors),
        Some(ids) => {
            let choices = (0..ids.len()).filter(|&choice| index(ids[choice], input.experts) == expert);
            choices.map(|choice| choice * vectors / ids.len()).collect()
        }
    };
    let mut moments = Moments::new(input.width);
    for places in places.chunks(BATCH_VECTORS) {
        let read = |stream: &Stream| stream.value(node).vectors(input.width, places.iter().copied());
        let inputs = read(stream)?;
        moments.add(&inputs);
        if let Some(original) = original {
            moments.add_drift(&inputs, &read(original)?);
        }
    }
    Ok(moments)
}

impl<'a> Rounder<'a> {
    pub fn new(conversion: &'a Conversion, draft: &'a Arc<Draft>, setup: Setup<'a>) -> Self {
        Self { conversion, draft, setup, finished: BTreeSet::new(), scarce: Scarce::new() }
    }

    /// Writes every matrix.
    pub fn run(mut self, calibration: Calibration, activity: &str) -> Result<Scarce> {
        let all = Vec::from_iter(self.conversion.matrices());
        let bar = step_progress(activity, all.len());
        let embeddings = self.conversion.tensors.iter().filter(|tensor| matches!(tensor.role, Role::Embedding { .. }));
        for table in embeddings.flat_map(|tensor| tensor.holds()) {
            self.write_plainly(table)?;
        }

        let mut stages = StagesByInput::new(&self.conversion.model.graph, self.setup);
        let mut original = None;
        let mut rounded = None;
        if let Calibration::Original(windows) | Calibration::Sequential(windows) = calibration {
            original = Some(Stream::new(windows));
            rounded = matches!(calibration, Calibration::Sequential(_)).then(|| Stream::new(windows));
        }
        while let Some((stage, input)) = stages.next_input() {
            if let Some(stream) = &mut original {
                Runner::new(&stage, self.conversion.model.weights.clone(), self.setup)?.advance(stream)?;
            }
            if let Some(stream) = &mut rounded {
                Runner::new(&stage, self.draft.clone(), self.setup)?.advance(stream)?;
            }
            match (calibration, &original) {
                (Calibration::Stored(stored), _) => {
                    self.write_input(&input, |tensor, expert| stored.moments(tensor, expert))?
                }
                (_, Some(original)) => self.write_calibrated(&input, original, rounded.as_ref())?,
                (_, None) => input.tensors.iter().try_for_each(|&tensor| self.write_plainly(tensor))?,
            }
            bar.set_position(self.finished.len() as u64);
        }
        // A matrix that the logits do not depend on has no input.
        all.into_iter().try_for_each(|tensor| self.write_plainly(tensor))?;
        Ok(self.scarce)
    }

    fn write_calibrated(&mut self, input: &Input, original: &Stream, rounded: Option<&Stream>) -> Result<()> {
        let stream = rounded.unwrap_or(original);
        let used = input.first_use();
        let ids = used.ids.map(|ids| stream.value(ids).rows(0..stream.tokens())).transpose()?;
        let vectors = stream.tokens() * self.conversion.model.graph[used.node].len / input.width;
        // Where each choice has a vector of its own, the two streams may have chosen other experts, whose vectors say nothing.
        let has_same_choices =
            used.ids.is_none_or(|ids| self.conversion.model.graph[ids].constant) || vectors == stream.tokens();
        let drifted_from = if rounded.is_some() && has_same_choices { Some(original) } else { None };
        self.write_input(input, |_, expert| moments_of(input, expert, ids.as_deref(), stream, drifted_from, vectors))
    }

    /// Writes the matrices that share an input. `moments_for` is asked about one of them, for each expert.
    fn write_input(&mut self, input: &Input, moments_for: impl Fn(TensorId, usize) -> Result<Moments>) -> Result<()> {
        let mut by_group = BTreeMap::<usize, Vec<TensorId>>::new();
        for &tensor in &input.tensors {
            match self.draft.type_of(tensor).and_then(|kind| kind.group()) {
                Some(group) => by_group.entry(group).or_default().push(tensor),
                None => self.write_plainly(tensor)?,
            }
        }
        let Some(&first) = by_group.values().flatten().next() else { return Ok(()) };
        let name = self.name_of(first).to_owned();
        let caution = if self.finished.contains(&first) { TIED_CAUTION } else { 1.0 };
        for expert in 0..input.experts {
            let moments = moments_for(first, expert)?;
            ensure!(moments.is_finite(), "the input of `{name}` is not finite");
            if input.has_experts() && moments.vectors < input.width {
                self.scarce.entry(name.clone()).or_default().insert(expert, moments.vectors);
            }
            for (&group, tensors) in &by_group {
                let objective = Objective::new(&moments, group, caution);
                let objective =
                    objective.with_context(|| format!("the Hessian of `{name}` is not positive definite"))?;
                tensors.iter().try_for_each(|&tensor| self.write_expert(tensor, expert, Some(&objective)))?;
            }
        }
        self.finished.extend(by_group.into_values().flatten());
        Ok(())
    }

    /// Unless the tensor is exact, or has been written.
    fn write_plainly(&mut self, tensor: TensorId) -> Result<()> {
        if self.draft.type_of(tensor).is_none() || !self.finished.insert(tensor) {
            return Ok(());
        }
        (0..self.conversion.model.graph.tensors[tensor].experts())
            .try_for_each(|expert| self.write_expert(tensor, expert, None))
    }

    fn name_of(&self, tensor: TensorId) -> &'a str {
        let holder = self.conversion.tensors.iter().find(|listed| listed.holds().any(|held| held == tensor));
        holder.map_or("", |listed| &listed.name)
    }

    fn write_expert(&self, tensor: TensorId, expert: usize, objective: Option<&Objective>) -> Result<()> {
        let Some(kind) = self.draft.type_of(tensor) else { return Ok(()) };
        let draft = self.draft;
        let weights = &self.conversion.model.weights;
        let own = &self.conversion.model.graph.tensors[tensor];
        let width = own.columns();
        let rows = own.expert_rows();
        let end = (expert + 1) * rows;
        let starts = Vec::from_iter((expert * rows..end).step_by(TILE_ROWS));
        starts.into_par_iter().with_max_len(1).try_for_each(|start| {
            let tile = start..end.min(start + TILE_ROWS);
            let mut values = vec![0.0; tile.len() * width];
            let mut scratch = Row::default();
            for (row, values) in tile.clone().zip(values.chunks_mut(width)) {
                weights.dequantize(tensor, row, &mut scratch, values);
            }
            weights.release(tensor, tile);
            draft.write_rows(tensor, start, &kind.round(&values, width, objective)).context("cannot write the file")
        })
    }
}
