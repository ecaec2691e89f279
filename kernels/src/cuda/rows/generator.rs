//! What is known while the code of one row program is written: its variables, and where its values are kept.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use hipc_ir::primitive::program::RowProgram;
use hipc_ir::tape::Kernel;

use super::passes::Staged;
use crate::cuda::code::THREADS;

/// How the threads of one or more blocks share out a loop over an array.
#[derive(Clone, Copy)]
pub(super) struct Sharing {
    /// A thread's first index.
    pub start: &'static str,
    /// The distance to its next.
    pub stride: usize,
}

impl Sharing {
    pub fn among(blocks: usize) -> Self {
        let start = if blocks > 1 { "block_y() * THREADS + thread_id()" } else { "thread_id()" };
        Self { start, stride: blocks * THREADS }
    }

    pub fn is_one_block(self) -> bool {
        self.stride == THREADS
    }
}

/// The code for one row program, as it is written.
pub(in crate::cuda) struct Generator<'a> {
    pub(super) kernel: &'a Kernel,
    pub(super) program: &'a RowProgram,
    pub(super) code: String,
    /// Where the block-wide result of a value is, in shared memory.
    pub(super) staged: HashMap<usize, usize>,
    pub(super) shared_floats: usize,
    /// The values that are in registers. A thread has every `THREADS`-th element of each, in an array `held<value>`.
    pub(super) held: HashSet<usize>,
    /// Inside a loop whose `i` is `step * THREADS + thread_id()`, its length.
    pub(super) stepped: Option<usize>,
    /// Of the loops that store.
    pub(super) sharing: Sharing,
    /// The variables in scope: by their definition, and by the value and index that they hold.
    defined: HashMap<String, String>,
    pub(super) elements: HashMap<(usize, String), String>,
    variables: usize,
}

impl<'a> Generator<'a> {
    pub fn new(kernel: &'a Kernel, program: &'a RowProgram) -> Self {
        let Staged { places, shared_floats } = Staged::of(program);
        Self {
            kernel,
            program,
            code: String::new(),
            staged: places,
            shared_floats,
            held: HashSet::new(),
            stepped: None,
            sharing: Sharing::among(1),
            defined: HashMap::new(),
            elements: HashMap::new(),
            variables: 0,
        }
    }

    /// Writes `open`, the body that `inside` generates, and `close`. Variables defined inside end there.
    pub(super) fn scope(&mut self, open: &str, inside: impl FnOnce(&mut Self) -> String, close: &str) {
        let defined = self.defined.clone();
        let elements = self.elements.clone();
        _ = writeln!(self.code, "{open}");
        let last = inside(self);
        _ = writeln!(self.code, "  {last}\n{close}");
        self.defined = defined;
        self.elements = elements;
    }

    /// The same for a loop of this length that one block shares out, in which held values can be read.
    pub(super) fn stepped_scope(
        &mut self,
        len: usize,
        open: &str,
        inside: impl FnOnce(&mut Self) -> String,
        close: &str,
    ) {
        self.stepped = Some(len);
        self.scope(open, inside, close);
        self.stepped = None;
    }

    pub(super) fn define(&mut self, ty: &str, value: String) -> String {
        if let Some(known) = self.defined.get(&value) {
            return known.clone();
        }
        let name = self.fresh();
        _ = writeln!(self.code, "  const {ty} {name} = {value};");
        self.defined.entry(value).or_insert(name).clone()
    }

    pub(super) fn fresh(&mut self) -> String {
        self.variables += 1;
        format!("v{}", self.variables)
    }
}
