//! The choices of a load, of one generation, and of how texts are encoded.

use hipc_dispatch::DeviceKind;
use hipc_runtime::{LibraryOptions, SamplingChoices, TextChoices};

/// What runs a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The CPU.
    Cpu,
    /// The first NVIDIA GPU. What does not fit there runs on further ones, and then on the CPU.
    Cuda,
    /// Plain f32 loops, for checking results.
    Reference,
}

impl From<Device> for DeviceKind {
    fn from(device: Device) -> Self {
        match device {
            Device::Cpu => Self::Cpu,
            Device::Cuda => Self::Cuda,
            Device::Reference => Self::Reference,
        }
    }
}

/// Declares a struct of optional settings, with a method that gives each.
macro_rules! settings {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty $(=> $given:ty)?,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default)]
        #[must_use]
        pub struct $name { $(pub(crate) $field: Option<$ty>,)* }

        impl $name {$(
            $(#[$field_doc])*
            pub fn $field(mut self, value: settings!(@given $ty $(=> $given)?)) -> Self {
                self.$field = Some(settings!(@owned value $($given)?));
                self
            }
        )*}
    };
    (@given $ty:ty) => { $ty };
    (@given $ty:ty => $given:ty) => { $given };
    (@owned $value:ident) => { $value };
    (@owned $value:ident $given:ty) => { $value.to_owned() };
}

settings! {
    /// How a model is loaded.
    Options {
        /// The default is a GPU if it can run the model, and otherwise the CPU.
        device: Device,
        /// CPU threads. The default is the physical cores.
        threads: usize,
        /// Positions to make room for. The default is 16,384, or the model's context if that is less.
        context: usize,
        /// On a GPU, gives any number of rows the bits that one row gets.
        exact: bool,
        /// A drafter: `ngram`, `mtp`, or weights. The reply stays the same, unless the drafter's memory moves part of the
        /// model off the GPU.
        draft: String => &str,
        /// Whether a GPU holds its kernels against the CPU the first time that it loads them. The default is true.
        self_check: bool,
    }
}

settings! {
    /// How one reply is made. What is not given comes from the checkpoint, as in `hipc run`.
    Generation {
        /// The most new tokens. The default is as many as the context holds.
        max_tokens: usize,
        /// 0 always picks the best token.
        temperature: f32,
        /// Keeps this many of the best tokens. 0 keeps all.
        top_k: u32,
        /// Keeps the best tokens that together have this probability.
        top_p: f32,
        /// Keeps the tokens that are at least this likely, relative to the best.
        min_p: f32,
        /// Above 1, discourages the tokens of the prompt and the reply so far.
        repetition_penalty: f32,
        /// The default is a random one.
        seed: u64,
        /// Ends the reply before this text.
        stop: String => &str,
    }
}

settings! {
    /// How texts become an encoder's inputs.
    Encoding {
        /// Cuts a text that is too long. The default is to refuse it.
        truncate: bool,
        /// For embeddings: which of the checkpoint's prompts goes before each text, such as `query`.
        prompt_name: String => &str,
    }
}

impl Options {
    pub(crate) fn for_runtime(&self) -> LibraryOptions {
        LibraryOptions {
            device: self.device.map(Into::into),
            threads: self.threads,
            context: self.context,
            exact: self.exact.unwrap_or(false),
            draft: self.draft.clone(),
            self_check: self.self_check.unwrap_or(true),
        }
    }
}

impl Encoding {
    pub(crate) fn choices(&self) -> TextChoices {
        TextChoices { truncate: self.truncate.unwrap_or(false), prompt_name: self.prompt_name.clone() }
    }
}

impl Generation {
    pub(crate) fn choices(&self) -> SamplingChoices {
        let Self { temperature, top_k, top_p, min_p, repetition_penalty, seed, .. } = *self;
        SamplingChoices { temperature, top_k, top_p, min_p, repetition_penalty, seed, ..SamplingChoices::default() }
    }
}
