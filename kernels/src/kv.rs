//! A page of a KV cache, as the host reads and writes it. `cuda/cache.cuh` does the same on a GPU.

use half::f16;
use hipc_ir::tape::{CacheShape, Kv, STRIP};

use crate::cpu::math::{from_bf16, to_bf16};
use crate::layout::{Order, TILE};

/// The scale of up to [`STRIP`] elements. Magnitudes order as their bits do, so a NaN becomes the scale, and is read back.
#[inline(always)]
fn scale(strip: &[f32]) -> u16 {
    to_bf16(f32::from_bits(strip.iter().fold(0, |peak, value| peak.max(value.abs().to_bits()))) / 127.0)
}

#[inline(always)]
fn code(value: f32, scale: u16) -> i8 {
    if scale == 0 { 0 } else { (value / from_bf16(scale) + 0.5).floor().clamp(-127.0, 127.0) as i8 }
}

#[inline(always)]
fn product(code: i8, scale: u16) -> u16 {
    to_bf16(f32::from(code) * from_bf16(scale))
}

/// Replaces a vector with what an 8-bit cache would give back.
pub fn round(vector: &mut [f32]) {
    for strip in vector.chunks_mut(STRIP) {
        let scale = scale(strip);
        strip.iter_mut().for_each(|value| *value = from_bf16(product(code(*value, scale), scale)));
    }
}

/// Where element `column` of `row` stands in tiles of `columns`. They are those of a matrix of the cache's floats, so
/// bf16 has its columns in pairs.
#[inline(always)]
fn tiled(kv: Kv, row: usize, column: usize, columns: usize) -> usize {
    let in_tile =
        if kv.is_wide() { column * TILE + row % TILE } else { column / 2 * 2 * TILE + row % TILE * 2 + column % 2 };
    row / TILE * TILE * columns + in_tile
}

/// One head's key or value, in one slot of a page.
#[derive(Clone, Copy)]
struct Vector<'a> {
    cache: &'a CacheShape,
    order: Order,
    slot: usize,
    head: usize,
    is_value: bool,
}

impl<'a> Vector<'a> {
    /// Every head's key, and then every head's value.
    #[inline(always)]
    fn all(cache: &'a CacheShape, order: Order, slot: usize) -> impl Iterator<Item = Self> {
        (0..2 * cache.heads).map(move |nth| Self {
            cache,
            order,
            slot,
            head: nth % cache.heads,
            is_value: nth >= cache.heads,
        })
    }

    #[inline(always)]
    fn width(self) -> usize {
        if self.is_value { self.cache.value_width } else { self.cache.key_width }
    }

    /// An element's place among those of its head. Keys are a row for each slot, and values follow as a row for each
    /// element.
    #[inline(always)]
    fn place(self, at: usize) -> usize {
        let page = self.cache.page;
        let pitch = self.cache.padded_key_width();
        let in_matrix = |row: usize, column: usize, columns: usize| match self.order {
            Order::Rows => row * columns + column,
            Order::Tiles => tiled(self.cache.kv, row, column, columns),
        };
        if self.is_value { page * pitch + in_matrix(at, self.slot, page) } else { in_matrix(self.slot, at, pitch) }
    }

    /// How far each element of a strip is placed from the first. That is the same for every strip and head.
    #[inline(always)]
    fn steps(self) -> [usize; STRIP] {
        let mut steps = [0; STRIP];
        for (at, step) in steps.iter_mut().enumerate() {
            *step = self.place(at) - self.place(0);
        }
        steps
    }

    /// The byte of an element, where each has so many `bytes`.
    #[inline(always)]
    fn element(self, at: usize, bytes: usize) -> usize {
        self.head * self.cache.head_bytes() + bytes * self.place(at)
    }

    /// The bytes of the upper half of an f32, and of its lower half. A GPU has all upper halves of a head first, as if they
    /// were bf16.
    #[inline(always)]
    fn halves(self, at: usize) -> [usize; 2] {
        match self.order {
            Order::Rows => [self.element(at, 2), self.element(at, 2) + 2 * self.cache.head_elements()],
            Order::Tiles => [self.element(at, 4) + 2, self.element(at, 4)],
        }
    }

    /// The byte of its scale.
    #[inline(always)]
    fn scale(self, at: usize) -> usize {
        let strip = (at + if self.is_value { self.cache.padded_key_width() } else { 0 }) / STRIP;
        self.head * self.cache.head_bytes() + self.cache.head_elements() + 2 * (strip * self.cache.page + self.slot)
    }
}

/// # Safety
/// `page` is a whole page of this cache, and nothing else touches this `slot` of it.
#[inline(always)]
pub unsafe fn write(cache: &CacheShape, order: Order, page: *mut u8, slot: usize, keys: &[f32], values: &[f32]) {
    assert!(slot < cache.page);
    let first_key = Vector { cache, order, slot, head: 0, is_value: false };
    for (first, all_heads) in [(first_key, keys), (Vector { is_value: true, ..first_key }, values)] {
        let steps = first.steps();
        for head in 0..cache.heads {
            let vector = Vector { head, ..first };
            let own = &all_heads[head * vector.width()..][..vector.width()];
            for (at, strip) in (0..).step_by(STRIP).zip(own.chunks(STRIP)) {
                // SAFETY: these are elements of this slot.
                unsafe { write_strip(page, vector, at, strip, &steps) };
            }
        }
    }
}

