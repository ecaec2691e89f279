//! Runs verified tapes on any [`Device`]. A tape is bound on first use: its kernels compiled, its buffers turned into
//! addresses, and its launches captured. After that a step looks nothing up and allocates nothing.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hipc_ir::format::Weights;

use hipc_ir::tape::{ALIGNMENT, Kernel, Key, Place, Tape, Type, Verified, Work};
use hipc_ir::{BufferId, CacheId, StateId, TensorId};
use hipc_kernels::layout::Layout;
use rayon::prelude::*;

use crate::device::{Address, Bound, Device, Memory};
use crate::engine::{Executor, Output, Progress, Step};
use crate::state::Fork;
use crate::{Compiler, Error, Probe, Result, Settings, probe, size};

/// Weights are packed in pieces of about this size, and go to a GPU in batches of about that.
const PIECE_BYTES: usize = 1 << 20;
const BATCH_BYTES: usize = 64 << 20;
/// Enough to measure bandwidth by, and far more than any cache holds.
const STREAMED_BYTES: usize = 2 << 30;

pub(crate) struct TapeExecutor<D: Device> {
    // Fields drop in this order, and the device must outlive what it has made.
    bound: Vec<BoundTape<D>>,
    modules: HashMap<Kernel, Arc<D::Module>>,
    /// The address of everything outside the arena, and the memory behind it.
    places: HashMap<(Place, usize), Address>,
    memory: Vec<D::Memory>,
    weight_bytes: usize,
    arena: Option<(D::Memory, u64)>,
    table: D::Memory,
    table_words: usize,
    /// For each pool, the address and page size of its caches.
    pools: Vec<Vec<(Address, usize)>>,
    /// The address of each state, and its bytes for one sequence.
    states: Vec<(Address, usize)>,
    compiler: Compiler,
    weights: Arc<dyn Weights>,
    settings: Settings,
    /// Which of `bound` ran last.
    last: usize,
    device: D,
}

struct BoundTape<D: Device> {
    graph: Option<D::Graph>,
    launches: Vec<Bound<D::Module>>,
    addresses: Vec<Address>,
    tape: Verified,
}

