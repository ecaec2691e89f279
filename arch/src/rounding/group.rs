//! Rounds one group of weights: tries many scales side by side, and keeps the one with the least error.

use half::f16;
use hipc_ir::format::{Code, NON_LINEAR, Quantized, Scale};

use crate::blocks::BlockType;

/// The most columns that share a scale in a type that hipc writes.
pub(super) const WIDEST: usize = 32;

/// What a group's error costs, with its columns in the order in which they are rounded.
#[derive(Clone, Copy)]
pub(super) struct Cost<'a> {
    /// For each column, the price of its squared error once later columns have made up for it.
    pub prices: &'a [f32],
    /// For each column, how much of its error each later one takes over, and zeros for the others. Empty if none takes any.
    pub takeovers: &'a [[f32; WIDEST]],
}

impl Cost<'static> {
    /// Every column's error counts the same, and stays its own.
    pub const PLAIN: Self = Self { prices: &[1.0; WIDEST], takeovers: &[] };
}

/// A weight is `scale * level + bias`.
#[derive(Clone, Copy, Default)]
pub(super) struct Affine {
    pub scale: f32,
    pub bias: f32,
}

/// The levels of a block type, and the scales that it can store.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub format: Quantized,
    lowest: f32,
    highest: f32,
    /// Between the outermost two levels.
    step: f32,
    least_multiple: f32,
    most_multiple: f32,
}

/// The nearest whole number, ties to even, for magnitudes below 2^22. Unlike `round`, it is two vector instructions anywhere.
#[inline(always)]
fn whole(value: f32) -> f32 {
    const SHIFT: f32 = 12_582_912.0;
    (value + SHIFT) - SHIFT
}

/// What an f16 keeps of a value. A finite one stays finite.
#[inline(always)]
pub(super) fn as_f16(value: f32) -> f32 {
    const LARGEST: f32 = f16::MAX.to_f32_const();
    const SMALLEST: f32 = f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();
    const LEAST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();
    let value = value.clamp(-LARGEST, LARGEST);
    let normal = f32::from_bits(value.to_bits().wrapping_add(0x1000) & !0x1fff);
    if value.abs() >= LEAST_NORMAL { normal } else { whole(value / SMALLEST) * SMALLEST }
}

#[inline(always)]
pub(super) fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// The `nth` of `count` evenly spaced values, from `first` to `last`.
#[inline(always)]
fn spaced(first: f32, last: f32, nth: usize, count: usize) -> f32 {
    first + (last - first) * nth as f32 / (count - 1) as f32
}

/// A group's least and greatest value. Both are NaN if any value is, so that a NaN reaches the scale.
#[inline(always)]
fn extremes(values: &[f32]) -> (f32, f32) {
    let mut least = values[0];
    let mut greatest = values[0];
    for &value in values {
        least = if value < least || value.is_nan() { value } else { least };
        greatest = if value > greatest || value.is_nan() { value } else { greatest };
    }
    (least, greatest)
}

impl Grid {
    pub fn new(blocks: &BlockType) -> Self {
        let code = blocks.format.code;
        let multiples = &blocks.writable().expect("only writable types are rounded to").multiples;
        Self {
            format: blocks.format,
            lowest: code.value(0),
            highest: code.value(((1u32 << code.bits()) - 1) as u8),
            step: code.value(1) - code.value(0),
            least_multiple: f32::from(*multiples.start()),
            most_multiple: f32::from(*multiples.end()),
        }
    }

    pub fn is_nested(self) -> bool {
        self.format.scale == Scale::Nested
    }

    /// The f16 factors of a nested block, whose multiples then reach the scale and the bias of each of its groups.
    pub fn outer_factors(self, block: &[f32]) -> Affine {
        let mut scale = 0f32;
        let mut bias = 0f32;
        for group in block.chunks(self.format.group) {
            let (least, greatest) = extremes(group);
            let least = least.min(0.0);
            let own =
                if self.format.bias { (greatest - least) / self.highest } else { greatest.max(-least) / -self.lowest };
            scale = scale.max(own);
            bias = bias.max(-least);
        }
        Affine { scale: as_f16(scale / self.most_multiple), bias: as_f16(bias / self.most_multiple) }
    }

    /// The nearest factors that the type can store.
    #[inline(always)]
    fn stored(self, wanted: Affine, outer: Affine) -> Affine {
        if !self.is_nested() {
            return Affine { scale: as_f16(wanted.scale), bias: as_f16(wanted.bias) };
        }
        let scale = whole((wanted.scale * inverse(outer.scale)).max(self.least_multiple).min(self.most_multiple));
        let bias = whole((wanted.bias * inverse(outer.bias)).max(-self.most_multiple).min(0.0));
        Affine { scale: scale * outer.scale, bias: bias * outer.bias }
    }

