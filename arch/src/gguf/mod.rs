//! GGUF files, whole or split.

mod header;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::catalog::Catalog;
use crate::error::Error;
use crate::file::Mapped;

/// Segments of a key that the config keeps. Deeper keys exist only in damaged files.
const DEEPEST_KEY: usize = 16;

/// What the headers of one model's GGUF files hold.
pub(crate) struct Files {
    /// The only file, or the first part of a split. The keys are this file's.
    pub origin: PathBuf,
    pub keys: Map<String, Value>,
    /// The value of `general.architecture`.
    pub architecture: String,
    /// The keys under the architecture, as nested tables.
    pub config: Value,
    pub catalog: Catalog,
}

/// `<stem>-00002-of-00003.gguf` as (stem, 2, 3).
fn split_name(name: &str) -> Option<(&str, usize, usize)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    (number.len() == 5 && count.len() == 5).then_some((stem, number.parse().ok()?, count.parse().ok()?))
}

/// The files among `names` that each stand for one language model: no later parts of a split, and no projectors.
pub fn list_models<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    names
        .filter(|name| {
            name.ends_with(".gguf") && !name.contains("mmproj") && split_name(name).is_none_or(|split| split.1 == 1)
        })
        .collect()
}

fn read(path: &Path) -> Result<header::Header, Error> {
    let file = Mapped::open(path)?;
    let header = header::read(&file).map_err(|cause| Error::file(path, cause));
    file.release(0..file.bytes.len());
    header
}

pub(crate) fn open(path: &Path, folder: &Path) -> Result<Files, Error> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let part = |number: usize| {
        split_name(&name).map(|(stem, _, count)| folder.join(format!("{stem}-{number:05}-of-{count:05}.gguf")))
    };
    let origin = part(1).unwrap_or(path.to_owned());
    let header::Header { keys, tensors } = read(&origin)?;
    let number =
        |keys: &Map<String, Value>, key: &str| keys.get(key).and_then(Value::as_u64).map(|number| number as usize);
    let count = number(&keys, "split.count").unwrap_or(1).max(1);
    if count != split_name(&name).map_or(1, |split| split.2) {
        return Err(Error::file(
            &origin,
            format!("it is one of {count} parts, so its name must end in `-00001-of-{count:05}.gguf`"),
        ));
    }
    let mut catalog = Catalog::default();
    tensors.into_iter().for_each(|tensor| catalog.add(tensor));
    for (at, path) in (1..count).filter_map(|at| Some((at, part(at + 1)?))) {
        let fault = match read(&path) {
            Ok(header) if number(&header.keys, "split.no") == Some(at) => {
                header.tensors.into_iter().for_each(|tensor| catalog.add(tensor));
                continue;
            }
            Ok(_) => Error::file(&path, format!("its `split.no` is not {at}")),
            Err(error) => error,
        };
        catalog.faults.push(format!("{fault}; its tensors were not checked"));
        catalog.incomplete = true;
    }
    let found = catalog.tensors.len();
    if let Some(total) = number(&keys, "split.tensors.count").filter(|&total| total != found && !catalog.incomplete) {
        catalog.faults.push(
            Error::file(&origin, format!("`split.tensors.count` is {total}, but its parts have {found}")).to_string(),
        );
    }
    let architecture = keys.get("general.architecture").and_then(Value::as_str);
    let architecture = architecture.ok_or_else(|| Error::file(&origin, "it has no `general.architecture`"))?.to_owned();
    let config = config(&keys, &architecture);
    Ok(Files { origin, keys, architecture, config, catalog })
}

/// The keys under the architecture, as nested tables.
fn config(keys: &Map<String, Value>, architecture: &str) -> Value {
    let mut config = Value::Object(Map::new());
    for (key, value) in keys {
        let Some(path) = key.strip_prefix(architecture).and_then(|rest| rest.strip_prefix('.')) else { continue };
        let entry = path.splitn(DEEPEST_KEY, '.').try_fold(&mut config, |table, segment| {
            Some(table.as_object_mut()?.entry(segment).or_insert(Value::Object(Map::new())))
        });
        entry.into_iter().for_each(|entry| *entry = value.clone());
    }
    config
}
