//! What kind of file a path names. Its first bytes decide, since some tools keep files under their digests.

use std::io::Read;
use std::path::Path;

use crate::error::Error;
use crate::{gguf, safetensors};

/// The files that hipc opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Gguf,
    Safetensors,
    Json,
}

impl FileKind {
    /// A file whose start tells nothing is taken for what its name says, whose reader then explains the damage.
    pub fn of(path: &Path) -> Result<Self, Error> {
        let mut start = Vec::new();
        let file = hipc_files::open(path).map_err(|error| Error::file(path, error))?;
        file.take(64).read_to_end(&mut start).map_err(|error| Error::file(path, format!("unreadable: {error}")))?;
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match &start[..] {
            [b'G', b'G', b'U', b'F', ..] => Ok(Self::Gguf),
            // The header's length is far below 2^32, and the header is a JSON object.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
            _ if extension == "gguf" => Ok(Self::Gguf),
            _ if extension == "safetensors" => Ok(Self::Safetensors),
            _ if extension == "json" || start.trim_ascii_start().starts_with(b"{") => Ok(Self::Json),
            [b'P', b'K', 3, 4, ..] => Err(Error::file(
                path,
                "this is a zip archive, as PyTorch saves, which hipc does not read: save it as safetensors",
            )),
            _ => Err(Error::file(path, "weights are a folder, a safetensors or GGUF file, or a `config.json`")),
        }
    }
}

/// How far the header of a file of weights reaches, as the file's start tells.
pub enum HeaderLength {
    /// It ends within so many bytes.
    Known(u64),
    Longer,
}

impl HeaderLength {
    pub fn of(start: &[u8]) -> Self {
        if !start.starts_with(b"GGUF") {
            return safetensors::header_length(start).map_or(Self::Longer, Self::Known);
        }
        if gguf::header_goes_on(start) { Self::Longer } else { Self::Known(start.len() as u64) }
    }
}
