//! The innermost products: a few input vectors against one or two tiles, accumulated in registers.
//!
//! Each output is one chain of sums along the columns, whatever the number of vectors, so a row has the same bits in any
//! batch. Decode and GEMM are the same code at different `R`.
//!
//! # Safety
//! Throughout, `S` is present, weights point to whole tiles in their layout, and inputs to vectors padded to a step.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use hipc_ir::format::{Float, Quantized, Scale};
use hipc_ir::tape::{INT8_BLOCK_BYTES, STEP};

use super::simd::Simd;
use crate::layout::{Layout, Levels, TILE, VECTOR, byte_mask, planes};

/// How far ahead of its reads a kernel asks for weights, in bytes.
const AHEAD: usize = 1536;

/// Adds to `sums` the products of bf16 vectors with `T` tiles of floats, over `pairs` pairs of columns.
#[inline(always)]
pub unsafe fn floats<S: Simd, const T: usize, const R: usize>(
    float: Float,
    (weights, tile_bytes): (*const u8, usize),
    pairs: usize,
    x: &[*const u8; R],
    sums: &mut [[S::F; T]; R],
) {
    let mut acc = *sums;
    if float == Float::Bf16 {
        for pair in 0..pairs {
            let mut w = [S::splat(0); T];
            for t in 0..T {
                let at = weights.add(t * tile_bytes + pair * VECTOR);
                S::prefetch(at.wrapping_add(AHEAD));
                w[t] = S::load(at);
            }
            for r in 0..R {
                let x = S::broadcast(x[r].add(4 * pair));
                for t in 0..T {
                    acc[r][t] = S::dot_pairs(acc[r][t], w[t], x);
                }
            }
        }
    } else {
        for column in 0..2 * pairs {
            let mut w = [S::splat_float(0.0); T];
            for t in 0..T {
                let at = weights.add(t * tile_bytes + column * TILE * float.bytes());
                S::prefetch(at.wrapping_add(AHEAD));
                w[t] = load_float::<S>(float, at);
            }
            for r in 0..R {
                let x = bf16_at::<S>(x[r], column);
                for t in 0..T {
                    acc[r][t] = S::fma(w[t], x, acc[r][t]);
                }
            }
        }
    }
    *sums = acc;
}

#[inline(always)]
unsafe fn bf16_at<S: Simd>(vector: *const u8, column: usize) -> S::F {
    S::float_bits(S::splat(u32::from(vector.cast::<u16>().add(column).read_unaligned()) << 16))
}

#[inline(always)]
unsafe fn load_float<S: Simd>(float: Float, from: *const u8) -> S::F {
    match float {
        Float::F32 => S::float_bits(S::load(from)),
        Float::F16 => S::load_f16(from),
        Float::Bf16 => S::low_half(S::load_u16(from)),
    }
}

/// The E4M3 value of each lane's low byte.
#[inline(always)]
unsafe fn e4m3<S: Simd>(bytes: S::I) -> S::F {
    let magnitude = S::and(bytes, S::splat(127));
    // Code 127 alone carries into bit 7, and from there sets the whole exponent: NaN.
    let invalid = S::shl(S::and(S::add_int(magnitude, S::splat(1)), S::splat(128)), 23);
    let exponent = S::or(S::or(invalid, S::shr(invalid, 1)), S::or(S::shr(invalid, 2), S::shr(invalid, 3)));
    let normal = S::float_bits(S::or(
        S::add_int(S::shl(magnitude, 20), S::splat(120 << 23)),
        S::or(exponent, S::shr(exponent, 4)),
    ));
    // A subnormal code, read as a normal one, is v = (1 + m/8) / 128. Its value 2v - 1/64 is less than v for those alone.
    let value = S::min(S::fma(normal, S::splat_float(2.0), S::splat_float(-1.0 / 64.0)), normal);
    S::mul(value, S::float_bits(S::or(S::shl(S::and(bytes, S::splat(128)), 24), S::splat(1f32.to_bits()))))
}

/// One group's scales or biases. `outer` is where their f16 factors are, if they are nested.
#[inline(always)]
unsafe fn factors<S: Simd>(scale: Scale, all: *const u8, group: usize, outer: *const u8) -> S::F {
    match scale {
        Scale::Float(float) => load_float::<S>(float, all.add(group * TILE * float.bytes())),
        Scale::Nested => S::mul(S::load_f16(outer), S::to_float(S::load_i8(all.add(group * TILE)))),
        Scale::E4M3 => e4m3::<S>(S::load_i8(all.add(group * TILE))),
        // Code 0 gives 0 in place of 2^-127, which no product with an activation could tell apart.
        Scale::E8M0 => S::float_bits(S::shl(S::and(S::load_i8(all.add(group * TILE)), S::splat(255)), 23)),
    }
}

/// A step's codes as bytes: entry `j` has columns `4j..4j + 4`.
#[inline(always)]
unsafe fn unpack<S: Simd, const BITS: usize>(step: *const u8) -> [S::I; 8] {
    let ((low, high), mut codes) = (planes(BITS), [S::splat(0); 8]);
    for line in 0..BITS {
        S::prefetch(step.wrapping_add(AHEAD + line * VECTOR));
    }
    for j in 0..8 {
        codes[j] = S::and(S::shr(S::load(step.add(j % low * VECTOR)), j / low * low), S::splat(byte_mask(low)));
        if let Some(plane) = j.checked_div(high) {
            let top =
                S::and(S::shr(S::load(step.add((low + j % high) * VECTOR)), plane * high), S::splat(byte_mask(high)));
            codes[j] = S::or(codes[j], S::shl(top, low));
        }
    }
    codes
}

