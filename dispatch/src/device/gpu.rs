//! An NVIDIA GPU and its driver: whether hipc can use them, and what they have.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_INTEGRATED, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use cudarc::driver::{CudaContext, DriverError, result, sys};
use hipc_kernels::{Target, cuda};

use super::host;
use crate::{Error, Result};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Error::Device(format!("the CUDA driver failed: {}", cause(error)))
    }
}

fn cause(error: DriverError) -> String {
    match error.error_string() {
        Ok(text) => format!("{} ({:?})", text.to_string_lossy(), error.0),
        Err(_) => format!("{:?}", error.0),
    }
}

/// A version of CUDA: the newest that a driver supports, or a library's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub major: i32,
    pub minor: i32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The first release of the driver that has something.
#[derive(Clone, Copy)]
pub(super) struct Release {
    cuda: Version,
    number: u32,
}

impl Release {
    /// A graph can hold overlapped launches.
    const OLDEST: Self = Self { cuda: Version { major: 12, minor: 3 }, number: 545 };
    /// A graph's node no longer takes 64 KiB of the GPU's memory.
    const SMALL_GRAPHS: Self = Self { cuda: Version { major: 12, minor: 4 }, number: 550 };
    /// It has the call that cudarc reads an event's time with.
    pub const TIMING: Self = Self { cuda: Version { major: 12, minor: 8 }, number: 570 };

    /// Refuses an older driver.
    pub fn require(self, found: Version, purpose: &str) -> Result<()> {
        if found >= self.cuda {
            return Ok(());
        }
        let number = self.number;
        Err(Error::Device(format!(
            "NVIDIA's driver supports CUDA {found}, but {purpose} needs driver {number} or later: install a newer one"
        )))
    }
}

fn not_started(error: DriverError) -> Error {
    Error::Device(format!("NVIDIA's driver would not start: {}", cause(error)))
}

/// The driver's version, if there is one that is new enough.
fn usable_driver() -> Result<Version> {
    // SAFETY: this only tries to open the library. Any other call would panic if it were absent.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::NoDriver);
    }
    let mut number = 0;
    // SAFETY: it only writes the number, and every driver has this call.
    unsafe { sys::cuDriverGetVersion(&mut number) }.result().map_err(not_started)?;
    let driver = Version { major: number / 1000, minor: number % 1000 / 10 };
    Release::OLDEST.require(driver, "hipc")?;
    Ok(driver)
}

/// A GPU that hipc has kernels for, with its context open.
pub(super) struct Gpu {
    pub context: Arc<CudaContext>,
    pub name: String,
    pub target: Target,
    pub card: cuda::Card,
    pub driver: Version,
    /// Whether its memory is the host's own.
    pub is_integrated: bool,
}

impl Gpu {
    /// How many GPUs the driver shows, or what is missing.
    pub fn count() -> Result<usize> {
        usable_driver()?;
        Ok(CudaContext::device_count().map_err(not_started)? as usize)
    }

    /// Opens the GPU that has this number, or says what is missing.
    pub fn open(number: usize) -> Result<Self> {
        let driver = usable_driver()?;
        let context = CudaContext::new(number).map_err(not_started)?;
        let name = context.name()?;
        let (major, minor) = context.compute_capability()?;
        let too_old =
            |_| Error::Device(format!("{name} is sm_{major}{minor}, and hipc needs sm_{} or later", cuda::OLDEST));
        let target = format!("sm_{major}{minor}").parse().map_err(too_old)?;
        let is_integrated = context.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        let multiprocessors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1) as usize;
        // All cards of one compute capability have the same multiprocessor.
        let card = cuda::Card { multiprocessors, ..cuda::Card::typical((10 * major + minor) as u32) };
        Ok(Self { context, name, target, card, driver, is_integrated })
    }

    /// With unified memory the driver counts the page cache as used, though the system gives it up on demand. That cache
    /// holds the very checkpoint which is to be loaded.
    pub fn free_bytes(&self) -> Result<u64> {
        if self.is_integrated {
            return Ok(host::available_bytes());
        }
        self.context.bind_to_thread()?;
        Ok(result::mem_get_info()?.0 as u64)
    }

    /// What to allow for each node of a graph. The older figure is from PyTorch's manual. NVIDIA gives none for later
    /// drivers, so the other is an allowance.
    pub fn graph_node_bytes(&self) -> u64 {
        if self.driver < Release::SMALL_GRAPHS.cuda { 64 << 10 } else { 8 << 10 }
    }

    /// Tells this card and driver from any other.
    pub fn identity(&self) -> String {
        let Self { name, target, driver, .. } = self;
        let multiprocessors = self.card.multiprocessors;
        // Many releases share a CUDA version. Where Linux's own kernel module runs, it names the release.
        let release = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
        format!("{name} {target} {multiprocessors} {:?} {driver} {release}", self.uuid())
    }

    /// Machines that share a home folder may have cards of one model, of which one is faulty.
    fn uuid(&self) -> Option<sys::CUuuid> {
        type GetUuid = unsafe extern "C" fn(*mut sys::CUuuid, sys::CUdevice) -> sys::CUresult;
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the library is open, this is the call's type in cuda.h, and it only writes the id.
        unsafe {
            let get = sys::culib().get::<GetUuid>("cuDeviceGetUuid_v2").ok()?;
            get(&mut uuid, self.context.cu_device()).result().ok()?;
        }
        Some(uuid)
    }
}
