//! Safetensors files, alone or as shards that an index lists.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use safetensors::{SafeTensorError, SafeTensors};

use crate::catalog::{Catalog, Element, Stored};
use crate::error::Error;
use crate::file::Mapped;
use crate::shards::{self, INDEX, Index};

/// Bytes at the start of a file that give its header's length.
const LENGTH_BYTES: usize = 8;

/// What the headers of one model's safetensors files hold.
#[derive(Default)]
pub(crate) struct Files {
    pub catalog: Catalog,
    /// Whether a header says that MLX wrote it.
    pub mlx: bool,
}

/// The index of a folder, if it has one.
fn index_of(folder: &Path) -> Result<Option<Index>, Error> {
    let path = folder.join(INDEX);
    hipc_files::is_present(&path).then(|| Index::read(&path)).transpose()
}

/// The folder's `names`, and those of the index's shards that lie in folders inside it.
fn with_inner_shards<'a>(folder: &Path, names: &'a BTreeSet<String>, index: Option<&'a Index>) -> BTreeSet<&'a str> {
    let inner = index.into_iter().flat_map(Index::shards).filter(|shard| hipc_files::is_present(&folder.join(shard)));
    names.iter().map(String::as_str).chain(inner).collect()
}

/// The safetensors files of a folder whose entries are `names`, if it has any.
pub(crate) fn in_folder(folder: &Path, names: &BTreeSet<String>) -> Result<Option<Files>, Error> {
    let index = index_of(folder)?;
    let chosen = shards::choose(&with_inner_shards(folder, names, index.as_ref()), index.as_ref());
    let chosen = chosen.map_err(|cause| Error::file(&folder.join(INDEX), format!("absent, so {cause}")))?;
    (!chosen.is_empty()).then(|| Files::of_shards(folder, &chosen, index.as_ref())).transpose()
}

/// A file, or all the shards if it is one of them. `names` are the entries of its folder.
pub(crate) fn around(path: &Path, folder: &Path, names: &BTreeSet<String>) -> Result<Files, Error> {
    let index = index_of(folder)?;
    let listed = Vec::from_iter(index.iter().flat_map(Index::shards).map(str::to_owned));
    let chosen = shards::choose(&with_inner_shards(folder, names, index.as_ref()), index.as_ref()).unwrap_or_default();
    match [listed, chosen].iter().find(|shards| shards.iter().any(|shard| path.ends_with(shard))) {
        Some(shards) => Files::of_shards(folder, shards, index.as_ref()),
        None => Files::single(path),
    }
}

/// The bytes that a file's header takes, if `start` has enough of the file to tell.
pub(crate) fn header_length(start: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(*start.first_chunk()?).saturating_add(LENGTH_BYTES as u64))
}

impl Files {
    pub fn single(path: &Path) -> Result<Self, Error> {
        let mut files = Self::default();
        let tensors = files.header(path)?;
        files.catalog.add(tensors);
        Ok(files)
    }

    /// The headers decide what the checkpoint has, as they do in transformers and mlx-lm. The index only says what a shard
    /// that cannot be opened would have, and which of two tensors of one name is meant.
    fn of_shards(folder: &Path, shards: &[String], index: Option<&Index>) -> Result<Self, Error> {
        let no_places = BTreeMap::new();
        let places = index.map_or(&no_places, |index| &index.weight_map);
        let mut files = Self::default();
        let mut misplaced = Vec::new();
        for shard in shards {
            let listed = Vec::from_iter(places.iter().filter(|place| place.1 == shard).map(|place| place.0.clone()));
            match files.header(&folder.join(shard)) {
                Ok(tensors) => {
                    let (here, others) =
                        tensors.into_iter().partition(|tensor| places.get(&tensor.name) == Some(shard));
                    files.catalog.add(here);
                    misplaced.extend::<Vec<_>>(others);
                }
                Err(error) if listed.is_empty() => return Err(error),
                Err(error) => {
                    files.catalog.faults.push(format!("{error}; its {} tensors were not checked", listed.len()));
                    files.catalog.unchecked.extend(listed);
                }
            }
        }
        let catalog = &mut files.catalog;
        let is_stale = !misplaced.is_empty() || catalog.tensors.len() + catalog.unchecked.len() != places.len();
        if index.is_some() && is_stale && shards.len() > 1 {
            let index = folder.join(INDEX);
            catalog.warnings.push(format!("{}: it is stale, so the shards are read as they are", index.display()));
        }
        misplaced.retain(|tensor| !catalog.tensors.contains_key(&tensor.name));
        catalog.add(misplaced);
        Ok(files)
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
