//! Sixteen lanes, on each instruction set. All of them round alike, so a result does not depend on the processor, but
//! for subnormal sums, which AVX-512's bf16 product takes as zero.

// Each function here is one instruction or a few, under the one contract of `Simd`.
#![allow(unsafe_op_in_unsafe_fn)]

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

/// The operations on sixteen lanes that the kernels are written in. Each instruction set implements them.
///
/// # Safety
/// Every method needs its instruction set to be present, and a pointer to be valid for the 16 items that it moves.
/// No pointer needs alignment.
pub(super) trait Simd {
    /// Sixteen floats.
    type F: Copy;
    /// Sixteen 32-bit words.
    type I: Copy;
    /// Whether there are registers for 24 accumulators.
    const ROOMY: bool;
    const DOT: Dot;
    /// Whether bf16 weights meet bf16 inputs in [`Self::dot_pairs`]. If not, they meet f32 inputs.
    const PAIRS: bool = false;
    /// Whether [`Self::dot_by_twos`] multiplies bytes with two vectors at once.
    const BY_TWOS: bool = false;

    unsafe fn splat(value: u32) -> Self::I;
    unsafe fn load(from: *const u8) -> Self::I;
    unsafe fn store(to: *mut f32, value: Self::F);
    unsafe fn load_f16(from: *const u8) -> Self::F;
    unsafe fn load_u16(from: *const u8) -> Self::I;
    /// Extends the sign.
    unsafe fn load_i8(from: *const u8) -> Self::I;
    unsafe fn float_bits(bits: Self::I) -> Self::F;
    unsafe fn to_bits(value: Self::F) -> Self::I;
    unsafe fn to_float(value: Self::I) -> Self::F;
    unsafe fn and(a: Self::I, b: Self::I) -> Self::I;
    unsafe fn or(a: Self::I, b: Self::I) -> Self::I;
    unsafe fn xor(a: Self::I, b: Self::I) -> Self::I;
    unsafe fn add_int(a: Self::I, b: Self::I) -> Self::I;
    /// Of lanes whose top bit is clear.
    unsafe fn max_int(a: Self::I, b: Self::I) -> Self::I;
    /// The even lanes of `a` and then of `b`, and the odd ones.
    unsafe fn unzip(a: Self::I, b: Self::I) -> [Self::I; 2];
    /// Stores each lane's low byte.
    unsafe fn store_u8(to: *mut u8, value: Self::I);
    unsafe fn shl(a: Self::I, by: usize) -> Self::I;
    unsafe fn shr(a: Self::I, by: usize) -> Self::I;
    unsafe fn add(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn sub(a: Self::F, b: Self::F) -> Self::F;
    /// Whether any lane of `a` is below that of `b`.
    unsafe fn any_less(a: Self::F, b: Self::F) -> bool;
    unsafe fn mul(a: Self::F, b: Self::F) -> Self::F;
    /// `b` if either is NaN.
    unsafe fn min(a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    unsafe fn fma(a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Each byte, which is below 16, through the table.
    unsafe fn look_up(table: &[u8; 16], bytes: Self::I) -> Self::I;
    /// Adds the products of each lane's bytes with the signed bytes of `x`, as [`Self::DOT`] says.
    unsafe fn dot_bytes(sums: Self::I, bytes: Self::I, x: Self::I) -> Self::I;

    /// For each lane, the word of `table` at its index, which must be inside it. The lanes' indices lie a word apart.
    #[inline(always)]
    unsafe fn gather(table: *const u32, indices: *const u16) -> Self::I {
        let words: [u32; 16] = std::array::from_fn(|lane| *table.add(indices.add(2 * lane).read().into()));
        Self::load(words.as_ptr().cast())
    }

    /// The least lane. None is NaN.
    #[inline(always)]
    unsafe fn least(value: Self::F) -> f32 {
        let mut lanes = [0.0; 16];
        Self::store(lanes.as_mut_ptr(), value);
        lanes.into_iter().fold(f32::INFINITY, f32::min)
    }

    /// The sum of the lanes, each half added to the other in turn.
    #[inline(always)]
    unsafe fn sum(value: Self::F) -> f32 {
        let mut lanes = [0.0; 16];
        Self::store(lanes.as_mut_ptr(), value);
        let eight: [f32; 8] = std::array::from_fn(|lane| lanes[lane] + lanes[lane + 8]);
        let four: [f32; 4] = std::array::from_fn(|lane| eight[lane] + eight[lane + 4]);
        (four[0] + four[2]) + (four[1] + four[3])
    }

    /// As [`Self::load`]. Where registers are few, the compiler may not keep an earlier load of these bytes in its place.
    #[inline(always)]
    unsafe fn load_again(from: *const u8) -> Self::I {
        Self::load(from)
    }

    /// Stores each lane's low 16 bits.
    #[inline(always)]
    unsafe fn store_u16(to: *mut u16, value: Self::I) {
        let mut lanes = [0u32; 16];
        Self::store(lanes.as_mut_ptr().cast(), Self::float_bits(value));
        to.cast::<[u16; 16]>().write_unaligned(lanes.map(|lane| lane as u16));
    }

    /// Stores the first `count` lanes, which are all that the pointer need be valid for.
    #[inline(always)]
    unsafe fn store_first(to: *mut f32, count: usize, value: Self::F) {
        if count == 16 {
            return Self::store(to, value);
        }
        let mut lanes = [0.0; 16];
        Self::store(lanes.as_mut_ptr(), value);
        to.copy_from_nonoverlapping(lanes.as_ptr(), count);
    }

    /// The sum of each lane's two 16-bit halves, times `factor`.
    #[inline(always)]
    unsafe fn widen_shorts(_sums: Self::I, _factor: i16) -> Self::I {
        unreachable!("only `Dot::Short` has 16-bit sums")
    }

    /// Rearranges the bytes of eight columns, given as those of the first four and the last four, for [`Self::dot_by_twos`].
    #[inline(always)]
    unsafe fn interleave(_bytes: [Self::I; 2]) -> [Self::I; 2] {
        unreachable!("only `BY_TWOS` interleaves")
    }

    /// Adds the products of interleaved signed bytes with the eight bytes at each of `x`. The sums have an order of their own.
    #[inline(always)]
    unsafe fn dot_by_twos(_sums: [Self::I; 2], _bytes: [Self::I; 2], _x: [*const u8; 2]) -> [Self::I; 2] {
        unreachable!("only `BY_TWOS` has this product")
    }

    /// The sums of [`Self::dot_by_twos`], as those of each vector.
    #[inline(always)]
    unsafe fn by_vector(_sums: [Self::I; 2]) -> [Self::I; 2] {
        unreachable!("only `BY_TWOS` has such sums")
    }

    /// Into the first-level cache. The address need not be valid.
    #[inline(always)]
    unsafe fn prefetch(_at: *const u8) {}

    /// Adds the products of each lane's two bf16 with those of `x`, the high one first as the instruction does.
    #[inline(always)]
    unsafe fn dot_pairs(_sums: Self::F, _pairs: Self::I, _x: Self::I) -> Self::F {
        unreachable!("without `PAIRS`, inputs are f32")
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

    #[inline(always)]
    unsafe fn load_floats(from: *const f32) -> Self::F {
        Self::float_bits(Self::load(from.cast()))
    }

    /// One word, in every lane.
    #[inline(always)]
    unsafe fn broadcast(from: *const u8) -> Self::I {
        Self::splat(from.cast::<u32>().read_unaligned())
    }
}

/// The kinds of byte product.
pub(super) enum Dot {
    /// Four unsigned bytes into a 32-bit sum.
    Unsigned,
    /// Four signed bytes into a 32-bit sum.
    #[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
    Signed,
    /// Two unsigned bytes into each of two 16-bit sums, which the caller keeps from overflowing.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    Short,
}

/// Which product some code calls. It is compiled once for all the instruction sets that differ only in another.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(super) enum Uses {
    Neither,
    Bytes,
    Pairs,
}

/// Code that is compiled once for each instruction set. `run` must be `#[inline(always)]`, and so must all that it calls
/// with `S`: only inlined code gets the instruction set.
pub(super) trait Vectorized {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    const USES: Uses = Uses::Neither;

    /// # Safety
    /// `S` is present, and the implementer's own conditions hold.
    unsafe fn run<S: Simd>(self);
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

/// The instruction sets that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    I8mm,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// The constants of a [`Simd`] that code outside it asks for. To run them is to fill them in.
#[derive(Default)]
struct Constants {
    takes_pairs: bool,
    is_roomy: bool,
}

impl Vectorized for &mut Constants {
    const USES: Uses = Uses::Pairs;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        *self = Constants { takes_pairs: S::PAIRS, is_roomy: S::ROOMY };
    }
}

impl Isa {
    /// Best first.
    pub fn available() -> Vec<Isa> {
        let mut kinds = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512dq");
            let all = [
                (Kind::Avx512Bf16, avx512 && has!("avx512vnni") && has!("avx512bf16")),
                (Kind::Avx512Vnni, avx512 && has!("avx512vnni")),
                (Kind::Avx512, avx512),
                (Kind::AvxVnni, avx2 && has!("avxvnni")),
                (Kind::Avx2, avx2),
            ];
            for (kind, present) in all {
                if present {
                    kinds.push(Isa(kind));
                }
            }
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("dotprod") {
            if std::arch::is_aarch64_feature_detected!("i8mm") {
                kinds.push(Isa(Kind::I8mm));
            }
            kinds.push(Isa(Kind::Neon));
        }
        kinds.push(Isa(Kind::Portable));
        kinds
    }

    pub fn best() -> Isa {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni => "avx512vnni",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "avx2",
            #[cfg(target_arch = "aarch64")]
            Kind::I8mm => "i8mm",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "neon",
            Kind::Portable => "portable",
        }
    }

    /// [`Simd::PAIRS`].
    pub(super) fn takes_pairs(self) -> bool {
        self.constants().takes_pairs
    }

    /// [`Simd::ROOMY`].
    pub(super) fn is_roomy(self) -> bool {
        self.constants().is_roomy
    }

    fn constants(self) -> Constants {
        let mut constants = Constants::default();
        // SAFETY: reading them has no conditions.
        unsafe { self.run(&mut constants) };
        constants
    }

    /// # Safety
    /// The conditions of `code` hold. An `Isa` is made only for what is present.
    pub(super) unsafe fn run<V: Vectorized>(self, code: V) {
        // Conditions on constants alone keep the other versions from being compiled at all.
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 if const { matches!(V::USES, Uses::Pairs) } => x86::with_avx512_bf16(code),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 | Kind::Avx512Vnni if const { matches!(V::USES, Uses::Bytes) } => {
                x86::with_avx512_vnni(code)
            }
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 | Kind::Avx512Vnni | Kind::Avx512 => x86::with_avx512(code),
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni if const { matches!(V::USES, Uses::Bytes) } => x86::with_avx_vnni(code),
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni | Kind::Avx2 => x86::with_avx2(code),
            #[cfg(target_arch = "aarch64")]
            Kind::I8mm if const { matches!(V::USES, Uses::Bytes) } => neon::with_i8mm(code),
            #[cfg(target_arch = "aarch64")]
            Kind::I8mm | Kind::Neon => neon::with_neon(code),
            Kind::Portable => code.run::<portable::Portable>(),
        }
    }
}

/// Writes the methods of a [`Simd`], each `unsafe`. They are inlined always, or after `never:` never.
macro_rules! methods {
    (fn $($rest:tt)*) => { methods! { always: fn $($rest)* } };
    ($inline:ident: $(fn $name:ident($($arg:ident: $ty:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline($inline)]
        unsafe fn $name($($arg: $ty),*) $(-> $result)? $body
    )*};
}
use methods;
