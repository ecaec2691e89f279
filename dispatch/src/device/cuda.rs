//! An NVIDIA GPU, through its driver. The libraries are loaded at run time, and all its work runs on one stream.
//!
//! One thread may drive several GPUs, so each call first makes its own GPU's context current.

use std::any::Any;
use std::collections::HashSet;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaGraph, CudaStream, DriverError, result, sys};
use cudarc::nvrtc::Ptx;
use hipc_ir::backend::Geometry;
use hipc_ir::primitive::collective::Kind;
use hipc_ir::table::{Header, Table};
use hipc_ir::tape::Kernel;
use hipc_kernels::cuda::{Dialect, Tuning};

use super::cache::KernelCache;
use super::captures::while_capturing;
use super::cublas::Cublas;
use super::gpu::{Gpu, Release};
use super::gpu_memory::{Allocator, GpuMemory};
use super::nccl::{Communicator, Nccl};
use super::nvrtc::{self, Nvrtc};
use super::postbox::Postbox;
use super::team::Exchange;
use super::{
    Address, Bound, CapturedGraph, Command, Copies, Description, Device, Gemm, GpuModule, Memory, Module, Seat, Upload,
    own,
};
use crate::{Error, Overlap, Result, Settings, Span, warn};

/// One GPU, with its compiler and its libraries.
pub(crate) struct Cuda {
    // Fields drop in this order. The others wait for the GPU, which collectives may hold up until they are aborted.
    communicator: Option<Communicator>,
    /// Present if the model has several ranks.
    nccl: Option<Nccl>,
    postbox: Postbox,
    blas: Option<Cublas>,
    /// The rows, outputs and columns of the products that cuBLAS has run among collectives.
    known_products: HashSet<[usize; 3]>,
    stream: Arc<CudaStream>,
    gpu: Gpu,
    nvrtc: Nvrtc,
    cache: KernelCache,
    tuning: Tuning,
    /// What goes before each kernel's source.
    prelude: &'static str,
}

/// A kernel that the driver has loaded, or one that cuBLAS or NCCL runs.
type Compiled = GpuModule<CudaFunction>;

impl Cuda {
    /// How many GPUs the driver shows.
    pub fn count() -> Result<usize> {
        Gpu::count()
    }

    pub fn open(number: usize, settings: &Settings) -> Result<Self> {
        let gpu = Gpu::open(number)?;
        let nccl = (settings.lowering.ranks > 1).then(|| Nccl::find(Some(gpu.driver))).transpose()?;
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
        Ok(Self {
            communicator: None,
            nccl,
            postbox: Postbox::default(),
            blas: blas.ok(),
            known_products: HashSet::new(),
            stream,
            gpu,
            nvrtc,
            cache,
            tuning,
            prelude,
        })
    }

    fn bind(&self) -> Result<()> {
        Ok(self.gpu.context.bind_to_thread()?)
    }

    fn wait(&mut self) -> Result<()> {
        self.bind()?;
        match &mut self.communicator {
            Some(communicator) => communicator.wait(),
            None => Ok(self.stream.synchronize()?),
        }
    }

    /// Before it has joined, its own values stand for the other ranks'.
    ///
    /// # Safety
    /// The buffers are this GPU's and have the collective's sizes, and every rank that has joined makes the same call.
    unsafe fn exchange(&mut self, exchange: &Exchange) -> Result<()> {
        let &Exchange { kind, ranks, input, staging, output, .. } = exchange;
        let floats = exchange.floats();
        let gathered = staging.unwrap_or(output);
        // SAFETY: the caller vouches for the buffers, and a gather's has room for each rank's floats.
        unsafe {
            match (kind, &self.communicator) {
                (Kind::AllReduce, Some(communicator)) => communicator.all_reduce(input, output, floats)?,
                (Kind::AllGather, Some(communicator)) => communicator.all_gather(input, gathered, floats)?,
                (Kind::AllReduce, None) => self.copy(input, output, 4 * floats)?,
                (Kind::AllGather, None) => (0..ranks)
                    .try_for_each(|rank| self.copy(input, gathered + (4 * rank * floats) as u64, 4 * floats))?,
            }
            staging.map_or(Ok(()), |staging| (0..ranks).try_for_each(|rank| self.sort_rows(exchange, staging, rank)))
        }
    }

