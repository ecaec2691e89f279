//! Typed access to a JSON object or to GGUF metadata, with errors that name the key.

use std::fmt::Display;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Error;

/// A map of settings, with the name of its file for errors.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub origin: &'a str,
    pub map: &'a Map<String, Value>,
}

impl<'a> Keys<'a> {
    /// `None` if the key is absent or null.
    pub fn get<T: Deserialize<'a>>(self, key: &str) -> Result<Option<T>, Error> {
        let Some(value) = self.map.get(key) else { return Ok(None) };
        Option::<T>::deserialize(value).map_err(|error| self.error(key, error))
    }

    pub fn require<T: Deserialize<'a>>(self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    pub fn error(self, key: &str, cause: impl Display) -> Error {
        Error::new(self.origin, format!("`{key}`: {cause}"))
    }
}
