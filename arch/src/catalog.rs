//! The tensors that a checkpoint's headers list, whatever the kind of file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use hipc_ir::format::Float;
use safetensors::Dtype;

use crate::blocks::BlockType;
use crate::file::Mapped;

/// The type of a stored tensor's elements: plain numbers, or GGML's blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Element {
    Plain(Dtype),
    Blocks(&'static BlockType),
}

impl Element {
    pub fn float(self) -> Option<Float> {
        match self {
            Element::Plain(Dtype::F32) => Some(Float::F32),
            Element::Plain(Dtype::F16) => Some(Float::F16),
            Element::Plain(Dtype::BF16) => Some(Float::Bf16),
            _ => None,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Element::Plain(dtype) => write!(f, "{dtype:?}"),
            Element::Blocks(kind) => f.write_str(kind.name),
        }
    }
}

/// A tensor as its file has it. Its bytes are known to lie inside the file.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub name: String,
    pub element: Element,
    pub shape: Vec<usize>,
    pub file: Arc<Mapped>,
    pub range: Range<usize>,
}

impl Stored {
    pub fn bytes(&self) -> &[u8] {
        &self.file.bytes[self.range.clone()]
    }

    /// The bytes of one row, when the tensor is taken as `rows` equal parts.
    pub fn row(&self, row: usize, rows: usize) -> &[u8] {
        let bytes = self.range.len() / rows;
        &self.bytes()[row * bytes..][..bytes]
    }

    /// Drops the pages that hold `part` of its `rows`.
    pub fn release(&self, part: &Range<usize>, rows: usize) {
        let at = |row: usize| self.range.start + row * (self.range.len() / rows);
        self.file.release(at(part.start)..at(part.end));
    }

    /// Whether another tensor has the same values. Tensors that are not floats must also have the same type.
    pub fn equals(&self, other: &Stored) -> bool {
        let same = match (self.element.float(), other.element.float()) {
            _ if self.shape != other.shape => false,
            (Some(own), Some(its)) if own != its => {
                let mut elements = 0..self.shape.iter().product();
                elements.all(|at| own.read(self.bytes(), at) == its.read(other.bytes(), at))
            }
            _ => self.element == other.element && self.bytes() == other.bytes(),
        };
        self.file.release(self.range.clone());
        other.file.release(other.range.clone());
        same
    }

    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// All axes but the last.
    pub fn leading(&self) -> &[usize] {
        &self.shape[..self.shape.len().saturating_sub(1)]
    }
}

/// The tensors in all of a checkpoint's files, under the names that the files give them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Catalog {
    pub tensors: BTreeMap<String, Stored>,
    /// Tensors that an index puts in a shard which could not be opened.
    pub unchecked: BTreeSet<String>,
    /// Whether a shard could not be opened and nothing says which tensors it has.
    pub incomplete: bool,
    /// What is wrong with the files, whatever the program.
    pub faults: Vec<String>,
    /// The tensors of the user's own, which have the program's names already.
    pub extra: BTreeSet<String>,
    /// The tensors that are keys of a GGUF header, which a program need not use.
    pub keys: BTreeSet<String>,
    /// What is odd about them, but harmless.
    pub warnings: Vec<String>,
    /// Whether the files have headers alone, and zeros in place of their values.
    pub lacks_values: bool,
}

impl Catalog {
    /// Each file that has a tensor, once.
    pub fn files(&self) -> Vec<Arc<Mapped>> {
        let by_path = BTreeMap::from_iter(self.tensors.values().map(|tensor| (&tensor.file.path, &tensor.file)));
        by_path.into_values().cloned().collect()
    }

    /// Adds the tensors of one file. A name that is there already is a fault.
    pub fn add(&mut self, tensors: Vec<Stored>) {
        for tensor in tensors {
            let file = tensor.file.path.display().to_string();
            if let Some(earlier) = self.tensors.insert(tensor.name.clone(), tensor) {
                self.faults.push(format!("{file}: `{}` is in {} too", earlier.name, earlier.file.path.display()));
            }
        }
    }
}
