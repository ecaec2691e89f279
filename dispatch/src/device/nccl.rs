//! NVIDIA's library of collectives. Each rank calls it from a thread of its own, as its manual asks where graphs hold them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult, CUstream};
use cudarc::driver::{CudaStream, DriverError};

use super::Address;
use super::captures::between_captures;
use super::gpu::Version;
use super::libraries::{Candidate, Opened, Wanted, pip_install};
use super::team::{GLANCE, Seat};
use crate::{Error, Result};

const WANTED: Wanted = Wanted { name: "nccl", companion: "nccl-net" };
/// As `10000 * major + 100 * minor + patch`. It is the first release that was built for CUDA 12.
const OLDEST: c_int = 21602;
/// A wait spins for so long, since a sleep would add to every decoded token. It then sleeps between its looks.
const SPIN: Duration = Duration::from_millis(100);

// The types and values of nccl.h.

/// `ncclUniqueId`, by which the ranks of a communicator find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId([u8; 128]);
/// `ncclComm_t`, one rank's end of a communicator.
type Handle = *mut c_void;
/// `ncclResult_t`, which is 0 for success.
type Status = c_int;
type GetVersion = unsafe extern "C" fn(*mut c_int) -> Status;
type GetUniqueId = unsafe extern "C" fn(*mut UniqueId) -> Status;
type InitRank = unsafe extern "C" fn(*mut Handle, ranks: c_int, UniqueId, rank: c_int) -> Status;
type AllReduce =
    unsafe extern "C" fn(from: Address, to: Address, count: usize, ty: c_int, op: c_int, Handle, CUstream) -> Status;
type AllGather = unsafe extern "C" fn(from: Address, to: Address, count: usize, ty: c_int, Handle, CUstream) -> Status;
type GetAsyncError = unsafe extern "C" fn(Handle, *mut Status) -> Status;
/// `ncclCommDestroy` and `ncclCommAbort`.
type End = unsafe extern "C" fn(Handle) -> Status;
type Explain = unsafe extern "C" fn(Status) -> *const c_char;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

/// An open NCCL. It stays open until the process ends.
#[derive(Clone, Copy)]
pub(super) struct Nccl {
    library: &'static Opened,
    version: c_int,
}

fn version_in_words(version: c_int) -> String {
    format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
}

fn version_of(library: &Opened) -> Option<c_int> {
    let mut version = 0;
    // SAFETY: this is the function's type, and it only writes the number.
    let status = unsafe { library.function::<GetVersion>("ncclGetVersion").ok()?(&mut version) };
    (status == 0).then_some(version)
}

impl Nccl {
    /// Takes the first library that is new enough.
    pub fn find(driver: Option<Version>) -> Result<Self> {
        let mut cause = "NCCL was not found".to_owned();
        // cudarc's list of names for the loader lacks the one that NCCL's packages have.
        let candidates = WANTED.candidates().chain([Candidate::on_the_path("libnccl.so.2")]);
        for library in candidates.filter_map(Candidate::open) {
            match version_of(&library) {
                Some(version) if version >= OLDEST => return Ok(Self { library: library.keep(), version }),
                Some(version) => {
                    cause = format!("NCCL {} is older than {}", version_in_words(version), version_in_words(OLDEST));
                }
                None => {}
            }
        }
        let pip = pip_install(&format!("nvidia-nccl-cu{}", driver.map_or(13, |driver| driver.major)), None);
        Err(Error::Device(format!("{cause}, and --tensor-parallel needs it: install it with {pip}")))
    }

    /// Its version and its file.
    pub fn describe(self) -> String {
        format!("{}, from {}", version_in_words(self.version), self.library.path.display())
    }

    fn check(self, call: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: this is the function's type, and it gives a static text for any status.
        let text = unsafe { CStr::from_ptr(self.library.function::<Explain>("ncclGetErrorString")?(status)) };
        Err(Error::Device(format!("{call} failed: {}; NCCL_DEBUG=WARN shows more", text.to_string_lossy())))
    }

    fn unique_id(self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: this is the function's type, and it only writes the id.
        self.check("ncclGetUniqueId", unsafe { self.library.function::<GetUniqueId>("ncclGetUniqueId")?(&mut id) })?;
        Ok(id)
    }
}

