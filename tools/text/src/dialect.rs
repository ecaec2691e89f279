//! The schema of `dialects.json`: how replies mark thoughts and tool calls.
//!
//! A checkpoint has the first row of each list whose markers its template spells and its vocabulary holds as tokens.

use std::sync::LazyLock;

use serde::Deserialize;

static ROWS: LazyLock<Rows> =
    LazyLock::new(|| serde_json::from_str(include_str!("dialects.json")).expect("dialects.json fits its schema"));

/// The whole of `dialects.json`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rows {
    thoughts: Vec<ThoughtRow>,
    calls: Vec<CallRow>,
}

/// One way to mark thoughts, with its markers as text. See [`Thoughts`].
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ThoughtRow {
    open: String,
    label: String,
    close: String,
}

/// One way to write tool calls, with its markers as text. See [`Calls`].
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

/// The text of an opening tag on either side of its name, and of the tag that closes it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tag {
    pub before_name: String,
    pub after_name: String,
    pub close: String,
}

/// The tokens that open and close a thought in one checkpoint's replies.
#[derive(Clone, Copy)]
pub(crate) struct Thoughts {
    pub open: u32,
    /// Text after `open` that is no part of the thought.
    pub label: &'static str,
    pub close: u32,
}

/// The tokens and the syntax of a tool call in one checkpoint's replies.
#[derive(Clone, Copy)]
pub(crate) struct Calls {
    pub open: u32,
    pub close: u32,
    /// The token on both sides of a string, in [`Syntax::Quoted`].
    pub quote: Option<u32>,
    /// What stands between any two markers, tags or values.
    pub gap: &'static str,
    pub syntax: &'static Syntax,
}

/// How one checkpoint's replies mark thoughts and tool calls, if they have any.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dialect {
    pub thoughts: Option<Thoughts>,
    pub calls: Option<Calls>,
}

impl Dialect {
    pub fn recognize(template: &str, tokenizer: &tokenizers::Tokenizer) -> Self {
        let thoughts = ROWS.thoughts.iter().find_map(|row| row.recognize(template, tokenizer));
        let calls = ROWS.calls.iter().find_map(|row| row.recognize(template, tokenizer));
        Self { thoughts, calls }
    }
}

impl ThoughtRow {
    fn recognize(&'static self, template: &str, tokenizer: &tokenizers::Tokenizer) -> Option<Thoughts> {
        let open = marker(&self.open, template, tokenizer)?;
        let close = marker(&self.close, template, tokenizer)?;
        Some(Thoughts { open, label: &self.label, close })
    }
}

impl CallRow {
    fn recognize(&'static self, template: &str, tokenizer: &tokenizers::Tokenizer) -> Option<Calls> {
        // Rows may share their markers, so the template must also spell some text of the syntax.
        let sign = match &self.syntax {
            Syntax::Json { arguments, .. } => arguments,
            Syntax::Quoted { before_name, .. } => before_name,
            Syntax::Tagged { parameter, .. } => &parameter.before_name,
        };
        if !template.contains(sign) {
            return None;
        }
        let quote = match &self.syntax {
            Syntax::Quoted { quote, .. } => Some(marker(quote, template, tokenizer)?),
            Syntax::Json { .. } | Syntax::Tagged { .. } => None,
        };
        let open = marker(&self.open, template, tokenizer)?;
        let close = marker(&self.close, template, tokenizer)?;
        Some(Calls { open, close, quote, gap: &self.gap, syntax: &self.syntax })
    }
}

/// The id of a marker, if the template spells it and the vocabulary holds it as an added token.
fn marker(spelling: &str, template: &str, tokenizer: &tokenizers::Tokenizer) -> Option<u32> {
    if !template.contains(spelling) {
        return None;
    }
    tokenizer.get_added_vocabulary().get_vocab().get(spelling).copied()
}

impl Thoughts {
    /// Whether the generation prompt leaves a thought open. `None` if it leaves the choice to the model.
    pub fn left_open(self, generation_prompt: &[u32]) -> Option<bool> {
        let last_marker = generation_prompt.iter().rfind(|&&id| id == self.open || id == self.close)?;
        Some(*last_marker == self.open)
    }
}
