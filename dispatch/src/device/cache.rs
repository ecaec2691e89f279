//! Compiled kernels on disk, named by a digest of all that went into them.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::rc::Rc;

use hipc_ir::backend::Geometry;
use hipc_ir::tape::{Kernel, digest};
use hipc_kernels::cuda::{Dialect, Tuning, specialize};
use rayon::prelude::*;

use super::{GpuModule, Module};
use crate::store::Store;
use crate::{Error, Result};

/// The form of an entry. It is part of each name, so releases that differ in it can share the folder.
const VERSION: u32 = 2;

/// What one compiler has made of each source: its binary, or its log.
pub(super) struct KernelCache {
    store: Store,
    /// The compiler's version and flags.
    compiler: String,
}

/// A kernel as the compiler takes it.
struct Code {
    source: String,
    geometry: Geometry,
}

impl KernelCache {
    pub fn new(folder: Option<&Path>, compiler: String) -> Result<Self> {
        Ok(Self { store: Store::open(folder, "compiled kernels")?, compiler })
    }

    pub fn folder(&self) -> &Path {
        self.store.folder()
    }

    /// Specializes each kernel, compiles side by side those that are not on disk, and loads them.
    pub fn modules<F: 'static>(
        &self,
        kernels: &[&Kernel],
        dialect: Dialect,
        tuning: &Tuning,
        compile: impl Fn(&str) -> Result<Vec<u8>> + Sync,
        load: impl Fn(&[u8], &Geometry) -> std::result::Result<F, Box<dyn std::error::Error>>,
    ) -> Result<Vec<Module>> {
        let code_of = |kernel: &&Kernel| {
            specialize(kernel, tuning).map(|code| Code { source: code.source(dialect), geometry: code.geometry })
        };
        let codes = Vec::from_iter(kernels.iter().map(code_of));
        let sources = BTreeSet::from_iter(codes.iter().flatten().map(|code| code.source.as_str()));
        let binaries = sources.into_par_iter().map(|source| Ok((source, self.get_or_compile(source, &compile)?)));
        let binaries: HashMap<_, _> = binaries.collect::<Result<_>>()?;

        let module = |kernel: &Kernel, code: &Option<Code>| {
            let Some(Code { source, geometry }) = code else { return Ok(GpuModule::Library(Box::new(kernel.clone()))) };
            let function = load(&binaries[source.as_str()], geometry).map_err(|error| {
                Error::Device(format!("cannot load a `{}` kernel, which has {geometry:?}: {error}", kernel.work.name()))
            });
            function.map(|function| GpuModule::Function(function, *geometry))
        };
        kernels.iter().zip(&codes).map(|(kernel, code)| Ok(Rc::new(module(kernel, code)?) as Module)).collect()
    }

    pub fn get_or_compile(&self, source: &str, compile: impl Fn(&str) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let name = digest(&(VERSION, &self.compiler, source));
        if let Some(kept) = self.store.get(&name) {
            return Ok(kept);
        }
        let made = compile(source)?;
        self.store.put(&name, &made);
        Ok(made)
    }
}
