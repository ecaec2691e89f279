//! The generation settings that a checkpoint recommends.

use std::path::Path;

use serde_json::{Map, Value};

use crate::Error;
use crate::files::read_object;
use crate::keys::Keys;

/// How a checkpoint asks to be sampled. `None` means that it does not say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Defaults {
    /// Tokens that end a reply, besides those of [`Tokenizer::stop_tokens`](crate::Tokenizer::stop_tokens).
    pub stop_tokens: Vec<u32>,
    /// Tokens that must never be sampled.
    pub suppress_tokens: Vec<u32>,
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl Defaults {
    /// Reads `generation_config.json`, where `do_sample: false` means temperature 0, and adds the stop tokens of
    /// `config.json`, since either file may omit some. Needs no tokenizer.
    pub fn from_folder(folder: &Path) -> Result<Self, Error> {
        let path = folder.join("generation_config.json");
        let origin = path.display().to_string();
        let map = read_object(&path)?;
        let keys = Keys { origin: &origin, map: &map };
        let greedy = keys.get::<bool>("do_sample")? == Some(false);
        let mut defaults = Self {
            stop_tokens: Vec::new(),
            suppress_tokens: ids(keys, "suppress_tokens")?,
            temperature: if greedy { Some(0.0) } else { keys.get("temperature")? },
            top_k: keys.get::<i64>("top_k")?.and_then(unless_negative),
            top_p: keys.get("top_p")?,
            min_p: keys.get("min_p")?,
            repetition_penalty: keys.get("repetition_penalty")?,
        };
        defaults.add_stop_tokens(keys)?;

        let path = folder.join("config.json");
        let origin = path.display().to_string();
        let map = read_object(&path)?;
        defaults.add_stop_tokens(Keys { origin: &origin, map: &map })?;
        if let Some(Value::Object(map)) = map.get("text_config") {
            defaults.add_stop_tokens(Keys { origin: &format!("{origin}: `text_config`"), map })?;
        }
        Ok(defaults)
    }

    /// Reads the `general.sampling.*` keys and the tokens to suppress. A value of the wrong type counts as absent.
    pub fn from_gguf(keys: &Map<String, Value>) -> Self {
        let sampling = |name: &str| keys.get(&format!("general.sampling.{name}"));
        let number = |name: &str| sampling(name).and_then(Value::as_f64).map(|number| number as f32);
        Self {
            stop_tokens: Vec::new(),
            suppress_tokens: ids(Keys { origin: "", map: keys }, "tokenizer.ggml.suppress_tokens").unwrap_or_default(),
            temperature: number("temp"),
            top_k: sampling("top_k").and_then(Value::as_i64).and_then(unless_negative),
            top_p: number("top_p"),
            min_p: number("min_p"),
            repetition_penalty: number("penalty_repeat"),
        }
    }

    fn add_stop_tokens(&mut self, keys: Keys<'_>) -> Result<(), Error> {
        for id in ids(keys, "eos_token_id")? {
            if !self.stop_tokens.contains(&id) {
                self.stop_tokens.push(id);
            }
        }
        Ok(())
    }
}

/// One id or a list of them.
fn ids(keys: Keys<'_>, key: &str) -> Result<Vec<u32>, Error> {
    let numbers: Vec<i64> = match keys.map.get(key) {
        Some(Value::Array(_)) => keys.require(key)?,
        _ => keys.get::<i64>(key)?.into_iter().collect(),
    };
    Ok(numbers.into_iter().filter_map(unless_negative).collect())
}

/// Checkpoints write -1 for "none".
fn unless_negative(number: i64) -> Option<u32> {
    u32::try_from(number).ok()
}
