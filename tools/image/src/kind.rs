//! The format of a file, from its first bytes.

use std::fmt;

use image::ImageFormat;

use crate::error::Cause;

/// How far into a file a brand or an `<svg` tag is looked for.
const OPENING_BYTES: usize = 1024;

/// A format that can be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Bmp,
    Gif,
    Jpeg,
    Png,
    Tiff,
    WebP,
}

impl Kind {
    pub fn of(file: &[u8]) -> Result<Kind, Cause> {
        match file {
            [] => Err(Cause::Empty),
            [b'B', b'M', ..] => Ok(Kind::Bmp),
            [b'G', b'I', b'F', b'8', ..] => Ok(Kind::Gif),
            [0xff, 0xd8, 0xff, ..] => Ok(Kind::Jpeg),
            [0x89, b'P', b'N', b'G', ..] => Ok(Kind::Png),
            [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => Ok(Kind::Tiff),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Ok(Kind::WebP),
            _ => Err(foreign(file).map_or(Cause::Unknown, Cause::Foreign)),
        }
    }

    pub fn format(self) -> ImageFormat {
        match self {
            Kind::Bmp => ImageFormat::Bmp,
            Kind::Gif => ImageFormat::Gif,
            Kind::Jpeg => ImageFormat::Jpeg,
            Kind::Png => ImageFormat::Png,
            Kind::Tiff => ImageFormat::Tiff,
            Kind::WebP => ImageFormat::WebP,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Kind::Bmp => "BMP",
            Kind::Gif => "GIF",
            Kind::Jpeg => "JPEG",
            Kind::Png => "PNG",
            Kind::Tiff => "TIFF",
            Kind::WebP => "WebP",
        })
    }
}

/// The name of a format that people take for an image, but that has no decoder here.
fn foreign(file: &[u8]) -> Option<&'static str> {
    let opening = &file[..file.len().min(OPENING_BYTES)];
    let has = |word: &[u8]| opening.windows(word.len()).any(|window| window == word);
    match opening {
        [b'%', b'P', b'D', b'F', ..] => Some("PDF"),
        [b'8', b'B', b'P', b'S', ..] => Some("Photoshop"),
        [0xff, 0x0a, ..] | [0, 0, 0, 12, b'J', b'X', b'L', ..] => Some("JPEG XL"),
        [0, 0, 0, 12, b'j', b'P', ..] => Some("JPEG 2000"),
        [_, _, _, _, b'f', b't', b'y', b'p', ..] => {
            // An AVIF file also has the brand `mif1`, so it is tried first.
            if has(b"avif") || has(b"avis") {
                Some("AVIF")
            } else if has(b"heic") || has(b"heix") || has(b"mif1") {
                Some("HEIC")
            } else {
                Some("MP4 and QuickTime")
            }
        }
        _ if has(b"<html") => Some("HTML"),
        _ if has(b"<svg") => Some("SVG"),
        _ => None,
    }
}
