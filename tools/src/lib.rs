//! A compiler and executor for language models.

mod analysis;
#[doc(hidden)]
pub mod cli;
mod commands;
mod draft;
mod hub;
mod load;
mod output;
mod prompt;
