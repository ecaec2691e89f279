//! Many vectors against a run of tiles. The multipliers set its pace.
//!
//! A *chunk* of strips is unpacked into the first-level cache once. Each register block of vectors then passes over it,
//! with its sums in registers. Only the unpacking knows the format, so formats share the code of the products.

use std::mem::MaybeUninit;
use std::ops::Range;

use hipc_ir::tape::{INT8_BLOCK_BYTES, STRIP};

use super::codes::Source;
use super::strip::{Coding, Strip, digits};
use super::unpack::{Sink, Tiles, Unpacker};
use crate::cpu::panel::{MOST_VECTORS, Panel};
use crate::cpu::simd::{Dot, Simd, Uses, Vectorized};
use crate::layout::{Layout, TILE, VECTOR_BYTES};

/// The most bytes of a chunk. They leave a quarter of a small first-level cache to the vectors.
const ROOM_BYTES: usize = 24 << 10;

/// Room for a chunk.
#[repr(C, align(64))]
struct Room([MaybeUninit<u8>; ROOM_BYTES]);

/// Some strips of some tiles, and the room that they are unpacked into.
#[derive(Clone)]
pub(super) struct Chunk {
    tiles: Tiles,
    strips: Range<usize>,
    room: *mut Room,
    /// The size of a [`Strip`] as the products will read it.
    strip_bytes: usize,
}

/// The unpacking of a chunk.
pub(super) struct Fill<'a, C, const BITS: usize, const GROUPS: usize> {
    pub unpacker: &'a Unpacker<'a, C, BITS, GROUPS>,
    pub chunk: Chunk,
}

impl<C: Source, const BITS: usize, const GROUPS: usize> Vectorized for Fill<'_, C, BITS, GROUPS> {
    const USES: Uses = Uses::Bytes;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Chunk { tiles, strips, .. } = self.chunk.clone();
        if const { S::ROOMY && digits::<S>(BITS) == 2 } {
            self.unpacker.unpack::<S, 2, 2>(tiles, strips, &mut Place::first(&self.chunk))
        } else if const { S::ROOMY } {
            self.unpacker.unpack::<S, 2, 1>(tiles, strips, &mut Place::first(&self.chunk))
        } else if const { digits::<S>(BITS) == 2 } {
            self.unpacker.unpack::<S, 1, 2>(tiles, strips, &mut Place::first(&self.chunk))
        } else {
            self.unpacker.unpack::<S, 1, 1>(tiles, strips, &mut Place::first(&self.chunk))
        }
    }
}

/// Where a chunk's next strip goes.
struct Place<Strip>(*mut Strip);

impl<Strip> Place<Strip> {
    #[inline(always)]
    fn first(chunk: &Chunk) -> Self {
        assert_eq!(size_of::<Strip>(), chunk.strip_bytes, "the unpacking and the products agree on a strip");
        Self(chunk.room.cast())
    }
}

impl<S: Simd, const T: usize, const GROUPS: usize, const DIGITS: usize> Sink<S, T, GROUPS, DIGITS>
    for Place<Strip<S, T, GROUPS, DIGITS>>
{
    #[inline(always)]
    unsafe fn take(&mut self, mut strip: Strip<S, T, GROUPS, DIGITS>) {
        if const { S::BY_TWOS } {
            strip.interleave();
        }
        self.0.write(strip);
        self.0 = self.0.add(1);
    }
}

/// The product of a panel with any format whose strips have `GROUPS` scales.
pub(super) struct Gemm<'a, const GROUPS: usize> {
    pub layout: &'a Layout,
    pub coding: Coding,
    /// Runs the format's [`Fill`] on the same instruction set.
    pub fill: &'a dyn Fn(Chunk),
    pub panel: &'a Panel<'a>,
}

impl<const GROUPS: usize> Vectorized for Gemm<'_, GROUPS> {
    const USES: Uses = Uses::Bytes;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        if const { S::ROOMY } { self.by_width::<S, 2>() } else { self.by_width::<S, 1>() }
    }
}

