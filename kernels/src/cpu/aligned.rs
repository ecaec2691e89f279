//! Floats that start on a cache line, so that no load or store of sixteen takes two.

#![allow(unsafe_op_in_unsafe_fn)]

use super::simd::Simd;

/// Sixteen floats.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Lanes(pub [f32; 16]);

impl Lanes {
    /// # Safety
    /// `S` is present.
    #[inline(always)]
    pub unsafe fn get<S: Simd>(&self) -> S::F {
        S::load_floats(self.0.as_ptr())
    }

    /// # Safety
    /// `S` is present.
    #[inline(always)]
    pub unsafe fn set<S: Simd>(&mut self, value: S::F) {
        S::store(self.0.as_mut_ptr(), value);
    }

    /// Makes a thread's scratch at least so long.
    #[inline(always)]
    pub fn reserve(scratch: &mut Vec<Lanes>, len: usize) {
        if scratch.len() < len {
            scratch.resize(len, Lanes::default());
        }
    }

    #[inline(always)]
    pub fn floats(lanes: &mut [Lanes]) -> &mut [f32] {
        // SAFETY: each is sixteen floats, with no padding.
        unsafe { std::slice::from_raw_parts_mut(lanes.as_mut_ptr().cast(), 16 * lanes.len()) }
    }
}
