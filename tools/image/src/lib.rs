//! Image files to RGB pixels, and the resizing and cropping that come before a vision encoder.
//!
//! The pixels are those that transformers gives a model: a file is read as its `load_image` reads it, and resized as
//! torchvision resizes bytes. So transparency and colour profiles are ignored. This crate knows nothing of tensors or
//! models, and opens no file.

mod bitmap;
mod colour;
mod container;
mod decode;
mod error;
mod filter;
mod kind;
mod limits;
mod resize;
mod turn;

pub use bitmap::{Bitmap, Size};
pub use decode::{decode, measure};
pub use error::Error;
pub use filter::Filter;
pub use limits::{MOST_BYTES, MOST_PIXELS};
