//! A request's JSON object. Each field is taken out as it is read, so that those nobody read can be refused by name.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, Result};

/// The fields of a request that have not been read yet.
pub struct Fields(Map<String, Value>);

impl Fields {
    /// A null counts as absent.
    pub fn parse(body: &[u8]) -> Result<Self> {
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not a JSON object: {error}"))
        })?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.0.swap_remove(name).map(|value| read(name, value)).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| ApiError::field("missing_required_parameter", name, "it is required"))
    }

    /// Takes a field whose value must lie in a range.
    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(ApiError::invalid(name, format!("{value} is not from {} to {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// Accepts a field that is not supported, as long as it has the value that changes nothing.
    pub fn only(&mut self, name: &str, neutral: Value) -> Result<()> {
        match self.0.swap_remove(name) {
            Some(value) if value != neutral => Err(ApiError::unsupported(name, format!("only {neutral} is supported"))),
            _ => Ok(()),
        }
    }

    /// Refuses the first field that nobody has read, unless it is one of the `ignored`.
    pub fn finish(self, ignored: &[&str]) -> Result<()> {
        match self.0.keys().find(|name| !ignored.contains(&name.as_str())) {
            Some(name) => Err(ApiError::unsupported(name, "this field is not supported")),
            None => Ok(()),
        }
    }
}

/// Reads the value at `place`. An error names the part of it that is wrong.
pub fn read<T: DeserializeOwned>(place: &str, value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let place = match error.path().to_string() {
            path if path == "." => place.to_owned(),
            path if path.starts_with('[') => format!("{place}{path}"),
            path => format!("{place}.{path}"),
        };
        ApiError::invalid(&place, error.inner())
    })
}
