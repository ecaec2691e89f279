//! Executors, sequence state and generation. It knows nothing of text or of checkpoints' formats.

mod compiler;
mod cost;
mod device;
mod disk;
mod encoder;
mod engine;
mod executor;
mod fit;
mod generate;
mod load;
mod ngram;
pub mod noise;
mod picture;
mod probe;
mod progress;
mod room;
mod self_check;
mod settings;
mod shadow;
mod state;
mod store;
pub mod tune;
mod warning;
mod weights_hash;
mod workload;

pub use compiler::{Compiler, NumberedCard};
pub use cost::Arithmetic;
pub use device::set_python_path;
pub use device::{health, nvrtc};
pub use disk::PrefixFolder;
pub use encoder::{Encoder, Input};
pub use engine::{Engine, Feed, Sequence, Want};
pub use executor::{lens, recurrence_step};
pub use fit::{Footprint, Repeated};
pub use generate::{
    Capacity, Constraint, Finish, Generated, Guess, LazyTower, PlacedPicture, Request, RequestId, Round, Scheduler,
    Speculation, Stats, Token, TokenKind, look_back,
};
pub use hipc_kernels::Target;
pub use hipc_kernels::cpu::Isa;
pub use hipc_kernels::cuda::{Card, FEW_ROWS, Knob, Thresholds, Tuning};
pub use picture::Picture;
pub use probe::{Probe, Seen, Span};
pub use progress::{Portion, Progress, Stage};
pub use settings::{DeviceKind, Gpus, Neighbours, Overlap, Sampling, Settings};
pub use shadow::{Compared, shadow};
pub use warning::warn;
pub use workload::Workload;

/// Why a load or a batch has failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("token {token} is outside the vocabulary of {vocabulary}")]
    Token { token: u32, vocabulary: usize },
    #[error("{length} tokens are past the context of {context}")]
    Context { length: usize, context: usize },
    /// `room` says which device has how much.
    #[error("the model needs {needed}, but {room}")]
    Memory { needed: Footprint, room: String },
    #[error("a logit at position {0} is not finite: a weight is damaged, or the program overflows")]
    NotFinite(usize),
    #[error("a vector is not finite: a weight is damaged, or the program overflows")]
    VectorNotFinite,
    #[error("{}: it has been written to since the model was loaded; load the model again", .0.display())]
    Changed(std::path::PathBuf),
    /// The machine has no NVIDIA GPU at all, as far as hipc can tell.
    #[error(
        "no NVIDIA driver (libcuda) was found: install NVIDIA's driver, 545 or later, and NVRTC (`pip install nvidia-cuda-nvrtc`, or the CUDA toolkit), or use `--device cpu`"
    )]
    NoDriver,
    /// A device or a compiler is absent, or has failed.
    #[error("{0}")]
    Device(String),
    /// A call that the engine's settings do not allow.
    #[error("{0}")]
    Usage(String),
    #[error("this is a fault in hipc, please report it: {0}")]
    Tape(hipc_ir::tape::Faults),
}

impl Error {
    /// Says which of several devices has failed.
    fn about(self, device: &str) -> Self {
        match self {
            Error::Device(cause) => Error::Device(format!("{device}: {cause}")),
            other => other,
        }
    }

    fn about_gpu(self, number: usize) -> Self {
        self.about(&format!("GPU {number}"))
    }
}

/// What every call of this crate that can fail gives.
pub type Result<T> = std::result::Result<T, Error>;

/// A number of bytes, for people.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog10() / 3).clamp(1, 4);
    format!("{:.1} {}B", bytes as f64 / 1000f64.powi(power as i32), ["k", "M", "G", "T"][power as usize - 1])
}
