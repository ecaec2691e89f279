//! NVIDIA's run-time compiler, which needs no GPU.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};

use hipc_ir::DeviceId;
use hipc_ir::backend::Geometry;
use hipc_ir::tape::Tape;
use hipc_kernels::Target;
use hipc_kernels::cuda::{Dialect, Specialized, Tuning, specialize};
use rayon::prelude::*;

use super::cache::KernelCache;
use super::gpu::Version;
use super::libraries::{Candidate, Opened, Wanted, pip_install};
use crate::{Error, Result};

const WANTED: Wanted = Wanted { name: "nvrtc", companion: "nvrtc-builtins" };
const OLDEST: Version = Version { major: 12, minor: 0 };
/// From this version it caches through the driver, and a hit has no log. hipc has a cache of its own.
const FIRST_WITH_CACHE: Version = Version { major: 12, minor: 9 };

/// No multiply and add may fuse unless the source says so, or the bits would depend on what is around them.
const FLAGS: [&str; 4] = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space", "--ptxas-options=-v"];
/// Before a kernel's source, it makes the kernel stall after its wait.
pub(super) const STALL: &str = "#define STALL\n";

// The types of nvrtc.h.
type Program = *mut c_void;
type Status = c_int;
type Texts = *const *const c_char;
type GetVersion = unsafe extern "C" fn(major: *mut c_int, minor: *mut c_int) -> Status;
type GetNumbers = unsafe extern "C" fn(*mut c_int) -> Status;
type Explain = unsafe extern "C" fn(Status) -> *const c_char;
type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> Status;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> Status;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> Status;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> Status;
type Destroy = unsafe extern "C" fn(*mut Program) -> Status;

/// An open NVRTC.
pub(super) struct Nvrtc {
    library: &'static Opened,
    version: Version,
}

/// What NVRTC makes of a source.
pub(super) struct Compiled {
    pub cubin: Vec<u8>,
    pub log: String,
}

fn check(library: &Opened, status: Status) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: this is the function's type, and it gives a static text for any status.
    let text = unsafe { CStr::from_ptr(library.function::<Explain>("nvrtcGetErrorString")?(status)) };
    Err(Error::Device(text.to_string_lossy().into_owned()))
}

/// Gives the library's version, or says why it does not suit.
fn examine(library: &Opened, target: Option<Target>, driver: Option<Version>) -> Result<Version> {
    let mut version = Version { major: 0, minor: 0 };
    // SAFETY: this is the function's type, and it only writes the two numbers.
    let status = unsafe { library.function::<GetVersion>("nvrtcVersion")?(&mut version.major, &mut version.minor) };
    check(library, status)?;
    let fault = match (target, driver) {
        _ if version < OLDEST => format!("is older than {OLDEST}"),
        (_, Some(driver)) if version.major > driver.major => format!("is too new for a driver of CUDA {driver}"),
        (Some(target), _) if !targets(library)?.contains(&target) => format!("cannot compile for {target}"),
        _ => return Ok(version),
    };
    Err(Error::Device(format!("NVRTC {version} {fault}")))
}

/// The GPUs that a library compiles for.
fn targets(library: &Opened) -> Result<Vec<Target>> {
    let mut count = 0;
    // SAFETY: these are the functions' types, and the list has the length that the first call gives.
    unsafe {
        check(library, library.function::<GetNumbers>("nvrtcGetNumSupportedArchs")?(&mut count))?;
        let mut numbers = vec![0; count as usize];
        check(library, library.function::<GetNumbers>("nvrtcGetSupportedArchs")?(numbers.as_mut_ptr()))?;
        Ok(numbers.into_iter().map(|number| Target::Cuda(number as u32)).collect())
    }
}

impl Nvrtc {
    /// Takes the first library that knows the target, and whose output the driver can load.
    pub fn find(target: Option<Target>, driver: Option<Version>) -> Result<Self> {
        // One library may be found under several names.
        let mut faults = BTreeSet::new();
        for library in WANTED.candidates().filter_map(Candidate::open) {
            match examine(&library, target, driver) {
                Ok(version) => return Ok(Self { library: library.keep(), version }),
                Err(fault) => {
                    tracing::info!("passing over {}: {fault}", library.path.display());
                    faults.insert(fault.to_string());
                }
            }
        }
        let cause = if faults.is_empty() { "NVRTC was not found".into() } else { Vec::from_iter(faults).join("; ") };
        let pip = pip_install("nvidia-cuda-nvrtc", driver.map(|driver| driver.major));
        Err(Error::Device(format!("{cause}: install one that suits, with {pip} or the CUDA toolkit")))
    }

