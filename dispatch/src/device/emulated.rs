//! An emulated GPU: the same tapes, and the kernels' own source compiled for the host.

use std::process;

use half::bf16;
use hipc_files::Temporary;
use hipc_ir::table::{Header, Table};
use hipc_ir::tape::Kernel;
use hipc_kernels::Target;
use hipc_kernels::cpu::Isa;
use hipc_kernels::cuda::{Dialect, LEAST_BLOCKS, Tuning};
use libloading::Library;

use super::cache::KernelCache;
use super::fibers::{Entry, Fibers};
use super::host::{self, HostMemory, InHostMemory};
use super::pool::Pool;
use super::team::Exchange;
use super::{
    Address, Bound, CapturedGraph, Command, Copies, Description, Device, Gemm, GpuModule, Memory, Module, Seat, own,
};
use crate::{Error, Result, Settings, Span};

/// A misaligned access or an index past a fixed array would fault on a GPU, so here it traps.
const FLAGS: &str = "-std=c++17 -O1 -w -shared -fPIC -ffp-contract=off -fno-strict-aliasing -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error";

const CAPABILITY: u32 = 90;

/// An H100, played by the host.
pub(crate) struct Emulated {
    cache: KernelCache,
    fibers: Fibers,
    tuning: Tuning,
    seat: Option<Seat>,
}

// SAFETY: it allocates only `HostMemory`, inside an `Opaque`.
unsafe impl InHostMemory for Emulated {}

/// An allocation that the host cannot reach into, so weights take the road that they take to a GPU.
pub(crate) struct Opaque(HostMemory);

impl Memory for Opaque {
    fn address(&self) -> Address {
        self.0.address()
    }
}

/// A kernel's entry point, with the library that keeps it loaded.
type Compiled = GpuModule<(Entry, Library)>;

fn compiler(args: impl FnOnce(&mut process::Command) -> &mut process::Command) -> Result<Vec<u8>> {
    let absent = |error| Error::Device(format!("`emulated` needs a C++17 compiler named `c++`, such as g++: {error}"));
    let output = args(&mut process::Command::new("c++")).output().map_err(absent)?;
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(Error::Device(format!("`c++` failed:\n{}", String::from_utf8_lossy(&output.stderr))))
    }
}

pub(super) fn compiler_version() -> Result<String> {
    Ok(String::from_utf8_lossy(&compiler(|command| command.arg("--version"))?).into_owned())
}

fn shared_library(source: &str) -> Result<Vec<u8>> {
    let failed =
        |error: std::io::Error| Error::Device(format!("cannot compile in {}: {error}", std::env::temp_dir().display()));
    let folder = Temporary::new(tempfile::tempdir).map_err(failed)?;
    std::fs::write(folder.path().join("kernel.cpp"), source).map_err(failed)?;
    compiler(|command| {
        command.current_dir(folder.path()).args(FLAGS.split(' ')).args(["kernel.cpp", "-o", "kernel.so"])
    })?;
    std::fs::read(folder.path().join("kernel.so")).map_err(failed)
}

impl Emulated {
    /// How many of them the host plays.
    pub const COUNT: usize = 8;

    pub fn new(settings: &Settings) -> Result<Self> {
        let version = compiler_version()?;
        let cache = KernelCache::new(
            settings.kernel_cache.as_deref(),
            format!("{version} {FLAGS} {}", std::env::consts::ARCH),
        )?;
        Ok(Self { cache, fibers: Fibers::default(), tuning: Tuning::typical(CAPABILITY), seat: None })
    }

    /// Only a library's launch looks at the header.
    ///
    /// # Safety
    /// As for [`Device::launch`], with a table that has this header.
    unsafe fn submit(&mut self, launch: &Bound, header: Header) -> Result<()> {
        // SAFETY: the module keeps its library loaded, and the caller vouches for the arguments.
        unsafe {
            match own(&*launch.module) {
                Compiled::Function((entry, _), geometry) => self.fibers.launch(*entry, geometry, &launch.args)?,
                Compiled::Library(kernel) => match Exchange::of(kernel, &launch.args) {
                    Some(exchange) => exchange.run_on_the_host(self.seat.as_ref())?,
                    None => Gemm::of(kernel, &launch.args, header).iter().for_each(|product| gemm(product)),
                },
            }
        }
        Ok(())
    }
}

