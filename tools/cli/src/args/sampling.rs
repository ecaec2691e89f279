//! The flags that set the sampler.

use anyhow::Result;
use hipc_arch::Checkpoint;
use hipc_dispatch::Sampling;
use hipc_runtime::{SamplingChoices, Text};

use super::values::between;

/// For the commands that measure.
pub const MEASURED_HELP: &str =
    "With no sampling flag, this command picks the best token. With any, its default seed is 0.";

/// What is not given comes from the checkpoint, or else from hipc's defaults.
#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the checkpoint's own settings come before the defaults)")]
pub struct SamplingArgs {
    /// 0 always picks the best token [default: 0.7]
    #[arg(long, value_name = "T", value_parser = between(0.0, 1e6))]
    temp: Option<f32>,
    /// Keep the K best tokens; 0 keeps all [default: 0]
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the best tokens that together have this probability [default: 1]
    #[arg(long, value_name = "P", value_parser = between(0.0, 1.0))]
    top_p: Option<f32>,
    /// Keep tokens at least this likely, relative to the best [default: 0]
    #[arg(long, value_name = "P", value_parser = between(0.0, 1.0))]
    min_p: Option<f32>,
    /// Above 1, discourages the tokens of the prompt and the reply so far [default: 1]
    #[arg(long, visible_alias = "repeat-penalty", value_name = "X", value_parser = between(1e-6, 1e6))]
    repetition_penalty: Option<f32>,
    /// Taken from the logit of each token that the reply has [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = between(-100.0, 100.0))]
    presence_penalty: Option<f32>,
    /// Taken from a token's logit for each time that the reply has it [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = between(-100.0, 100.0))]
    frequency_penalty: Option<f32>,
    /// [default: a random one]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl SamplingArgs {
    pub fn choices(&self) -> SamplingChoices {
        let Self { temp, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, seed } = *self;
        SamplingChoices {
            temperature: temp,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            seed,
        }
    }

    /// For a measurement: greedy unless a flag is given, and then as in a reply, but with the same seed in every run.
    pub fn measured(&self, checkpoint: &Checkpoint) -> Result<Sampling> {
        let choices = self.choices();
        if choices == SamplingChoices::default() {
            return Ok(Sampling::GREEDY);
        }
        Ok(SamplingChoices { seed: choices.seed.or(Some(0)), ..choices }.over(&Text::defaults_of(checkpoint)?))
    }
}

/// The settings that a report was measured with, under the names of their flags.
pub fn to_json(sampling: &Sampling) -> serde_json::Value {
    // Through its text, an f32 keeps its short form.
    let number = |value: f32| value.to_string().parse::<f64>().ok();
    serde_json::json!({
        "temp": number(sampling.temperature),
        "top_k": sampling.top_k,
        "top_p": number(sampling.top_p),
        "min_p": number(sampling.min_p),
        "repetition_penalty": number(sampling.repetition_penalty),
        "presence_penalty": number(sampling.presence_penalty),
        "frequency_penalty": number(sampling.frequency_penalty),
        "seed": sampling.seed,
    })
}

/// The same in a few words.
pub fn summary(sampling: &Sampling) -> String {
    let Sampling { temperature, top_k, top_p, min_p, .. } = *sampling;
    if temperature == 0.0 {
        return "greedy".into();
    }
    format!("temperature {temperature}, top-k {top_k}, top-p {top_p}, min-p {min_p}")
}
