//! An NVIDIA GPU, through its driver. The libraries are loaded at run time, and everything runs on one stream.

use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::cublas::{self, CudaBlas};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaSlice, CudaStream, DevicePtr, DriverError, result, sys,
};
use hipc_ir::lower::Options;
use hipc_ir::table::Table;
use hipc_ir::tape::{Geometry, Kernel, Target};
use hipc_kernels::cuda::Dialect;

use super::cache::KernelCache;
use super::{Address, Bound, Command, Device, Gemm, GpuModule, Graph, Memory, Module, nvrtc, own};
use crate::{Error, Overlap, Result, Settings, Span};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Error::Device(format!("the CUDA driver failed: {error}"))
    }
}

impl From<cublas::result::CublasError> for Error {
    fn from(error: cublas::result::CublasError) -> Self {
        Error::Device(format!("cuBLAS failed: {error}"))
    }
}

/// The CUDA version that a driver supports, and that driver's own. From the first, a graph can hold overlapped launches.
/// The second has the call that cudarc reads an event's time with.
const OLDEST_DRIVER: (i32, u32) = (12_030, 545);
const TIMING_DRIVER: (i32, u32) = (12_080, 570);

/// Gives the CUDA version that the driver supports, as 1000 * major + 10 * minor. The driver's library is present.
fn require_driver((cuda, driver): (i32, u32), purpose: &str) -> Result<i32> {
    let mut found = 0;
    // SAFETY: it only writes the number, and every driver has this call.
    unsafe { sys::cuDriverGetVersion(&mut found).result()? };
    let too_old = || {
        format!(
            "NVIDIA's driver supports CUDA {}.{}, but {purpose} needs driver {driver} or later",
            found / 1000,
            found % 1000 / 10
        )
    };
    if found >= cuda { Ok(found) } else { Err(Error::Device(too_old())) }
}

pub(crate) struct Cuda {
    blas: Option<CudaBlas>,
    stream: Arc<CudaStream>,
    target: Target,
    name: String,
    cache: KernelCache,
    /// What goes before each kernel's source.
    prelude: &'static str,
}

pub(crate) struct GpuMemory {
    _owner: CudaSlice<u8>,
    address: Address,
}

impl Memory for GpuMemory {
    fn address(&self) -> Address {
        self.address
    }
}

type Compiled = GpuModule<CudaFunction>;

impl Cuda {
    /// Opens the first GPU, with the CUDA version of its driver, or says what is missing.
    pub fn first() -> Result<(Arc<CudaContext>, Target, i32)> {
        // SAFETY: this only tries to open the library. Any other call would panic if it were absent.
        if !unsafe { sys::is_culib_present() } {
            let install = "install NVIDIA's driver, 545 or later, and NVRTC (`pip install nvidia-cuda-nvrtc`, or the CUDA toolkit)";
            return Err(Error::Device(format!(
                "no NVIDIA driver (libcuda) was found: {install}, or use `--device cpu`"
            )));
        }
        let driver = require_driver(OLDEST_DRIVER, "hipc")?;
        let context = CudaContext::new(0)?;
        let (major, minor) = context.compute_capability()?;
        let target = format!("sm_{major}{minor}")
            .parse()
            .map_err(|why| Error::Device(format!("this GPU is sm_{major}{minor}, but {why}")))?;
        Ok((context, target, driver))
    }

    /// Opens the first GPU, if there is a compiler for it too.
    pub fn probe() -> Result<(Arc<CudaContext>, Target)> {
        let (context, target, driver) = Self::first()?;
        nvrtc::check_version(driver, context.compute_capability()?.0)
            .inspect_err(|why| tracing::warn!("there is a GPU, but {why}"))?;
        Ok((context, target))
    }

