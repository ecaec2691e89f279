//! Executors, sequence state and generation. It knows nothing of text or file formats.

mod compiler;
mod device;
mod engine;
mod executor;
mod fit;
mod generate;
mod ngram;
pub mod noise;
mod probe;

mod settings;
mod shadow;
mod state;

pub use compiler::Compiler;
pub use device::{health, nvrtc};
pub use engine::{Engine, Feed, Sequence, Want};
pub use executor::lens;
pub use fit::Footprint;
pub use generate::{
    Capacity, Constraint, Finish, Generated, Guess, Request, RequestId, Round, Scheduler, Speculation, Stats, Token,
    look_back,
};
pub use hipc_kernels::cpu::Isa;
pub use probe::{Probe, Seen, Span};
pub use settings::{DeviceKind, Overlap, Sampling, Settings};
pub use shadow::{Compared, shadow};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("token {token} is outside the vocabulary of {vocabulary}")]
    Token { token: u32, vocabulary: usize },
    #[error("{length} tokens are past the context of {context}")]
    Context { length: usize, context: usize },
    #[error("the model needs {needed}, but {device} has {} available", size(*available))]
    Memory { needed: Footprint, available: u64, device: String },
    #[error("a logit at position {0} is not finite: a weight is damaged, or the program overflows")]
    NotFinite(usize),
    /// A device or a compiler is absent, or has failed.
    #[error("{0}")]
    Device(String),
    /// A call that the engine's settings do not allow.
    #[error("{0}")]
    Usage(String),
    #[error("this is a fault in hipc, please report it: {0}")]
    Tape(#[from] hipc_ir::tape::Fault),
}

pub type Result<T> = std::result::Result<T, Error>;

/// A number of bytes, for people.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog10() / 3).clamp(1, 4);
    format!("{:.1} {}B", bytes as f64 / 1000f64.powi(power as i32), ["k", "M", "G", "T"][power as usize - 1])
}