    /// Its version and its file.
    pub fn describe(&self) -> String {
        format!("{}, from {}", self.version, self.library.path.display())
    }

    /// All that decides its output, but for the source and the target.
    pub fn identity(&self) -> String {
        format!("NVRTC {} {FLAGS:?}", self.version)
    }

    pub fn compile(&self, source: &str, target: Target) -> Result<Compiled> {
        let mut flags = Vec::from(FLAGS.map(String::from));
        flags.push(format!("--gpu-architecture={target}"));
        if self.version >= FIRST_WITH_CACHE {
            flags.push("--no-cache".into());
        }
        self.run(source, &flags).map_err(|error| Error::Device(format!("NVRTC failed for {target}: {error}")))
    }

    fn run(&self, source: &str, flags: &[String]) -> Result<Compiled> {
        let text = |text: &str| CString::new(text).map_err(|error| Error::Device(error.to_string()));
        let source = text(source)?;
        let flags = flags.iter().map(|flag| text(flag)).collect::<Result<Vec<_>>>()?;
        let pointers = Vec::from_iter(flags.iter().map(|flag| flag.as_ptr()));
        let library = self.library;
        let mut program = null_mut();
        // SAFETY: these are the functions' types, the texts outlive the program, and nothing uses that once it is destroyed.
        unsafe {
            let create: Create = library.function("nvrtcCreateProgram")?;
            let compile: Compile = library.function("nvrtcCompileProgram")?;
            let destroy: Destroy = library.function("nvrtcDestroyProgram")?;
            check(library, create(&mut program, source.as_ptr(), null(), 0, null(), null()))?;
            let compiled = check(library, compile(program, pointers.len() as c_int, pointers.as_ptr()));
            let cubin = compiled.and_then(|()| self.output(program, "nvrtcGetCUBIN"));
            let log = self.output(program, "nvrtcGetProgramLog").unwrap_or_default();
            destroy(&mut program);
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
            Ok(Compiled { cubin: cubin.map_err(|error| Error::Device(format!("{error}\n{log}")))?, log })
        }
    }

    /// # Safety
    /// The program is live, and `getter` names a call that fills a buffer whose length `<getter>Size` gives.
    unsafe fn output(&self, program: Program, getter: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the caller vouches for the calls, and the buffer has the length that the first one gives.
        unsafe {
            check(self.library, self.library.function::<GetSize>(&format!("{getter}Size"))?(program, &mut size))?;
            let mut bytes = vec![0; size];
            check(self.library, self.library.function::<GetBytes>(getter)?(program, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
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

/// Compiles a tape's kernels for its main device, a GPU that need not be there.
/// A kernel that a library or the host runs gets nothing.
/// With a `cache`, the compiler's logs are kept there, and a kernel whose log is found is not compiled.
pub fn resources(tape: &Tape, target: Target, cache: Option<&Path>) -> Result<Vec<Option<Resources>>> {
    let Target::Cuda(capability) = target else {
        return Err(Error::Usage(format!("NVRTC does not compile for {target}")));
    };
    let nvrtc = Nvrtc::find(Some(target), None)?;
    let compiler = format!("the log of {} for {target}", nvrtc.identity());
    let logs = cache.map(|folder| KernelCache::new(Some(folder), compiler)).transpose()?;
    let compile = |source: &str| Ok(nvrtc.compile(source, target)?.log.into_bytes());
    let resources = |code: Specialized| {
        let source = code.source(Dialect::Cuda);
        let log = match &logs {
            Some(logs) => logs.get_or_compile(&source, compile)?,
            None => compile(&source)?,
        };
        let log = String::from_utf8_lossy(&log);
        let before = |words: &str| {
            let found = log.split_once(words).and_then(|(text, _)| text.split_whitespace().next_back()?.parse().ok());
            found.ok_or_else(|| Error::Device(format!("NVRTC's log has no count of{words}:\n{log}")))
        };
        let Geometry { threads, shared_bytes, .. } = code.geometry;
        Ok(Resources {
            registers: before(" registers")?,
            spilled_bytes: before(" bytes spill stores")?,
            stack_bytes: before(" bytes stack frame")?,
            threads,
            shared_bytes,
        })
    };
    let mut codes = Vec::from_iter(tape.kernels.iter().map(|_| None));
    for id in tape.kernels_on(DeviceId::MAIN) {
        codes[id.0] = specialize(&tape.kernels[id], &Tuning::typical(capability));
    }
    codes.into_par_iter().map(|code| code.map(resources).transpose()).collect()
}
