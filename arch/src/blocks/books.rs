//! Takes apart the blocks of GGML's types that index a code book. Each block has eight strips.

use hipc_ir::format::{Book, Row};

const STRIPS: usize = 8;

/// Writes each strip's indices and signs, which `read` gives for its number, into the block's zeroed `codes`.
#[inline(always)]
fn fill<const N: usize>(book: Book, codes: &mut [u8], read: impl Fn(usize) -> ([u16; N], u32)) {
    let form = book.indices();
    for (strip, place) in codes.chunks_exact_mut(form.bytes()).enumerate() {
        let (indices, signs) = read(strip);
        form.write(&indices, signs, place);
    }
}

/// Appends the nibbles of scales, two in a byte.
fn push_nibbles<const N: usize>(row: &mut Row, nibble: impl Fn(usize) -> u8) {
    row.scales.groups.extend((0..N / 2).map(|pair| nibble(2 * pair) | nibble(2 * pair + 1) << 4));
}

fn word(bytes: &[u8], nth: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[nth])
}

fn half_word(bytes: &[u8], nth: usize) -> u16 {
    u16::from_le_bytes(bytes.as_chunks().0[nth])
}

/// A strip's signs, from the low seven bits of each of four numbers. The eighth makes the count of set ones even.
fn with_parity(seven: impl Fn(usize) -> u32) -> u32 {
    let eight = |seven: u32| seven | (seven.count_ones() % 2) << 7;
    (0..4).map(|nth| eight(seven(nth) & 127) << (8 * nth)).sum()
}

/// A strip's indices, from their low bytes and a stream that has `bits` more for each.
fn joined<const N: usize>(low: &[u8], strip: usize, high: u16, bits: usize) -> [u16; N] {
    std::array::from_fn(|nth| u16::from(low[strip * N + nth]) | (high >> (nth * bits) & ((1 << bits) - 1)) << 8)
}

/// Each strip has a word of indices, and one of four times seven signs under its scale.
pub(super) fn iq2_xxs(block: &[u8], codes: &mut [u8], row: &mut Row) {
    let (outer, strips) = block.split_at(2);
    let signs_and_scale = |strip: usize| word(strips, 2 * strip + 1);
    row.scales.outer.extend(outer);
    push_nibbles::<STRIPS>(row, |strip| (signs_and_scale(strip) >> 28) as u8);
    fill::<4>(Book::Iq2Xxs, codes, |strip| {
        (joined(strips, 2 * strip, 0, 0), with_parity(|nth| signs_and_scale(strip) >> (7 * nth)))
    });
}

/// Each entry has nine bits of index under seven signs.
pub(super) fn iq2_xs(block: &[u8], codes: &mut [u8], row: &mut Row) {
    let entries = &block[2..66];
    row.scales.outer.extend(&block[..2]);
    row.scales.groups.extend(&block[66..74]);
    fill::<4>(Book::Iq2Xs, codes, |strip| {
        let entry = |nth: usize| half_word(entries, 4 * strip + nth);
        (std::array::from_fn(|nth| entry(nth) & 511), with_parity(|nth| u32::from(entry(nth) >> 9)))
    });
}

pub(super) fn iq2_s(block: &[u8], codes: &mut [u8], row: &mut Row) {
    let low = &block[2..34];
    let signs = &block[34..66];
    let high = &block[66..74];
    row.scales.outer.extend(&block[..2]);
    row.scales.groups.extend(&block[74..82]);
    fill::<4>(Book::Iq2S, codes, |strip| (joined(low, strip, high[strip].into(), 2), word(signs, strip)));
}

/// After all the indices, each strip has a word of four times seven signs under its scale.
pub(super) fn iq3_xxs(block: &[u8], codes: &mut [u8], row: &mut Row) {
    let low = &block[2..66];
    let signs_and_scale = |strip: usize| word(&block[66..98], strip);
    row.scales.outer.extend(&block[..2]);
    push_nibbles::<STRIPS>(row, |strip| (signs_and_scale(strip) >> 28) as u8);
    fill::<8>(Book::Iq3Xxs, codes, |strip| {
        (joined(low, strip, 0, 0), with_parity(|nth| signs_and_scale(strip) >> (7 * nth)))
    });
}

pub(super) fn iq3_s(block: &[u8], codes: &mut [u8], row: &mut Row) {
    let low = &block[2..66];
    let high = &block[66..74];
    let signs = &block[74..106];
    row.scales.outer.extend(&block[..2]);
    row.scales.groups.extend(&block[106..110]);
    fill::<8>(Book::Iq3S, codes, |strip| (joined(low, strip, high[strip].into(), 1), word(signs, strip)));
}

/// Each strip has 16 bits: three more for each index, three of scale, and the direction in which all four entries move.
pub(super) fn iq1_s(block: &[u8], codes: &mut [u8], row: &mut Row) {
    let low = &block[2..34];
    let rest = |strip: usize| half_word(&block[34..50], strip);
    row.scales.outer.extend(&block[..2]);
    push_nibbles::<STRIPS>(row, |strip| (rest(strip) >> 12 & 7) as u8);
    fill::<4>(Book::Iq1, codes, |strip| {
        let direction = rest(strip) >> 15 << 11;
        (joined(low, strip, rest(strip), 3).map(|index| index | direction), 0)
    });
}

/// Each entry has its own direction. Four times 16 bits each hold four scales of three, under a nibble of the outer factor.
pub(super) fn iq1_m(block: &[u8], codes: &mut [u8], row: &mut Row) {
    let low = &block[..32];
    let high = &block[32..48];
    let scales = |nth: usize| half_word(&block[48..56], nth);
    let outer: u16 = (0..4).map(|nth| scales(nth) >> 12 << (4 * nth)).sum();
    row.scales.outer.extend(outer.to_le_bytes());
    push_nibbles::<{ 2 * STRIPS }>(row, |group| (scales(group / 4) >> (group % 4 * 3) & 7) as u8);
    fill::<4>(Book::Iq1, codes, |strip| (joined(low, strip, half_word(high, strip), 4), 0));
}
