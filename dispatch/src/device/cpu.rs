//! The CPU as a device.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use hipc_ir::format::{Row, Weights};
use hipc_ir::lower::Options;
use hipc_ir::table::Table;
use hipc_ir::tape::{Instruction, Kernel, Place, Source, Target};
use hipc_kernels::cpu::{Call, Isa, Prepared, Threads};

use super::host::{self, HostMemory};
use super::pool::Pool;
use super::{Address, Bound, Device, Memory, Module, own};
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
    fn name(&self) -> String {
        format!("the CPU ({}, threads: {})", self.isa.name(), self.pool.count())
    }

    fn options(&self, asked: Options) -> Options {
        Options { target: Target::Cpu, ..asked }
    }

    fn available_bytes(&self) -> Result<u64> {
        Ok(host::available_bytes())
    }

    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::new(bytes)?))
    }

    fn compile(&mut self, kernels: &[&Kernel]) -> Result<Vec<Module>> {
        Ok(kernels.iter().map(|kernel| Rc::new(Prepared::new(kernel)) as Module).collect())
    }

    unsafe fn launch(&mut self, launch: &Bound, table: Table) -> Result<()> {
        self.pointers.clear();
        self.pointers.extend(launch.args[1..].iter().map(|&address| address as *mut u8));
        let weights = &*self.weights;
        let places = &launch.places;
        let module = own::<Prepared>(&*launch.module);
        // A kernel that looks up many ids for each row comes back to the same pages.
        let is_large = |value: &Instruction| matches!(value.source, Source::Lookup(table) if value.len > module.kernel().matrix(table).columns);
        let keeps_pages = module.kernel().work.programs().flat_map(|program| &program.values).any(is_large);
        let look_up = |param: usize, row: usize, out: &mut [f32]| {
            if let Place::Weight(tensor) = places[param] {
                ROW.with_borrow_mut(|scratch| weights.dequantize(tensor, row, scratch, out));
                // The system maps far more than the row, so a long text would bring the whole table in.
                if !keeps_pages && LOOKED_UP.replace(LOOKED_UP.get() + 1).is_multiple_of(RELEASE_EVERY) {
                    weights.release(tensor, 0..module.kernel().matrix(param).rows);
                }
            }
        };
        // SAFETY: the caller's promises are the kernel's conditions.
        unsafe {
            module.run(&Call { args: &self.pointers, table, look_up: &look_up, threads: &self.pool, isa: self.isa })
        };
        Ok(())
    }

    unsafe fn bandwidth(&mut self, at: Address, bytes: usize) -> Result<f64> {
        // SAFETY: the caller vouches for the range.
        Ok(unsafe { host::bandwidth(&self.pool, self.isa, at, bytes) })
    }

    fn peak(&self, integers: bool) -> Option<f64> {
        Some(host::peak(&self.pool, self.isa, integers))
    }
}
