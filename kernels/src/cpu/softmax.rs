//! One query's running softmax, a page of scores at a time.
//!
//! A score becomes a *cost*, the number of times that its weight is halved. A key that is not seen costs infinitely much,
//! and adds an exact zero.

#![allow(unsafe_op_in_unsafe_fn)]

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use hipc_ir::tape::Kv;

use super::math::{self, ROUNDER};
use super::simd::Simd;

/// What one query's softmax keeps from the pages that it has seen.
pub(super) struct Softmax {
    /// The least cost so far, whose key has a weight of 1.
    least: f32,
    /// The weights so far, summed in lanes.
    totals: [f32; 16],
    /// Whether each weight is rounded to bf16.
    rounds: bool,
}

impl Softmax {
    /// One that has seen no key of a cache in this format.
    #[inline(always)]
    pub fn empty(kv: Kv) -> Self {
        Self { least: f32::MAX, totals: [0.0; 16], rounds: !kv.is_wide() }
    }

    /// Turns a page's scores into weights, and rescales `sums` if the least cost has fallen. The query
    /// sees the keys in `seen`.
    ///
    /// # Safety
    /// `S` is present.
    #[inline(always)]
    pub unsafe fn absorb<S: Simd>(&mut self, scores: &mut [f32], scale: f32, seen: Range<usize>, sums: &mut [f32]) {
        debug_assert!(scores.len().is_multiple_of(16) && sums.len().is_multiple_of(16));
        multiply::<S>(scores, S::splat_float(-scale * LOG2_E));
        if seen.start > 0 || seen.end < scores.len() {
            let from = seen.start as u32;
            let to = seen.end as u32;
            for (key, cost) in (0u32..).zip(scores.iter_mut()) {
                *cost = if key >= from && key < to { *cost } else { f32::INFINITY };
            }
        }

        // A NaN is skipped here, and comes back as a weight.
        let mut lanes = S::splat_float(self.least);
        let one = S::splat_float(1.0);
        for costs in scores.as_chunks::<16>().0 {
            lanes = S::min(S::load_floats(costs.as_ptr()), lanes);
        }
        let least = S::least(lanes);
        let mut totals = S::load_floats(self.totals.as_ptr());
        if least < self.least {
            let shrink = halved::<S>(S::splat_float(self.least - least));
            multiply::<S>(sums, shrink);
            self.least = least;
            totals = S::mul(totals, shrink);
        }
        for costs in scores.as_chunks_mut::<16>().0 {
            let exact = halved::<S>(S::fma(S::load_floats(costs.as_ptr()), one, S::splat_float(-least)));
            // A NaN has no low bits to carry: it is from bf16, or the processor's own.
            let rounded = S::high_half(S::add_int(S::to_bits(exact), S::splat(0x8000)));
            let weights = if self.rounds { rounded } else { exact };
            S::store(costs.as_mut_ptr(), weights);
            totals = S::fma(weights, one, totals);
        }
        S::store(self.totals.as_mut_ptr(), totals);
    }

    #[inline(always)]
    pub fn total(&self) -> f32 {
        math::fold(&self.totals, 0.0, |total| total, |a, b| a + b)
    }

    /// The logarithm of the sum of the exponentials of the scores so far.
    #[inline(always)]
    pub fn log_sum_exp(&self) -> f32 {
        libm::logf(self.total()) - self.least * LN_2
    }
}

#[inline(always)]
unsafe fn multiply<S: Simd>(values: &mut [f32], factor: S::F) {
    for values in values.as_chunks_mut::<16>().0 {
        S::store(values.as_mut_ptr(), S::mul(S::load_floats(values.as_ptr()), factor));
    }
}

/// 2 to the power of `-times`, within 4 parts in a million. `times` is not negative, and above 125.5 gives 0.
#[inline(always)]
unsafe fn halved<S: Simd>(times: S::F) -> S::F {
    let times = S::min(S::splat_float(126.0), times);
    let minus_one = S::splat_float(-1.0);
    let shifted = S::fma(times, minus_one, S::splat_float(ROUNDER));
    let whole = S::fma(shifted, minus_one, S::splat_float(ROUNDER));
    let rest = S::mul(S::fma(times, minus_one, whole), S::splat_float(LN_2));
    // Twice the series of the exponential, times half the power, so that no result is subnormal.
    let mut series = S::splat_float(1.0 / 60.0);
    for term in [1.0 / 12.0, 1.0 / 3.0, 1.0, 2.0, 2.0] {
        series = S::fma(series, rest, S::splat_float(term));
    }
    S::mul(series, S::float_bits(S::shl(S::add_int(S::to_bits(shifted), S::splat(126)), 23)))
}
