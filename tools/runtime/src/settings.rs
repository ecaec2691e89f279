//! The defaults of a load and of a reply, and how a user's choices are laid over them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use hipc_dispatch::{DeviceKind, Sampling, Settings};
use hipc_text::Defaults;

/// A device's usual settings, with compiled kernels, tunings and the self-check's verdicts kept for the user.
pub fn usual_settings(device: Option<DeviceKind>, context: usize) -> Settings {
    Settings {
        kernel_cache: kernel_cache(),
        tuning_cache: user_cache("tuning"),
        verdict_cache: user_cache("self-check"),
        ..Settings::new(device.unwrap_or(DeviceKind::Best), context)
    }
}

pub fn kernel_cache() -> Option<PathBuf> {
    user_cache("kernels")
}

fn user_cache(name: &str) -> Option<PathBuf> {
    dirs::cache_dir().map(|cache| cache.join("hipc").join(name))
}

/// What a user has said of how tokens are picked. Each field is as in [`Sampling`].
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SamplingChoices {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub seed: Option<u64>,
}

impl SamplingChoices {
    /// What is not chosen comes from the checkpoint, or else from hipc. The seed is then a new one.
    pub fn over(self, checkpoint: &Defaults) -> Sampling {
        Sampling {
            biases: BTreeMap::new(),
            temperature: self.temperature.or(checkpoint.temperature).unwrap_or(0.7),
            top_k: self.top_k.or(checkpoint.top_k).unwrap_or(0),
            top_p: self.top_p.or(checkpoint.top_p).unwrap_or(1.0),
            min_p: self.min_p.or(checkpoint.min_p).unwrap_or(0.0),
            repetition_penalty: self.repetition_penalty.or(checkpoint.repetition_penalty).unwrap_or(1.0),
            presence_penalty: self.presence_penalty.unwrap_or(0.0),
            frequency_penalty: self.frequency_penalty.unwrap_or(0.0),
            banned: checkpoint.suppress_tokens.clone(),
            // Small enough for any JSON reader to keep whole.
            seed: self.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        }
    }
}