impl<D: Device> TapeExecutor<D> {
    pub fn new(
        mut device: D,
        compiler: Compiler,
        weights: Arc<dyn Weights>,
        settings: &Settings,
        table_words: usize,
        pool_pages: &[usize],
        progress: Progress,
    ) -> Result<Self> {
        let mut executor = Self {
            bound: Vec::new(),
            modules: HashMap::new(),
            places: HashMap::new(),
            memory: Vec::new(),
            weight_bytes: 0,
            arena: None,
            table: device.allocate(4 * table_words)?,
            table_words,
            pools: vec![Vec::new(); pool_pages.len()],
            states: Vec::new(),
            compiler,
            weights,
            settings: settings.clone(),
            last: 0,
            device,
        };
        // With taps, a tape has every matrix that any other has.
        let packed = executor.compiler.packed(&*executor.compiler.tape(Key::serving(1, 1, true))?);
        executor.load(&packed, progress)?;
        for cache in (0..executor.compiler.graph.caches.len()).map(CacheId) {
            let address = executor.allocate(executor.compiler.cache_bytes(cache, pool_pages))?;
            let shape = executor.compiler.options.cache_shape(&executor.compiler.graph, cache);
            executor.pools[shape.pool].push((address, shape.page_bytes()));
            executor.places.insert((Place::Cache(cache), 0), address);
        }
        for (id, state) in executor.compiler.graph.clone().states.iter().enumerate() {
            let address = executor.allocate(4 * state.floats() * settings.sequences)?;
            executor.states.push((address, 4 * state.floats()));
            executor.places.insert((Place::State(StateId(id)), 0), address);
        }
        Ok(executor)
    }

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        self.memory.push(self.device.allocate(bytes)?);
        Ok(self.memory[self.memory.len() - 1].address())
    }

    /// Packs the matrices into one allocation: in place where the host can reach it, and otherwise in batches.
    fn load(&mut self, packed: &BTreeMap<TensorId, Layout>, progress: Progress) -> Result<()> {
        let room = |layout: &Layout| layout.bytes().next_multiple_of(ALIGNMENT as usize);
        let (total, done) = (packed.values().map(room).sum::<usize>(), AtomicU64::new(0));
        let (mut memory, mut start, mut staging) = (self.device.allocate(total)?, 0, Vec::new());
        memory.will_stream();
        let workers = rayon::ThreadPoolBuilder::new()
            .num_threads(self.settings.threads)
            .build()
            .map_err(|error| Error::Device(error.to_string()))?;
        for (&tensor, layout) in packed {
            let (piece, weights) = (PIECE_BYTES.div_ceil(layout.tile_bytes), &*self.weights);
            let pack = |offset: usize, out: &mut [u8]| {
                workers.install(|| {
                    out.par_chunks_mut(piece * layout.tile_bytes).enumerate().for_each(|(nth, out)| {
                        layout.pack(weights, tensor, offset / layout.tile_bytes + nth * piece, out);
                        progress(done.fetch_add(out.len() as u64, Ordering::Relaxed) + out.len() as u64, total as u64);
                    });
                });
            };
            let batch = BATCH_BYTES.next_multiple_of(layout.tile_bytes);
            for (offset, bytes) in
                (0..layout.bytes()).step_by(batch).map(|offset| (offset, batch.min(layout.bytes() - offset)))
            {
                if let Some(host) = memory.on_host() {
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
        self.memory.push(memory);
        self.weight_bytes = total;
        Ok(())
    }

    fn address(&mut self, tape: &Tape, buffer: BufferId, arena: Address) -> Result<Address> {
        let (place, words) = match (tape.buffers[buffer].place, tape.buffers[buffer].ty) {
            (Place::Arena(offset), _) => return Ok(arena + offset),
            (place, Type::Words(words) | Type::Constant(words)) => (place, words),
            // A table that the CPU only looks up has no address.
            (place, _) => return Ok(self.places.get(&(place, 0)).copied().unwrap_or(0)),
        };
        if let Some(&known) = self.places.get(&(place, words)) {
            return Ok(known);
        }
        let address = self.allocate(4 * words)?;
        if let Place::Constant(node) = place {
            let graph = &self.compiler.graph;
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

    /// Tapes share one arena. When it must grow, the addresses in every bound tape are stale.
    fn arena(&mut self, bytes: u64) -> Result<Address> {
        if let Some((arena, _)) = self.arena.as_ref().filter(|arena| arena.1 >= bytes) {
            return Ok(arena.address());
        }
        self.bound.clear();
        self.arena = None;
        if bytes > self.device.available_bytes()? {
            return Err(Error::Device(format!(
                "this step needs {} of scratch, which {} does not have",
                size(bytes),
                self.device.name()
            )));
        }
        let mut arena = self.device.allocate(bytes as usize)?;
        arena.will_stream();
        Ok(self.arena.insert((arena, bytes)).0.address())
    }

    fn bind(&mut self, key: Key) -> Result<usize> {
        let (started, tape) = (std::time::Instant::now(), self.compiler.tape(key)?);
        let new: Vec<_> = tape.kernels.iter().filter(|kernel| !self.modules.contains_key(kernel)).collect();
        let compiled = self.device.compile(&new)?;
        self.modules.extend(new.into_iter().cloned().zip(compiled.into_iter().map(Arc::new)));
        let arena = self.arena(tape.arena_bytes)?;
        let addresses = (0..tape.buffers.len())
            .map(|buffer| self.address(&tape, BufferId(buffer), arena))
            .collect::<Result<Vec<_>>>()?;
        let modules: Vec<_> = tape.kernels.iter().map(|kernel| &self.modules[kernel]).collect();
        let launches = Vec::from_iter(tape.launches.iter().map(|launch| {
            Bound {
                module: modules[launch.kernel.0].clone(),
                args: std::iter::once(self.table.address())
                    .chain(
                        launch.args.iter().zip(&launch.starts).map(|(arg, &start)| addresses[arg.0] + 4 * start as u64),
                    )
                    .collect(),
                places: launch.args.iter().map(|&arg| tape.buffers[arg].place).collect(),
                overlaps: launch.overlaps,
            }
        }));
        // A library call takes its row count from the host, which a graph would freeze. Such tapes have few, long launches.
        let capturable = self.settings.graphs
            && !self.settings.poison
            && !tape.kernels.iter().any(|kernel| matches!(kernel.work, Work::Gemm { .. }));
        // SAFETY: the launches are a verified tape's, with its buffers' addresses, and the graph is dropped with them.
        let graph = if capturable { unsafe { self.device.capture(&launches)? } } else { None };
        tracing::info!("bound {} launches for {key:?} in {:.0?}", launches.len(), started.elapsed());
        self.bound.push(BoundTape { graph, launches, addresses, tape });
        Ok(self.bound.len() - 1)
    }
}

impl<D: Device> Executor for TapeExecutor<D> {
    fn prepare(&mut self, key: Key) -> Result<()> {
        self.last = self.bound.iter().position(|bound| bound.tape.key == key).map_or_else(|| self.bind(key), Ok)?;
        Ok(())
    }

    fn bandwidth(&mut self) -> Result<Option<f64>> {
        // SAFETY: the first allocation holds the weights.
        unsafe { self.device.bandwidth(self.memory[0].address(), self.weight_bytes.min(STREAMED_BYTES)).map(Some) }
    }

    fn run(&mut self, step: &Step, mut probe: Probe) -> Result<()> {
        let (header, words) = (step.table.header(), step.table.0);
        assert!(
            words.len() == self.table_words
                && header.rows as usize <= step.key.rows
                && header.wanted as usize <= step.key.logit_rows
        );
        for range in step.changed.iter().cloned().filter(|range| !range.is_empty()) {
            // SAFETY: the device's table is as long as the host's.
            unsafe {
                self.device
                    .upload(self.table.address() + 4 * range.start as u64, bytemuck::cast_slice(&words[range]))?
            };
        }
        // The CPU multiplies a page's unwritten values by 0, so they must be finite. A GPU masks them.
        for &(pool, page) in step.fresh.iter().filter(|_| !self.compiler.options.target.is_gpu()) {
            for &(cache, bytes) in &self.pools[pool] {
                // SAFETY: the page is one of this pool's, and each of its caches has them all.
                unsafe { self.device.fill(cache + (page * bytes) as u64, bytes, 0)? };
            }
        }
        let BoundTape { graph, launches, addresses, tape } = &self.bound[self.last];
        assert_eq!(tape.key, step.key);
        let lifetimes = if self.settings.poison { tape.lifetimes() } else { Vec::new() };
        // SAFETY: the tape is verified and bound to live memory. The table has no more rows than its key, and the
        // engine's state gives each row pages of its pools.
        unsafe {
            match (&mut probe, graph) {
                (Probe::None, Some(graph)) => return self.device.replay(graph),
                (Probe::Times(spans), _) => return self.device.time(launches, step.table, spans),
                _ => {}
            }
            for (at, launch) in launches.iter().enumerate() {
                self.device.launch(launch, step.table)?;
                if let Probe::Values(visit) = &mut probe {
                    probe::visit_launch(&mut self.device, tape, at, addresses, step.table, visit)?;
                }
                for (buffer, _) in
                    lifetimes.iter().enumerate().filter(|(_, life)| life.is_some_and(|life| life.1 == at))
                {
                    if let (Place::Arena(_), Some(bytes)) = (tape.buffers[buffer].place, tape.buffers[buffer].bytes()) {
                        self.device.fill(addresses[buffer], bytes as usize, 0xff)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn fork(&mut self, fork: &Fork) -> Result<()> {
        let pages = fork
            .pages
            .iter()
            .flat_map(|&(pool, from, to)| self.pools[pool].iter().map(move |&cache| (cache, from, to)));
        for ((address, bytes), from, to) in pages.chain(self.states.iter().map(|&state| (state, fork.from, fork.to))) {
            // SAFETY: these are two different pages of a cache, or two different sequences' parts of a state.
            unsafe { self.device.copy(address + (from * bytes) as u64, address + (to * bytes) as u64, bytes)? };
        }
        Ok(())
    }

    fn read(&mut self, output: Output, out: &mut [u32]) -> Result<()> {
        let BoundTape { tape, addresses, .. } =
            self.bound.get(self.last).ok_or_else(|| Error::Usage("no step has run".into()))?;
        let buffer = match output {
            Output::Tokens => tape.tokens,
            Output::Logits => tape.logits,
            Output::Hidden(layer) => tape.hidden[layer],
        };
        assert!(tape.buffers[buffer].bytes() >= Some(4 * out.len() as u64));
        // SAFETY: the buffer is that long.
        unsafe { self.device.download(addresses[buffer.0], bytemuck::cast_slice_mut(out)) }
    }
}
