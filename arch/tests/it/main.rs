//! Checkpoints that the tests write themselves, held against programs.

mod common;
mod contract;
mod formats;
mod gguf;
mod large;
mod quantize;
mod reference;
mod refusals;
mod rounding;
mod rules;
mod shards;
mod write;
