//! What `hipc run`, `hipc serve` and the library all do: load a model, make a prompt, settle the settings, and stream a
//! reply up to its stop. It parses no flag and draws nothing on a terminal.
//!
//! 1. [`Loader::open`] finds the weights and binds a program to them, from headers alone.
//! 2. [`Text`] has the tokenizer and the checkpoint's own settings, and a [`Conversation`] makes prompts with it.
//! 3. [`Runtime::start`] brings the model onto its device, ready for one [`Purpose`].
//! 4. [`Replies`] runs any number of [`Ask`]s at once, and a [`Stream`] runs one.
//!
//! An encoder starts as an [`Embedder`] in step 3. A decoder that sees has a [`Vision`], which reads its images.

#![deny(clippy::print_stdout, clippy::print_stderr)]

mod conversation;
mod draft;
mod embedder;
#[cfg(feature = "hub")]
pub mod hub;
mod library;
mod load;
mod located;
mod progress;
mod purpose;
mod replies;
mod runtime;
mod settings;
mod stream;
mod text;
mod vision;

pub use conversation::Conversation;
pub use draft::Draft;
pub use embedder::{BadText, Embedder, TextChoices, TextRules, shorten};
pub use library::{LibraryEncoder, LibraryOptions};
pub use load::{Loaded, Loader, Lora, Sort};
pub use located::{Located, Need};
pub use progress::{Activity, Progress};
pub use purpose::{Purpose, USUAL_NEW_TOKENS};
pub use replies::{Ask, Ending, Failure, Output, Replies};
pub use runtime::Runtime;
pub use settings::{SamplingChoices, kernel_cache, usual_settings};
pub use stream::{Event, Stream};
pub use text::Text;
pub use vision::{Image, MaybeVision, TowerChoices, Vision, blindness};
