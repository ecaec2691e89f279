//! The bounds on what a file may ask for.

use crate::bitmap::Size;
use crate::error::Cause;

/// The most pixels of an image. A phone's photo of 16320 x 12240 has slightly fewer.
pub const MOST_PIXELS: usize = 200_000_000;
/// The most bytes of a file.
pub const MOST_BYTES: usize = 256 << 20;
/// The most pixels along one side, which is also the most that a JPEG or a GIF can state.
pub(crate) const LONGEST_SIDE: usize = 65_535;
/// The most bytes of the pixels in the file's own colours. Only 16-bit samples reach it before `MOST_PIXELS`.
pub(crate) const MOST_DECODED_BYTES: usize = 1 << 30;

/// Refuses an image with no pixels, or with too many.
pub(crate) fn check(size: Size, pixel_bytes: usize) -> Result<(), Cause> {
    if size.height == 0 || size.width == 0 {
        return Err(Cause::NoPixels);
    }
    if size.height.max(size.width) > LONGEST_SIDE {
        return Err(Cause::LongSide(size));
    }
    let most = MOST_PIXELS.min(MOST_DECODED_BYTES / pixel_bytes);
    if size.height * size.width > most {
        return Err(Cause::ManyPixels { size, most });
    }
    Ok(())
}
