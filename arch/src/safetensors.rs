//! Safetensors files, alone or as shards that an index lists.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use safetensors::{SafeTensorError, SafeTensors};

use crate::catalog::{Catalog, Element, Stored};
use crate::error::Error;
use crate::file::{self, Mapped};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[derive(Default)]
pub(crate) struct Files {
    pub catalog: Catalog,
    /// Whether a header says that MLX wrote it.
    pub mlx: bool,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub(crate) fn in_folder(folder: &Path, names: &BTreeSet<String>) -> Result<Option<Files>, Error> {
    let loose: Vec<_> = names.iter().map(String::as_str).filter(|name| name.ends_with(".safetensors")).collect();
    let index: Option<Index> = names.contains(INDEX).then(|| file::read_json(&folder.join(INDEX))).transpose()?;
    // A single file wins over an index left from an earlier save, as it does in transformers.
    match index.filter(|index| !names.contains(SINGLE) || index.weight_map.values().any(|shard| shard == SINGLE)) {
        Some(index) => Files::indexed(folder, &index).map(Some),
        None if names.contains(SINGLE) => Files::single(&folder.join(SINGLE)).map(Some),
        None => match loose[..] {
            [] => Ok(None),
            [only] => Files::single(&folder.join(only)).map(Some),
            _ => Err(Error::file(
                &folder.join(INDEX),
                format!("absent, so which of these to read is unknown: {}", loose.join(", ")),
            )),
        },
    }
}

/// A file, or all the shards if it is one of them.
pub(crate) fn around(path: &Path, folder: &Path) -> Result<Files, Error> {
    let index: Option<Index> = folder.join(INDEX).exists().then(|| file::read_json(&folder.join(INDEX))).transpose()?;
    match index.filter(|index| index.weight_map.values().any(|shard| path.ends_with(shard))) {
        Some(index) => Files::indexed(folder, &index),
        None => Files::single(path),
    }
}

impl Files {
    fn single(path: &Path) -> Result<Self, Error> {
        let mut files = Self::default();
        files.header(path)?.into_iter().for_each(|tensor| files.catalog.add(tensor));
        Ok(files)
    }

    /// The index decides what the checkpoint has. Where a header differs from it, that is a fault of its own.
    fn indexed(folder: &Path, index: &Index) -> Result<Self, Error> {
        let mut shards = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (tensor, shard) in &index.weight_map {
            shards.entry(shard).or_default().insert(tensor);
        }
        let mut files = Self::default();
        for (shard, mut listed) in shards {
            if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(Error::file(
                    &folder.join(INDEX),
                    format!("the shard `{shard}` is outside the checkpoint's folder"),
                ));
            }
            let path = folder.join(shard);
            let tensors = files.header(&path);
            let catalog = &mut files.catalog;
            let disagree =
                |name: &str, how: &str| format!("{}: `{name}` disagrees with the index: {how}", path.display());
            match tensors {
                Err(error) => {
                    catalog.faults.push(format!("{error}; its {} tensors were not checked", listed.len()));
                    catalog.unchecked.extend(listed.into_iter().map(str::to_owned));
                }
                Ok(tensors) => {
                    for tensor in tensors {
                        match index.weight_map.get(&tensor.name) {
                            _ if listed.remove(tensor.name.as_str()) => {}
                            Some(other) => catalog
                                .faults
                                .push(disagree(&tensor.name, &format!("it is here, but listed in {other}"))),
                            None => {
                                catalog.faults.push(disagree(&tensor.name, "it is here, but not listed"));
                                continue;
                            }
                        }
                        catalog.tensors.insert(tensor.name.clone(), tensor);
                    }
                    catalog
                        .faults
                        .extend(listed.iter().map(|name| disagree(name, "it is listed here, but the shard lacks it")));
                }
            }
        }
        Ok(files)
    }

    fn header(&mut self, path: &Path) -> Result<Vec<Stored>, Error> {
        let file = Mapped::open(path)?;
        let (length, metadata) =
            SafeTensors::read_metadata(&file.bytes).map_err(|error| Error::file(path, explain(&file.bytes, error)))?;
        self.mlx |=
            metadata.metadata().as_ref().and_then(|notes| notes.get("format")).is_some_and(|format| format == "mlx");
        let tensors = BTreeMap::from_iter(metadata.tensors()).into_iter().map(|(name, info)| Stored {
            name,
            element: Element::Plain(info.dtype),
            shape: info.shape.clone(),
            file: file.clone(),
            range: 8 + length + info.data_offsets.0..8 + length + info.data_offsets.1,
        });
        Ok(tensors.collect())
    }
}

fn explain(bytes: &[u8], error: SafeTensorError) -> String {
    let promised = || {
        let (length, rest) = bytes.split_first_chunk()?;
        let header = rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
        let metadata: safetensors::tensor::Metadata = serde_json::from_slice(header).ok()?;
        metadata.data_len().checked_add(8 + header.len())
    };
    match (error, bytes.len()) {
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the weights: run `git lfs pull`".into()
        }
        (SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength, size) => {
            format!("cut short inside its header, at {size} bytes")
        }
        (error, size) => match promised() {
            Some(promised) if promised > size => format!("cut short: it has {size} of {promised} bytes"),
            Some(promised) if promised < size => format!("it has {size} bytes, but its header describes {promised}"),
            _ => format!("not a safetensors file: {error}"),
        },
    }
}
