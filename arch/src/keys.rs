//! The keys of a config or a GGUF file that a program does not read.

use std::collections::BTreeSet;

use hipc_ir::syntax::{Container, ContainerKind};
use serde_json::Value;
use wildmatch::WildMatch;

use crate::checkpoint::{Checkpoint, OUTER_CONFIG, TEXT_CONFIG};
use crate::error::Error;
use crate::known::KNOWN;
use crate::names::{after, has_prefix};

/// Keys that a warning lists. The rest are only counted.
const MOST_NAMED: usize = 12;
/// Characters of a value that a message shows.
const SHOWN: usize = 80;

/// A key whose value is no table, under its dotted path.
struct Key<'a> {
    path: String,
    value: &'a Value,
}

impl Key<'_> {
    /// `*` in a pattern stands for any text, and a pattern for a table covers its entries.
    fn matches(&self, pattern: &str) -> bool {
        WildMatch::new(pattern).matches(&self.path) || WildMatch::new(&format!("{pattern}.*")).matches(&self.path)
    }

    /// Why a program must not leave it unread, if that is known.
    fn refusal(&self) -> Option<&'static str> {
        KNOWN.refused.iter().find(|(pattern, _)| self.matches(pattern)).map(|(_, effect)| effect.as_str())
    }

    fn with_value(&self) -> String {
        let shown: String = self.value.to_string().chars().take(SHOWN).collect();
        format!("{} = {shown}", self.path.escape_debug())
    }
}

/// The keys that may matter, and that a program has taken no account of.
pub(crate) struct Unread<'a> {
    checkpoint: &'a Checkpoint,
    keys: Vec<Key<'a>>,
}

impl<'a> Unread<'a> {
    /// `evaluated` has the paths that expansion has read. Those that the container spells out count as well, since
    /// they may serve a branch that this config does not take.
    pub fn new(container: &Container, checkpoint: &'a Checkpoint, evaluated: &BTreeSet<String>) -> Self {
        let mentioned = container.keys();
        let read = BTreeSet::from_iter(evaluated.iter().chain(&mentioned).map(|path| without_nesting(path)));
        let mut keys = all_keys(checkpoint);
        keys.retain(|key| !read.contains(key.path.as_str()));
        keys.retain(|key| !container.ignore.iter().any(|pattern| key.matches(pattern)));
        keys.retain(|key| key.refusal().is_some() || !KNOWN.harmless.iter().any(|pattern| key.matches(pattern)));
        Self { checkpoint, keys }
    }

    /// Fails for a key that is known to change the mathematics.
    pub fn refuse(&self) -> Result<(), Error> {
        let Some((key, effect)) = self.keys.iter().find_map(|key| Some((key, key.refusal()?))) else { return Ok(()) };
        let cause = format!("the program cannot honour `{}`: {effect}", key.with_value());
        Err(Error::file(&self.checkpoint.origin, cause))
    }

    pub fn warning(&self) -> Option<String> {
        let named = Vec::from_iter(self.keys.iter().take(MOST_NAMED).map(|key| format!("`{}`", key.with_value())));
        let origin = self.checkpoint.origin.display();
        let mut text =
            format!("{origin}: the program does not read these keys, so they have no effect: {}", named.join(", "));
        if self.keys.len() > MOST_NAMED {
            text += &format!(" and {} more", self.keys.len() - MOST_NAMED);
        }
        (!self.keys.is_empty()).then_some(text)
    }

    /// Each key with the start of its value, but for those in tables that `container` mentions. That is all that can be
    /// said of a program which could not be expanded.
    pub fn outside_mentioned_tables(&self, container: &Container) -> Vec<String> {
        let mentioned = container.keys();
        let is_outside = |key: &&Key| !mentioned.iter().any(|table| has_prefix(&key.path, table));
        self.keys.iter().filter(is_outside).map(Key::with_value).collect()
    }
}

/// A key of a multimodal config is also at the top level of `cfg`.
fn without_nesting(path: &str) -> &str {
    after(path, TEXT_CONFIG).or(after(path, OUTER_CONFIG)).unwrap_or(path)
}

/// The config's keys and, for a GGUF file, those outside its architecture. Nulls say nothing, and are left out.
fn all_keys(checkpoint: &Checkpoint) -> Vec<Key<'_>> {
    let mut keys = Vec::new();
    for (name, value) in checkpoint.config.as_object().into_iter().flatten() {
        if name != TEXT_CONFIG && name != OUTER_CONFIG {
            add_leaves(&mut keys, name.clone(), value);
        }
    }
    if checkpoint.kind == ContainerKind::Gguf {
        let others = checkpoint.keys.iter().filter(|(name, _)| !has_prefix(name, &checkpoint.model_types[0]));
        keys.extend(others.map(|(name, value)| Key { path: name.clone(), value }));
    }
    keys
}

fn add_leaves<'a>(keys: &mut Vec<Key<'a>>, path: String, value: &'a Value) {
    match value {
        Value::Null => {}
        Value::Object(table) if !table.contains_key("__float__") => {
            for (name, entry) in table {
                add_leaves(keys, format!("{path}.{name}"), entry);
            }
        }
        _ => keys.push(Key { path, value }),
    }
}