    pub fn open(settings: &Settings) -> Result<Self> {
        let (context, target) = Self::probe()?;
        // SAFETY: all work is on one stream, which orders it. Tracked events would be recorded into a capture.
        unsafe { context.disable_event_tracking() };
        // The default stream cannot be captured.
        let stream = context.new_stream()?;
        // SAFETY: this only tries to open the library.
        let blas = unsafe { cublas::sys::is_culib_present() }
            .then(|| CudaBlas::new(stream.clone()))
            .and_then(|opened| opened.inspect_err(|error| tracing::warn!("cuBLAS would not start: {error}")).ok());
        if blas.is_none() && !settings.lowering.exact {
            tracing::warn!("without cuBLAS, prefill runs as with --exact; `pip install nvidia-cublas` makes it faster");
        }
        let prelude = if settings.overlap == Overlap::Stressed { nvrtc::STALL } else { "" };
        let cache =
            KernelCache::new(settings.kernel_cache.as_deref(), format!("{} {target} {prelude}", nvrtc::identity()?))?;
        Ok(Self { blas, stream, target, name: format!("{} ({target})", context.name()?), cache, prelude })
    }

    /// cudarc's launch builder has no attributes, so this goes through `cuLaunchKernelEx`.
    unsafe fn start(&self, function: &CudaFunction, geometry: &Geometry, launch: &Bound) -> Result<()> {
        // The kernel's one parameter is a struct of these addresses.
        let mut params = [launch.args.as_ptr().cast_mut().cast()];
        // SAFETY: the attribute is plain data, the driver only reads `params`, and the caller vouches for the launch.
        unsafe {
            let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            let mut overlap = sys::CUlaunchAttribute { id, pad: [0; 4], value: std::mem::zeroed() };
            overlap.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: geometry.grid[0] as u32,
                gridDimY: geometry.grid[1] as u32,
                gridDimZ: geometry.grid[2] as u32,
                blockDimX: geometry.threads as u32,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: geometry.shared_bytes as u32,
                hStream: self.stream.cu_stream(),
                attrs: &mut overlap,
                numAttrs: launch.overlaps.into(),
            };
            Ok(sys::cuLaunchKernelEx(&config, function.cu_function(), params.as_mut_ptr(), null_mut()).result()?)
        }
    }

    /// cuBLAS is column-major, so it computes the transpose: the weights times the rows.
    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        use cublas::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        use cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT;
        use cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use cublas::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_32F};
        let blas = self.blas.as_ref().ok_or_else(|| Error::Device("this tape needs cuBLAS".into()))?;
        let [outputs, rows, columns, pitch] =
            [gemm.outputs, gemm.rows, gemm.columns, gemm.input_pitch].map(|size| size as i32);
        let (one, zero) = (from_ref(&1f32).cast(), from_ref(&0f32).cast());
        // SAFETY: the verifier has matched the three buffers to these sizes.
        #[rustfmt::skip]
        let done = unsafe {
            cublas::result::gemm_ex(
                *blas.handle(), CUBLAS_OP_T, CUBLAS_OP_N, outputs, rows, columns,
                one, gemm.weight as _, CUDA_R_16BF, columns, gemm.input as _, CUDA_R_16BF, pitch,
                zero, gemm.output as _, CUDA_R_32F, outputs, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DFALT,
            )
        };
        Ok(done?)
    }
}

impl Device for Cuda {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn options(&self, asked: Options) -> Options {
        Options { target: self.target, exact: asked.exact || self.blas.is_none(), ..asked }
    }

    fn available_bytes(&self) -> Result<u64> {
        self.stream.synchronize()?;
        Ok(result::mem_get_info()?.0 as u64)
    }

    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>> {
        let owner = self.stream.alloc_zeros::<u8>(bytes.max(1))?;
        let address = owner.device_ptr(&self.stream).0;
        Ok(Box::new(GpuMemory { _owner: owner, address }))
    }

    fn compile(&mut self, kernels: &[&Kernel]) -> Result<Vec<Module>> {
        let (target, context, prelude) = (self.target, self.stream.context(), self.prelude);
        self.cache.modules(
            kernels,
            Dialect::Cuda,
            |source| nvrtc::compile(&[prelude, source].concat(), target).map(|compiled| compiled.0),
            |path, geometry| {
                let function =
                    context.load_module(cudarc::nvrtc::Ptx::from_binary(std::fs::read(path)?))?.load_function("run")?;
                function.set_attribute(
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    geometry.shared_bytes as i32,
                )?;
                Ok(function)
            },
        )
    }

