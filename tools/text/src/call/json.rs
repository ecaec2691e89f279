//! The JSON text of a call's arguments, as it is written.

use serde_json::Value;

use crate::dialect::cursor::{Halt, Read};
use crate::dialect::pattern::Marks;

/// Compact JSON, of which a start is certain.
#[derive(Default)]
pub(super) struct Json {
    pub text: String,
    /// The bytes that no later text can change, unless it spoils the whole call.
    pub certain: usize,
}

impl Json {
    pub fn settle(&mut self) {
        self.certain = self.text.len();
    }

    /// A part of a string, without quotes. Markers in it are text.
    pub fn push_characters(&mut self, marked: &str, marks: &Marks) {
        let quoted = Value::from(marks.spell(marked)).to_string();
        self.text.push_str(&quoted[1..quoted.len() - 1]);
    }

    pub fn push_string(&mut self, marked: &str, marks: &Marks) {
        self.text.push('"');
        self.push_characters(marked, marks);
        self.text.push('"');
    }

    /// The start of a string whose end has yet to come.
    pub fn push_unfinished_string(&mut self, marked: &str, marks: &Marks) {
        self.text.push('"');
        self.push_characters(marked, marks);
        self.settle();
    }

    /// A comma, unless an array or an object has just opened.
    pub fn separate(&mut self) {
        if !self.text.ends_with(['{', '[']) {
            self.text.push(',');
        }
    }

    /// Fails if the last key or comma has no value after it.
    pub fn expect_value(&self) -> Read<()> {
        if self.text.ends_with([':', ',', '[']) { Err(Halt::Unclear) } else { Ok(()) }
    }

    /// Starts a member of an object. Gives the length to go back to, should its value be absent.
    pub fn push_key(&mut self, key: &str, marks: &Marks) -> usize {
        let before = self.text.len();
        self.separate();
        self.push_string(key, marks);
        self.text.push(':');
        before
    }
}
