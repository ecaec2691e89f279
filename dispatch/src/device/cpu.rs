//! The CPU as a device.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use hipc_ir::format::{Row, Weights};
use hipc_ir::primitive::program::{Instruction, Source};
use hipc_ir::table::Table;
use hipc_ir::tape::{Kernel, Matrix, Operand, Place};
use hipc_kernels::Target;
use hipc_kernels::cpu::{Call, Isa, Prepared, Threads};
use hipc_kernels::cuda::Tuning;

use super::host::{self, HostMemory, InHostMemory};
use super::pool::Pool;
use super::team::Exchange;
use super::{Address, Bound, CapturedGraph, Command, Description, Device, Memory, Module, Seat, own};
use crate::{Result, Settings, Span};

/// The host's cores, with the checkpoint in which they look tables up.
pub(crate) struct Cpu {
    pool: Pool,
    isa: Isa,
    weights: Arc<dyn Weights>,
    /// Whether the pages of tables stay mapped. An encoder reads too many rows a second to map each anew.
    pub keeps_tables: bool,
    /// The arguments of the launch that runs.
    pointers: Vec<*mut u8>,
    seat: Option<Seat>,
}

// SAFETY: it allocates only `HostMemory`.
unsafe impl InHostMemory for Cpu {}

/// A kernel that is ready to run.
struct Compiled {
    prepared: Prepared,
    /// Whether it looks up many ids for each row, and so comes back to the same pages of a table.
    revisits_pages: bool,
}

impl Compiled {
    fn new(kernel: &Kernel) -> Self {
        let has_many_ids =
            |value: &Instruction| matches!(value.source, Source::Lookup(table) if value.len > kernel.ty(table).columns);
        let revisits_pages = kernel.work.programs().flat_map(|program| &program.values).any(has_many_ids);
        Self { prepared: Prepared::new(kernel), revisits_pages }
    }
}

/// Rows that a thread looks up between two releases of a table's pages. It is prime, so that tables which are read in
/// turn all get released.
const RELEASE_EVERY: usize = 7;

thread_local! {
    static ROW: RefCell<Row> = RefCell::default();
    static LOOKED_UP: Cell<usize> = Cell::default();
}

impl Cpu {
    pub fn new(settings: &Settings, weights: Arc<dyn Weights>) -> Self {
        let pool = Pool::new(settings.threads);
        Self { pool, isa: settings.isa, weights, keeps_tables: false, pointers: Vec::new(), seat: None }
    }
}

impl Device for Cpu {
    fn description(&self) -> Description {
        Description {
            name: format!("the CPU ({}, threads: {})", self.isa.name(), self.pool.count()),
            target: Target::Cpu,
            needs_exact: false,
            shares_host_memory: false,
            graph_node_bytes: 0,
            captures_library: false,
            tuning: None,
        }
    }

    fn tune(&mut self, _: Tuning) {}

    fn identity(&self) -> Result<String> {
        // No result depends on the count of threads.
        Ok(format!("the CPU ({})", self.isa.name()))
    }

    fn available_bytes(&self) -> Result<u64> {
        Ok(host::available_bytes())
    }

    fn join(&mut self, seat: Seat) -> Result<()> {
        self.seat = Some(seat);
        Ok(())
    }

    fn wind_down(&mut self) {}

    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::new(bytes)?))
    }

    fn compile(&mut self, kernels: &[&Kernel]) -> Result<Vec<Module>> {
        Ok(kernels.iter().map(|kernel| Rc::new(Compiled::new(kernel)) as Module).collect())
    }

    unsafe fn launch(&mut self, launch: &Bound, table: Table) -> Result<()> {
        self.pointers.clear();
        self.pointers.extend(launch.args[1..].iter().map(|&address| address as *mut u8));
        let weights = &*self.weights;
        let places = &launch.places;
        let Compiled { prepared, revisits_pages } = own(&*launch.module);
        if let Some(exchange) = Exchange::of(prepared.kernel(), &launch.args) {
            // SAFETY: the launch is a verified one, on this device's memory.
            return unsafe { exchange.run_on_the_host(self.seat.as_ref()) };
        }
        let releases = !self.keeps_tables && !revisits_pages;
        let look_up = |matrix: Operand<Matrix>, row: usize, out: &mut [f32]| {
            let Place::Weight(tensor) = places[matrix.param] else { unreachable!("a verified matrix is a weight") };
            ROW.with_borrow_mut(|scratch| weights.dequantize(tensor, row, scratch, out));
            // The system maps far more than the row, so a long text would bring the whole table in.
            if releases && LOOKED_UP.replace(LOOKED_UP.get() + 1).is_multiple_of(RELEASE_EVERY) {
                weights.release(tensor, 0..prepared.kernel().ty(matrix).rows);
            }
        };
        // SAFETY: the caller's promises are the kernel's conditions.
        unsafe {
            prepared.run(&Call { args: &self.pointers, table, look_up: &look_up, threads: &self.pool, isa: self.isa })
        };
        Ok(())
    }

    unsafe fn capture(&mut self, _: &[Command]) -> Result<Option<CapturedGraph>> {
        Ok(None)
    }

    unsafe fn replay(&mut self, _: &CapturedGraph) -> Result<()> {
        unreachable!("it captures nothing")
    }

    unsafe fn time(&mut self, launches: &[Bound], table: Table) -> Result<Vec<Span>> {
        // SAFETY: the caller vouches for the launches.
        unsafe { host::time(self, launches, table) }
    }

    unsafe fn bandwidth(&mut self, at: Address, bytes: usize) -> Result<f64> {
        // SAFETY: the caller vouches for the range.
        Ok(unsafe { host::bandwidth(&self.pool, self.isa, at, bytes) })
    }

    fn peak(&self, integers: bool) -> Option<f64> {
        Some(host::peak(&self.pool, self.isa, integers))
    }
}
