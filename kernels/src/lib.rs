//! The back ends: how each describes itself to the compiler, how it lays out weights and caches, and its kernels. It knows
//! nothing of programs or checkpoints.

pub mod codec;
pub mod cpu;
pub mod cuda;
pub mod kv;
pub mod layout;
mod target;

pub use target::Target;
