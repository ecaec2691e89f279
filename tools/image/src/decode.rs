//! From the bytes of a file to an upright RGB image.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult};

use crate::bitmap::{Bitmap, Size};
use crate::error::Error;

/// The most pixels of an image.
pub const MOST_PIXELS: usize = 1 << 28;
/// The most bytes of a file.
pub const MOST_BYTES: usize = 1 << 28;

/// The size of the upright image, from the header alone.
pub fn measure(file: &[u8]) -> Result<Size, Error> {
    let mut decoder = open(file).map_err(|error| Error(error.to_string()))?;
    let height = decoder.dimensions().1 as usize;
    let width = decoder.dimensions().0 as usize;
    if file.len() > MOST_BYTES || height * width > MOST_PIXELS {
        return Err(Error("the image is too large".into()));
    }
    use Orientation::*;
    match decoder.orientation() {
        Ok(Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH) => Ok(Size { height: width, width: height }),
        _ => Ok(Size { height, width }),
    }
}

/// The upright image, whose size is the one that [`measure`] gives.
pub fn decode(file: &[u8]) -> Result<Bitmap, Error> {
    let size = measure(file)?;
    let mut decoder = open(file).map_err(|error| Error(error.to_string()))?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder).map_err(|error| Error(error.to_string()))?;
    image.apply_orientation(orientation);
    Ok(Bitmap { size, rgb: image.into_rgb8().into_raw() })
}

fn open(file: &[u8]) -> ImageResult<impl ImageDecoder> {
    ImageReader::new(Cursor::new(file)).with_guessed_format()?.into_decoder()
}
