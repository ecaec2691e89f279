//! Each format decoded one weight at a time, in f64, from its published formula.

use half::f16;

const NON_LINEAR: [i32; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

pub fn e2m1(code: u8) -> f64 {
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code % 8)] * if code < 8 { 1.0 } else { -1.0 }
}

pub fn e4m3(byte: u8) -> f64 {
    let magnitude = match (i32::from(byte % 128 / 8), f64::from(byte % 8)) {
        _ if byte % 128 == 127 => f64::NAN,
        (0, mantissa) => mantissa * 2f64.powi(-9),
        (exponent, mantissa) => (1.0 + mantissa / 8.0) * 2f64.powi(exponent - 7),
    };
    if byte < 128 { magnitude } else { -magnitude }
}

pub fn e8m0(byte: u8) -> f64 {
    2f64.powi(i32::from(byte) - 127)
}

/// Code `i` of a little-endian stream of bits.
pub fn code(bytes: &[u8], bits: usize, i: usize) -> u8 {
    (0..bits).map(|bit| ((bytes[(i * bits + bit) / 8] >> ((i * bits + bit) % 8)) & 1) << bit).sum()
}

/// Weight `i` of a GGML block.
pub fn ggml(kind: &str, block: &[u8], i: usize) -> f64 {
    let byte = |at: usize| i32::from(block[at]);
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f64();
    let times = |at: usize, whole: i32| half(at) * f64::from(whole);
    let stream = |at: usize, bits: usize, i: usize| i32::from(code(&block[at..], bits, i));
    let nib = |at: usize, n: usize, i: usize| (byte(at + n * (i / (2 * n)) + i % n) >> (4 * (i / n % 2))) & 15;
    let two = |at: usize| (byte(at + 32 * (i / 128) + i % 32) >> (2 * (i / 32 % 4))) & 3;
    let one = |at: usize| (byte(at + i % 32) >> (i / 32)) & 1;
    let sixteenth = i / 16;
    let group = i / 32;
    let with_minimum = |code: i32| {
        let first = byte(group);
        let second = byte(group + 4);
        let third = byte(group + 8);
        let (scale, minimum) = match group {
            0..4 => (second % 64, third % 64),
            _ => (third % 16 + 16 * (first / 64), third / 16 + 16 * (second / 64)),
        };
        times(0, scale * code) - times(2, minimum)
    };
    match kind {
        "Q4_0" => times(0, nib(2, 16, i) - 8),
        "Q4_1" => times(0, nib(4, 16, i)) + half(2),
        "Q5_0" => times(0, nib(6, 16, i) + 16 * stream(2, 1, i) - 16),
        "Q5_1" => times(0, nib(8, 16, i) + 16 * stream(4, 1, i)) + half(2),
        "Q8_0" => times(0, i32::from(block[2 + i] as i8)),
        "Q2_K" => times(80, byte(sixteenth) % 16 * two(16)) - times(82, byte(sixteenth) / 16),
        "Q3_K" => {
            let high = (byte(104 + sixteenth % 4) >> (2 * (sixteenth / 4))) & 3;
            times(108, (nib(96, 8, sixteenth) + 16 * high - 32) * (two(32) + 4 * one(0) - 4))
        }
        "Q4_K" => with_minimum(nib(16, 32, i)),
        "Q5_K" => with_minimum(nib(48, 32, i) + 16 * one(16)),
        "Q6_K" => times(208, i32::from(block[192 + sixteenth] as i8) * (nib(0, 64, i) + 16 * two(128) - 32)),
        "IQ4_NL" => times(0, NON_LINEAR[nib(2, 16, i) as usize]),
        "IQ4_XS" => times(0, (nib(4, 1, group) + 16 * stream(2, 2, group) - 32) * NON_LINEAR[nib(8, 16, i) as usize]),
        "MXFP4" => e8m0(block[0]) * e2m1(nib(1, 16, i) as u8),
        "NVFP4" => e4m3(block[sixteenth]) * e2m1(nib(4, 8, i) as u8),
        _ => panic!("no formula for {kind}"),
    }
}
