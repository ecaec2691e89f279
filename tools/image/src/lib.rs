//! Image files to RGB pixels, and the resizing and cropping that come before a vision encoder.
//!
//! The pixels are those that transformers gives a model: a file is read as its `load_image` reads it, and resized as
//! torchvision resizes bytes. This crate knows nothing of tensors or models, and opens no file.

mod bitmap;
mod decode;
mod error;
mod filter;
mod resize;

pub use bitmap::{Bitmap, Size};
pub use decode::{MOST_BYTES, MOST_PIXELS, decode, measure};
pub use error::Error;
pub use filter::Filter;
