//! Runs verified tapes on any device. A tape is bound at load or on first use: its kernels compiled, its buffers turned into
//! addresses, and its launches captured. After that a pass looks no name up.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use hipc_ir::format::Weights;
use hipc_ir::table::Table;
use hipc_ir::tape::{Key, Place, Verified, Work};

use super::graphs::{Captured, GraphBudget};
use super::side::Side;
use super::{Executor, Launching, Output, Staged, StateSize};
use crate::device::{Address, Bound, Command, Device};
use crate::fit::{Fit, Share};
use crate::state::Fork;
use crate::{Compiler, Error, Overlap, Probe, Progress, Result, Settings, Span, probe};

pub(crate) struct TapeExecutor {
    // Fields drop in this order, and a device must outlive its graphs.
    chains: HashMap<Vec<Staged>, Captured>,
    pub(super) bound: HashMap<Key, BoundTape>,
    /// The tape's own device, and then the host if it runs any launch of a GPU's tape.
    pub(super) sides: Vec<Side>,
    pub(super) compiler: Compiler,
    settings: Settings,
    launching: Launching,
    graphs: GraphBudget,
    chain: Vec<Staged>,
    last: Option<Key>,
    /// What is on its way from one side to the other.
    passing: Vec<u8>,
}

pub(super) struct BoundTape {
    stretches: Vec<Stretch>,
    pub addresses: Vec<Address>,
    tape: Verified,
}

/// Launches that one side runs without a break, or a single transfer to that side.
struct Stretch {
    graph: Option<Captured>,
    /// Empty for a transfer.
    launches: Vec<Bound>,
    side: usize,
    /// The first one's place in the tape.
    first: usize,
}

impl TapeExecutor {
    /// Loads the weights. It must be furnished before it runs. Its graphs may have `graph_nodes` commands in all.
    pub fn new(
        devices: Vec<Box<dyn Device>>,
        fit: &Fit,
        weights: &Arc<dyn Weights>,
        settings: &Settings,
        graph_nodes: usize,
        progress: Progress,
    ) -> Result<Self> {
        let mut sides = Vec::new();
        for (device, share) in devices.into_iter().zip(&fit.shares) {
            let mut side = Side::new(device, weights.clone());
            side.load(&share.packed, settings.threads, progress)?;
            sides.push(side);
        }
        Ok(Self {
            chains: HashMap::new(),
            bound: HashMap::new(),
            sides,
            compiler: fit.compiler.clone(),
            settings: settings.clone(),
            launching: Launching::asked(settings, fit.compiler.options.target),
            graphs: GraphBudget::new(graph_nodes),
            chain: Vec::new(),
            last: None,
            passing: Vec::new(),
        })
    }

    /// Gives each side new caches, states and a row table.
    pub fn furnish(&mut self, shares: &[Share], size: &StateSize) -> Result<()> {
        self.unbind();
        self.sides.iter_mut().zip(shares).try_for_each(|(side, share)| side.furnish(share, size))
    }

    pub fn set_launching(&mut self, launching: Launching) {
        self.unbind();
        self.launching = launching;
    }

    fn unbind(&mut self) {
        self.chains.clear();
        self.bound.clear();
    }

    pub fn compile(&mut self, tape: &Verified) -> Result<()> {
        for (at, side) in self.sides.iter_mut().enumerate() {
            side.compile(tape.kernels.iter().filter(|kernel| usize::from(kernel.on_host) == at))?;
        }
        Ok(())
    }

    /// If they need a larger arena, all that was bound before is dropped.
    pub fn bind_all(&mut self, tapes: Vec<Verified>) -> Result<()> {
        let Some(arena_bytes) = tapes.iter().map(|tape| tape.arena_bytes).max() else { return Ok(()) };
        if self.sides.iter().any(|side| side.arena_bytes() < Some(arena_bytes)) {
            self.unbind();
            self.sides.iter_mut().try_for_each(|side| side.replace_arena(arena_bytes))?;
        }
        tapes.into_iter().try_for_each(|tape| self.bind(tape))
    }

    /// Captures commands of the GPU, if its graphs have memory for them. To make room, all chains are dropped, and are
    /// captured again as needed.
    ///
    /// # Safety
    /// As for [`Device::capture`].
    unsafe fn capture(&mut self, commands: &[Command]) -> Result<Option<Captured>> {
        // SAFETY: the caller vouches for the commands.
        unsafe { self.graphs.capture(&mut *self.sides[0].device, commands, || self.chains.clear()) }
    }

    /// Whether any launches that could have been captured were not.
    pub fn has_lacked_graph_memory(&self) -> bool {
        self.graphs.has_run_out
    }

