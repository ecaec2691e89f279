//! The schema of `dialects.json`: how replies mark thoughts and tool calls.
//!
//! A checkpoint has the first row of each list whose markers its template spells and its vocabulary holds as tokens.

use std::sync::LazyLock;

use serde::Deserialize;

static ROWS: LazyLock<Rows> =
    LazyLock::new(|| serde_json::from_str(include_str!("dialects.json")).expect("dialects.json fits its schema"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rows {
    thoughts: Vec<ThoughtRow>,
    calls: Vec<CallRow>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ThoughtRow {
    open: String,
    label: String,
    close: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CallRow {
    open: String,
    close: String,
    gap: String,
    syntax: Syntax,
}

/// How a function's name and arguments are written between the markers of a call.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(crate) enum Syntax {
    /// One JSON object with these two keys.
    Json { name: String, arguments: String },
    /// The name, then an object like JSON's, but with sorted, bare keys, and with unescaped strings between two tokens.
    Quoted { before_name: String, quote: String },
    /// A tag around one tag for each argument. A string is bare, and any other value is JSON.
    Tagged { function: Tag, parameter: Tag },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tag {
    pub before_name: String,
    pub after_name: String,
    pub close: String,
}

#[derive(Clone, Copy)]
pub(crate) struct Thoughts {
    pub open: u32,
    /// Text after `open` that is no part of the thought.
    pub label: &'static str,
    pub close: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Calls {
    pub open: u32,
    pub close: u32,
    pub quote: Option<u32>,
    /// What stands between any two markers, tags or values.
    pub gap: &'static str,
    pub syntax: &'static Syntax,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Dialect {
    pub thoughts: Option<Thoughts>,
    pub calls: Option<Calls>,
}

impl Dialect {
    pub fn recognize(template: &str, tokenizer: &tokenizers::Tokenizer) -> Self {
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let marker = |spelling: &str| added.get(spelling).copied().filter(|_| template.contains(spelling));
        let thoughts = ROWS
            .thoughts
            .iter()
            .find_map(|row| Some(Thoughts { open: marker(&row.open)?, label: &row.label, close: marker(&row.close)? }));
        let calls = ROWS.calls.iter().find_map(|row| {
            let (sign, quote) = match &row.syntax {
                Syntax::Json { arguments, .. } => (arguments, None),
                Syntax::Quoted { before_name, quote } => (before_name, Some(marker(quote)?)),
                Syntax::Tagged { parameter, .. } => (&parameter.before_name, None),
            };
            let open = marker(&row.open)?;
            let close = marker(&row.close)?;
            template.contains(sign).then_some(Calls { open, close, quote, gap: &row.gap, syntax: &row.syntax })
        });
        Self { thoughts, calls }
    }
}

impl Thoughts {
    /// Whether the generation prompt leaves a thought open. `None` if it leaves the choice to the model.
    pub fn left_open(self, generation_prompt: &[u32]) -> Option<bool> {
        generation_prompt.iter().rfind(|&&id| id == self.open || id == self.close).map(|&id| id == self.open)
    }
}
