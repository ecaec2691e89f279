//! What a model needs of each device, and how it is made to fit: a smaller cache first, and then the host's help.

use std::collections::BTreeMap;
use std::fmt;

use hipc_ir::drafter::Drafts;
use hipc_ir::graph::State;
use hipc_ir::limits::TENTATIVE;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::tape::{CacheShape, Key, Place, Tape, Type, Work};
use hipc_ir::{CacheId, StateId, TensorId};
use hipc_kernels::layout::Layout;

use crate::room::Room;
use crate::state::{MOST_LAG, most_wanted};
use crate::{Compiler, Error, Result, Settings, size, warn};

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
#[derive(Default)]
pub(crate) struct Share {
    pub gpu: bool,
    /// The CPU looks rows up in the checkpoint itself, so its tables are not among these.
    pub packed: BTreeMap<TensorId, Layout>,
    pub caches: BTreeMap<CacheId, CacheShape>,
    pub states: BTreeMap<StateId, State>,
}

impl Share {
    /// One for the tape's own device, and then one for the host if it runs part of a GPU's tape.
    pub fn empty(options: &Options) -> Vec<Share> {
        let sides = [false, true].into_iter().take(1 + usize::from(options.is_split()));
        sides.map(|on_host| Share { gpu: options.target.side(on_host).is_gpu(), ..Share::default() }).collect()
    }

    /// Adds to each share what a tape's launches use there.
    pub fn take_in(shares: &mut [Share], tape: &Tape) {
        for launch in &tape.launches {
            let looks_up = matches!(tape.kernels[launch.kernel].work, Work::Rows(_));
            for buffer in launch.args.iter().map(|&arg| &tape.buffers[arg]) {
                let share = &mut shares[usize::from(buffer.on_host)];
                match (buffer.place, buffer.ty) {
                    (Place::Weight(id), Type::Matrix(matrix)) if share.gpu || !looks_up => {
                        _ = share.packed.insert(id, Layout::new(matrix, share.gpu))
                    }
                    (Place::Cache(id), Type::Cache(shape)) => _ = share.caches.insert(id, shape),
                    (Place::State(id), Type::State(state)) => _ = share.states.insert(id, state),
                    _ => {}
                }
            }
        }
    }
}

pub(crate) struct Fit {
    pub compiler: Compiler,
    /// The tape's own device, and then the host if it runs part of a GPU's tape.
    pub shares: Vec<Share>,
    pub batch_rows: usize,
    /// No more than the cache holds.
    pub context: usize,
    pub pool_pages: Vec<usize>,
    sequences: usize,
    scratch: u64,
}

impl Compiler {
    /// What one sequence needs of the tape's own device.
    pub fn footprint(&self, context: usize) -> Result<Footprint> {
        Ok(Fit::new(self.clone(), &Settings::new(crate::DeviceKind::Cpu, context), self.batch_rows())?.footprint(0))
    }
}

impl Fit {
    fn new(compiler: Compiler, settings: &Settings, usual_rows: usize) -> Result<Self> {
        let &Settings { context, sequences, .. } = settings;
        let options = compiler.options;
        let batch_rows = settings.batch_rows.unwrap_or(usual_rows).min(context * sequences);
        let mut shares = Share::empty(&options);
        // With taps, a tape has every matrix that any other has.
        for key in compiler.with_drafter(Key::serving(1, 1, true)) {
            Share::take_in(&mut shares, &*compiler.tape(key)?);
        }
        let wanted = most_wanted(sequences, TENTATIVE);
        let mut largest = compiler.with_drafter(Key::serving(batch_rows, wanted.min(batch_rows), false));
        let scratch = largest.try_fold(0, |most, key| compiler.tape(key).map(|tape| tape.arena_bytes.max(most)))?;
        let mut fit = Self { compiler, shares, batch_rows, context, pool_pages: Vec::new(), sequences, scratch };
        fit.size_cache(settings.cache_tokens.unwrap_or(usize::MAX));
        Ok(fit)
    }