    /// Copies one rank's gathered rows to their place in each row of the output.
    ///
    /// # Safety
    /// As for [`Self::exchange`].
    unsafe fn sort_rows(&self, exchange: &Exchange, staging: Address, rank: usize) -> Result<()> {
        let row_bytes = 4 * exchange.width;
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: std::ptr::null(),
            srcDevice: staging + (rank * exchange.rows * row_bytes) as u64,
            srcArray: null_mut(),
            srcPitch: row_bytes,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: exchange.output + (rank * row_bytes) as u64,
            dstArray: null_mut(),
            dstPitch: exchange.ranks * row_bytes,
            WidthInBytes: row_bytes,
            Height: exchange.rows,
        };
        // SAFETY: both buffers have these rows for every rank.
        Ok(unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.stream.cu_stream()) }.result()?)
    }

    /// # Safety
    /// As for [`Cublas::multiply`].
    unsafe fn multiply(&mut self, gemm: &Gemm) -> Result<()> {
        // cuBLAS may load a kernel for a new shape. That waits for the GPU, and can hold up a rank that the GPU waits for.
        if self.communicator.is_some() && self.known_products.insert([gemm.rows, gemm.outputs, gemm.columns]) {
            self.wait()?;
        }
        let blas = self.blas.as_mut().ok_or_else(|| Error::Device("this tape needs cuBLAS".into()))?;
        // SAFETY: the caller vouches for the buffers.
        unsafe { blas.multiply(gemm) }
    }

    /// Gathers and adds up the ranks' numbers. Some machines let GPUs reach each other, and then lose or spoil what they send.
    fn try_collectives(&mut self, seat: &Seat) -> Result<()> {
        let ranks = seat.team.ranks;
        let mut expected = Vec::from_iter((1..=ranks).map(|number| number as f32));
        expected.push(expected.iter().sum());
        let mut found = vec![0.0f32; expected.len()];
        let own = self.allocate(4)?;
        let results = self.allocate(4 * found.len())?;
        let exchange =
            |kind, output| Exchange { kind, ranks, input: own.address(), staging: None, output, rows: 1, width: 1 };
        // SAFETY: the results have a float for each rank and one for the sum, and every rank that joins does the same.
        let mut trial = || unsafe {
            self.upload(own.address(), &expected[seat.rank].to_ne_bytes())?;
            self.exchange(&exchange(Kind::AllGather, results.address()))?;
            self.exchange(&exchange(Kind::AllReduce, results.address() + 4 * ranks as u64))?;
            self.download(results.address(), bytemuck::cast_slice_mut(&mut found))
        };
        if let Err(error) = trial() {
            // Freeing the buffers waits for the stream, which a collective may hold up for ever.
            self.communicator.iter_mut().for_each(Communicator::abort);
            return Err(error);
        }
        if found != expected {
            return Err(Error::Device(format!("collectives gave {found:?} for {expected:?}")));
        }
        Ok(())
    }

    /// Only a library's launch looks at the header.
    ///
    /// # Safety
    /// As for [`Device::launch`], with a table that has this header.
    unsafe fn submit(&mut self, launch: &Bound, header: Header) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the launch.
        unsafe {
            match own(&*launch.module) {
                Compiled::Function(function, geometry) => self.start(function, geometry, launch),
                Compiled::Library(kernel) => {
                    if let Some(exchange) = Exchange::of(kernel, &launch.args) {
                        return self.exchange(&exchange);
                    }
                    let gemm = Gemm::of(kernel, &launch.args, header).filter(|gemm| gemm.rows > 0);
                    gemm.map_or(Ok(()), |gemm| self.multiply(&gemm))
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

    fn join(&mut self, seat: Seat) -> Result<()> {
        let nccl = self.nccl.expect("only a GPU that was opened as a rank joins a team");
        tracing::info!("rank {} has NCCL {}", seat.rank, nccl.describe());
        self.communicator = Some(Communicator::join(nccl, seat.clone(), self.stream.clone())?);
        let advice = "try NCCL_P2P_DISABLE=1, which sends through the host's memory";
        self.try_collectives(&seat)
            .map_err(|error| Error::Device(format!("the GPUs failed a trial exchange: {error}; {advice}")))
    }

    fn wind_down(&mut self) {
        // cudarc keeps an earlier error for the next call, which then does nothing.
        _ = self.gpu.context.check_err();
        _ = self.bind();
        self.communicator.iter_mut().for_each(Communicator::abort_if_the_team_has_failed);
    }

    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>> {
        let has_pool = self.nccl.is_none() && self.gpu.context.has_async_alloc();
        let allocator = if has_pool { Allocator::Pool } else { Allocator::Plain };
        Ok(Box::new(GpuMemory::zeroed(&self.stream, allocator, bytes)?))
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
        self.wait()?;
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
        self.bind()?;
        // SAFETY: the caller vouches for the range. The driver has staged pageable memory by the time it returns.
        Ok(unsafe { result::memcpy_htod_async(to, bytes, self.stream.cu_stream()) }?)
    }

    unsafe fn post(&mut self, uploads: &[Upload], most_pending: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            if Postbox::can_take(uploads) {
                return self.postbox.post(&self.stream, uploads, most_pending);
            }
            uploads.iter().try_for_each(|upload| self.upload(upload.to, upload.bytes))
        }
    }

    /// Where two cards cannot reach each other's memory, the driver goes through the host's.
    unsafe fn receive(&mut self, to: Address, sender: &mut dyn Any, from: Address, bytes: usize) -> Result<bool> {
        let Some(sender) = sender.downcast_mut::<Cuda>() else { return Ok(false) };
        self.stream.wait(&sender.stream.record_event(None)?)?;
        let [own, senders] = [&self.gpu, &sender.gpu].map(|gpu| gpu.context.cu_ctx());
        self.bind()?;
        // SAFETY: the caller vouches for the ranges, and the two events order the copy among the work of both streams.
        unsafe { result::memcpy_peer_async(own, to, senders, from, bytes, self.stream.cu_stream())? };
        sender.stream.wait(&self.stream.record_event(None)?)?;
        Ok(true)
    }

    unsafe fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.bind()?;
        // The copy would wait with no limit.
        if self.communicator.is_some() {
            self.wait()?;
        }
        if !bytes.is_empty() {
            // SAFETY: the caller vouches for the range, and `bytes` stays borrowed until the stream has ended.
            unsafe { result::memcpy_dtoh_async(bytes, from, self.stream.cu_stream())? };
        }
        Ok(self.stream.synchronize()?)
    }

    unsafe fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the ranges.
        Ok(unsafe { result::memcpy_dtod_async(to, from, bytes, self.stream.cu_stream()) }?)
    }

    unsafe fn fill(&mut self, at: Address, bytes: usize, value: u8) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the range.
        Ok(unsafe { result::memset_d8_async(at, value, bytes, self.stream.cu_stream()) }?)
    }
}
