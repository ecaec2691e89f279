//! Reads the text files of a checkpoint folder. Any of them may be absent.

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value};

use crate::Error;

/// The file's text, less the byte order mark that some editors put first.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::new(path.display(), error)),
    }
}

/// The file's JSON object, which is empty if the file is absent.
pub(crate) fn read_object(path: &Path) -> Result<Map<String, Value>, Error> {
    let Some(text) = read_text(path)? else { return Ok(Map::new()) };
    serde_json::from_str(&text).map_err(|error| Error::new(path.display(), error))
}
