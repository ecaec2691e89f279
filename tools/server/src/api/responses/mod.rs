//! OpenAI's Responses API, with nothing stored.

pub mod read;
pub mod write;
