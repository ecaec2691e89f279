//! One device with its share of a model: weights, caches, states, scratch and compiled kernels.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hipc_ir::TensorId;
use hipc_ir::format::Weights;
use hipc_ir::graph::Graph;
use hipc_ir::table::Table;
use hipc_ir::tape::{ALIGNMENT, Buffer, Constant, Kernel, Launch, Place, Tape, Type, Words, Work};
use hipc_kernels::cuda::Tuning;
use hipc_kernels::layout::Layout;
use rayon::prelude::*;

use super::StateSize;
use crate::device::{Address, Bound, Device, Memory, Module, Upload};
use crate::fit::Share;
use crate::state::{Bank, Fork, FreshPage, PageCopy, Slot};
use crate::{Error, Portion, Progress, Result, Stage, size};

/// Weights are packed in pieces of about this size, and go to a GPU in uploads of about that.
const PIECE_BYTES: usize = 1 << 20;
const UPLOAD_BYTES: usize = 64 << 20;
/// Enough to measure bandwidth by, and far more than any cache holds.
const STREAMED_BYTES: usize = 2 << 30;

/// A device, with all that one model keeps on it.
pub(super) struct LoadedDevice {
    // Fields drop in this order, and the device must outlive what it has made.
    modules: HashMap<Kernel, Module>,
    /// The address of everything outside the arena, and the memory behind it.
    places: HashMap<(Place, usize), Address>,
    /// Weights and constants.
    memory: Vec<Box<dyn Memory>>,
    /// The row table, caches, states and counters.
    furniture: Vec<Box<dyn Memory>>,
    /// The one allocation of all packed matrices.
    packed: Region,
    arena: Option<Arena>,
    /// The device's own copy of the row table, unless it reads the host's.
    table: Option<Region>,
    caches: Vec<Pages>,
    /// For each state, the first sequence's part. The others follow it.
    states: Vec<Region>,
    weights: Arc<dyn Weights>,
    pub device: Box<dyn Device>,
}

/// Bytes of a device's memory.
#[derive(Clone, Copy, Default)]
struct Region {
    address: Address,
    bytes: usize,
}

impl Region {
    /// The start of one in a row of equal regions, of which this is the first.
    fn nth(self, nth: usize) -> Address {
        self.address + (nth * self.bytes) as u64
    }
}

/// The pages of one cache.
struct Pages {
    pool: usize,
    first: Region,
}

/// The scratch that all tapes share.
struct Arena {
    memory: Box<dyn Memory>,
    bytes: u64,
}

/// How long a device keeps an allocation.
#[derive(Clone, Copy, PartialEq)]
enum Kept {
    Always,
    /// Until the device is furnished again.
    WithFurniture,
}

impl Kept {
    fn of(place: Place) -> Self {
        match place {
            Place::Weight(_) | Place::Constant(_) => Kept::Always,
            _ => Kept::WithFurniture,
        }
    }
}

impl LoadedDevice {
    pub fn new(device: Box<dyn Device>, weights: Arc<dyn Weights>) -> Self {
        Self {
            modules: HashMap::new(),
            places: HashMap::new(),
            memory: Vec::new(),
            furniture: Vec::new(),
            packed: Region::default(),
            arena: None,
            table: None,
            caches: Vec::new(),
            states: Vec::new(),
            weights,
            device,
        }
    }

    /// Makes room for the row table, the caches and the states, in place of all but the weights and constants. After this,
    /// the addresses in every bound tape are stale.
    pub fn furnish(&mut self, share: &Share, size: &StateSize) -> Result<()> {
        self.places.retain(|(place, _), _| Kept::of(*place) == Kept::Always);
        self.furniture.clear();
        self.caches.clear();
        self.states.clear();
        self.arena = None;
        self.table = None;
        if !share.target.is_host() {
            let bytes = 4 * size.table_words;
            self.table = Some(Region { address: self.allocate(bytes, Kept::WithFurniture)?, bytes });
        }
        for (&id, shape) in &share.caches {
            let address = self.allocate(shape.page_bytes() * size.pool_pages[shape.pool], Kept::WithFurniture)?;
            self.caches.push(Pages { pool: shape.pool, first: Region { address, bytes: shape.page_bytes() } });
            self.places.insert((Place::Cache(id), 0), address);
        }
        for (&later, &owner) in &share.reused_caches {
            self.places.insert((Place::Cache(later), 0), self.places[&(Place::Cache(owner), 0)]);
        }
        for (&id, state) in &share.states {
            let address = self.allocate(4 * state.floats * size.sequences, Kept::WithFurniture)?;
            self.states.push(Region { address, bytes: 4 * state.floats });
            self.places.insert((Place::State(id), 0), address);
        }
        Ok(())
    }

    fn allocate(&mut self, bytes: usize, kept: Kept) -> Result<Address> {
        let memory = self.device.allocate(bytes)?;
        let address = memory.address();
        match kept {
            Kept::Always => self.memory.push(memory),
            Kept::WithFurniture => self.furniture.push(memory),
        }
        Ok(address)
    }

