//! A text of any length, as windows of tokens. Only one piece of it is in memory at a time.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hipc_dispatch::Settings;
use hipc_ir::limits;
use hipc_text::Tokenizer;

use crate::load::{DeviceArgs, Loaded, TokenList, count};

/// Bytes that are tokenized at a time.
const PIECE: usize = 256 << 10;
const USUAL_WINDOW: usize = 512;

#[derive(clap::Args)]
pub struct CorpusArgs {
    /// A UTF-8 text file
    #[arg(short = 'f', long, visible_alias = "file", value_name = "FILE", required_unless_present = "tokens")]
    text: Option<PathBuf>,
    /// Token ids in place of a text
    #[arg(long, value_name = "IDS", conflicts_with = "text", allow_hyphen_values = true)]
    tokens: Option<TokenList>,
    /// Tokens in each window, which starts from an empty cache [default: 512]
    #[arg(long, value_name = "N", value_parser = count(2..=limits::CONTEXT))]
    window: Option<usize>,
    /// Stop after this many windows
    #[arg(long, value_name = "N", value_parser = count(1..=usize::MAX))]
    windows: Option<usize>,
    /// Rows in each step; 1 goes token by token, as decode does
    #[arg(long, value_name = "R", default_value_t = 128, value_parser = count(1..=8192))]
    pub rows: usize,
}

enum Source<'a> {
    Text(&'a Path, Box<Tokenizer>),
    Tokens(Vec<u32>),
}

pub struct Corpus<'a> {
    source: Source<'a>,
    pub name: String,
    pub window: usize,
    most_windows: usize,
    pub rows: usize,
    /// In all windows together.
    pub tokens: usize,
    pub windows: usize,
}

impl<'a> Corpus<'a> {
    /// Reads the text once, to count it: a fault in it then shows before any work is done.
    pub fn open(args: &'a CorpusArgs, loaded: &Loaded, device: &DeviceArgs) -> Result<Self> {
        let (source, name) = match (&args.text, &args.tokens) {
            (Some(path), _) => {
                let absent = || {
                    format!(
                        "{}: it has no tokenizer, which text needs; --tokens works without one",
                        loaded.checkpoint.origin.display()
                    )
                };
                (
                    Source::Text(path, crate::prompt::tokenizer(&loaded.checkpoint)?.with_context(absent)?.into()),
                    path.display().to_string(),
                )
            }
            (None, ids) => {
                (Source::Tokens(loaded.given_tokens(ids.as_ref().map_or(&[], |ids| &ids.0))?), "--tokens".into())
            }
        };
        let window = args.window.or(device.context).map_or_else(|| loaded.context(None, 0, USUAL_WINDOW), Ok)?;
        let mut corpus = Self {
            source,
            name,
            window,
            most_windows: args.windows.unwrap_or(usize::MAX),
            rows: args.rows,
            tokens: 0,
            windows: 0,
        };
        let mut counts = (0, 0);
        corpus.each_window(|window| {
            counts = (counts.0 + window.len(), counts.1 + 1);
            Ok(())
        })?;
        (corpus.tokens, corpus.windows) = counts;
        Ok(corpus)
    }

    pub fn settings(&self, loaded: &Loaded, device: &DeviceArgs) -> Result<Settings> {
        Ok(Settings {
            batch_rows: Some(self.rows),
            ..device.settings(loaded.context(device.context, self.window.min(self.tokens), 0)?)
        })
    }

    /// Windows do not overlap. If the tokenizer starts a text with a token, every window starts with it.
    pub fn each_window(&self, mut visit: impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
        let start = if let Source::Text(_, tokenizer) = &self.source { tokenizer.encode("")? } else { Vec::new() };
        let mut window = start.clone();
        let mut left = self.most_windows;
        let mut push = |tokens: &[u32]| {
            for &token in tokens {
                window.push(token);
                if window.len() >= self.window {
                    visit(&std::mem::replace(&mut window, start.clone()))?;
                    left -= 1;
                    if left == 0 {
                        return Ok(false);
                    }
                }
            }
            Ok(true)
        };
        match &self.source {
            Source::Tokens(tokens) => _ = push(tokens)?,
            Source::Text(path, tokenizer) => pieces(path, |text| {
                let tokens = tokenizer.encode(text)?;
                push(tokens.strip_prefix(&start[..]).unwrap_or(&tokens))
            })?,
        }
        if window.len() > start.len() { visit(&window) } else { Ok(()) }
    }
}

/// Where tokenizers start a token anyway: before a line's first word, or else before a space or any character.
fn cut(bytes: &[u8]) -> usize {
    let last = |fits: &dyn Fn(&[u8]) -> bool| bytes.windows(2).rposition(fits).map(|at| at + 1);
    let line = last(&|pair| pair[0] == b'\n' && pair[1].is_ascii_graphic());
    let word = || last(&|pair| pair[0].is_ascii_graphic() && pair[1] == b' ');
    line.or_else(word).or_else(|| last(&|pair| pair[0] != b'\r' && pair[1] & 0xc0 != 0x80)).unwrap_or(bytes.len())
}

/// Shows a file's text piece by piece, without a byte-order mark or carriage returns, for as long as `visit` gives true.
fn pieces(path: &Path, mut visit: impl FnMut(&str) -> Result<bool>) -> Result<()> {
    let name = || path.display().to_string();
    ensure!(path.metadata().with_context(name)?.is_file(), "{}: not a regular file", name());
    let file = File::open(path).with_context(name)?;
    let mut bytes = Vec::new();
    let mut offset = 0;
    loop {
        let ended = (&file).take(PIECE as u64).read_to_end(&mut bytes).with_context(name)? < PIECE;
        let length = if ended { bytes.len() } else { cut(&bytes) };
        let text = match std::str::from_utf8(&bytes[..length]) {
            Ok(text) => text.trim_start_matches('\u{feff}').replace("\r\n", "\n"),
            Err(error) => bail!("{}: byte {} is not UTF-8", name(), offset + error.valid_up_to()),
        };
        if !visit(&text)? || ended {
            return Ok(());
        }
        bytes.drain(..length);
        offset += length;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_lose_nothing_and_stay_small() {
        for unit in ["one line, né\r\n", "words without any line ", "日本語"] {
            let text = unit.repeat(3 * PIECE / unit.len());
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, format!("\u{feff}{text}")).unwrap();
            let mut found = Vec::new();
            let keep = |piece: &str| {
                found.push(piece.to_owned());
                Ok(true)
            };
            pieces(file.path(), keep).unwrap();
            assert!(
                found.concat() == text.replace('\r', "") && found.iter().all(|piece| piece.len() < PIECE + 100),
                "{unit}"
            );
        }
    }
}
