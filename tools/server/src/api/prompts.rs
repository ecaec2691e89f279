//! Reads a request of `/v1/completions`.

use serde_json::Value;

use super::completions::{self, Echo, LIKELIEST};
use super::logprobs::characters_begun;
use crate::Model;
use crate::error::{ApiError, Result};
use crate::fields::{self, Fields};
use crate::inquiry::{Input, Inquiry, MOST_CHOICES};

const FIELD: &str = "prompt";
/// OpenAI's default. A chat may fill the context.
const USUAL_TOKENS: usize = 16;

pub fn read(model: &Model, fields: &mut Fields) -> Result<Inquiry> {
    let mut options = completions::options(model, fields)?;
    let echoes = fields.flag("echo")?;
    options.max_tokens = USUAL_TOKENS;
    completions::take_limits(&mut options, fields, u32::from(!echoes))?;
    options.logprobs = fields.within("logprobs", 0..=LIKELIEST)?;
    options.scores_prompt = echoes && options.logprobs.is_some();
    if fields.take::<usize>("best_of")?.is_some_and(|count| count > options.choices) {
        return Err(ApiError::unsupported("best_of", "it may be at most `n`, since every reply is given"));
    }

    let given = list(fields.require(FIELD)?)?;
    let mut prompts = Vec::new();
    let mut echoed = Vec::new();
    for prompt in given {
        let tokens = match &prompt {
            Value::String(text) => model.tokenizer().encode(text).map_err(|error| ApiError::text(FIELD, &error))?,
            ids => fields::read(FIELD, ids.clone())?,
        };
        echoed.push(if echoes { echo(model, &prompt, &tokens) } else { None });
        prompts.push(tokens);
    }
    let delivery = completions::delivery(fields, &options, Some(echoed))?;
    Ok(Inquiry { input: Input::Prompts(prompts), options, delivery })
}

/// A text or token ids, or a list of those.
fn list(prompt: Value) -> Result<Vec<Value>> {
    match prompt {
        Value::Array(prompts) if prompts.first().is_some_and(|first| first.is_string() || first.is_array()) => {
            if prompts.len() > MOST_CHOICES {
                return Err(ApiError::invalid(
                    FIELD,
                    format!("there are {}, and the most is {MOST_CHOICES}", prompts.len()),
                ));
            }
            Ok(prompts)
        }
        one => Ok(vec![one]),
    }
}

/// An empty prompt has none, and is refused later.
fn echo(model: &Model, prompt: &Value, tokens: &[u32]) -> Option<Echo> {
    let bytes = Vec::from_iter(tokens.iter().flat_map(|&token| model.tokenizer().bytes(token)));
    let text = prompt.as_str().map_or_else(|| String::from_utf8_lossy(&bytes).into_owned(), str::to_owned);
    let unshown = characters_begun(&bytes).saturating_sub(text.chars().count());
    Some(Echo { text, first_token: *tokens.first()?, unshown })
}
