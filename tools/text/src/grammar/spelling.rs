//! A dialect's patterns, as parts of a grammar.

use super::lark::{Rules, literal, token};
use crate::dialect::pattern::{Filling, Marks, Pattern, is_mark};

/// Stands for a call's id in marked text, until that is replaced by its rule.
pub(super) const ID: &str = "\0";
const ID_RULE: &str = "/[A-Za-z0-9_]{1,16}/";
/// Templates of one format differ in their white space. Its length is bounded, or a weak model would never leave it.
pub(super) const SPACE: &str = r"/\n{1,3} {0,12}| /?";

/// Marked text, in which a call's id is left to the model.
pub(super) fn written(pattern: &Pattern, filling: Filling) -> String {
    pattern.write(Filling { id: ID, ..filling })
}

/// Exactly some marked text. Each character is a lexeme of its own, since the lexer never goes back from a longer one.
pub(super) fn exactly(marked: &str, marks: &Marks) -> String {
    let part = |character: char| match marks.find(character) {
        Some(mark) => token(mark.id),
        None if ID.starts_with(character) => ID_RULE.to_owned(),
        None => literal(&character.to_string()),
    };
    if marked.is_empty() { literal("") } else { Vec::from_iter(marked.chars().map(part)).join(" ") }
}

/// The same, with any short white space, or none, where it has some. A space between two words stays one.
pub(super) fn loosely(marked: &str, marks: &Marks) -> String {
    let mut rule = String::new();
    let mut before = None;
    for word in marked.split(char::is_whitespace) {
        rule += match before {
            None => "",
            Some(before) if ends_a_word(before) && word.starts_with(char::is_alphanumeric) => r#" " " "#,
            Some(_) => SPACE,
        };
        rule += &format!(" {} ", exactly(word, marks));
        before = Some(word);
    }
    rule
}

fn ends_a_word(text: &str) -> bool {
    text.ends_with(char::is_alphanumeric)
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
        return Ok(format!("{whole} {}", exactly(rest, marks)));
    }
    let name = rules.name();
    rules.define(&format!("{name}[lazy]"), &whole)?;
    Ok(format!("{name} {}", exactly(rest, marks)))
}
