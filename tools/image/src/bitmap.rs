//! An image in memory.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The bytes of a pixel: red, green and blue.
pub(crate) const CHANNELS: usize = 3;

/// The extent of an image, in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} x {} pixels", self.width, self.height)
    }
}

/// An upright image of 8-bit colours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bitmap {
    pub size: Size,
    /// Rows from the top, with three bytes to a pixel.
    pub rgb: Vec<u8>,
}

impl Bitmap {
    /// The rectangle of `size` whose first pixel is in row `top` and column `left`. What lies outside the image is black.
    pub fn cropped(&self, top: usize, left: usize, size: Size) -> Bitmap {
        let mut part = Bitmap::black(size);
        let rows = size.height.min(self.size.height.saturating_sub(top));
        let columns = size.width.min(self.size.width.saturating_sub(left));
        if columns == 0 {
            return part;
        }
        let bytes = columns * CHANNELS;
        for row in 0..rows {
            let source = &self.row(top + row)[left * CHANNELS..];
            part.row_mut(row)[..bytes].copy_from_slice(&source[..bytes]);
        }
        part
    }

    pub(crate) fn black(size: Size) -> Bitmap {
        Bitmap { size, rgb: vec![0; size.height * size.width * CHANNELS] }
    }

    pub(crate) fn row(&self, row: usize) -> &[u8] {
        let bytes = self.size.width * CHANNELS;
        &self.rgb[row * bytes..][..bytes]
    }

    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [u8] {
        let bytes = self.size.width * CHANNELS;
        &mut self.rgb[row * bytes..][..bytes]
    }
}
