//! A text of any length, as windows of tokens. Only one piece of it is in memory at a time.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hipc_dispatch::Settings;
use hipc_ir::limits;
use hipc_runtime::{Loaded, Text};
use hipc_text::Tokenizer;

use crate::args::{DeviceArgs, TokenList, count};

/// Bytes that are tokenized at a time.
const PIECE: usize = 256 << 10;
const USUAL_WINDOW: usize = 512;

/// The flags that choose a text, and say how to cut it into windows and batches.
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
    /// Rows in each batch; 1 goes token by token, as decode does
    #[arg(long, value_name = "R", default_value_t = 128, value_parser = count(1..=8192))]
    pub rows: usize,
}

/// Where a corpus's tokens come from.
enum Source<'a> {
    Text(&'a Path, Box<Tokenizer>),
    Tokens(Vec<u32>),
}

impl<'a> Source<'a> {
    fn open(args: &'a CorpusArgs, loaded: &Loaded) -> Result<Self> {
        let Some(path) = &args.text else {
            let ids = args.tokens.as_ref().map_or(&[][..], |list| &list.0[..]);
            return Ok(Self::Tokens(loaded.given_tokens(ids)?));
        };
        Self::of_file(path, loaded, "--tokens works without one")
    }

    /// `advice` is for a checkpoint that has no tokenizer.
    fn of_file(path: &'a Path, loaded: &Loaded, advice: &str) -> Result<Self> {
        let Some(tokenizer) = Text::tokenizer_of(&loaded.checkpoint)? else {
            let origin = loaded.checkpoint.origin.display();
            bail!("{origin}: it has no tokenizer, which text needs; {advice}");
        };
        Ok(Self::Text(path, Box::new(tokenizer)))
    }

    /// What messages call it.
    fn name(&self) -> String {
        match self {
            Self::Text(path, _) => path.display().to_string(),
            Self::Tokens(_) => "--tokens".into(),
        }
    }
}

/// A text that has been checked and counted, and can be read any number of times.
pub struct Corpus<'a> {
    source: Source<'a>,
    pub name: String,
    /// Tokens in a full window.
    pub window: usize,
    most_windows: usize,
    /// Rows in a batch.
    pub rows: usize,
    /// Tokens in all windows together.
    pub tokens: usize,
    pub windows: usize,
}

impl<'a> Corpus<'a> {
    /// Reads the text once, to count it: a fault in it then shows before any work is done.
    pub fn open(args: &'a CorpusArgs, loaded: &Loaded, device: &DeviceArgs) -> Result<Self> {
        let source = Source::open(args, loaded)?;
        let window = match args.window.or(device.context) {
            Some(window) => window,
            None => loaded.context(None, 0, USUAL_WINDOW)?,
        };
        Self::counted(source, window, args.windows.unwrap_or(usize::MAX), args.rows)
    }

    /// The same for a whole file, with a window for a batch.
    pub fn of_file(path: &'a Path, loaded: &Loaded, window: usize) -> Result<Self> {
        Self::counted(Source::of_file(path, loaded, "leave out -f")?, window, usize::MAX, window)
    }

    fn counted(source: Source<'a>, window: usize, most_windows: usize, rows: usize) -> Result<Self> {
        let mut corpus = Self { name: source.name(), source, window, most_windows, rows, tokens: 0, windows: 0 };
        let mut tokens = 0;
        let mut windows = 0;
        corpus.each_window(|window| {
            tokens += window.len();
            windows += 1;
            Ok(())
        })?;
        corpus.tokens = tokens;
        corpus.windows = windows;
        Ok(corpus)
    }

    pub fn settings(&self, loaded: &Loaded, device: &DeviceArgs) -> Result<Settings> {
        let longest_window = self.window.min(self.tokens);
        let context = loaded.context(device.context, longest_window, 0)?;
        Ok(Settings { batch_rows: Some(self.rows), ..device.settings(context) })
    }

    /// Windows do not overlap. If the tokenizer starts a text with a token, every window starts with it.
    pub fn each_window(&self, mut visit: impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
        let start = match &self.source {
            Source::Text(_, tokenizer) => tokenizer.encode("")?,
            Source::Tokens(_) => Vec::new(),
        };
        let mut window = start.clone();
        let mut left = self.most_windows;
        // Adds tokens to the window, visits each one that fills, and says whether more tokens are wanted.
        let mut push = |tokens: &[u32]| {
            for &token in tokens {
                window.push(token);
                if window.len() >= self.window {
                    visit(&window)?;
                    window.clone_from(&start);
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

/// Where to end a piece, so that the cut changes as few tokens as it can. Tokenizers start a token anyway before a
/// line's first word, or else before a space. A text with neither is cut before any character, but not inside a CRLF.
fn cut(bytes: &[u8]) -> usize {
    let between_last = |fits: fn(u8, u8) -> bool| {
        let pair = bytes.windows(2).rposition(|pair| fits(pair[0], pair[1]));
        pair.map(|at| at + 1)
    };
    between_last(|before, after| before == b'\n' && after.is_ascii_graphic())
        .or_else(|| between_last(|before, after| before.is_ascii_graphic() && after == b' '))
        .or_else(|| between_last(|before, after| before != b'\r' && !continues_a_character(after)))
        .unwrap_or(bytes.len())
}

/// Whether a byte of UTF-8 is the second or a later one of its character.
fn continues_a_character(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

/// Shows a file's text piece by piece, without a byte-order mark or carriage returns, for as long as `visit` gives true.
fn pieces(path: &Path, mut visit: impl FnMut(&str) -> Result<bool>) -> Result<()> {
    let name = || path.display().to_string();
    let file = hipc_files::open(path).with_context(name)?;
    let mut bytes = Vec::new();
    let mut offset = 0;
    loop {
        let read = (&file).take(PIECE as u64).read_to_end(&mut bytes).with_context(name)?;
        let ended = read < PIECE;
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
