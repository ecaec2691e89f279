//! Safetensors files, alone or as shards that an index lists.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use safetensors::{SafeTensorError, SafeTensors};

use crate::catalog::{Catalog, Element, Stored};
use crate::error::Error;
use crate::file::{Mapped, read_json};

const SINGLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// Bytes at the start of a file that give its header's length.
const LENGTH_BYTES: usize = 8;

/// What the headers of one model's safetensors files hold.
#[derive(Default)]
pub(crate) struct Files {
    pub catalog: Catalog,
    /// Whether a header says that MLX wrote it.
    pub mlx: bool,
}

/// The JSON file that says which shard holds each tensor.
#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    fn read(folder: &Path) -> Result<Self, Error> {
        read_json(&folder.join(INDEX))
    }

    /// The names of each shard's tensors.
    fn shards(&self) -> BTreeMap<&str, BTreeSet<&str>> {
        let mut shards = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (tensor, shard) in &self.weight_map {
            shards.entry(shard).or_default().insert(tensor);
        }
        shards
    }
}

/// The safetensors files of a folder whose entries are `names`, if it has any.
pub(crate) fn in_folder(folder: &Path, names: &BTreeSet<String>) -> Result<Option<Files>, Error> {
    if names.contains(INDEX) {
        let index = Index::read(folder)?;
        // A single file wins over an index left from an earlier save, as it does in transformers.
        if !names.contains(SINGLE) || index.weight_map.values().any(|shard| shard == SINGLE) {
            return Files::indexed(folder, &index).map(Some);
        }
    }
    if names.contains(SINGLE) {
        return Files::single(&folder.join(SINGLE)).map(Some);
    }
    let loose: Vec<_> = names.iter().map(String::as_str).filter(|name| name.ends_with(".safetensors")).collect();
    match loose[..] {
        [] => Ok(None),
        [only] => Files::single(&folder.join(only)).map(Some),
        _ => {
            let cause = format!("absent, so which of these to read is unknown: {}", loose.join(", "));
            Err(Error::file(&folder.join(INDEX), cause))
        }
    }
}

/// A file, or all the shards if it is one of them.
pub(crate) fn around(path: &Path, folder: &Path) -> Result<Files, Error> {
    if hipc_files::is_present(&folder.join(INDEX)) {
        let index = Index::read(folder)?;
        if index.weight_map.values().any(|shard| path.ends_with(shard)) {
            return Files::indexed(folder, &index);
        }
    }
    Files::single(path)
}

impl Files {
    fn single(path: &Path) -> Result<Self, Error> {
        let mut files = Self::default();
        let tensors = files.header(path)?;
        files.catalog.add(tensors);
        Ok(files)
    }

    /// The index decides what the checkpoint has. Where a header differs from it, that is a fault of its own.
    fn indexed(folder: &Path, index: &Index) -> Result<Self, Error> {
        let mut files = Self::default();
        for (shard, listed) in index.shards() {
            let inside =
                Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            if !inside {
                let cause = format!("the shard `{shard}` is outside the checkpoint's folder");
                return Err(Error::file(&folder.join(INDEX), cause));
            }
            let path = folder.join(shard);
            match files.header(&path) {
                Ok(tensors) => files.add_shard(&path, tensors, listed, index),
                Err(error) => {
                    files.catalog.faults.push(format!("{error}; its {} tensors were not checked", listed.len()));
                    files.catalog.unchecked.extend(listed.into_iter().map(str::to_owned));
                }
            }
        }
        Ok(files)
    }

    /// Adds the `tensors` of a shard's header. `listed` names those that the index puts in this shard.
    fn add_shard(&mut self, path: &Path, tensors: Vec<Stored>, mut listed: BTreeSet<&str>, index: &Index) {
        let catalog = &mut self.catalog;
        let disagree = |name: &str, how: &str| format!("{}: `{name}` disagrees with the index: {how}", path.display());
        for tensor in tensors {
            let Some(listed_in) = index.weight_map.get(&tensor.name) else {
                catalog.faults.push(disagree(&tensor.name, "it is here, but not listed"));
                continue;
            };
            let listed_here = listed.remove(tensor.name.as_str());
            if !listed_here {
                catalog.faults.push(disagree(&tensor.name, &format!("it is here, but listed in {listed_in}")));
            }
            catalog.tensors.insert(tensor.name.clone(), tensor);
        }
        for name in listed {
            catalog.faults.push(disagree(name, "it is listed here, but the shard lacks it"));
        }
    }

    /// One file's tensors, in the order of their names. It also notes whether MLX wrote the file.
    fn header(&mut self, path: &Path) -> Result<Vec<Stored>, Error> {
        let file = Mapped::open(path)?;
        let (length, metadata) =
            SafeTensors::read_metadata(&file.bytes).map_err(|error| Error::file(path, explain(&file.bytes, error)))?;
        let writer = metadata.metadata().as_ref().and_then(|notes| notes.get("format"));
        self.mlx |= writer.is_some_and(|writer| writer == "mlx");
        let data = LENGTH_BYTES + length;
        let mut tensors = Vec::new();
        for (name, info) in BTreeMap::from_iter(metadata.tensors()) {
            let (start, end) = info.data_offsets;
            tensors.push(Stored {
                name,
                element: Element::Plain(info.dtype),
                shape: info.shape.clone(),
                file: file.clone(),
                range: data + start..data + end,
            });
        }
        Ok(tensors)
    }
}

/// Why a file with these `bytes` could not be read, in words that say what to do where that is known.
fn explain(bytes: &[u8], error: SafeTensorError) -> String {
    let size = bytes.len();
    if matches!(error, SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength) {
        return format!("cut short inside its header, at {size} bytes");
    }
    match promised_size(bytes) {
        Some(promised) if promised > size => format!("cut short: it has {size} of {promised} bytes"),
        Some(promised) if promised < size => format!("it has {size} bytes, but its header describes {promised}"),
        _ => format!("not a safetensors file: {error}"),
    }
}

/// The size that a file should have by its header, if the header can be read.
fn promised_size(bytes: &[u8]) -> Option<usize> {
    let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
    let length = usize::try_from(u64::from_le_bytes(*length)).ok()?;
    let header = rest.get(..length)?;
    let metadata: safetensors::tensor::Metadata = serde_json::from_slice(header).ok()?;
    metadata.data_len().checked_add(LENGTH_BYTES + length)
}

/// Whether a file holds the results of a run, such as logits or Hessians, and not weights.
pub(crate) fn holds_results(path: &Path) -> bool {
    let Ok(file) = std::fs::File::open(path) else { return false };
    // SAFETY: the map is only read, as plain bytes, and nothing but a warning depends on them.
    let Ok(bytes) = (unsafe { memmap2::Mmap::map(&file) }) else { return false };
    let Ok((_, header)) = SafeTensors::read_metadata(&bytes) else { return false };
    let writer = header.metadata().as_ref().and_then(|notes| notes.get("format"));
    let is_ours = writer.is_some_and(|writer| writer.starts_with("hipc-"));
    is_ours || header.info("tokens").is_some() || header.info("logits").is_some()
}
