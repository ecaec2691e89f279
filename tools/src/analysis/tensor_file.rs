//! Safetensors files that are read and written a piece at a time, so that their size costs no memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hipc_ir::format::Float;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use crate::output::OutputFile;

const LARGEST_HEADER: u64 = 100 << 20;

pub struct Reader {
    pub path: PathBuf,
    pub header: Metadata,
    file: File,
    data_at: u64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            ensure!(path.metadata()?.is_file(), "not a regular file");
            let mut file = File::open(path)?;
            let mut length = [0; 8];
            let size = file.metadata()?.len();
            let length = file.read_exact(&mut length).map_or(u64::MAX, |()| u64::from_le_bytes(length));
            ensure!(
                length <= LARGEST_HEADER.min(size.saturating_sub(8)),
                "not a safetensors file, or cut short inside its header"
            );
            let header: Metadata = serde_json::from_reader(std::io::BufReader::new((&file).take(length)))
                .context("not a safetensors file")?;
            let promised = (8 + length).saturating_add(header.data_len() as u64);
            ensure!(promised <= size, "cut short: it has {size} of {promised} bytes");
            Ok(Self { path: path.to_owned(), header, file, data_at: 8 + length })
        };
        open().with_context(|| path.display().to_string())
    }

    /// Whether a path holds recorded logits, and not weights.
    pub fn is_record(path: &Path) -> Result<bool> {
        let safetensors =
            path.is_file() && path.extension().is_none_or(|extension| extension != "gguf" && extension != "json");
        let file = safetensors.then(|| Self::open(path)).transpose()?;
        Ok(file
            .is_some_and(|file| ["logits", "tokens", "hidden.0"].iter().any(|name| file.header.info(name).is_some())))
    }

    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).with_context(|| format!("{}: it has no tensor `{name}`", self.path.display()))
    }

    /// The rows and width of a tensor, whose first axis may be a batch of one.
    pub fn table(&self, name: &str, rows: usize) -> Result<(usize, usize)> {
        let shape = match &self.info(name)?.shape[..] {
            [1, rest @ ..] if rest.len() > 1 && rest[0] == rows => rest,
            shape => shape,
        };
        Ok((shape.first().copied().unwrap_or(1), shape.iter().skip(1).product()))
    }

    pub fn elements(&self, name: &str) -> Result<usize> {
        Ok(self.info(name)?.shape.iter().product())
    }

    fn bytes(&self, name: &str, elements: &Range<usize>) -> Result<Vec<u8>> {
        let info = self.info(name)?;
        let mut file = &self.file;
        ensure!(
            elements.end <= self.elements(name)?,
            "{}: `{name}` is too short, with the shape {:?}",
            self.path.display(),
            info.shape
        );
        let size = info.dtype.bitsize() / 8;
        let mut bytes = vec![0; elements.len() * size];
        let read = file
            .seek(SeekFrom::Start(self.data_at + (info.data_offsets.0 + elements.start * size) as u64))
            .and_then(|_| file.read_exact(&mut bytes));
        read.map(|()| bytes).with_context(|| self.path.display().to_string())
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

/// The start of a file whose tensors' bytes then follow in this order.
pub fn header(tensors: Vec<(String, Dtype, Vec<usize>)>, notes: BTreeMap<String, String>) -> Result<Vec<u8>> {
    let mut end = 0;
    let infos = tensors.into_iter().map(|(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, json!(TensorInfo { dtype, shape, data_offsets: (start, end) }))
    });
    // The library's own header has its notes in another order each time, and equal results should be equal files.
    let mut json = serde_json::to_vec(&serde_json::Map::from_iter(
        [("__metadata__".into(), json!(notes))].into_iter().chain(infos),
    ))?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

/// The notes that say which of our formats a file is in.
pub fn notes(format: &str, version: u32) -> BTreeMap<String, String> {
    BTreeMap::from([("format".into(), format.into()), ("version".into(), version.to_string())])
}

impl OutputFile<'_> {
    pub fn write_floats(&mut self, values: &[f32]) -> Result<()> {
        values
            .chunks(1 << 16)
            .try_for_each(|values| self.write(&Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()))))
    }

    pub fn write_integers(&mut self, values: impl IntoIterator<Item = i64>) -> Result<()> {
        self.write(&Vec::from_iter(values.into_iter().flat_map(i64::to_le_bytes)))
    }
}
