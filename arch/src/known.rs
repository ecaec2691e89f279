//! What is known of some keys and tensors, whatever the program. It is data, in `keys.json`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;
use wildmatch::WildMatch;

pub(crate) static KNOWN: LazyLock<Known> =
    LazyLock::new(|| serde_json::from_str(include_str!("keys.json")).expect("keys.json fits its schema"));

/// The whole of `keys.json`: what is known of some keys, whatever the program. Each entry is a pattern.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Known {
    /// No forward depends on these.
    pub harmless: Vec<String>,
    /// These change the mathematics. Each comes with what it does.
    pub refused: BTreeMap<String, String>,
    /// Values of `model_type` for multimodal models that take any decoder, and change nothing of its work on text.
    wrappers: Vec<String>,
    /// The last segments of tensors that follow from the config. Older code saved them, and transformers computes them anew.
    derived_tensors: Vec<String>,
    /// GGUF's keys that must be floats, even where their values are whole.
    gguf_floats: Vec<String>,
    /// The last segments of GGUF's tensors that have no `.weight` after them.
    gguf_bare_tensors: Vec<String>,
}

pub(crate) fn is_bare_in_gguf(name: &str) -> bool {
    name.rsplit('.')
        .next()
        .is_some_and(|last| KNOWN.gguf_bare_tensors.iter().any(|bare| WildMatch::new(bare).matches(last)))
}

/// The value of the key at this path under the architecture, once it has been stored and read again.
pub(crate) fn as_gguf_stores(path: &str, value: &Value) -> Value {
    let is_float = KNOWN.gguf_floats.iter().any(|pattern| WildMatch::new(pattern).matches(path));
    match (value, value.as_f64()) {
        (Value::Array(items), _) => items.iter().map(|item| as_gguf_stores(path, item)).collect(),
        (_, Some(number)) if is_float || number.fract() != 0.0 => f64::from(number as f32).into(),
        (_, Some(number)) => (number as i64).into(),
        (_, None) => value.clone(),
    }
}

pub(crate) fn is_derived_tensor(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| KNOWN.derived_tensors.iter().any(|derived| derived == last))
}

/// Whether a checkpoint of this model type runs with the program of the type in its `text_config`.
pub(crate) fn wraps_any_decoder(model_type: &str) -> bool {
    KNOWN.wrappers.iter().any(|wrapper| wrapper == model_type)
}
