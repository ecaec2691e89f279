//! Builds a tokenizer from the files that transformers saves.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::files::{read_object, read_text};
use crate::frame::{Frames, Holds};
use crate::keys::Keys;
use crate::kinds::KINDS;
use crate::template::{SpecialTokens, TOOL_TEMPLATE, TemplateSources, Templates};
use crate::{Error, Tokenizer};

impl Tokenizer {
    /// Reads `tokenizer.json`, `tokenizer_config.json`, `special_tokens_map.json` and `chat_template.jinja` or
    /// `chat_template.json` in a checkpoint folder. `Ok(None)` if there is no `tokenizer.json`.
    pub fn from_folder(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join("tokenizer.json");
        let Some(json) = read_text(&path)? else { return Ok(None) };
        let origin = path.display().to_string();
        let mut inner = parse(&json).map_err(|error| Error::new(&origin, error))?;

        let path = folder.join("tokenizer_config.json");
        let config_origin = path.display().to_string();
        let map = read_object(&path)?;
        let config = Keys { origin: &config_origin, map: &map };
        let legacy = read_object(&folder.join("special_tokens_map.json"))?;
        let special = special_tokens(config.map, &legacy);
        add_config_tokens(&mut inner, config, &special)?;
        let (templates, template_texts) = match template_sources(folder, config) {
            Ok(Some(sources)) => (Some(sources.parse(&special)), sources.by_name),
            Ok(None) => (None, BTreeMap::new()),
            Err(error) => (Some(Templates::broken(error)), BTreeMap::new()),
        };

        let id_of = |name: &str| special.get(name).and_then(|token| inner.token_to_id(token));
        let class = config.get::<String>("tokenizer_class")?;
        let always_bos = class.is_some_and(|class| KINDS.classes_with_bos.contains(&class));
        let wants_bos = always_bos
            || config.get::<bool>("add_bos_token")? == Some(true)
            || templates.as_ref().is_some_and(Templates::open_with_bos);
        let frames = Frames::of_post_processor(&inner).map_err(|error| Error::new(&origin, error))?;
        let mut opening = opening_of(&frames);
        if opening.is_empty()
            && wants_bos
            && let Some(bos) = id_of("bos_token")
        {
            opening.push(bos);
        }
        let stop_tokens = id_of("eos_token").into_iter().collect();
        let mut tokenizer = Self::new(origin, inner, opening, always_bos, templates, stop_tokens, special);
        tokenizer.frames = frames;
        tokenizer.template_texts = template_texts;
        Ok(Some(tokenizer))
    }
}

fn parse(json: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    // The library panics on a syntax error in some sections, and on a merge longer than any token.
    serde_json::from_str::<IgnoredAny>(json)?;
    let parsed = std::panic::catch_unwind(|| json.parse::<tokenizers::Tokenizer>());
    let mut tokenizer = parsed.unwrap_or_else(|_| Err("its merges or its normalizer are malformed".into()))?;
    tokenizer.with_truncation(None)?.with_padding(None);
    Ok(tokenizer)
}

/// The named tokens of `tokenizer_config.json` and of `special_tokens_map.json`, which is `legacy`.
fn special_tokens(config: &Map<String, Value>, legacy: &Map<String, Value>) -> SpecialTokens {
    // The later file wins. In transformers that is `special_tokens_map.json`, unless the config lists its own tokens.
    let files = if config.contains_key("added_tokens_decoder") { [legacy, config] } else { [config, legacy] };
    let mut special = SpecialTokens::new();
    for file in files {
        let named = file.iter().filter(|(name, _)| name.ends_with("_token"));
        let extra = file.get("extra_special_tokens").and_then(Value::as_object);
        for (name, token) in named.chain(extra.into_iter().flatten()) {
            // A token is its text, or an object that has the text as `content`.
            if let Some(text) = token.get("content").unwrap_or(token).as_str() {
                special.insert(name.clone(), text.to_owned());
            }
        }
    }
    special
}

/// Makes the tokens that only the config declares match whole, as transformers does.
fn add_config_tokens(
    inner: &mut tokenizers::Tokenizer,
    config: Keys<'_>,
    special: &SpecialTokens,
) -> Result<(), Error> {
    let mut missing = Vec::new();
    for text in special.values() {
        // A name that the vocabulary lacks would get an id that the model's embedding has no row for.
        if inner.token_to_id(text).is_some() {
            missing.push(AddedToken::from(text.as_str(), true));
        }
    }
    missing.extend(listed_tokens(config));
    let present = inner.get_added_vocabulary().get_vocab();
    missing.retain(|token| !present.contains_key(&token.content));
    inner.add_tokens(missing).map_err(|error| Error::new(config.origin, error))?;
    Ok(())
}

/// The well-formed tokens of `added_tokens_decoder`, in the order of their ids.
fn listed_tokens(config: Keys<'_>) -> Vec<AddedToken> {
    let Some(Value::Object(listed)) = config.map.get("added_tokens_decoder") else { return Vec::new() };
    let mut by_id = BTreeMap::new();
    for (id, token) in listed {
        let Ok(id) = id.parse::<u32>() else { continue };
        let Ok(token) = AddedToken::deserialize(token) else { continue };
        by_id.insert(id, token);
    }
    by_id.into_values().collect()
}

/// The special tokens that `tokenizer.json` itself puts before any text.
fn opening_of(frames: &Frames) -> Vec<u32> {
    let mut opening = Vec::new();
    for slot in &frames.single {
        let Holds::Token(id) = slot.holds else { break };
        opening.push(id);
    }
    opening
}

/// The chat templates of the first to have any among `chat_template.jinja`, the config and `chat_template.json`.
fn template_sources(folder: &Path, config: Keys<'_>) -> Result<Option<TemplateSources>, Error> {
    let path = folder.join("chat_template.jinja");
    if let Some(source) = read_text(&path)? {
        let mut sources = TemplateSources::single(path.display().to_string(), source);
        let for_tools = read_text(&folder.join(format!("additional_chat_templates/{TOOL_TEMPLATE}.jinja")))?;
        sources.by_name.extend(for_tools.map(|source| (TOOL_TEMPLATE.to_owned(), source)));
        return Ok(Some(sources));
    }
    if let Some(sources) = TemplateSources::from_key(config, "chat_template")? {
        return Ok(Some(sources));
    }
    let path = folder.join("chat_template.json");
    let origin = path.display().to_string();
    let map = read_object(&path)?;
    TemplateSources::from_key(Keys { origin: &origin, map: &map }, "chat_template")
}
