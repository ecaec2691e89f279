//! The rotation or mirroring that a file asks for.

use image::ImageDecoder;
use image::metadata::Orientation;

use crate::bitmap::{Bitmap, CHANNELS, Size};
use crate::container::{png_chunk, webp_chunk};
use crate::kind::Kind;

/// The columns that are filled together in a transposition, so that the rows they come from stay in the cache.
const STRIP: usize = 64;

/// How stored pixels become upright: the order of the stored rows and columns is reversed first, if at all.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Turn {
    reverses_rows: bool,
    reverses_columns: bool,
    transposes: bool,
}

impl Turn {
    /// The turn in the file's EXIF data, or else in its XMP data. Damaged metadata asks for none.
    pub fn of(file: &[u8], kind: Kind, decoder: &mut dyn ImageDecoder) -> Turn {
        let orientation = in_exif(file, kind, decoder).or_else(|| in_xmp(file, kind, decoder));
        let Some(orientation) = orientation else {
            return Turn::default();
        };
        let number = orientation.to_exif();
        Turn {
            reverses_rows: matches!(number, 3 | 4 | 6 | 7),
            reverses_columns: matches!(number, 2 | 3 | 7 | 8),
            transposes: number >= 5,
        }
    }

    pub fn upright_size(self, stored: Size) -> Size {
        if self.transposes { Size { height: stored.width, width: stored.height } } else { stored }
    }

    pub fn upright(self, stored: Bitmap) -> Bitmap {
        if self == Turn::default() {
            return stored;
        }
        let size = self.upright_size(stored.size);
        let mut upright = Bitmap::black(size);
        let old = stored.rgb.as_chunks::<CHANNELS>().0;
        let new = upright.rgb.as_chunks_mut::<CHANNELS>().0;
        let strip = if self.transposes { STRIP } else { size.width };
        for left in (0..size.width).step_by(strip) {
            let right = size.width.min(left + strip);
            for row in 0..size.height {
                for column in left..right {
                    new[row * size.width + column] = old[self.source(row, column, stored.size)];
                }
            }
        }
        upright
    }

    /// The index of the stored pixel that belongs at this place of the upright image.
    fn source(self, mut row: usize, mut column: usize, stored: Size) -> usize {
        if self.transposes {
            std::mem::swap(&mut row, &mut column);
        }
        if self.reverses_rows {
            row = stored.height - 1 - row;
        }
        if self.reverses_columns {
            column = stored.width - 1 - column;
        }
        row * stored.width + column
    }
}

fn in_exif(file: &[u8], kind: Kind, decoder: &mut dyn ImageDecoder) -> Option<Orientation> {
    match kind {
        Kind::Jpeg => parse_exif(&decoder.exif_metadata().ok()??),
        Kind::Png => parse_exif(png_chunk(file, b"eXIf")?),
        Kind::WebP => parse_exif(webp_chunk(file, b"EXIF")?),
        Kind::Tiff => decoder.orientation().ok(),
        Kind::Bmp | Kind::Gif => None,
    }
}

fn in_xmp(file: &[u8], kind: Kind, decoder: &mut dyn ImageDecoder) -> Option<Orientation> {
    match kind {
        Kind::Jpeg | Kind::Png => parse_xmp(&decoder.xmp_metadata().ok()??),
        Kind::WebP => parse_xmp(webp_chunk(file, b"XMP ")?),
        Kind::Bmp | Kind::Gif | Kind::Tiff => None,
    }
}

fn parse_exif(exif: &[u8]) -> Option<Orientation> {
    // Some writers carry the label of JPEG's segment over to other formats.
    let bare = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    Orientation::from_exif_chunk(bare)
}

fn parse_xmp(xmp: &[u8]) -> Option<Orientation> {
    let text = String::from_utf8_lossy(xmp);
    let after_name = text.split("tiff:Orientation").nth(1)?;
    match after_name.as_bytes() {
        [b'=', b'"', digit, ..] | [b'>', digit, ..] => Orientation::from_exif(digit.wrapping_sub(b'0')),
        _ => None,
    }
}
