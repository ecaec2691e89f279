//! NVIDIA's library of matrix products, which serves a GPU's prefill.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use hipc_kernels::Target;

use super::captures::between_captures;
use super::gpu::{Gpu, Version};
use super::libraries::{Candidate, Opened, Wanted, pip_install};
use super::{Address, Gemm};
use crate::{Error, Result};

const WANTED: Wanted = Wanted { name: "cublas", companion: "cublasLt" };
const OLDEST: Version = Version { major: 12, minor: 0 };
/// An older one starts on these GPUs, and has no kernels for them.
const OLDEST_FROM_SM_100: Version = Version { major: 12, minor: 8 };
/// What its manual advises for the largest cards.
const WORKSPACE_BYTES: usize = 32 << 20;

// The types and values of cublas_api.h and library_types.h.

/// `cublasHandle_t`, the library's context.
type Handle = *mut c_void;
/// `cublasStatus_t`, which is 0 for success.
type Status = c_int;
/// `cublasCreate_v2`, which makes a handle.
type Create = unsafe extern "C" fn(*mut Handle) -> Status;
/// `cublasDestroy_v2`, which frees one.
type Destroy = unsafe extern "C" fn(Handle) -> Status;
/// `cublasGetVersion_v2`, which gives `10000 * major + 100 * minor + patch`.
type GetVersion = unsafe extern "C" fn(Handle, *mut c_int) -> Status;
/// `cublasSetStream_v2`, which says where a handle's products run.
type SetStream = unsafe extern "C" fn(Handle, CUstream) -> Status;
/// `cublasSetWorkspace_v2`, which gives a handle its scratch. Setting the stream takes that away again.
type SetWorkspace = unsafe extern "C" fn(Handle, Address, usize) -> Status;
/// `cublasGemmEx`, which computes `c = alpha * a * b + beta * c`.
#[rustfmt::skip]
type GemmEx = unsafe extern "C" fn(
    handle: Handle, a_operation: c_int, b_operation: c_int, m: c_int, n: c_int, k: c_int,
    alpha: *const f32, a: Address, a_type: c_int, a_leading: c_int, b: Address, b_type: c_int, b_leading: c_int,
    beta: *const f32, c: Address, c_type: c_int, c_leading: c_int, compute_type: c_int, algorithm: c_int,
) -> Status;
const OP_N: c_int = 0;
const OP_T: c_int = 1;
const R_32F: c_int = 0;
const R_16BF: c_int = 14;
const COMPUTE_32F: c_int = 68;
const GEMM_DEFAULT: c_int = -1;

/// Makes an error of a call's status, unless that is success.
fn check(call: &str, status: Status) -> Result<()> {
    let cause = match status {
        0 => return Ok(()),
        1 => "it is not initialized",
        3 => "it has no memory",
        7 => "a value is invalid",
        8 | 15 => "this GPU or these types are not supported",
        13 => "a kernel did not run",
        _ => "an internal error",
    };
    Err(Error::Device(format!("{call} failed with status {status}: {cause}")))
}

/// A handle of cuBLAS, whose products run on one stream.
pub(super) struct Cublas {
    handle: Handle,
    gemm_ex: GemmEx,
    destroy: Destroy,
    set_workspace: Option<SetWorkspace>,
    /// Its version if it tells that, and its file.
    pub description: String,
    /// Its scratch, from its first product on. Without that it allocates its own, which must not happen in a capture.
    workspace: Option<CudaSlice<u8>>,
    stream: Arc<CudaStream>,
}

/// The libraries whose names do not say that they are too old, or too new for the driver.
fn installed(driver: Option<Version>) -> impl Iterator<Item = Opened> {
    let majors = OLDEST.major..=driver.map_or(i32::MAX, |driver| driver.major);
    let suits = move |candidate: &Candidate| candidate.major_in_name().is_none_or(|major| majors.contains(&major));
    WANTED.candidates().filter(suits).filter_map(Candidate::open)
}

/// The error for having no library to use, with how to install one.
fn absent(driver: Option<Version>, cause: &str) -> Error {
    let pip = pip_install("nvidia-cublas", driver.map(|driver| driver.major));
    Error::Device(format!("{cause}, so prefill on a GPU runs as with --exact: install the CUDA toolkit, or {pip}"))
}

/// Where the library is, on a machine with no GPU to start it on.
pub(super) fn locate() -> Result<String> {
    let library = installed(None).next().ok_or_else(|| absent(None, "cuBLAS was not found"))?;
    Ok(library.keep().path.display().to_string())
}

