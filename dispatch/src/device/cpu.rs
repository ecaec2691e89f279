//! The CPU as a device.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;

use std::sync::Arc;

use hipc_ir::format::{Row, Weights};
use hipc_ir::lower::Options;
use hipc_ir::table::Table;
use hipc_ir::tape::{Kernel, Place, Target};
use hipc_kernels::cpu::{Call, Isa, Prepared, Threads};

use super::host::{self, HostMemory};
use super::pool::Pool;
use super::{Address, Bound, Device};
use crate::{Result, Settings};

pub(crate) struct Cpu {
    pool: Pool,
    isa: Isa,
    weights: Arc<dyn Weights>,
    pointers: Vec<*mut u8>,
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
        Self { pool: Pool::new(settings.threads), isa: settings.isa, weights, pointers: Vec::new() }
    }
}

impl Device for Cpu {
    type Memory = HostMemory;
    type Module = Prepared;
    type Graph = Infallible;

    fn name(&self) -> String {
        format!("the CPU ({}, threads: {})", self.isa.name(), self.pool.count())
    }

    fn options(&self, asked: Options) -> Options {
        Options { target: Target::Cpu, ..asked }
    }

    fn available_bytes(&self) -> Result<u64> {
        Ok(host::available_bytes())
    }

    fn allocate(&mut self, bytes: usize) -> Result<HostMemory> {
        HostMemory::new(bytes)
    }

    fn compile(&mut self, kernels: &[&Kernel]) -> Result<Vec<Prepared>> {
        Ok(kernels.iter().map(|kernel| Prepared::new(kernel)).collect())
    }

    unsafe fn launch(&mut self, launch: &Bound<Prepared>, table: Table) -> Result<()> {
        self.pointers.clear();
        self.pointers.extend(launch.args[1..].iter().map(|&address| address as *mut u8));
        let (weights, places) = (&*self.weights, &launch.places);
        let look_up = |param: usize, row: usize, out: &mut [f32]| {
            if let Place::Weight(tensor) = places[param] {
                ROW.with_borrow_mut(|scratch| weights.dequantize(tensor, row, scratch, out));
                // The system maps far more than the row, so a long text would bring the whole table in.
                if LOOKED_UP.replace(LOOKED_UP.get() + 1).is_multiple_of(RELEASE_EVERY) {
                    weights.release(tensor, 0..launch.module.kernel().matrix(param).rows);
                }
            }
        };
        // SAFETY: the caller's promises are the kernel's conditions.
        unsafe {
            launch.module.run(&Call {
                args: &self.pointers,
                table,
                look_up: &look_up,
                threads: &self.pool,
                isa: self.isa,
            })
        };
        Ok(())
    }

    unsafe fn bandwidth(&mut self, at: Address, bytes: usize) -> Result<f64> {
        // SAFETY: the caller vouches for the range.
        Ok(unsafe { host::bandwidth(&self.pool, self.isa, at, bytes) })
    }

    unsafe fn capture(&mut self, _: &[Bound<Prepared>]) -> Result<Option<Infallible>> {
        Ok(None)
    }

    unsafe fn replay(&mut self, graph: &Infallible) -> Result<()> {
        match *graph {}
    }
}
