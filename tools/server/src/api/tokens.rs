//! The routes that only tokenize. They take texts of any length, and have the fields that other local servers give them.

use hipc_text::Length;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{chat, messages};
use crate::Model;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::inquiry::talk::Talk;

/// One of these routes.
#[derive(Clone, Copy)]
pub enum Lookup {
    Tokenize,
    Detokenize,
    CountTokens,
}

/// What one of them has found.
#[derive(Serialize, Deserialize)]
pub struct Found {
    pub body: String,
    /// What the request has that is not known, and has been passed over.
    pub unknown: Vec<String>,
}

impl Lookup {
    pub const ALL: [Self; 3] = [Self::Tokenize, Self::Detokenize, Self::CountTokens];

    pub fn path(self) -> &'static str {
        match self {
            Self::Tokenize => "/tokenize",
            Self::Detokenize => "/detokenize",
            Self::CountTokens => "/v1/messages/count_tokens",
        }
    }

    /// The field that holds most of a request.
    pub fn field(self) -> &'static str {
        match self {
            Self::Tokenize => "prompt",
            Self::Detokenize => "tokens",
            Self::CountTokens => "messages",
        }
    }

    pub fn answer(self, model: &Model, body: &[u8]) -> Result<Found> {
        let mut fields = Fields::parse(body)?;
        let body = match self {
            Self::Tokenize => {
                let tokens = tokenize(model, &mut fields)?;
                json!({ "count": tokens.len(), "max_model_len": model.context, "tokens": tokens })
            }
            Self::Detokenize => detokenize(model, &mut fields)?,
            Self::CountTokens => {
                json!({ "input_tokens": tokens_of(model, messages::read::talk(model, &mut fields)?)?.len() })
            }
        };
        Ok(Found { body: body.to_string(), unknown: fields.finish()? })
    }
}

fn tokens_of(model: &Model, mut talk: Talk) -> Result<Vec<u32>> {
    talk.forbid_calls(model);
    talk.spell_images(model)?;
    Ok(model.tokenizer().encode_whole_chat(&talk.chat).map_err(|error| ApiError::text("messages", &error))?.tokens)
}

/// By default a `prompt` gets the special tokens that a completion or an embedding would, and a `content` gets none.
fn tokenize(model: &Model, fields: &mut Fields) -> Result<Vec<u32>> {
    if fields.has("messages") {
        return tokens_of(model, chat::talk(model, fields)?);
    }
    let field = if fields.has("content") { "content" } else { "prompt" };
    let text: String = fields.require(field)?;
    let asked = fields.take("add_special_tokens")?.or(fields.take("add_special")?);
    let adds_special = asked.unwrap_or(field == "prompt");
    let tokens = if adds_special && model.text_rules.is_some() {
        let whole = Length { most: usize::MAX, cuts: false };
        model.tokenizer().encode_input(&text, None, whole).map(|input| input.tokens)
    } else {
        model.tokenizer().encode_whole(&text, adds_special)
    };
    tokens.map_err(|error| ApiError::text(field, &error))
}

fn detokenize(model: &Model, fields: &mut Fields) -> Result<Value> {
    let tokens: Vec<u32> = fields.require("tokens")?;
    let text = model.tokenizer().decode(&tokens).map_err(|error| ApiError::text("tokens", &error))?;
    Ok(json!({ "prompt": text, "content": text }))
}
