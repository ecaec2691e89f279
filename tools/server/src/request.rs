//! From a body to what the runtime is asked. The fields that only a chat has are in `chat.rs`.

use axum::http::StatusCode;
use hipc_dispatch::Constraint;
use hipc_runtime::{Ask, SamplingChoices};
use hipc_text::{Expected, Prompt};
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value, json};

use super::Model;
use super::chat::{ChatRequest, enforced_field};
use super::error::{ApiError, Result};
use super::fields::{Fields, read};

const STOPS: usize = 16;
const STOP_BYTES: usize = 1024;
/// Alternatives that a token's log-probability may come with.
const LIKELIEST: usize = 20;
/// OpenAI's default for a completion. A chat may fill the context.
const COMPLETION_TOKENS: usize = 16;
/// Fields that cannot change a reply.
const IGNORED: [&str; 7] =
    ["user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"];

/// Which of the two routes that generate text a request came to.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Endpoint {
    Chat,
    Completion,
}

impl Endpoint {
    /// The field that holds the prompt.
    pub fn prompt(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Completion => "prompt",
        }
    }

    /// The most tokens in a reply, if the request does not say.
    fn usual_limit(self) -> usize {
        match self {
            Self::Chat => usize::MAX,
            Self::Completion => COMPLETION_TOKENS,
        }
    }
}

/// How the client wants its reply.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Delivery {
    pub endpoint: Endpoint,
    pub stream: bool,
    /// Whether a stream ends with a chunk of usage.
    pub usage: bool,
    pub logprobs: bool,
}

/// A request that has been checked and tokenized. It is plain data, which can go from one process to another.
#[derive(Serialize, Deserialize)]
pub struct Checked {
    pub prompt: Prompt,
    pub expected: Expected,
    pub delivery: Delivery,
    sampling: SamplingChoices,
    /// As in [`Input`].
    banned: Option<u32>,
    max_tokens: usize,
    ignore_eos: bool,
    /// The alternatives of each token, if log-probabilities are wanted.
    logprobs: Option<usize>,
}

impl Checked {
    /// A seed that the request leaves open is drawn here: each forked process would draw the same one.
    pub fn into_ask(self, model: &Model, constraint: Option<Box<dyn Constraint>>) -> Ask {
        let Self { prompt, expected, max_tokens, logprobs, .. } = self;
        let mut sampling = self.sampling.over(&model.text.defaults);
        sampling.banned.extend(self.banned);
        Ask { prompt, sampling, max_tokens, expected, ignores_stop_tokens: self.ignore_eos, logprobs, constraint }
    }
}

/// What an endpoint's own fields come to.
pub struct Input {
    pub prompt: Prompt,
    pub expected: Expected,
    /// A token that the reply must not have.
    pub banned: Option<u32>,
}

/// The field `stream_options`.
#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// What the fields that both endpoints have come to.
struct Common {
    sampling: SamplingChoices,
    stops: Vec<String>,
    /// The most tokens in the reply.
    limit: Option<usize>,
    /// Whether the reply goes on past stop tokens.
    ignore_eos: bool,
    stream: bool,
    include_usage: bool,
}

impl Common {
    fn take(model: &Model, fields: &mut Fields) -> Result<Self> {
        if let Some(id) = fields.take::<String>("model")? {
            known(model, &id)?;
        }
        fields.only("n", json!(1))?;
        fields.only("logit_bias", json!({}))?;
        let sampling = sampling(fields)?;
        let stops = stops(fields)?;
        let older_limit = fields.within("max_tokens", 1..=u32::MAX)?;
        let newer_limit = fields.within("max_completion_tokens", 1..=u32::MAX)?;
        let limit = newer_limit.or(older_limit).map(|limit| limit as usize);
        let ignore_eos = fields.take("ignore_eos")? == Some(true);
        let stream = fields.take("stream")? == Some(true);
        let options = fields.take::<StreamOptions>("stream_options")?;
        let include_usage = options.is_some_and(|options| options.include_usage == Some(true));
        Ok(Self { sampling, stops, limit, ignore_eos, stream, include_usage })
    }
}

