//! Runs verified tapes on any device. A tape is bound at load or on first use: its kernels compiled, its buffers turned into
//! addresses, and its launches captured. After that a forward looks no name up.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use hipc_ir::DeviceId;
use hipc_ir::format::Weights;
use hipc_ir::table::{Header, Table};
use hipc_ir::tape::{Key, Launch, Tape, Verified, Work};
use hipc_kernels::cuda::Tuning;

use super::bound::{BoundTape, Machine, Stretch, StretchWork};
use super::graphs::{Captured, GraphBudget};
use super::loaded::LoadedDevice;
use super::{Executor, Launching, Output, Staged, StateSize};
use crate::device::{Address, Bound, Command, Device, Seat};
use crate::fit::{Fit, Share};
use crate::state::{Bank, Fork, FreshPage, Slot};
use crate::{Compiler, Error, Overlap, Probe, Progress, Result, Settings};

/// The executor for every device but the reference.
pub(crate) struct TapeExecutor {
    // Fields drop in this order, and a device must outlive its graphs.
    chains: HashMap<Vec<Staged>, Captured>,
    pub(super) bound: HashMap<Key, BoundTape>,
    /// By [`DeviceId`].
    pub(super) devices: Vec<LoadedDevice>,
    pub(super) compiler: Compiler,
    settings: Settings,
    launching: Launching,
    /// One for each card. The host captures nothing.
    graphs: Vec<GraphBudget>,
    captures_library: bool,
    /// The chain that was prepared last, and the key of the forward that ran last.
    chain: Vec<Staged>,
    last: Option<Key>,
    /// What is on its way from one device to another.
    in_transit: Vec<u8>,
}

impl TapeExecutor {
    /// Loads the weights. It must be furnished before it runs. Each card's graphs may have its `graph_nodes` commands in all.
    pub fn new(
        devices: Vec<Box<dyn Device>>,
        fit: &Fit,
        weights: &Arc<dyn Weights>,
        settings: &Settings,
        graph_nodes: &[usize],
        progress: Progress,
    ) -> Result<Self> {
        let cards = &devices[..fit.compiler.card_count()];
        // Such a capture comes in the middle of a forward, where ranks could not agree on whether it had room.
        let captures_library =
            fit.compiler.sharded.is_none() && cards.iter().all(|card| card.description().captures_library);
        let mut devices = Vec::from_iter(devices.into_iter().map(|device| LoadedDevice::new(device, weights.clone())));
        for (device, share) in devices.iter_mut().zip(&fit.shares) {
            device.load(&share.packed, settings.threads, progress)?;
        }
        Ok(Self {
            chains: HashMap::new(),
            bound: HashMap::new(),
            devices,
            compiler: fit.compiler.clone(),
            settings: settings.clone(),
            launching: Launching::asked(settings, &fit.compiler),
            graphs: graph_nodes.iter().map(|&nodes| GraphBudget::new(nodes)).collect(),
            captures_library,
            chain: Vec::new(),
            last: None,
            in_transit: Vec::new(),
        })
    }

    /// Gives each device new caches, states and a row table.
    pub fn furnish(&mut self, shares: &[Share], size: &StateSize) -> Result<()> {
        self.unbind();
        self.devices.iter_mut().zip(shares).try_for_each(|(loaded, share)| loaded.furnish(share, size))
    }

    pub fn set_launching(&mut self, launching: Launching) {
        self.unbind();
        self.launching = launching;
    }

    pub fn launching(&self) -> Launching {
        self.launching
    }

    pub fn main_device(&self) -> &dyn Device {
        &*self.devices[DeviceId::MAIN.0].device
    }

    /// Makes the main device a rank of a team.
    pub fn join(&mut self, seat: Seat) -> Result<()> {
        self.unbind();
        self.devices[DeviceId::MAIN.0].device.join(seat)
    }

    /// Waits for all devices, in order, so that one which has failed is met before those that wait for it.
    pub fn wait(&mut self) -> Result<()> {
        for card in 0..self.devices.len() {
            self.devices[card].device.wait().map_err(|error| self.blame(card, error))?;
        }
        Ok(())
    }

