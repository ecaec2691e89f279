//! A GGUF file whose matrices are written one by one, and can be read back as weights.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use hipc_ir::TensorId;
use hipc_ir::format::{Format, Row, Weights};
use hipc_ir::graph::Graph;
use serde_json::{Map, Value};

use super::Conversion;
use super::listing::{FileTensor, Part, Role};
use crate::bind::extent;
use crate::ggml_type::GgmlType;
use crate::gguf::type_id;
use crate::gguf::write::{Layout, Listed, lay_out};

/// Where a matrix's rows go.
struct Slot {
    part: Part,
    kind: GgmlType,
    /// The byte at which the file's tensor starts.
    start: u64,
}

/// A file with its header and its exact tensors. Its matrices are zeros until they are written.
pub struct Draft {
    graph: Arc<Graph>,
    /// They serve for the exact tensors.
    originals: Arc<dyn Weights>,
    slots: HashMap<TensorId, Slot>,
    file: Mutex<File>,
    path: PathBuf,
    /// Set when a row could not be read back.
    has_failed: OnceLock<()>,
}

impl Conversion {
    /// `types` has one for each of [`Self::tensors`], and is not looked at for an exact one.
    pub fn layout(&self, keys: &Map<String, Value>, types: &[GgmlType]) -> Layout {
        let mut listed = Vec::new();
        for (tensor, &kind) in self.tensors.iter().zip(types) {
            let kind = if tensor.role == Role::Exact { GgmlType::F32 } else { kind };
            let (type_id, bytes) = match &tensor.original {
                Some(stored) => (type_id(stored.element), stored.range.len()),
                None => (kind.id(), kind.bytes(tensor.weights())),
            };
            listed.push(Listed { name: &tensor.name, shape: &tensor.shape, type_id, bytes });
        }
        lay_out(keys, &listed)
    }

    /// The values of an exact tensor, from all its parts.
    fn exact_bytes(&self, tensor: &FileTensor) -> Vec<u8> {
        let mut whole = vec![0.0; tensor.weights()];
        for part in &tensor.parts {
            let own = &self.model.graph.tensors[part.tensor];
            let values = self.model.weights.values(part.tensor, own);
            let width = values.len() / own.experts() / extent(own);
            for (row, values) in values.chunks(width).enumerate() {
                whole[part.place_of(own, row) * width..][..width].copy_from_slice(values);
            }
        }
        GgmlType::F32.round(&whole, 1, None)
    }
}

impl Draft {
    /// Writes to the empty file at `path`. The other arguments are those of [`Conversion::layout`].
    pub fn create(
        conversion: &Conversion,
        keys: &Map<String, Value>,
        types: &[GgmlType],
        path: &Path,
    ) -> io::Result<Self> {
        let layout = conversion.layout(keys, types);
        let mut file = File::options().read(true).write(true).open(path)?;
        file.write_all(&layout.header)?;
        file.set_len(layout.file_bytes)?;
        let mut slots = HashMap::new();
        for ((tensor, &kind), start) in conversion.tensors.iter().zip(types).zip(layout.starts) {
            file.seek(SeekFrom::Start(start))?;
            if let Some(stored) = &tensor.original {
                file.write_all(stored.bytes())?;
                stored.release(&(0..1), 1);
            } else if tensor.role == Role::Exact {
                file.write_all(&conversion.exact_bytes(tensor))?;
            } else {
                slots.extend(tensor.parts.iter().map(|&part| (part.tensor, Slot { part, kind, start })));
            }
        }
        Ok(Self {
            graph: conversion.model.graph.clone(),
            originals: conversion.model.weights.clone(),
            slots,
            file: Mutex::new(file),
            path: path.to_owned(),
            has_failed: OnceLock::new(),
        })
    }

    /// The type of a matrix that is to be written. An exact tensor has none.
    pub fn type_of(&self, tensor: TensorId) -> Option<GgmlType> {
        self.slots.get(&tensor).map(|slot| slot.kind)
    }

    fn row_bytes(&self, slot: &Slot) -> usize {
        slot.kind.bytes(self.graph.tensors[slot.part.tensor].columns())
    }

    /// Runs `work` on the file, at the start of one of a matrix's rows.
    fn at_row(&self, slot: &Slot, row: usize, work: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let place = slot.part.place_of(&self.graph.tensors[slot.part.tensor], row);
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(slot.start + (place * self.row_bytes(slot)) as u64))?;
        work(&mut file)
    }

    /// `bytes` has whole rows in the matrix's type, from the row `first` on.
    pub fn write_rows(&self, tensor: TensorId, first: usize, bytes: &[u8]) -> io::Result<()> {
        let slot = &self.slots[&tensor];
        let run = if slot.part.is_whole(&self.graph.tensors[tensor]) { bytes.len() } else { self.row_bytes(slot) };
        (first..)
            .zip(bytes.chunks(run))
            .try_for_each(|(row, bytes)| self.at_row(slot, row, |file| file.write_all(bytes)))
    }
}

impl Weights for Draft {
    fn format(&self, tensor: TensorId) -> Format {
        self.type_of(tensor).map_or_else(|| self.originals.format(tensor), GgmlType::format)
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let Some(slot) = self.slots.get(&tensor) else { return self.originals.read(tensor, row, out) };
        let mut bytes = vec![0; self.row_bytes(slot)];
        if self.at_row(slot, row, |file| file.read_exact(&mut bytes)).is_err() {
            _ = self.has_failed.set(());
        }
        slot.kind.unpack(&bytes, out);
    }

    fn release(&self, tensor: TensorId, rows: Range<usize>) {
        if !self.slots.contains_key(&tensor) {
            self.originals.release(tensor, rows);
        }
    }

    fn changed_file(&self) -> Option<&Path> {
        self.has_failed.get().map(|()| self.path.as_path()).or_else(|| self.originals.changed_file())
    }
}
