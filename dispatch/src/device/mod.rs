//! The thin interface under the tape executor: allocate, copy, compile, launch, capture and replay.

mod cache;
mod cpu;
mod cublas;
mod cuda;
mod emulated;
mod fibers;
mod gpu;
pub mod health;
mod host;
mod libraries;
pub mod nvrtc;
mod pool;

use std::any::Any;
use std::rc::Rc;

pub(crate) use cpu::Cpu;
pub(crate) use cuda::Cuda;
pub(crate) use emulated::Emulated;
use hipc_ir::lower::Options;
use hipc_ir::table::Table;
use hipc_ir::tape::{Geometry, Kernel, Place, STRIP, Work};
pub(crate) use host::available_bytes as host_bytes;

use crate::{Result, Span};

pub(crate) type Address = u64;

/// An allocation, which is freed when it is dropped.
pub(crate) trait Memory {
    fn address(&self) -> Address;

    fn on_host(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Says that all of it will be read again and again.
    fn will_stream(&mut self) {}
}

/// A compiled kernel and a captured graph, which only the device that made them can read.
pub(crate) type Module = Rc<dyn Any>;
pub(crate) type Graph = Box<dyn Any>;

fn own<T: Any>(made: &dyn Any) -> &T {
    made.downcast_ref().expect("a device is given only what it has made")
}

/// A launch with its names resolved.
#[derive(Clone)]
pub(crate) struct Bound {
    pub module: Module,
    /// The row table, then each parameter.
    pub args: Vec<Address>,
    pub places: Vec<Place>,
    pub overlaps: bool,
}

/// What a graph can hold.
#[derive(Clone)]
pub(crate) enum Command {
    Launch(Bound),
    Copy { from: Address, to: Address, bytes: usize },
}

/// # Safety
/// An address lies in a live allocation of this device, with as many bytes after it as are moved. A launch is one of a
/// verified tape for this device, run in the tape's order, on a row table that fits it. A graph is replayed only while
/// the memory of its launches lives.
pub(crate) trait Device {
    fn name(&self) -> String;
    /// All that its results may depend on, but for the kernels' source.
    fn identity(&self) -> Result<String> {
        Ok(self.name())
    }

    /// The lowering that this device needs.
    fn options(&self, asked: Options) -> Options;
    fn available_bytes(&self) -> Result<u64>;
    /// Whether it is a GPU whose memory is the host's own.
    fn shares_host_memory(&self) -> bool {
        false
    }

    /// What a graph takes of its memory, for each command.
    fn graph_node_bytes(&self) -> u64 {
        0
    }

    /// Zeroed, and aligned for any tape.
    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>>;
    fn compile(&mut self, kernels: &[&Kernel]) -> Result<Vec<Module>>;
    /// `table` is the host's copy.
    unsafe fn launch(&mut self, launch: &Bound, table: Table) -> Result<()>;
    /// Gives nothing on a device that has no graphs, or no memory for this one.
    unsafe fn capture(&mut self, _commands: &[Command]) -> Result<Option<Graph>> {
        Ok(None)
    }

    unsafe fn replay(&mut self, _graph: &Graph) -> Result<()> {
        unreachable!("this device captures nothing")
    }

    /// Streams once through some of these bytes, as fast as the device can, and gives the bytes a second.
    unsafe fn bandwidth(&mut self, at: Address, bytes: usize) -> Result<f64>;

    /// The most operations a second that its instructions do on int8 inputs, or on floats. Only the CPU measures it.
    fn peak(&self, _integers: bool) -> Option<f64> {
        None
    }

    /// Runs launches one by one, and notes when each starts and ends.
    unsafe fn time(&mut self, launches: &[Bound], table: Table, spans: &mut Vec<Span>) -> Result<()> {
        let origin = std::time::Instant::now();
        for launch in launches {
            let start = origin.elapsed().as_secs_f64();
            // SAFETY: the caller vouches for the launches.
            unsafe { self.launch(launch, table)? };
            spans.push(Span { start, end: origin.elapsed().as_secs_f64() });
        }
        Ok(())
    }

    unsafe fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: a device that keeps this method has host memory, and the caller vouches for the range.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// Waits for all earlier work.
    unsafe fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as for `upload`.
        unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(from as *const u8, bytes.len()) };
        Ok(())
    }

    /// The two ranges do not overlap.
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

/// A compiled kernel of a GPU, or the kernel that its library runs.
pub(crate) enum GpuModule<F> {
    Function(F, Geometry),
    Library(Kernel),
}

/// A library's product: f32 `[rows, outputs]` from bf16 `[rows, columns]` and bf16 `[outputs, columns]`.
pub(crate) struct Gemm {
    pub input: Address,
    pub weight: Address,
    pub output: Address,
    pub rows: usize,
    pub outputs: usize,
    /// With their padding.
    pub columns: usize,
    /// Elements from one input row to the next.
    pub input_pitch: usize,
}

impl Gemm {
    pub fn of(kernel: &Kernel, args: &[Address], table: Table) -> Option<Gemm> {
        let Work::Gemm { input, weight, output } = kernel.work else { return None };
        let matrix = kernel.matrix(weight);
        let input_pitch = kernel.form(input).pitch() / 2;
        let rows = kernel.domain.count(table.header());
        let [input, weight, output] = [input, weight, output].map(|param| args[1 + param]);
        Some(Gemm {
            input,
            weight,
            output,
            rows,
            outputs: matrix.rows,
            columns: matrix.columns.next_multiple_of(STRIP),
            input_pitch,
        })
    }
}
