//! A batch's output. Each result is appended as it comes, so the file itself says where to go on after a kill.

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hipc_server::Answer;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::requests::{Label, Request};
use crate::output::refuse_input;

/// How every line of results starts.
const OPENING: &[u8] = br#"{"id":"batch_req_"#;
const OK: u16 = 200;

/// One line, as OpenAI's batches have it.
#[derive(Serialize, Deserialize)]
struct Line {
    id: String,
    custom_id: Value,
    response: Response,
    /// The body's own, if the request has failed.
    error: Value,
}

/// What the server would have sent.
#[derive(Serialize, Deserialize)]
struct Response {
    status_code: u16,
    request_id: String,
    body: Box<RawValue>,
}

/// The output file, which this process alone is writing.
pub struct Results<'a> {
    path: &'a Path,
    file: File,
    /// The ids that it has.
    ids: HashSet<String>,
    /// Each request that has failed, with the cause.
    failures: Vec<String>,
}

impl Line {
    fn model(&self) -> Option<String> {
        let body: Value = serde_json::from_str(self.response.body.get()).ok()?;
        body["model"].as_str().map(str::to_owned)
    }

    fn failure(&self) -> Option<String> {
        (self.response.status_code != OK).then(|| format!("{}: {}", self.custom_id, self.error["message"]))
    }
}

/// One folder may be typed in several ways.
fn is_same_model(one: &str, other: &str) -> bool {
    let real = |name: &str| Path::new(name).canonicalize().unwrap_or_else(|_| name.into());
    real(one) == real(other)
}

impl<'a> Results<'a> {
    /// A file that has anything but results of these requests is refused, and left as it is.
    pub fn open(path: &'a Path, requests: &[Request], model: &str) -> Result<Self> {
        let name = path.display();
        ensure!(path != Path::new("-"), "--out must be a file, from which a later run can go on");
        ensure!(!path.exists() || path.is_file(), "{name}: not a regular file");
        refuse_input(path)?;
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {name}"))?;
        // Some file systems have no locks.
        ensure!(!matches!(file.try_lock(), Err(TryLockError::WouldBlock)), "{name}: another batch is writing it");
        let mut results = Self { path, file, ids: HashSet::new(), failures: Vec::new() };
        results.resume(requests, model).with_context(|| name.to_string())?;
        Ok(results)
    }

    /// Notes the results that the file has, and takes off a last line that a kill has torn.
    fn resume(&mut self, requests: &[Request], model: &str) -> Result<()> {
        let wanted = HashSet::<&str>::from_iter(requests.iter().map(|request| request.label.id.as_str()));
        let mut lines = BufReader::new(&self.file);
        let mut length = 0;
        for number in 1.. {
            let mut bytes = Vec::new();
            if lines.read_until(b'\n', &mut bytes)? == 0 {
                break;
            }
            let is_ended = bytes.ends_with(b"\n");
            match serde_json::from_slice::<Line>(&bytes) {
                Ok(line) if !wanted.contains(line.id.as_str()) => bail!(
                    "line {number}: the input no longer has this request, {}; remove the line, or give another --out",
                    line.custom_id
                ),
                Ok(line) => {
                    if let Some(other) = line.model().filter(|other| !is_same_model(other, model)) {
                        bail!(
                            "line {number}: this result is from the model `{other}`; give another --out for `{model}`"
                        );
                    }
                    self.failures.extend(line.failure());
                    self.ids.insert(line.id);
                }
                Err(_) if bytes.trim_ascii().is_empty() => {}
                Err(_) if !is_ended && (bytes.starts_with(OPENING) || OPENING.starts_with(&bytes)) => {
                    return Ok(self.file.set_len(length)?);
                }
                Err(_) => bail!("line {number}: this is no result of `hipc batch`; give another --out"),
            }
            if !is_ended {
                return Ok((&self.file).write_all(b"\n")?);
            }
            length += bytes.len() as u64;
        }
        Ok(())
    }

    pub fn has(&self, request: &Request) -> bool {
        self.ids.contains(&request.label.id)
    }

    pub fn add(&mut self, label: &Label, answer: Answer) -> Result<()> {
        let mut error = Value::Null;
        if answer.status != OK {
            error = serde_json::from_str::<Value>(&answer.body)?["error"].take();
        }
        let body = RawValue::from_string(answer.body)?;
        let response = Response { status_code: answer.status, request_id: label.id.clone(), body };
        let line = Line { id: label.id.clone(), custom_id: label.custom_id.clone(), response, error };
        self.failures.extend(line.failure());
        let line = serde_json::to_string(&line)?;
        self.file.write_all((line + "\n").as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Gives each of its requests that has failed, with the cause.
    pub fn finish(self) -> Result<Vec<String>> {
        self.file.sync_all().with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok(self.failures)
    }
}
