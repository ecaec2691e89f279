//! Products of int8 vectors with tiles of integer codes.
//!
//! A strip of weights is unpacked into registers once, and serves many vectors, each with its sums in the first-level
//! cache. Decode and GEMM are the same loop, so a row has the same bits in any batch.
//!
//! Every code is taken as the top bits of a byte `b` whose zero is 128, and a group adds `scale * unit * (b - 128) . x`.
//! The dot product is exact. So is the vector's *offset*, `-128 * unit * sum(x)`, since a unit has only 12 bits. One
//! fused multiply-add therefore gives an unsigned instruction the bits that a signed one gets by a multiplication.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::mem::MaybeUninit;

use hipc_ir::format::{Book, Code, E2M1_DOUBLED, NON_LINEAR, Quantized};
use hipc_ir::tape::{INT8_BLOCK_BYTES, STRIP};

use super::codes::{Direct, FromBook, Prepared, QUADS, Source, Tabled, UNPREPARED, field};
use super::panel::{AHEAD, Panel};
use super::simd::{Dot, Isa, Simd, Uses, Vectorized};
use super::widen::factors;
use crate::layout::{Layout, TILE, VECTOR_BYTES};

/// The most vectors in one sweep, which share its unpacking. With more, their blocks would push each other out of the
/// first-level cache.
const SWEEP_VECTORS: usize = 32;

/// Fills the panel's outputs, with the code that is compiled for this format.
///
/// # Safety
/// As for [`Panel`], with weights in this layout and int8 inputs. The panel does not accumulate.
pub(super) unsafe fn multiply(isa: Isa, layout: &Layout, format: Quantized, panel: &Panel) {
    macro_rules! run {
        ($bits:literal, $groups:literal, zero: $zero:expr) => {
            run!($bits, $groups, Direct, Levels::new($bits, $zero, [0; 16], 1.0))
        };
        ($bits:literal, $groups:literal, $source:expr, $values:expr, $unit:expr) => {
            run!($bits, $groups, $source, Levels::new($bits, 1 << ($bits - 1), $values, $unit))
        };
        ($bits:literal, $groups:literal, $source:expr, $levels:expr) => {
            isa.run(Integers::<_, $bits, $groups> { source: $source, layout, format, panel, levels: $levels })
        };
    }
    macro_rules! run_book {
        ($bits:literal, $groups:literal, $book:ident, width: $width:literal) => {
            run!($bits, $groups, FromBook::<$width>::new($book), $book.values(), $book.unit())
        };
    }
    // Each case is compiled for every instruction set, so there are only those that some format has.
    // `Quantized::fault` refuses the others.
    match (format.code, STRIP.div_ceil(format.group)) {
        (Code::Int { bits: 1, zero }, 1) => run!(1, 1, zero: zero),
        (Code::Int { bits: 2, zero }, 1) => run!(2, 1, zero: zero),
        (Code::Int { bits: 2, zero }, 2) => run!(2, 2, zero: zero),
        (Code::Int { bits: 3, zero }, 1) => run!(3, 1, zero: zero),
        (Code::Int { bits: 3, zero }, 2) => run!(3, 2, zero: zero),
        (Code::Int { bits: 4, zero }, 1) => run!(4, 1, zero: zero),
        (Code::Int { bits: 4, zero }, 2) => run!(4, 2, zero: zero),
        (Code::Int { bits: 5, zero }, 1) => run!(5, 1, zero: zero),
        (Code::Int { bits: 6, zero }, 1) => run!(6, 1, zero: zero),
        (Code::Int { bits: 6, zero }, 2) => run!(6, 2, zero: zero),
        (Code::Int { bits: 8, zero }, 1) => run!(8, 1, zero: zero),
        (Code::NonLinear, 1) => run!(8, 1, Tabled, NON_LINEAR, 1.0),
        (Code::E2M1, 1) => run!(5, 1, Tabled, E2M1_DOUBLED, 0.5),
        (Code::E2M1, 2) => run!(5, 2, Tabled, E2M1_DOUBLED, 0.5),
        (Code::Book(book @ Book::Iq1), 1) => run_book!(5, 1, book, width: 8),
        (Code::Book(book @ Book::Iq1), 2) => run_book!(5, 2, book, width: 8),
        (Code::Book(book @ (Book::Iq2Xxs | Book::Iq2Xs | Book::Iq2S)), 1) => run_book!(7, 1, book, width: 8),
        (Code::Book(book @ (Book::Iq2Xxs | Book::Iq2Xs | Book::Iq2S)), 2) => run_book!(7, 2, book, width: 8),
        (Code::Book(book @ Book::Iq3Xxs), 1) => run_book!(7, 1, book, width: 4),
        (Code::Book(book @ Book::Iq3S), 1) => run_book!(5, 1, book, width: 4),
        (code, _) => unreachable!("no container has {code:?} in groups of {}", format.group),
    }
}