    /// Names the card, if there are several.
    fn blame(&self, card: usize, error: Error) -> Error {
        match self.compiler.cards.get(card) {
            Some(card) => error.about_gpu(card.number),
            None => error,
        }
    }

    /// Any call may be the one to meet a crash of earlier work, on any card. A wait finds the card.
    fn trace_to_card(&mut self, error: Error) -> Error {
        if self.compiler.card_count() > 1 { self.wait().err().unwrap_or(error) } else { error }
    }

    pub fn unbind(&mut self) {
        self.chains.clear();
        self.bound.clear();
    }

    pub fn compile(&mut self, tape: &Verified) -> Result<()> {
        for (id, device) in (0..).map(DeviceId).zip(&mut self.devices) {
            device.compile(tape.kernels_on(id).map(|kernel| &tape.kernels[kernel]))?;
        }
        Ok(())
    }

    /// If they need a larger arena, all that was bound before is dropped.
    pub fn make_room(&mut self, tapes: &[Verified]) -> Result<()> {
        let Some(arena_bytes) = tapes.iter().map(|tape| tape.arena_bytes).max() else { return Ok(()) };
        if self.devices.iter().any(|loaded| loaded.arena_bytes() < Some(arena_bytes)) {
            self.unbind();
            self.devices.iter_mut().try_for_each(|loaded| loaded.replace_arena(arena_bytes))?;
        }
        Ok(())
    }

    /// It makes room for them first.
    pub fn bind_all(&mut self, tapes: Vec<Verified>) -> Result<()> {
        self.make_room(&tapes)?;
        tapes.into_iter().try_for_each(|tape| self.bind(tape))
    }

    /// Captures commands of a card, if its graphs have memory for them. To make room, all chains and all graphs that call
    /// a library are dropped, and are captured again as needed.
    ///
    /// # Safety
    /// As for [`Device::capture`].
    unsafe fn capture(&mut self, card: DeviceId, commands: &[Command]) -> Result<Option<Captured>> {
        let make_way = || {
            self.chains.clear();
            self.bound.values_mut().for_each(BoundTape::drop_library_graphs);
        };
        // SAFETY: the caller vouches for the commands.
        unsafe { self.graphs[card.0].capture(&mut *self.devices[card.0].device, commands, make_way) }
    }

    fn bound_mut(&mut self, key: Key) -> &mut BoundTape {
        self.bound.get_mut(&key).expect("the tape has been prepared")
    }

    /// Captures the stretches of a bound tape that call a library, for the forwards that have this header. The library
    /// has run such a forward already, and so has set itself up. A stretch that the driver refuses goes without a graph.
    pub(super) fn capture_library(&mut self, key: Key, header: Header) {
        let bound = &self.bound[&key];
        if !self.launching.graphs || !self.captures_library || bound.captured_header == Some(header) {
            return;
        }
        let of_stretch = |stretch: &Stretch| Some((stretch.device, bound.library_commands(stretch, header)?));
        let stretches = Vec::from_iter(bound.stretches.iter().map(of_stretch));
        self.bound_mut(key).drop_library_graphs();
        for (nth, commands) in stretches.into_iter().enumerate() {
            let Some((card, commands)) = commands else { continue };
            // SAFETY: the launches are a verified tape's, with its buffers' addresses, and the graph is dropped with them.
            let captured = unsafe { self.capture(card, &commands) }.unwrap_or_else(|error| {
                tracing::info!("the tape for {key:?} was not captured: {error}");
                None
            });
            if let StretchWork::Launches { graph, .. } = &mut self.bound_mut(key).stretches[nth].work {
                *graph = captured;
            }
        }
        self.bound_mut(key).captured_header = Some(header);
    }

    /// Whether any graph could not be had when it was first wanted.
    pub fn has_lacked_graph_memory(&self) -> bool {
        self.graphs.iter().any(GraphBudget::has_lacked_memory)
    }

    /// Runs one launch of a bound tape.
    ///
    /// # Safety
    /// The devices have this table, which fits the tape and their caches, and the launches before this one have run.
    pub(super) unsafe fn launch_one(&mut self, key: Key, at: usize, table: Table) -> Result<()> {
        let mut machine = Machine { devices: &mut self.devices, table, in_transit: &mut self.in_transit };
        // SAFETY: the tape is verified and bound to live memory, and the caller vouches for the table.
        unsafe { self.bound[&key].launch_one(at, &mut machine) }
    }

