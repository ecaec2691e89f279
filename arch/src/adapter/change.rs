//! A low-rank change to one of a model's tensors, and the tensors that carry it in the graph.

use std::sync::Arc;

use hipc_ir::TensorId;
use hipc_ir::format::{Float, Row, Weights};
use hipc_ir::graph::{LowRank, Reordered, Reordering, Tensor};
use rayon::prelude::*;

use super::view::View;
use crate::made::{Changes, Made};

/// `scale * left right`, for one expert's matrix.
#[derive(Clone)]
pub(super) struct Product {
    pub left: View,
    pub right: View,
    pub scale: f32,
    /// A column with the length that each row of the changed matrix is to have.
    pub magnitudes: Option<View>,
}

impl Product {
    pub fn transposed(&self) -> Self {
        Self { left: self.right.transposed(), right: self.left.transposed(), ..self.clone() }
    }

    fn rank(&self) -> usize {
        self.left.columns()
    }
}

/// What is added to a matrix `[out, in]`, or to each expert's.
pub(super) struct Change {
    /// One for each expert. At least one is present.
    pub products: Vec<Option<Product>>,
    /// From the model's rows and columns to the adapter's.
    pub order: Reordered,
    /// Whether factors of F32 are held as F16.
    pub narrows: bool,
}

fn place(order: Option<Reordering>, at: usize) -> usize {
    order.map_or(at, |order| order.source(at))
}

impl Change {
    fn first(&self) -> &Product {
        self.products.iter().flatten().next().expect("a change has a product")
    }

    fn float(&self, factor: &View) -> Float {
        if self.narrows && factor.float() == Float::F32 { Float::F16 } else { factor.float() }
    }

    /// The largest, to which the others are padded with zeros.
    fn rank(&self) -> usize {
        self.products.iter().flatten().map(Product::rank).max().unwrap_or(1)
    }

    /// An element of the left factor. The graph applies the first expert's scale, so this has what is left of each one's.
    fn left(&self, expert: usize, row: usize, nth: usize) -> f32 {
        let Some(product) = self.products[expert].as_ref().filter(|product| nth < product.rank()) else { return 0.0 };
        let common = self.first().scale;
        let rest = if product.scale == common { 1.0 } else { product.scale / self.scale() };
        product.left.at(place(self.order.rows, row), nth) * rest
    }

    fn right(&self, expert: usize, nth: usize, column: usize) -> f32 {
        let product = self.products[expert].as_ref().filter(|product| nth < product.rank());
        product.map_or(0.0, |product| product.right.at(nth, place(self.order.columns, column)))
    }

    fn scale(&self) -> f32 {
        self.first().scale
    }

    /// Adds the tensors for a `Linear`. `weights` has the matrix's own values.
    pub fn for_linear(self, id: TensorId, weights: &Arc<dyn Weights>, name: &str, changes: &mut Changes) -> LowRank {
        let tensor = &changes.graph.tensors[id];
        let rows = tensor.expert_rows();
        let columns = tensor.columns();
        let rank = self.rank();
        let change = Arc::new(self);
        let own = change.clone();
        let down = move |row: usize| (0..columns).map(|column| own.right(row / rank, row % rank, column)).collect();
        let own = change.clone();
        let up = move |row: usize| (0..rank).map(|nth| own.left(row / rows, row % rows, nth)).collect();
        let gains = change.first().magnitudes.is_some().then(|| {
            let (own, weights) = (change.clone(), weights.clone());
            let made = Made::of_floats(Float::F32, move |_| own.gains(&*weights, id, rows, columns));
            changes.add(tensor, &format!("{name}_gains"), &[rows], made)
        });
        LowRank {
            down: changes.add(
                tensor,
                &format!("{name}_down"),
                &[rank, columns],
                Made::of_floats(change.float(&change.first().right), down),
            ),
            up: changes.add(
                tensor,
                &format!("{name}_up"),
                &[rows, rank],
                Made::of_floats(change.float(&change.first().left), up),
            ),
            scale: change.scale(),
            gains,
        }
    }

    /// The same for a `Lookup`, whose id picks a row of the left factor.
    pub fn for_lookup(self, table: &Tensor, name: &str, changes: &mut Changes) -> LowRank {
        let rank = self.rank();
        let change = Arc::new(self);
        let own = change.clone();
        let down = move |row: usize| (0..rank).map(|nth| own.left(0, row, nth)).collect();
        let own = change.clone();
        let up = move |column: usize| (0..rank).map(|nth| own.right(0, nth, column)).collect();
        LowRank {
            down: changes.add(
                table,
                &format!("{name}_rows"),
                &[table.rows(), rank],
                Made::of_floats(change.float(&change.first().left), down),
            ),
            up: changes.add(
                table,
                &format!("{name}_columns"),
                &[table.columns(), rank],
                Made::of_floats(change.float(&change.first().right), up),
            ),
            scale: change.scale(),
            gains: None,
        }
    }

    /// What each row of the changed matrix must be multiplied by, to have the length that the adapter gives it.
    fn gains(&self, weights: &dyn Weights, matrix: TensorId, rows: usize, columns: usize) -> Vec<f32> {
        let Some(magnitudes) = &self.first().magnitudes else { return vec![1.0; rows] };
        let right_row = |nth| Vec::from_iter((0..columns).map(|column| self.right(0, nth, column)));
        let right = Vec::from_iter((0..self.rank()).map(right_row));
        let gain = |row: usize| {
            let mut values = vec![0.0; columns];
            weights.dequantize(matrix, row, &mut Row::default(), &mut values);
            for (nth, right) in right.iter().enumerate() {
                let factor = self.scale() * self.left(0, row, nth);
                values.iter_mut().zip(right).for_each(|(value, right)| *value += factor * right);
            }
            let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            magnitudes.at(place(self.order.rows, row), 0) / length as f32
        };
        let gains = (0..rows).into_par_iter().map(gain).collect();
        weights.release(matrix, 0..rows);
        gains
    }
}