/// One rank's end of a communicator, whose collectives run on one stream.
pub(super) struct Communicator {
    nccl: Nccl,
    /// Absent once it has been aborted.
    handle: Option<Handle>,
    all_reduce: AllReduce,
    all_gather: AllGather,
    get_async_error: GetAsyncError,
    destroy: End,
    abort: End,
    seat: Seat,
    stream: Arc<CudaStream>,
}

impl Communicator {
    /// Returns when all ranks have joined.
    pub fn join(nccl: Nccl, seat: Seat, stream: Arc<CudaStream>) -> Result<Self> {
        stream.context().bind_to_thread()?;
        let id = seat.team.id.get_or_init(|| nccl.unique_id().map_err(|error| error.to_string()));
        let id = id.clone().map_err(Error::Device)?;
        let library = nccl.library;
        let mut handle = null_mut();
        // SAFETY: these are the functions' types, the library stays open, and the rank's context is current.
        unsafe {
            let mut joined = Self {
                nccl,
                handle: None,
                all_reduce: library.function("ncclAllReduce")?,
                all_gather: library.function("ncclAllGather")?,
                get_async_error: library.function("ncclCommGetAsyncError")?,
                destroy: library.function("ncclCommDestroy")?,
                abort: library.function("ncclCommAbort")?,
                seat,
                stream,
            };
            let init: InitRank = library.function("ncclCommInitRank")?;
            let Seat { team, rank } = &joined.seat;
            nccl.check("ncclCommInitRank", init(&mut handle, team.ranks as c_int, id, *rank as c_int))?;
            joined.handle = Some(handle);
            Ok(joined)
        }
    }

    fn handle(&self) -> Result<Handle> {
        self.handle.ok_or_else(|| Error::Device("an earlier collective has failed".into()))
    }

    /// # Safety
    /// Both buffers are this GPU's and have so many floats, and every rank makes the same call.
    pub unsafe fn all_reduce(&self, from: Address, to: Address, floats: usize) -> Result<()> {
        // SAFETY: the handle is live, and the caller vouches for the rest.
        let status =
            unsafe { (self.all_reduce)(from, to, floats, FLOAT32, SUM, self.handle()?, self.stream.cu_stream()) };
        self.nccl.check("ncclAllReduce", status)
    }

    /// # Safety
    /// As for [`Self::all_reduce`], but `to` has so many floats for each rank.
    pub unsafe fn all_gather(&self, from: Address, to: Address, floats: usize) -> Result<()> {
        // SAFETY: the handle is live, and the caller vouches for the rest.
        let status = unsafe { (self.all_gather)(from, to, floats, FLOAT32, self.handle()?, self.stream.cu_stream()) };
        self.nccl.check("ncclAllGather", status)
    }

    /// Waits for the stream. A plain wait would never end if another rank had gone.
    pub fn wait(&mut self) -> Result<()> {
        let waited = self.poll();
        if waited.is_err() {
            self.abort();
        }
        waited
    }

    fn poll(&self) -> Result<()> {
        let handle = self.handle()?;
        let since = Instant::now();
        loop {
            // SAFETY: the stream is live.
            match unsafe { sys::cuStreamQuery(self.stream.cu_stream()) }.result() {
                Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => {}
                ended => return Ok(ended?),
            }
            let mut status = 0;
            // SAFETY: the handle is live, and the call only writes the status.
            self.nccl.check("ncclCommGetAsyncError", unsafe { (self.get_async_error)(handle, &mut status) })?;
            self.nccl.check("a collective", status)?;
            self.seat.team.may_wait_on(since)?;
            if since.elapsed() < SPIN { std::thread::yield_now() } else { std::thread::sleep(GLANCE) }
        }
    }

    pub fn abort_if_the_team_has_failed(&mut self) {
        if self.seat.team.has_failed() {
            self.abort();
        }
    }

    /// Ends the collectives that wait on the GPU. The call returns only when the graphs that hold any are gone, and those belong
    /// to this thread, so another makes it.
    pub fn abort(&mut self) {
        let Some(handle) = self.handle.take() else { return };
        let handle = handle as usize;
        let abort = self.abort;
        let context = self.stream.context().clone();
        let call = move || {
            // SAFETY: the handle is live, and nothing else uses it again.
            unsafe { abort(handle as Handle) };
            drop(context);
        };
        if let Err(error) = std::thread::Builder::new().name("nccl-abort".into()).spawn(call) {
            tracing::info!("the collectives could not be aborted: {error}");
        }
    }
}

