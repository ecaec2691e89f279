//! Finds NVIDIA's libraries: on the loader's path first, and then where pip, conda and the CUDA toolkit put them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, OnceLock};

use libloading::Library;

use crate::{Error, Result};

/// A library that hipc can use.
pub(super) struct Wanted {
    /// `nvrtc` stands for `libnvrtc.so`, with any version after it.
    pub name: &'static str,
    /// A second library that it opens by name. The loader would not look for that beside the first.
    pub companion: &'static str,
}

/// A file that may be the wanted library, or a name for the loader to look up.
pub(super) struct Candidate {
    pub path: PathBuf,
    companions: Vec<PathBuf>,
}

/// A library that is open, with its companions.
pub(super) struct Opened {
    pub path: PathBuf,
    library: Library,
    _companions: Vec<Library>,
}

impl Wanted {
    /// Every place where it may be, best first. No folder is read until the loader's names are used up.
    pub fn candidates(&self) -> impl Iterator<Item = Candidate> {
        let names = cudarc::get_lib_name_candidates(self.name);
        let on_the_path = names.into_iter().map(|name| Candidate::on_the_path(&name));
        // `FOLDERS` is dereferenced inside the closure, so that it is made only if the iterator comes this far.
        let folders = std::iter::once(&FOLDERS).flat_map(|folders| folders.iter());
        on_the_path.chain(folders.flat_map(|folder| self.candidates_in(folder)))
    }

    fn candidates_in(&self, folder: &Path) -> Vec<Candidate> {
        let mut files = entries(folder, &format!("lib{}.so", self.name));
        // A library has several names, which are links to one file. Only the first is kept.
        files.dedup_by_key(|file| file.canonicalize().ok());
        let candidate = |path| Candidate { path, companions: entries(folder, &format!("lib{}.so", self.companion)) };
        files.into_iter().map(candidate).collect()
    }
}

impl Candidate {
    /// A name for the loader to look up.
    pub fn on_the_path(name: &str) -> Self {
        Self { path: name.into(), companions: Vec::new() }
    }

    /// The 12 of `libcublas.so.12`.
    pub fn major_in_name(&self) -> Option<i32> {
        let (_, version) = self.path.file_name()?.to_str()?.split_once(".so.")?;
        version.split('.').next()?.parse().ok()
    }

    /// Gives nothing if the loader cannot find or load it.
    pub fn open(self) -> Option<Opened> {
        // SAFETY: these have the names of NVIDIA's libraries, whose initializers ask nothing of the process.
        let open = |path: &PathBuf| unsafe { Library::new(path) }.ok();
        let companions = self.companions.iter().filter_map(open).collect();
        let library = open(&self.path)?;
        Some(Opened { path: self.path, library, _companions: companions })
    }
}

impl Opened {
    /// # Safety
    /// `F` is the function's type, and it is called only while this library is open.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let found = unsafe { self.library.get::<F>(name) };
        let function = found.map_err(|_| Error::Device(format!("{} has no `{name}`", self.path.display())))?;
        Ok(*function)
    }

    /// Keeps it open until the process ends, so that a later model finds it loaded.
    pub fn keep(self) -> &'static Opened {
        Box::leak(Box::new(self))
    }
}

/// The `sys.path` of the Python that hipc runs in, if it runs in one.
static EMBEDDING_PYTHON: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Has the libraries looked for first among these folders of Python packages. It counts before any model is loaded, once.
pub fn set_python_path(packages: Vec<PathBuf>) {
    _ = EMBEDDING_PYTHON.set(packages);
}

/// The folders that may hold the libraries: pip's, and then those of conda and the toolkit. None is relative, so the
/// working directory never decides what code is loaded.
static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let prefixes = prefixes();
    let mut folders = wheel_folders(&prefixes);
    for prefix in &prefixes {
        folders.push(prefix.join("lib64"));
        folders.push(prefix.join("lib"));
        for target in entries(&prefix.join("targets"), "") {
            folders.push(target.join("lib"));
        }
    }
    // A folder is kept if it exists, and only the first time that it comes, under whatever name.
    let mut seen = std::collections::HashSet::new();
    folders.retain(|folder| folder.is_absolute() && folder.canonicalize().is_ok_and(|real| seen.insert(real)));
    folders
});

/// The library folders of NVIDIA's wheels: for the Python that hipc runs in, or else the user's `python3`,
/// and then for each Python under these prefixes.
fn wheel_folders(prefixes: &[PathBuf]) -> Vec<PathBuf> {
    let mut packages = EMBEDDING_PYTHON.get().cloned().unwrap_or_else(python_path);
    for python in prefixes.iter().flat_map(|prefix| entries(&prefix.join("lib"), "python3")) {
        packages.push(python.join("site-packages"));
        packages.push(python.join("dist-packages"));
    }
    let wheels = packages.iter().flat_map(|folder| entries(&folder.join("nvidia"), ""));
    wheels.map(|wheel| wheel.join("lib")).collect()
}

/// The roots of environments and toolkits: those that are active or named, and then the usual ones.
fn prefixes() -> Vec<PathBuf> {
    let named = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    let mut prefixes = Vec::from_iter(named.map(PathBuf::from));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let programs = std::env::split_paths(&path).filter(|folder| folder.file_name() == Some(OsStr::new("bin")));
    prefixes.extend(programs.filter_map(|folder| folder.parent().map(Path::to_owned)));
    if let Some(home) = std::env::home_dir() {
        prefixes.push(home.join(".local"));
    }
    prefixes.extend(entries(Path::new("/usr/local"), "cuda"));
    prefixes.push("/opt/cuda".into());
    prefixes
}

/// Where the user's `python3` has its packages. Only it can tell, behind a version manager's shim.
fn python_path() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null());
    let printed = python.output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).lines().map(PathBuf::from).collect()
}

/// A folder's entries whose names start so, in the order of those names. What cannot be read is left out.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let Ok(all) = std::fs::read_dir(folder) else { return Vec::new() };
    let matching = all.flatten().filter(|entry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()));
    let mut paths = Vec::from_iter(matching.map(|entry| entry.path()));
    paths.sort();
    paths
}

/// The pip command that installs a library for a driver of this CUDA version.
pub(super) fn pip_install(package: &str, cuda_major: Option<i32>) -> String {
    match cuda_major {
        Some(12) => format!("`pip install -U {package}-cu12`"),
        Some(major) => format!("`pip install -U '{package}=={major}.*'`"),
        None => format!("`pip install {package}`"),
    }
}
