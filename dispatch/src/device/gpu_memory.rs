//! The allocations of an NVIDIA GPU.

use std::sync::Arc;

use cudarc::driver::{CudaStream, result};

use super::captures::between_captures;
use super::{Address, Memory};
use crate::Result;

/// Where an allocation comes from.
#[derive(Clone, Copy)]
pub(super) enum Allocator {
    /// The stream's pool, which never waits for the GPU.
    Pool,
    /// `cuMemAlloc`. Within one process NCCL may let a GPU write straight to another's buffers, and a pool's are closed to that.
    Plain,
}

/// An allocation of a GPU.
pub(super) struct GpuMemory {
    address: Address,
    allocator: Allocator,
    /// All that uses it runs on this.
    stream: Arc<CudaStream>,
}

impl GpuMemory {
    pub fn zeroed(stream: &Arc<CudaStream>, allocator: Allocator, bytes: usize) -> Result<Self> {
        let bytes = bytes.max(1);
        stream.context().bind_to_thread()?;
        // SAFETY: the stream is live and its context is current. The new bytes are set before anything reads them.
        unsafe {
            let address = match allocator {
                Allocator::Pool => result::malloc_async(stream.cu_stream(), bytes)?,
                Allocator::Plain => result::malloc_sync(bytes)?,
            };
            let memory = Self { address, allocator, stream: stream.clone() };
            result::memset_d8_async(address, 0, bytes, stream.cu_stream())?;
            Ok(memory)
        }
    }
}

impl Memory for GpuMemory {
    fn address(&self) -> Address {
        self.address
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        // A GPU that has faulted refuses every call, and its memory then goes with the context.
        _ = self.stream.context().bind_to_thread();
        // SAFETY: the address is this allocator's. Either call comes after all earlier work of the stream.
        _ = unsafe {
            match self.allocator {
                Allocator::Pool => result::free_async(self.address, self.stream.cu_stream()),
                Allocator::Plain => {
                    _ = self.stream.synchronize();
                    between_captures(|| result::free_sync(self.address))
                }
            }
        };
    }
}
