//! The host's own memory, for the devices that run on it.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use hipc_ir::table::Table;
use hipc_kernels::cpu::{Isa, Threads, limits};
use memmap2::MmapMut;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::{Address, Bound, Copies, Device, Memory, Upload};
use crate::{Error, Result, Span, size};

/// An allocation of the host. The system gives a page only when it is first touched, so a long context costs nothing
/// until it is used.
pub(crate) struct HostMemory {
    map: MmapMut,
    address: Address,
}

impl HostMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut map = MmapMut::map_anon(bytes.max(1))
            .map_err(|error| Error::Device(format!("cannot allocate {}: {error}", size(bytes as u64))))?;
        // Requests are prepared in forked copies of the process, which must not pay for the model's page tables.
        #[cfg(target_os = "linux")]
        if let Err(error) = map.advise(memmap2::Advice::DontFork) {
            tracing::debug!("forks will copy this memory: {error}");
        }
        let address = map.as_mut_ptr() as Address;
        Ok(Self { map, address })
    }
}

impl Memory for HostMemory {
    fn address(&self) -> Address {
        self.address
    }

    fn in_place(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.map)
    }

    fn will_stream(&mut self) {
        #[cfg(target_os = "linux")]
        if let Err(error) = self.map.advise(memmap2::Advice::HugePage) {
            tracing::debug!("no huge pages: {error}");
        }
    }
}

/// A device whose addresses the host can follow, so that its copies are plain ones.
///
/// # Safety
/// Every allocation of the device is memory of this process.
pub(super) unsafe trait InHostMemory {}

impl<D: InHostMemory> Copies for D {
    unsafe fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the address is the host's, and the caller vouches for the range.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn post(&mut self, uploads: &[Upload], _: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        uploads.iter().try_for_each(|upload| unsafe { self.upload(upload.to, upload.bytes) })
    }

    unsafe fn receive(&mut self, _: Address, _: &mut dyn Any, _: Address, _: usize) -> Result<bool> {
        Ok(false)
    }

    unsafe fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: as for `upload`.
            unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(from as *const u8, bytes.len()) };
        }
        Ok(())
    }

    unsafe fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: as for `upload`.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes) };
        Ok(())
    }

    unsafe fn fill(&mut self, at: Address, bytes: usize, value: u8) -> Result<()> {
        // SAFETY: as for `upload`.
        unsafe { (at as *mut u8).write_bytes(value, bytes) };
        Ok(())
    }
}

/// Times launches by the host's clock, for a device whose launch has ended when it returns.
///
/// # Safety
/// As for [`Device::time`].
pub(super) unsafe fn time(device: &mut dyn Device, launches: &[Bound], table: Table) -> Result<Vec<Span>> {
    let origin = Instant::now();
    let mut spans = Vec::with_capacity(launches.len());
    for launch in launches {
        let start = origin.elapsed().as_secs_f64();
        // SAFETY: the caller vouches for the launches.
        unsafe { device.launch(launch, table)? };
        spans.push(Span { start, end: origin.elapsed().as_secs_f64() });
    }
    Ok(spans)
}

/// What could be had without swapping, within a container's limit.
pub(crate) fn available_bytes() -> u64 {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    system.available_memory().min(system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory))
}

/// The bytes a second of one plain read.
///
/// # Safety
/// The bytes are the start of a live allocation.
pub(super) unsafe fn bandwidth(threads: &dyn Threads, isa: Isa, at: Address, bytes: usize) -> f64 {
    // SAFETY: the caller vouches for the range, and an allocation is aligned.
    let words = unsafe { std::slice::from_raw_parts(at as *const u32, bytes / 4) };
    let shares: Vec<_> = words.chunks(words.len().div_ceil(16 * threads.count()).max(1)).collect();
    let started = Instant::now();
    threads.run(shares.len(), &|share| limits::stream(isa, shares[share]));
    bytes as f64 / started.elapsed().as_secs_f64()
}

/// The operations a second of products in registers: the best of a few runs, since the first finds the threads asleep.
pub(super) fn peak(threads: &dyn Threads, isa: Isa, integers: bool) -> f64 {
    const RUNS: usize = 5;
    const ROUNDS: usize = 4096;
    let run = |_| {
        let operations = AtomicU64::new(0);
        let started = Instant::now();
        let task = |_| _ = operations.fetch_add(limits::churn(isa, integers, ROUNDS), Ordering::Relaxed);
        threads.run(64 * threads.count(), &task);
        operations.into_inner() as f64 / started.elapsed().as_secs_f64()
    };
    (0..RUNS).map(run).fold(0.0, f64::max)
}