/// How a format's values follow from unsigned *levels*, whose zero is taken to be the middle one.
struct Levels {
    table: [u8; 16],
    /// What 1 is worth in the byte that has a level as its top bits.
    factor: f32,
    /// How far the format's own zero is below the middle. It joins the bias.
    shortfall: f32,
}

impl Levels {
    /// `unit` is the value of one level, and `values` those of a table's codes in such units.
    fn new(bits: u8, zero: u8, values: [i8; 16], unit: f32) -> Self {
        let middle = 1u8 << (bits - 1);
        Self {
            table: values.map(|value| (value as u8).wrapping_add(middle)),
            factor: unit / f32::from(128 / middle),
            shortfall: f32::from(middle) - f32::from(zero),
        }
    }
}

/// The product of a panel with one integer format. Its levels have `BITS`, and follow from the codes that `C` reads.
/// Each strip has `GROUPS` scales.
struct Integers<'a, C, const BITS: usize, const GROUPS: usize> {
    source: C,
    layout: &'a Layout,
    format: Quantized,
    levels: Levels,
    panel: &'a Panel<'a>,
}

/// One strip of `T` tiles, ready for vectors.
struct Strip<S: Simd, const T: usize, const GROUPS: usize> {
    /// The operands of each quad. The second is the high nibbles, where 16-bit sums cannot take whole bytes.
    operands: [[[S::I; T]; QUADS]; 2],
    scales: [[S::F; T]; GROUPS],
    /// What multiplies a vector's offset.
    biases: [[S::F; T]; GROUPS],
}

/// Runs a block for each quad of a strip, written out so that it is certain to be unrolled. Conditions on the quad are
/// `const`, so that what they rule out is never compiled.
macro_rules! each_quad {
    ($j:ident => $body:block) => { each_quad!($j => $body 0 1 2 3 4 5 6 7) };
    ($j:ident => $body:block $($value:literal)*) => {$({
        const $j: usize = $value;
        $body
    })*};
}

impl<C: Source, const BITS: usize, const GROUPS: usize> Vectorized for Integers<'_, C, BITS, GROUPS> {
    const USES: Uses = Uses::Bytes;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        if S::ROOMY { self.tiles::<S, 2>() } else { self.tiles::<S, 1>() }
    }
}

