//! Anthropic's Messages API.

pub mod read;
pub mod write;
