//! A tape whose buffers have become addresses, and whose launches are ready to run.

use std::time::Instant;

use hipc_ir::DeviceId;
use hipc_ir::table::{Header, Table};
use hipc_ir::tape::{Lifetime, Place, Verified, Work};

use super::graphs::Captured;
use super::loaded::LoadedDevice;
use crate::device::{Address, Bound, Command};
use crate::{Probe, Result, Span, probe};

/// One tape on its devices. It is stale once any of their memory is replaced.
pub(super) struct BoundTape {
    pub stretches: Vec<Stretch>,
    /// The address of each buffer.
    pub addresses: Vec<Address>,
    pub tape: Verified,
    /// The header of its newest forward, and the one for which its library's launches were last captured.
    pub newest_header: Option<Header>,
    pub captured_header: Option<Header>,
}

/// A part of a tape that goes to one device in one piece.
pub(super) struct Stretch {
    pub device: DeviceId,
    /// The place in the tape of its first launch.
    pub first: usize,
    pub work: StretchWork,
}

/// What a stretch has its device do.
pub(super) enum StretchWork {
    /// Launches with no break between them, perhaps captured as a graph.
    /// The graph of those that call a library serves only the tape's `captured_header`.
    Launches { launches: Vec<Bound>, calls_library: bool, graph: Option<Captured> },
    /// Take in rows from another device.
    Transfer,
}

/// What the launches of a bound tape run on.
pub(super) struct Machine<'a> {
    pub devices: &'a mut [LoadedDevice],
    pub table: Table<'a>,
    /// Room for what is on its way from one device to another.
    pub in_transit: &'a mut Vec<u8>,
}

/// # Safety
/// Each method needs the same: the tape is bound to live memory of the machine's devices; they have the machine's table,
/// whose rows fit the tape's key and whose pages and sequences fit their caches and states; and the launches before the
/// one that is asked for have run.
impl BoundTape {
    /// The launches of the whole tape, if they have been captured as one graph that serves any forward.
    pub fn as_one_graph(&self) -> Option<&[Bound]> {
        match &self.stretches[..] {
            [Stretch { work: StretchWork::Launches { launches, calls_library: false, graph: Some(_) }, .. }] => {
                Some(launches)
            }
            _ => None,
        }
    }

    /// Drops the graphs that serve only one header.
    pub fn drop_library_graphs(&mut self) {
        self.captured_header = None;
        for stretch in &mut self.stretches {
            if let StretchWork::Launches { calls_library: true, graph, .. } = &mut stretch.work {
                *graph = None;
            }
        }
    }

    /// The commands of a stretch, if it calls a library.
    pub fn library_commands(&self, stretch: &Stretch, header: Header) -> Option<Vec<Command>> {
        let StretchWork::Launches { launches, calls_library: true, .. } = &stretch.work else { return None };
        let command = |(at, bound): (usize, &Bound)| {
            let is_ours = self.tape.kernels[self.tape.launches[at].kernel].work.is_ours();
            if is_ours { Command::Launch(bound.clone()) } else { Command::Library(bound.clone(), header) }
        };
        Some((stretch.first..).zip(launches).map(command).collect())
    }

    /// Runs every launch. With `poison`, each scratch buffer is filled with NaN once it is dead.
    pub unsafe fn run(&self, machine: &mut Machine, probe: &mut Probe, poison: bool) -> Result<()> {
        let origin = Instant::now();
        let lifetimes = if poison { self.tape.lifetimes() } else { Vec::new() };
        for stretch in &self.stretches {
            // SAFETY: the caller's promises hold, and the stretches run in order.
            unsafe {
                match probe {
                    Probe::Times(spans) => self.time(stretch, machine, origin, spans)?,
                    _ => self.run_stretch(stretch, machine, probe, &lifetimes)?,
                }
            }
        }
        Ok(())
    }

