//! NVIDIA's run-time compiler, which needs no GPU.

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};
use hipc_ir::tape::{Kernel, Target};
use hipc_kernels::cuda::{Dialect, specialize};

use crate::{Error, Result};

/// No multiply and add may fuse unless the source says so, or the bits would depend on what is around them.
const FLAGS: [&str; 3] = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space"];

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
fn version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the first call only tries to open the library, and the second is made only if it opened.
    if unsafe { sys::is_culib_present() && sys::nvrtcVersion(&mut major, &mut minor).result().is_ok() } {
        return Ok((major, minor));
    }
    let install = "install the CUDA toolkit, 12 or later, or `pip install nvidia-cuda-nvrtc`, and put the folder of libnvrtc in LD_LIBRARY_PATH";
    Err(Error::Device(format!("NVRTC was not found: {install}")))
}

pub(super) fn cubin(source: &str, target: Target) -> Result<Vec<u8>> {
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
        let log = |log: Vec<_>| CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned();
        let compiled = compiled.map_err(|error| {
            failed(&format!("{error}\n{}", result::get_program_log(program).map(log).unwrap_or_default()))
        });
        _ = result::destroy_program(program);
        compiled
    }
}

/// Compiles kernels for a GPU that need not be there, and gives how many had source of ours.
pub fn check(kernels: &[Kernel], target: Target) -> Result<usize> {
    use rayon::prelude::*;
    identity()?;
    let sources: std::collections::BTreeSet<_> =
        kernels.iter().filter_map(specialize).map(|code| code.source(Dialect::Cuda)).collect();
    sources.par_iter().try_for_each(|source| cubin(source, target).map(drop)).map(|()| sources.len())
}