/// Converts up to [`STRIP`] elements together, and then stores each. The first is the vector's element `at`.
///
/// # Safety
/// As for [`write`], and `steps` are the vector's.
#[inline(always)]
unsafe fn write_strip(page: *mut u8, vector: Vector, at: usize, strip: &[f32], steps: &[usize; STRIP]) {
    let steps = &steps[..strip.len()];
    let store_halves = |first: usize, bytes: usize, halves: [u16; STRIP]| {
        for (step, half) in steps.iter().zip(halves) {
            // SAFETY: these are bytes of this slot's elements.
            unsafe { page.add(first + step * bytes).cast::<u16>().write_unaligned(half) };
        }
    };
    match vector.cache.kv {
        // A key's elements lie in pairs, which take one store.
        Kv::Bf16 if strip.len() == STRIP && steps[1] == 1 => {
            let first = vector.element(at, 2);
            let halves = converted(strip, to_bf16);
            for (steps, pair) in steps.as_chunks::<2>().0.iter().zip(halves.as_chunks::<2>().0) {
                // SAFETY: these are bytes of this slot's elements.
                unsafe { page.add(first + 2 * steps[0]).cast::<[u16; 2]>().write_unaligned(*pair) };
            }
        }
        Kv::Bf16 => store_halves(vector.element(at, 2), 2, converted(strip, to_bf16)),
        Kv::F16 => {
            store_halves(vector.element(at, 2), 2, converted(strip, |value| f16::from_f32_const(value).to_bits()))
        }
        Kv::F32 => {
            let [upper, lower] = vector.halves(at);
            let bytes = if vector.order == Order::Rows { 2 } else { 4 };
            store_halves(upper, bytes, converted(strip, |value| (value.to_bits() >> 16) as u16));
            store_halves(lower, bytes, converted(strip, |value| value.to_bits() as u16));
        }
        Kv::Q8 => {
            let scale = scale(strip);
            let first = vector.element(at, 1);
            // SAFETY: these are the bytes of this slot's elements and scale.
            unsafe {
                page.add(vector.scale(at)).cast::<u16>().write_unaligned(scale);
                for (step, code) in steps.iter().zip(converted(strip, |value| code(value, scale))) {
                    *page.add(first + step) = code as u8;
                }
            }
        }
    }
}

#[inline(always)]
fn converted<T: Copy + Default>(strip: &[f32], convert: impl Fn(f32) -> T) -> [T; STRIP] {
    let mut items = [T::default(); STRIP];
    match <&[f32; STRIP]>::try_from(strip) {
        // A loop of known length becomes a few vector instructions.
        Ok(whole) => (0..STRIP).for_each(|at| items[at] = convert(whole[at])),
        Err(_) => items.iter_mut().zip(strip).for_each(|(item, &value)| *item = convert(value)),
    }
    items
}

/// A slot's keys, and then its values.
pub fn read(cache: &CacheShape, order: Order, page: &[u8], slot: usize) -> Vec<f32> {
    let half = |at: usize| u16::from_ne_bytes([page[at], page[at + 1]]);
    let value = move |vector: Vector, at: usize| match cache.kv {
        Kv::Bf16 => from_bf16(half(vector.element(at, 2))),
        Kv::F16 => f16::from_bits(half(vector.element(at, 2))).to_f32(),
        Kv::F32 => {
            let [upper, lower] = vector.halves(at).map(|byte| u32::from(half(byte)));
            f32::from_bits(upper << 16 | lower)
        }
        Kv::Q8 => from_bf16(product(page[vector.element(at, 1)] as i8, half(vector.scale(at)))),
    };
    Vector::all(cache, order, slot).flat_map(|vector| (0..vector.width()).map(move |at| value(vector, at))).collect()
}

/// Turns the first `slots`, a multiple of [`STRIP`], of one head of a CPU's 8-bit page into the tiles of a bf16 page.
#[inline(always)]
pub(crate) fn expand(cache: &CacheShape, head: &[u8], slots: usize, out: &mut [u16]) {
    const RUN: usize = 2 * TILE;
    let page = cache.page;
    let pitch = cache.padded_key_width();
    let (codes, scales) = head.split_at(cache.head_elements());
    let scale = |strip: usize, slot: usize| u16::from_ne_bytes(scales.as_chunks().0[strip * page + slot]);
    let codes = codes.as_chunks::<RUN>().0;
    let out = out.as_chunks_mut::<RUN>().0;
    // A run of keys has two columns of 16 slots.
    for tile in 0..slots / TILE {
        for strip in 0..pitch / STRIP {
            let scales = std::array::from_fn(|at| scale(strip, tile * TILE + at / 2));
            let first = (tile * pitch + strip * STRIP) / 2;
            for run in first..first + STRIP / 2 {
                expand_run(&codes[run], &scales, &mut out[run]);
            }
        }
    }
    // A run of values has two slots of 16 columns.
    for strip in pitch / STRIP..(pitch + cache.padded_value_width()) / STRIP {
        for pair in 0..slots / 2 {
            let both = [scale(strip, 2 * pair), scale(strip, 2 * pair + 1)];
            let scales = std::array::from_fn(|at| both[at % 2]);
            for run in [strip * page + pair, strip * page + page / 2 + pair] {
                expand_run(&codes[run], &scales, &mut out[run]);
            }
        }
    }
}

#[inline(always)]
fn expand_run(codes: &[u8; 2 * TILE], scales: &[u16; 2 * TILE], out: &mut [u16; 2 * TILE]) {
    for at in 0..2 * TILE {
        out[at] = product(codes[at] as i8, scales[at]);
    }
}