/// # Safety
/// The three buffers have the product's sizes.
unsafe fn gemm(gemm: &Gemm) {
    // SAFETY: the caller vouches for every row.
    let row = |matrix: Address, pitch: usize, row: usize| unsafe {
        std::slice::from_raw_parts((matrix as *const bf16).add(row * pitch), gemm.columns)
    };
    for at in 0..gemm.rows * gemm.outputs {
        let input = row(gemm.input, gemm.input_pitch, at / gemm.outputs);
        let weights = row(gemm.weight, gemm.columns, at % gemm.outputs);
        // SAFETY: the output has `rows * outputs` floats.
        unsafe {
            *(gemm.output as *mut f32).add(at) = input.iter().zip(weights).map(|(a, b)| a.to_f32() * b.to_f32()).sum()
        };
    }
}

impl Device for Emulated {
    fn description(&self) -> Description {
        Description {
            name: "the emulated GPU".into(),
            target: Target::Cuda(CAPABILITY),
            needs_exact: false,
            shares_host_memory: false,
            graph_node_bytes: 0,
            captures_library: true,
            tuning: Some(self.tuning),
        }
    }

    fn tune(&mut self, tuning: Tuning) {
        self.tuning = tuning;
    }

    fn identity(&self) -> Result<String> {
        Ok(format!("{} {:?}", self.description().name, self.tuning))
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
        Ok(Box::new(Opaque(HostMemory::new(bytes)?)))
    }

    fn compile(&mut self, kernels: &[&Kernel]) -> Result<Vec<Module>> {
        self.cache.modules(kernels, Dialect::Host, &self.tuning, shared_library, |binary, geometry| {
            if geometry.shared_bytes > LEAST_BLOCKS.shared_bytes {
                return Err("that is more shared memory than some GPUs have".into());
            }
            // The loader takes only a file, and keeps its contents when it is deleted.
            let file = Temporary::new(|| tempfile::NamedTempFile::new_in(self.cache.folder()))?;
            std::fs::write(file.path(), binary)?;
            // SAFETY: we compiled the file from our own source, which has no initializers and defines this function.
            unsafe {
                let library = Library::new(file.path())?;
                Ok((*library.get::<Entry>("run_thread")?, library))
            }
        })
    }

    unsafe fn launch(&mut self, launch: &Bound, table: Table) -> Result<()> {
        // SAFETY: the caller vouches for the launch.
        unsafe { self.submit(launch, table.header()) }
    }

    unsafe fn time(&mut self, launches: &[Bound], table: Table) -> Result<Vec<Span>> {
        // SAFETY: the caller vouches for the launches.
        unsafe { host::time(self, launches, table) }
    }

    fn peak(&self, _: bool) -> Option<f64> {
        None
    }

    /// One thread's, as a launch here has.
    unsafe fn bandwidth(&mut self, at: Address, bytes: usize) -> Result<f64> {
        // SAFETY: the caller vouches for the range.
        Ok(unsafe { host::bandwidth(&Pool::new(1), Isa::best(), at, bytes) })
    }

    /// As in a real graph, the arguments are frozen at capture.
    unsafe fn capture(&mut self, commands: &[Command]) -> Result<Option<CapturedGraph>> {
        Ok(Some(Box::new(commands.to_vec())))
    }

    unsafe fn replay(&mut self, graph: &CapturedGraph) -> Result<()> {
        // SAFETY: the caller vouches for the graph's memory.
        own::<Vec<Command>>(&**graph).iter().try_for_each(|command| unsafe {
            match *command {
                Command::Launch(ref launch) => self.submit(launch, Header::default()),
                Command::Library(ref launch, header) => self.submit(launch, header),
                Command::Copy { from, to, bytes } => self.copy(from, to, bytes),
            }
        })
    }
}
