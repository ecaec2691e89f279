//! What a model needs of each device.

mod deal;
mod repeats;
mod search;

use std::collections::BTreeMap;
use std::fmt;

use hipc_ir::graph::{Drafts, Graph, Retention, State};
use hipc_ir::limits::TENTATIVE;
use hipc_ir::tape::{CacheShape, Key, Place, Tape, Type, Work};
use hipc_ir::{CacheId, DeviceId, StateId, TensorId};
use hipc_kernels::Target;
use hipc_kernels::layout::Layout;

pub use repeats::Repeated;
pub(crate) use search::{Found, Search};

use crate::room::Room;
use crate::state::{MOST_LAG, most_wanted, region_words};
use crate::{Compiler, Result, Settings, size};

/// Spare sequences stop here, because every new prompt is compared with each.
const MOST_SEQUENCES: usize = 4096;
/// They take at most one part in so many of the memory that the model leaves.
const SPARE_SHARE: u64 = 4;

/// Bytes of a device's memory.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub weights: u64,
    pub caches: u64,
    pub scratch: u64,
}

impl Footprint {
    pub fn total(&self) -> u64 {
        self.weights.saturating_add(self.caches).saturating_add(self.scratch)
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [total, weights, caches, scratch] = [self.total(), self.weights, self.caches, self.scratch].map(size);
        write!(f, "{total} ({weights} of weights, {caches} of cache, {scratch} of scratch)")
    }
}

/// What one device holds.
#[derive(Clone)]
pub(crate) struct Share {
    pub target: Target,
    /// The CPU looks rows up in the checkpoint itself, so its tables are not among these.
    pub packed: BTreeMap<TensorId, Layout>,
    pub caches: BTreeMap<CacheId, CacheShape>,
    /// The caches that have no memory of their own, each with the one whose memory it takes over.
    pub reused_caches: BTreeMap<CacheId, CacheId>,
    pub states: BTreeMap<StateId, State>,
}

impl Share {
    /// One for each device.
    pub fn empty(compiler: &Compiler) -> Vec<Share> {
        let empty = |target| Share {
            target,
            packed: BTreeMap::new(),
            caches: BTreeMap::new(),
            reused_caches: BTreeMap::new(),
            states: BTreeMap::new(),
        };
        compiler.targets().into_iter().map(empty).collect()
    }

    /// Adds to each share what a tape's launches use there.
    pub fn take_in(shares: &mut [Share], tape: &Tape) {
        for launch in &tape.launches {
            let looks_up = matches!(tape.kernels[launch.kernel].work, Work::Rows(_));
            for buffer in launch.args.iter().map(|&arg| &tape.buffers[arg]) {
                let share = &mut shares[buffer.device.0];
                match (buffer.place, buffer.ty) {
                    (Place::Weight(id), Type::Matrix(matrix)) if !(looks_up && share.target.is_host()) => {
                        _ = share.packed.insert(id, Layout::new(matrix, share.target.order()))
                    }
                    (Place::Cache(id), Type::Cache(shape)) => _ = share.caches.insert(id, shape),
                    (Place::State(id), Type::State(state)) => _ = share.states.insert(id, state),
                    _ => {}
                }
            }
        }
    }

    /// Lets each cache take over the memory of the one before it, where the graph allows. All of an encoder's layers then
    /// have one layer's pages.
    fn reuse_caches(&mut self, graph: &Graph) {
        let all = Vec::from_iter(self.caches.iter().map(|(&id, &shape)| (id, shape)));
        for (&(earlier, earlier_shape), &(later, later_shape)) in all.iter().zip(all.iter().skip(1)) {
            if earlier_shape == later_shape && graph.may_take_over(later, earlier) {
                let owner = self.reused_caches.get(&earlier).copied().unwrap_or(earlier);
                self.reused_caches.insert(later, owner);
                self.caches.remove(&later);
            }
        }
    }
}

/// A model with its placement and its cache sized, so that each device can hold its share.
#[derive(Clone)]
pub(crate) struct Fit {
    pub compiler: Compiler,
    /// One for each device.
    pub shares: Vec<Share>,
    pub batch_rows: usize,
    /// No more than the cache holds.
    pub context: usize,
    pub pool_pages: Vec<usize>,
    /// With the spare ones.
    pub sequences: usize,
    /// The pages of a pool that has no window.
    cache_pages: usize,
    scratch: u64,
}

impl Compiler {
    /// What one sequence needs of the main device, or of each rank's.
    pub fn footprint(&self, context: usize) -> Result<Footprint> {
        Ok(self.footprints(context)?[DeviceId::MAIN.0])
    }

    /// The same for each card.
    pub fn footprints(&self, context: usize) -> Result<Vec<Footprint>> {
        let fit = self.fit_for_one_sequence(context)?;
        Ok((0..self.card_count()).map(|card| fit.footprint(DeviceId(card))).collect())
    }

    fn fit_for_one_sequence(&self, context: usize) -> Result<Fit> {
        Fit::new(self.clone(), &Settings::new(crate::DeviceKind::Cpu, context), self.batch_rows())
    }
}

