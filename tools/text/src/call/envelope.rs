//! Reads a call that is one JSON object, with the function's name beside its arguments.

use super::declared::Declared;
use super::json::Json;
use super::literal::{Literals, Within};
use super::{Reading, Start};
use crate::dialect::cursor::{Halt, Read};

/// Keys of an envelope that models write in place of their own format's.
const NAME_KEYS: [&str; 3] = ["name", "tool_name", "function"];
const ARGUMENTS_KEYS: [&str; 3] = ["arguments", "parameters", "args"];
/// Keys of an envelope that say nothing of what the call means.
const IDLE_KEYS: [&str; 3] = ["id", "tool_call_id", "type"];

impl Reading<'_, '_> {
    fn skip_value(&mut self) -> Read<()> {
        let declared = Declared::anything();
        let mut literals =
            Literals { style: self.style(), cursor: &mut self.cursor, json: &mut Json::default(), depth: 0 };
        literals.value(&declared, Within::Object { close: '}', declared: &declared }).map(drop)
    }

    /// If it `is_keyed_by_name`, its one key is the name.
    pub(super) fn envelope(&mut self, is_keyed_by_name: bool) -> Read<()> {
        if self.start != Start::Later {
            self.cursor.eat('[')?;
        }
        self.cursor.expect('{')?;
        let mut has_name = false;
        let mut has_arguments = false;
        // Arguments that come before the name are read after it, by its schema.
        let mut early_arguments = None;
        while let Some(key) = self.style().key(&mut self.cursor)? {
            if is_keyed_by_name && !has_name {
                self.take_name(&key)?;
                self.arguments()?;
                (has_name, has_arguments) = (true, true);
            } else if NAME_KEYS.contains(&key.as_str()) && !has_name {
                let name = self.string()?;
                self.take_name(&name)?;
                has_name = true;
            } else if ARGUMENTS_KEYS.contains(&key.as_str()) && !has_arguments && has_name {
                self.arguments()?;
                has_arguments = true;
            } else if ARGUMENTS_KEYS.contains(&key.as_str()) && !has_arguments {
                early_arguments = Some(self.cursor);
                self.skip_value()?;
                has_arguments = true;
            } else if IDLE_KEYS.contains(&key.as_str()) && self.is_idle(&key) {
                self.skip_value()?;
            } else {
                return Err(Halt::Unclear);
            }
            if !self.cursor.eat(',')? {
                break;
            }
        }
        // With no marker, an object that only has a name may be an answer.
        if !has_name || (!has_arguments && self.start == Start::Bare) {
            return Err(Halt::Unclear);
        }
        if let Some(early) = early_arguments {
            let after = std::mem::replace(&mut self.cursor, early);
            self.arguments()?;
            self.cursor = after;
        } else if !has_arguments {
            self.json.text.push('{');
        }
        // If a brace is lost and the last argument is an object, it may be that object's.
        let is_closed = self.cursor.eat('}')?;
        // It may also be that of the arguments, which have then taken in what stands beside them.
        let has_a_stray = IDLE_KEYS.iter().any(|key| self.has_written(key) && !self.declared().names(key));
        if !is_closed && (self.json.text.ends_with('}') || has_a_stray || !has_arguments) {
            return Err(Halt::Unclear);
        }
        let close = std::slice::from_ref(&self.reader.dialect.calls.close);
        if is_closed || self.cursor.sees(close)? || self.cursor.has_stopped()? || self.cursor.peek_solid()? == Some(']')
        {
            Ok(())
        } else {
            Err(Halt::Unclear)
        }
    }

    /// Whether a key beside the arguments cannot have strayed from among them.
    fn is_idle(&self, key: &str) -> bool {
        !self.declared().names(key) || self.has_written(key)
    }

    /// Whether the arguments have this key, at any depth.
    fn has_written(&self, key: &str) -> bool {
        self.json.text.contains(&format!("\"{key}\":"))
    }
}