    /// Packs the matrices into one allocation: in place where the host can reach it, and otherwise upload by upload.
    pub fn load(&mut self, packed: &BTreeMap<TensorId, Layout>, threads: usize, progress: Progress) -> Result<()> {
        let room = |layout: &Layout| layout.bytes().next_multiple_of(ALIGNMENT as usize);
        let total = packed.values().map(room).sum::<usize>();
        let done = AtomicU64::new(0);
        let mut memory = self.device.allocate(total)?;
        let mut start = 0;
        let mut staging = Vec::new();
        memory.will_stream();
        let workers = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .map_err(|error| Error::Device(error.to_string()))?;
        for (&tensor, layout) in packed {
            let piece = PIECE_BYTES.div_ceil(layout.tile_bytes);
            let weights = &*self.weights;
            let pack = |offset: usize, out: &mut [u8]| {
                workers.install(|| {
                    out.par_chunks_mut(piece * layout.tile_bytes).enumerate().for_each(|(nth, out)| {
                        layout.pack(weights, tensor, offset / layout.tile_bytes + nth * piece, out);
                        let before = done.fetch_add(out.len() as u64, Ordering::Relaxed);
                        progress(Stage::Loading, Portion { done: before + out.len() as u64, total: total as u64 });
                    });
                });
            };
            let upload = UPLOAD_BYTES.next_multiple_of(layout.tile_bytes);
            for (offset, bytes) in
                (0..layout.bytes()).step_by(upload).map(|offset| (offset, upload.min(layout.bytes() - offset)))
            {
                if let Some(host) = memory.in_place() {
                    pack(offset, &mut host[start + offset..][..bytes]);
                    continue;
                }
                staging.clear();
                staging.resize(bytes, 0);
                pack(offset, &mut staging);
                // SAFETY: the allocation has room for every matrix.
                unsafe { self.device.upload(memory.address() + (start + offset) as u64, &staging)? };
            }
            self.places.insert((Place::Weight(tensor), 0), memory.address() + start as u64);
            start += room(layout);
        }
        self.packed = Region { address: memory.address(), bytes: total };
        self.memory.push(memory);
        Ok(())
    }

    pub fn bandwidth(&mut self) -> Result<f64> {
        // SAFETY: these bytes are the allocation of the weights.
        unsafe { self.device.bandwidth(self.packed.address, self.packed.bytes.min(STREAMED_BYTES)) }
    }

    pub fn arena_bytes(&self) -> Option<u64> {
        self.arena.as_ref().map(|arena| arena.bytes)
    }

    /// The address of these bytes in the arena.
    pub fn arena_at(&self, bytes: &Range<u64>) -> Address {
        let arena = self.arena.as_ref().filter(|arena| bytes.end <= arena.bytes).expect("the arena has these bytes");
        arena.memory.address() + bytes.start
    }

    /// Tapes share one arena. After this, the addresses in every bound tape are stale.
    pub fn replace_arena(&mut self, bytes: u64) -> Result<()> {
        self.arena = None;
        if bytes > self.device.available_bytes()? {
            let name = self.device.description().name;
            return Err(Error::Device(format!(
                "this batch needs {} of scratch, which {name} does not have",
                size(bytes)
            )));
        }
        let mut arena = self.device.allocate(bytes as usize)?;
        arena.will_stream();
        self.arena = Some(Arena { memory: arena, bytes });
        Ok(())
    }

    /// Fills the arena with NaN.
    pub fn spoil_arena(&mut self) -> Result<()> {
        let Some(arena) = &self.arena else { return Ok(()) };
        // SAFETY: the arena has these bytes.
        unsafe { self.device.fill(arena.memory.address(), arena.bytes as usize, 0xff) }
    }

    /// The arena is large enough for the buffer's tape.
    pub fn address(&mut self, graph: &Graph, buffer: &Buffer) -> Result<Address> {
        let (place, words) = match (buffer.place, buffer.ty) {
            (Place::Arena(offset), _) => {
                return Ok(self.arena.as_ref().expect("it has an arena").memory.address() + offset);
            }
            (place, Type::Words(Words(words)) | Type::Constant(Constant(words))) => (place, words),
            // A table that the CPU only looks up has no address.
            (place, _) => return Ok(self.places.get(&(place, 0)).copied().unwrap_or(0)),
        };
        if let Some(&known) = self.places.get(&(place, words)) {
            return Ok(known);
        }
        let address = self.allocate(4 * words, Kept::of(place))?;
        if let Place::Constant(node) = place {
            let values = graph.fold(node, &|tensor| {
                let values = self.weights.values(tensor, &graph.tensors[tensor]);
                self.weights.release(tensor, 0..graph.tensors[tensor].rows());
                values
            });
            // SAFETY: the allocation has a word for each value.
            unsafe { self.device.upload(address, bytemuck::cast_slice(&values))? };
        }
        Ok(*self.places.entry((place, words)).or_insert(address))
    }

