//! Elementwise functions without branches, so that loops over them vectorize to the same bits.
//!
//! Their fused multiply-adds are slow calls on x86, outside code that has an instruction set.

/// Adding and subtracting this rounds a small float to the nearest whole number, which is then in the sum's low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// Within two units of the last place. Results below 2^-125 are 0.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let clamped = if x > 89.0 { 89.0 } else { x };
    let shifted = clamped.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let whole = shifted - ROUNDER;
    // ln 2 in two parts, the first with few enough bits for an exact product.
    let r = whole.mul_add(2.121_944_4e-4, whole.mul_add(-0.693_359_4, clamped));
    // Of all polynomials of its degree, this is the closest to twice the exponential, within half of ln 2 from 0.
    let mut series: f32 = 0.002_768_724;
    for term in [0.016_748_37, 0.083_336_01, 0.333_328_6, 0.999_999_9, 2.0, 2.0] {
        series = series.mul_add(r, term);
    }
    let half_power = f32::from_bits(shifted.to_bits().wrapping_add(126) << 23);
    if x < -86.5 { 0.0 } else { series * half_power }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let square = x * x;
    let mut series: f32 = 62.0 / 2835.0;
    for term in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series.mul_add(square, term);
    }
    let near_zero = x * series;
    let beyond = (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x);
    if square < 0.09 { near_zero } else { beyond }
}

/// Each series is the closest of its degree: to `erf(x) / x` in `x * x` below 1, and to `ln(1 - erf(x))` from there to 4.
#[inline(always)]
pub fn erf(x: f32) -> f32 {
    let square = x * x;
    let mut series: f32 = 7.889_123e-5;
    for term in
        [-8.020_842e-4, 5.189_535_7e-3, -0.026_854_444, 0.112_836, -0.376_126_26, std::f32::consts::FRAC_2_SQRT_PI]
    {
        series = series.mul_add(square, term);
    }
    let near_zero = x * series;
    let size = if x.abs() > 4.0 { 4.0 } else { x.abs() };
    let mut exponent: f32 = 1.545_357_7e-4;
    for term in [-2.642_479_5e-3, 0.020_646_358, -0.100_677_59, -0.640_873_55, -1.125_485_9, -7.268_505e-4] {
        exponent = exponent.mul_add(size, term);
    }
    let beyond = (1.0 - exp(exponent)).copysign(x);
    if square < 1.0 { near_zero } else { beyond }
}

/// Rounds to the nearest, ties to even.
#[inline(always)]
pub fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    if x.is_nan() { 0x7fff } else { (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The larger, or NaN if either is.
#[inline(always)]
pub fn max(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

/// Folds in sixteen lanes and then across them: an order that the length alone decides.
#[inline(always)]
pub fn fold(items: &[f32], neutral: f32, map: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [neutral; 16];
    let (whole, rest) = items.as_chunks::<16>();
    for chunk in whole {
        for lane in 0..16 {
            lanes[lane] = join(lanes[lane], map(chunk[lane]));
        }
    }
    // Opaque copies keep what follows from breaking the lanes above into narrower registers.
    let mut total = std::hint::black_box(lanes);
    if !rest.is_empty() {
        let mut ragged = total;
        rest.iter().zip(&mut ragged).for_each(|(&item, lane)| *lane = join(*lane, map(item)));
        total = std::hint::black_box(ragged);
    }
    let mut halve = |half: usize| (0..half).for_each(|lane| total[lane] = join(total[lane], total[lane + half]));
    halve(8);
    halve(4);
    halve(2);
    halve(1);
    total[0]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_close_to_f64_and_saturate() {
        let close = |found: f32, exact: f64| (f64::from(found) - exact).abs() <= 1e-6 * exact.abs() + 1e-37;
        for x in (-100_000..=88_000).map(|thousandths| thousandths as f32 / 1000.0) {
            let wide = f64::from(x);
            assert!(close(exp(x), wide.exp()), "exp({x})");
            assert!(close(tanh(x), wide.tanh()), "tanh({x})");
            assert!(close(erf(x), libm::erf(wide)), "erf({x})");
            assert!(close(sigmoid(x), 1.0 / (1.0 + (-wide).exp())), "sigmoid({x})");
        }
        let ends = [f32::NEG_INFINITY, -1e30, 1e30, f32::INFINITY];
        assert_eq!(ends.map(exp), [0.0, 0.0, f32::INFINITY, f32::INFINITY]);
        assert_eq!(ends.map(tanh), [-1.0, -1.0, 1.0, 1.0]);
        assert_eq!(ends.map(erf), [-1.0, -1.0, 1.0, 1.0]);
        assert!([exp, tanh, sigmoid, erf].iter().all(|function| function(f32::NAN).is_nan()));
    }
}
