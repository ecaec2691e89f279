//! GGUF files, whole or split.

mod header;
pub mod write;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

pub(crate) use self::header::type_id;
use crate::catalog::{Catalog, Stored};
use crate::error::Error;
use crate::file::Mapped;
use crate::parts::{PartName, is_hidden};

/// Segments of a key that the config keeps. Deeper keys exist only in damaged files.
const DEEPEST_KEY: usize = 16;
/// How the format's own converter starts the name of a drafter that goes with a model.
const DRAFTER_PREFIXES: [&str; 4] = ["mtp-", "dflash-", "eagle3-", "dspark-"];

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

/// The files among `names` that each stand for one language model: no later parts of a split, no projectors and no
/// importance matrices. A drafter counts only where there is no other.
pub fn list_models<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let (drafters, models): (Vec<_>, Vec<_>) =
        names.filter(|name| has_weights(name)).partition(|name| is_drafter(name));
    if models.is_empty() { drafters } else { models }
}

fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or(path).to_lowercase()
}

fn has_weights(path: &str) -> bool {
    let name = file_name(path);
    let is_first = PartName::parse(path).is_none_or(|part| part.number == 1);
    let is_importance = name.starts_with("imatrix") || name.ends_with("imatrix.gguf");
    name.ends_with(".gguf") && is_first && !is_hidden(path) && !name.contains("mmproj") && !is_importance
}

fn is_drafter(path: &str) -> bool {
    DRAFTER_PREFIXES.iter().any(|prefix| file_name(path).starts_with(prefix))
}

/// Whether `start`, the beginning of a GGUF file, ends inside the header.
pub(crate) fn header_goes_on(start: &[u8]) -> bool {
    header::goes_on(start)
}

fn read(path: &Path) -> Result<header::Header, Error> {
    let file = Mapped::open(path)?;
    let header = header::read(&file).map_err(|cause| Error::file(path, cause));
    file.release(0..file.bytes.len());
    header
}

/// Reads the header of the part at index `at` of a split. Its `split.no` must say the same.
fn read_part(path: &Path, at: usize) -> Result<header::Header, Error> {
    let header = read(path)?;
    if number(&header.keys, "split.no") != Some(at) {
        return Err(Error::file(path, format!("its `split.no` is not {at}")));
    }
    Ok(header)
}

fn number(keys: &Map<String, Value>, key: &str) -> Option<usize> {
    let number = keys.get(key)?.as_u64()?;
    Some(number as usize)
}

/// Reads the header of a file or, if it is any part of a split, those of all the parts in `folder`.
pub(crate) fn open(path: &Path, folder: &Path) -> Result<Files, Error> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let split = PartName::parse(&name);
    let origin = match split {
        Some(split) => folder.join(split.part(1)),
        None => path.to_owned(),
    };
    let header::Header { keys, tensors, long_arrays } = read(&origin)?;
    let count = number(&keys, "split.count").unwrap_or(1).max(1);
    if count != split.map_or(1, |split| split.count) {
        let cause = format!("it is one of {count} parts, so its name must end in `-00001-of-{count:05}.gguf`");
        return Err(Error::file(&origin, cause));
    }
    let mut catalog = Catalog::default();
    catalog.add(tensors);
    if let Some(split) = split {
        add_later_parts(&mut catalog, folder, split);
    }
    let found = catalog.tensors.len();
    if let Some(total) = number(&keys, "split.tensors.count")
        && total != found
        && !catalog.incomplete
    {
        let cause = format!("`split.tensors.count` is {total}, but its parts have {found}");
        catalog.faults.push(Error::file(&origin, cause).to_string());
    }
    let Some(architecture) = keys.get("general.architecture").and_then(Value::as_str) else {
        return Err(Error::file(&origin, "it has no `general.architecture`"));
    };
    let architecture = architecture.to_owned();
    let config = config(&keys, &architecture);
    // An expression's numbers could not hold such integers exactly, so a program reads them as it does a tensor of I64.
    for array in long_arrays {
        if let Some(name) = array.name.strip_prefix(&format!("{architecture}.")).map(str::to_owned) {
            catalog.keys.insert(name.clone());
            catalog.add(vec![Stored { name, ..array }]);
        }
    }
    Ok(Files { origin, keys, architecture, config, catalog })
}

/// Adds the tensors of every part but the first. A part that cannot be read is a fault, and the others are still added.
fn add_later_parts(catalog: &mut Catalog, folder: &Path, split: PartName) {
    for at in 1..split.count {
        match read_part(&folder.join(split.part(at + 1)), at) {
            Ok(header) => catalog.add(header.tensors),
            Err(fault) => {
                catalog.faults.push(format!("{fault}; its tensors were not checked"));
                catalog.incomplete = true;
            }
        }
    }
}

/// The keys under the architecture, as nested tables.
pub(crate) fn config(keys: &Map<String, Value>, architecture: &str) -> Value {
    let mut config = Value::Object(Map::new());
    for (key, value) in keys {
        let Some(path) = key.strip_prefix(architecture).and_then(|rest| rest.strip_prefix('.')) else { continue };
        if let Some(entry) = entry_at(&mut config, path) {
            *entry = value.clone();
        }
    }
    if let Some(rope) = config.get_mut("rope").and_then(Value::as_object_mut) {
        spell_out_scaling(rope);
    }
    config
}

/// Gives the table `rope` the `scaling` that the format's rules imply. `scale_linear` is the older name of its factor,
/// a factor of 0 stands for none, and a factor with no type is linear.
fn spell_out_scaling(rope: &mut Map<String, Value>) {
    let older = rope.shift_remove("scale_linear");
    if older.is_some() {
        rope.entry("scaling").or_insert(Value::Object(Map::new()));
    }
    let Some(scaling) = rope.get_mut("scaling").and_then(Value::as_object_mut) else { return };
    let Some(factor) = scaling.get("factor").cloned().or(older) else { return };
    let factor = if factor.as_f64() == Some(0.0) { 1.into() } else { factor };
    let implied = if factor.as_f64() == Some(1.0) { "none" } else { "linear" };
    scaling.entry("type").or_insert(implied.into());
    scaling.insert("factor".into(), factor);
}

/// The entry at a dotted path, with the tables on the way made as needed. There is none below a value that is no table.
fn entry_at<'a>(config: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    let mut entry = config;
    for segment in path.splitn(DEEPEST_KEY, '.') {
        let table = entry.as_object_mut()?;
        entry = table.entry(segment).or_insert(Value::Object(Map::new()));
    }
    Some(entry)
}
