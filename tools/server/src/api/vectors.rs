//! The routes of an encoder: `/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Cohere and Jina have it.

use base64::prelude::{BASE64_STANDARD, Engine};
use hipc_runtime::{BadText, TextRules, shorten};
use hipc_text::Encoded;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Model;
use crate::error::{ApiError, Result};
use crate::fields::{self, Fields};

/// Texts in one request.
const MOST_TEXTS: usize = 2048;

/// One of these routes.
#[derive(Clone, Copy)]
pub enum Encoding {
    Embeddings,
    Rerank,
}

/// A request that has been checked and tokenized.
#[derive(Serialize, Deserialize)]
pub struct Checked {
    pub inputs: Vec<Encoded>,
    pub form: Form,
    /// What the request has that is not known, and has been passed over.
    pub unknown: Vec<String>,
}

/// What the response is made from, beside the vectors.
#[derive(Serialize, Deserialize)]
pub enum Form {
    Embeddings {
        format: Format,
        dimensions: Option<usize>,
    },
    /// It has the documents only if they are to come back.
    Rerank {
        top_n: Option<usize>,
        documents: Option<Vec<String>>,
    },
}

/// The field `encoding_format`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Float,
    /// Of little-endian f32.
    Base64,
}

/// One entry of a response's `data`. Its floats are written as f32, which a JSON value would not do.
#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Spelt,
}

/// An embedding in one of the formats.
#[derive(Serialize)]
#[serde(untagged)]
enum Spelt {
    Float(Vec<f32>),
    Base64(String),
}

impl Encoding {
    pub const ALL: [Self; 2] = [Self::Embeddings, Self::Rerank];

    pub fn path(self) -> &'static str {
        match self {
            Self::Embeddings => "/v1/embeddings",
            Self::Rerank => "/v1/rerank",
        }
    }

    /// The field that holds the texts.
    pub fn field(self) -> &'static str {
        match self {
            Self::Embeddings => "input",
            Self::Rerank => "documents",
        }
    }

    pub fn check(self, model: &Model, rules: &TextRules, body: &[u8]) -> Result<Checked> {
        let mut fields = Fields::parse(body)?;
        let checked = match self {
            Self::Embeddings => embeddings(model, rules, &mut fields)?,
            Self::Rerank => rerank(model, rules, &mut fields)?,
        };
        Ok(Checked { unknown: fields.finish()?, ..checked })
    }
}

fn embeddings(model: &Model, rules: &TextRules, fields: &mut Fields) -> Result<Checked> {
    if rules.is_reranker {
        return Err(ApiError::wrong_model(&model.id, "scores pairs of texts", Encoding::Rerank.path()));
    }
    let format = fields.take("encoding_format")?.unwrap_or(Format::Float);
    let dimensions = fields.within("dimensions", 1..=rules.width)?;
    let cuts = fields.flag("truncate")?;
    let prompt_name: Option<String> = fields.take("prompt_name")?;
    let prompt = rules.prompt(prompt_name.as_deref()).map_err(|error| ApiError::invalid("prompt_name", error))?;
    // One text, or one list of tokens, stands for a list that has only that.
    let items = match fields.require("input")? {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => counted("input", items)?,
        one => vec![one],
    };
    let inputs = if items[0].is_array() {
        let lists: Vec<Vec<u32>> = fields::read("input", items.into())?;
        lists
            .into_iter()
            .enumerate()
            .map(|(index, tokens)| of_tokens(model, index, tokens, cuts))
            .collect::<Result<_>>()?
    } else {
        let texts: Vec<String> = fields::read("input", items.into())?;
        rules.inputs(model.tokenizer(), prompt, &texts, cuts).map_err(|bad| refusal("input", bad))?
    };
    Ok(Checked { inputs, form: Form::Embeddings { format, dimensions }, unknown: Vec::new() })
}

