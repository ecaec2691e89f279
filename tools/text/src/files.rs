//! Reads the text files of a checkpoint folder. Any of them may be absent.

use std::path::Path;

use serde_json::{Map, Value};

use crate::Error;

/// Far above the largest `tokenizer.json`.
const LARGEST: u64 = 1 << 30;

/// The file's text, less the byte order mark that some editors put first.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    if !hipc_files::is_present(path) {
        return Ok(None);
    }
    hipc_files::read_text(path, LARGEST).map(Some).map_err(|error| Error::new(path.display(), error))
}

/// The file's JSON object, which is empty if the file is absent.
pub(crate) fn read_object(path: &Path) -> Result<Map<String, Value>, Error> {
    let Some(text) = read_text(path)? else { return Ok(Map::new()) };
    let parsed = serde_json::from_str(&hipc_files::standard_json(&text));
    let mut object: Map<String, Value> = parsed.map_err(|error| Error::new(path.display(), error))?;
    object.values_mut().for_each(make_whole);
    Ok(object)
}

/// Turns each number such as `20.0` into the integer that it equals, which serves wherever either is expected.
fn make_whole(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole),
        Value::Object(entries) => entries.values_mut().for_each(make_whole),
        _ => {
            if let Some(number) = value.as_f64()
                && number == f64::from(number as i32)
            {
                *value = (number as i32).into();
            }
        }
    }
}
