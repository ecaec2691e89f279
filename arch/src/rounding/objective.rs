//! What an error in a row of weights costs, in the form in which a column can make up for those before it.
//!
//! An error `e` costs `e H eᵀ`. With `H = A D Aᵀ`, where `A` is upper triangular with a diagonal of ones, that is the sum over the
//! columns `j` of `D[j] * (e[j] + Σ e[i] A[i][j])²`, over the columns `i` before `j`. So `A[i][j]` is how much of column `i`'s
//! error column `j` should take over, and `D[j]` is the price of what `j` then misses by.
//!
//! That is GPTQ's error feedback in its LDL form, which needs one Cholesky factorization and no inverse.

use std::ops::Range;

use rayon::prelude::*;

use super::dense::{BLOCK, View, add_product, cholesky, dot};
use super::group::{Cost, WIDEST};
use super::moments::Moments;

/// The share by which each diagonal entry of a Hessian grows, however many vectors it is of.
const LEAST_DAMPING: f32 = 0.02;
/// The diagonal also grows as if by this many vectors for each column, whose columns are unrelated. So a Hessian of few vectors
/// is trusted only for its diagonal.
const PRIOR_VECTORS: f32 = 0.5;
/// The share of a typical diagonal entry that every column gets, since another text may use one that this text did not.
const FLOOR: f32 = 0.02;
/// With only a handful of vectors, not even the diagonal is known. Each column is then also taken to have had this many of
/// typical size.
const FLOOR_VECTORS: f32 = 8.0;
/// The most of the earlier layers' error that a matrix makes up for. All of it would fit the text too closely.
const MOST_DRIFT_SHARE: f32 = 0.85;
/// The vectors for each column at which it makes up for half as much.
const HALF_DRIFT_VECTORS: f32 = 1.5;

/// A Hessian, factored for groups of one width.
pub struct Objective<'a> {
    moments: &'a Moments,
    pub(super) group: usize,
    /// The columns in the order in which they are rounded. A group's columns stay together, and costly ones come first, so
    /// that many others can make up for them.
    pub(super) order: Vec<usize>,
    /// `A`, in that order. What lies below its diagonal has no meaning.
    takeovers: Vec<f32>,
    /// `D`, in that order.
    prices: Vec<f32>,
    /// For each place, its row of `A` within its own group, above the diagonal.
    within_groups: Vec<[f32; WIDEST]>,
}

/// The Hessian's diagonal as rounding should believe it.
fn damped_diagonal(moments: &Moments, caution: f32) -> Vec<f32> {
    let own = Vec::from_iter((0..moments.width).map(|column| moments.at(column, column)));
    let mut used = Vec::from_iter(own.iter().copied().filter(|&entry| entry > 0.0));
    used.sort_by(f32::total_cmp);
    let typical = used.get(used.len() / 2).copied().unwrap_or(1.0);
    let scarcity = PRIOR_VECTORS * moments.width as f32 / moments.vectors.max(1) as f32;
    let damping = caution * (LEAST_DAMPING + scarcity);
    let floor = FLOOR + FLOOR_VECTORS / moments.vectors.max(1) as f32;
    own.into_iter().map(|entry| (entry + floor * typical) * (1.0 + damping)).collect()
}

fn rounding_order(diagonal: &[f32], group: usize) -> Vec<usize> {
    let mut columns = Vec::from_iter(0..diagonal.len());
    for group in columns.chunks_mut(group) {
        group.sort_by(|&one, &other| diagonal[other].total_cmp(&diagonal[one]));
    }
    let mut groups = Vec::from_iter(columns.chunks(group));
    let total = |group: &[usize]| group.iter().map(|&column| diagonal[column]).sum::<f32>();
    groups.sort_by(|one, other| total(other).total_cmp(&total(one)));
    groups.concat()
}

impl<'a> Objective<'a> {
    /// The moments are finite. `caution` multiplies the damping: at 1 it suits a matrix that only multiplies those inputs.
    pub fn new(moments: &'a Moments, group: usize, mut caution: f32) -> Option<Self> {
        // Sums in f32 can leave a Hessian short of positive definite, which more damping mends.
        for _ in 0..4 {
            if let Some(objective) = Self::factored(moments, group, &damped_diagonal(moments, caution)) {
                return Some(objective);
            }
            caution *= 10.0;
        }
        None
    }

