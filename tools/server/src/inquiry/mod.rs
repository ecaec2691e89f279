//! The one request that every protocol is translated to, and its way to what the runtime is asked.

pub mod content;
pub mod images;
mod options;
pub mod talk;
pub mod tools;

use std::sync::Arc;

use hipc_dispatch::{Constraint, Picture, Sampling};
use hipc_runtime::Ask;
use hipc_text::{Expected, Prompt};
use images::Attached;
pub use options::Options;
use serde::{Deserialize, Serialize};
use talk::Talk;

use crate::Model;
use crate::api::{Delivery, Protocol};
use crate::error::{ApiError, Result};
use crate::fields::Fields;

/// Replies to one request: its prompts times its `n`.
pub const MOST_CHOICES: usize = 256;

/// What a client asks, in no protocol's words.
pub struct Inquiry {
    pub input: Input,
    pub options: Options,
    pub delivery: Delivery,
}

/// What is to be continued.
pub enum Input {
    Talk(Box<Talk>),
    /// Raw prompts, each of which gets its own replies.
    Prompts(Vec<Vec<u32>>),
}

/// An inquiry that has been checked and tokenized. It is plain data, which can go from one process to another.
#[derive(Serialize, Deserialize)]
pub struct Checked {
    pub prompts: Vec<Prompt>,
    /// Those of a chat's one prompt. They have been measured, and not yet decoded.
    pub images: Vec<Attached>,
    pub expected: Expected,
    /// The request's field that makes a grammar necessary, if one does.
    pub enforced_field: Option<String>,
    /// A token that the reply must not have.
    banned: Option<u32>,
    options: Options,
    pub delivery: Delivery,
    /// What the request has that is not known, and has been passed over.
    pub unknown: Vec<String>,
}

/// Checks every field before it does anything slow.
pub fn check(model: &Model, protocol: Protocol, body: &[u8]) -> Result<Checked> {
    let mut fields = Fields::parse(body)?;
    let Inquiry { input, options, delivery } = protocol.read(model, &mut fields)?;
    let unknown = fields.finish()?;
    let mut expected = Expected::default();
    let (mut enforced_field, mut banned) = (None, None);
    let mut images = Vec::new();
    let prompts = match input {
        Input::Prompts(prompts) => prompts.into_iter().map(Prompt::raw).collect(),
        Input::Talk(mut talk) => {
            banned = talk.forbid_calls(model);
            enforced_field = talk.enforced_field(model).map(str::to_owned);
            talk.spell_images(model)?;
            let prompt = model.tokenizer().encode_chat(&talk.chat);
            images = talk.images;
            expected = talk.expected;
            vec![prompt.map_err(|error| ApiError::text(protocol.prompt_field(), &error))?]
        }
    };
    for prompt in &prompts {
        check_length(model, protocol, prompt, &options)?;
    }
    if prompts.len() * options.choices > MOST_CHOICES {
        return Err(ApiError::invalid("n", format!("all prompts together may have at most {MOST_CHOICES} replies")));
    }
    if options.ignore_eos && enforced_field.is_some() {
        return Err(ApiError::invalid("ignore_eos", "constrained output has to end"));
    }
    expected.stops = options.stops.clone();
    Ok(Checked { prompts, images, expected, enforced_field, banned, options, delivery, unknown })
}

/// Refuses a prompt that is empty, or that leaves no room for a reply which is wanted.
fn check_length(model: &Model, protocol: Protocol, prompt: &Prompt, options: &Options) -> Result<()> {
    let length = prompt.tokens.len();
    let context = model.context;
    if length == 0 {
        return Err(ApiError::invalid(protocol.prompt_field(), "the prompt is empty"));
    }
    if length + options.max_tokens.min(1) > context {
        let cause = format!("{length} tokens leave no room for a reply in the context of {context}");
        return Err(ApiError::too_long(protocol.prompt_field(), cause));
    }
    Ok(())
}

/// One reply that a request wants.
pub struct Wanted {
    pub ask: Ask,
    /// Whether it is the first to its prompt.
    pub leads: bool,
}

/// A request's replies, prompt by prompt. Each is made only when it is taken, since it has copies of the prompt and the tools.
pub type AllWanted = Box<dyn Iterator<Item = Wanted> + Send>;

impl Checked {
    /// The number of its replies.
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.options.choices
    }

    /// `pictures` are those of its images, and `constraint` makes one for each reply.
    ///
    /// A seed that the request leaves open is drawn here: each forked process would draw the same one.
    pub fn wanted(
        self: Arc<Self>,
        model: &Model,
        pictures: Vec<Arc<Picture>>,
        constraint: impl Fn() -> Option<Box<dyn Constraint>> + Send + 'static,
    ) -> AllWanted {
        let mut sampling = self.options.sampling.over(&model.text.defaults);
        sampling.banned.extend(self.banned);
        sampling.biases = self.options.biases.clone();
        let context = model.context;
        Box::new((0..self.choices()).map(move |index| {
            let options = &self.options;
            let nth = index % options.choices;
            let mut prompt = self.prompts[index / options.choices].clone();
            if options.choices > 1 {
                // The others go on from a point before the last token, whose logits each needs.
                prompt.settled = prompt.settled.min(prompt.tokens.len() - 1);
            }
            let ask = Ask {
                max_tokens: options.max_tokens.min(context - prompt.tokens.len()),
                prompt,
                pictures: pictures.clone(),
                sampling: Sampling { seed: sampling.seed.wrapping_add(nth as u64), ..sampling.clone() },
                expected: self.expected.clone(),
                ignores_stop_tokens: options.ignore_eos,
                stop_tokens: options.stop_tokens.clone(),
                logprobs: options.logprobs,
                scores_prompt: options.scores_prompt,
                follows: None,
                constraint: constraint(),
            };
            Wanted { ask, leads: nth == 0 }
        }))
    }
}
