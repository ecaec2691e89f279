//! How replies are sampled and when they end. Every protocol takes these fields, under OpenAI's names or vLLM's.

use std::collections::BTreeMap;

use hipc_dispatch::Sampling;
use hipc_runtime::SamplingChoices;
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

use crate::Model;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, read};

const STOPS: usize = 16;
const STOP_BYTES: usize = 1024;
const STOP_TOKENS: usize = 1024;

/// All that decides a reply, but its prompt and its form.
#[derive(Serialize, Deserialize)]
pub struct Options {
    pub sampling: SamplingChoices,
    pub biases: BTreeMap<u32, f32>,
    pub stops: Vec<String>,
    pub stop_tokens: Vec<u32>,
    /// Whether a reply goes on past the model's own stop tokens.
    pub ignore_eos: bool,
    /// The most tokens in a reply, unless the context is full before.
    pub max_tokens: usize,
    /// Replies to each prompt.
    pub choices: usize,
    /// The alternatives of each token, if log-probabilities are wanted.
    pub logprobs: Option<usize>,
    pub scores_prompt: bool,
}

impl Options {
    /// For one reply with no limit. `stop_field` is the protocol's name for the stop strings.
    pub fn take(model: &Model, fields: &mut Fields, stop_field: &str) -> Result<Self> {
        Ok(Self {
            sampling: sampling(fields)?,
            biases: biases(model, fields)?,
            stops: stops(fields, stop_field)?,
            stop_tokens: stop_tokens(model, fields)?,
            ignore_eos: fields.flag("ignore_eos")?,
            max_tokens: usize::MAX,
            choices: 1,
            logprobs: None,
            scores_prompt: false,
        })
    }

    /// Takes the limit on tokens from a field, if the request has that. It is at least `least`.
    pub fn take_limit(&mut self, fields: &mut Fields, name: &str, least: u32) -> Result<()> {
        if let Some(limit) = fields.within(name, least..=u32::MAX)? {
            self.max_tokens = limit as usize;
        }
        Ok(())
    }
}

fn sampling(fields: &mut Fields) -> Result<SamplingChoices> {
    // Clients write -1 or 0 to keep every token.
    let top_k = fields.within("top_k", -1..=i32::MAX)?.map(|count| count.max(0).cast_unsigned());
    Ok(SamplingChoices {
        temperature: fields.within("temperature", 0.0..=2.0)?,
        top_k,
        top_p: fields.within("top_p", 0.0..=1.0)?,
        min_p: fields.within("min_p", 0.0..=1.0)?,
        repetition_penalty: fields.within("repetition_penalty", 0.01..=100.0)?,
        presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?,
        frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?,
        seed: seed(fields)?,
    })
}

/// A negative seed stands for the unsigned one with the same bits.
fn seed(fields: &mut Fields) -> Result<Option<u64>> {
    let Some(number) = fields.take::<Number>("seed")? else { return Ok(None) };
    match number.as_u64().or(number.as_i64().map(i64::cast_unsigned)) {
        Some(seed) => Ok(Some(seed)),
        None => Err(ApiError::invalid("seed", format!("{number} is not an integer of 64 bits"))),
    }
}

fn biases(model: &Model, fields: &mut Fields) -> Result<BTreeMap<u32, f32>> {
    const FIELD: &str = "logit_bias";
    let given: BTreeMap<String, f32> = fields.take(FIELD)?.unwrap_or_default();
    if given.len() > Sampling::MOST_BIASES {
        let cause = format!("it has {} tokens, and the most is {}", given.len(), Sampling::MOST_BIASES);
        return Err(ApiError::invalid(FIELD, cause));
    }
    let mut biases = BTreeMap::new();
    for (key, bias) in given {
        let token = key.parse().map_err(|_| ApiError::invalid(FIELD, format!("`{key}` is not a token's id")))?;
        if !(-100.0..=100.0).contains(&bias) {
            return Err(ApiError::invalid(FIELD, format!("{bias} is not from -100 to 100")));
        }
        biases.insert(scored_token(model, FIELD, token)?, bias);
    }
    Ok(biases)
}

/// Gives a token back, unless the model has no logit for it.
fn scored_token(model: &Model, field: &str, token: u32) -> Result<u32> {
    if token as usize >= model.vocabulary {
        return Err(ApiError::invalid(
            field,
            format!("token {token} is outside the vocabulary of {}", model.vocabulary),
        ));
    }
    Ok(token)
}

fn stops(fields: &mut Fields, field: &str) -> Result<Vec<String>> {
    let stops: Vec<String> = match fields.take(field)? {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => read(field, list)?,
    };
    if stops.len() > STOPS || stops.iter().any(|stop| stop.len() > STOP_BYTES) {
        return Err(ApiError::invalid(field, format!("at most {STOPS} strings of {STOP_BYTES} bytes are allowed")));
    }
    Ok(stops)
}

fn stop_tokens(model: &Model, fields: &mut Fields) -> Result<Vec<u32>> {
    const FIELD: &str = "stop_token_ids";
    let tokens: Vec<u32> = fields.take(FIELD)?.unwrap_or_default();
    if tokens.len() > STOP_TOKENS {
        return Err(ApiError::invalid(FIELD, format!("there are {}, and the most is {STOP_TOKENS}", tokens.len())));
    }
    tokens.into_iter().map(|token| scored_token(model, FIELD, token)).collect()
}
