//! A dialect's patterns, as parts of a grammar.

use super::lark::{Rules, literal, token};
use crate::dialect::pattern::{Filling, Marks, Pattern, is_mark};

/// Stands for a call's id, until that is replaced by its rule.
const ID: &str = "\0";
const ID_RULE: &str = "/[A-Za-z0-9_]{1,32}/";

/// Marked text, in which a call's id is left to the model.
pub(super) fn written(pattern: &Pattern, filling: Filling) -> String {
    pattern.write(Filling { id: ID, ..filling })
}

pub(super) fn any_id() -> &'static str {
    ID
}

/// The tokens and the literals of marked text, in a row.
pub(super) fn sequence(marked: &str, marks: &Marks) -> String {
    let mut parts = Vec::new();
    for run in marked.split_inclusive(is_cut) {
        let last = run.chars().next_back().filter(|&last| is_cut(last));
        let text = &run[..run.len() - last.map_or(0, char::len_utf8)];
        if !text.is_empty() {
            parts.push(literal(text));
        }
        parts.extend(last.map(|last| marks.find(last).map_or(ID_RULE.to_owned(), |mark| token(mark.id))));
    }
    if parts.is_empty() { literal("") } else { parts.join(" ") }
}

fn is_cut(character: char) -> bool {
    is_mark(character) || ID.starts_with(character)
}

/// Text that `body` matches as a terminal, and then the marked text `end`. The text stops at the first such end.
pub(super) fn up_to(rules: &mut Rules, body: &str, end: &str, marks: &Marks) -> Result<String, String> {
    let (lead, rest) = end.split_at(end.find(is_cut).unwrap_or(end.len()));
    let whole = rules.terminal(&format!("({body}) {}", literal(lead)))?;
    // No text can hold a token, so an end with one needs no lazy rule.
    if rest.starts_with(is_mark) {
        return Ok(format!("{whole} {}", sequence(rest, marks)));
    }
    let name = rules.name();
    rules.define(&format!("{name}[lazy]"), &whole)?;
    Ok(format!("{name} {}", sequence(rest, marks)))
}
