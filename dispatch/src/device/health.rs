//! What this machine has for each device. Each function describes what it finds, or says how to get it.

use super::cublas::{self, Cublas};
use super::emulated;
use super::gpu::Gpu;
use super::nccl::Nccl;
use super::nvrtc::Nvrtc;
use crate::room::GPU_RESERVE;
use crate::{Error, Result, size};

/// How many GPUs the driver shows.
pub fn gpus() -> Result<usize> {
    Gpu::count()
}

/// One GPU and its driver.
pub fn gpu(number: usize) -> Result<String> {
    let gpu = Gpu::open(number)?;
    let free = gpu.free_bytes()?;
    let all = cudarc::driver::result::mem_get_info()?.1 as u64;
    let shared = if gpu.is_integrated { ", shared with the host" } else { "" };
    let card = format!("{} ({}), {} free of {}{shared}", gpu.name, gpu.target, size(free), size(all));
    if free <= GPU_RESERVE {
        return Err(Error::Device(format!("{card}, and hipc leaves {} free: stop what uses it", size(GPU_RESERVE))));
    }
    Ok(format!("{card}; the driver supports CUDA {}", gpu.driver))
}

/// The compiler that the GPU would get, or any if there is no GPU.
pub fn nvrtc() -> Result<String> {
    let found = match Gpu::open(0) {
        Ok(gpu) => Nvrtc::find(Some(gpu.target), Some(gpu.driver)),
        Err(_) => Nvrtc::find(None, None),
    };
    Ok(found?.describe())
}

pub fn cublas() -> Result<String> {
    match Gpu::open(0) {
        Ok(gpu) => Ok(Cublas::find(&gpu, &gpu.context.new_stream()?)?.description.clone()),
        Err(_) => cublas::locate(),
    }
}

pub fn nccl() -> Result<String> {
    Ok(Nccl::find(Gpu::open(0).ok().map(|gpu| gpu.driver))?.describe())
}

/// The compiler that the emulated GPU needs.
pub fn host_compiler() -> Result<String> {
    Ok(emulated::compiler_version()?.lines().next().unwrap_or_default().into())
}

pub fn memory() -> String {
    format!("{} available", size(super::host_bytes()))
}
