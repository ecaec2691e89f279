//! NVIDIA's run-time compiler, which needs no GPU.

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};
use hipc_ir::tape::{Geometry, Kernel, Target};
use hipc_kernels::cuda::{Dialect, Specialized, specialize};

use crate::{Error, Result};

/// No multiply and add may fuse unless the source says so, or the bits would depend on what is around them.
const FLAGS: [&str; 4] = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space", "--ptxas-options=-v"];
/// Before a kernel's source, it makes the kernel stall after its wait.
pub(super) const STALL: &str = "#define STALL\n";

/// The compiler's version and flags.
pub(super) fn identity() -> Result<String> {
    Ok(format!("NVRTC {:?} {FLAGS:?}", version()?))
}

/// Refuses a compiler that does not know the GPU, or whose output the driver could not load.
pub(super) fn check_version(driver: i32, gpu_major: i32) -> Result<()> {
    let ((major, minor), driver) = (version()?, driver / 1000);
    let advice = match (major, minor) {
        _ if major > driver => format!(
            "the driver is for CUDA {driver}: update it, or `pip install nvidia-cuda-nvrtc-cu{driver} nvidia-cublas-cu{driver}`"
        ),
        found if found < if gpu_major >= 10 { (12, 8) } else { (12, 0) } => {
            "too old for this GPU: install a newer one".into()
        }
        _ => return Ok(()),
    };
    Err(Error::Device(format!("NVRTC is {major}.{minor}, and {advice}")))
}

/// Or how to get the compiler.
pub(super) fn version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the first call only tries to open the library, and the second is made only if it opened.
    if unsafe { sys::is_culib_present() && sys::nvrtcVersion(&mut major, &mut minor).result().is_ok() } {
        return Ok((major, minor));
    }
    let install = "install the CUDA toolkit, 12 or later, or `pip install nvidia-cuda-nvrtc`, and put the folder of libnvrtc in LD_LIBRARY_PATH";
    Err(Error::Device(format!("NVRTC was not found: {install}")))
}

/// The cubin, and the compiler's log.
pub(super) fn compile(source: &str, target: Target) -> Result<(Vec<u8>, String)> {
    let failed = |error: &dyn std::fmt::Display| Error::Device(format!("NVRTC failed for {target}: {error}"));
    let source = CString::new(source).map_err(|error| failed(&error))?;
    let program = result::create_program(&source, None).map_err(|error| failed(&error))?;
    let flags = Vec::from_iter(FLAGS.map(String::from).into_iter().chain([format!("--gpu-architecture={target}")]));
    // SAFETY: `program` and `source` outlive every call, `cubin` has the size that NVRTC asked for, and a log ends in NUL.
    unsafe {
        let compiled = result::compile_program(program, &flags).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let log =
            result::get_program_log(program).map(|log| CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned());
        let log = log.unwrap_or_default();
        _ = result::destroy_program(program);
        Ok((compiled.map_err(|error| failed(&format!("{error}\n{log}")))?, log))
    }
}

/// What a compiled kernel takes of a multiprocessor.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    /// For each thread.
    pub registers: usize,
    pub spilled_bytes: usize,
    pub stack_bytes: usize,
    /// For each block.
    pub threads: usize,
    pub shared_bytes: usize,
}

/// Compiles kernels for a GPU that need not be there. A kernel that a library or the host runs gets nothing.
pub fn check(kernels: &[Kernel], target: Target) -> Result<Vec<Option<Resources>>> {
    use rayon::prelude::*;
    identity()?;
    let resources = |code: Specialized| {
        let (log, Geometry { threads, shared_bytes, .. }) =
            (compile(&code.source(Dialect::Cuda), target)?.1, code.geometry);
        let before = |words: &str| {
            let found = log.split_once(words).and_then(|(text, _)| text.split_whitespace().next_back()?.parse().ok());
            found.ok_or_else(|| Error::Device(format!("NVRTC's log has no count of{words}:\n{log}")))
        };
        let (spilled_bytes, stack_bytes) = (before(" bytes spill stores")?, before(" bytes stack frame")?);
        Ok(Resources { registers: before(" registers")?, spilled_bytes, stack_bytes, threads, shared_bytes })
    };
    kernels.par_iter().map(|kernel| specialize(kernel).map(resources).transpose()).collect()
}