/// Multiplies all vectors by one chunk, a register block at a time.
struct Multiplier<'a, S: Simd, const T: usize, const GROUPS: usize, const DIGITS: usize> {
    gemm: &'a Gemm<'a, GROUPS>,
    tiles: Tiles,
    /// The first of the tiles, and the count from each to the next.
    tile: usize,
    run: usize,
    strips: &'a [Strip<S, T, GROUPS, DIGITS>],
    first_strip: usize,
    is_last: bool,
    /// Each vector's sums over the earlier chunks.
    sums: &'a mut [MaybeUninit<[S::F; T]>; MOST_VECTORS],
    /// The next of the weights to prefetch, in the first tile. Each strip of a register block moves it on by `pace` bytes.
    ahead: *const u8,
    pace: usize,
}

impl<const GROUPS: usize> Gemm<'_, GROUPS> {
    #[inline(always)]
    unsafe fn by_width<S: Simd, const T: usize>(&self) {
        // Only 16-bit sums need code for each width of level.
        if const { matches!(S::DOT, Dot::Short) } {
            match self.coding.bits {
                ..=4 => self.tiles::<S, T, 4, 1>(),
                5 => self.tiles::<S, T, 5, 1>(),
                6 => self.tiles::<S, T, 6, 1>(),
                7 => self.tiles::<S, T, 7, 1>(),
                _ => self.tiles::<S, T, 8, 2>(),
            }
        } else {
            self.tiles::<S, T, 8, 1>()
        }
    }

    /// Multiplies all the panel's tiles, `T` at a time. No level has more than `BITS`.
    #[inline(always)]
    unsafe fn tiles<S: Simd, const T: usize, const BITS: usize, const DIGITS: usize>(&self) {
        let Self { layout, panel, .. } = *self;
        let mut room = MaybeUninit::<Room>::uninit();
        let mut sums = [MaybeUninit::uninit(); MOST_VECTORS];
        assert!(panel.inputs.len() <= sums.len(), "a matmul's panel has no more vectors");
        let all_strips = layout.matrix.columns.div_ceil(STRIP);
        let chunks = all_strips.div_ceil(ROOM_BYTES / size_of::<Strip<S, T, GROUPS, DIGITS>>());
        let chunk_strips = all_strips.div_ceil(chunks);
        let packed_bytes = layout.tile_bytes.div_ceil(all_strips);
        let blocks = panel.inputs.len().div_ceil(most_vectors::<S>(DIGITS));
        // One tile comes from each part of the run, so that memory sees `T` unbroken streams.
        let run = panel.tiles.len() / T;
        for tile in panel.tiles.start..panel.tiles.start + run {
            let tiles = Tiles { first: panel.weights.add(tile * layout.tile_bytes), apart: run * layout.tile_bytes };
            for first_strip in (0..all_strips).step_by(chunk_strips) {
                let strips = first_strip..all_strips.min(first_strip + chunk_strips);
                (self.fill)(Chunk {
                    tiles,
                    strips: strips.clone(),
                    room: room.as_mut_ptr(),
                    strip_bytes: size_of::<Strip<S, T, GROUPS, DIGITS>>(),
                });
                // Between them, the register blocks fetch as many weights as they have used, from the next chunk on.
                let multiplier = Multiplier::<S, T, GROUPS, DIGITS> {
                    gemm: self,
                    tiles,
                    tile,
                    run,
                    strips: std::slice::from_raw_parts(room.as_ptr().cast(), strips.len()),
                    first_strip,
                    is_last: strips.end == all_strips,
                    sums: &mut sums,
                    ahead: tiles.first.wrapping_add((first_strip + chunk_strips) * packed_bytes),
                    pace: packed_bytes.div_ceil(blocks),
                };
                multiplier.run::<BITS>();
            }
        }
    }
}

/// The most vectors whose integer and float sums fit in the registers.
const fn most_vectors<S: Simd>(digits: usize) -> usize {
    match S::DOT {
        Dot::Short if S::ROOMY => 4 / digits,
        Dot::Short => 2 / digits,
        _ if S::ROOMY => 6,
        _ if S::BY_TWOS => 4,
        _ => 3,
    }
}