    /// `lifetimes` is empty unless dead buffers are poisoned.
    unsafe fn run_stretch(
        &self,
        stretch: &Stretch,
        machine: &mut Machine,
        probe: &mut Probe,
        lifetimes: &[Option<Lifetime>],
    ) -> Result<()> {
        // SAFETY: the caller's promises hold, and the launches run in order.
        unsafe {
            let StretchWork::Launches { launches, calls_library, graph } = &stretch.work else {
                return self.transfer(stretch.first, machine);
            };
            let serves = !calls_library || self.captured_header == Some(machine.table.header());
            if serves && let (Probe::None, Some(captured)) = (&probe, graph) {
                return machine.devices[stretch.device.0].device.replay(&captured.graph);
            }
            for (at, launch) in (stretch.first..).zip(launches) {
                let device = &mut *machine.devices[stretch.device.0].device;
                device.launch(launch, machine.table)?;
                if let Probe::Values(visit) = probe {
                    probe::visit_launch(device, &self.tape, at, &self.addresses, machine.table, visit)?;
                }
                self.poison(at, lifetimes, machine)?;
            }
        }
        Ok(())
    }

    /// Runs a stretch, and adds the span of each launch, counted from `origin`.
    unsafe fn time(
        &self,
        stretch: &Stretch,
        machine: &mut Machine,
        origin: Instant,
        spans: &mut Vec<Span>,
    ) -> Result<()> {
        let start = origin.elapsed().as_secs_f64();
        match &stretch.work {
            StretchWork::Transfer => {
                // SAFETY: the caller's promises hold.
                unsafe { self.transfer(stretch.first, machine)? };
                machine.devices[stretch.device.0].device.wait()?;
                spans.push(Span { start, end: origin.elapsed().as_secs_f64() });
            }
            StretchWork::Launches { launches, .. } => {
                // SAFETY: as above.
                let own = unsafe { machine.devices[stretch.device.0].device.time(launches, machine.table)? };
                spans.extend(own.iter().map(|span| Span { start: start + span.start, end: start + span.end }));
            }
        }
        Ok(())
    }

    pub unsafe fn launch_one(&self, at: usize, machine: &mut Machine) -> Result<()> {
        let stretch = self.stretches.iter().rfind(|stretch| stretch.first <= at).expect("the first starts at 0");
        // SAFETY: the caller's promises hold.
        unsafe {
            match &stretch.work {
                StretchWork::Transfer => self.transfer(at, machine),
                StretchWork::Launches { launches, .. } => {
                    machine.devices[stretch.device.0].device.launch(&launches[at - stretch.first], machine.table)
                }
            }
        }
    }

    unsafe fn transfer(&self, at: usize, machine: &mut Machine) -> Result<()> {
        let launch = &self.tape.launches[at];
        let kernel = &self.tape.kernels[launch.kernel];
        let Work::Transfer(transfer) = kernel.work else { unreachable!("the stretch was made of a transfer") };
        let from = launch.args[transfer.input.param];
        let to = launch.args[transfer.output.param];
        let rows = kernel.domain.count(machine.table.header());
        let bytes = rows * kernel.ty(transfer.input).row_bytes();
        if bytes == 0 {
            return Ok(());
        }
        let ends = machine.devices.get_disjoint_mut([self.tape.buffers[from].device.0, launch.device.0]);
        let [sender, receiver] = ends.expect("the verifier has proved that they are two devices");
        let [from, to] = [from, to].map(|buffer| self.addresses[buffer.0]);
        // SAFETY: the verifier has matched both buffers to the kernel's type and rows, each on its own device.
        unsafe {
            if receiver.device.receive(to, &mut *sender.device, from, bytes)? {
                return Ok(());
            }
            machine.in_transit.resize(bytes, 0);
            sender.device.download(from, machine.in_transit)?;
            receiver.device.upload(to, machine.in_transit)
        }
    }

    /// Fills the scratch buffers with NaN whose last launch is `at`.
    unsafe fn poison(&self, at: usize, lifetimes: &[Option<Lifetime>], machine: &mut Machine) -> Result<()> {
        for ((buffer, &address), life) in self.tape.buffers.iter().zip(&self.addresses).zip(lifetimes) {
            let is_dead = matches!(buffer.place, Place::Arena(_)) && life.is_some_and(|life| life.last == at);
            if is_dead && let Some(bytes) = buffer.bytes() {
                // SAFETY: the buffer has these bytes.
                unsafe { machine.devices[buffer.device.0].device.fill(address, bytes as usize, 0xff)? };
            }
        }
        Ok(())
    }
}