    unsafe fn launch(&mut self, launch: &Bound, table: Table) -> Result<()> {
        // SAFETY: the caller vouches for the launch.
        unsafe {
            match own(&*launch.module) {
                Compiled::Function(function, geometry) => self.start(function, geometry, launch),
                Compiled::Library(kernel) => Gemm::of(kernel, &launch.args, table)
                    .filter(|gemm| gemm.rows > 0)
                    .map_or(Ok(()), |gemm| self.gemm(&gemm)),
            }
        }
    }

    unsafe fn capture(&mut self, commands: &[Command]) -> Result<Option<Graph>> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        // SAFETY: the caller vouches for the commands, and a capture runs nothing.
        let recorded = commands.iter().try_for_each(|command| unsafe {
            match *command {
                Command::Copy { from, to, bytes } => self.copy(from, to, bytes),
                Command::Launch(ref launch) => match own(&*launch.module) {
                    Compiled::Function(function, geometry) => self.start(function, geometry, launch),
                    Compiled::Library(_) => Err(Error::Device("a library call cannot be captured".into())),
                },
            }
        });
        // The capture must end even if a launch failed.
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags(0));
        recorded.and(Ok(graph?.map(|graph| Box::new(graph) as Graph)))
    }

    unsafe fn replay(&mut self, graph: &Graph) -> Result<()> {
        Ok(own::<CudaGraph>(&**graph).launch()?)
    }

    /// A copy inside the GPU reads and writes each byte, and both count.
    unsafe fn bandwidth(&mut self, at: Address, bytes: usize) -> Result<f64> {
        let bytes = bytes.min(self.available_bytes()? as usize / 2);
        let target = self.allocate(bytes)?;
        self.stream.synchronize()?;
        let started = std::time::Instant::now();
        // SAFETY: the caller vouches for the source, and the target is as long.
        unsafe { self.copy(at, target.address(), bytes)? };
        self.stream.synchronize()?;
        Ok(2.0 * bytes as f64 / started.elapsed().as_secs_f64())
    }

    /// The events keep launches from overlapping, so each one's time is its own.
    unsafe fn time(&mut self, launches: &[Bound], table: Table, spans: &mut Vec<Span>) -> Result<()> {
        require_driver(TIMING_DRIVER, "timing launches")?;
        let event = |_| self.stream.context().new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let events = (0..2 * launches.len()).map(event).collect::<std::result::Result<Vec<_>, _>>()?;
        for (launch, [start, end]) in launches.iter().zip(events.as_chunks().0) {
            start.record(&self.stream)?;
            // SAFETY: the caller vouches for the launches.
            unsafe { self.launch(launch, table)? };
            end.record(&self.stream)?;
        }
        self.stream.synchronize()?;
        for [start, end] in events.as_chunks().0 {
            spans.push(Span {
                start: f64::from(events[0].elapsed_ms(start)?) / 1e3,
                end: f64::from(events[0].elapsed_ms(end)?) / 1e3,
            });
        }
        Ok(())
    }

    unsafe fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        // SAFETY: the caller vouches for the range. The driver has staged pageable memory by the time it returns.
        Ok(unsafe { result::memcpy_htod_async(to, bytes, self.stream.cu_stream()) }?)
    }

    unsafe fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: the caller vouches for the range, and `bytes` stays borrowed until the stream has ended.
            unsafe { result::memcpy_dtoh_async(bytes, from, self.stream.cu_stream())? };
        }
        Ok(self.stream.synchronize()?)
    }

    unsafe fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        Ok(unsafe { result::memcpy_dtod_async(to, from, bytes, self.stream.cu_stream()) }?)
    }

    unsafe fn fill(&mut self, at: Address, bytes: usize, value: u8) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        Ok(unsafe { result::memset_d8_async(at, value, bytes, self.stream.cu_stream()) }?)
    }
}