    /// The arenas are large enough for the tape.
    fn bind(&mut self, tape: Verified) -> Result<()> {
        self.compile(&tape)?;
        let graph = self.compiler.tape_graph();
        let addresses = tape.buffers.iter().map(|buffer| self.devices[buffer.device.0].address(graph, buffer));
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        let is_transfer = |launch: &Launch| matches!(tape.kernels[launch.kernel].work, Work::Transfer(_));
        let mut stretches = Vec::new();
        let mut first = 0;
        for launches in tape.launches.chunk_by(|a, b| a.device == b.device && !is_transfer(a) && !is_transfer(b)) {
            let work = if is_transfer(&launches[0]) {
                StretchWork::Transfer
            } else {
                self.bind_launches(&tape, launches, &addresses)?
            };
            stretches.push(Stretch { device: launches[0].device, first, work });
            first += launches.len();
        }
        let bound = BoundTape { stretches, addresses, tape, newest_header: None, captured_header: None };
        self.bound.insert(bound.tape.key, bound);
        Ok(())
    }

    /// The launches are a verified tape's, all on one device, and `addresses` are its buffers'.
    fn bind_launches(&mut self, tape: &Tape, launches: &[Launch], addresses: &[Address]) -> Result<StretchWork> {
        let device = launches[0].device;
        let calls_library = launches.iter().any(|launch| matches!(tape.kernels[launch.kernel].work, Work::Gemm(_)));
        let bind = |launch: &Launch| Bound {
            overlaps: launch.overlaps && self.launching.overlap,
            ..self.devices[device.0].bind(tape, launch, addresses)
        };
        let launches = Vec::from_iter(launches.iter().map(bind));
        if !self.launching.graphs || device.0 >= self.compiler.card_count() || calls_library {
            return Ok(StretchWork::Launches { launches, calls_library, graph: None });
        }
        let commands = Vec::from_iter(launches.iter().cloned().map(Command::Launch));
        // SAFETY: the launches are a verified tape's, with its buffers' addresses, and the graph is dropped with them.
        let graph = unsafe { self.capture(device, &commands)? };
        Ok(StretchWork::Launches { launches, calls_library, graph })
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

    fn prepare_chain(&mut self, forwards: &[Staged]) -> Result<bool> {
        if forwards.iter().any(|forward| self.bound[&forward.key].as_one_graph().is_none()) {
            return Ok(false);
        }
        forwards.clone_into(&mut self.chain);
        if self.chains.contains_key(forwards) {
            return Ok(true);
        }
        let loaded = &self.devices[DeviceId::MAIN.0];
        let mut commands = Vec::new();
        for Staged { key, words } in forwards {
            commands.push(Command::Copy {
                from: loaded.table_at(words),
                to: loaded.table_at(&(0..words.len())),
                bytes: 4 * words.len(),
            });
            commands.extend(self.bound[key].as_one_graph().unwrap_or_default().iter().cloned().map(Command::Launch));
        }
        // SAFETY: each copy is inside the table, from past its rows. The launches are bound, and the graph is dropped with them.
        let graph = unsafe { self.capture(DeviceId::MAIN, &commands)? };
        Ok(graph.map(|graph| self.chains.insert(forwards.to_vec(), graph)).is_some())
    }

    fn update(&mut self, table: Table, changed: &[Range<usize>], fresh: &[FreshPage]) -> Result<()> {
        // With a forward on each card, the next must already be on its way to the first.
        let cards = self.compiler.card_count();
        let most_pending = (cards > 1).then_some(cards + 1);
        let updated = self.devices.iter_mut().try_for_each(|loaded| loaded.update(table, changed, fresh, most_pending));
        updated.map_err(|error| self.trace_to_card(error))
    }

    fn run(&mut self, key: Key, table: Table, mut probe: Probe) -> Result<()> {
        assert!(table.header().rows as usize <= key.rows && table.header().wanted as usize <= key.logit_rows);
        self.last = Some(key);
        // A capture costs more than one run saves, so a header must come twice in a row, as in a long prompt.
        let is_repeated = self.bound_mut(key).newest_header.replace(table.header()) == Some(table.header());
        if is_repeated && matches!(probe, Probe::None) {
            self.capture_library(key, table.header());
        }
        if self.settings.overlap == Overlap::Stressed {
            self.devices[..self.compiler.card_count()].iter_mut().try_for_each(LoadedDevice::spoil_arena)?;
        }
        let mut machine = Machine { devices: &mut self.devices, table, in_transit: &mut self.in_transit };
        // SAFETY: the tape is verified and bound to live memory. The table has no more rows than its key, and the
        // engine's state gives each row pages of its pools.
        let ran = unsafe { self.bound[&key].run(&mut machine, &mut probe, self.settings.poison) };
        ran.map_err(|error| self.trace_to_card(error))
    }

    fn run_chain(&mut self, at: usize, out: &mut [u32]) -> Result<()> {
        let loaded = &mut self.devices[DeviceId::MAIN.0];
        let words = at..at + out.len();
        let from = loaded.table_at(&words);
        self.last = self.chain.last().map(|forward| forward.key);
        // SAFETY: the graph's tapes are still bound, the staged rows fit their keys, and the table has these words.
        unsafe {
            loaded.device.replay(&self.chains[&self.chain].graph)?;
            loaded.device.download(from, bytemuck::cast_slice_mut(out))
        }
    }

    fn tuning(&self) -> Option<Tuning> {
        self.devices[DeviceId::MAIN.0].device.description().tuning
    }

    fn tune(&mut self, tuning: Tuning) {
        self.unbind();
        self.devices[DeviceId::MAIN.0].tune(tuning);
    }

    fn bandwidth(&mut self) -> Result<Option<f64>> {
        // No one limit holds for several devices.
        if let [loaded] = &mut self.devices[..] { loaded.bandwidth().map(Some) } else { Ok(None) }
    }

    fn peak(&self, integers: bool) -> Option<f64> {
        if let [loaded] = &self.devices[..] { loaded.device.peak(integers) } else { None }
    }

    fn has_given_up(&self) -> bool {
        false
    }

    fn fork(&mut self, fork: &Fork) -> Result<()> {
        self.devices.iter_mut().try_for_each(|loaded| loaded.fork(fork))
    }

    fn identity(&self) -> Result<String> {
        let identities = self.devices.iter().map(|loaded| loaded.device.identity());
        Ok(identities.collect::<Result<Vec<_>>>()?.join(" and "))
    }

    fn slot_bytes(&self, bank: Bank) -> usize {
        self.devices.iter().map(|loaded| loaded.slot_bytes(bank)).sum()
    }

    fn download(&mut self, slot: Slot, mut out: &mut [u8]) -> Result<()> {
        for loaded in &mut self.devices {
            out = loaded.download(slot, out)?;
        }
        Ok(())
    }

    fn upload(&mut self, slot: Slot, mut bytes: &[u8]) -> Result<()> {
        for loaded in &mut self.devices {
            bytes = loaded.upload(slot, bytes)?;
        }
        Ok(())
    }

    fn read(&mut self, output: Output, out: &mut [u32]) -> Result<()> {
        if self.compiler.card_count() > 1 {
            // A chunk of a prompt samples nothing. Since nothing waits for it, the next can follow it through the cards.
            if out.is_empty() {
                return Ok(());
            }
            self.wait()?;
        }
        let BoundTape { tape, addresses, .. } =
            self.last.and_then(|key| self.bound.get(&key)).ok_or_else(|| Error::Usage("no batch has run".into()))?;
        let id = match output {
            Output::Tokens => tape.tokens.expect("only a decoder is asked for tokens"),
            Output::Logits => tape.logits,
            Output::Hidden(layer) => tape.hidden[layer],
        };
        assert!(tape.buffers[id].bytes() >= Some(4 * out.len() as u64));
        let device = &mut self.devices[tape.buffers[id].device.0].device;
        // SAFETY: the buffer is that long.
        unsafe { device.download(addresses[id.0], bytemuck::cast_slice_mut(out)) }
    }
}
