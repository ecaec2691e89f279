//! Prompts from files and from stdin.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Far more than any context holds.
const LARGEST_PROMPT: u64 = 64 << 20;

/// A file's text, or stdin's, without what editors add: a byte-order mark, carriage returns and a final newline.
pub fn read_prompt(path: Option<&Path>) -> Result<String> {
    let name = path.map_or("stdin".into(), |path| path.display().to_string());
    let source: Box<dyn Read> = match path {
        Some(path) => Box::new(std::fs::File::open(path).with_context(|| name.clone())?),
        None => Box::new(std::io::stdin()),
    };
    let text = std::io::read_to_string(source.take(LARGEST_PROMPT + 1)).with_context(|| name.clone())?;
    ensure!(text.len() as u64 <= LARGEST_PROMPT, "{name}: a prompt has at most {LARGEST_PROMPT} bytes");
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    ensure!(!text.trim().is_empty(), "{name}: the prompt is empty");
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
