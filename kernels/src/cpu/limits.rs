//! What one thread can do at best: the limits that decode and prefill are held against.

use std::hint::black_box;

use super::panel::AHEAD;
use super::simd::{Isa, Simd, Uses, Vectorized};

/// Reads all of `words`.
pub fn stream(isa: Isa, words: &[u32]) {
    /// The words to read, as code for any instruction set.
    struct Stream<'a>(&'a [u32]);

    impl Vectorized for Stream<'_> {
        #[inline(always)]
        unsafe fn run<S: Simd>(self) {
            let (first, second) = self.0.split_at(self.0.len() / 2);
            // SAFETY: each load is one chunk of the slice.
            unsafe {
                let mut seen = S::splat(0);
                for (a, b) in first.chunks_exact(16).zip(second.chunks_exact(16)) {
                    S::prefetch(a.as_ptr().cast::<u8>().wrapping_add(AHEAD));
                    S::prefetch(b.as_ptr().cast::<u8>().wrapping_add(AHEAD));
                    seen = S::add_int(seen, S::add_int(S::load(a.as_ptr().cast()), S::load(b.as_ptr().cast())));
                }
                black_box(seen);
            }
        }
    }

    // SAFETY: `Stream` has no conditions.
    unsafe { isa.run(Stream(words)) };
}

/// Multiplies and adds in registers, with the instructions that take int8 or float inputs. Gives the count of
/// operations, two for each product.
pub fn churn(isa: Isa, integers: bool, rounds: usize) -> u64 {
    /// The rounds to run and the place for their count of operations, as code for any instruction set.
    struct Churn<'a, const INTEGERS: bool> {
        rounds: usize,
        operations: &'a mut u64,
    }

    impl<const INTEGERS: bool> Vectorized for Churn<'_, INTEGERS> {
        const USES: Uses = if INTEGERS { Uses::Bytes } else { Uses::Pairs };

        #[inline(always)]
        unsafe fn run<S: Simd>(self) {
            let Self { rounds, operations } = self;
            // SAFETY: `S` is present.
            *operations =
                unsafe { if S::ROOMY { chains::<S, INTEGERS, 20>(rounds) } else { chains::<S, INTEGERS, 6>(rounds) } };
        }
    }

    let mut operations = 0;
    // SAFETY: `Churn` has no conditions.
    unsafe {
        if integers {
            isa.run(Churn::<true> { rounds, operations: &mut operations })
        } else {
            isa.run(Churn::<false> { rounds, operations: &mut operations })
        }
    };
    operations
}

/// `N` sums that do not wait for each other, and that the compiler can neither merge nor take out of the loop.
///
/// # Safety
/// `S` is present.
#[inline(always)]
unsafe fn chains<S: Simd, const INTEGERS: bool, const N: usize>(rounds: usize) -> u64 {
    // SAFETY: no pointer is involved.
    unsafe {
        let x = S::splat(black_box(0x3c00_3c00));
        let starts = black_box([0x3f80_0000; N]);
        let mut whole = [x; N];
        let mut floats = [S::float_bits(x); N];
        for (nth, &start) in starts.iter().enumerate() {
            whole[nth] = S::splat(start);
            floats[nth] = S::float_bits(S::splat(start));
        }
        for _ in 0..rounds {
            for (whole, float) in whole.iter_mut().zip(&mut floats) {
                if INTEGERS {
                    *whole = S::dot_bytes(*whole, *whole, x);
                } else if S::PAIRS {
                    *float = S::dot_pairs(*float, x, x);
                } else {
                    *float = S::fma(S::float_bits(x), S::float_bits(x), *float);
                }
            }
        }
        for (&whole, &float) in whole.iter().zip(&floats) {
            black_box(if INTEGERS { S::float_bits(whole) } else { float });
        }
    }
    let products = if INTEGERS { 4 } else { 1 + u64::from(S::PAIRS) };
    2 * 16 * products * (N * rounds) as u64
}