/// Checks every field before it does anything slow.
pub fn check(model: &Model, endpoint: Endpoint, body: &[u8]) -> Result<Checked> {
    let mut fields = Fields::parse(body)?;
    let Common { sampling, stops, limit, ignore_eos, stream, include_usage } = Common::take(model, &mut fields)?;
    let (input, logprobs) = match endpoint {
        Endpoint::Chat => chat_input(model, fields)?,
        Endpoint::Completion => completion_input(model, fields)?,
    };
    let room = room_for_reply(model, endpoint, &input.prompt)?;
    if ignore_eos && enforced_field(&input.expected).is_some() {
        return Err(ApiError::invalid("ignore_eos", "constrained output has to end"));
    }
    Ok(Checked {
        prompt: input.prompt,
        expected: Expected { stops, ..input.expected },
        delivery: Delivery { endpoint, stream, usage: include_usage, logprobs: logprobs.is_some() },
        sampling,
        banned: input.banned,
        max_tokens: limit.unwrap_or(endpoint.usual_limit()).min(room),
        ignore_eos,
        logprobs,
    })
}

/// Reads the rest of a chat's fields. If log-probabilities are wanted, it also gives their number of alternatives.
fn chat_input(model: &Model, mut fields: Fields) -> Result<(Input, Option<usize>)> {
    let wanted = fields.take::<bool>("logprobs")? == Some(true);
    let alternatives = fields.within("top_logprobs", 0..=LIKELIEST)?.unwrap_or(0);
    if alternatives > 0 && !wanted {
        return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
    }
    let logprobs = wanted.then_some(alternatives);
    let chat = ChatRequest::take(model, &mut fields)?;
    fields.finish(&IGNORED)?;
    Ok((chat.input(model)?, logprobs))
}

/// The same for a completion.
fn completion_input(model: &Model, mut fields: Fields) -> Result<(Input, Option<usize>)> {
    fields.only("echo", json!(false))?;
    fields.only("best_of", json!(1))?;
    fields.only("suffix", json!(""))?;
    let logprobs = fields.within("logprobs", 0..=LIKELIEST)?;
    let prompt = fields.require("prompt")?;
    fields.finish(&IGNORED)?;
    let prompt = Prompt::raw(raw_prompt(model, prompt)?);
    let input = Input { prompt, expected: Expected::default(), banned: None };
    Ok((input, logprobs))
}

/// The tokens that the context has left after a prompt. A prompt that is empty, or that leaves none, is refused.
fn room_for_reply(model: &Model, endpoint: Endpoint, prompt: &Prompt) -> Result<usize> {
    let length = prompt.tokens.len();
    let context = model.context;
    if length == 0 {
        return Err(ApiError::invalid(endpoint.prompt(), "the prompt is empty"));
    }
    if length >= context {
        let cause = format!("{length} tokens leave no room for a reply in the context of {context}");
        return Err(ApiError::too_long(endpoint.prompt(), cause));
    }
    Ok(context - length)
}

/// Refuses any id but that of the model which is served.
pub fn known(model: &Model, id: &str) -> Result<()> {
    if id == model.id {
        return Ok(());
    }
    let message = format!("there is no model `{id}`; this server has `{}`", model.id);
    Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message))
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

fn stops(fields: &mut Fields) -> Result<Vec<String>> {
    let stops: Vec<String> = match fields.take("stop")? {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => read("stop", list)?,
    };
    if stops.len() > STOPS || stops.iter().any(|stop| stop.len() > STOP_BYTES) {
        return Err(ApiError::invalid("stop", format!("at most {STOPS} strings of {STOP_BYTES} bytes are allowed")));
    }
    Ok(stops)
}

/// A text or token ids, or a list of one of those.
fn raw_prompt(model: &Model, prompt: Value) -> Result<Vec<u32>> {
    match prompt {
        Value::String(text) => model.tokenizer().encode(&text).map_err(|error| ApiError::text("prompt", &error)),
        Value::Array(mut prompts) if prompts.first().is_some_and(|first| first.is_string() || first.is_array()) => {
            if prompts.len() > 1 {
                return Err(ApiError::unsupported("prompt", "a request has one prompt; send several requests at once"));
            }
            raw_prompt(model, prompts.swap_remove(0))
        }
        ids => read("prompt", ids),
    }
}
