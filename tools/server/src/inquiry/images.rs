//! The images of a request. They come only in its body: the server fetches nothing, and opens no file.

use std::sync::Arc;

use base64::Engine;
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig};
use hipc_dispatch::Picture;
use hipc_image::Size;
use hipc_text::ImageSpelling;
use serde::{Deserialize, Serialize};

use crate::Model;
use crate::error::{ApiError, Result};

/// In all the images of a request, which bounds the time that decoding them takes. That is 20 photos of 48 megapixels.
const MOST_PIXELS: usize = 1_000_000_000;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// An image's file, as a request has it.
#[derive(Serialize, Deserialize)]
pub struct Attached {
    /// The field that has it.
    place: String,
    base64: String,
}

impl Attached {
    /// The command `base64` breaks its lines, so white space is left out.
    pub fn of_base64(place: String, base64: &str) -> Self {
        Self { place, base64: base64.split_ascii_whitespace().collect() }
    }

    /// The type that the URL names does not count, since the file's own bytes say what it is.
    pub fn of_url(place: String, url: &str) -> Result<Self> {
        let is_data = |head: &str| head.starts_with("data:") && head.ends_with(";base64");
        match url.split_once(',') {
            Some((head, base64)) if is_data(&head.to_ascii_lowercase()) => Ok(Self::of_base64(place, base64)),
            _ => Err(ApiError::invalid(
                &place,
                "this server fetches nothing: send the image as `data:image/png;base64,..`",
            )),
        }
    }

    fn invalid(&self, cause: impl std::fmt::Display) -> ApiError {
        ApiError::field("invalid_image", &self.place, format_args!("{cause:#}"))
    }

    fn file(&self) -> Result<Vec<u8>> {
        BASE64.decode(&self.base64).map_err(|error| self.invalid(format_args!("it is not base64: {error}")))
    }

    /// From its header alone. It fails if the model takes no images.
    pub fn measure(&self, model: &Model) -> Result<Size> {
        model.vision(&self.place)?;
        hipc_image::measure(&self.file()?).map_err(|error| self.invalid(error))
    }

    /// Decodes it.
    pub fn pictures(&self, model: &Model) -> Result<Vec<Arc<Picture>>> {
        Ok(model.vision(&self.place)?.read(&self.file()?).map_err(|error| self.invalid(error))?.pictures)
    }
}

/// How each image stands in a prompt. None is decoded.
pub fn spell(model: &Model, images: &[Attached]) -> Result<Vec<ImageSpelling>> {
    let mut pixels = 0;
    let mut spellings = Vec::new();
    for image in images {
        let size = image.measure(model)?;
        pixels += size.height * size.width;
        if pixels > MOST_PIXELS {
            return Err(image.invalid(format_args!("the images of a request have at most {MOST_PIXELS} pixels in all")));
        }
        spellings.push(model.vision(&image.place)?.spell(size).map_err(|error| image.invalid(error))?);
    }
    Ok(spellings)
}
