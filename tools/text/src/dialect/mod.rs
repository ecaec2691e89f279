//! How one checkpoint's replies mark thoughts and tool calls: a row of each kind from `dialects.json`, in its own tokens.

pub(crate) mod cursor;
pub(crate) mod pattern;
pub(crate) mod rows;

use cursor::Cursor;
use pattern::{Filling, Marks, Part, Pattern, is_mark};
use rows::ROWS;

pub(crate) type Thoughts = rows::Thoughts<Pattern>;
pub(crate) type Calls = rows::Calls<Pattern>;
pub(crate) type Syntax = rows::Syntax<Pattern>;
pub(crate) type Tags = rows::Tags<Pattern>;

/// The rows of `dialects.json` that a checkpoint has, by their places there.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Choice {
    pub thoughts: Option<usize>,
    /// Without a format of its own, a checkpoint is taught the last row's.
    pub calls: Option<usize>,
}

/// One checkpoint's markers.
#[derive(Clone)]
pub(crate) struct Dialect {
    pub marks: Marks,
    pub thoughts: Option<Thoughts>,
    pub calls: Calls,
    /// Whether the model was trained on this format of calls.
    pub is_native: bool,
}

impl Dialect {
    pub fn new(choice: Choice, tokenizer: &tokenizers::Tokenizer) -> Self {
        let thoughts = choice.thoughts.map(|row| &ROWS.thoughts[row]);
        let calls = &ROWS.calls[choice.calls.unwrap_or(ROWS.calls.len() - 1)];
        let mut spellings = Vec::new();
        let mut note = |spelling: &String| spellings.push(spelling.clone());
        calls.map(&mut note);
        if let Some(thoughts) = thoughts {
            thoughts.map(&mut note);
        }

        let marks = Marks::of(spellings.iter().map(String::as_str), tokenizer);
        let pattern = |spelling: &String| marks.pattern(spelling);
        let thoughts = thoughts.map(|row| row.map(pattern));
        let calls = calls.map(pattern);
        Self { marks, thoughts, calls, is_native: choice.calls.is_some() }
    }

    /// What opens each message of a reply, where it may have several.
    pub fn turn(&self) -> Option<&Pattern> {
        self.thoughts.as_ref().map(|thoughts| &thoughts.turn).filter(|turn| !turn.is_blank())
    }

    /// A token that opens every section of calls, and that a reply needs for nothing else.
    pub fn call_token(&self) -> Option<u32> {
        let Some(Part::Literal(first)) = self.calls.opens[0].solid().next() else { return None };
        let is_shared = self.thoughts.as_ref().is_some_and(|thoughts| {
            let mut patterns = [&thoughts.turn, &thoughts.open].into_iter().chain(&thoughts.answer_opens);
            patterns.any(|pattern| pattern.may_start_with(first))
        });
        (is_mark(first) && !is_shared).then(|| self.marks.find(first)).flatten().map(|mark| mark.id)
    }
}

impl Tags {
    /// The marked text that ends a value under a grammar. A tag that has a line of its own ends it only there, so a
    /// string may spell it elsewhere.
    pub fn end_of_value(&self, key: &str) -> String {
        let after = if self.pad.is_empty() { "" } else { &self.after };
        format!("{}{}{after}", self.pad, self.close.write(Filling { key, ..Filling::default() }))
    }
}

impl Thoughts {
    /// Whether a generation prompt, as marked text, leaves a thought open. `None` if it leaves the choice to the model.
    pub fn left_open(&self, generation_prompt: &str) -> Option<bool> {
        let starts = |pattern: &Pattern, at: usize| {
            Cursor::whole(&generation_prompt[at..]).sees(std::slice::from_ref(pattern)) == Ok(true)
        };
        for (at, _) in generation_prompt.char_indices().rev() {
            // Where a reply has several messages, each may be a thought.
            if starts(&self.turn, at) {
                return None;
            }
            if starts(&self.open, at) {
                return Some(true);
            }
            if starts(&self.close, at) {
                return self.turn.is_blank().then_some(false);
            }
        }
        None
    }
}