impl<S: Simd, const T: usize, const GROUPS: usize, const DIGITS: usize> Multiplier<'_, S, T, GROUPS, DIGITS> {
    #[inline(always)]
    unsafe fn run<const BITS: usize>(mut self) {
        let vectors = self.gemm.panel.inputs.len();
        let mut done = 0;
        while done < vectors {
            let left = vectors - done;
            // Conditions on constants alone keep the other blocks from being compiled at all.
            let taken = if const { most_vectors::<S>(DIGITS) == 6 } {
                match left {
                    1 | 2 => self.block::<BITS, 2>(done),
                    3 | 4 | 7 | 8 => self.block::<BITS, 4>(done),
                    _ => self.block::<BITS, 6>(done),
                }
            } else if const { most_vectors::<S>(DIGITS) == 4 } {
                if left > 2 { self.block::<BITS, 4>(done) } else { self.block::<BITS, 2>(done) }
            } else if const { most_vectors::<S>(DIGITS) == 3 } {
                if matches!(left, 1 | 2 | 4) { self.block::<BITS, 2>(done) } else { self.block::<BITS, 3>(done) }
            } else if const { most_vectors::<S>(DIGITS) == 2 } {
                if left > 1 { self.block::<BITS, 2>(done) } else { self.block::<BITS, 1>(done) }
            } else {
                self.block::<BITS, 1>(done)
            };
            if self.is_last {
                self.finish(done..vectors.min(done + taken));
            }
            done += taken;
        }
    }

    /// Multiplies `R` vectors from `first` on by the chunk, and returns `R`. A block that is not full repeats its last vector.
    #[inline(always)]
    unsafe fn block<const BITS: usize, const R: usize>(&mut self, first: usize) -> usize {
        let Gemm { coding, panel, .. } = *self.gemm;
        let mut vectors = [0; R];
        let mut x = [std::ptr::null(); R];
        let mut sums = [[S::splat_float(0.0); T]; R];
        for r in 0..R {
            vectors[r] = (first + r).min(panel.inputs.len() - 1);
            x[r] = panel.inputs.get_unchecked(vectors[r]).add(self.first_strip * INT8_BLOCK_BYTES);
        }
        if self.first_strip > 0 {
            for r in 0..R {
                sums[r] = self.sums.get_unchecked(vectors[r]).assume_init();
            }
        }
        if self.is_last {
            for r in 0..R {
                for t in 0..T {
                    S::prefetch(
                        panel.outputs.get_unchecked(vectors[r]).wrapping_add((self.tile + t * self.run) * TILE).cast(),
                    );
                }
            }
        }

        // Each case is a loop of its own, with no branch in it.
        if coding.is_biased {
            self.add_strips::<BITS, R>(Coding { is_biased: true, ..coding }, x, &mut sums);
        } else {
            self.add_strips::<BITS, R>(Coding { is_biased: false, ..coding }, x, &mut sums);
        }

        for r in 0..R {
            self.sums.get_unchecked_mut(vectors[r]).write(sums[r]);
        }
        R
    }

    /// Stores the results of these vectors, which have been through every chunk.
    #[inline(always)]
    unsafe fn finish(&self, vectors: Range<usize>) {
        let Gemm { coding, panel, .. } = *self.gemm;
        for (sums, &output) in self.sums[vectors.clone()].iter().zip(&panel.outputs[vectors]) {
            for t in 0..T {
                let results = coding.finish::<S>(self.tiles.first.add(t * self.tiles.apart), sums.assume_init_ref()[t]);
                panel.store::<S>(output, self.tile + t * self.run, results);
            }
        }
    }

    /// Adds the chunk's products with `R` vectors, whose blocks for it start at `x`.
    #[inline(always)]
    unsafe fn add_strips<const BITS: usize, const R: usize>(
        &mut self,
        coding: Coding,
        mut x: [*const u8; R],
        sums: &mut [[S::F; T]; R],
    ) {
        for strip in self.strips {
            self.prefetch();
            if const { S::BY_TWOS } {
                strip.add_by_twos::<R>(coding, x, sums);
            } else {
                strip.add::<BITS, R>(coding, x, sums);
            }
            for r in 0..R {
                x[r] = x[r].add(INT8_BLOCK_BYTES);
            }
        }
    }

    /// Asks for a line or two of each tile. Where `pace` is longer, the processor's own prefetch has the rest.
    #[inline(always)]
    unsafe fn prefetch(&mut self) {
        let lines = if S::ROOMY { 2 } else { 1 };
        for line in 0..lines {
            for t in 0..T {
                S::prefetch(self.ahead.wrapping_add(t * self.tiles.apart + line * VECTOR_BYTES));
            }
        }
        self.ahead = self.ahead.wrapping_add(self.pace);
    }
}
