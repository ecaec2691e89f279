//! Gives attention one head's keys and values, a page at a time, as tiles of floats.
//!
//! A row that sees only some chosen keys gathers them into pages of its own, and never reads the others.

use hipc_ir::table::Row;
use hipc_ir::tape::{Kv, STRIP};

use super::Launch;
use crate::cpu::pages::{self, Slot};

/// The keys and values of one head in one page.
#[derive(Clone, Copy)]
pub(super) struct Page {
    pub keys: *const u8,
    pub values: *const u8,
    pub first_position: usize,
    /// The slots that are multiplied, in whole strips.
    pub slots: usize,
    /// What to prefetch while the keys are multiplied, and while the values are. It need not be valid.
    pub next_keys: *const u8,
    pub next_values: *const u8,
}

/// Room for a page that is not multiplied where it lies in the cache.
#[derive(Default)]
pub(super) struct PageRoom {
    /// The page, if it is one of chosen keys. Words keep its floats aligned.
    gathered: Vec<u32>,
    /// Its values, if the cache is latent.
    latent_values: Vec<u32>,
    /// The page in bf16, if the cache has 8 bits.
    expanded: Vec<u16>,
}

/// The keys that a task reads.
pub(super) struct Pages<'a> {
    pub launch: Launch<'a>,
    /// A row of their sequence.
    pub sequence: Row,
    pub head: usize,
    /// The entries of the cache that they are, if they are not all in order.
    pub chosen: Option<&'a [f32]>,
    /// No key from here on is needed.
    pub end: usize,
}

impl Pages<'_> {
    /// The nth page, which stays valid until `room` is used again.
    ///
    /// # Safety
    /// As for [`super::run`], and a row of the sequence sees a key of that page and the one before `end`.
    #[inline(always)]
    pub unsafe fn open(&self, nth: usize, room: &mut PageRoom) -> Page {
        let cache = self.launch.cache;
        let PageRoom { gathered, latent_values, expanded } = room;
        let first_position = nth * cache.page;
        let slots = (self.end - first_position).min(cache.page).next_multiple_of(STRIP);
        // SAFETY: the sequence has the pages of the keys that its rows see.
        let mut floats = unsafe {
            match self.chosen {
                Some(chosen) => self.gather(&chosen[first_position..], slots, gathered),
                None => self.stored(nth),
            }
        };
        if cache.kv == Kv::Q8 {
            expanded.resize(cache.head_elements(), 0);
            crate::kv::expand(&cache, floats, slots, expanded);
            floats = bytemuck::cast_slice(expanded);
        }
        let column_bytes = cache.kv.float().bytes() * cache.page;
        let (keys, mut values) = floats.split_at(column_bytes * cache.padded_key_width());
        if cache.latent_width > 0 {
            latent_values.resize(column_bytes * cache.padded_read_width() / 4, 0);
            pages::latent_values(&cache, keys, slots, bytemuck::cast_slice_mut(latent_values));
            values = bytemuck::cast_slice(latent_values);
        }

        let has_next = self.chosen.is_none() && first_position + cache.page < self.end;
        // SAFETY: that page is between two that the sequence has.
        let next = if has_next { unsafe { self.stored(nth + 1) } } else { floats };
        // In an 8-bit or latent cache, the keys' prefetch alone takes about the whole head.
        let next_values = next.get(keys.len()..).filter(|stored| stored.len() >= values.len()).unwrap_or(values);
        Page {
            keys: keys.as_ptr(),
            values: values.as_ptr(),
            first_position,
            slots,
            next_keys: next.as_ptr(),
            next_values: next_values.as_ptr(),
        }
    }

    /// Lists the entry of the cache that each slot of a page has.
    #[inline(always)]
    pub fn entries(&self, page: Page, entries: &mut Vec<f32>) {
        let entry = |place: usize| self.chosen.and_then(|chosen| chosen.get(place).copied()).unwrap_or(place as f32);
        entries.clear();
        entries.extend((page.first_position..page.first_position + page.slots).map(entry));
    }

    /// The head's part of the sequence's nth page.
    ///
    /// # Safety
    /// As for [`super::run`], and the sequence has that page.
    #[inline(always)]
    unsafe fn stored<'p>(&self, nth: usize) -> &'p [u8] {
        let Launch { attend, call, cache, .. } = self.launch;
        let found = call.table.page(&self.sequence, nth, cache.pool, cache.pools);
        let start =
            call.address(attend.cache).wrapping_add(found * cache.page_bytes() + self.head * cache.head_bytes());
        // SAFETY: the cache has this page, and no launch writes it now.
        unsafe { std::slice::from_raw_parts(start, cache.head_bytes()) }
    }

    /// Copies some entries into a page, and the last of them again until it has so many `slots`.
    ///
    /// # Safety
    /// As for [`super::run`].
    #[inline(always)]
    unsafe fn gather<'p>(&self, entries: &[f32], slots: usize, gathered: &'p mut Vec<u32>) -> &'p [u8] {
        let cache = self.launch.cache;
        let newest = self.sequence.keys(cache.every, None, 0).end - 1;
        gathered.resize(cache.head_bytes() / 4, 0);
        for slot in 0..slots {
            let entry = (entries[slot.min(entries.len() - 1)] as usize).min(newest);
            // SAFETY: the row sees this entry, so the sequence has its page.
            let from = Slot { head: unsafe { self.stored(entry / cache.page) }, slot: entry % cache.page };
            pages::copy_slot(&cache, from, Slot { head: bytemuck::cast_slice_mut(gathered), slot });
        }
        bytemuck::cast_slice(gathered)
    }
}