/// Tokens run as they are, with no prompt and no special ones.
fn of_tokens(model: &Model, index: usize, mut tokens: Vec<u32>, cuts: bool) -> Result<Encoded> {
    let place = format!("input[{index}]");
    if tokens.is_empty() {
        return Err(ApiError::invalid(&place, "it has no tokens"));
    }
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= model.token_limit) {
        let cause = format!(
            "token {token} is outside the vocabulary of {}; a client with another tokenizer must send text",
            model.token_limit
        );
        return Err(ApiError::invalid(&place, cause));
    }
    if tokens.len() > model.context && !cuts {
        return Err(ApiError::too_long(
            &place,
            format!("it has {} tokens, and the limit is {}", tokens.len(), model.context),
        ));
    }
    tokens.truncate(model.context);
    Ok(Encoded { segments: vec![0; tokens.len()], tokens })
}

fn rerank(model: &Model, rules: &TextRules, fields: &mut Fields) -> Result<Checked> {
    let query: String = fields.require("query")?;
    let top_n = fields.within("top_n", 1..=u32::MAX as usize)?;
    let returns_documents = fields.take("return_documents")? != Some(false);
    let cuts = fields.flag("truncate")?;
    // A document is a text, or an object that has one.
    let text_of = |mut document: Value| document.get_mut("text").map(Value::take).unwrap_or(document);
    let texts = counted("documents", fields.require("documents")?)?.into_iter().map(text_of);
    let documents: Vec<String> = fields::read("documents", texts.collect())?;
    let inputs = rules.ranking(model.tokenizer(), &query, &documents, cuts).map_err(|bad| refusal("documents", bad))?;
    Ok(Checked {
        inputs,
        form: Form::Rerank { top_n, documents: returns_documents.then_some(documents) },
        unknown: Vec::new(),
    })
}

fn counted(field: &str, items: Vec<Value>) -> Result<Vec<Value>> {
    if !(1..=MOST_TEXTS).contains(&items.len()) {
        return Err(ApiError::invalid(field, format!("there are {}, not 1 to {MOST_TEXTS}", items.len())));
    }
    Ok(items)
}

fn refusal(field: &str, BadText { index, cause }: BadText) -> ApiError {
    let place = index.map_or("query".into(), |index| format!("{field}[{index}]"));
    if cause.is_too_long() {
        return ApiError::too_long(&place, format!("{}; `\"truncate\": true` cuts it", cause.cause()));
    }
    ApiError::text(&place, &cause)
}

impl Form {
    /// The JSON text of the response, from the vector of each input. Those have so many `tokens` in all.
    pub fn write(self, model: &Model, rules: &TextRules, vectors: Vec<Vec<f32>>, tokens: usize) -> String {
        let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
        match self {
            Self::Embeddings { format, dimensions } => {
                let data =
                    vectors.into_iter().enumerate().map(|(index, vector)| embedding(index, vector, format, dimensions));
                let data = serde_json::to_string(&Vec::from_iter(data)).expect("plain data serializes");
                let response = json!({ "object": "list", "data": null, "model": model.id, "usage": usage });
                super::with_member(&response, "data", Box::new(std::iter::once(data))).collect()
            }
            Self::Rerank { top_n, documents } => {
                let results = ranked(rules.scores(&vectors), top_n, documents.as_deref());
                json!({ "id": super::unique("rerank-"), "model": model.id, "results": results, "usage": usage })
                    .to_string()
            }
        }
    }
}

fn embedding(index: usize, mut vector: Vec<f32>, format: Format, dimensions: Option<usize>) -> Embedding {
    if let Some(dimensions) = dimensions {
        shorten(&mut vector, dimensions);
    }
    let embedding = match format {
        Format::Float => Spelt::Float(vector),
        Format::Base64 => {
            Spelt::Base64(BASE64_STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes))))
        }
    };
    Embedding { object: "embedding", index, embedding }
}

/// The best first. Of equal scores, the earlier document is.
fn ranked(scores: Vec<f32>, top_n: Option<usize>, documents: Option<&[String]>) -> Vec<Value> {
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order.truncate(top_n.unwrap_or(usize::MAX));
    let result = |index: usize| {
        let mut result = json!({ "index": index, "relevance_score": scores[index] });
        if let Some(documents) = documents {
            result["document"] = json!({ "text": documents[index] });
        }
        result
    };
    order.into_iter().map(result).collect()
}