impl Fit {
    fn new(compiler: Compiler, settings: &Settings, usual_rows: usize) -> Result<Self> {
        let &Settings { context, sequences, .. } = settings;
        let usual_rows = usual_rows.max(compiler.graph.rows_together(context));
        let batch_rows = settings.batch_rows.unwrap_or(usual_rows).min(context * sequences);
        let mut shares = Share::empty(&compiler);
        // With taps, a tape has every matrix that any other has.
        for key in compiler.with_drafter(Key::serving(1, 1, true)) {
            Share::take_in(&mut shares, &*compiler.tape(key)?);
        }
        shares.iter_mut().for_each(|share| share.reuse_caches(compiler.tape_graph()));
        let wanted = most_wanted(sequences, TENTATIVE);
        let mut largest = compiler.with_drafter(Key::serving(batch_rows, wanted.min(batch_rows), false)).into_iter();
        let scratch = largest.try_fold(0, |most, key| compiler.tape(key).map(|tape| tape.arena_bytes.max(most)))?;
        let pool_pages = Vec::new();
        let mut fit = Self { compiler, shares, batch_rows, context, pool_pages, sequences, cache_pages: 0, scratch };
        fit.size_cache(settings.cache_tokens.unwrap_or(usize::MAX));
        Ok(fit)
    }

    fn size_cache(&mut self, tokens: usize) {
        let page = self.compiler.options.page;
        self.cache_pages = tokens.div_ceil(page).min(self.sequences * self.context.div_ceil(page));
        self.context = self.context.min(self.cache_pages * page);
        self.size_pools();
    }

    /// A windowed pool holds each sequence's window and tentative rows, what a drafter has yet to see, and one batch's rows.
    fn size_pools(&mut self) {
        let graph = &self.compiler.graph;
        let page = self.compiler.options.page;
        let all = self.cache_pages;
        let lags = graph.drafts() == Some(Drafts::Model);
        let beyond = TENTATIVE + if lags { MOST_LAG + TENTATIVE } else { 0 };
        // The first and the last page of a sequence may each be partly used.
        let of_a_sequence = |window: usize| (window + beyond).div_ceil(page) + 2;
        let windowed = |window: usize| self.sequences * of_a_sequence(window) + self.batch_rows.div_ceil(page);
        // A page of a strided cache lasts for more positions, but each sequence may leave one nearly empty.
        let unwindowed = |every: usize| all.div_ceil(every) + self.sequences;
        let pages = |kept: Retention| kept.window.map_or(unwindowed(kept.every), windowed).min(all);
        self.pool_pages = graph.pools().into_iter().map(pages).collect();
    }

    /// Adds sequences while each device has room for their states, their windows and their part of the row table. The
    /// cache's other pages stay as many. `rooms` has one for each device.
    fn add_spare_sequences(&mut self, rooms: &[Room]) {
        let graph = &self.compiler.graph;
        let page = self.compiler.options.page;
        let table_bytes =
            4 * region_words(graph.vocabulary(), self.context.div_ceil(page) * graph.pools().len()) as u64;
        // A sequence that has no page has nothing to keep.
        let most = if graph.caches.is_empty() {
            MOST_SEQUENCES
        } else {
            MOST_SEQUENCES.min(self.sequences + self.cache_pages)
        };
        let mut trial = self.clone();
        let mut fits_with = |sequences: usize| {
            trial.sequences = sequences;
            trial.size_pools();
            rooms.iter().enumerate().all(|(device, room)| {
                let before = self.footprint(DeviceId(device)).total();
                let after =
                    trial.footprint(DeviceId(device)).total() + table_bytes * (sequences - self.sequences) as u64;
                after <= before + room.available.saturating_sub(before) / SPARE_SHARE
            })
        };
        let counts = Vec::from_iter(self.sequences + 1..=most);
        let spare = counts.partition_point(|&sequences| fits_with(sequences));
        if spare > 0 {
            self.sequences += spare;
            self.size_pools();
        }
        tracing::info!("there is room for {spare} more saved prefixes");
    }

    fn footprint(&self, device: DeviceId) -> Footprint {
        let share = &self.shares[device.0];
        let sum =
            |sizes: &mut dyn Iterator<Item = usize>| sizes.fold(0u64, |sum, bytes| sum.saturating_add(bytes as u64));
        let caches = share.caches.values().map(|shape| shape.page_bytes().saturating_mul(self.pool_pages[shape.pool]));
        Footprint {
            weights: sum(&mut share.packed.values().map(Layout::bytes)),
            caches: sum(&mut caches.chain(share.states.values().map(|state| 4 * state.floats * self.sequences))),
            scratch: self.scratch,
        }
    }

    /// The bytes of the caches that are in the host's memory.
    pub fn host_cache_bytes(&self) -> u64 {
        let of_a_rank = self.footprint(DeviceId(self.shares.len() - 1)).caches;
        if self.compiler.uses_host() { self.compiler.options.ranks as u64 * of_a_rank } else { 0 }
    }

    /// All that it takes of its first GPU, or 0 without one.
    pub fn gpu_bytes(&self) -> u64 {
        if self.compiler.target.is_host() { 0 } else { self.footprint(DeviceId::MAIN).total() }
    }

    /// Unless its size was given, halves the cache until the device fits or one full context is left.
    fn squeeze(&mut self, device: DeviceId, available: u64, settings: &Settings) -> bool {
        let mut tokens = self.sequences * self.context;
        while self.footprint(device).total() > available && settings.cache_tokens.is_none() && tokens > self.context {
            tokens = self.context.max(tokens / 2);
            let before = self.pool_pages.clone();
            self.size_cache(tokens);
            self.pool_pages.iter_mut().zip(before).for_each(|(pages, before)| *pages = before.min(*pages));
        }
        self.footprint(device).total() <= available
    }
}
