//! Compiled kernels on disk, named by a digest of all that went into them.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hipc_ir::tape::{Geometry, Kernel, digest};
use hipc_kernels::cuda::{Dialect, specialize};
use rayon::prelude::*;
use tempfile::{NamedTempFile, TempDir};

use super::{GpuModule, Module};
use crate::{Error, Result};

pub(super) struct KernelCache {
    folder: PathBuf,
    /// The compiler's version and flags.
    compiler: String,
    /// Stands in where no folder was given, or it cannot be written.
    _temporary: Option<TempDir>,
}

fn failed(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::Device(format!("{}: {error}", path.display()))
}

impl KernelCache {
    pub fn new(folder: Option<&Path>, compiler: String) -> Result<Self> {
        if let Some(folder) = folder {
            match std::fs::create_dir_all(folder).and_then(|()| NamedTempFile::new_in(folder)) {
                Ok(_) => return Ok(Self { folder: folder.to_owned(), compiler, _temporary: None }),
                Err(error) => tracing::warn!("compiled kernels will not be kept: {}", failed(folder, error)),
            }
        }
        let temporary = TempDir::new().map_err(|error| failed(&std::env::temp_dir(), error))?;
        Ok(Self { folder: temporary.path().to_owned(), compiler, _temporary: Some(temporary) })
    }

    /// Specializes each kernel, compiles those that are not on disk, and loads them.
    pub fn modules<F: 'static>(
        &self,
        kernels: &[&Kernel],
        dialect: Dialect,
        compile: impl Fn(&str) -> Result<Vec<u8>> + Sync,
        load: impl Fn(&Path, &Geometry) -> std::result::Result<F, Box<dyn std::error::Error>>,
    ) -> Result<Vec<Module>> {
        let codes: Vec<_> =
            kernels.iter().map(|kernel| specialize(kernel).map(|code| (code.source(dialect), code.geometry))).collect();
        self.fill(codes.iter().flatten().map(|code| &code.0), compile)?;
        let module = |(kernel, code): (&&Kernel, Option<(String, Geometry)>)| {
            let Some((source, geometry)) = code else { return Ok(GpuModule::Library((*kernel).clone())) };
            let path = self.path(&source);
            load(&path, &geometry).map(|function| GpuModule::Function(function, geometry)).map_err(|error| {
                // If the file is damaged, the next run compiles it again.
                _ = std::fs::remove_file(&path);
                failed(
                    &path,
                    format!("cannot load this `{}` kernel, which has {geometry:?}: {error}", kernel.work.name()),
                )
            })
        };
        kernels.iter().zip(codes).map(|both| Ok(Rc::new(module(both)?) as Module)).collect()
    }

    fn path(&self, source: &str) -> PathBuf {
        self.folder.join(digest(&(&self.compiler, source)))
    }

    /// Compiles, side by side, the sources that have no file yet. A file appears whole or not at all.
    fn fill<'a>(
        &self,
        sources: impl Iterator<Item = &'a String>,
        compile: impl Fn(&str) -> Result<Vec<u8>> + Sync,
    ) -> Result<()> {
        let missing: BTreeSet<_> =
            sources.map(|source| (self.path(source), source)).filter(|entry| !entry.0.exists()).collect();
        missing.into_par_iter().try_for_each(|(path, source)| {
            let binary = compile(source)?;
            let write = || {
                let mut file = NamedTempFile::new_in(&self.folder)?;
                file.write_all(&binary)?;
                file.as_file().sync_data()?;
                file.persist(&path).map(drop).map_err(|error| error.error)
            };
            write().map_err(|error| failed(&path, error))
        })
    }
}
