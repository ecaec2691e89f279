//! An NVIDIA GPU, through its driver. The libraries are loaded at run time, and everything runs on one stream.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaGraph, CudaSlice, CudaStream, DevicePtr, DriverError, result, sys};
use cudarc::nvrtc::Ptx;
use hipc_ir::backend::Geometry;
use hipc_ir::table::{Header, Table};
use hipc_ir::tape::Kernel;
use hipc_kernels::cuda::{Dialect, Tuning};

use super::cache::KernelCache;
use super::cublas::Cublas;
use super::gpu::{Gpu, Release, while_capturing};
use super::nvrtc::{self, Nvrtc};
use super::{
    Address, Bound, CapturedGraph, Command, Copies, Description, Device, Gemm, GpuModule, Memory, Module, own,
};
use crate::{Error, Overlap, Result, Settings, Span, warn};

/// The first GPU, with its compiler and its library of products.
pub(crate) struct Cuda {
    blas: Option<Cublas>,
    stream: Arc<CudaStream>,
    gpu: Gpu,
    nvrtc: Nvrtc,
    cache: KernelCache,
    tuning: Tuning,
    /// What goes before each kernel's source.
    prelude: &'static str,
}

/// An allocation of the GPU.
pub(crate) struct GpuMemory {
    _owner: CudaSlice<u8>,
    address: Address,
}

impl Memory for GpuMemory {
    fn address(&self) -> Address {
        self.address
    }
}

/// A kernel that the driver has loaded, or one that cuBLAS runs.
type Compiled = GpuModule<CudaFunction>;

impl Cuda {
    pub fn open(settings: &Settings) -> Result<Self> {
        let gpu = Gpu::first()?;
        let nvrtc = Nvrtc::find(Some(gpu.target), Some(gpu.driver))?;
        tracing::info!("compiling with NVRTC {}", nvrtc.describe());
        // SAFETY: all work is on one stream, which orders it. Tracked events would be recorded into a capture.
        unsafe { gpu.context.disable_event_tracking() };
        // The default stream cannot be captured.
        let stream = gpu.context.new_stream()?;
        let blas = Cublas::find(&gpu, &stream);
        if let Err(absent) = &blas
            && !settings.lowering.exact
        {
            warn(format_args!("{absent}"));
        }
        let prelude = if settings.overlap == Overlap::Stressed { nvrtc::STALL } else { "" };
        let compiler = format!("{} {} {prelude}", nvrtc.identity(), gpu.target);
        let cache = KernelCache::new(settings.kernel_cache.as_deref(), compiler)?;
        let tuning = Tuning::default_for(gpu.card);
        Ok(Self { blas: blas.ok(), stream, gpu, nvrtc, cache, tuning, prelude })
    }

    /// Only a library's launch looks at the header.
    ///
    /// # Safety
    /// As for [`Device::launch`], with a table that has this header.
    unsafe fn submit(&mut self, launch: &Bound, header: Header) -> Result<()> {
        // SAFETY: the caller vouches for the launch.
        unsafe {
            match own(&*launch.module) {
                Compiled::Function(function, geometry) => self.start(function, geometry, launch),
                Compiled::Library(kernel) => {
                    let blas = self.blas.as_mut().ok_or_else(|| Error::Device("this tape needs cuBLAS".into()))?;
                    let gemm = Gemm::of(kernel, &launch.args, header).filter(|gemm| gemm.rows > 0);
                    gemm.map_or(Ok(()), |gemm| blas.multiply(&gemm))
                }
            }
        }
    }

    /// # Safety
    /// As for [`Device::capture`].
    unsafe fn record(&mut self, commands: &[Command]) -> Result<Option<CapturedGraph>> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        // SAFETY: the caller vouches for the commands, and a capture runs nothing.
        let recorded = commands.iter().try_for_each(|command| unsafe {
            match *command {
                Command::Copy { from, to, bytes } => self.copy(from, to, bytes),
                Command::Launch(ref launch) => self.submit(launch, Header::default()),
                Command::Library(ref launch, header) => self.submit(launch, header),
            }
        });
        // The capture must end even if a launch failed.
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags(0));
        recorded?;
        match graph {
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
            graph => Ok(graph?.map(|graph| Box::new(graph) as CapturedGraph)),
        }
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
}

impl Device for Cuda {
    fn description(&self) -> Description {
        Description {
            name: format!("{} ({})", self.gpu.name, self.gpu.target),
            target: self.gpu.target,
            needs_exact: self.blas.is_none(),
            shares_host_memory: self.gpu.is_integrated,
            graph_node_bytes: self.gpu.graph_node_bytes(),
            captures_library: self.blas.as_ref().is_some_and(Cublas::can_be_captured),
            tuning: Some(self.tuning),
        }
    }

    fn tune(&mut self, tuning: Tuning) {
        self.tuning = tuning;
    }

    fn identity(&self) -> Result<String> {
        let blas = self.blas.as_ref().map(|blas| &blas.description);
        Ok(format!("{} {} {} {blas:?} {:?}", self.gpu.identity(), self.nvrtc.identity(), self.prelude, self.tuning))
    }

    fn available_bytes(&self) -> Result<u64> {
        // What has been freed goes back to the GPU when the stream has ended.
        self.stream.synchronize()?;
        self.gpu.free_bytes()
    }

    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>> {
        let owner = self.stream.alloc_zeros::<u8>(bytes.max(1))?;
        let address = owner.device_ptr(&self.stream).0;
        Ok(Box::new(GpuMemory { _owner: owner, address }))
    }

    fn compile(&mut self, kernels: &[&Kernel]) -> Result<Vec<Module>> {
        let Self { gpu, nvrtc, prelude, .. } = &*self;
        self.cache.modules(
            kernels,
            Dialect::Cuda,
            &self.tuning,
            |source| nvrtc.compile(&[prelude, source].concat(), gpu.target).map(|compiled| compiled.cubin),
            |cubin, geometry| {
                let function = gpu.context.load_module(Ptx::from_binary(cubin.to_vec()))?.load_function("run")?;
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
        unsafe { self.submit(launch, table.header()) }
    }

    unsafe fn capture(&mut self, commands: &[Command]) -> Result<Option<CapturedGraph>> {
        // SAFETY: the caller vouches for the commands.
        while_capturing(|| unsafe { self.record(commands) })
    }

    unsafe fn replay(&mut self, graph: &CapturedGraph) -> Result<()> {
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
    unsafe fn time(&mut self, launches: &[Bound], table: Table) -> Result<Vec<Span>> {
        Release::TIMING.require(self.gpu.driver, "timing launches")?;
        let event = |_| self.stream.context().new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let events = (0..2 * launches.len()).map(event).collect::<std::result::Result<Vec<_>, _>>()?;
        for (launch, [start, end]) in launches.iter().zip(events.as_chunks().0) {
            start.record(&self.stream)?;
            // SAFETY: the caller vouches for the launches.
            unsafe { self.launch(launch, table)? };
            end.record(&self.stream)?;
        }
        self.stream.synchronize()?;
        let mut spans = Vec::new();
        for [start, end] in events.as_chunks().0 {
            spans.push(Span {
                start: f64::from(events[0].elapsed_ms(start)?) / 1e3,
                end: f64::from(events[0].elapsed_ms(end)?) / 1e3,
            });
        }
        Ok(spans)
    }

    fn peak(&self, _: bool) -> Option<f64> {
        None
    }
}

impl Copies for Cuda {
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