    fn factored(moments: &'a Moments, group: usize, diagonal: &[f32]) -> Option<Self> {
        let width = moments.width;
        let order = rounding_order(diagonal, group);
        // The lower factor of the matrix in reverse order is, reversed again, the upper factor that is wanted.
        let backwards = Vec::from_iter(order.iter().rev().copied());
        let mut factor = vec![0.0; width * width];
        factor.par_chunks_mut(width).enumerate().for_each(|(nth, row)| {
            for (entry, &column) in row[..nth].iter_mut().zip(&backwards) {
                *entry = moments.at(backwards[nth], column);
            }
            row[nth] = diagonal[backwards[nth]];
        });
        if !cholesky(&mut factor, width) {
            return None;
        }
        factor.reverse();

        let roots = Vec::from_iter(factor.iter().step_by(width + 1).copied());
        for row in factor.chunks_mut(width) {
            row.iter_mut().zip(&roots).for_each(|(entry, root)| *entry /= root);
        }
        let mut within_groups = vec![[0.0; WIDEST]; width];
        for (place, own) in within_groups.iter_mut().enumerate() {
            let end = (place / group + 1) * group;
            own[place % group + 1..group].copy_from_slice(&factor[place * width..][place + 1..end]);
        }
        let prices = roots.iter().map(|root| root * root).collect();
        Some(Self { moments, group, order, takeovers: factor, prices, within_groups })
    }

    /// Of the group whose columns are at these places of the order.
    pub(super) fn cost(&self, places: Range<usize>) -> Cost<'_> {
        Cost { prices: &self.prices[places.clone()], takeovers: &self.within_groups[places] }
    }

    /// Adds to `owed`, at the places `to`, what they take over of the `errors` at the places `from`.
    pub(super) fn pass_on(&self, errors: &[f32], from: Range<usize>, to: Range<usize>, owed: &mut [f32]) {
        let width = self.order.len();
        let takeovers = View::new(&self.takeovers, width).rows(from.clone()).columns(to.clone());
        add_product(1.0, View::new(errors, width).columns(from), takeovers, owed, width, to.start);
    }

    /// What each place owes before any column is rounded, so that these rows give their original results on inputs that have
    /// drifted. That is `w Δ A⁻ᵀ D⁻¹`, for a row `w` and the drift `Δ`.
    pub(super) fn owed_for_drift(&self, rows: &[f32]) -> Vec<f32> {
        let width = self.order.len();
        let mut pulls = vec![0.0; rows.len()];
        if self.moments.drift.is_empty() {
            return pulls;
        }
        let vectors = self.moments.vectors as f32;
        let share = MOST_DRIFT_SHARE * vectors / (vectors + HALF_DRIFT_VECTORS * width as f32);
        add_product(share, View::new(rows, width), View::new(&self.moments.drift, width), &mut pulls, width, 0);
        let mut owed = self.in_order(&pulls);

        for start in (0..width).step_by(BLOCK).rev() {
            let end = width.min(start + BLOCK);
            let mut of_later = vec![0.0; rows.len() / width * (end - start)];
            let later = View::new(&self.takeovers, width).rows(start..end).columns(end..width).transposed();
            add_product(1.0, View::new(&owed, width).columns(end..width), later, &mut of_later, end - start, 0);
            for (row, of_later) in owed.chunks_mut(width).zip(of_later.chunks(end - start)) {
                for place in (start..end).rev() {
                    let of_block = dot(&row[place + 1..end], &self.takeovers[place * width..][place + 1..end]);
                    row[place] -= of_later[place - start] + of_block;
                }
            }
        }
        for row in owed.chunks_mut(width) {
            row.iter_mut().zip(&self.prices).for_each(|(value, price)| *value /= price);
        }
        owed
    }

    /// Rows with their columns in the order of rounding.
    pub(super) fn in_order(&self, rows: &[f32]) -> Vec<f32> {
        let mut ordered = Vec::with_capacity(rows.len());
        for row in rows.chunks(self.order.len()) {
            ordered.extend(self.order.iter().map(|&column| row[column]));
        }
        ordered
    }
}