impl Cublas {
    /// Takes the first library that starts and knows the GPU. One that is newer than the driver does not start.
    pub fn find(gpu: &Gpu, stream: &Arc<CudaStream>) -> Result<Self> {
        let mut cause = format!("no cuBLAS for CUDA {} was found", gpu.driver.major);
        for library in installed(Some(gpu.driver)) {
            // SAFETY: the library is kept if a handle comes of it.
            match unsafe { Self::start(&library, gpu.target, stream) } {
                Ok(started) => {
                    library.keep();
                    return Ok(started);
                }
                Err(error) => cause = format!("{} cannot be used ({error})", library.path.display()),
            }
        }
        Err(absent(Some(gpu.driver), &cause))
    }

    /// Makes a handle on the stream, and refuses a library whose version is too old for the target.
    ///
    /// # Safety
    /// The library stays open while the result lives.
    unsafe fn start(library: &Opened, target: Target, stream: &Arc<CudaStream>) -> Result<Self> {
        stream.context().bind_to_thread()?;
        let mut handle = null_mut();
        let mut number = 0;
        // SAFETY: these are the functions' types, the caller keeps the library, and the handle keeps its stream alive.
        let mut started = unsafe {
            let create: Create = library.function("cublasCreate_v2")?;
            let set_stream: SetStream = library.function("cublasSetStream_v2")?;
            let gemm_ex = library.function("cublasGemmEx")?;
            let destroy = library.function("cublasDestroy_v2")?;
            check("cublasCreate", between_captures(|| create(&mut handle)))?;
            let description = library.path.display().to_string();
            let set_workspace = library.function("cublasSetWorkspace_v2").ok();
            let started =
                Self { handle, gemm_ex, destroy, set_workspace, description, workspace: None, stream: stream.clone() };
            check("cublasSetStream", set_stream(handle, stream.cu_stream()))?;
            let Ok(get_version) = library.function::<GetVersion>("cublasGetVersion_v2") else { return Ok(started) };
            check("cublasGetVersion", get_version(handle, &mut number))?;
            started
        };
        let version = Version { major: number / 10_000, minor: number / 100 % 100 };
        let oldest = if matches!(target, Target::Cuda(100..)) { OLDEST_FROM_SM_100 } else { OLDEST };
        if version < oldest {
            return Err(Error::Device(format!("{target} needs {oldest} or later")));
        }
        started.description = format!("{version}.{}, from {}", number % 100, started.description);
        Ok(started)
    }

    pub fn can_be_captured(&self) -> bool {
        self.set_workspace.is_some()
    }

    fn give_workspace(&mut self) -> Result<()> {
        let (None, Some(set_workspace)) = (&self.workspace, self.set_workspace) else { return Ok(()) };
        let workspace = self.workspace.insert(self.stream.alloc_zeros(WORKSPACE_BYTES)?);
        let address = workspace.device_ptr(&self.stream).0;
        // SAFETY: the handle is live, and the workspace outlives it.
        check("cublasSetWorkspace", unsafe { set_workspace(self.handle, address, WORKSPACE_BYTES) })
    }

    /// cuBLAS is column-major, so it computes the transpose: the weights times the rows.
    ///
    /// # Safety
    /// The three buffers are this GPU's, and have the product's sizes.
    pub unsafe fn multiply(&mut self, gemm: &Gemm) -> Result<()> {
        self.give_workspace()?;
        let outputs = gemm.outputs as c_int;
        let rows = gemm.rows as c_int;
        let columns = gemm.columns as c_int;
        let pitch = gemm.input_pitch as c_int;
        // SAFETY: the caller vouches for the buffers, and the two factors are read before the call returns.
        #[rustfmt::skip]
        let status = unsafe {
            (self.gemm_ex)(
                self.handle, OP_T, OP_N, outputs, rows, columns,
                &1.0, gemm.weight, R_16BF, columns, gemm.input, R_16BF, pitch,
                &0.0, gemm.output, R_32F, outputs, COMPUTE_32F, GEMM_DEFAULT,
            )
        };
        check("cublasGemmEx", status)
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // A GPU that has faulted refuses every call, and its handle then goes with the context.
        if self.stream.context().bind_to_thread().is_ok() {
            // SAFETY: the handle is live, and nothing uses it again.
            between_captures(|| unsafe { (self.destroy)(self.handle) });
        }
    }
}
