//! The thin interface under the tape executor: allocate, copy, compile, launch, capture and replay.

mod cache;
mod captures;
mod cpu;
mod cublas;
mod cuda;
mod emulated;
mod fibers;
mod gpu;
mod gpu_memory;
pub mod health;
mod host;
mod libraries;
mod nccl;
pub mod nvrtc;
mod pool;
mod postbox;
mod team;

use std::any::Any;
use std::rc::Rc;

pub(crate) use cpu::Cpu;
pub(crate) use cuda::Cuda;
pub(crate) use emulated::Emulated;
use hipc_ir::backend::Geometry;
use hipc_ir::table::{Header, Table};
use hipc_ir::tape::{Kernel, Place, STRIP, Work};
use hipc_kernels::Target;
use hipc_kernels::cuda::Tuning;
pub(crate) use host::available_bytes as host_bytes;
pub use libraries::set_python_path;
pub(crate) use team::{Seat, Team};

use crate::{Result, Span};

/// A place in one device's memory. Only that device may follow it.
pub(crate) type Address = u64;

/// An allocation, which is freed when it is dropped.
pub(crate) trait Memory {
    fn address(&self) -> Address;

    /// Its bytes, if this process can read and write them in place.
    fn in_place(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Says that all of it will be read again and again.
    fn will_stream(&mut self) {}
}

/// A compiled kernel, which only the device that made it can read.
pub(crate) type Module = Rc<dyn Any>;
/// Captured commands, which only the device that made them can read.
pub(crate) type CapturedGraph = Box<dyn Any>;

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
    /// A library's launch. It takes its count of rows from the host, so the graph serves only tables with this header.
    Library(Bound, Header),
    Copy {
        from: Address,
        to: Address,
        bytes: usize,
    },
}

/// What a device says of itself, beside what its back end says.
pub(crate) struct Description {
    /// For people.
    pub name: String,
    pub target: Target,
    /// Whether it lacks the library that its back end counts on, and so can run only exact tapes.
    pub needs_exact: bool,
    /// Whether it is a GPU whose memory is the host's own.
    pub shares_host_memory: bool,
    /// What a graph takes of its memory, for each command.
    pub graph_node_bytes: u64,
    /// Whether a graph can hold a [`Command::Library`].
    pub captures_library: bool,
    /// For a GPU, how it fits its kernels to its card.
    pub tuning: Option<Tuning>,
}

/// Bytes of the host, and the address that they go to.
pub(crate) struct Upload<'a> {
    pub to: Address,
    pub bytes: &'a [u8],
}

/// Moves bytes into, out of and within a device's memory.
///
/// # Safety
/// An address lies in a live allocation of this device, with as many bytes after it as are moved.
pub(crate) trait Copies {
    unsafe fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()>;
    /// Uploads with no wait for earlier work, unless `most_pending` earlier posts have yet to arrive.
    unsafe fn post(&mut self, uploads: &[Upload], most_pending: usize) -> Result<()>;
    /// Takes bytes from another device with no wait of the host's, if it can. It comes after the earlier work of both devices,
    /// and before the later.
    unsafe fn receive(&mut self, to: Address, sender: &mut dyn Any, from: Address, bytes: usize) -> Result<bool>;
    /// Waits for all earlier work.
    unsafe fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()>;
    /// The two ranges do not overlap.
    unsafe fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()>;
    unsafe fn fill(&mut self, at: Address, bytes: usize, value: u8) -> Result<()>;
}

/// Something that runs one back end's kernels. No method has a default, so a new device decides each for itself.
///
/// # Safety
/// Addresses are as for [`Copies`]. A launch is one of a verified tape for this device, run in the tape's order, on a row
/// table that fits it. A graph is replayed only while the memory of its launches lives.
pub(crate) trait Device: Copies + Any {
    fn description(&self) -> Description;
    /// All that its results may depend on, but for the kernels' source.
    fn identity(&self) -> Result<String>;
    fn available_bytes(&self) -> Result<u64>;

    /// It counts for the kernels that are compiled from now on. A device with no tuning takes no notice.
    fn tune(&mut self, tuning: Tuning);

    /// Returns when all ranks have joined. Before that, a collective stays on this device, as the self-check needs.
    fn join(&mut self, seat: Seat) -> Result<()>;
    /// Says that all that it has made is about to be dropped, which must not wait for a rank that has failed.
    fn wind_down(&mut self);

    /// Zeroed, and aligned for any tape.
    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>>;
    fn compile(&mut self, kernels: &[&Kernel]) -> Result<Vec<Module>>;
    /// `table` is the host's copy.
    unsafe fn launch(&mut self, launch: &Bound, table: Table) -> Result<()>;
    /// Gives nothing on a device that has no graphs, or no memory for this one.
    unsafe fn capture(&mut self, commands: &[Command]) -> Result<Option<CapturedGraph>>;
    unsafe fn replay(&mut self, graph: &CapturedGraph) -> Result<()>;

    /// Runs launches one by one, and gives when each starts and ends.
    unsafe fn time(&mut self, launches: &[Bound], table: Table) -> Result<Vec<Span>>;
    /// Streams once through some of these bytes, as fast as the device can, and gives the bytes a second.
    unsafe fn bandwidth(&mut self, at: Address, bytes: usize) -> Result<f64>;
    /// The most operations a second that its instructions do on int8 inputs, or on floats, if it can measure that.
    fn peak(&self, integers: bool) -> Option<f64>;
}

impl dyn Device {
    /// Waits for all earlier work.
    pub fn wait(&mut self) -> Result<()> {
        // SAFETY: no byte is read.
        unsafe { self.download(0, &mut []) }
    }
}

/// A compiled kernel of a GPU, or a kernel that one of its libraries runs.
pub(crate) enum GpuModule<F> {
    Function(F, Geometry),
    Library(Box<Kernel>),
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
    pub fn of(kernel: &Kernel, args: &[Address], header: Header) -> Option<Gemm> {
        let Work::Gemm(gemm) = kernel.work else { return None };
        let matrix = gemm.weight.matrix(kernel);
        let input_pitch = kernel.ty(gemm.input).pitch() / 2;
        let rows = kernel.domain.count(header);
        let [input, weight, output] =
            [gemm.input.param, gemm.weight.param(), gemm.output.param].map(|param| args[1 + param]);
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
