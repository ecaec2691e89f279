//! Sixteen lanes, on each instruction set. All of them round alike, so a result does not depend on the processor, but
//! for subnormal sums, which AVX-512's bf16 product takes as zero.

// Each function here is one instruction or a few, under the one contract of `Simd`.
#![allow(unsafe_op_in_unsafe_fn)]

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

/// # Safety
/// Every method needs its instruction set to be present, and a pointer to be valid for the 16 items that it moves.
/// No pointer needs alignment.
pub(super) trait Simd {
    type F: Copy;
    type I: Copy;
    /// Whether there are registers for 24 accumulators.
    const ROOMY: bool;

    unsafe fn splat(value: u32) -> Self::I;
    unsafe fn load(from: *const u8) -> Self::I;
    unsafe fn store(to: *mut f32, value: Self::F);
    unsafe fn load_f16(from: *const u8) -> Self::F;
    unsafe fn load_u16(from: *const u8) -> Self::I;
    /// Extends the sign.
    unsafe fn load_i8(from: *const u8) -> Self::I;
    unsafe fn float_bits(bits: Self::I) -> Self::F;
    unsafe fn to_float(value: Self::I) -> Self::F;
    unsafe fn and(a: Self::I, b: Self::I) -> Self::I;
    unsafe fn or(a: Self::I, b: Self::I) -> Self::I;
    unsafe fn add_int(a: Self::I, b: Self::I) -> Self::I;
    unsafe fn shl(a: Self::I, by: usize) -> Self::I;
    unsafe fn shr(a: Self::I, by: usize) -> Self::I;
    unsafe fn mul(a: Self::F, b: Self::F) -> Self::F;
    /// `b` if either is NaN.
    unsafe fn min(a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    unsafe fn fma(a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Each byte, which is below 16, through the table.
    unsafe fn look_up(table: &[u8; 16], bytes: Self::I) -> Self::I;
    /// Adds the products of each lane's unsigned bytes with the signed bytes of `x`. They exceed 127 only if `wide`.
    unsafe fn dot_bytes(sums: Self::I, bytes: Self::I, x: Self::I, wide: bool) -> Self::I;

    #[inline(always)]
    unsafe fn prefetch(_at: *const u8) {}

    /// Adds the products of each lane's two bf16 with those of `x`, the high one first as the instruction does.
    #[inline(always)]
    unsafe fn dot_pairs(sums: Self::F, pairs: Self::I, x: Self::I) -> Self::F {
        Self::fma(Self::low_half(pairs), Self::low_half(x), Self::fma(Self::high_half(pairs), Self::high_half(x), sums))
    }

    #[inline(always)]
    unsafe fn low_half(pairs: Self::I) -> Self::F {
        Self::float_bits(Self::shl(pairs, 16))
    }

    #[inline(always)]
    unsafe fn high_half(pairs: Self::I) -> Self::F {
        Self::float_bits(Self::and(pairs, Self::splat(0xffff_0000)))
    }

    #[inline(always)]
    unsafe fn splat_float(value: f32) -> Self::F {
        Self::float_bits(Self::splat(value.to_bits()))
    }

    /// One word, in every lane.
    #[inline(always)]
    unsafe fn broadcast(from: *const u8) -> Self::I {
        Self::splat(from.cast::<u32>().read_unaligned())
    }
}

/// Code that is compiled once for each instruction set. `run` must be `#[inline(always)]`, and so must all that it calls
/// with `S`: only inlined code gets the instruction set.
pub(super) trait Vectorized {
    /// # Safety
    /// `S` is present, and the implementer's own conditions hold.
    unsafe fn run<S: Simd>(self);
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Isa {
    /// Best first.
    pub fn available() -> Vec<Isa> {
        let mut kinds = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 = avx2
                && has!("avx512f")
                && has!("avx512bw")
                && has!("avx512vl")
                && has!("avx512dq")
                && has!("avx512vnni");
            let all = [(Kind::Avx512Bf16, avx512 && has!("avx512bf16")), (Kind::Avx512, avx512), (Kind::Avx2, avx2)];
            kinds.extend(all.into_iter().filter(|kind| kind.1).map(|kind| Isa(kind.0)));
        }
        kinds.push(Isa(Kind::Portable));
        kinds
    }

    pub fn best() -> Isa {
        Self::available()[0]
    }

    pub fn name(self) -> String {
        format!("{:?}", self.0).to_lowercase()
    }

    /// # Safety
    /// The conditions of `code` hold. An `Isa` is made only for what is present.
    pub(super) unsafe fn run(self, code: impl Vectorized) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 => x86::with_avx512_bf16(code),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => x86::with_avx512(code),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => x86::with_avx2(code),
            Kind::Portable => code.run::<portable::Portable>(),
        }
    }
}

/// Writes the methods of a [`Simd`], each `#[inline(always)] unsafe`.
macro_rules! methods {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name($($arg: $ty),*) $(-> $result)? $body
    )*};
}
use methods;