    /// Forgets its compiled kernels, which the next tapes compile again.
    pub fn tune(&mut self, tuning: Tuning) {
        self.modules.clear();
        self.device.tune(tuning);
    }

    pub fn compile<'a>(&mut self, kernels: impl Iterator<Item = &'a Kernel>) -> Result<()> {
        let is_new = |kernel: &&Kernel| !matches!(kernel.work, Work::Transfer(_)) && !self.modules.contains_key(kernel);
        let new: Vec<_> = kernels.filter(is_new).collect();
        let compiled = self.device.compile(&new)?;
        self.modules.extend(new.into_iter().cloned().zip(compiled));
        Ok(())
    }

    /// The launch's kernel has been compiled.
    pub fn bind(&self, tape: &Tape, launch: &Launch, addresses: &[Address]) -> Bound {
        let args = launch.args.iter().zip(&launch.starts).map(|(arg, &start)| addresses[arg.0] + 4 * start as u64);
        Bound {
            module: self.modules[&tape.kernels[launch.kernel]].clone(),
            args: std::iter::once(self.table.map_or(0, |table| table.address)).chain(args).collect(),
            places: launch.args.iter().map(|&arg| tape.buffers[arg].place).collect(),
            overlaps: launch.overlaps,
        }
    }

    /// The address of these words in a GPU's row table.
    pub fn table_at(&self, words: &Range<usize>) -> Address {
        let table = self.table.filter(|table| 4 * words.end <= table.bytes).expect("the table has these words");
        table.address + 4 * words.start as u64
    }

    /// A device with its own table learns the changed words. The CPU reads the host's table, but multiplies a page's
    /// unwritten values by 0, so those must be finite.
    ///
    /// With `most_pending`, the words are [posted](crate::device::Copies::post).
    pub fn update(
        &mut self,
        table: Table,
        changed: &[Range<usize>],
        fresh: &[FreshPage],
        most_pending: Option<usize>,
    ) -> Result<()> {
        if self.table.is_some() {
            let upload = |words: &Range<usize>| Upload {
                to: self.table_at(words),
                bytes: bytemuck::cast_slice(&table.0[words.clone()]),
            };
            let uploads = Vec::from_iter(changed.iter().map(upload));
            // SAFETY: the table has these words.
            return unsafe {
                match most_pending {
                    Some(most) => self.device.post(&uploads, most),
                    None => uploads.iter().try_for_each(|upload| self.device.upload(upload.to, upload.bytes)),
                }
            };
        }
        for &FreshPage { pool, page } in fresh {
            for cache in self.caches.iter().filter(|cache| cache.pool == pool) {
                // SAFETY: the page is one of this pool's, and each of its caches has them all.
                unsafe { self.device.fill(cache.first.nth(page), cache.first.bytes, 0)? };
            }
        }
        Ok(())
    }

    /// The first slot of a bank, in each cache or state that this device has of it.
    fn regions(&self, bank: Bank) -> Vec<Region> {
        match bank {
            Bank::Pool(pool) => {
                self.caches.iter().filter(|cache| cache.pool == pool).map(|cache| cache.first).collect()
            }
            Bank::States => self.states.clone(),
        }
    }

    pub fn slot_bytes(&self, bank: Bank) -> usize {
        self.regions(bank).iter().map(|region| region.bytes).sum()
    }

    /// Copies its share of a slot to the front of `out`, and gives the rest of that.
    pub fn download<'a>(&mut self, slot: Slot, mut out: &'a mut [u8]) -> Result<&'a mut [u8]> {
        for region in self.regions(slot.bank) {
            let (own, rest) = out.split_at_mut(region.bytes);
            // SAFETY: a slot is a page of its pool or an open sequence, and each region has room for all of those.
            unsafe { self.device.download(region.nth(slot.index), own)? };
            out = rest;
        }
        Ok(out)
    }

    /// Fills its share of a slot from the front of `bytes`, and gives the rest of those.
    pub fn upload<'a>(&mut self, slot: Slot, mut bytes: &'a [u8]) -> Result<&'a [u8]> {
        for region in self.regions(slot.bank) {
            let (own, rest) = bytes.split_at(region.bytes);
            // SAFETY: a slot is a page of its pool or an open sequence, and each region has room for all of those.
            unsafe { self.device.upload(region.nth(slot.index), own)? };
            bytes = rest;
        }
        Ok(bytes)
    }

    pub fn fork(&mut self, fork: &Fork) -> Result<()> {
        for &PageCopy { pool, from, to } in &fork.pages {
            for cache in self.caches.iter().filter(|cache| cache.pool == pool) {
                // SAFETY: these are two different pages of the cache.
                unsafe { self.device.copy(cache.first.nth(from), cache.first.nth(to), cache.first.bytes)? };
            }
        }
        for state in &self.states {
            // SAFETY: these are two different sequences' parts of the state.
            unsafe { self.device.copy(state.nth(fork.from), state.nth(fork.to), state.bytes)? };
        }
        Ok(())
    }
}

impl Drop for LoadedDevice {
    fn drop(&mut self) {
        self.device.wind_down();
    }
}