impl<C: Source, const BITS: usize, const GROUPS: usize> Integers<'_, C, BITS, GROUPS> {
    const CODE_BITS: usize = if C::TABLE { 4 } else { BITS };
    /// Quads whose products with bytes up to 127 fit in one 16-bit sum.
    const CHAIN: usize = match BITS {
        5 => 4,
        6 => 2,
        7 => 1,
        _ => QUADS / GROUPS,
    };

    /// Multiplies all the panel's tiles, `T` at a time, in as many sweeps as its vectors need.
    #[inline(always)]
    unsafe fn tiles<S: Simd, const T: usize>(&self) {
        let Self { layout, panel, .. } = *self;
        // One tile comes from each part of the run, so that memory sees `T` unbroken streams.
        let run = panel.tiles.len() / T;
        let each = panel.inputs.len().div_ceil(panel.inputs.len().div_ceil(SWEEP_VECTORS)).next_multiple_of(2);
        let mut room = [MaybeUninit::<[S::F; T]>::uninit(); SWEEP_VECTORS];
        for tile in panel.tiles.start..panel.tiles.start + run {
            let first = panel.weights.add(tile * layout.tile_bytes);
            let apart = run * layout.tile_bytes;
            for (inputs, outputs) in panel.inputs.chunks(each).zip(panel.outputs.chunks(each)) {
                for (sums, output) in room.iter_mut().zip(outputs) {
                    sums.write([S::splat_float(0.0); T]);
                    for t in 0..T {
                        S::prefetch_far(output.wrapping_add((tile + t * run) * TILE).cast());
                    }
                }
                let sums = std::slice::from_raw_parts_mut(room.as_mut_ptr().cast::<[S::F; T]>(), inputs.len());
                self.sweep::<S, T>(first, apart, inputs, sums);
                for t in 0..T {
                    let factor = if self.format.row_scale {
                        S::load_floats(first.add(t * apart).cast())
                    } else {
                        S::splat_float(1.0)
                    };
                    for (sums, &output) in sums.iter().zip(outputs) {
                        panel.store::<S>(output, tile + t * run, S::mul(sums[t], factor));
                    }
                }
            }
        }
    }

    /// Reads `T` tiles once, a strip at a time, and adds their products with each of `inputs` to its sums.
    #[inline(always)]
    unsafe fn sweep<S: Simd, const T: usize>(
        &self,
        first: *const u8,
        apart: usize,
        inputs: &[*const u8],
        sums: &mut [[S::F; T]],
    ) {
        let layout = self.layout;
        let block_strips = layout.block_columns / STRIP;
        let biased = C::ONLY_SCALE.is_none() && (self.format.bias || self.levels.shortfall != 0.0);
        let mut ahead = first.wrapping_add(AHEAD);
        let stride = layout.block_bytes.div_ceil(block_strips);
        let mut block = first.add(layout.blocks_at);
        let mut within = 0;
        let mut prepared = [UNPREPARED; T];
        for nth in 0..layout.matrix.columns.div_ceil(STRIP) {
            for line in 0..=Self::CODE_BITS {
                for t in 0..T {
                    S::prefetch(ahead.wrapping_add(t * apart + line * VECTOR_BYTES));
                }
            }
            ahead = ahead.wrapping_add(stride);
            if within == 0 {
                for t in 0..T {
                    self.source.prepare::<S>(block.add(t * apart + layout.codes_at), &mut prepared[t]);
                }
            }
            let strip = self.unpack::<S, T>(block, apart, within, biased, &prepared);
            let at = nth * INT8_BLOCK_BYTES;
            let (twos, last) = inputs.as_chunks::<2>();
            let (two_sums, last_sums) = sums.as_chunks_mut::<2>();
            for (x, sums) in twos.iter().zip(two_sums) {
                S::prefetch(x[0].wrapping_add(at + 2 * INT8_BLOCK_BYTES - 1));
                S::prefetch(x[1].wrapping_add(at + 2 * INT8_BLOCK_BYTES - 1));
                Self::add(&strip, [x[0].add(at), x[1].add(at)], biased, sums);
            }
            if let ([x], [sums]) = (last, last_sums) {
                Self::add(&strip, [x.add(at)], biased, std::array::from_mut(sums));
            }
            within += 1;
            if within == block_strips {
                block = block.add(layout.block_bytes);
                within = 0;
            }
        }
    }

    /// Unpacks the strip whose place in `block` is `within`.
    #[inline(always)]
    unsafe fn unpack<S: Simd, const T: usize>(
        &self,
        block: *const u8,
        apart: usize,
        within: usize,
        biased: bool,
        prepared: &[Prepared; T],
    ) -> Strip<S, T, GROUPS> {
        let Self { layout, format, ref levels, .. } = *self;
        let zeros = [S::splat_float(0.0); T];
        let mut scales = [zeros; GROUPS];
        let mut biases = [zeros; GROUPS];
        let scale = C::ONLY_SCALE.unwrap_or(format.scale);
        let nth = if GROUPS == 2 { 2 * within } else { (within * STRIP) >> format.group.trailing_zeros() };
        macro_rules! group {
            ($group:expr) => {{
                let stored = factors::<S, T>(scale, block.add(layout.scales_at), nth + $group, block, apart);
                for t in 0..T {
                    scales[$group][t] = S::mul(stored[t], S::splat_float(levels.factor));
                }
                if biased {
                    let own = if format.bias {
                        factors::<S, T>(
                            format.scale,
                            block.add(layout.biases_at),
                            nth + $group,
                            block.add(2 * TILE),
                            apart,
                        )
                    } else {
                        zeros
                    };
                    for t in 0..T {
                        let whole = S::fma(stored[t], S::splat_float(levels.shortfall), own[t]);
                        biases[$group][t] = S::mul(whole, S::splat_float(-1.0 / 128.0));
                    }
                }
            }};
        }
        group!(0);
        if const { GROUPS == 2 } {
            group!(GROUPS - 1);
        }
        let codes = block.add(layout.codes_at + within * layout.strip_bytes);
        let mut words = [[S::splat(0); QUADS]; T];
        for t in 0..T {
            words[t] = self.source.words::<S, BITS>(codes.add(t * apart), prepared[t].get_unchecked(within));
        }
        let mut operands = [[[S::splat(0); T]; QUADS]; 2];
        each_quad!(J => {
            for t in 0..T {
                [operands[0][J][t], operands[1][J][t]] = self.operands::<S, J>(&words[t]);
            }
        });
        Strip { operands, scales, biases }
    }

    /// Columns `4J..4J + 4` of a strip, as the instruction set's product takes them.
    #[inline(always)]
    unsafe fn operands<S: Simd, const J: usize>(&self, words: &[S::I; QUADS]) -> [S::I; 2] {
        // 16-bit sums need small operands, and are multiplied up when they are widened.
        let lift = const { if matches!(S::DOT, Dot::Short) { 0 } else { 8 - BITS } };
        let bytes = if C::TABLE {
            S::shl(S::look_up(&self.levels.table, C::quad::<S, BITS, J>(words, 0)), lift)
        } else {
            C::quad::<S, BITS, J>(words, lift)
        };
        if const { matches!(S::DOT, Dot::Short) && BITS == 8 } {
            [field::<S>(bytes, 4, 0, 0), field::<S>(bytes, 4, 4, 0)]
        } else if const { matches!(S::DOT, Dot::Signed) } {
            [S::xor(bytes, S::splat(0x8080_8080)); 2]
        } else {
            [bytes; 2]
        }
    }

    /// Adds a strip's products with one block of each of `R` vectors.
    #[inline(always)]
    unsafe fn add<S: Simd, const T: usize, const R: usize>(
        strip: &Strip<S, T, GROUPS>,
        x: [*const u8; R],
        biased: bool,
        sums: &mut [[S::F; T]; R],
    ) {
        let zeros = [[S::splat(0); T]; R];
        let mut totals = *sums;
        let mut dots = zeros;
        let mut lows = zeros;
        let mut highs = zeros;
        each_quad!(J => {
            let short = const { matches!(S::DOT, Dot::Short) };
            Self::add_quad::<S, T, R>(strip.operands[0][J], x, J, if short { &mut lows } else { &mut dots });
            if const { matches!(S::DOT, Dot::Short) && BITS == 8 } {
                Self::add_quad::<S, T, R>(strip.operands[1][J], x, J, &mut highs);
            }
            if const { matches!(S::DOT, Dot::Short) && (J + 1).is_multiple_of(Self::CHAIN) } {
                Self::widen::<S, T, R>(&mut lows, 1 << (8 - BITS), &mut dots);
                if const { BITS == 8 } {
                    Self::widen::<S, T, R>(&mut highs, 16, &mut dots);
                }
            }
            if const { (J + 1).is_multiple_of(QUADS / GROUPS) } {
                Self::add_group(strip, J * GROUPS / QUADS, x, biased, std::mem::replace(&mut dots, zeros), &mut totals);
            }
        });
        *sums = totals;
    }

    /// Adds the integer products of quad `j` of a strip.
    #[inline(always)]
    unsafe fn add_quad<S: Simd, const T: usize, const R: usize>(
        operands: [S::I; T],
        x: [*const u8; R],
        j: usize,
        sums: &mut [[S::I; T]; R],
    ) {
        for r in 0..R {
            let quad = S::broadcast(x[r].add(4 * j));
            for t in 0..T {
                sums[r][t] = S::dot_bytes(sums[r][t], operands[t], quad);
            }
        }
    }

    /// Moves 16-bit sums into 32-bit ones.
    #[inline(always)]
    unsafe fn widen<S: Simd, const T: usize, const R: usize>(
        shorts: &mut [[S::I; T]; R],
        factor: i16,
        dots: &mut [[S::I; T]; R],
    ) {
        for r in 0..R {
            for t in 0..T {
                dots[r][t] = S::add_int(dots[r][t], S::widen_shorts(shorts[r][t], factor));
                shorts[r][t] = S::splat(0);
            }
        }
    }

    /// Scales one group's integer products, and adds them and its bias to the float sums.
    #[inline(always)]
    unsafe fn add_group<S: Simd, const T: usize, const R: usize>(
        strip: &Strip<S, T, GROUPS>,
        group: usize,
        x: [*const u8; R],
        biased: bool,
        dots: [[S::I; T]; R],
        sums: &mut [[S::F; T]; R],
    ) {
        // The floats that follow a block's bytes: see `INT8_BLOCK_BYTES`.
        const UNIT_AT: usize = STRIP;
        const HALVES_AT: usize = UNIT_AT + 4;
        const WHOLE_AT: usize = HALVES_AT + 8;
        let offset_at = if GROUPS == 1 { WHOLE_AT } else { HALVES_AT + 4 * group };
        let mut offsets = [S::splat_float(0.0); R];
        for r in 0..R {
            let unit = S::float_bits(S::broadcast(x[r].add(UNIT_AT)));
            offsets[r] = S::float_bits(S::broadcast(x[r].add(offset_at)));
            for t in 0..T {
                let dot = S::to_float(dots[r][t]);
                let product = if const { matches!(S::DOT, Dot::Signed) } {
                    S::mul(dot, unit)
                } else {
                    S::fma(dot, unit, offsets[r])
                };
                sums[r][t] = S::fma(product, strip.scales[group][t], sums[r][t]);
            }
        }
        if biased {
            for r in 0..R {
                for t in 0..T {
                    sums[r][t] = S::fma(offsets[r], strip.biases[group][t], sums[r][t]);
                }
            }
        }
    }
}
