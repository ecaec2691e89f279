//! The schema of `dialects.json`. A row is generic over its spellings, which are text there and patterns in a dialect.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

pub(crate) static ROWS: LazyLock<Rows> =
    LazyLock::new(|| serde_json::from_str(include_str!("../dialects.json")).expect("dialects.json fits its schema"));

/// The whole of `dialects.json`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rows {
    /// The variables by which templates turn thinking on and off.
    pub switches: Vec<Switch>,
    /// The values of `reasoning_effort` that templates know, from the least thinking to the most.
    pub efforts: Vec<String>,
    /// The variables that take one.
    pub effort_variables: Vec<String>,
    /// The keys under which templates read a past thought.
    pub reasoning_keys: Vec<String>,
    /// Of rows that fit a template equally well, the first is taken.
    pub thoughts: Vec<Thoughts<String>>,
    /// Likewise. The last is also the format of a template that has none.
    pub calls: Vec<Calls<String>>,
}

/// A template's variable, with its values for thinking and for none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Switch {
    pub variable: String,
    pub on: Value,
    pub off: Value,
}

/// One way to mark a thought, and the answer beside it.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Thoughts<S: Default> {
    /// Texts that show this row in a template. Without any, the template must spell the row's markers.
    #[serde(default)]
    pub signs: Vec<String>,
    /// What opens each message, where a reply may have several. Thoughts and calls then open only at a message's start.
    #[serde(default)]
    pub turn: S,
    pub open: S,
    /// Text after `open` that is no part of the thought.
    #[serde(default)]
    pub label: String,
    pub close: S,
    /// What may stand before an answer, and is no part of it. The first is the usual one.
    #[serde(default)]
    pub answer_opens: Vec<S>,
    #[serde(default)]
    pub answer_closes: Vec<S>,
}

/// One way to write tool calls. A *section* is `open`, one call or several with `between`, and `close`. A call is `head`,
/// its arguments and `tail`. Of several spellings, the first is written and all are read.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Calls<S: Default> {
    /// Whose format it is, for the reader of the file.
    #[serde(rename = "of")]
    _families: String,
    /// Texts that show this format in a template which writes no past call.
    #[serde(default)]
    pub signs: Vec<String>,
    pub opens: Vec<S>,
    /// Whether a call to a known tool counts with no `open`, at the start of the answer or, with a `head`, of a line.
    #[serde(default)]
    pub bare: bool,
    #[serde(default)]
    pub heads: Vec<S>,
    pub syntax: Syntax<S>,
    #[serde(default)]
    pub tail: S,
    /// Absent if a section has one call.
    pub between: Option<S>,
    #[serde(default)]
    pub close: S,
    /// What stands between two sections. Absent if a reply has one.
    pub next: Option<S>,
    /// How the template wants the id of a past call, if not as the client gave it.
    pub past_id: Option<String>,
}

/// How a call's arguments are written.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(crate) enum Syntax<S: Default> {
    /// A JSON object.
    Json,
    /// A JSON object around that one, which also has the function's name.
    Envelope(Envelope),
    /// Like JSON, but with sorted, bare keys, and with unescaped strings between two tokens.
    Quoted { quote: S },
    /// Keyword arguments, in parentheses.
    Python,
    /// A tag around each argument. A string is bare, and any other value is JSON.
    Tagged(Tags<S>),
}

/// The keys of [`Syntax::Envelope`].
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Envelope {
    /// A key that comes first, with the call's number as text.
    pub id: Option<String>,
    /// The keys of the name and of the arguments. Without them, the name is itself the key of the arguments.
    pub keys: Option<[String; 2]>,
    /// Whether a section's calls stand in square brackets.
    #[serde(default)]
    pub listed: bool,
}

/// The spellings of [`Syntax::Tagged`].
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tags<S: Default> {
    pub open: S,
    /// What stands on either side of a value, and is no part of it.
    #[serde(default)]
    pub pad: String,
    pub close: S,
    /// What follows `close`.
    #[serde(default)]
    pub after: String,
    /// What may stand around a value that is to be taken as it is.
    pub verbatim: Option<[S; 2]>,
    /// The key of an array's items, where arrays and objects are tags in tags.
    pub item: Option<String>,
}

impl Thoughts<String> {
    pub fn map<S: Default>(&self, mut convert: impl FnMut(&String) -> S) -> Thoughts<S> {
        Thoughts {
            signs: Vec::new(),
            turn: convert(&self.turn),
            open: convert(&self.open),
            label: self.label.clone(),
            close: convert(&self.close),
            answer_opens: self.answer_opens.iter().map(&mut convert).collect(),
            answer_closes: self.answer_closes.iter().map(&mut convert).collect(),
        }
    }
}

impl Calls<String> {
    pub fn map<S: Default>(&self, mut convert: impl FnMut(&String) -> S) -> Calls<S> {
        let syntax = match &self.syntax {
            Syntax::Json => Syntax::Json,
            Syntax::Envelope(envelope) => Syntax::Envelope(envelope.clone()),
            Syntax::Quoted { quote } => Syntax::Quoted { quote: convert(quote) },
            Syntax::Python => Syntax::Python,
            Syntax::Tagged(tags) => Syntax::Tagged(Tags {
                open: convert(&tags.open),
                pad: tags.pad.clone(),
                close: convert(&tags.close),
                after: tags.after.clone(),
                verbatim: tags.verbatim.as_ref().map(|both| both.each_ref().map(&mut convert)),
                item: tags.item.clone(),
            }),
        };
        Calls {
            _families: String::new(),
            signs: Vec::new(),
            opens: self.opens.iter().map(&mut convert).collect(),
            bare: self.bare,
            heads: self.heads.iter().map(&mut convert).collect(),
            syntax,
            tail: convert(&self.tail),
            between: self.between.as_ref().map(&mut convert),
            close: convert(&self.close),
            next: self.next.as_ref().map(&mut convert),
            past_id: self.past_id.clone(),
        }
    }
}
