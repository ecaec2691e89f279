//! Why a file gives no image.

use std::io::ErrorKind;

use image::ImageError;
use image::error::UnsupportedErrorKind;

use crate::bitmap::Size;
use crate::kind::Kind;
use crate::limits::{LONGEST_SIDE, MOST_BYTES};

/// Why a file gives no image. The message leaves the file's name to the caller.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(pub(crate) Cause);

/// Each way in which a file is refused.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("the file is empty")]
    Empty,
    #[error("the file is not a PNG, JPEG, WebP, GIF, BMP or TIFF image")]
    Unknown,
    #[error("{0} files cannot be read as images: convert this one to PNG or JPEG")]
    Foreign(&'static str),
    #[error("the file has {0} bytes, and an image may have {most} MiB at most", most = MOST_BYTES >> 20)]
    ManyBytes(usize),
    #[error("the image has no pixels")]
    NoPixels,
    #[error("the image is {0}, and a side may have {LONGEST_SIDE} at most: scale it down")]
    LongSide(Size),
    #[error("the image is {size}, and may have {} megapixels at most: scale it down", most / 1_000_000)]
    ManyPixels { size: Size, most: usize },
    #[error("the {0} image needs too much memory: it is damaged or too large")]
    Memory(Kind),
    #[error("the {0} file is cut short")]
    Truncated(Kind),
    #[error("this form of {kind} cannot be read ({detail}): save it again as an 8-bit PNG or JPEG")]
    Unsupported { kind: Kind, detail: String },
    #[error("the {kind} file is damaged ({detail})")]
    Damaged { kind: Kind, detail: String },
}

impl Cause {
    /// What a decoder's error means to the owner of the file.
    pub fn of_decoder(kind: Kind, error: ImageError) -> Cause {
        match error {
            ImageError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => Cause::Truncated(kind),
            ImageError::Limits(_) => Cause::Memory(kind),
            ImageError::Unsupported(error) => {
                let detail = match error.kind() {
                    UnsupportedErrorKind::Color(colour) => format!("its colours are {colour:?}"),
                    UnsupportedErrorKind::GenericFeature(feature) => feature,
                    _ => error.to_string(),
                };
                Cause::Unsupported { kind, detail }
            }
            other => {
                let detail = match std::error::Error::source(&other) {
                    Some(source) => source.to_string(),
                    None => other.to_string(),
                };
                Cause::Damaged { kind, detail: detail.trim().to_owned() }
            }
        }
    }
}
