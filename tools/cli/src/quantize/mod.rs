//! What `hipc quantize` is made of. The model runs a stage at a time, so that memory follows one layer.

pub mod allocation;
pub mod damage;
pub mod judge;
pub mod presets;
pub mod rounder;
pub mod sensitivity;
pub mod stored;
pub mod stream;
pub mod texts;
