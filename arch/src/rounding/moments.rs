//! The second moments of the vectors that a matrix multiplies.

use rayon::prelude::*;

use super::dense::{BLOCK, View, add_product};

/// The rows of a sum that one thread adds to at a time.
const BAND: usize = 2 * BLOCK;

/// Sums over the inputs of one matrix, or of one expert.
pub struct Moments {
    pub(super) width: usize,
    /// How many vectors have been added.
    pub vectors: usize,
    /// The sum of `x xᵀ`. Only its lower triangle is kept up.
    pub(super) hessian: Vec<f32>,
    /// The sum of `(x₀ - x) xᵀ`, where `x₀` is the input in the model that has not been quantized. Empty if none was given.
    pub(super) drift: Vec<f32>,
}

impl Moments {
    pub fn new(width: usize) -> Self {
        Self::of_hessian(vec![0.0; width * width], width, 0)
    }

    /// From a sum of `x xᵀ` over so many vectors.
    pub fn of_hessian(hessian: Vec<f32>, width: usize, vectors: usize) -> Self {
        assert_eq!(hessian.len(), width * width);
        Self { width, vectors, hessian, drift: Vec::new() }
    }

    /// `inputs` has whole vectors.
    pub fn add(&mut self, inputs: &[f32]) {
        let width = self.width;
        let inputs = View::new(inputs, width);
        self.hessian.par_chunks_mut(BAND * width).with_max_len(1).enumerate().for_each(|(nth, band)| {
            let start = nth * BAND;
            let end = start + band.len() / width;
            add_product(1.0, inputs.columns(start..end).transposed(), inputs.columns(0..end), band, width, 0);
        });
        self.vectors += inputs.row_count();
    }

    /// Adds how far each of `inputs`, which have been added themselves, is from its `original`.
    pub fn add_drift(&mut self, inputs: &[f32], originals: &[f32]) {
        let width = self.width;
        let differences = Vec::from_iter(originals.iter().zip(inputs).map(|(original, input)| original - input));
        let differences = View::new(&differences, width);
        self.drift.resize(width * width, 0.0);
        self.drift.par_chunks_mut(BAND * width).with_max_len(1).enumerate().for_each(|(nth, band)| {
            let start = nth * BAND;
            let end = start + band.len() / width;
            add_product(1.0, differences.columns(start..end).transposed(), View::new(inputs, width), band, width, 0);
        });
    }

    /// One entry of the Hessian.
    pub(super) fn at(&self, row: usize, column: usize) -> f32 {
        self.hessian[row.max(column) * self.width + row.min(column)]
    }

    pub fn is_finite(&self) -> bool {
        (0..self.width).all(|column| self.at(column, column).is_finite())
            && self.drift.iter().all(|sum| sum.is_finite())
    }
}
