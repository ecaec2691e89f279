//! Why a file gives no image.

/// Why a file gives no image. The message leaves the file's name to the caller.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);
