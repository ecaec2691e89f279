//! The lines of a batch's input. All are checked before any runs.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

/// Five times what OpenAI takes.
const LARGEST: u64 = 1 << 30;

/// One line.
#[derive(Deserialize)]
struct Line<'a> {
    custom_id: Value,
    method: Option<String>,
    url: String,
    #[serde(borrow)]
    body: &'a RawValue,
}

/// A request that has been checked.
pub struct Request {
    pub label: Label,
    pub url: String,
    pub body: String,
}

/// What a result knows its request by.
pub struct Label {
    pub custom_id: Value,
    /// It follows from all that the line says, so a result is never taken for that of another request.
    pub id: String,
}

pub fn read(path: &Path) -> Result<Vec<Request>> {
    let text = hipc_files::read_text(path, LARGEST).with_context(|| path.display().to_string())?;
    let mut requests = Vec::new();
    let mut lines_by_id = HashMap::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let place = || format!("{}: line {number}", path.display());
        // Files that were joined may each have had a byte-order mark.
        let request = parse(line.trim_start_matches('\u{feff}')).with_context(place)?;
        if let Some(first) = lines_by_id.insert(request.label.custom_id.to_string(), number) {
            bail!("{}: line {first} has the `custom_id` {} too", place(), request.label.custom_id);
        }
        requests.push(request);
    }
    ensure!(!requests.is_empty(), "{}: it has no requests", path.display());
    Ok(requests)
}

fn parse(line: &str) -> Result<Request> {
    ensure!(line.trim_start().starts_with('{'), "each line must be one JSON object");
    let Line { custom_id, method, url, body } =
        serde_json::from_str(line).map_err(|error| anyhow!(error.to_string().replace("line 1 column", "column")))?;
    ensure!(custom_id.is_string() || custom_id.is_number(), "`custom_id` must be a string or a number");
    ensure!(method.is_none_or(|method| method.eq_ignore_ascii_case("post")), "`method` must be POST");
    let paths = hipc_server::batch_paths();
    ensure!(paths.contains(&url.as_str()), "`url` is {url:?}, and must be one of {}", paths.join(", "));

    // The body counts as parsed, so an editor that only spaces it otherwise changes nothing.
    let parsed: Value = serde_json::from_str(body.get()).context("`body`")?;
    let digest = Sha256::digest(format!("{custom_id} {url} {parsed}"));
    let id = format!("batch_req_{}", String::from_iter(digest[..12].iter().map(|byte| format!("{byte:02x}"))));
    Ok(Request { label: Label { custom_id, id }, url, body: body.get().to_owned() })
}
