//! A compiler and executor for language models: load a program and its weights, generate as a stream, and get logits.
//! An [`Encoder`] gives embeddings, and scores for reranking.
//!
//! ```no_run
//! use hipc::{Generation, Model, Options};
//!
//! let mut model = Model::load("auto", "HuggingFaceTB/SmolLM2-135M-Instruct", &Options::default())?;
//! let prompt = model.encode_chat(&[("user", "What is the capital of France?")])?;
//! for piece in model.generate(&prompt, &Generation::default().temperature(0.0))? {
//!     print!("{}", piece?.text);
//! }
//! # Ok::<(), hipc::Error>(())
//! ```
//!
//! Two features are on by default, and may be left out: `hub` for Hugging Face ids, and `server` for `hipc serve`.

#![warn(missing_docs)]

mod encoder;
mod error;
mod model;
mod options;
mod stream;

pub use encoder::Encoder;
pub use error::Error;
pub use model::Model;
pub use options::{Device, Encoding, Generation, Options};
pub use stream::{Finish, Piece, Stream};
