//! Safetensors files that are read and written a piece at a time, so that their size costs no memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hipc_ir::format::Float;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use crate::output::OutputFile;

const LARGEST_HEADER: u64 = 100 << 20;

/// An open safetensors file, of which only the header is in memory.
pub struct Reader {
    pub path: PathBuf,
    pub header: Metadata,
    file: File,
    /// The byte at which the tensors' values start.
    data_at: u64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read_header(path).with_context(|| path.display().to_string())
    }

    /// A file starts with 8 bytes that give its header's length, and then has the header as JSON.
    fn read_header(path: &Path) -> Result<Self> {
        let mut file = hipc_files::open(path)?;
        let size = file.metadata()?.len();
        let mut prefix = [0; 8];
        let length = match file.read_exact(&mut prefix) {
            Ok(()) => u64::from_le_bytes(prefix),
            Err(_) => u64::MAX,
        };
        let room = LARGEST_HEADER.min(size.saturating_sub(8));
        ensure!(length <= room, "not a safetensors file, or cut short inside its header");
        let json = BufReader::new((&file).take(length));
        let header: Metadata = serde_json::from_reader(json).context("not a safetensors file")?;
        let data_at = 8 + length;
        let promised = data_at.saturating_add(header.data_len() as u64);
        ensure!(promised <= size, "cut short: it has {size} of {promised} bytes");
        Ok(Self { path: path.to_owned(), header, file, data_at })
    }

    /// Whether a path holds recorded logits, and not weights.
    pub fn is_record(path: &Path) -> Result<bool> {
        let other_format = path.extension().is_some_and(|extension| extension == "gguf" || extension == "json");
        if !path.is_file() || other_format {
            return Ok(false);
        }
        let file = Self::open(path)?;
        Ok(["logits", "tokens", "hidden.0"].iter().any(|name| file.header.info(name).is_some()))
    }

    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).with_context(|| format!("{}: it has no tensor `{name}`", self.path.display()))
    }

    /// The rows and the width of a tensor. A leading axis of 1 is skipped if the axis after it has the `rows` expected.
    pub fn table(&self, name: &str, rows: usize) -> Result<(usize, usize)> {
        let shape = match &self.info(name)?.shape[..] {
            [1, rest @ ..] if rest.len() > 1 && rest[0] == rows => rest,
            shape => shape,
        };
        let found_rows = shape.first().copied().unwrap_or(1);
        let width: usize = shape.iter().skip(1).product();
        Ok((found_rows, width))
    }

    pub fn elements(&self, name: &str) -> Result<usize> {
        Ok(self.info(name)?.shape.iter().product())
    }

    fn bytes(&self, name: &str, elements: &Range<usize>) -> Result<Vec<u8>> {
        let info = self.info(name)?;
        ensure!(
            elements.end <= self.elements(name)?,
            "{}: `{name}` is too short, with the shape {:?}",
            self.path.display(),
            info.shape
        );
        let size = info.dtype.bitsize() / 8;
        let mut bytes = vec![0; elements.len() * size];
        let (tensor_at, _) = info.data_offsets;
        let start = self.data_at + (tensor_at + elements.start * size) as u64;
        let path = || self.path.display().to_string();
        let mut file = &self.file;
        file.seek(SeekFrom::Start(start)).with_context(path)?;
        file.read_exact(&mut bytes).with_context(path)?;
        Ok(bytes)
    }

    pub fn float(&self, name: &str) -> Result<Float> {
        Ok(match self.info(name)?.dtype {
            Dtype::F32 => Float::F32,
            Dtype::F16 => Float::F16,
            Dtype::BF16 => Float::Bf16,
            other => bail!("{}: `{name}` has the dtype {other:?}: expected F32, F16 or BF16", self.path.display()),
        })
    }

    pub fn floats(&self, name: &str, elements: Range<usize>) -> Result<Vec<f32>> {
        let float = self.float(name)?;
        let bytes = self.bytes(name, &elements)?;
        Ok((0..elements.len()).map(|at| float.read(&bytes, at)).collect())
    }

    pub fn integers(&self, name: &str, elements: Range<usize>) -> Result<Vec<i128>> {
        let bytes = self.bytes(name, &elements)?;
        Ok(match self.info(name)?.dtype {
            Dtype::I64 | Dtype::U64 => {
                bytes.as_chunks().0.iter().map(|&item| i64::from_le_bytes(item).into()).collect()
            }
            Dtype::I32 | Dtype::U32 => {
                bytes.as_chunks().0.iter().map(|&item| i32::from_le_bytes(item).into()).collect()
            }
            other => bail!("{}: `{name}` has the dtype {other:?}: expected integers", self.path.display()),
        })
    }
}

/// A tensor that a file is going to hold.
pub struct Entry {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Entry {
    /// One that [`OutputFile::write_floats`] fills.
    pub fn floats(name: &str, shape: &[usize]) -> Self {
        Self { name: name.to_owned(), dtype: Dtype::F32, shape: shape.to_vec() }
    }

    /// One that [`OutputFile::write_integers`] fills.
    pub fn integers(name: &str, shape: &[usize]) -> Self {
        Self { name: name.to_owned(), dtype: Dtype::I64, shape: shape.to_vec() }
    }
}

/// The start of a file whose tensors' bytes then follow in this order.
pub fn header(tensors: Vec<Entry>, notes: BTreeMap<String, String>) -> Result<Vec<u8>> {
    // The library's own header has its notes in another order each time, and equal results should be equal files.
    let mut fields = serde_json::Map::new();
    fields.insert("__metadata__".to_owned(), json!(notes));
    let mut start = 0;
    for Entry { name, dtype, shape } in tensors {
        let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let info = TensorInfo { dtype, shape, data_offsets: (start, end) };
        fields.insert(name, json!(info));
        start = end;
    }
    let mut json = serde_json::to_vec(&fields)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    let mut bytes = (json.len() as u64).to_le_bytes().to_vec();
    bytes.extend(json);
    Ok(bytes)
}

/// The notes that say which of our formats a file is in.
pub fn notes(format: &str, version: u32) -> BTreeMap<String, String> {
    BTreeMap::from([("format".into(), format.into()), ("version".into(), version.to_string())])
}

impl OutputFile<'_> {
    pub fn write_floats(&mut self, values: &[f32]) -> Result<()> {
        for piece in values.chunks(1 << 16) {
            let bytes: Vec<u8> = piece.iter().flat_map(|value| value.to_le_bytes()).collect();
            self.write(&bytes)?;
        }
        Ok(())
    }

    pub fn write_integers(&mut self, values: impl IntoIterator<Item = i64>) -> Result<()> {
        let bytes: Vec<u8> = values.into_iter().flat_map(i64::to_le_bytes).collect();
        self.write(&bytes)
    }
}