    /// The `nth` of `count` factors to try. Each puts the group's extremes a little inside or outside the outermost levels.
    #[inline(always)]
    fn candidate(self, (least, greatest): (f32, f32), nth: usize, count: usize) -> Affine {
        if self.format.bias {
            const ACROSS: usize = 4;
            let least = if self.is_nested() && least > 0.0 { 0.0 } else { least };
            let below = spaced(-0.3, 0.6, nth % ACROSS, ACROSS);
            let above = spaced(-0.5, 0.8, nth / ACROSS, count / ACROSS);
            let scale = (greatest - least) / (self.highest + below + above);
            return Affine { scale, bias: least + below * scale };
        }
        // There is one more level below zero than above it, so most tries give the peak that one, whatever its sign.
        let peak = if greatest > -least { greatest } else { least };
        let at_lowest = count * 3 / 4;
        let level = if nth < at_lowest {
            let slack = 0.5 - self.lowest / self.step / 12.0;
            self.lowest - self.step * spaced(-slack, 1.2, nth, at_lowest)
        } else {
            self.highest + self.step * spaced(-0.4, 0.8, nth - at_lowest, count - at_lowest)
        };
        Affine { scale: peak / level, bias: 0.0 }
    }

    #[inline(always)]
    fn nearest_levels<const TRIES: usize>(self, wanted: [f32; TRIES]) -> [f32; TRIES] {
        let mut levels = [self.lowest; TRIES];
        if self.format.code != Code::NonLinear {
            for nth in 0..TRIES {
                let raised = if wanted[nth] > self.lowest { wanted[nth] } else { self.lowest };
                levels[nth] = whole(if raised < self.highest { raised } else { self.highest });
            }
            return levels;
        }
        for pair in NON_LINEAR.windows(2) {
            let rise = f32::from(pair[1]) - f32::from(pair[0]);
            let middle = f32::from(pair[0]) + rise / 2.0;
            for nth in 0..TRIES {
                levels[nth] += if wanted[nth] > middle { rise } else { 0.0 };
            }
        }
        levels
    }

    pub fn code_of(self, level: f32) -> u8 {
        match self.format.code {
            Code::NonLinear => NON_LINEAR.partition_point(|&other| f32::from(other) < level) as u8,
            _ => (level - self.lowest) as u8,
        }
    }

    /// Gives the best of `TRIES` factors, and fills `levels` with each value's level under them.
    pub fn round<const TRIES: usize>(self, values: &[f32], cost: Cost, outer: Affine, levels: &mut [f32]) -> Affine {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has just said that it has AVX2.
            return unsafe { self.round_with_avx2::<TRIES>(values, cost, outer, levels) };
        }
        self.search::<TRIES>(values, cost, outer, levels)
    }

    /// The same operations in wider vectors, and so the same result.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn round_with_avx2<const TRIES: usize>(
        self,
        values: &[f32],
        cost: Cost,
        outer: Affine,
        levels: &mut [f32],
    ) -> Affine {
        self.search::<TRIES>(values, cost, outer, levels)
    }

    /// Each loop over the tries is written out, so that it is compiled to vectors in its caller.
    #[inline(always)]
    fn search<const TRIES: usize>(self, values: &[f32], cost: Cost, outer: Affine, levels: &mut [f32]) -> Affine {
        let extremes = extremes(values);
        let mut scales = [0f32; TRIES];
        let mut biases = [0f32; TRIES];
        let mut inverses = [0f32; TRIES];
        for nth in 0..TRIES {
            let Affine { scale, bias } = self.stored(self.candidate(extremes, nth, TRIES), outer);
            scales[nth] = scale;
            biases[nth] = bias;
            inverses[nth] = inverse(scale);
        }

        let mut totals = [0f32; TRIES];
        let mut errors = [[0f32; TRIES]; WIDEST];
        let mut chosen = [[0f32; TRIES]; WIDEST];
        for (column, &value) in values.iter().enumerate() {
            let mut wanted = [value; TRIES];
            for (earlier, takeovers) in errors[..column].iter().zip(cost.takeovers) {
                let share = takeovers[column];
                for nth in 0..TRIES {
                    wanted[nth] += share * earlier[nth];
                }
            }
            let mut unscaled = [0f32; TRIES];
            for nth in 0..TRIES {
                unscaled[nth] = (wanted[nth] - biases[nth]) * inverses[nth];
            }
            let own = self.nearest_levels(unscaled);
            let price = cost.prices[column];
            for nth in 0..TRIES {
                let rounded = own[nth] * scales[nth] + biases[nth];
                let miss = wanted[nth] - rounded;
                totals[nth] += price * miss * miss;
                errors[column][nth] = value - rounded;
            }
            chosen[column] = own;
        }

        let best = (1..TRIES).fold(0, |best, nth| if totals[nth] < totals[best] { nth } else { best });
        for (level, tried) in levels.iter_mut().zip(&chosen) {
            *level = tried[best];
        }
        Affine { scale: scales[best], bias: biases[best] }
    }
}
