//! The resampling filters, and their weights in fixed point.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// Weights have at most this many bits after the point, so that a sum of weighted bytes fits an `i32`.
const MOST_FRACTION_BITS: u32 = 22;

/// The curve that weighs old pixels by their distance from a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Filter {
    Bilinear,
    /// Keys' cubic with a = -0.5.
    Bicubic,
    /// Three lobes.
    Lanczos,
}

impl Filter {
    /// The distance from which the curve is zero.
    fn radius(self) -> f64 {
        match self {
            Filter::Bilinear => 1.0,
            Filter::Bicubic => 2.0,
            Filter::Lanczos => 3.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let x = distance.abs();
        if x >= self.radius() {
            return 0.0;
        }
        match self {
            Filter::Bilinear => 1.0 - x,
            Filter::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Filter::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            Filter::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

fn sinc(x: f64) -> f64 {
    if x == 0.0 {
        return 1.0;
    }
    let angle = x * PI;
    angle.sin() / angle
}

/// The run of old pixels that make one new pixel, with the weight of each.
pub(crate) struct Window<Weight> {
    pub first: usize,
    pub weights: Vec<Weight>,
}

/// How one axis is resampled: a window for each new pixel.
pub(crate) struct Resampling {
    pub windows: Vec<Window<i16>>,
    /// The bits after the point in every weight: as many as let the largest weight fit.
    pub fraction_bits: u32,
}

impl Resampling {
    pub fn new(filter: Filter, old: usize, new: usize) -> Resampling {
        let exact: Vec<_> = (0..new).map(|pixel| Window::exact(filter, old, new, pixel)).collect();
        let largest = exact.iter().flat_map(|window| &window.weights).copied().fold(0.0, f64::max);
        let mut fraction_bits = MOST_FRACTION_BITS;
        while fixed(largest, fraction_bits) > f64::from(i16::MAX) {
            fraction_bits -= 1;
        }
        let windows = exact.iter().map(|window| window.rounded(fraction_bits)).collect();
        Resampling { windows, fraction_bits }
    }
}

impl Window<f64> {
    /// The window of `pixel` when `old` pixels become `new`. Its weights sum to one, at the edges too.
    fn exact(filter: Filter, old: usize, new: usize, pixel: usize) -> Self {
        let scale = old as f64 / new as f64;
        // Antialiasing: the curve widens as the image shrinks, so that every old pixel counts.
        let stretch = scale.max(1.0);
        let reach = filter.radius() * stretch;
        let step = stretch.recip();
        let centre = scale * (pixel as f64 + 0.5);
        let first = (centre - reach + 0.5).max(0.0) as usize;
        let end = old.min((centre + reach + 0.5) as usize);
        let mut weights: Vec<f64> = (first..end).map(|at| filter.at((at as f64 - centre + 0.5) * step)).collect();
        let total: f64 = weights.iter().sum();
        for weight in &mut weights {
            *weight /= total;
        }
        Window { first, weights }
    }

    fn rounded(&self, fraction_bits: u32) -> Window<i16> {
        let weights = self.weights.iter().map(|&weight| fixed(weight, fraction_bits) as i16).collect();
        Window { first: self.first, weights }
    }
}

fn fixed(weight: f64, fraction_bits: u32) -> f64 {
    (weight * f64::from(1 << fraction_bits)).round()
}
