//! One query's running softmax, a page of scores at a time.
//!
//! A score becomes a *cost*, the number of times that its weight is halved. A key that is not seen costs infinitely much,
//! and adds an exact zero.
//!
//! # Safety
//! Throughout, `S` is present.

#![allow(unsafe_op_in_unsafe_fn)]

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use crate::cpu::aligned::Lanes;
use crate::cpu::math::ROUNDER;
use crate::cpu::simd::Simd;

/// What one query's softmax keeps from the pages that it has seen, in lanes, just ahead of its weighted sums of values.
///
/// Every lane of the first has the *base*: the cost of a key whose weight is 1. The second has the weights so far.
pub(super) struct Softmax<'a>(pub &'a mut [Lanes]);

/// How far a cost may fall below the base before it becomes the base. Each change rescales the sums, so it should be rare.
const LEEWAY: f32 = 8.0;

/// How the values' product takes its weights.
#[derive(Clone, Copy)]
pub(super) enum Weights {
    /// As f32, in place of the scores.
    Exact,
    /// The same, rounded to bf16.
    Rounded,
    /// As bf16, here.
    Pairs(*mut u16),
}

impl Softmax<'_> {
    /// Where the sums start.
    pub const SUMS_AT: usize = 2;

    /// Makes it one that has seen no key.
    #[inline(always)]
    pub unsafe fn clear<S: Simd>(&mut self) {
        self.0[0].set::<S>(S::splat_float(f32::MAX));
        for lanes in &mut self.0[1..] {
            lanes.set::<S>(S::splat_float(0.0));
        }
    }

    /// Turns a page's scores into weights, and rescales the sums if the base must fall. The query sees the keys in
    /// `seen`.
    ///
    /// # Safety
    /// `S` is present, and the weights have room for as many as the scores.
    #[inline(always)]
    pub unsafe fn absorb<S: Simd>(&mut self, scores: &mut [Lanes], scale: f32, seen: Range<usize>, weights: Weights) {
        let factor = S::splat_float(-scale * LOG2_E);
        let mut base = self.0[0].get::<S>();
        // A NaN is skipped here, and comes back as a weight.
        let mut lanes = base;
        if seen.start == 0 && seen.end >= 16 * scores.len() {
            for scores in scores.iter_mut() {
                let costs = S::mul(scores.get::<S>(), factor);
                scores.set::<S>(costs);
                lanes = S::min(costs, lanes);
            }
        } else {
            for (first, scores) in (0..).step_by(16).zip(scores.iter_mut()) {
                scores.set::<S>(S::mul(scores.get::<S>(), factor));
                for (key, cost) in (first..).zip(&mut scores.0) {
                    *cost = if key >= seen.start as u32 && key < seen.end as u32 { *cost } else { f32::INFINITY };
                }
                lanes = S::min(scores.get::<S>(), lanes);
            }
        }
        if S::any_less(lanes, S::sub(base, S::splat_float(LEEWAY))) {
            base = S::splat_float(S::least(lanes));
            self.lower_base::<S>(base);
        }

        let mut totals = self.0[1].get::<S>();
        for (nth, costs) in scores.iter_mut().enumerate() {
            let times = S::sub(costs.get::<S>(), base);
            let weight = match weights {
                Weights::Exact => halved::<S>(times, &CLOSE),
                // A NaN has no low bits to carry: it is from bf16, or the processor's own.
                _ => S::high_half(S::add_int(S::to_bits(halved::<S>(times, &ROUGH)), S::splat(0x8000))),
            };
            match weights {
                Weights::Pairs(first) => S::store_u16(first.add(16 * nth), S::shr(S::to_bits(weight), 16)),
                _ => costs.set::<S>(weight),
            }
            totals = S::add(weight, totals);
        }
        self.0[1].set::<S>(totals);
    }

    /// Takes in the softmax of later keys.
    #[inline(always)]
    pub unsafe fn merge<S: Simd>(&mut self, later: &[Lanes]) {
        let later_base = later[0].get::<S>();
        if S::any_less(later_base, self.0[0].get::<S>()) {
            self.lower_base::<S>(later_base);
        }
        let shrink = halved::<S>(S::sub(later_base, self.0[0].get::<S>()), &CLOSE);
        for (own, later) in self.0[1..].iter_mut().zip(&later[1..]) {
            own.set::<S>(S::fma(later.get::<S>(), shrink, own.get::<S>()));
        }
    }

    #[inline(always)]
    unsafe fn lower_base<S: Simd>(&mut self, base: S::F) {
        let shrink = halved::<S>(S::sub(self.0[0].get::<S>(), base), &CLOSE);
        self.0[0].set::<S>(base);
        for lanes in &mut self.0[1..] {
            lanes.set::<S>(S::mul(lanes.get::<S>(), shrink));
        }
    }

    /// The sum of the weights.
    #[inline(always)]
    pub unsafe fn total<S: Simd>(&self) -> f32 {
        S::sum(self.0[1].get::<S>())
    }

    /// The logarithm of the sum of the exponentials of the scores so far.
    #[inline(always)]
    pub unsafe fn log_sum_exp<S: Simd>(&self) -> f32 {
        libm::logf(self.total::<S>()) - self.0[0].0[0] * LN_2
    }
}

/// Polynomials for twice 2 to the power of `-x`, for `x` within a half of 0, from the highest term down. Each is exact at 0,
/// and has the least worst error that it then can: `ROUGH` 1 part in 10,000, and `CLOSE` 1 in 10 million.
const ROUGH: [f32; 4] = [-0.110_017_9, 0.484_422_03, -1.386_565_8, 2.0];
const CLOSE: [f32; 6] = [-0.002_652_945_7, 0.019_343_026, -0.111_014_67, 0.480_444_85, -1.386_294, 2.0];

/// 2 to the power of `-times`. `times` is at least `-LEEWAY`, and above 125.5 it gives 0.
#[inline(always)]
unsafe fn halved<S: Simd>(times: S::F, terms: &[f32]) -> S::F {
    // The sum's low bits are the exponent of half the power, so that no result is subnormal.
    let rounder = S::splat_float(ROUNDER + 126.0);
    let times = S::min(S::splat_float(126.0), times);
    let shifted = S::sub(rounder, times);
    let rest = S::sub(times, S::sub(rounder, shifted));
    let mut series = S::splat_float(terms[0]);
    for &term in &terms[1..] {
        series = S::fma(series, rest, S::splat_float(term));
    }
    S::mul(series, S::float_bits(S::shl(S::to_bits(shifted), 23)))
}