impl Drop for Communicator {
    /// An orderly end needs all the ranks.
    fn drop(&mut self) {
        self.abort_if_the_team_has_failed();
        if let Some(handle) = self.handle.take() {
            // SAFETY: the handle is live, its graphs are gone, and nothing uses it again.
            between_captures(|| unsafe { (self.destroy)(handle) });
        }
    }
}

#[cfg(test)]
mod tests {
    use hipc_ir::primitive::collective::{Collective, Kind, Node};
    use hipc_ir::tape::{Access, Domain, Kernel, Operand, Param, RowType, Work};

    use super::*;
    use crate::device::{Bound, Command, Copies, Cuda, Device, Team};
    use crate::{DeviceKind, Settings};

    const ROWS: usize = 4;
    const WIDTH: usize = 300;

    fn value(rank: usize, row: usize, column: usize) -> f32 {
        (10_000 * rank + WIDTH * row + column) as f32
    }

    fn kernel(node: Node) -> Kernel {
        let result = RowType::f32(node.result_len(WIDTH)).into();
        let mut params = vec![
            Param { ty: RowType::f32(WIDTH).into(), access: Access::Read },
            Param { ty: result, access: Access::Write },
        ];
        let staging = (node.kind == Kind::AllGather).then(|| Operand::new(2));
        params.extend(staging.map(|_| Param { ty: result, access: Access::Scratch }));
        let work = Work::Collective(Collective { node, input: Operand::new(0), output: Operand::new(1), staging });
        Kernel { work, params, domain: Domain::All, rows: ROWS }
    }

    /// What one rank gets from a replayed graph that holds one collective.
    fn replayed(gpu: &mut Cuda, rank: usize, node: Node) -> Vec<f32> {
        let own = Vec::from_iter((0..ROWS * WIDTH).map(|at| value(rank, at / WIDTH, at % WIDTH)));
        let mut result = vec![0.0; ROWS * node.result_len(WIDTH)];
        let memory = [0; 3].map(|_| gpu.allocate(4 * result.len()).unwrap());
        let [input, output, staging] = memory.each_ref().map(|memory| memory.address());
        let module = gpu.compile(&[&kernel(node)]).unwrap().remove(0);
        let launch = Bound { module, args: vec![0, input, output, staging], places: Vec::new(), overlaps: false };
        // SAFETY: each buffer has room for the result, and outlives the graph. Every rank does the same.
        unsafe {
            gpu.upload(input, bytemuck::cast_slice(&own)).unwrap();
            let graph = gpu.capture(&[Command::Launch(launch)]).unwrap().unwrap();
            gpu.replay(&graph).unwrap();
            gpu.download(output, bytemuck::cast_slice_mut(&mut result)).unwrap();
        }
        result
    }

    /// With a single GPU it still shows that the library takes our calls.
    #[test]
    #[ignore = "it needs a GPU and NCCL, or the stand-in"]
    fn a_rank_on_each_gpu_gets_the_sum_and_the_rows_of_all() {
        let ranks = Cuda::count().unwrap();
        let team = Arc::new(Team::new(ranks, Duration::from_secs(120)));
        let mut settings = Settings::new(DeviceKind::Cuda, 1);
        settings.lowering.ranks = ranks.max(2);
        let run = |rank: usize| {
            let mut gpu = Cuda::open(rank, &settings).unwrap();
            gpu.join(Seat { team: team.clone(), rank }).unwrap();
            let sum = |at: usize| (0..ranks).map(|rank| value(rank, at / WIDTH, at % WIDTH)).sum::<f32>();
            assert_eq!(
                replayed(&mut gpu, rank, Node { kind: Kind::AllReduce, ranks }),
                Vec::from_iter((0..ROWS * WIDTH).map(sum))
            );
            let gathered =
                (0..ROWS * ranks * WIDTH).map(|at| value(at / WIDTH % ranks, at / WIDTH / ranks, at % WIDTH));
            assert_eq!(replayed(&mut gpu, rank, Node { kind: Kind::AllGather, ranks }), Vec::from_iter(gathered));
        };
        std::thread::scope(|scope| (0..ranks).for_each(|rank| drop(scope.spawn(move || run(rank)))));
    }
}