    /// A windowed pool holds each sequence's window and tentative rows, what a drafter has yet to see, and one step's rows.
    fn size_cache(&mut self, tokens: usize) {
        let graph = &self.compiler.graph;
        let page = self.compiler.options.page;
        let all = tokens.div_ceil(page).min(self.sequences * self.context.div_ceil(page));
        let lags = graph.drafter.as_ref().is_some_and(|drafter| drafter.drafts == Drafts::Model);
        let beyond = TENTATIVE + if lags { MOST_LAG + TENTATIVE } else { 0 };
        let windowed =
            |window: usize| self.sequences * ((window + beyond).div_ceil(page) + 2) + self.batch_rows.div_ceil(page);
        self.pool_pages =
            Options::pools(graph).into_iter().map(|window| window.map_or(all, windowed).min(all)).collect();
        self.context = self.context.min(all * page);
    }

    fn footprint(&self, side: usize) -> Footprint {
        let share = &self.shares[side];
        let sum =
            |sizes: &mut dyn Iterator<Item = usize>| sizes.fold(0u64, |sum, bytes| sum.saturating_add(bytes as u64));
        let caches = share.caches.values().map(|shape| shape.page_bytes().saturating_mul(self.pool_pages[shape.pool]));
        Footprint {
            weights: sum(&mut share.packed.values().map(Layout::bytes)),
            caches: sum(&mut caches.chain(share.states.values().map(|state| 4 * state.floats() * self.sequences))),
            scratch: self.scratch,
        }
    }

    /// Unless its size was given, halves the cache until the side fits or one full context is left.
    fn squeeze(&mut self, side: usize, available: u64, settings: &Settings) -> bool {
        let mut tokens = self.sequences * self.context;
        while self.footprint(side).total() > available && settings.cache_tokens.is_none() && tokens > self.context {
            tokens = self.context.max(tokens / 2);
            let before = self.pool_pages.clone();
            self.size_cache(tokens);
            self.pool_pages.iter_mut().zip(before).for_each(|(pages, before)| *pages = before.min(*pages));
        }
        self.footprint(side).total() <= available
    }

    /// Refuses a model that cannot be made to fit.
    pub fn find(compiler: &Compiler, settings: &Settings, usual_rows: usize, room: &Room) -> Result<Self> {
        let asked = compiler.options.placement;
        let layers = compiler.graph.hidden.len();
        let placed = |placement: Placement| -> Result<(Fit, bool)> {
            let mut compiler = compiler.clone();
            compiler.options.placement = placement;
            let mut fit = Self::new(compiler, settings, usual_rows)?;
            let fits = fit.squeeze(0, room.available, settings);
            Ok((fit, fits))
        };
        let (mut fit, mut fits) = placed(asked)?;
        let whole = fit.footprint(0);
        if !fits && compiler.options.target.is_gpu() && settings.lowering.placement.gpu_layers.is_none() {
            let tables = Placement { host_tables: true, ..asked };
            let experts = Placement { host_experts: true, ..tables }.for_graph(&compiler.graph);
            for placement in [tables, experts] {
                (fit, fits) = if fits { (fit, fits) } else { placed(placement)? };
            }
            // The most layers that fit, by halves.
            let mut low = 0;
            let mut high = if fits { 0 } else { layers };
            while low < high {
                let middle = (low + high) / 2;
                let found = placed(Placement { gpu_layers: Some(middle), ..experts })?;
                (low, high) = if found.1 { (middle + 1, high) } else { (low, middle) };
                (fit, fits) = if found.1 || !fits { found } else { (fit, fits) };
            }
            if !fits {
                return Err(Error::Memory { needed: whole, room: room.to_string() });
            }
        }
        fit.settle_in(0, room, settings)?;
        if fit.shares.len() > 1 {
            fit.settle_in(1, &room.beside(fit.footprint(0).total()), settings)?;
        }
        let chosen = fit.compiler.options.placement;
        if chosen != asked {
            warn(format_args!("the model needs {}, and {room}: it runs with {chosen}", size(whole.total())));
        }
        Ok(fit)
    }

    fn settle_in(&mut self, side: usize, room: &Room, settings: &Settings) -> Result<()> {
        if !self.squeeze(side, room.available, settings) {
            return Err(Error::Memory { needed: self.footprint(side), room: room.to_string() });
        }
        tracing::info!("{} will hold {}", room.name, self.footprint(side));
        Ok(())
    }
}