    /// Runs one launch of a bound tape.
    ///
    /// # Safety
    /// The devices have this table, which fits the tape and their caches, and the launches before this one have run.
    pub(super) unsafe fn launch_one(&mut self, key: Key, at: usize, table: Table) -> Result<()> {
        let bound = &self.bound[&key];
        let stretch = bound.stretches.iter().rfind(|stretch| stretch.first <= at).expect("the first starts at 0");
        // SAFETY: the tape is verified and bound to live memory, and the caller vouches for the table.
        unsafe {
            match stretch.launches.get(at - stretch.first) {
                Some(launch) => self.sides[stretch.side].device.launch(launch, table),
                None => bound.transfer(stretch, &mut self.sides, table, &mut self.passing),
            }
        }
    }

    /// The arenas are large enough for the tape.
    fn bind(&mut self, tape: Verified) -> Result<()> {
        self.compile(&tape)?;
        let graph = &self.compiler.graph;
        let addresses =
            tape.buffers.iter().map(|buffer| self.sides[usize::from(buffer.on_host)].address(graph, buffer));
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        let mut stretches = Vec::new();
        let mut first = 0;
        let kind = |launch: &hipc_ir::tape::Launch| {
            let kernel = &tape.kernels[launch.kernel];
            (usize::from(kernel.on_host), matches!(kernel.work, Work::Transfer { .. }))
        };
        for run in tape.launches.chunk_by(|a, b| kind(a) == kind(b) && !kind(a).1) {
            let (side, transfer) = kind(&run[0]);
            let bound = run.iter().filter(|_| !transfer).map(|launch| self.sides[side].bind(&tape, launch, &addresses));
            let overlap = self.launching.overlap;
            let launches = Vec::from_iter(bound.map(|launch| Bound { overlaps: launch.overlaps && overlap, ..launch }));
            // A library call takes its row count from the host, which a graph would freeze. Such tapes have few, long launches.
            let calls_library = run.iter().any(|launch| matches!(tape.kernels[launch.kernel].work, Work::Gemm { .. }));
            let graph = if self.launching.graphs && side == 0 && !transfer && !calls_library {
                let commands = Vec::from_iter(launches.iter().cloned().map(Command::Launch));
                // SAFETY: the launches are a verified tape's, with its buffers' addresses, and the graph is dropped with them.
                unsafe { self.capture(&commands)? }
            } else {
                None
            };
            stretches.push(Stretch { graph, launches, side, first });
            first += run.len();
        }
        self.bound.insert(tape.key, BoundTape { stretches, addresses, tape });
        Ok(())
    }
}

impl BoundTape {
    /// # Safety
    /// The tape is bound to live memory of these sides, and the table has no more rows than its key.
    unsafe fn transfer(
        &self,
        stretch: &Stretch,
        sides: &mut [Side],
        table: Table,
        passing: &mut Vec<u8>,
    ) -> Result<()> {
        let launch = &self.tape.launches[stretch.first];
        let kernel = &self.tape.kernels[launch.kernel];
        let Work::Transfer { input, output } = kernel.work else { unreachable!("only a transfer is not bound") };
        passing.resize(kernel.domain.count(table.header()) * kernel.form(input).row_bytes(), 0);
        // SAFETY: the verifier has matched both buffers to the kernel's form and rows, one on each side.
        unsafe {
            sides[1 - stretch.side].device.download(self.addresses[launch.args[input].0], passing)?;
            sides[stretch.side].device.upload(self.addresses[launch.args[output].0], passing)
        }
    }

    /// Fills the scratch buffers with NaN that no launch after `at` reads.
    ///
    /// # Safety
    /// The tape is bound to live memory of these sides.
    unsafe fn poison(&self, at: usize, lifetimes: &[Option<(usize, usize)>], sides: &mut [Side]) -> Result<()> {
        for ((buffer, &address), life) in self.tape.buffers.iter().zip(&self.addresses).zip(lifetimes) {
            if let (Place::Arena(_), Some(bytes), true) =
                (buffer.place, buffer.bytes(), life.is_some_and(|life| life.1 == at))
            {
                // SAFETY: the buffer has these bytes.
                unsafe { sides[usize::from(buffer.on_host)].device.fill(address, bytes as usize, 0xff)? };
            }
        }
        Ok(())
    }
}

impl Executor for TapeExecutor {
    fn prepare(&mut self, keys: &[Key]) -> Result<()> {
        while let Some(&key) = keys.iter().find(|key| !self.bound.contains_key(key)) {
            let started = Instant::now();
            self.bind_all(vec![self.compiler.tape(key)?])?;
            tracing::info!("bound the tape for {key:?} in {:.0?}", started.elapsed());
        }
        Ok(())
    }

    fn ready_keys(&self) -> Vec<Key> {
        self.bound.keys().copied().collect()
    }

