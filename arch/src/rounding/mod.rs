//! Rounds rows of weights to GGML's types: each group alone, or against the Hessian of the matrix's inputs.

mod dense;
mod group;
mod moments;
mod objective;

use half::f16;
use hipc_ir::format::{Factors, NESTED_COLUMNS, Row};

use self::dense::BLOCK;
use self::group::{Affine, Cost, Grid, WIDEST, inverse};
pub use self::moments::Moments;
pub use self::objective::Objective;
use crate::blocks::BlockType;
use crate::ggml_type::GgmlType;
use crate::random::push;

/// The scales that are tried for a group alone, which a load waits for, and against a Hessian.
const PLAIN_TRIES: usize = 16;
const TRIES: usize = 32;

/// A row whose groups are rounded one by one, in any order.
struct OpenRow {
    grid: Grid,
    codes: Vec<u8>,
    factors: Vec<Affine>,
    /// For each block of a nested type.
    outer: Vec<Affine>,
}

impl OpenRow {
    fn new(grid: Grid, values: &[f32]) -> Self {
        let mut outer = Vec::new();
        if grid.is_nested() {
            outer.extend(values.chunks(NESTED_COLUMNS).map(|block| grid.outer_factors(block)));
        }
        Self {
            grid,
            codes: vec![0; values.len()],
            factors: vec![Affine::default(); values.len() / grid.format.group],
            outer,
        }
    }

    fn outer_at(&self, column: usize) -> Affine {
        self.outer.get(column / NESTED_COLUMNS).copied().unwrap_or_default()
    }

    /// Rounds the `values` of one group's `columns`, and replaces them with what they have become.
    fn round<const TRIES: usize>(&mut self, columns: &[usize], values: &mut [f32], cost: Cost) {
        let levels = &mut [0.0; WIDEST][..values.len()];
        let factors = self.grid.round::<TRIES>(values, cost, self.outer_at(columns[0]), levels);
        self.factors[columns[0] / columns.len()] = factors;
        for ((&column, value), &level) in columns.iter().zip(values).zip(&*levels) {
            self.codes[column] = self.grid.code_of(level);
            *value = factors.scale * level + factors.bias;
        }
    }

    fn finish(self) -> Row {
        let scales = self.plane(|factors| factors.scale);
        let biases = if self.grid.format.bias { self.plane(|factors| factors.bias) } else { Factors::default() };
        Row { codes: self.codes, scales, biases, row_scale: 1.0 }
    }

    /// The scales or the biases, as they are stored.
    fn plane(&self, of: fn(&Affine) -> f32) -> Factors {
        let as_halves = |all: &[Affine]| all.iter().flat_map(|one| f16::from_f32(of(one)).to_le_bytes()).collect();
        if !self.grid.is_nested() {
            return Factors { groups: as_halves(&self.factors), outer: Vec::new() };
        }
        let multiple = |(nth, factors): (usize, &Affine)| {
            let outer = self.outer_at(nth * self.grid.format.group);
            (of(factors) * inverse(of(&outer))).round() as i8 as u8
        };
        Factors { groups: self.factors.iter().enumerate().map(multiple).collect(), outer: as_halves(&self.outer) }
    }
}

/// Rounds each group of one row to its own least squared error.
pub(crate) fn plain_row(blocks: &BlockType, values: &[f32]) -> Row {
    let group = blocks.format.group;
    let mut open_row = OpenRow::new(Grid::new(blocks), values);
    for (nth, values) in values.chunks(group).enumerate() {
        let columns: [usize; WIDEST] = std::array::from_fn(|at| nth * group + at);
        let own = &mut [0.0; WIDEST][..group];
        own.copy_from_slice(values);
        open_row.round::<PLAIN_TRIES>(&columns[..group], own, Cost::PLAIN);
    }
    open_row.finish()
}

/// Rounds rows a group at a time, so that later columns make up for the errors of earlier ones.
fn compensated_rows(blocks: &BlockType, rows: &[f32], objective: &Objective) -> Vec<Row> {
    let width = objective.order.len();
    let group = objective.group;
    assert_eq!(group, blocks.format.group);
    let mut open_rows = Vec::from_iter(rows.chunks(width).map(|row| OpenRow::new(Grid::new(blocks), row)));
    let mut owed = objective.owed_for_drift(rows);
    // A place holds its weight until that is rounded, and then its error.
    let mut errors = objective.in_order(rows);
    for start in (0..width).step_by(group) {
        let places = start..start + group;
        let block_start = start / BLOCK * BLOCK;
        if start == block_start {
            objective.pass_on(&errors, 0..start, start..width.min(start + BLOCK), &mut owed);
        }
        objective.pass_on(&errors, block_start..start, places.clone(), &mut owed);

        let cost = objective.cost(places.clone());
        for ((open_row, errors), owed) in open_rows.iter_mut().zip(errors.chunks_mut(width)).zip(owed.chunks(width)) {
            let weights = &mut errors[places.clone()];
            let values = &mut ideal_values(weights, &owed[places.clone()], cost)[..group];
            open_row.round::<TRIES>(&objective.order[places.clone()], values, cost);
            weights.iter_mut().zip(values).for_each(|(weight, rounded)| *weight -= *rounded);
        }
    }
    open_rows.into_iter().map(OpenRow::finish).collect()
}

/// The values at which a group would cost nothing, given what it owes for earlier groups.
fn ideal_values(weights: &[f32], owed: &[f32], cost: Cost) -> [f32; WIDEST] {
    let mut shifts = [0.0; WIDEST];
    shifts[..owed.len()].copy_from_slice(owed);
    for (column, takeovers) in cost.takeovers.iter().enumerate() {
        let shift = shifts[column];
        shifts.iter_mut().zip(takeovers).for_each(|(later, share)| *later -= share * shift);
    }
    shifts.iter_mut().zip(weights).for_each(|(shift, weight)| *shift += weight);
    shifts
}

impl GgmlType {
    /// The columns that share a scale, which an [`Objective`] for this type must be made for. A float has none.
    pub fn group(self) -> Option<usize> {
        match self {
            Self::Float(_) => None,
            Self::Blocks(blocks) => Some(blocks.format.group),
        }
    }

    /// The stored bytes of rows of this `width`, which the type fits.
    pub fn round(self, rows: &[f32], width: usize, objective: Option<&Objective>) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.bytes(rows.len()));
        match (self, objective) {
            (Self::Float(float), _) => rows.iter().for_each(|&value| push(float, value, &mut bytes)),
            (Self::Blocks(blocks), None) => {
                rows.chunks(width).for_each(|row| blocks.pack(&plain_row(blocks, row), &mut bytes));
            }
            (Self::Blocks(blocks), Some(objective)) => {
                compensated_rows(blocks, rows, objective).iter().for_each(|row| blocks.pack(row, &mut bytes));
            }
        }
        bytes
    }
}