/// The products of int8 vectors with one tile of integer codes. A group's integer sum is exact.
#[inline(always)]
pub unsafe fn integers<S: Simd, const R: usize>(
    layout: &Layout,
    format: Quantized,
    levels: &Levels,
    tile: *const u8,
    x: &[*const u8; R],
) -> [S::F; R] {
    let (mut acc, bits) = ([S::splat_float(0.0); R], format.code.bits());
    let (steps, block_steps, group_shift) =
        (layout.matrix.columns.div_ceil(STEP), layout.block_columns / STEP, format.group.ilog2());
    let (mut block, mut within) = (tile.add(layout.blocks_at), 0);
    for step in 0..steps {
        let at = block.add(layout.codes_at + within * bits * VECTOR);
        S::prefetch(at.wrapping_add(AHEAD + bits * VECTOR));
        let mut codes = match bits {
            4 => unpack::<S, 4>(at),
            8 => unpack::<S, 8>(at),
            6 => unpack::<S, 6>(at),
            5 => unpack::<S, 5>(at),
            3 => unpack::<S, 3>(at),
            _ => unpack::<S, 2>(at),
        };
        if let Some(table) = &levels.table {
            for j in 0..8 {
                codes[j] = S::look_up(table, codes[j]);
            }
        }
        let group = Group {
            layout,
            format,
            levels,
            block,
            nth: (within * STEP) >> group_shift,
            input: step * INT8_BLOCK_BYTES,
        };
        if format.group < STEP {
            group.add::<S, R, 0, 4>(&codes, x, &mut acc);
            Group { nth: group.nth + 1, ..group }.add::<S, R, 4, 8>(&codes, x, &mut acc);
        } else {
            group.add::<S, R, 0, 8>(&codes, x, &mut acc);
        }
        within += 1;
        if within == block_steps {
            (block, within) = (block.add(layout.block_bytes), 0);
        }
    }
    acc
}

/// The part of a group that lies in one step.
#[derive(Clone, Copy)]
struct Group<'a> {
    layout: &'a Layout,
    format: Quantized,
    levels: &'a Levels,
    block: *const u8,
    nth: usize,
    /// Where the step starts in an input vector.
    input: usize,
}

impl Group<'_> {
    /// With bytes `b`, a weight is `scale * b + bias`, so the group adds `scale * (b . x) + bias * sum(x)`.
    #[inline(always)]
    unsafe fn add<S: Simd, const R: usize, const FROM: usize, const TO: usize>(
        &self,
        codes: &[S::I; 8],
        x: &[*const u8; R],
        acc: &mut [S::F; R],
    ) {
        let stored = factors::<S>(self.format.scale, self.block.add(self.layout.scales_at), self.nth, self.block);
        let (scale, mut bias) = (S::mul(stored, S::splat_float(self.levels.factor)), S::splat_float(0.0));
        if self.format.bias {
            bias = factors::<S>(
                self.format.scale,
                self.block.add(self.layout.biases_at),
                self.nth,
                self.block.add(2 * TILE),
            );
        }
        bias = S::fma(scale, S::splat_float(-f32::from(self.levels.zero)), bias);
        let sum_at = STEP + if TO - FROM == 8 { 12 } else { 4 + FROM };
        let mut dots = [S::splat(0); R];
        for j in FROM..TO {
            for r in 0..R {
                dots[r] = S::dot_bytes(dots[r], codes[j], S::broadcast(x[r].add(self.input + 4 * j)), self.levels.wide);
            }
        }
        for r in 0..R {
            let (unit, sum) = (S::broadcast(x[r].add(self.input + STEP)), S::broadcast(x[r].add(self.input + sum_at)));
            acc[r] = S::fma(
                S::to_float(dots[r]),
                S::mul(scale, S::float_bits(unit)),
                S::fma(bias, S::float_bits(sum), acc[r]),
            );
        }
    }
}

/// The products of bf16 vectors with one tile of E4M3 codes, whose groups are whole steps.
#[inline(always)]
pub unsafe fn small_floats<S: Simd, const R: usize>(
    layout: &Layout,
    format: Quantized,
    tile: *const u8,
    x: &[*const u8; R],
) -> [S::F; R] {
    let (mut acc, quads) = ([S::splat_float(0.0); R], layout.matrix.columns.div_ceil(4));
    for nth in 0..layout.blocks {
        let (block, first) = (tile.add(layout.blocks_at + nth * layout.block_bytes), nth * layout.block_columns / 4);
        let mut sums = [S::splat_float(0.0); R];
        for quad in first..quads.min(first + layout.block_columns / 4) {
            let at = block.add(layout.codes_at + (quad - first) * VECTOR);
            S::prefetch(at.wrapping_add(AHEAD));
            for byte in 0..4 {
                let w = e4m3::<S>(S::shr(S::load(at), 8 * byte));
                for r in 0..R {
                    sums[r] = S::fma(w, bf16_at::<S>(x[r], 4 * quad + byte), sums[r]);
                }
            }
        }
        let scale = factors::<S>(format.scale, block.add(layout.scales_at), 0, block);
        for r in 0..R {
            acc[r] = S::fma(scale, sums[r], acc[r]);
        }
    }
    acc
}