    fn prepare_chain(&mut self, passes: &[Staged]) -> Result<bool> {
        let whole = |key: &Key| matches!(&self.bound[key].stretches[..], [Stretch { graph: Some(_), .. }]);
        if !passes.iter().all(|pass| whole(&pass.0)) {
            return Ok(false);
        }
        passes.clone_into(&mut self.chain);
        if self.chains.contains_key(passes) {
            return Ok(true);
        }
        let side = &self.sides[0];
        let mut commands = Vec::new();
        for (key, words) in passes {
            commands.push(Command::Copy {
                from: side.table_at(words),
                to: side.table_at(&(0..words.len())),
                bytes: 4 * words.len(),
            });
            commands.extend(self.bound[key].stretches[0].launches.iter().cloned().map(Command::Launch));
        }
        // SAFETY: each copy is inside the table, from past its rows. The launches are bound, and the graph is dropped with them.
        let graph = unsafe { self.capture(&commands)? };
        Ok(graph.map(|graph| self.chains.insert(passes.to_vec(), graph)).is_some())
    }

    fn update(&mut self, table: Table, changed: &[Range<usize>], fresh: &[(usize, usize)]) -> Result<()> {
        self.sides.iter_mut().try_for_each(|side| side.update(table, changed, fresh))
    }

    fn run(&mut self, key: Key, table: Table, mut probe: Probe) -> Result<()> {
        assert!(table.header().rows as usize <= key.rows && table.header().wanted as usize <= key.logit_rows);
        let bound = &self.bound[&key];
        let origin = Instant::now();
        let lifetimes = if self.settings.poison { bound.tape.lifetimes() } else { Vec::new() };
        self.last = Some(key);
        if self.settings.overlap == Overlap::Stressed {
            self.sides[0].spoil_arena()?;
        }
        for stretch in &bound.stretches {
            let start = origin.elapsed().as_secs_f64();
            let mut spans = Vec::new();
            // SAFETY: the tape is verified and bound to live memory. The table has no more rows than its key, and the
            // engine's state gives each row pages of its pools.
            unsafe {
                match (&mut probe, &stretch.graph) {
                    _ if stretch.launches.is_empty() => {
                        bound.transfer(stretch, &mut self.sides, table, &mut self.passing)?;
                        spans.push(Span { start: 0.0, end: origin.elapsed().as_secs_f64() - start });
                    }
                    (Probe::None, Some(captured)) => self.sides[stretch.side].device.replay(&captured.graph)?,
                    (Probe::Times(_), _) => {
                        self.sides[stretch.side].device.time(&stretch.launches, table, &mut spans)?
                    }
                    (probe, _) => {
                        for (at, launch) in (stretch.first..).zip(&stretch.launches) {
                            let device = &mut *self.sides[stretch.side].device;
                            device.launch(launch, table)?;
                            if let Probe::Values(visit) = probe {
                                probe::visit_launch(device, &bound.tape, at, &bound.addresses, table, visit)?;
                            }
                            bound.poison(at, &lifetimes, &mut self.sides)?;
                        }
                    }
                }
            }
            if let Probe::Times(all) = &mut probe {
                all.extend(spans.iter().map(|span| Span { start: start + span.start, end: start + span.end }));
            }
        }
        Ok(())
    }

    fn run_chain(&mut self, at: usize, out: &mut [u32]) -> Result<()> {
        let side = &mut self.sides[0];
        let words = at..at + out.len();
        let from = side.table_at(&words);
        self.last = self.chain.last().map(|pass| pass.0);
        // SAFETY: the graph's tapes are still bound, the staged rows fit their keys, and the table has these words.
        unsafe {
            side.device.replay(&self.chains[&self.chain].graph)?;
            side.device.download(from, bytemuck::cast_slice_mut(out))
        }
    }

    fn bandwidth(&mut self) -> Result<Option<f64>> {
        // No one limit holds for two devices.
        if let [side] = &mut self.sides[..] { side.bandwidth().map(Some) } else { Ok(None) }
    }

    fn peak(&self, integers: bool) -> Option<f64> {
        if let [side] = &self.sides[..] { side.device.peak(integers) } else { None }
    }

    fn fork(&mut self, fork: &Fork) -> Result<()> {
        self.sides.iter_mut().try_for_each(|side| side.fork(fork))
    }

    fn read(&mut self, output: Output, out: &mut [u32]) -> Result<()> {
        let BoundTape { tape, addresses, .. } =
            self.last.and_then(|key| self.bound.get(&key)).ok_or_else(|| Error::Usage("no step has run".into()))?;
        let id = match output {
            Output::Tokens => tape.tokens,
            Output::Logits => tape.logits,
            Output::Hidden(layer) => tape.hidden[layer],
        };
        assert!(tape.buffers[id].bytes() >= Some(4 * out.len() as u64));
        let device = &mut self.sides[usize::from(tape.buffers[id].on_host)].device;
        // SAFETY: the buffer is that long.
        unsafe { device.download(addresses[id.0], bytemuck::cast_slice_mut(out)) }
    }
}
