//! What this machine has for each device.

use super::{Cuda, emulated, nvrtc};
use crate::{Error, Result, size};

/// The GPU and its driver. Each function here describes what it finds, or says how to get it.
pub fn gpu() -> Result<String> {
    let (context, target, driver) = Cuda::first()?;
    let (free, all) = cudarc::driver::result::mem_get_info()?;
    let (name, free, all) = (context.name()?, size(free as u64), size(all as u64));
    Ok(format!(
        "{name} ({target}), {free} free of {all}; the driver supports CUDA {}.{}",
        driver / 1000,
        driver % 1000 / 10
    ))
}

pub fn nvrtc() -> Result<String> {
    if let Ok((context, _, driver)) = Cuda::first() {
        nvrtc::check_version(driver, context.compute_capability()?.0)?;
    }
    nvrtc::version().map(|(major, minor)| format!("{major}.{minor}"))
}

pub fn cublas() -> Result<String> {
    let install = "cuBLAS was not found, so a GPU prefills more slowly: install the CUDA toolkit, or `pip install nvidia-cublas` and put the folder of libcublas in LD_LIBRARY_PATH";
    // SAFETY: this only tries to open the library.
    unsafe { cudarc::cublas::sys::is_culib_present() }
        .then(|| "found".into())
        .ok_or_else(|| Error::Device(install.into()))
}

/// The compiler that the emulated GPU needs.
pub fn host_compiler() -> Result<String> {
    Ok(emulated::compiler_version()?.lines().next().unwrap_or_default().into())
}

pub fn memory() -> String {
    format!("{} available", size(super::host_bytes()))
}
