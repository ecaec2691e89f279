//! Results, files and progress.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use hipc_dispatch::{Portion, Stage};
use hipc_files::Temporary;
use hipc_runtime::{Activity, Progress};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Writes to stdout at once. Unlike `print!`, it gives an error for a closed pipe.
pub fn print(text: impl std::fmt::Display) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}")?;
    stdout.flush()
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    Ok(print(serde_json::to_string(value)? + "\n")?)
}

/// The file that writing to a path replaces or makes. A link stays a link, and what it leads to is replaced.
pub fn destination(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let in_real_folder = || Some(absolute.parent()?.canonicalize().ok()?.join(absolute.file_name()?));
    path.canonicalize().ok().or_else(in_real_folder).unwrap_or(absolute)
}

/// A file that appears whole or not at all. It is opened early, so that a bad path fails before the work does.
pub struct OutputFile<'a> {
    path: &'a Path,
    target: PathBuf,
    draft: Temporary<tempfile::NamedTempFile>,
}

impl<'a> OutputFile<'a> {
    pub fn create(path: &'a Path) -> Result<Self> {
        anyhow::ensure!(!path.exists() || path.is_file(), "{}: not a regular file", path.display());
        refuse_input(path)?;
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let target = destination(path);
        let folder = target.parent().filter(|folder| folder.is_dir());
        let folder = folder.with_context(|| format!("cannot write {}: its folder does not exist", path.display()))?;
        let draft = Temporary::new(|| builder.tempfile_in(folder)).map_err(|error| io::Error::from(error.kind()));
        Ok(Self { path, target, draft: draft.with_context(|| format!("cannot write {}", path.display()))? })
    }

    /// Where it is until it is whole, for a writer that does not go from start to end.
    pub fn draft_path(&self) -> &Path {
        self.draft.path()
    }

    pub fn folder(&self) -> &Path {
        self.target.parent().unwrap_or(&self.target)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.draft.as_file_mut().write_all(bytes).with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn finish(self) -> Result<()> {
        // Some inputs are opened only after the output.
        refuse_input(self.path)?;
        let kept = self.draft.finish(|draft| draft.persist(&self.target).map_err(|error| error.error));
        kept.map(drop).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

pub fn refuse_input(path: &Path) -> Result<()> {
    anyhow::ensure!(!hipc_files::is_input(path), "cannot write {}: it is an input of this command", path.display());
    Ok(())
}

/// A bar on stderr, if that is a terminal. It is cleared when dropped.
fn progress(what: &str, total: usize, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts}, {{eta}} left"));
    let bar = ProgressBar::new(total as u64).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.with_message(what.to_owned()).with_finish(ProgressFinish::AndClear)
}

const BYTES: &str = "{decimal_bytes}/{decimal_total_bytes}";

/// Draws a bar for each activity of a load in turn.
pub fn load_progress() -> Progress {
    let shown = Mutex::new(None::<ProgressBar>);
    Arc::new(move |activity, Portion { done, total }| {
        let (what, counts) = match activity {
            Activity::Downloading(file) => (file, BYTES),
            Activity::Engine(Stage::Loading) => ("loading", BYTES),
            Activity::Engine(Stage::Checking) => ("checking new kernels on this GPU", "{pos}/{len} tapes"),
            Activity::Engine(Stage::Compiling) => ("compiling", "{pos}/{len} tapes"),
        };
        let mut shown = shown.lock().unwrap_or_else(PoisonError::into_inner);
        shown.take_if(|bar| bar.message() != what);
        let bar = shown.get_or_insert_with(|| progress(what, 0, counts));
        bar.set_length(total);
        bar.set_position(done);
        // A warning may come next, and needs the line.
        if done == total {
            *shown = None;
        }
    })
}

pub fn token_progress(what: &str, tokens: usize) -> ProgressBar {
    progress(what, tokens, "{pos}/{len} tokens")
}

pub fn step_progress(what: &str, steps: usize) -> ProgressBar {
    progress(what, steps, "{pos}/{len}")
}

pub fn settings_progress(what: &str, settings: usize) -> ProgressBar {
    progress(what, settings, "{pos}/{len} settings")
}
