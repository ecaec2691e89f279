//! How a program that embeds hipc loads a model: the Rust library and the Python module.

use anyhow::Result;
use hipc_dispatch::DeviceKind;

use crate::{Draft, Loader, Purpose, Runtime, Text, usual_settings};

/// The few choices that those offer.
pub struct LibraryOptions {
    pub device: Option<DeviceKind>,
    pub threads: Option<usize>,
    pub context: Option<usize>,
    pub exact: bool,
    pub draft: Option<String>,
    pub self_check: bool,
}

impl LibraryOptions {
    /// A model that is ready for one reply after another, and for the logits of any text.
    pub fn load(&self, program: &str, weights: &str) -> Result<(Runtime, Text)> {
        let loaded = Loader { context: self.context, ..Loader::default() }.open_weights(program, weights)?;
        let text = Text::of(&loaded.checkpoint)?;
        let purpose = Purpose::Chat { scores_texts: true };
        let draft = Draft { source: self.draft.clone(), ..Draft::default() };
        let mut settings = usual_settings(self.device, purpose.context(&loaded, self.context, &draft)?);
        settings.threads = self.threads.unwrap_or(settings.threads);
        settings.lowering.exact = self.exact;
        settings.self_check = self.self_check;
        Ok((Runtime::start(&loaded, purpose, &settings, &draft)?, text))
    }
}
