//! JSON as Python writes it.

/// The numbers that JSON lacks, which Python's `json` writes and reads as bare words.
const BARE_NUMBERS: [&str; 3] = ["Infinity", "-Infinity", "NaN"];

/// The same text with each of those numbers as transformers spells it, such as `{"__float__":"Infinity"}`.
pub fn standard_json(text: &str) -> String {
    let mut standard = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    let mut is_escaped = false;
    while let Some(next) = rest.chars().next() {
        if !in_string && let Some(word) = BARE_NUMBERS.iter().find(|word| rest.starts_with(**word)) {
            standard += &format!(r#"{{"__float__":"{word}"}}"#);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !is_escaped;
        is_escaped = in_string && next == '\\' && !is_escaped;
        standard.push(next);
        rest = &rest[next.len_utf8()..];
    }
    standard
}
