//! The rules that take a file's tensors to a program's.

use super::Word;
use super::read::Reader;
use super::tree::{Tree, TreeKind};
use crate::diagnostic::Diagnostic;

/// One change on the way from the file's tensors to the program's. Names match whole dotted segments.
#[derive(Clone, Debug)]
pub enum Rule {
    /// Prefixes of tensors that are no part of the text model.
    Skip(Vec<String>),
    /// One pass over each name, taking the longest match at each segment.
    Rename(Vec<(String, String)>),
    /// A tensor that holds the rows of several, in this order: one part after another, or else a row of each in turn.
    Cut { from: String, into: Vec<String>, interleaved: bool },
    /// Tensors that have the right elements in the right order, under other axes.
    Reshape(Vec<String>),
    /// Matrices that are stored as `[in, out]`.
    Transpose(Vec<String>),
    /// Experts that are stored one by one, with `#` for the number.
    Stack { from: String, into: String },
}

/// Whether the last whole segments of a tensor's name are `ending`.
pub fn ends_in(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

impl Reader<'_> {
    pub(super) fn rules(&mut self, tree: &Tree) -> Vec<Rule> {
        self.list(tree).iter().filter_map(|rule| self.rule(rule)).flatten().collect()
    }

    fn rule(&mut self, tree: &Tree) -> Option<Vec<Rule>> {
        const KINDS: [&str; 7] = ["Skip", "Rename", "Cut", "Stack", "Transpose", "Reshape", "Use"];
        let TreeKind::Record(record) = &tree.kind else {
            return self.mismatch(tree, "a tensor rule, such as `Skip([..])`");
        };
        let rule = match (record.name.text.as_str(), &record.items[..]) {
            ("Skip", [prefixes]) => Rule::Skip(self.texts(prefixes)),
            ("Transpose", [names]) => Rule::Transpose(self.texts(names)),
            ("Reshape", [names]) => Rule::Reshape(self.texts(names)),
            ("Rename", [names]) => {
                let entries = self.entries(names);
                let pair = |(from, to): (Word, &Tree)| Some((from.text, self.text(to)?.text));
                Rule::Rename(entries.into_iter().filter_map(pair).collect())
            }
            ("Cut", _) => {
                let fields = self.fields(tree, &["from", "into"], &["interleaved"])?;
                let interleaved = fields.get("interleaved").map_or(Some(false), |flag| self.flag(flag))?;
                Rule::Cut { from: self.text(fields["from"])?.text, into: self.texts(fields["into"]), interleaved }
            }
            ("Stack", _) => {
                let fields = self.fields(tree, &["from", "into"], &[])?;
                let from = self.text(fields["from"])?;
                if from.text.matches('#').count() != 1 {
                    return self.fail(Diagnostic::at(from.span, "this needs one `#`, for the number"));
                }
                Rule::Stack { from: from.text, into: self.text(fields["into"])?.text }
            }
            ("Use", [name]) => {
                let name = self.text(name)?;
                if let Some(rules) = self.shared_rules.get(&name.text) {
                    return Some(rules.clone());
                }
                let unknown = Diagnostic::at(name.span, format!("there are no tensor rules `{}`", name.text));
                return self.fail(unknown.suggest(&name.text, self.shared_rules.keys()));
            }
            (kind, _) if KINDS.contains(&kind) => {
                return self
                    .fail(Diagnostic::at(record.name.span, format!("`{kind}` takes one argument, with no name")));
            }
            (kind, _) => {
                let unknown = Diagnostic::at(record.name.span, format!("there is no tensor rule `{kind}`"));
                return self.fail(unknown.suggest(kind, KINDS));
            }
        };
        Some(vec![rule])
    }
}
